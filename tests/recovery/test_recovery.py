"""The pure parts of recovery: causes, plans and the health of GPUs."""

import csv
from dataclasses import replace

import pytest
from support import shared

from cwl_cuda import GpuRequest, Need
from cwl_cuda.recovery.diagnosis import Ending, MemoryRetry, diagnose
from cwl_cuda.recovery.health import GpuHealth
from cwl_cuda.recovery.policy import Failure, Rules, plan_next

LINES = {
    "gpu-memory": """
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 256.00 GiB. GPU 0 has a total capacity
torch.AcceleratorError: CUDA error: out of memory
RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58
RESOURCE_EXHAUSTED: Out of memory while trying to allocate 256.00GiB with allocator GPU_0_bfc
RESOURCE_EXHAUSTED: Failed to allocate request for 32.00MiB (33554432B) on device ordinal 0
Out of memory allocating 8,796,093,022,208 bytes (allocated so far: 0 bytes).
CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY
cuFFT error: CUFFT_ALLOC_FAILED
cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`
cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
CURAND_STATUS_ALLOCATION_FAILED
std::bad_alloc: cudaErrorMemoryAllocation: out of memory
NCCL WARN Cuda failure 2 'out of memory'
cudaMalloc GpuBuffer::Allocate failed out of memory
ERROR: CudaCustomAllocator out of memory
ERROR: out of memory in src/acc/cuda/custom_allocator.cuh at line 436 (error-code 2)
Failed copying input tensor from /device:CPU:0 to /device:GPU:0: Dst tensor is not initialized.
ValueError: No available memory for the cache blocks.
4.38 GiB KV cache is needed, which is larger than the available KV cache memory (0.85 GiB)
max seq len (32768) is larger than the maximum number of tokens that can be stored in KV cache (960)
Free memory on device (3.27/15.98 GiB) on startup is less than desired GPU memory utilization (0.9)
RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.
RuntimeError: Failed to allocate 131072 bytes on device 'cuda:0'
RESOURCE_EXHAUSTED: Failed to allocate 19.9 GiB on device ordinal 0
RESOURCE_EXHAUSTED: failed to allocate memory
Kokkos ERROR: Cuda memory space failed to allocate 128 MiB (label="x")
[TRT] [E] Error Code 2: OutOfMemory (Requested size was 805306368 bytes.)
NCCL WARN Failed to CUDA calloc 536870912 bytes
call to cuMemAlloc returned error 2: Out of memory
Check failed: error == cudaSuccess (2 vs. 0)  out of memory
Error creating array posq: clCreateBuffer CL_MEM_OBJECT_ALLOCATION_FAILURE (-4)
""",
    "gpu-fault": """
RuntimeError: CUDA error: uncorrectable ECC error encountered
CUDA error #214 (cudaErrorECCUncorrectable)
CUDA error: uncorrectable NVLink error detected during the execution
CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error
CUDA error: CUDA-capable device(s) is/are busy or unavailable
pynvml.NVMLError_GpuIsLost: GPU is lost
Unable to determine the device handle for GPU 0000:3B:00.0: Unknown Error
NVRM: Xid (PCI:0000:3b:00): 79, pid=1234, name=python
""",
    "other": """
CUDA error: an illegal memory access was encountered
CUDA error: device-side assert triggered
CUDA error: no kernel image is available for execution on the device
NVRM: Xid (PCI:0000:3b:00): 13, Graphics Exception
Volatile Uncorr. ECC
RESOURCE_EXHAUSTED: Out of memory allocating 8796093022208 bytes.
OOM when allocating tensor with shape[9] on /job:localhost/device:CPU:0 by allocator cpu
DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes
cudaHostAlloc failed: out of memory
RuntimeError: Failed to allocate 131072 bytes on device 'cpu'
Kokkos ERROR: Host memory space failed to allocate 128 MiB (label="x")
java.lang.OutOfMemoryError: Java heap space
terminate called after throwing an instance of 'std::bad_alloc'
Allocator (GPU_0_bfc) ran out of memory. The caller indicates that this is not a failure
If you encounter CUDA out of memory, try a smaller --max-msa
""",
}
OOM, FAULT, BUG = (text.split("\n")[1] for text in LINES.values())


def cause(*streams, hint=None, **ending):
    return diagnose(Ending(streams=streams, **{"had_gpus": True, **ending}), hint).cause


@pytest.mark.parametrize("expected", LINES)
def test_each_kind_of_message(expected):
    lines = LINES[expected].strip().splitlines()
    assert {line: cause(f"step 1\n{line}\nexit\n") for line in lines} == dict.fromkeys(
        lines, expected
    )


