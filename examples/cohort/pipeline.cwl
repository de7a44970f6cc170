cwlVersion: v1.2
class: Workflow
doc: >
  A toy pipeline for one sample, shaped like a real one: index a reference, align the sample's
  lanes on a GPU, and summarize. Run it for a cohort with --samples.
$namespaces: {cwltool: "http://commonwl.org/cwltool#"}
inputs:
  sample: string
  reads: File[]
  reference: File
outputs:
  matches: {type: File, outputSource: align/matches}
  summary: {type: File, outputSource: summarize/summary}
steps:
  index:
    in: {reference: reference}
    out: [index]
    run:
      class: CommandLineTool
      inputs: {reference: {type: File, inputBinding: {}}}
      baseCommand: [fold, -w, "4"]
      stdout: reference.index
      outputs: {index: stdout}
  align:
    in: {index: index/index, reads: reads}
    out: [matches]
    run:
      class: CommandLineTool
      requirements:
        cwltool:CUDARequirement: {cudaVersionMin: "11.0", cudaComputeCapability: "6.0"}
      inputs:
        index: {type: File, inputBinding: {position: 1}}
        reads: {type: "File[]", inputBinding: {position: 2}}
      baseCommand:
        - sh
        - -c
        - |
          echo "aligning on $CUDA_VISIBLE_DEVICES" >&2; sleep 1
          grep -h -F -f "$@" || { echo "no read matches the reference" >&2; exit 1; }
        - align
      stdout: matches.txt
      outputs: {matches: stdout}
  summarize:
    in: {sample: sample, matches: align/matches}
    out: [summary]
    run:
      class: CommandLineTool
      inputs: {sample: string, matches: File}
      stdin: $(inputs.matches.path)
      baseCommand: [wc, -l]
      stdout: $(inputs.sample).count.txt
      outputs: {summary: stdout}
