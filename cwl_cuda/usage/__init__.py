"""What the GPUs did: sampling, reports, the live view, and work done through CUDA."""
