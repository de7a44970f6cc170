"""`cwl-cuda plan`, and menus of instance types."""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import EXAMPLES, PLACEMENT, document, gpus, machine, step, tool, workflow, write

from cwl_cuda.request import menu

BASE = {"vcpus": 1, "ram": 268435456}


@pytest.mark.parametrize(
    ("form", "right"),
    [
        (
            "cuda",
            {"cuda": {"device_count": 1, "driver_version": "11.0", "hardware_capability": "9.0"}},
        ),
        (
            "flat",
            {
                "cuda_device_count": 1,
                "cuda_driver_version": "11.0",
                "cuda_hardware_capability": "9.0",
            },
        ),
        (
            "gpu",
            {
                "gpu": {
                    "stack": "cuda",
                    "device_count": 1,
                    "driver_version": "11.0",
                    "hardware_target": ["9.0"],
                    "vram": 0,
                }
            },
        ),
    ],
)
def test_constraints_in_each_format_need_no_driver(cli, nvml, form, right):
    nvml.set(init_error=12)
    hint = {
        "arv:CUDARequirement": {"minCUDADriverVersion": "11.0", "minCUDAHardwareCapability": "9.0"}
    }
    (planned,) = cli(
        "plan", "--json", "--constraints-format", form, document(tool(hints=hint))
    ).json["steps"]
    assert (planned["runtime_constraints"], planned["fits"]) == (BASE | right, False)


def test_a_lone_tools_expressions_are_evaluated_only_with_its_inputs(cli):
    sizes = {"ResourceRequirement": {"coresMin": "$(inputs.n)", "ramMin": 1000}}
    process = tool(
        requirements=gpus("$(inputs.n)", 8, cudaComputeCapability=["9.0", "8.0"], cudaVram=100)
        | sizes
    )
    del process["inputs"]["n"]["default"]
    process["inputs"]["n"]["type"] = "int"
    argv = ("plan", "--simulate", machine(), document(process))
    gpu = {
        "stack": "cuda",
        "driver_version": "11.0",
        "hardware_target": ["8.0", "9.0"],
        "vram": 100 * 2**20,
    }
    for job, count, fits in (([write("job.json", {"n": 3})], 3, True), ([], None, None)):
        (planned,) = cli(*argv, *job, "--json").json["steps"]
        assert planned["runtime_constraints"] == {
            "vcpus": count,
            "ram": 1000 * 2**20,
            "gpu": {**gpu, "device_count": count},
        }
        assert planned["fits"] is fits


def test_every_step_is_listed_and_none_is_run(cli, journal):
    inner = workflow(
        big=step(tool(requirements=gpus(9))), later=step(tool(requirements=gpus("$(inputs.n)")))
    )
    steps = {
        "a": step(tool(journal.script())),
        "b": step(inner, out=[]),
        "c": step(tool(hints=gpus() | {PLACEMENT: {"model": "T4"}})),
    }
    argv = ("--simulate", machine(), document(workflow(**steps) | {"outputs": {}}))
    result = cli("plan", "--json", *argv)
    assert [(s["step"], s["fits"]) for s in result.partial["steps"]] == [
        ("a", True),
        ("b/big", False),
        ("b/later", None),
        ("c", False),
    ]
    assert (result.code, result.partial["steps"][0]["runtime_constraints"], journal.started) == (
        1,
        BASE,
        [],
    )
    table = cli("plan", *argv).out
    assert (
        "an unknown number of GPUs" in table and "b/big cannot run" in table and "(hint)" in table
    )


def test_steps_are_in_the_documents_order(cli):
    steps = cli("plan", "--json", "--simulate", "dgx-a100", EXAMPLES / "cpu-then-gpu.cwl").json[
        "steps"
    ]
    assert [entry["step"] for entry in steps] == ["prepare", "compute"]


