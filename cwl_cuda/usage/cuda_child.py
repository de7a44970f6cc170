"""The child of cwl_cuda.usage.cuda. It sees one GPU, and changes none of its settings."""

import os
import sys
import time
from typing import Any

from cuda.bindings import driver

from cwl_cuda.base.cpulist import parse_cpus
from cwl_cuda.base.values import MIB

_COPY_BYTES = 256 * MIB
_COPIES = 8


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__}: {status.name}")
    return results[0] if results else None


def _open() -> None:
    _call(driver.cuInit, 0)
    context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, 0))
    _call(driver.cuCtxSetCurrent, context)


def scrub() -> int:
    """Allocate and zero all free memory, in ever smaller blocks. It is freed at exit."""
    _open()
    written, size = 0, 1024 * MIB
    while size >= MIB:
        status, pointer = driver.cuMemAlloc(size)
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            size //= 2
        elif status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"cuMemAlloc: {status.name}")
        else:
            _call(driver.cuMemsetD8, pointer, 0, size)
            written += size
    _call(driver.cuCtxSynchronize)
    return written


def bandwidth(cpus: frozenset[int]) -> float:
    """Return the GB/s of the fastest of several copies from pinned memory near these CPUs."""
    os.sched_setaffinity(0, cpus)
    _open()
    host = _call(driver.cuMemHostAlloc, _COPY_BYTES, 0)
    device = _call(driver.cuMemAlloc, _COPY_BYTES)
    times = []
    for _ in range(_COPIES):
        start = time.perf_counter()
        _call(driver.cuMemcpyHtoD, device, host, _COPY_BYTES)
        _call(driver.cuCtxSynchronize)
        times.append(time.perf_counter() - start)
    return _COPY_BYTES / min(times) / 1e9


if __name__ == "__main__":
    print(scrub() if sys.argv[1] == "scrub" else bandwidth(parse_cpus(sys.argv[2])))
