"""What the host has: NVML, sysfs, machine files and masks."""
