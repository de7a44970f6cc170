cwlVersion: v1.2
class: CommandLineTool
$namespaces: {cwltool: "http://commonwl.org/cwltool#"}
requirements:
  cwltool:CUDARequirement: {cudaVersionMin: "9.0", cudaComputeCapabilityMin: "3.0", deviceCountMin: 2}
inputs: []
baseCommand: "true"
outputs: {count: {type: int, outputBinding: {outputEval: $(runtime.cudaDeviceCount)}}}
