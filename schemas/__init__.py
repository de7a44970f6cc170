"""The Schema Salad files, shipped as the package cwl_cuda.schemas."""
