cwlVersion: v1.2
class: CommandLineTool
doc: Needs two GPUs that are well joined, and tells the tool how many it has.
$namespaces:
  cwltool: "http://commonwl.org/cwltool#"
  gpu: "https://w3id.org/cwl-cuda#"
requirements:
  cwltool:CUDARequirement:
    cudaVersionMin: "11.0"
    cudaComputeCapability: "7.0"
    cudaDeviceCountMin: 2
  ResourceRequirement:
    coresMin: 2
hints:
  gpu:Placement:
    policy: pack
    vramMin: 8000
inputs: []
baseCommand: [sh, -c, 'echo "$1 GPUs: $CWL_CUDA_DEVICES, CPUs $CWL_CUDA_CPUS"', two-gpus]
arguments: [$(runtime.cudaDeviceCount)]
stdout: grant.txt
outputs:
  grant:
    type: string
    outputBinding: {glob: grant.txt, loadContents: true, outputEval: "$(self[0].contents)"}
