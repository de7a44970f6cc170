"""Measures and records GPU use.

- `sampler` measures each running step's GPU memory, utilization and energy.
- `undeclared` warns about steps that use a GPU without requesting one.
- `history` appends finished leases to files, and `accounts` totals them for `cwl-cuda usage`.
- `cuda` clears GPU memory and measures copy bandwidth, in the child process `cuda_child`.

Histories are kept apart by realm: one for the real GPUs, and one for each simulated machine.
"""
