"""Reading this host's GPUs from NVML and sysfs."""

import contextlib
import ctypes
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil

from cwl_cuda.base.cpulist import bits
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.links import SELF
from cwl_cuda.base.log import logger
from cwl_cuda.base.values import MIB, Version
from cwl_cuda.hardware.machine import DEAD, IN_MIG_MODE, Gpu, Machine, instance_of, short_bus_id
from cwl_cuda.hardware.nvml import (
    CALL_TIMEOUT,
    NO_PERMISSION,
    NOT_SUPPORTED,
    GpuLostError,
    Nvml,
)
from cwl_cuda.hardware.sysfs import Sysfs

_MAX_NVLINKS = 36
_SWITCH = "switch"
_REMOTE_IS_SWITCH = 2
_P2P_NVLINK = 2
_ANCESTORS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
_MASK_WORDS = 4096 // _WORD_BITS


def read_host(nvml: Nvml, sysfs: Sysfs) -> Machine:
    """Return the GPUs that the device cgroup allows, numbered as CUDA numbers them."""
    with nvml.bounded(CALL_TIMEOUT):
        return _read_host(nvml, sysfs)


def _read_host(nvml: Nvml, sysfs: Sysfs) -> Machine:
    layout, bus_ids = sysfs.layout(), sysfs.gpu_bus_ids()
    count, code, words = nvml.answer("nvmlDeviceGetCount")
    if code:
        raise CwlCudaError(f'the NVIDIA driver cannot count its GPUs: NVML says "{words}".')
    handles: list[Any] = []
    gpus: list[Gpu] = []
    for position in range(count):
        handle, code, words = nvml.answer("nvmlDeviceGetHandleByIndex", position)
        if code == NO_PERMISSION:
            continue
        try:
            if code:
                raise GpuLostError(f'NVML says "{words}"')
            gpu = _read_gpu(nvml, sysfs, handle, len(gpus))
        except GpuLostError as error:
            # A lost GPU keeps its index. Otherwise masks and site files would name the wrong GPUs.
            handle, gpu = None, Gpu(index=len(gpus), uuid=f"{DEAD}{len(gpus)}", excluded=str(error))
        if gpu.excluded not in (None, IN_MIG_MODE):
            logger.warning("GPU %d is out of the pool: %s.", gpu.index, gpu.excluded)
        if not gpu.cpus and gpu.numa_node is not None:
            gpu = replace(gpu, cpus=layout.nodes.get(gpu.numa_node, frozenset()))
        on_host = bus_ids.index(gpu.bus_id) if gpu.bus_id in bus_ids else position
        handles.append(handle)
        gpus.append(replace(gpu, host_index=None if on_host == gpu.index else on_host))
    links = _read_links(nvml, sysfs, handles, gpus)
    for index, handle in enumerate(handles):
        if gpus[index].excluded == IN_MIG_MODE:
            gpus += _read_instances(nvml, handle, gpus[index], len(gpus))
    cuda = nvml.ask("nvmlSystemGetCudaDriverVersion_v2") or nvml.ask(
        "nvmlSystemGetCudaDriverVersion"
    )
    return Machine(
        gpus=tuple(gpus),
        links=links,
        cuda_version=Version(cuda // 1000, cuda % 1000 // 10) if cuda else None,
        driver_version=nvml.ask("nvmlSystemGetDriverVersion"),
        layout=layout,
    )


def _read_gpu(nvml: Nvml, sysfs: Sysfs, handle: Any, index: int) -> Gpu:
    uuid, _, words = nvml.answer("nvmlDeviceGetUUID", handle)
    if not uuid:
        raise GpuLostError(f'NVML says "{words}"')
    nvml.handles[uuid] = handle
    pci = nvml.call("nvmlDeviceGetPciInfo", handle)
    bus_id = short_bus_id(pci.busId) if pci else None
    cpus = sysfs.local_cpus(bus_id) if bus_id else frozenset()
    node = sysfs.numa_node(bus_id) if bus_id else None
    if node is None:
        # Not nvmlDeviceGetNumaNodeId: that is the node of the GPU's own memory, on a GH200.
        near = _bits(nvml.call("nvmlDeviceGetMemoryAffinity", handle, _MASK_WORDS, 0))
        node = min(near) if len(near) == 1 else None
    capability = nvml.call("nvmlDeviceGetCudaComputeCapability", handle)
    mig_mode = nvml.call("nvmlDeviceGetMigMode", handle)
    in_mig_mode = mig_mode and mig_mode[0] == 1
    memory = nvml.memory_mib(handle)[0]
    unified = not memory and nvml.answer("nvmlDeviceGetMemoryInfo", handle).code == NOT_SUPPORTED
    if (rows := nvml.call("nvmlDeviceGetRemappedRows", handle)) and rows[3]:
        logger.warning("GPU %d has faulty memory that it could not remap. Have it checked.", index)
    return Gpu(
        index=index,
        uuid=uuid,
        name=nvml.call("nvmlDeviceGetName", handle),
        compute_capability=Version(*capability) if capability else None,
        memory_mib=psutil.virtual_memory().total // MIB if unified else memory,
        unified_memory=unified,
        bus_id=bus_id,
        numa_node=node,
        cpus=cpus or _bits(nvml.call("nvmlDeviceGetCpuAffinity", handle, _MASK_WORDS)),
        excluded=nvml.condition(handle)[0] or (IN_MIG_MODE if in_mig_mode else None),
    )


def _bits(words: Sequence[int] | None) -> frozenset[int]:
    return bits(sum(word << place * _WORD_BITS for place, word in enumerate(words or ())))


def _read_instances(nvml: Nvml, handle: Any, parent: Gpu, first_index: int) -> list[Gpu]:
    found: list[Gpu] = []
    for slot in range(nvml.ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
        part = nvml.ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)
        if part is not None and (uuid := nvml.ask("nvmlDeviceGetUUID", part)):
            nvml.handles[uuid] = part
            name, memory = nvml.ask("nvmlDeviceGetName", part), None
            with contextlib.suppress(GpuLostError):
                memory = nvml.memory_mib(part)[0]
            ids = [nvml.ask(f"nvmlDeviceGet{kind}InstanceId", part) for kind in ("Gpu", "Compute")]
            instance = instance_of(parent, first_index + len(found), uuid, name, memory)
            former_id = "MIG-{}/{}/{}".format(parent.uuid, *ids)
            found.append(replace(instance, former_id=former_id, gpu_instance=ids[0]))
    return found


def _read_links(
    nvml: Nvml, sysfs: Sysfs, handles: list[Any], gpus: list[Gpu]
) -> tuple[tuple[str, ...], ...] | None:
    peers = {gpu.bus_id for gpu in gpus}
    lanes = [_nvlinks(nvml, handle, peers) for handle in handles] if len(gpus) > 1 else []
    found: dict[tuple[int, int], str | None] = {}
    for a, b in itertools.combinations(range(len(gpus)), 2):
        width = lanes[a][gpus[b].bus_id or ""] + min(lanes[a][_SWITCH], lanes[b][_SWITCH])
        if not width and lanes[a] and lanes[b]:
            # NVML does not name the far end of these links, so use the peer-to-peer status.
            status = nvml.ask("nvmlDeviceGetP2PStatus", handles[a], handles[b], _P2P_NVLINK)
            width = min(lanes[a][None], lanes[b][None]) if status == 0 else 0
        if width:
            found[a, b] = f"NV{width}"
        elif handles[a] is None or handles[b] is None:
            found[a, b] = None
        else:
            level = nvml.ask("nvmlDeviceGetTopologyCommonAncestor", handles[a], handles[b])
            found[a, b] = _ANCESTORS.get(level) or _pcie_link(sysfs, gpus[a], gpus[b])
    if len(gpus) != 1 and not any(found.values()):
        return None
    span = range(len(gpus))
    return tuple(
        tuple(SELF if a == b else found[min(a, b), max(a, b)] or "SYS" for b in span) for a in span
    )


def _nvlinks(nvml: Nvml, handle: Any, peers: set[str | None]) -> Counter[str | None]:
    """Count the live NVLinks by their far end: a peer's bus id, a switch, or None if unknown."""
    ends: Counter[str | None] = Counter()
    for link in range(0 if handle is None else _MAX_NVLINKS):
        if nvml.ask("nvmlDeviceGetNvLinkState", handle, link):
            pci = nvml.ask("nvmlDeviceGetNvLinkRemotePciInfo", handle, link)
            remote = short_bus_id(pci.busId) if pci else ""
            kind = nvml.ask("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
            if remote in peers:
                ends[remote] += 1
            elif kind == _REMOTE_IS_SWITCH or remote.startswith("ffff"):
                ends[_SWITCH] += 1
            elif kind is None:
                ends[None] += 1
    return ends


def _pcie_link(sysfs: Sysfs, first: Gpu, second: Gpu) -> str | None:
    """Derive the PCIe link between two GPUs from sysfs, when NVML does not report it."""
    paths = [sysfs.ancestry(gpu.bus_id) if gpu.bus_id else [] for gpu in (first, second)]
    shared = len(set(paths[0]) & set(paths[1]))
    # They share a bridge below the host bridge. Under a single switch, the paths differ only in the
    # last port.
    if shared > 1:
        return "PIX" if max(map(len, paths)) - shared <= 1 else "PXB"
    if None not in (first.numa_node, second.numa_node) and first.numa_node != second.numa_node:
        return "SYS"
    if shared:
        return "PHB"
    return "NODE" if all(paths) and first.numa_node is not None else None
