"""Turning a step's GPUs and CPUs into a Binding, which its engine can apply."""

import os
import shutil
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from cwl_cuda.backends.local.engine_facts import EngineFacts, examine_engine
from cwl_cuda.backends.stop import Stop
from cwl_cuda.base.background import in_background
from cwl_cuda.base.cpulist import format_cpus
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import Once, plural
from cwl_cuda.base.settings import Settings
from cwl_cuda.hardware.machine import Gpu, Machine
from cwl_cuda.hardware.masks import VISIBLE
from cwl_cuda.launch.command import Binding, Command
from cwl_cuda.launch.engines import DETACHED
from cwl_cuda.leases import folder
from cwl_cuda.leases.store import LEASE_VARIABLE
from cwl_cuda.placement.cpus import memory_nodes, why_unpinned
from cwl_cuda.report.record import GpuRecord
from cwl_cuda.request.model import GpuRequest


class Binder:
    """Makes one run's bindings. Each engine is asked what it can do once."""

    def __init__(self, settings: Settings, stop: Stop) -> None:
        self._settings = settings
        self._stop = stop
        self._once = Once()
        self._lock = threading.Lock()
        self._facts: dict[str, Future[EngineFacts]] = {}
        self._state_path = folder.state_path() if folder.VARIABLE in os.environ else None

    def facts(self, engine: str) -> EngineFacts:
        """Return what the engine can do. A stop does not wait for one that hangs."""
        if engine not in DETACHED:
            return EngineFacts(engine=engine)
        with self._lock:
            if engine not in self._facts:
                self._facts[engine] = in_background(lambda: examine_engine(engine))
        return self._stop.result_of(self._facts[engine]) or EngineFacts(engine=engine)

    def can_pin(self, engine: str) -> bool:
        """Return True if the engine can bind to CPUs. If it cannot, log the reason once."""
        if reason := engine in DETACHED and self.facts(engine).cannot_pin:
            self._once.say(f"Containers run unpinned: {reason}")
        return not reason

    def bind(
        self,
        machine: Machine,
        request: GpuRequest,
        command: Command,
        indices: tuple[int, ...],
        cpus: frozenset[int],
        lease_id: str,
        *,
        by_index: bool = False,
    ) -> Binding:
        """Return the binding to these GPUs and CPUs."""
        peers = _peers(machine, indices) if request.peers == "visible" else ()
        gpus = [machine.gpus[index] for index in (*indices, *peers)]
        fence = machine.cpus if machine.layout.restricted else frozenset()
        if (cpus or fence) and not (machine.simulated or self.can_pin(command.engine)):
            cpus = fence = frozenset()
        strict = (request.memory_binding or self._settings.memory_binding) == "strict"
        mems = memory_nodes(machine, indices, cpus) if strict else frozenset()
        if strict and not mems:
            self._once.say("Memory is not bound for steps that run unpinned, or on unknown nodes.")
        if mems and not (
            machine.simulated or command.engine in DETACHED or shutil.which("numactl")
        ):
            raise CwlCudaError(
                "strict memory binding needs numactl outside Docker and Podman. Install it, or "
                "set the memory binding to none."
            )
        if VISIBLE in command.env and command.env[VISIBLE] != os.environ.get(VISIBLE):
            self._once.say(f"A step sets {VISIBLE} itself; its grant replaces that value.")
        env = {LEASE_VARIABLE: lease_id}
        if self._state_path and command.engine == "none":
            env[folder.VARIABLE] = self._state_path
        numbering = machine.reachable or range(len(machine.gpus))
        facts = EngineFacts(engine="none") if machine.simulated else self.facts(command.engine)
        # CUDA knows no index for a MIG instance, and does not take a Jetson's bare UUID.
        by_index |= self._settings.gpu_ids == "index" or any(gpu.has_bare_uuid for gpu in gpus)
        return Binding(
            uuids=tuple(gpu.uuid for gpu in gpus),
            ordinals=tuple(numbering.index(machine.whole(gpu.index)) for gpu in gpus),
            peers=len(peers),
            apis=request.apis,
            icd_file=_write_icd(command) if "opencl" in request.apis else None,
            by_index=by_index and gpus[0].parent is None,
            cpus=cpus,
            mems=mems,
            fence=fence,
            simulated=machine.simulated,
            extra_env=env,
            devices=facts.devices,
            device_names=_device_names(machine, gpus, facts),
            filtered=facts.filters,
        )


def _peers(machine: Machine, indices: tuple[int, ...]) -> tuple[int, ...]:
    """Return the pool's other GPUs. MIG instances neither have peers nor count as peers."""
    whole = [index for index in machine.pool if machine.gpus[index].parent is None]
    return tuple(index for index in whole if index not in indices) if indices[0] in whole else ()


def _write_icd(command: Command) -> str | None:
    """Write the OpenCL ICD file to the step's temporary folder, which the engine can read."""
    if command.engine == "none":
        return None
    path = Path(command.tmpdir or command.cwd, ".nvidia.icd")
    path.write_text("libnvidia-opencl.so.1\n")
    path.chmod(0o644)
    return str(path)


def _device_names(machine: Machine, gpus: list[Gpu], facts: EngineFacts) -> tuple[str, ...]:
    """Return the engine's names for the GPUs, unless those are their UUIDs."""

    def number(gpu: Gpu) -> str:
        whole = machine.gpus[machine.whole(gpu.index)]
        own = whole.index if whole.host_index is None else whole.host_index
        siblings = [other for other in machine.gpus if other.parent == gpu.parent]
        return str(own) if gpu.parent is None else f"{own}:{siblings.index(gpu)}"

    if facts.devices != "cdi":
        return tuple(map(number, gpus)) if gpus[0].has_bare_uuid else ()
    for names in ([gpu.uuid for gpu in gpus], list(map(number, gpus))):
        if facts.cdi_names.issuperset(names):  # older specifications name GPUs by index alone
            return tuple(names)
    return ("all",) if "all" in facts.cdi_names and not facts.filters else ()


def describe_binding(
    machine: Machine, indices: tuple[int, ...], binding: Binding, mode: str
) -> str:
    """Return what a step got, for its line in the log."""
    gpus = ", ".join(machine.gpus[index].label for index in indices)
    parts = [f"{plural(len(indices), 'simulated GPU' if machine.simulated else 'GPU')}: {gpus}"]
    if link := machine.weakest_link(indices):
        parts.append(f"weakest link {link}")
    if binding.cpus:
        parts.append(f"CPUs {format_cpus(binding.cpus)}")
    else:
        reason = "the CPU binding is none" if mode == "none" else why_unpinned(machine, indices)
        parts.append(f"unpinned: {reason or 'the engine cannot pin'}")
    if binding.peers:
        parts.append(f"sees {plural(binding.peers, 'peer')}")
    if binding.mems:
        parts.append(f"memory nodes {format_cpus(binding.mems)}")
    return "; ".join(parts)


def record_of(machine: Machine, index: int, host: str) -> GpuRecord:
    """Return a GPU as the report and the provenance record it."""
    gpu = machine.gpus[index]
    return GpuRecord(
        uuid=gpu.uuid,
        index=index,
        name=gpu.name,
        memory_mib=gpu.memory_mib,
        driver_version=machine.driver_version,
        cuda_version=str(machine.cuda_version) if machine.cuda_version else None,
        host=host,
        simulated=machine.simulated,
    )


def indices_of(records: Iterable[GpuRecord]) -> frozenset[int]:
    """Return the machine's indices of recorded GPUs."""
    return frozenset(record.index for record in records if record.index is not None)
