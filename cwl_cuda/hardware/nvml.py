"""A wrapper for NVML, in which any call may be unsupported, fail or hang."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import Any, NamedTuple

from cwl_cuda.base.background import in_background
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import logger
from cwl_cuda.base.values import MIB

NOT_SUPPORTED, NO_PERMISSION, TIMEOUT, UNKNOWN = 3, 4, 10, 999  # some of NVML's error codes
INIT_TIMEOUT, CALL_TIMEOUT = 30.0, 5.0  # seconds
_NO_DRIVER = "Install the NVIDIA driver, or try the workflow with --simulate dgx-a100."
_REMEDIES = {
    NO_PERMISSION: "Ask for access to /dev/nvidia*.",
    TIMEOUT: "Check `nvidia-smi` and the kernel's log.",
    18: "The NVIDIA kernel module and libraries are of different versions, as after an upgrade. "
    "Reboot, or reload the module.",
}
_GONE = (15, 16)  # GPU_IS_LOST, RESET_REQUIRED
_UNCORRECTED, _VOLATILE = 1, 0
_RECOVERY_ACTION = 230  # a field's id
_RECOVERIES = dict.fromkeys((1, 4, 6), "a reset") | dict.fromkeys((2, 7), "a reboot of its host")
_EXCLUSIVE, _PROHIBITED = (1, 3), 2  # compute modes


class GpuLostError(Exception):
    """The GPU has fallen off the bus, or needs a reset."""


class Answer(NamedTuple):
    """The result of an NVML call: its value, or its error code and message."""

    value: Any = None
    code: int = 0
    message: str = ""


class Nvml:
    """An open NVML library. `listener` is told of every call and its answer."""

    def __init__(self, listener: Callable[..., None] | None = None) -> None:
        import pynvml  # imported late, so workflows without GPU steps start faster

        # Cached by UUID, because NVML's own lookup by UUID fails if any GPU is lost.
        self.handles: dict[str, Any] = {}
        self._library = pynvml
        self._listener = listener
        self._timeout = threading.local()
        self._hung: set[tuple[str, str]] = set()
        with self.bounded(INIT_TIMEOUT):
            _, code, message = self.answer("nvmlInit")
        if code:
            # pynvml has its own text for error 18. Use the driver's, which people search for.
            message = (code == 18 and self.ask("nvmlErrorString", code)) or message
            raise CwlCudaError(
                f'the NVIDIA driver cannot be used: NVML says "{message}". '
                f"{_REMEDIES.get(code, _NO_DRIVER)}"
            )

    @contextlib.contextmanager
    def bounded(self, seconds: float) -> Iterator[None]:
        """Apply a timeout to each NVML call that this thread makes inside the block."""
        self._timeout.seconds = seconds
        try:
            yield
        finally:
            self._timeout.seconds = None

    def answer(self, function: str, *args: Any, **kwargs: Any) -> Answer:
        """Call an NVML function, and return its value or error. Never raises."""
        call = functools.partial(self._try, function, args, kwargs)
        seconds = getattr(self._timeout, "seconds", None)
        # A function that has hung is not called again. For these two functions that is tracked per
        # GPU, so that one dead GPU does not hide the others.
        key = function, repr(args) if function.endswith(("ByIndex", "GetUUID")) else ""
        if key in self._hung:
            found = Answer(None, TIMEOUT, "no answer")
        elif not seconds:
            found = call()
        elif done := wait([in_background(call)], seconds).done:
            found = done.pop().result()
        else:
            self._hung.add(key)
            found = Answer(None, TIMEOUT, f"no answer in {seconds:g} s")
            if function != "nvmlInit":
                logger.warning("The NVIDIA driver gave %s to %s.", found.message, function)
        if self._listener:
            self._listener(function, args, kwargs, found)
        return found

    def _try(self, function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Answer:
        try:
            value = getattr(self._library, function)(*args, **kwargs)
        except Exception as error:  # pynvml raises more than NVMLError, and may lack the function
            logger.debug("%s: %r", function, error)
            return Answer(None, getattr(error, "value", -1), str(error))
        return Answer(value)

    def call(self, function: str, *args: Any, **kwargs: Any) -> Any:
        """Return NVML's answer, or None where it has none. A lost GPU raises GpuLostError."""
        value, code, message = self.answer(function, *args, **kwargs)
        if code in _GONE:
            raise GpuLostError(f'NVML says "{message}"')
        return value

    def ask(self, function: str, *args: Any) -> Any:
        """Return NVML's answer, or None whatever went wrong."""
        return self.answer(function, *args).value

    def uuids(self) -> list[str]:
        """Return the UUIDs of the whole GPUs that respond, and cache their handles."""
        indices = range(self.ask("nvmlDeviceGetCount") or 0)
        handles = (self.ask("nvmlDeviceGetHandleByIndex", index) for index in indices)
        found = {self.ask("nvmlDeviceGetUUID", h): h for h in handles if h is not None}
        found.pop(None, None)
        self.handles |= found
        return list(found)

    def handle_of(self, uuid: str) -> Any:
        """Return a device's handle; None if the driver does not know it."""
        if uuid not in self.handles and uuid not in self.uuids():  # a MIG instance, perhaps
            self.handles[uuid] = self.ask("nvmlDeviceGetHandleByUUID", uuid)
        return self.handles[uuid]

    def require_alive(self, handle: Any) -> None:
        """Raise GpuLostError for a GPU that cannot even tell its UUID."""
        _, code, message = self.answer("nvmlDeviceGetUUID", handle)
        if code in (*_GONE, UNKNOWN):
            raise GpuLostError(f'NVML says "{message}"')

    def processes(self, kind: str, handle: Any) -> list[Any] | None:
        """Return the "Compute", "Graphics" or "MPSCompute" processes. R470 has the older call."""
        function = f"nvmlDeviceGet{kind}RunningProcesses"
        found: list[Any] | None = self.call(function, handle)
        return self.call(f"{function}_v2", handle) if found is None else found

    def uncorrected_errors(self, handle: Any) -> int | None:
        """Return the memory errors that ECC could not correct, since the driver was loaded."""
        count: int | None = self.call(
            "nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _VOLATILE
        )
        return count

    def needed_recovery(self, handle: Any) -> str | None:
        """Return what the driver says must be done before the GPU can work again."""
        fields = self.call("nvmlDeviceGetFieldValues", handle, [_RECOVERY_ACTION])
        known = fields and fields[0].nvmlReturn == 0
        return _RECOVERIES.get(fields[0].value.uiVal) if known else None

    def condition(self, handle: Any) -> tuple[str | None, bool]:
        """Return why the GPU is unusable (or None), and whether it allows only one process."""
        mode = self.call("nvmlDeviceGetComputeMode", handle)
        if mode == _PROHIBITED:
            return "its compute mode is PROHIBITED", False
        recovery = self.needed_recovery(handle)
        return recovery and f"the driver says that it needs {recovery}", mode in _EXCLUSIVE

    def memory_mib(self, handle: Any) -> tuple[int, int] | tuple[None, None]:
        """Return the total and the used memory."""
        # Only the second version of the call leaves the driver's own share out of "used".
        version = getattr(self._library, "nvmlMemory_v2", None)
        info = version and self.call("nvmlDeviceGetMemoryInfo", handle, version=version)
        info = info or self.call("nvmlDeviceGetMemoryInfo", handle)
        return (info.total // MIB, info.used // MIB) if info else (None, None)
