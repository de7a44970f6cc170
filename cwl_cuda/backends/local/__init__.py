"""The back end that runs steps on this host, each under a lease on its GPUs.

- `backend` has `LocalBackend`, which ties the other modules together.
- `admission` turns needs into scheduler claims, and decides which steps start.
- `bindings` describes how to confine a step to its GPUs and CPUs.
- `engine_facts` finds out what Docker and Podman support here.
- `process` starts, watches and ends a step, using `container`, `relay` and `late_writers`.
- `sharing` implements --steps-per-gpu auto.
- `lease_history` records the leases for `cwl-cuda usage`.
"""
