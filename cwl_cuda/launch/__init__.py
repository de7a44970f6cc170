"""Builds the command line and environment that tie a step to its GPUs and CPUs. It does no I/O.

A `Command` is what cwltool would run. A `Binding` describes the GPUs and CPUs granted to the step.
Each engine's module turns the two into a `Launch`. The modules, in reading order:

- command: these three classes.
- engines: the entry point, which picks the engine's module.
- native, docker, podman, apptainer, udocker: one module for each engine.
- oci: the flags that Docker and Podman share.
- mpi: applies the binding to each MPI rank.
"""
