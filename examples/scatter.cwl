cwlVersion: v1.2
class: Workflow
doc: One GPU step for each sample. With --parallel, each running step has a GPU to itself.
requirements:
  ScatterFeatureRequirement: {}
inputs:
  samples:
    type: string[]
    default: [s01, s02, s03, s04, s05, s06, s07, s08, s09, s10, s11, s12]
steps:
  sample:
    run: which-gpu.cwl
    scatter: label
    in: {label: samples, seconds: {default: 1}}
    out: [grant]
outputs:
  grants: {type: "string[]", outputSource: sample/grant}
