"""--steps-per-gpu auto, with real processes on a stand-in card."""

import json
from pathlib import Path

import pytest
from support import (
    OUT_OF_GPU_MEMORY,
    PLACEMENT,
    REPORT,
    document,
    gpus,
    history,
    javascript,
    machine,
    reported,
    step,
    tool,
    until,
    workflow,
)

AUTO = ("--parallel", "--parallel-max", 16, "--steps-per-gpu", "auto", *REPORT)
SAMPLED = "sleep 1.7"  # long enough for the sampler to see a step three times


def scatter(script, count, hints=None):
    return document(workflow(each=step(tool(script, gpus(), hints), range(count))))


def decision():
    (found,) = json.loads(Path("run.json").read_text())["sharing"]
    return found


def test_the_first_step_runs_alone_and_the_number_on_the_card_grows_to_what_fits(
    cli, nvml, journal
):
    result = cli(*AUTO, scatter(journal.script(f"{nvml.allocate(10000, 10)}; {SAMPLED}"), 8))
    at_once = [len(now) for now in journal.moments()]
    assert (result.code, at_once[:5], max(at_once)) == (0, [1, 0, 1, 2, 1], 3)
    assert result.err.count("Sharing for each: up to 3 steps share a GPU") == 1
    assert (decision()["tool"], decision()["steps_per_gpu"]) == ("each", 3)
    assert "peak at 10000 of 40960 MiB and use 10%" in cli("report", "run.json").out


@javascript
def test_a_step_counts_as_measured_while_it_still_collects_its_outputs(spawn, nvml, journal):
    slow = tool(journal.script(f"{nvml.allocate(10000, 10)}; {SAMPLED}"), gpus())
    slow["requirements"]["InlineJavascriptRequirement"] = {}
    slow["outputs"]["out"]["outputBinding"]["outputEval"] = "${while (true) {}}"
    spawn(*AUTO, "--disable-js-validation", document(workflow(each=step(slow, range(3)))))
    until(lambda: len(journal.started) == 3)
    assert [len(now) for now in journal.moments()][:4] == [1, 0, 1, 2]


@pytest.mark.parametrize(
    ("mib", "load", "words"),
    [
        (2000, 95, "use 95% of a GPU's time"),
        (31200, 5, "XLA_PYTHON_CLIENT_PREALLOCATE=false"),
        (39500, 5, "TF_FORCE_GPU_ALLOW_GROWTH=true"),
    ],
)
def test_busy_steps_and_reservations_never_share(cli, nvml, journal, mib, load, words):
    work = f"{nvml.allocate(mib, load)}; {SAMPLED}; env | grep -E '^(XLA|TF)_'"
    result = cli(*AUTO, scatter(journal.script(work), 3))
    assert (result.json["each"], journal.most_at_once) == (["GPU-a\n"] * 3, 1)
    assert result.err.count(words) == 1 and words in decision()["reason"]


def test_share_false_is_honoured(cli, nvml, journal):
    script = journal.script(f"{nvml.allocate(100, 1)}; {SAMPLED}")
    result = cli(*AUTO, scatter(script, 3, {PLACEMENT: {"share": False}}))
    assert (result.code, journal.most_at_once) == (0, 1)


@pytest.mark.parametrize("simulated", [True, False])
def test_without_measurements_each_step_has_its_own_gpu(cli, nvml, journal, simulated):
    nvml.set({}, unsupported=["nvmlDeviceGetUtilizationRates"])
    path = scatter(journal.script(f"{nvml.allocate(100, 1)}; {SAMPLED}"), 3)
    result = cli(*AUTO, *["--simulate", machine(1)] * simulated, path)
    assert (result.code, journal.most_at_once) == (0, 1)
    assert result.err.count("can measure nothing" if simulated else "was not measured") == 1


def test_a_step_that_runs_out_of_memory_is_repeated_alone_and_keeps_its_retries(cli, nvml, journal):
    fate = f"case $1.$CWL_CUDA_ATTEMPT in 2.) {OUT_OF_GPU_MEMORY};; 2.2) exit 75;; esac"
    each = tool(f"{nvml.allocate(4000, 10)}; {SAMPLED}; {fate}", gpus(), temporaryFailCodes=[75])
    result = cli(*AUTO, "--retries", 1, document(workflow(each=step(each, range(5)))))
    entry = reported()["each_3"]
    assert (result.code, history(entry)) == (0, ["gpu-memory", "temporary", None])
    assert [each["shared"] for each in (*entry["attempts"], entry)] == [True, False, False]
    assert decision()["steps_per_gpu"] == 8


def test_a_hungry_step_that_stays_on_the_card_does_not_end_the_sharing(cli, nvml):
    full = Path("full").absolute()
    hungry = f"touch {full}; {nvml.allocate(40000, 10)}; sleep 4; rm {full}"
    crowded_out = f"if [ -e {full} ]; then {OUT_OF_GPU_MEMORY}; fi"
    small = f"{nvml.allocate(4000, 10)}; sleep 0.2; {crowded_out}; sleep 1.5"
    result = cli(*AUTO, scatter(f"if [ $1 = 1 ]; then {hungry}; else {small}; fi", 9))
    # The first neighbour fails, and so may one that took its place before the cause was known.
    assert result.code == 0 and sum(len(each["attempts"]) for each in reported().values()) <= 2
    assert "often ran out of memory" not in result.err and decision()["steps_per_gpu"] > 1


def test_frequent_clashes_end_the_sharing_and_lose_no_step(cli, nvml):
    crowded = f"[ `ls {Path.cwd()}/on-* | wc -l` -gt 1 ]"
    leave = f"rm {Path.cwd()}/on-$CWL_CUDA_DEVICES.$$"
    script = (
        f"{nvml.allocate(4000, 10)}; sleep 0.2; if {crowded}; then {leave}; {OUT_OF_GPU_MEMORY}; fi"
    )
    result = cli(*AUTO, scatter(f"{script}; sleep 1.2; {leave}", 12))
    assert result.code == 0 and "often ran out of memory" in decision()["reason"]
    assert all(len(entry["attempts"]) <= 1 for entry in reported().values())


def test_a_step_that_could_not_be_repeated_does_not_share(cli, nvml, journal):
    script = journal.script(f"{nvml.allocate(100, 1)}; {SAMPLED}")
    result = cli(*AUTO, scatter(script, 3, {"WorkReuse": {"enableReuse": False}}))
    assert (result.code, journal.most_at_once) == (0, 1)


def test_any_lack_of_memory_on_a_shared_card_repeats_the_step_alone(cli, nvml):
    goes_on = "case $1 in 0 | 2) echo 'CUDA out of memory; using the CPU' >&2;; esac"
    result = cli(*AUTO, scatter(f"{nvml.allocate(4000, 10)}; {SAMPLED}; {goes_on}", 4))
    assert result.code == 0
    assert [history(reported()[name]) for name in ("each", "each_3")] == [
        [None],
        ["gpu-memory", None],
    ]
