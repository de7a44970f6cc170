"""A Docker or Podman container, which only its engine can end."""

import subprocess
import time
from pathlib import Path

from cwl_cuda.backends.local.engine_facts import ask
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import logger
from cwl_cuda.base.processes import Trace, resident_bytes, roots
from cwl_cuda.launch.command import Command
from cwl_cuda.leases.records import container_id

_TIMEOUT = 5  # seconds for the engine to end a container


class Container:
    """The container that a command will start under this name."""

    def __init__(self, command: Command, name: str) -> None:
        self.name = name
        self._client = command.engine_argv[0]
        self._podman = command.engine == "podman"
        self._remove = "--rm" in command.engine_argv
        cidfiles = (arg for arg in command.engine_argv if arg.startswith("--cidfile="))
        self._cidfile = next(cidfiles, "").partition("=")[2]
        self._settled = False  # True if calling `end` again would not help
        self._roots: set[int] = set()

    def id(self) -> str | None:
        """Return its id, once the engine has made it."""
        try:
            return container_id(Path(self._cidfile).read_text(errors="replace").strip())
        except OSError:
            return None

    def resident_bytes(self) -> int:
        """Return the RAM of its processes; 0 if they are not on this host."""
        if not self._roots and (found := self.id()):
            self._roots = roots(Trace(container=found).members())
        return sum(map(resident_bytes, self._roots))

    def ran_out_of_memory(self, since: float) -> bool:
        """Return True if Docker logged an OOM event for the container. Podman has no such event."""
        if self._podman:
            return False
        span = (f"--since={since - 1:.3f}", f"--until={time.time():.3f}")
        which = (f"--filter=container={self.name}", "--filter=event=oom")
        try:
            return bool(ask(self._client, "events", *span, *which))
        except CwlCudaError as error:
            logger.debug("%s", error)
            return False

    def end(self) -> None:
        """Kill it, and remove it unless --leave-container is on."""
        self._settled = self.id() is not None
        verb = ["rm", "--force", *["--time=0"] * self._podman] if self._remove else ["kill"]
        try:
            subprocess.run(
                [self._client, *verb, self.name],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIMEOUT,
                start_new_session=True,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self._settled = True
            logger.warning("The container %s may still be running: %s", self.name, error)

    def end_if_late(self) -> None:
        """End a container that the engine was still making when its client was stopped."""
        if not self._settled:
            time.sleep(0.5)
            self.end()
