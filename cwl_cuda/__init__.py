"""Runs each CWL step on the right GPUs, next to the right CPUs.

Names load on first use: the start-up hook and Slurm's nodes import this package, and need
neither cwltool nor NVML.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cwl_cuda.uncompiled import prefer_source

if TYPE_CHECKING:
    from cwl_cuda.backends.base import Backend, Fit, Outcome, Step
    from cwl_cuda.backends.local.backend import LocalBackend
    from cwl_cuda.base.errors import CwlCudaError
    from cwl_cuda.base.settings import Settings
    from cwl_cuda.hardware.load import discover, load_machine
    from cwl_cuda.hardware.machine import Gpu, Machine
    from cwl_cuda.launch.command import Command
    from cwl_cuda.placement.place import Placement, place
    from cwl_cuda.report.record import GpuRecord
    from cwl_cuda.request.model import GpuRequest, Need
    from cwl_cuda.runner.cwl.documents.loading import loading_context
    from cwl_cuda.runner.executor import GpuExecutor
    from cwl_cuda.usage.sampler import Usage

__all__ = [
    "Backend",
    "Command",
    "CwlCudaError",
    "Fit",
    "Gpu",
    "GpuExecutor",
    "GpuRecord",
    "GpuRequest",
    "LocalBackend",
    "Machine",
    "Need",
    "Outcome",
    "Placement",
    "Settings",
    "Step",
    "Usage",
    "discover",
    "load_machine",
    "loading_context",
    "place",
]

_HOMES = {
    "backends.base": ("Backend", "Fit", "Outcome", "Step"),
    "backends.local.backend": ("LocalBackend",),
    "base.errors": ("CwlCudaError",),
    "base.settings": ("Settings",),
    "hardware.load": ("discover", "load_machine"),
    "hardware.machine": ("Gpu", "Machine"),
    "launch.command": ("Command",),
    "placement.place": ("Placement", "place"),
    "request.model": ("GpuRequest", "Need"),
    "runner.executor": ("GpuExecutor",),
    "runner.cwl.documents.loading": ("loading_context",),
    "report.record": ("GpuRecord",),
    "usage.sampler": ("Usage",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            if module.startswith("runner."):
                import_module(f"{__name__}.runner.cwl.shims.compat").require_supported()
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


prefer_source()
