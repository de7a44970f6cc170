"""Chooses GPUs and CPUs for one request on one machine. It does no I/O and takes no leases.

Candidates are the GPUs that meet a request. A policy picks a set of them. The modules, in reading
order:

- place: the entry point, which returns a placement or raises an error.
- eligibility: finds the candidates, and explains why other GPUs do not qualify.
- choose: calls a policy and checks its answer.
- policies: the built-in policies. `search` finds the best set for them.
- cpus: chooses the CPUs and memory nodes near the GPUs.
"""
