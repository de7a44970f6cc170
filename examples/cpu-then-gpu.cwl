cwlVersion: v1.2
class: Workflow
doc: A CPU step prepares a file for a GPU step. The GPU is held for the second step alone.
$namespaces:
  cwltool: "http://commonwl.org/cwltool#"
inputs:
  lines: {type: int, default: 1000}
steps:
  prepare:
    in: {lines: lines}
    out: [data]
    run:
      class: CommandLineTool
      inputs:
        lines: {type: int, inputBinding: {}}
      baseCommand: seq
      stdout: data.txt
      outputs: {data: stdout}
  compute:
    in: {data: prepare/data}
    out: [result]
    requirements:
      cwltool:CUDARequirement: {cudaVersionMin: "11.0", cudaComputeCapability: "6.0"}
    run:
      class: CommandLineTool
      inputs:
        data: stdin
      baseCommand: [sh, -c, 'echo "`wc -l` lines on $CWL_CUDA_DEVICES"']
      stdout: result.txt
      outputs: {result: stdout}
outputs:
  result: {type: File, outputSource: compute/result}
