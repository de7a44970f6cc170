"""The machines that --simulate knows by name."""

from collections.abc import Callable, Sequence

from cwl_cuda.base.cpulist import parse_cpus
from cwl_cuda.base.links import SELF
from cwl_cuda.base.values import Version
from cwl_cuda.hardware.machine import CpuLayout, Gpu, Machine


def _machine(
    name: str,
    capability: Version,
    memory_mib: int,
    gpu_nodes: Sequence[int],
    node_cpus: Sequence[str],
    link: Callable[[int, int], str],
) -> Machine:
    nodes = dict(enumerate(map(parse_cpus, node_cpus)))
    span = range(len(gpu_nodes))
    gpus = (
        Gpu(
            index=index,
            uuid=f"GPU-sim-{index}",
            name=name,
            compute_capability=capability,
            memory_mib=memory_mib,
            numa_node=node,
            cpus=nodes[node],
        )
        for index, node in enumerate(gpu_nodes)
    )
    return Machine(
        gpus=tuple(gpus),
        links=tuple(tuple(SELF if a == b else link(*sorted((a, b))) for b in span) for a in span),
        cuda_version=Version(12, 4),
        layout=CpuLayout(nodes=nodes),
    )


def _cube_mesh(low: int, high: int) -> str:
    """Two fully joined quads, and a link from each GPU to its twin in the other quad."""
    if (low, high) in ((0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)):
        return "NV2"
    return "NV1" if low // 4 == high // 4 or high - low == 4 else "SYS"


BUILTIN: dict[str, Callable[[], Machine]] = {
    "dgx1-v100": lambda: _machine(
        "Tesla V100-SXM2-32GB",
        Version(7, 0),
        32768,
        [0] * 4 + [1] * 4,
        ["0-19,40-59", "20-39,60-79"],
        _cube_mesh,
    ),
    "dgx-a100": lambda: _machine(
        "NVIDIA A100-SXM4-40GB",
        Version(8, 0),
        40960,
        [3, 3, 1, 1, 7, 7, 5, 5],
        [f"{first}-{first + 15},{first + 128}-{first + 143}" for first in range(0, 128, 16)],
        lambda low, high: "NV12",
    ),
    "dgx-h100": lambda: _machine(
        "NVIDIA H100 80GB HBM3",
        Version(9, 0),
        81559,
        [0] * 4 + [1] * 4,
        ["0-55,112-167", "56-111,168-223"],
        lambda low, high: "NV18",
    ),
    "pcie-2socket": lambda: _machine(
        "NVIDIA L40S",
        Version(8, 9),
        46068,
        [0, 0, 1, 1],
        ["0-15", "16-31"],
        lambda low, high: "PHB" if low // 2 == high // 2 else "SYS",
    ),
}
