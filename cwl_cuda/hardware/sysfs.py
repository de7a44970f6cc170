"""What Linux says about CPUs, NUMA nodes and PCI devices."""

import os
import re
from pathlib import Path

from cwl_cuda.base.cpulist import parse_cpus
from cwl_cuda.hardware.machine import CpuLayout


class Sysfs:
    """A /sys tree. A file that is missing or malformed means "unknown"."""

    def __init__(self, root: Path = Path("/sys")) -> None:
        self._pci = root / "bus/pci/devices"
        self._system = root / "devices/system"
        self._driver = root.parent / "proc/driver/nvidia/gpus"

    def gpu_bus_ids(self) -> list[str]:
        """Return all the driver's GPUs in the host's order, even those a device cgroup hides."""
        return sorted(path.name.lower() for path in self._driver.glob("*"))

    def numa_node(self, bus_id: str) -> int | None:
        """Return a PCI device's node."""
        text = _read(self._pci / bus_id / "numa_node")
        return int(text) if text.isdigit() else None

    def local_cpus(self, bus_id: str) -> frozenset[int]:
        """Return the CPUs next to a PCI device."""
        return _read_list(self._pci / bus_id / "local_cpulist")

    def ancestry(self, bus_id: str) -> list[str]:
        """Return a PCI device's host bridge, then the bridges down to it."""
        parts = (self._pci / bus_id).resolve().parts[:-1]
        roots = (n for n, part in enumerate(parts) if re.fullmatch(r"pci[0-9a-f]+:[0-9a-f]+", part))
        return list(parts[next(roots, len(parts)) :])

    def layout(self) -> CpuLayout:
        """Return the host's CPUs and memory nodes, and which of them this process may use."""
        nodes = self._system / "node"
        ids = sorted(_read_list(nodes / "online"))
        allowed = allowed_cpus()
        siblings: dict[int, frozenset[int]] = {}
        for cpu in allowed:
            if cpu not in siblings:
                core = _read_list(self._system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
                siblings.update(dict.fromkeys(core, core))
        with_memory = _read_list(nodes / "has_memory")
        permitted = re.search(r"Mems_allowed_list:\s*(\S+)", _read(Path("/proc/self/status")))
        return CpuLayout(
            nodes={node: _read_list(nodes / f"node{node}/cpulist") for node in ids},
            distances={
                node: dict(
                    zip(ids, map(int, _read(nodes / f"node{node}/distance").split()), strict=False)
                )
                for node in ids
            },
            memory_nodes=with_memory & parse_cpus(permitted[1]) if permitted else with_memory,
            siblings=siblings,
            allowed=allowed,
            restricted=allowed < _read_list(self._system / "cpu/online"),
        )


def allowed_cpus() -> frozenset[int]:
    """Return the CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _read_list(path: Path) -> frozenset[int]:
    try:
        return parse_cpus(_read(path))
    except ValueError:
        return frozenset()
