cwlVersion: v1.2
class: CommandLineTool
doc: |
  Real CUDA work: fills some GPU memory, runs a kernel over it and checks the result.
  It needs the NVIDIA driver and python3, and nothing else.
$namespaces:
  cwltool: "http://commonwl.org/cwltool#"
  gpu: "https://w3id.org/cwl-cuda#"
requirements:
  cwltool:CUDARequirement:
    cudaVersionMin: "11.0"
    cudaComputeCapability: "5.2"
hints:
  gpu:Placement:
    vramMin: $(inputs.mebibytes)
inputs:
  script:
    type: File
    default: {class: File, location: cuda_work.py}
    inputBinding: {position: 1}
  mebibytes: {type: int, default: 1024, inputBinding: {position: 2}}
  seconds: {type: float, default: 2, inputBinding: {position: 3}, doc: How long to keep it.}
baseCommand: python3
stdout: result.txt
outputs:
  result:
    type: string
    outputBinding: {glob: result.txt, loadContents: true, outputEval: "$(self[0].contents)"}
