"""Reading a host, and the limits that a run inherits."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from support import TESTS, machine, write

import cwl_cuda
from cwl_cuda.hardware.discovery import read_host
from cwl_cuda.hardware.masks import apply_masks
from cwl_cuda.hardware.monitor import Monitor
from cwl_cuda.hardware.nvml import Nvml
from cwl_cuda.hardware.sysfs import Sysfs

SWITCH = "FFFFFFFF:FF:FF.0"


def sysfs(**devices):
    """Make a /sys in which each bus id has a path of bridges, a node and CPUs."""
    Path("sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    for bus_id, (path, node, cpus) in devices.items():
        folder = Path("sys/devices", path, bus_id).absolute()
        write(folder / "numa_node", f"{node}\n")
        write(folder / "local_cpulist", f"{cpus}\n")
        Path("sys/bus/pci/devices", bus_id).symlink_to(folder)
    return Sysfs(Path("sys"))


class RecordedH200:
    """Answers as a real H200 in a virtual machine did."""

    NVMLError, nvmlMemory_v2 = pynvml.NVMLError, pynvml.nvmlMemory_v2
    ANSWERS = json.loads((TESTS / "standin/nvml-h200.json").read_text())

    def __getattr__(self, name):
        def call(*args, version=None):
            if name == "nvmlInit" or "GetHandleBy" in name:
                return "handle"
            key = f"{name}(v2)" if version else name
            answer = self.ANSWERS.get(key, {"raises": "NVMLError_NotSupported"})
            if "raises" in answer:
                raise getattr(pynvml, answer["raises"])()
            value = answer["returns"]
            return SimpleNamespace(**value) if isinstance(value, dict) else value

        return call


def test_a_real_cards_answers(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", RecordedH200())
    host = read_host(Nvml(), sysfs(**{"0000:00:06.0": ("pci0000:00", -1, "0-15")}))
    (gpu,) = host.gpus
    assert (gpu.name, str(gpu.compute_capability), gpu.memory_mib) == ("NVIDIA H200", "9.0", 143771)
    assert (gpu.bus_id, gpu.numa_node, gpu.cpus) == ("0000:00:06.0", 0, set(range(16)))
    assert (str(host.cuda_version), host.driver_version) == ("13.0", "580.178.04")
    idle = Monitor(simulated=False).activity([gpu.uuid])[gpu.uuid]
    assert (idle.used_mib, idle.processes, idle.utilization) == (0, (), 0)


def test_nvlink_direct_and_through_a_switch(nvml):
    bus = [nvml.gpu(index)["bus_id"] for index in range(2)]
    nvml.set(
        {"nvlinks": [bus[1], None, bus[1]]},
        {"nvlinks": [bus[0]] * 2},
        {"nvlinks": [SWITCH] * 12},
        {"nvlinks": [SWITCH] * 12},
    )
    assert cwl_cuda.discover().links == (
        ("X", "NV2", "PHB", "PHB"),
        ("NV2", "X", "PHB", "PHB"),
        ("PHB", "PHB", "X", "NV12"),
        ("PHB", "PHB", "NV12", "X"),
    )


def test_sysfs_gives_affinity_first_and_ancestry_where_nvml_does_not(nvml):
    nvml.set(*[{"cpu_mask": 0b11}] * 6, unsupported=["nvmlDeviceGetTopologyCommonAncestor"])
    paths = [
        "pci0000:00/r1/up/d1",
        "pci0000:00/r1/up/d2",
        "pci0000:00/r1/up/d3/up2/d4",
        "pci0000:00/r2",
        "pci0000:40/r3",
        "pci0000:80/r4",
    ]
    tree = sysfs(**{f"abcd:0{n + 1}:00.0": (path, n // 5, "8-9") for n, path in enumerate(paths)})
    host = read_host(Nvml(), tree)
    assert host.links[0] == ("X", "PIX", "PXB", "PHB", "NODE", "SYS")
    assert host.gpus[0].cpus == {8, 9}


CALLS = [
    "Name",
    "PciInfo",
    "CudaComputeCapability",
    "MemoryInfo",
    "CpuAffinity",
    "MemoryAffinity",
    "MigMode",
    "NvLinkState",
    "NvLinkRemotePciInfo",
    "TopologyCommonAncestor",
]


@pytest.mark.parametrize("call", [*CALLS, None])
def test_any_call_may_be_unsupported(cli, nvml, call):
    facts = {"cpu_mask": 1, "node_mask": 1, "nvlinks": [SWITCH]}
    nvml.set(
        facts, facts, unsupported=[f"nvmlDeviceGet{name}" for name in ([call] if call else CALLS)]
    )
    assert cli("place", "--json", "-n", 2).json["uuids"] == ["GPU-a", "GPU-b"]
    assert cli("devices").out.count("GPU-") == 2


def test_gpus_behind_a_device_cgroup_are_left_out_and_the_rest_renumbered(nvml, monkeypatch):
    nvml.set({"denied": True}, {"denied": True}, {}, {})
    monkeypatch.setenv("SLURM_JOB_GPUS", "2,3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert cwl_cuda.place(cwl_cuda.discover(), 2).uuids == ("GPU-c", "GPU-d")


def test_discover_names_a_missing_driver(nvml):
    nvml.set(init_error=12)
    with pytest.raises(cwl_cuda.CwlCudaError, match="NVML Shared Library Not Found"):
        cwl_cuda.discover()


@pytest.mark.parametrize(
    ("mask", "pool"),
    [
        ("3,1", (3, 1)),
        (" 0, 1", (0, 1)),
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("0,0", ()),
        ("1,9,2", (1,)),
        ("2,", (2,)),
        ("GPU-c1", (2,)),
        ("GPU-d,0", (3, 0)),
        ("GPU-c", ()),
        ("GPU-", ()),
    ],
)
def test_the_mask_is_read_as_cuda_reads_it(mask, pool):
    uuids = ["GPU-aaaa", "GPU-c222", "GPU-c111", "GPU-dddd"]
    described = cwl_cuda.load_machine(write("m.json", {"gpus": [{"uuid": uuid} for uuid in uuids]}))
    assert apply_masks(described, {"CUDA_VISIBLE_DEVICES": mask}).pool == pool


@pytest.mark.parametrize(
    ("mask", "uuids"),
    [
        ("MIG-2", ["MIG-2"]),
        ("MIG-GPU-a/1/0", ["MIG-1"]),
        ("0", ["MIG-1", "MIG-2"]),
        ("1", ["GPU-b"]),
    ],
)
def test_mig_instances_in_the_mask(nvml, monkeypatch, mask, uuids):
    parts = [
        {"uuid": f"MIG-{n}", "name": "3g.20gb", "memory_mib": 20000, "instance": n} for n in (1, 2)
    ]
    nvml.set({"mig": parts}, {})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    host = cwl_cuda.discover()
    assert [host.gpus[index].uuid for index in host.pool] == uuids


def test_devices_draws_sockets_and_islands(cli, monkeypatch):
    drawn = cli("devices", "--simulate", "dgx1-v100").out
    assert "NUMA node 1, CPUs 20-39,60-79\n├─ GPU 4" in drawn
    assert "NVLink island: GPUs 0-7 (some pairs joined, by NV1 or NV2)" in drawn
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert cli("devices", "--machine", machine()).out.count("not in the pool") == 3


def test_doctor_names_each_remedy(cli, nvml, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    nvml.set({"cpu_mask": 2**64 - 1})
    healthy = cli("doctor")
    assert healthy.code == 0 and "driver 550.54.15" in healthy.out and "FAIL" not in healthy.out
    nvml.set(init_error=18)
    monkeypatch.setenv("CWL_CUDA_STATE_DIR", write("a-file", ""))
    broken = cli("doctor", "--gpu-config", write("site.yml", "gpu-polcy: pack"))
    assert (broken.code, broken.out.count("FAIL")) == (1, 3)
    assert all(
        words in broken.out for words in ("Reboot", "Did you mean gpu-policy", "CWL_CUDA_STATE_DIR")
    )
