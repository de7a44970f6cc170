cwlVersion: v1.2
class: Workflow
$namespaces: {cwltool: "http://commonwl.org/cwltool#"}
doc: |
  `first` and `second` print the time, so a result that is made again differs from the cached one.
  In the cache, all three seeds of `colliding` have the first one's result.
requirements: {ScatterFeatureRequirement: {}}
inputs: {reads: File, sample: string, seeds: "string[]"}
outputs:
  early: {type: File, outputSource: first/out}
  late: {type: File, outputSource: second/out}
  by_seed: {type: "File[]", outputSource: colliding/out}
steps:
  first:
    in: {reads: reads, sample: sample}
    out: [out]
    run:
      class: CommandLineTool
      baseCommand: [sh, -c, 'cat; echo $0; date +%s.%N']
      inputs: {reads: File, sample: {type: string, inputBinding: {}}}
      stdin: $(inputs.reads.path)
      stdout: $(inputs.sample).txt
      outputs: {out: stdout}
  second:
    in: {after: first/out}
    out: [out]
    run:
      class: CommandLineTool
      requirements:
        cwltool:CUDARequirement: {cudaVersionMin: "11.0", cudaComputeCapability: "7.0"}
      baseCommand: [sh, -c, 'cat $0; date +%s.%N']
      inputs: {after: {type: File, inputBinding: {}}}
      stdout: second.txt
      outputs: {out: stdout}
  colliding:
    scatter: seed
    in: {seed: seeds}
    out: [out]
    run:
      class: CommandLineTool
      requirements:
        cwltool:CUDARequirement: {cudaVersionMin: "11.0", cudaComputeCapability: "7.0"}
        EnvVarRequirement: {envDef: {SEED: $(inputs.seed)}}
      baseCommand: [sh, -c, 'echo $SEED']
      inputs: {seed: string}
      stdout: seed.txt
      outputs: {out: stdout}
