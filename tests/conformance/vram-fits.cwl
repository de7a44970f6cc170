cwlVersion: v1.2
class: CommandLineTool
$namespaces: {cwltool: "http://commonwl.org/cwltool#"}
requirements:
  cwltool:CUDARequirement: {cudaVersionMin: "9.0", cudaComputeCapability: "3.0", cudaVram: 1024}
inputs: []
baseCommand: "true"
outputs: {count: {type: int, outputBinding: {outputEval: $(runtime.cudaDeviceCount)}}}
