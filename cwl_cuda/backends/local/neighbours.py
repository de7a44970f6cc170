"""The variables that let steps run side by side on one host. None is part of a cache key."""

import contextlib
import os
import random
import socket
import threading
from collections.abc import Collection, Iterator

from cwl_cuda.base.processes import user_name
from cwl_cuda.hardware.machine import Machine
from cwl_cuda.hardware.masks import VISIBLE
from cwl_cuda.launch.command import Command
from cwl_cuda.launch.engines import DETACHED

_PORTS = range(20000, 29400)  # below torchrun's own, and below those that Linux hands out itself
_PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT")
_MOST_TRIES = 100


class Ports:
    """Gives each running GPU step a port for PyTorch's rendezvous. Any thread may use it."""

    def __init__(self) -> None:
        self._given: set[int] = set()
        self._dice = random.Random()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def for_gpu_step(self, command: Command) -> Iterator[Command]:
        """Yield the command with a free port if it is on the host's network, and with USER."""
        env = {"USER": user_name(os.getuid())} if command.engine != "none" else {}
        port = self._take() if _is_on_host_network(command) else None
        env |= dict.fromkeys(_PORT_VARIABLES if port else (), str(port))
        try:
            yield command.with_env({k: v for k, v in env.items() if not command.sets(k)})
        finally:
            self._given.discard(port or 0)

    def _take(self) -> int | None:
        with self._lock:
            for port in (self._dice.choice(_PORTS) for _ in range(_MOST_TRIES)):
                if port not in self._given and _is_free(port):
                    self._given.add(port)
                    return port
        return None


def _is_on_host_network(command: Command) -> bool:
    arguments = " ".join(command.engine_argv).replace("=", " ")
    return command.engine not in DETACHED or any(
        f" {flag} host" in arguments for flag in ("--network", "--net")
    )


def _is_free(port: int) -> bool:
    try:
        with socket.socket() as probe:
            probe.bind(("", port))
    except OSError:
        return False
    return True


def spare_gpus_mask(
    machine: Machine, leased: Collection[int], drained: Collection[int]
) -> dict[str, str]:
    """Return the variables that keep a step without a GPU request off the GPUs of others.

    If every GPU is leased, it sees them all, as under plain cwltool. It never sees a drained or an
    excluded one. Indices are used because any tool can read them.
    """
    whole = [gpu.index for gpu in machine.gpus if gpu.parent is None]
    usable = [machine.whole(gpu) for gpu in machine.pool if gpu not in drained]
    taken = {machine.whole(gpu) for gpu in leased}
    visible = list(dict.fromkeys([gpu for gpu in usable if gpu not in taken] or usable))
    numbering = list(machine.reachable or whole)
    if visible == numbering:
        return {}
    mask = ",".join(str(numbering.index(gpu)) for gpu in visible)
    return {VISIBLE: mask, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
