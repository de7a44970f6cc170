"""A step's needs as Arvados' runtime constraints."""

import math
from typing import Any

from cwl_cuda.base.values import MIB
from cwl_cuda.request.model import Need

FORMATS = ("gpu", "cuda", "flat")


def runtime_constraints(need: Need, form: str) -> dict[str, Any]:
    """Return the constraints in one of the FORMATS. Values not yet known are None."""

    def known(name: str, value: Any) -> Any:
        return None if name in need.unknown else value

    constraints = {
        "vcpus": known("cores_min", math.ceil(need.cores_min)),
        "ram": known("ram_min", need.ram_min * MIB),
    }
    if (gpu := need.gpu) is None:
        return constraints
    targets = [str(c) for c in gpu.capabilities or (gpu.capability_min,) if c]
    cuda = {
        "device_count": known("count_min", gpu.count_min),
        "driver_version": known("cuda_version", str(gpu.cuda_version or "")),
    }
    if form == "gpu":
        cuda["hardware_target"] = known("capability_min", targets)
        cuda["vram"] = known("vram_mib", (gpu.vram_mib or 0) * MIB)
        return constraints | {"gpu": {"stack": "cuda", **cuda}}
    # The older formats hold one capability, a minimum.
    cuda["hardware_capability"] = known("capability_min", targets[0] if targets else "")
    if form == "cuda":
        return constraints | {"cuda": cuda}
    return constraints | {f"cuda_{key}": value for key, value in cuda.items()}


def arvados_warnings(need: Need) -> list[str]:
    """Return warnings about constraints that Arvados would refuse or interpret differently."""
    if (gpu := need.gpu) is None or not gpu.count_max:
        return []
    known = {
        "cudaVersionMin": gpu.cuda_version or "cuda_version" in need.unknown,
        "cudaComputeCapability": gpu.capability_min
        or gpu.capabilities
        or "capability_min" in need.unknown,
    }
    warnings = []
    if missing := [name for name, given in known.items() if not given]:
        warnings.append(f"Arvados refuses a request without {' and '.join(missing)}. Add that.")
    if len(gpu.capabilities) == 1:
        warnings.append(
            f"Arvados reads the list [{gpu.capabilities[0]}] as a minimum, and here it is exact."
        )
    return warnings
