"""Caps, priorities and drains."""

import os

import pytest
from prometheus_client.parser import text_string_to_metric_families
from released.install import in_history, install
from support import (
    Journal,
    as_root,
    await_file,
    document,
    gpus,
    machine,
    step,
    tool,
    until,
    workflow,
    write,
)

from cwl_cuda.base import site
from cwl_cuda.leases.records import HEAD_START, Record
from cwl_cuda.scheduling.turns import as_seen_by

WITH_SITE_FILE = (
    "import sys, cwl_cuda.base.site as site; site.SYSTEM_FILE = sys.argv.pop(1); "
    "from cwl_cuda.cli.main import main; sys.exit(main())"
)


def scatter(script, count, asks=None, name="main.cwl"):
    return document(workflow(each=step(tool(script, asks or gpus()), range(count))), name=name)


def most_held(journal):
    return max(len(set().union(*now)) for now in journal.moments())


@pytest.mark.parametrize("options", [(), ("--steps-per-gpu", 2), ("--gpu-count", "fair")])
def test_a_run_never_holds_more_than_max_gpus(cli, journal, options):
    script = journal.script("sleep 0.2")
    sizes = {"one": gpus(), "two": gpus(2), "range": gpus(1, 4)}
    path = document(
        workflow(**{n: step(tool(script, asks), range(4)) for n, asks in sizes.items()})
    )
    result = cli("--simulate", machine(), "--parallel", "--max-gpus", 2, *options, path)
    assert (result.code, len(journal.started), most_held(journal)) == (0, 12, 2)


def test_a_step_over_a_cap_is_refused_with_its_name_and_a_hint_is_cut(cli, journal, monkeypatch):
    where = ("--simulate", machine())
    path = document(workflow(a=step(tool(journal.script())), b=step(tool(requirements=gpus(3)))))
    assert cli(*where, "--max-gpus", 2, path).refused("--max-gpus allows 2")
    assert cli(*where, "--gpu-config", write("own.yml", "max-gpus-per-user: 1"), path).warnings == 1
    monkeypatch.setattr(site, "SYSTEM_FILE", write("etc.yml", "max-gpus-per-user: 2"))
    assert cli(*where, path).refused("max-gpus-per-user") and len(journal.started) == 1
    assert cli(*where, document(tool(hints=gpus(3)))).printed == "GPU-a,GPU-b"


def test_a_run_at_its_own_cap_keeps_no_gpu_from_others(spawn, cli, journal):
    where = ("--simulate", machine())
    spawn(*where, "--parallel", "--max-gpus", 1, scatter(journal.script(await_file("go")), 3))
    until(lambda: cli("status", "--json", *where).json["waiting"])
    assert cli("exec", *where, "--gpu-wait", 0, "-n", 3, "--", "true").code == 0


@as_root
@pytest.mark.engine("conda")
def test_one_users_runs_keep_to_the_cap_together_and_another_gets_the_rest(spawn, conda, commons):
    journal = Journal()
    journal.path.chmod(0o666)
    where = ("--simulate", machine())
    capped = ("-c", WITH_SITE_FILE, write("etc.yml", "max-gpus-per-user: 2"))

    def start(user, *argv):
        return spawn(*capped, *argv, program=conda / "python", user=user)

    runs = []
    for name in "ab":
        path = scatter(
            journal.script(f"{await_file('go')}; sleep 0.2", name), 6, name=f"{name}.cwl"
        )
        runs.append(start("daemon", *where, "--parallel", path))
        until(lambda: len(journal.started) == 2)
    runs[1].await_log("max-gpus-per-user allows you 2")
    assert (
        start("nobody", "exec", *where, "--gpu-wait", 0, "-n", 2, "--", "true").result().code == 0
    )
    write("go", "")
    assert [run.result().code for run in runs] == [0, 0]
    assert most_held(journal) == 2 and journal.started.index("b") < 6


@pytest.mark.parametrize(("scatters", "urgent"), [("normal", "high"), ("low", "normal")])
def test_a_higher_priority_starts_as_soon_as_the_running_steps_end(
    spawn, journal, scatters, urgent
):
    where = ("--simulate", machine())
    path = scatter(journal.script(f"{await_file('go')}; sleep 0.0`expr $1 % 4`"), 80)
    run = spawn(*where, "--parallel", "--priority", scatters, path)
    until(lambda: len(journal.started) == 4)
    script = journal.script(name="urgent")
    other = spawn("exec", *where, "--priority", urgent, "-n", 4, "--", "sh", "-c", script)
    other.await_log("waits for 4")
    write("go", "")
    assert (run.result().code, other.result().code, journal.collisions) == (0, 0, [])
    assert (journal.started.index("urgent"), len(journal.started)) == (4, 81)