def test_require_gpus_changes_the_exit_code(cli):
    argv = ("--simulate", machine(), document(tool(hints=gpus(9))))
    assert (cli("plan", *argv).code, cli("plan", "--require-gpus", *argv).code) == (0, 1)


def kind(price, count=0, capability="", driver="", **more):
    cuda = {"DeviceCount": count, "HardwareCapability": capability, "DriverVersion": driver}
    return {
        "Price": price,
        "VCPUs": 4,
        "RAM": "4GB",
        "IncludedScratch": "2GiB",
        "CUDA": cuda,
        **more,
    }


TYPES = {
    "costly": kind(4.4, 2, "9.0", "11.0"),
    "best": kind(2.2, 1, "9.0", "11.0"),
    "low_capability": kind(2.1, 1, "8.0", "11.0"),
    "low_driver": kind(2.1, 1, "9.0", "10.0"),
    "cheap_gpu": kind(2.0, 1, "8.0", "10.0"),
    "invalid_gpu": kind(1.9, 1, "12.0.12", "12.0.12"),
    "non_gpu": kind(1.1),
}


def planned(cli, types, requirements, *options):
    source = types if isinstance(types, str) else write("menu.json", {"InstanceTypes": types})
    result = cli(
        "plan",
        "--json",
        "--instance-types",
        source,
        *options,
        document(tool(requirements=requirements)),
    )
    return result.partial["steps"][0], result


@pytest.mark.parametrize(
    ("count", "capability", "driver", "right"),
    [
        (1, "9.0", "11.0", "best"),
        (2, "9.0", "11.0", "costly"),
        (1, "8.0", "11.0", "low_capability"),
        (1, "9.0", "10.0", "low_driver"),
        (0, "9.0", "11.0", "non_gpu"),
        (3, "9.0", "11.0", None),
    ],
)
def test_the_cheapest_fit_is_chosen(cli, count, capability, driver, right):
    entry, result = planned(
        cli, TYPES, gpus(count, cudaComputeCapability=capability, cudaVersionMin=driver)
    )
    assert (entry["instance_type"], entry["fits"], result.code) == (
        right,
        bool(right),
        int(not right),
    )
    assert entry["price"] == (right and TYPES[right]["Price"])
    assert result.warnings == 1 and "invalid_gpu is skipped" in result.err
    assert right or all(
        f"  {name}: it has" in entry["reason"] for name in TYPES if name != "invalid_gpu"
    )


SIZES = {
    "small": kind(1, RAM="1000MiB"),
    "roomy": kind(2, RAM="2000MiB"),
    "b-wide": kind(3, VCPUs=16),
    "a-wide": kind(3, VCPUs=16),
    "narrow": kind(3, VCPUs=8),
    "disk": kind(4, AddedScratch="1TB"),
    "spot": kind(0.1, Preemptible=True),
}


@pytest.mark.parametrize(
    ("asked", "options", "right"),
    [
        ({"ramMin": 950}, [], "small"),
        ({"ramMin": 951}, [], "roomy"),
        ({"ramMin": 900}, ["--reserve-ram", 51], "roomy"),
        ({"ramMin": 900, "coresMin": 2}, ["--reserve-ram-per-core", 26], "roomy"),
        ({"coresMin": 5}, [], "a-wide"),
        ({"tmpdirMin": 1025}, [], "disk"),
        ({}, ["--preemptible"], "spot"),
    ],
)
def test_cores_ram_scratch_and_ties(cli, asked, options, right):
    assert (
        planned(cli, SIZES, {"ResourceRequirement": asked}, *options)[0]["instance_type"] == right
    )


def test_a_missing_price_is_warned_of(cli):
    entry, result = planned(cli, {"paid": kind(1), "forgotten": kind(None)}, {})
    assert entry["instance_type"] == "forgotten" and "no Price is given for forgotten" in result.err


