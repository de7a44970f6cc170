"""What programs print when a GPU is full or faulty."""

import functools
import re
from typing import NamedTuple

from cwl_cuda.base.causes import GPU_FAULT, GPU_MEMORY, OTHER

_LONGEST_LINE = 2000  # characters that are matched at a time, which bounds the patterns' cost
_OVERLAP = 200


class Message(NamedTuple):
    """A case-insensitive pattern for a line. With no cause, the line only resembles a GPU error."""

    cause: str | None
    program: str
    pattern: str


# The first row that matches a line decides what the line says.
MESSAGES = tuple(
    Message(*row)
    for row in (
        # Advice, and warnings after which the program goes on.
        (None, "TensorFlow", r"failed to allocate .* from device: CUDA_ERROR_OUT_OF_MEMORY"),
        (None, "TensorFlow, XLA", r"indicates that this is not a failure"),
        (None, "ColabFold", r"if you (encounter|run into|get|see)\b.*(out of memory|\bOOM\b)"),
        # Host memory. CUDA reports a lack of pinned host memory like a lack of GPU memory.
        (None, "CUDA", r"HostAlloc|MallocHost|MemAllocHost|HostRegister|pinned (host )?memory"),
        (None, "TensorFlow, XLA", r"\bon host\b|device:CPU:\d+ by|allocator (mkl)?cpu|_host_bfc"),
        (None, "PyTorch", r"DefaultCPUAllocator"),
        (None, "Linux", r"out of memory: kill|oom[-_]kill"),
        (GPU_FAULT, "CUDA", r"ECC_?Uncorrectable|uncorrectable (ECC|NVLink) error"),
        (GPU_FAULT, "CUDA", r"NVLink_?Uncorrectable|HARDWARE_?STACK_?ERROR|hardware stack error"),
        (GPU_FAULT, "CUDA", r"ERROR_?CONTAINED\b|peer GPU memory over nvlink or a hardware error"),
        (GPU_FAULT, "CUDA", r"DEVICES?_?UNAVAILABLE|CUDA-capable device.* busy or unavailable"),
        (GPU_FAULT, "NVML", r"GPU.?IS.?LOST|GPU requires reset|NVML_ERROR_RESET_REQUIRED"),
        (GPU_FAULT, "nvidia-smi", r"unable to determine the device handle for GPU"),
        (GPU_FAULT, "NVIDIA's driver", r"GPU has fallen off the bus|double.bit ECC error"),
        # Not every Xid: 13, 31 and 43 are what a program's own bug causes.
        (GPU_FAULT, "NVIDIA's driver", r"\bXid( \(\S+\))?:? (48|64|74|79|9[45]|119|120|140|149)\b"),
        (GPU_MEMORY, "CUDA runtime", r"cudaErrorMemoryAllocation"),
        (GPU_MEMORY, "CUDA driver, Numba, OpenMM", r"CUDA_ERROR_OUT_OF_MEMORY"),
        (GPU_MEMORY, "cuBLAS, cuDNN, cuFFT, cuSOLVER, cuSPARSE", r"\bCU[A-Z]+_\w*ALLOC_FAILED"),
        (GPU_MEMORY, "cuRAND, cuDNN 9", r"\bCU[A-Z]+_STATUS_(\w*DEVICE_)?ALLOCATION_FAILED"),
        # These libraries fail this way when the GPU has no room for their workspace.
        (GPU_MEMORY, "cuBLAS", r"CUBLAS_STATUS_NOT_INITIALIZED.*cublasCreate"),
        (GPU_MEMORY, "cuSOLVER", r"CUSOLVER_STATUS_INTERNAL_ERROR.*cusolverDnCreate"),
        (GPU_MEMORY, "cuDNN", r"create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR"),
        (GPU_MEMORY, "NCCL", r"failed to CUDA c?alloc"),
        (GPU_MEMORY, "RAPIDS", r"rmm::(out_of_memory|bad_alloc)|std::bad_alloc: out_of_memory"),
        (GPU_MEMORY, "TensorRT", r"Error Code \d+: OutOfMemory"),
        (GPU_MEMORY, "PyTorch", r"torch\.(cuda\.)?OutOfMemoryError"),
        (GPU_MEMORY, "JAX", r"out of memory while trying to allocate"),
        (GPU_MEMORY, "JAX", r"RESOURCE_EXHAUSTED: .*failed to allocate request for"),
        (GPU_MEMORY, "XLA, Warp", r"failed to allocate .* on device (ordinal|'cuda)"),
        (GPU_MEMORY, "TensorFlow", r"RESOURCE_?EXHAUSTED.*failed to allocate memory"),
        (GPU_MEMORY, "TensorFlow", r"OOM when allocating|Dst tensor is not initialized"),
        (GPU_MEMORY, "CuPy", r"cupy\.cuda\.memory\.OutOfMemory|bytes \(allocated so far"),
        (GPU_MEMORY, "ONNX Runtime", r"failed to allocate memory for requested buffer"),
        (GPU_MEMORY, "vLLM", r"no available memory for the cache blocks"),
        (GPU_MEMORY, "vLLM", r"larger than the (available|maximum number of tokens) .*KV cache"),
        (GPU_MEMORY, "vLLM", r"less than desired GPU memory utilization"),
        (GPU_MEMORY, "SGLang", r"not enough memory.*mem-fraction-static"),
        (GPU_MEMORY, "OpenCL", r"CL_MEM_OBJECT_ALLOCATION_FAILURE"),
        (GPU_MEMORY, "Vulkan", r"Error_?Out_?Of_?Device_?Memory"),
        (GPU_MEMORY, "Kokkos", r"Kokkos.*\bCuda memory space failed to allocate"),
        (GPU_MEMORY, "Caffe", r"\(2 vs\. 0\) +out of memory"),
        (GPU_MEMORY, "OpenACC", r"cuMemAlloc\w* returned error 2\b"),
        (GPU_MEMORY, "Boltz, fairseq", r"ran out of memory, skipping batch"),
        # The text of cudaGetErrorString, in a program's own message that also mentions the GPU.
        (
            GPU_MEMORY,
            "PyTorch, dorado, Parabricks, Amber, RELION, NAMD, NCCL, llama.cpp",
            r"(cuda|gpu|\bcu(Mem|Ctx)|\.cuh?\b).*out.of.memory|out.of.memory.*(cuda|gpu|\.cuh?\b)",
        ),
        (GPU_MEMORY, "many", r"(out of|not enough|insufficient) (free )?(GPU|CUDA|device) memory"),
        # A bug in the program. It overrides an earlier memory error that the program survived.
        (OTHER, "CUDA", r"illegal (memory access|instruction was)|ERROR_?ILLEGAL_?ADDRESS"),
        (OTHER, "CUDA", r"device-side assert triggered|misaligned address"),
    )
)