def test_a_long_wait_makes_up_for_a_low_priority():
    def wait(token, priority, age):
        return Record(token=token, gpus=frozenset(), uid=0, since=1e6 - age, priority=priority)

    waits = [
        wait("old", -1, HEAD_START + 9),
        wait("low", -1, 9),
        wait("usual", 0, 5),
        wait("high", 1, 1),
    ]
    seen = as_seen_by(0, waits, 1e6)
    assert [(each.token, each.insists) for each in seen] == [
        ("high", True),
        ("old", False),
        ("usual", False),
    ]


def test_after_a_drain_a_run_under_way_starts_nothing_there(spawn, cli, journal):
    where = ("--simulate", machine(2))
    run = spawn(*where, "--parallel", scatter(journal.script(await_file("go")), 8))
    until(lambda: len(journal.started) == 2)
    drain = spawn("drain", *where, "GPU-b", "--reason", "fan\x1b[2J", "--wait")
    drain.await_log("Still there: step each")
    assert drain.poll() is None
    write("go", "")
    assert (drain.result().code, run.result().json["each"][2:]) == (0, ["GPU-a\n"] * 6)
    row = cli("status", "--json", *where).json["gpus"][1]
    assert (row["holders"], row["drained"]["reason"]) == ([], "fan\x1b[2J")
    assert f"drained by {row['drained']['user']}: fan\\x1b[2J" in cli("status", *where).out


def test_a_step_that_waits_for_a_drained_gpu_says_why_and_keeps_no_other(spawn, cli):
    where = ("--simulate", machine(2))
    assert cli("drain", *where, 7).refused("GPU-a", "GPU-b")
    assert (
        cli("drain", *where, 1, "--reason", "old").code
        == cli("drain", *where, 1, "--reason", "repair").code
        == 0
    )
    assert cli("exec", *where, "-n", 2, "--gpu-wait", 0, "--", "true").refused(
        "a drain by", "(repair)"
    )
    waiter = spawn("exec", *where, "--priority", "high", "-n", 2, "--", "true")
    waiter.await_log("(repair)")
    assert cli("exec", *where, "--gpu-wait", 0, "--", "true").code == 0
    assert "back in use" in cli("undrain", *where, 1).out and waiter.result().code == 0
    assert "was not drained" in cli("undrain", *where, 1).out and os.listdir("state") == []


def test_a_drain_reaches_a_run_under_a_lease(spawn):
    inner = f"cwl-cuda drain 0 > /dev/null; cwl-cuda {scatter('echo $CWL_CUDA_DEVICES', 2)}"
    result = spawn("exec", "--simulate", machine(2), "-n", 2, "--", "sh", "-c", inner).result()
    assert result.json["each"] == ["GPU-b\n"] * 2


@as_root
@pytest.mark.engine("conda")
def test_only_its_author_or_root_ends_a_drain(spawn, conda, commons):
    def run(user, command):
        argv = (command, "--simulate", "machine.json", 0)
        return spawn(*argv, program=conda / "cwl-cuda", user=user).result()

    machine()
    assert run("daemon", "drain").code == 0
    assert run("nobody", "undrain").refused("a drain by daemon", "author or root")
    assert "back in use" in run("root", "undrain").out


@pytest.mark.history
def test_the_last_release_keeps_off_a_drained_gpu(spawn, cli):
    if not in_history("6cc543d"):
        pytest.skip("needs git's history")
    env, *released = install("6cc543d", "release")
    where = ("--simulate", machine(2))
    assert cli("drain", *where, 0).code == 0
    for _ in range(2):
        old = spawn(
            *released, "cwl-cuda", "exec", *where, "--", "printenv", "CWL_CUDA_DEVICES", program=env
        )
        assert old.result().out == "GPU-b\n"


def test_prometheus_reads_the_status_and_names_stay_text(spawn, cli, nvml):
    nvml.set({}, {"compute": [{"pid": 1, "mib": 700, "load": 30}]})
    odd = 'a"b\\n} 1\n# c'
    program = write(odd, f"#!/bin/sh\n{await_file('free')}\n")
    os.chmod(program, 0o755)
    for _ in range(2):
        spawn("exec", "--share", "--vram-min", 9, "-n", 2, "--", program).await_log("got")
    spawn("exec", "--priority", "low", "--", "true").await_log("waits")
    assert cli("drain", 1, "--reason", odd).code == 0
    families = text_string_to_metric_families(cli("status", "--prometheus").out)
    found = {family.name.removeprefix("cwl_cuda_"): family.samples for family in families}
    assert [(s.labels["step"], s.value) for s in found["gpu_holder"]] == [(odd, 2)] * 2
    assert [(s.labels.get("reason"), s.value) for s in found["gpu_drained"]] == [
        (None, 0),
        (odd, 1),
    ]
    assert [s.value for s in found["gpu_memory_used_bytes"]] == [0, 700 * 2**20]
    assert [(s.labels["priority"], s.value) for s in found["waiting_steps"]] == [("low", 1)]
