cwl:requirements:
  - class: "http://commonwl.org/cwltool#CUDARequirement"
    cudaVersionMin: "9.0"
    cudaComputeCapability: "3.0"
    cudaDeviceCountMin: 2
