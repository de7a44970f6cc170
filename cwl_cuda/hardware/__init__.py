"""Describes a machine's GPUs and CPUs, and reads what is running on the GPUs.

A machine is discovered on this host or read from a description. Its pool is the set of GPUs that
steps may use. The modules, in reading order:

- machine: the data model.
- load: the entry point, which picks the source of the machine.
- discovery: reads this host, through `nvml` and `sysfs`.
- builtin, machine_file, topo_text: described machines. `matrix` checks their links.
- overrides, masks: apply the site file, CUDA_VISIBLE_DEVICES and Slurm's allocation.
- monitor: reads the GPUs' current processes, memory and faults.
- hosts: detects WSL and Jetson.
"""
