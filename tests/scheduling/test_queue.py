"""The order in which a workflow's steps start, ranges under fair, and what is said about them."""

import json
import re
from pathlib import Path

import pytest
from support import (
    REPORT,
    await_file,
    document,
    gpus,
    machine,
    reported,
    step,
    tool,
    until,
    workflow,
    write,
)


def parallel(count=4, cores=16):
    return "--simulate", machine(count), "--parallel", "--parallel-max", cores


def chain(**tools):
    """Return a workflow whose steps run one after the other, each with the input `n`."""
    names = list(tools)
    steps = {
        name: step(run) | {"in": {"n": "n"} | ({"after": f"{before}/out"} if before else {})}
        for (name, run), before in zip(tools.items(), [None, *names], strict=False)
    }
    outputs = {"out": {"type": "Any", "outputSource": f"{names[-1]}/out"}}
    return workflow(**steps) | {"inputs": {"n": "Any"}, "outputs": outputs}


def test_a_sample_goes_all_the_way_before_the_next_takes_its_cores(cli, journal):
    stages = {
        name: tool(journal.script("sleep 0.4", f"{name}$1"), gpus() if name == "b" else {})
        for name in "abc"
    }
    path = document(workflow(each=step(chain(**stages), range(3))))
    assert cli(*parallel(cores=1), path).code == 0
    assert journal.started == [f"{name}{n}" for n in range(3) for name in "abc"]


def test_the_largest_inputs_go_first_and_names_and_outputs_keep_their_order(cli, journal):
    def file(name, size):
        return {"class": "File", "location": Path(write(name, "x" * size)).as_uri()}

    literal = {"class": "File", "basename": "literal", "contents": "x" * 99}
    folder = {"class": "Directory", "location": Path(write("folder/a", "x" * 99)).parent.as_uri()}
    inputs = [file("small", 1), literal, file("large", 30), folder, file("middle", 20)]
    script = journal.script(name='`basename "$1"`') + '; basename "$1"'
    path = document(workflow(each=step(tool(script, gpus()), inputs)))
    outputs = cli(*parallel(1), *REPORT, path).json["each"]
    assert journal.started == ["large", "literal", "middle", "folder", "small"]
    assert [out.split()[1] for out in outputs] == ["small", "literal", "large", "folder", "middle"]
    assert reported()["each_3"]["inputs"]["n"].endswith("large")
    assert cli("--simulate", machine(1), path).code == 0
    assert journal.started[5:] == ["small", "literal", "large", "folder", "middle"]


@pytest.mark.parametrize(("steps", "counts"), [(1, [4]), (2, [2, 2]), (4, [1, 1, 1, 1])])
def test_fair_divides_the_gpus_among_the_ready_steps(cli, journal, steps, counts):
    each = tool(journal.script(journal.barrier(steps)), gpus(1, 8))
    result = cli(
        *parallel(), "--gpu-count", "fair", document(workflow(each=step(each, range(steps))))
    )
    assert [out.count("GPU") for out in result.json["each"]] == counts
    assert not journal.collisions and "--gpu-count fair" not in result.err


def test_fair_is_suggested_once_when_ranges_queue(cli):
    result = cli(
        *parallel(), document(workflow(each=step(tool(requirements=gpus(1, 8)), range(4))))
    )
    assert [out.count("GPU") for out in result.json["each"]] == [4] * 4
    assert result.err.count("--gpu-count fair divides") == 1


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--gpu-count", "fiar", "max, min, fair"),
        ("--gpu-count", "7", "max, min, fair"),
        ("--steps-per-gpu", "automatic", "auto nor a whole number"),
        ("--steps-per-gpu", "0", "auto nor a whole number"),
    ],
)
def test_an_unknown_value_is_refused_with_the_right_ones(cli, option, value, words):
    assert cli(option, value, document(tool())).refused(option, words)


def test_the_log_counts_the_steps_and_gives_a_time_only_once_one_has_finished(spawn):
    script = f"[ $1 = 0 ] && {{ {await_file('first')}; exit; }}; {await_file('rest')}"
    run = spawn(*parallel(1), document(workflow(each=step(tool(script, gpus()), range(3)))))
    run.await_log("Steps: 0 done, 1 running, 2 waiting, 0 failed.")
    write("first", "")
    run.await_log("Steps: 1 done")
    write("rest", "")
    result = run.result()
    assert result.code == 0
    assert re.search(r"1 running, 1 waiting, 0 failed, about [0-9.]+ s left\.", result.err)


def test_runs_far_back_in_the_queue_are_served_in_their_order(spawn):
    simulate = ("--simulate", machine(1))
    holder = spawn("exec", *simulate, "--", "sh", "-c", await_file("go"))
    holder.await_log("got 1")
    runs = []
    for number in range(8):
        runs.append(spawn("exec", *simulate, "--", "sh", "-c", f"echo {number} >> order"))
        runs[-1].await_log("waits for")
    runs[3].kill()
    until(lambda: runs[3].poll() is not None)
    write("go", "")
    assert [run.result().code for run in runs].count(0) == 7
    assert Path("order").read_text().split() == list("0124567")


def ran(tool, queued, started, ended, uuids="", **more):
    times = {"queued": 100 + queued, "started": 100 + started, "ended": 100 + ended}
    return {"step": tool, "tool": tool, "status": "success", "uuids": list(uuids), **times, **more}


def light(memory):
    return {"usage": {"samples": 9, "peak_memory_mib": memory, "mean_utilization": 10}}


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([ran("t", 0, n, n + 10, g, **light(2000)) for n in (0, 10, 20) for g in "ab"], "auto"),
        ([ran("t", 0, n, n + 10, g, **light(30000)) for n in (0, 10, 20) for g in "ab"], "Neither"),
        ([ran("t", 0, 0, 10, g, **light(2000)) for g in "ab"], "Neither"),
        (
            [ran("t", 0, n, n + 10, "ab", gpu_count_min=1) for n in (0, 10, 20, 30)],
            "use --gpu-count",
        ),
        (
            [*(ran("msa", 0, n, n + 10) for n in (0, 10, 20)), ran("t", 30, 30, 35, "a")],
            "give msa more cores, with --parallel-max",
        ),
        ([ran("msa", 0, 0, 50), ran("t", 50, 50, 55, "a")], "give msa more cores, if it can"),
        ([ran("msa", 0, 0, 1), ran("t", 1, 1, 55, "ab")], "Neither"),
    ],
)
def test_the_report_names_the_one_change_that_would_help_most(cli, steps, words):
    cards = [{"uuid": uuid, "memory_mib": 40960} for uuid in "ab"]
    path = write("run.json", json.dumps({"version": 1, "gpus": cards, "steps": steps}))
    out = cli("report", path, "--html", "run.html").out
    assert words in out and words in Path("run.html").read_text()
    assert out.count("To shorten this run most") + out.count("Neither") == 1
