"""Runs each CWL step on the right GPUs, next to the right CPUs.

The packages, in the order in which a step passes through them:

- `cli` has the commands, and `runner` connects them to cwltool.
- `request` describes what a step needs, and `hardware` what the machine has.
- `scheduling` decides when a step starts, and `placement` picks its GPUs and CPUs.
- `leases` keeps other runs on the host off those GPUs.
- `backends` runs the step, with a command line that `launch` builds.
- `recovery` diagnoses a failure and decides whether to retry.
- `usage` measures the step, and `report` presents the results.

`base` has the helpers that they all use. The public names below are imported on first use, because
the start-up hook and Slurm's nodes need neither cwltool nor NVML.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cwl_cuda.uncompiled import prefer_source

if TYPE_CHECKING:
    from cwl_cuda.backends.base import Backend
    from cwl_cuda.backends.findings import Finding
    from cwl_cuda.backends.local.backend import LocalBackend
    from cwl_cuda.backends.step import Fit, Outcome, Step
    from cwl_cuda.base.errors import CwlCudaError
    from cwl_cuda.base.options import Option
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
    "Finding",
    "Fit",
    "Gpu",
    "GpuExecutor",
    "GpuRecord",
    "GpuRequest",
    "LocalBackend",
    "Machine",
    "Need",
    "Option",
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

_NAMES_BY_MODULE = {
    "backends.base": ("Backend",),
    "backends.findings": ("Finding",),
    "backends.step": ("Fit", "Outcome", "Step"),
    "backends.local.backend": ("LocalBackend",),
    "base.errors": ("CwlCudaError",),
    "base.options": ("Option",),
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
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            if module.startswith("runner."):
                import_module(f"{__name__}.runner.cwl.shims.compat").require_supported()
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


prefer_source()
