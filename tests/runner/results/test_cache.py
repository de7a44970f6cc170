"""--cachedir, with GPUs and with several runs."""

from pathlib import Path

import pytest
from support import (
    await_file,
    document,
    gpus,
    host_machine,
    machine,
    step,
    tool,
    until,
    workflow,
    write,
)

CACHE = ("--cachedir", "cache")


def test_identical_parallel_jobs_run_once(cli, journal):
    each = step(tool(journal.script("sleep 0.2"), gpus()), [1, 1, 2, 1, 2])
    outputs = cli(
        "--simulate", machine(), "--parallel", *CACHE, document(workflow(each=each))
    ).json["each"]
    assert sorted(journal.started) == ["1", "2"]
    assert outputs == [outputs[0], outputs[0], outputs[2], outputs[0], outputs[2]]


def test_a_run_waits_for_another_runs_identical_job_without_a_gpu(spawn, cli, journal):
    where = ("--simulate", machine(2))
    argv = (*where, *CACHE, document(tool(journal.script(await_file("go")), gpus())))
    first = spawn(*argv)
    until(lambda: journal.started)
    second = spawn(*argv)
    second.await_log("waits for an identical job")
    assert [len(gpu["holders"]) for gpu in cli("status", "--json", *where).json["gpus"]] == [1, 0]
    write("go", "")
    assert (first.result().printed, second.result().printed, journal.started) == (
        "GPU-a",
        "GPU-a",
        ["0"],
    )


def test_a_result_without_gpus_serves_only_a_step_that_would_get_none(cli, journal, monkeypatch):
    argv = ("--machine", host_machine(), *CACHE, document(tool(journal.script(), hints=gpus(1, 2))))
    seen = []
    for mask in ("", "0", "3", "0,1", "2,3", "", "1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        seen.append(cli(*argv).printed)
    assert seen == ["", "GPU-a", "GPU-a", "GPU-a", "GPU-a", "", "GPU-a"]
    assert len(journal.started) == 2


@pytest.mark.parametrize("masks", [("0,1", "0,1,2,3"), ("0,1,2,3", "2"), ("0,1,2", "")])
def test_a_range_takes_a_result_made_with_any_count_in_it(cli, journal, monkeypatch, masks):
    counted = tool(journal.script(), gpus(1, 8), arguments=["$(runtime.cudaDeviceCount)"])
    counted["inputs"]["file"] = {"type": "File", "inputBinding": {"position": 2}}
    argv = ("--machine", host_machine(), *CACHE, document(counted), "--file", write("in", "text"))
    seen = []
    for mask in masks:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        seen.append(cli(*argv).printed)
    assert seen[0] == seen[1] and len(journal.started) == 1


def test_a_count_outside_the_range_is_no_hit(cli, journal):
    for low, high in ((1, 1), (2, 3), (4, 4), (2, 4)):
        path = document(tool(journal.script(), gpus(low, high)))
        assert low <= cli("--simulate", machine(), *CACHE, path).printed.count("GPU") <= high
    assert len(journal.started) == 3


def test_a_simulated_result_is_not_used_for_a_real_run(cli, journal):
    path = document(tool(journal.script(), gpus()))
    assert [
        cli(option, host_machine(), *CACHE, path).code for option in ("--simulate", "--machine")
    ] == [0, 0]
    assert len(journal.started) == 2


def test_a_hit_needs_no_free_gpu_and_no_gpu_at_all(cli, spawn, journal, monkeypatch):
    where = ("--machine", host_machine(2))
    path = document(workflow(only=step(tool(journal.script(), gpus(1, 2)))))
    first = cli(*where, *CACHE, path).json
    spawn("exec", *where, "-n", 2, "--", "sh", "-c", await_file("free")).await_log("] got ")
    assert cli(*where, *CACHE, "--gpu-wait", 0, path).json == first
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (cli(*where, *CACHE, path).json, len(journal.started)) == (first, 1)
    assert cli(*where, "--cachedir", "empty", path).refused("CUDA_VISIBLE_DEVICES")


def test_a_failure_is_not_cached(cli, journal):
    path = document(tool(journal.script() + f"; test -e {Path('mended').absolute()}", gpus()))
    codes = [cli("--simulate", machine(), *CACHE, path).code]
    write("mended", "")
    codes += [cli("--simulate", machine(), *CACHE, path).code for _ in range(2)]
    assert (codes, len(journal.started)) == ([1, 0, 0], 2)


def staging(entry):
    return {"InitialWorkDirRequirement": {"listing": [{"entryname": "staged", "entry": entry}]}}


def on_disk(kind, path):
    return {"type": kind, "default": {"class": kind, "location": path}}


BOUND = {"type": "string", "default": "x", "inputBinding": {}}
UNBOUND = {"type": "string", "default": "x"}
LITERAL = {"type": "File", "default": {"class": "File", "basename": "f", "contents": "x"}}


@pytest.mark.contract
@pytest.mark.parametrize(
    ("inputs", "requirements", "left_out"),
    [
        ({"n": BOUND}, staging("$(inputs.n)"), None),
        ({"n": on_disk("File", "a/f")}, staging("$(inputs.n)"), None),
        ({"n": UNBOUND}, staging("$(inputs.n)"), "the input n"),
        ({"n": UNBOUND}, staging("$(inputs)"), "the inputs of an expression"),
        ({}, staging("ram=$(runtime.ram)"), "the cores or the RAM"),
        ({"n": on_disk("Directory", "a")}, {}, "a folder's contents"),
        ({"n": LITERAL}, {}, "the contents of a File literal"),
        ({"m": on_disk("File", "a/f"), "n": on_disk("File", "b/f")}, {}, "which of two files"),
        (
            {},
            {"InitialWorkDirRequirement": {"listing": [{"class": "File", "location": "a/f"}]}},
            "the contents of a staged file",
        ),
    ],
)
def test_an_entry_of_plain_cwltool_is_used_only_if_its_key_left_nothing_out(
    cli, spawn, journal, inputs, requirements, left_out
):
    write("a/f", "a"), write("b/f", "b")
    path = document(tool(journal.script(name="x"), requirements, inputs=inputs))
    assert spawn(*CACHE, path, program="cwltool").result().code == 0
    result = cli(*CACHE, path)
    assert (result.code, len(journal.started)) == (0, 2 if left_out else 1)
    assert (f"the old key leaves out {left_out}" in result.err) == bool(left_out)
