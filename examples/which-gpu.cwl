cwlVersion: v1.2
class: CommandLineTool
doc: Prints the GPUs and CPUs that the step was given. With no GPU at hand it still runs.
$namespaces:
  cwltool: "http://commonwl.org/cwltool#"
hints:
  cwltool:CUDARequirement:
    cudaVersionMin: "11.0"
    cudaComputeCapability: "6.0"
inputs:
  label: {type: string, default: this step, inputBinding: {position: 1}}
  seconds: {type: int, default: 0, inputBinding: {position: 2}, doc: How long to hold the GPU.}
baseCommand:
  - sh
  - -c
  - 'sleep "$2"; echo "$1: GPUs ${CWL_CUDA_DEVICES:-none}, CPUs ${CWL_CUDA_CPUS:-any}"'
  - which-gpu
stdout: grant.txt
outputs:
  grant:
    type: string
    outputBinding: {glob: grant.txt, loadContents: true, outputEval: "$(self[0].contents)"}