def test_messages_that_users_have_reported():
    with open(shared("") / "gpu-errors.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert rows and [cause(row["message"]) for row in rows] == [
        row["cause"].replace("none", "other") for row in rows
    ]


def test_which_sign_outranks_which():
    assert cause(f"{OOM}\n{BUG}") == "other" and cause(f"{BUG}\n{OOM}") == "gpu-memory"
    assert cause(FAULT, f"{BUG}\n{OOM}") == "gpu-fault"
    assert cause(OOM, reported="time-limit") == "time-limit"
    assert cause(OOM, temporary=True, hint=MemoryRetry()) == "gpu-memory"
    assert cause(BUG, temporary=True) == "temporary"
    assert cause(OOM, had_gpus=False) == "other"
    assert cause("x" * 1799 + OOM + "y" * 60000) == "gpu-memory"


def test_the_arvados_hint_reads_ram_out_of_the_output():
    assert cause("std::bad_alloc", hint=MemoryRetry()) == "host-memory"
    assert cause("", hint=MemoryRetry(), exit_code=137) == "host-memory"
    assert cause("", exit_code=137) == "other"
    own = MemoryRetry(pattern="^whoops$")
    assert cause("a\nWhoops\nb", hint=own) == "host-memory" != cause("bad_alloc", hint=own)


NEED = Need(ram_min=100, ram_max=150, gpu=GpuRequest(share=True, vram_mib=4000))


def plan(cause, rules=Rules(), fits=True, **facts):  # noqa: B008
    return plan_next(Failure(cause=cause, need=NEED, **facts), rules, lambda _: fits)


def test_gpu_memory_goes_alone_then_larger_and_never_to_an_equal_card():
    alone = plan("gpu-memory", shared=True).need.gpu
    assert alone == replace(NEED.gpu, share=False)
    assert 40960 < plan("gpu-memory", gpu_mib=40960, largest_mib=46068).need.gpu.vram_mib <= 46068
    for last in (
        plan("gpu-memory", gpu_mib=81559, largest_mib=81920),
        plan("gpu-memory", gpu_mib=40960, largest_mib=81920, fits=False),
        plan("gpu-memory"),
    ):
        assert last.need is None and "No card is enough" in last.message


def test_ram_grows_from_what_the_step_had():
    assert plan("host-memory", ram_mib=150).need.ram_min == 300
    assert plan("host-memory", Rules(ram_multiplier=1.5), ram_mib=100).need.ram_min == 150
    assert plan("host-memory", fits=False).need is None


@pytest.mark.parametrize(
    ("cause", "rules", "facts", "repeated"),
    [
        ("other", Rules(), {}, False),
        ("other", Rules(any_cause=True), {}, True),
        ("time-limit", Rules(any_cause=True), {}, False),
        ("cluster", Rules(), {"retries_used": 1}, True),
        ("cluster", Rules(), {"retries_used": 2}, False),
        ("other", Rules(), {"retries_used": 2, "excused": True}, True),
        ("gpu-fault", Rules(), {"excused": True, "tries": 3}, False),
        ("gpu-fault", Rules(retries=0), {"excused": True}, False),
    ],
)
def test_what_is_repeated(cause, rules, facts, repeated):
    assert (plan(cause, rules, **facts).need is not None) == repeated


def test_pauses_grow_to_a_limit():
    pauses = [plan("temporary", Rules(retries=9999), retries_used=n).pause for n in (0, 1, 5000)]
    assert pauses == [3, 6, 300]


def test_only_failures_in_a_row_make_a_gpu_suspect():
    health = GpuHealth()
    assert [health.note_failure(step, [0]) for step in "ab"] == [[], []]
    assert health.end_streaks([0]) == ["a", "b"] and health.calm
    assert [health.note_failure(step, [0, n]) for n, step in enumerate("cde", 1)] == [[], [], [0]]


@pytest.mark.parametrize(
    ("fared", "sick"),
    [
        ([(1, True), (1, True), (2, False)], True),
        ([(1, True), (1, False), (2, False)], False),
        ([(1, None), (1, True), (2, None)], True),
        ([(1, None), (1, None), (2, None)], False),
        ([(0, True), (0, True), (0, True)], False),
    ],
)
def test_the_witnesses_decide(fared, sick):
    health = GpuHealth()
    health.open_trials([0], "abc")
    verdicts = []
    for step, (gpu, succeeded) in zip("abc", fared, strict=True):
        assert health.held_back == {0}
        verdicts += health.testify(step, [gpu], succeeded)
    assert verdicts == [(0, sick)] and health.held_back == ({0} if sick else set())