def test_an_image_counts_twice(cli):
    image = {"DockerRequirement": {"dockerImageId": write("tool.sif", "x" * 2**20)}}
    for tmpdir, right in ((1022, "small"), (1023, "disk")):
        assert (
            planned(
                cli, SIZES, image | {"ResourceRequirement": {"tmpdirMin": tmpdir}}, "--singularity"
            )[0]["instance_type"]
            == right
        )


def test_the_gpu_block_with_its_memory_and_stack(cli):
    path = str(EXAMPLES / "instance-types.yml")
    assert [
        planned(cli, path, gpus(cudaVram=mib))[0]["instance_type"] for mib in (15360, 15361)
    ] == ["t4", "a100"]
    amd = {"amd": kind(1, GPU={"Stack": "rocm", "DeviceCount": 1, "HardwareTarget": "gfx1100"})}
    assert planned(cli, amd, gpus())[0]["instance_type"] is None


@pytest.mark.parametrize(
    "content", [TYPES, {"Clusters": {"zzzzz": {"Services": {}, "InstanceTypes": TYPES}}}]
)
def test_a_menu_stands_alone_or_in_a_clusters_configuration(cli, content):
    Path("menu.yml").write_bytes(
        ("\ufeff" + json.dumps(content, indent=1).replace("\n", "\r\n")).encode()
    )
    assert planned(cli, "menu.yml", gpus(2))[0]["instance_type"] == "costly"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: b", "no InstanceTypes"),
        ("InstanceTypes: {}", "no usable"),
        ("InstanceTypes:\n  a: {RAM: lots}", "menu.yml:2: RAM"),
        ("a: {Price: -1}", "Price"),
        ("a: {Price: 1, Slurm: {gres: x}}", "Did you mean Gres?"),
    ],
)
def test_a_bad_menu(cli, text, words):
    assert cli("plan", "--instance-types", write("menu.yml", text), document(tool())).refused(words)


class Cluster(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if self.path == "/absent" else 200)
        self.end_headers()
        try:
            if self.path == "/arvados/v1/config":
                self.wfile.write(
                    json.dumps({"ClusterID": "zzzzz", "InstanceTypes": TYPES}).encode()
                )
            self.wfile.write(
                b"<html>: {" * (self.path == "/login") + b" " * 3 * 2**20 * (self.path == "/huge")
            )
            for _ in range(100 * (self.path == "/drip")):
                self.wfile.write(b" ")
                time.sleep(0.05)
        except OSError:
            pass

    def log_message(self, *args):
        pass


def test_a_menu_from_a_url(cli, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Cluster)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://me:secret@127.0.0.1:{server.server_port}"

    def refused(path, words):
        result = cli("plan", "--instance-types", url + path, document(tool()))
        return result.refused(words) and "secret" not in result.err

    try:
        assert planned(cli, f"{url}/arvados/v1/config", gpus(2))[0]["instance_type"] == "costly"
        assert (
            refused("/absent", "404")
            and refused("/huge", "limit")
            and refused("/login", "not valid")
        )
        monkeypatch.setattr(menu, "TIMEOUT", 0.5)
        assert refused("/drip", "timed out")
    finally:
        server.shutdown()
        server.server_close()
    assert refused("/", "Connection refused")


@pytest.mark.parametrize("variable", ["PATH", "SLURM_CONF"])
def test_a_menu_gives_sbatchs_options_away_from_the_cluster(cli, monkeypatch, variable):
    monkeypatch.setenv(variable, os.path.abspath(write("empty", "")))
    site = ("--gpu-config", EXAMPLES / "slurm/gpu-partition.yml", "--sbatch=-A\xa0lab")
    result = cli("plan", "--json", *site, document(tool(requirements=gpus(2))))
    assert result.code == 0 and result.err.count("Slurm does not answer here") == 1
    words = {"--partition=gpu", "--gres=gpu:a100:2", "--account=lab", "--qos=normal"}
    assert words <= set(result.json["steps"][0]["sbatch"])
