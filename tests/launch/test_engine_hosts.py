"""Real engines on unusual hosts, --engine-args, and `doctor --image`."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import PLACEMENT, document, gpus, host_machine, machine, tool, until, write
from test_engines import PROBE, contained, facts, started

from cwl_cuda.backends.local import engine_facts

pytestmark = pytest.mark.engine("containers")


@pytest.fixture
def in_front(monkeypatch):
    """Put a script in front of a real command, which it has as "$real"."""

    def wrap(name, script, real=None):
        head = f"#!/bin/sh\nreal={shutil.which(real or name)}; here={Path.cwd()}\n"
        os.chmod(write(f"bin/{name}", f'{head}{script}\nexec "$real" "$@"\n'), 0o755)
        monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")

    return wrap


def specification(monkeypatch, *names):
    devices = "".join(f'- name: "{name}"\n' for name in names)
    write("cdi/nvidia.yaml", f"kind: nvidia.com/gpu\ndevices:\n{devices}")
    monkeypatch.setattr(engine_facts, "CDI_FOLDERS", ["cdi"])


@pytest.mark.parametrize("name", ["docker", "podman5"])
def test_where_no_gpu_is_filtered_out_the_mask_is_set_inside(cli, engine, monkeypatch, name):
    options, image = engine(name)
    monkeypatch.setattr(engine_facts, "is_wsl", lambda: name == "docker")
    specification(monkeypatch, "all")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    path = document(contained(image, PROBE, gpus()))
    for ids, mask in (("uuid", "GPU-c"), ("index", "2")):
        seen = facts(cli("--machine", machine(), "--gpu-ids", ids, *options, path).printed)
        assert seen["CUDA_VISIBLE_DEVICES"] == mask and "nvidia2" in seen["devices"]


def test_a_docker_that_is_podman_gets_podmans_flags(cli, engine, in_front):
    _, image = engine("podman4")
    in_front("docker", "", real="podman")
    seen = facts(cli("--machine", machine(), document(contained(image, PROBE, gpus()))).printed)
    assert seen["devices"] == "nvidia0"
    assert "really Podman" in cli("doctor", "--machine", machine()).out


@pytest.mark.parametrize(
    ("info", "jetson", "flags"),
    [
        ({"CDISpecDirs": ["cdi"]}, False, ["--device=nvidia.com/gpu=GPU-a"]),
        ({"Runtimes": {"nvidia": {}}}, True, ["--runtime=nvidia", "NVIDIA_VISIBLE_DEVICES=GPU-a"]),
        ({"Runtimes": {"nvidia": {}}}, False, ["--gpus="]),
    ],
)
def test_docker_gets_the_flags_that_work_on_its_host(
    cli, engine, in_front, monkeypatch, info, jetson, flags
):
    # This Docker is too old for CDI and has no such runtime, so only the flags are checked.
    _, image = engine("docker")
    specification(monkeypatch, "GPU-a")
    monkeypatch.setattr(engine_facts, "is_jetson", lambda: jetson)
    answers = f"info) echo '{json.dumps(info)}'; exit;; run) echo \"$@\"; exit;;"
    in_front("docker", f"case $1 in {answers} esac")
    words = cli("--machine", machine(), document(contained(image, PROBE, gpus()))).printed
    assert all(flag in words for flag in flags) and ("--gpus" in words) == ("--gpus=" in flags)


def test_podman_names_a_gpu_behind_a_device_cgroup_by_the_hosts_index(
    cli, engine, nvml, monkeypatch
):
    options, image = engine("podman5")
    nvml.set({"denied": True}, {"denied": True}, {})
    specification(monkeypatch, 0, 1, 2, 3)
    assert (
        facts(cli(*options, document(contained(image, PROBE, gpus()))).printed)["devices"]
        == "nvidia2"
    )


def test_apptainer_is_told_the_devices_for_nvccli(cli, engine, in_front):
    options, image = engine("apptainer")
    in_front("singularity", 'case "$*" in *--nvccli*) echo "$NVIDIA_VISIBLE_DEVICES"; exit;; esac')
    path = document(contained(image, PROBE, gpus(2)))
    printed = cli("--machine", machine(), "--engine-args", "--nvccli", *options, path).printed
    assert printed == "GPU-a,GPU-b"


def test_under_a_lease_a_container_that_asks_for_none_gets_that_gpu(spawn, engine):
    _, image = engine("docker")
    argv = ("exec", "--machine", machine(), "--", "cwl-cuda", document(contained(image)))
    assert facts(spawn(*argv).result().printed)["devices"] == "nvidia0"


def test_a_containers_memory_is_logged(cli, engine):
    _, image = engine("docker")
    assert "Max memory used" in cli(document(contained(image, "sleep 3"))).err


@pytest.mark.parametrize("when", ["running", "asked"])
def test_a_stop_does_not_wait_long_for_a_hung_daemon(spawn, engine, lab, in_front, when):
    _, image = engine("docker")
    daemon = int((lab.path / "docker/pid").read_text())
    if when == "asked":
        in_front("docker", f'[ "$1" != info ] || {{ kill -STOP {daemon}; touch $here/asked; }}')
    path = document(contained(image, "trap '' TERM; touch started; sleep 15", gpus()))
    run = spawn("--machine", machine(), "--tmpdir-prefix", "tmp/", path)
    try:
        started() if when == "running" else until(Path("asked").exists)
        os.kill(daemon, signal.SIGSTOP)
        run.terminate()
        assert ("may still be running" in run.result(12).err) == (when == "running")
    finally:
        os.kill(daemon, signal.SIGCONT)
        subprocess.run("docker ps -aq | xargs -r docker rm -f", shell=True, capture_output=True)


@pytest.mark.parametrize("asks", [{}, gpus()])
def test_engine_args_reach_the_engine_as_text(cli, engine, asks):
    _, image = engine("docker")
    words = "--shm-size=96m --env 'ODD=a b; $(touch x) `id`'"
    path = document(contained(image, f'{PROBE}; echo "odd=$ODD"', asks))
    seen = facts(cli("--machine", machine(), "--engine-args", words, path).printed)
    assert (seen["shm_kb"], seen["odd"]) == ("98304", "a b; $(touch x) `id`")


@pytest.mark.parametrize(
    "words",
    [
        "--env 'open",
        "--gpus all",
        "--gpus=all",
        "--cpuset-cpus=0",
        "--privileged",
        "--device nvidia.com/gpu=all",
        "--device=/dev/nvidia1",
        "-e NVIDIA_VISIBLE_DEVICES=all",
        "-eCUDA_VISIBLE_DEVICES",
        "--env=CUDA_VISIBLE_DEVICES=0",
        "--name mine",
    ],
)
def test_engine_args_that_would_undo_the_grant_are_refused(cli, words):
    result = cli("--engine-args", words, document(tool(f"touch {Path('ran').absolute()}")))
    assert result.refused("--engine-args") and not Path("ran").exists()


@pytest.mark.parametrize("name", ["docker", "podman5"])
def test_doctor_proves_an_images_grant_from_inside(cli, engine, name):
    options, image = engine(name)
    result = cli("doctor", "--machine", host_machine(), *options, "--image", image)
    assert result.code == 0 and "it has GPU-a alone" in result.out and "on its CPUs" in result.out
    assert os.listdir("state") == []


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--gpus=all", "sees other GPUs too"), ("--cpuset-cpus=0-1", "was granted CPUs")],
)
def test_doctor_finds_an_engine_that_does_not_keep_to_the_grant(cli, engine, in_front, flag, words):
    _, image = engine("docker")
    swap = f"case $word in {flag.partition('=')[0]}=*) word={flag};; esac"
    in_front("docker", f'for word; do shift; {swap}; set -- "$@" "$word"; done')
    result = cli("doctor", "--machine", host_machine(), "--image", image)
    assert result.code == 1 and words in result.out


def test_doctor_tells_an_absent_image_from_one_without_a_shell(cli, engine):
    engine("docker")
    write("root/file", "")
    subprocess.run("tar -cC root . | docker import - shell-less", shell=True, check=True)
    for image, words in (("absent", "it is absent"), ("shell-less", "it has no shell")):
        result = cli("doctor", "--machine", host_machine(), "--image", image)
        assert result.code == 1 and words in result.out


@pytest.mark.parametrize("name", ["docker", "podman5", "apptainer"])
def test_peers_and_apis_reach_every_engine(cli, engine, name):
    options, image = engine(name)
    script = f"{PROBE}; echo icd=`cat /etc/OpenCL/vendors/nvidia.icd`"
    hints = {PLACEMENT: {"peers": "visible", "apis": ["video", "opencl"]}}
    path = document(contained(image, script, gpus(), hints))
    seen = facts(cli("--machine", machine(), *options, path).printed)
    assert (seen["CWL_CUDA_DEVICES"], seen["icd"]) == ("GPU-a", "libnvidia-opencl.so.1")
    assert seen["CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-b,GPU-c,GPU-d"
    if name != "apptainer":
        assert len(seen["devices"].split()) == 4
        assert seen["NVIDIA_DRIVER_CAPABILITIES"] == "compute,utility,video"


def test_a_steps_engine_args_follow_the_runs(cli, engine):
    _, image = engine("docker")
    options = ("--engine-args=-e A=run -e B=run", "--for-step", "*:engine-args=-e B=step,of,it")
    assert cli(*options, document(contained(image, "echo $A $B"))).printed == "run step,of,it"
