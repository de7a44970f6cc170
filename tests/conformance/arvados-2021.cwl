cwlVersion: v1.2
class: CommandLineTool
$namespaces: {arv: "http://arvados.org/cwl#"}
requirements:
  arv:CUDARequirement: {minCUDADriverVersion: "9.0", minCUDAHardwareCapability: "3.0"}
inputs: []
baseCommand: "true"
outputs: {count: {type: int, outputBinding: {outputEval: $(runtime.cudaDeviceCount)}}}
