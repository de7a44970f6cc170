"""Tools that were seen on a GPU without having asked for one. From then on they get a lease."""

import contextlib
import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

from cwl_cuda.backends.base import Backend
from cwl_cuda.base.files import make_folder, user_state
from cwl_cuda.request.model import GpuRequest, Need
from cwl_cuda.runner.cwl.documents.tool import GpuTool
from cwl_cuda.usage.undeclared import unasked_gpu_warning

_LEASE = GpuRequest(required=False, implied=True, where="seen on a GPU before")


class Sightings:
    """What this run and the user's earlier runs have seen."""

    def __init__(self) -> None:
        self._counts: dict[GpuTool, int] = {}

    def note(self, tool: GpuTool, count: int) -> None:
        """Remember that a tool used so many GPUs."""
        self._counts[tool] = count
        with contextlib.suppress(OSError):
            make_folder(str(_path(tool).parent))
            _path(tool).write_text(str(count))

    def with_lease(self, tool: GpuTool, need: Need, backend: Backend) -> Need:
        """Return the need with one GPU, if the tool was seen on one and this host has one."""
        if backend.remote or backend.settings.isolate_gpus or not self._count(tool, need):
            return need
        leased = replace(need, gpu=_LEASE)
        return need if backend.assess(leased).problem else leased

    def warning(self, tool: GpuTool, name: str, need: Need) -> str | None:
        """Return a warning for `plan`, if the tool was seen on a GPU and still asks for none."""
        return unasked_gpu_warning(name, count) if (count := self._count(tool, need)) else None

    def _count(self, tool: GpuTool, need: Need) -> int:
        if tool not in self._counts:
            try:
                self._counts[tool] = int(_path(tool).read_text())
            except (OSError, ValueError):
                self._counts[tool] = 0
        return 0 if need.gpu or "gpus" in tool.changes else self._counts[tool]


def _path(tool: GpuTool) -> Path:
    command = json.dumps([tool.tool.get(key) for key in ("baseCommand", "arguments")], default=str)
    source = re.sub(r"#.*|^_:.*", "", tool.tool["id"])  # an embedded tool's id may be random
    name = hashlib.sha256(f"{source} {command}".encode()).hexdigest()
    return Path(user_state(), "seen-on-gpus", name)