# After these lines a program skips one of its inputs, and still exits with 0. They are plain
# text, because all the output of every GPU step is searched for them.
_DROPPED_RESULT = (
    b"ran out of memory, skipping",  # Boltz, fairseq
    b"Ran out of memory, skipping",
    b". Not Enough GPU memory?",  # ColabFold
)
_ABOUT_MEMORY = re.compile(rb"memory|alloc|oom\b|status_|tensor|cache", re.IGNORECASE)


def find_dropped_result(output: bytes) -> str | None:
    """Return a line which says that a result was skipped for lack of GPU memory."""
    for text in _DROPPED_RESULT:
        if (at := output.find(text)) >= 0:
            before = re.split(rb"[\r\n]", output[max(0, at - _OVERLAP) : at])[-1]
            after = output[at : at + _OVERLAP].splitlines()[0]
            return (before + after).decode(errors="replace").strip()
    return None


def find_lack_of_memory(output: bytes) -> str | None:
    """Return any line which says that GPU memory ran out, even if the program went on."""
    for line in filter(_ABOUT_MEMORY.search, output.splitlines()):
        found = read_cause(line.decode(errors="replace"))
        if found and found[0] == GPU_MEMORY:
            return found[1]
    return None


def read_cause(output: str) -> tuple[str, str] | None:
    """Return the cause found in a failed GPU step's output, and the line that shows it.

    A GPU fault takes precedence, because any error can follow one. Otherwise the last match wins.
    """
    found = None
    for line in output.splitlines():
        for start in range(0, len(line), _LONGEST_LINE - _OVERLAP):
            piece = line[start : start + _LONGEST_LINE]
            cause = _cause_of(piece) if _any_cause_pattern().search(piece) else None
            if cause == GPU_FAULT:
                return cause, piece
            found = (cause, piece) if cause else found
    return found


def _cause_of(line: str) -> str | None:
    return next((m.cause for m in MESSAGES if re.search(m.pattern, line, re.IGNORECASE)), None)


@functools.cache
def _any_cause_pattern() -> re.Pattern[str]:
    return re.compile("|".join(m.pattern for m in MESSAGES if m.cause), re.IGNORECASE)
