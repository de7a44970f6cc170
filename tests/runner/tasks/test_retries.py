"""A run repeats what failed, by its cause."""

import json
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import (
    FIRST,
    OUT_OF_GPU_MEMORY,
    PLACEMENT,
    REPORT,
    await_file,
    cards,
    document,
    gpus,
    history,
    machine,
    reported,
    step,
    tool,
    workflow,
    write,
)

from cwl_cuda import Backend, Outcome

KEEP_GOING = ("--parallel", "--on-error", "continue", *REPORT)
ECC = "{ echo 'CUDA error: uncorrectable ECC error encountered' >&2; exit 1; }"


def on(*letters):
    """Return shell that is true on these GPUs."""
    return f"echo $CWL_CUDA_DEVICES | grep -q 'GPU-[{''.join(letters)}]'"


def scatter(script, count, **more):
    return document(workflow(each=step(tool(script, **more or {"hints": gpus()}), range(count))))


def only():
    (entry,) = reported().values()
    return entry


def test_samples_too_large_for_the_small_cards_move_to_the_large_ones(cli):
    script = f'case $1 in *7) {on("gh")} || {OUT_OF_GPU_MEMORY};; esac; echo "$1"'
    argv = ("--simulate", cards(*[40] * 6, 80, 80), "--parallel", *REPORT)
    result = cli(*argv, scatter(script, 200))
    assert result.json["each"] == [f"{n}\n" for n in range(200)] and not result.warnings
    moved = [entry for entry in reported().values() if entry["attempts"]]
    assert moved and {entry["inputs"]["n"] % 10 for entry in moved} == {7}
    for entry in moved:
        assert history(entry) == ["gpu-memory", None] and entry["uuids"][0] in "GPU-g GPU-h"
        assert entry["attempts"][0]["sequel"] == "on a GPU with more than 40960 MiB"
    assert f"{len(moved)} steps ran out of GPU memory" in cli("report", "run.json").out


@pytest.mark.parametrize(
    ("sizes", "tried"), [((16, 40, 40, 80, 80), 3), ((40, 40), 1), ((80, 80, 40), 2)]
)
def test_one_too_large_for_every_card_is_not_tried_on_equal_ones(cli, sizes, tried):
    path = document(tool(OUT_OF_GPU_MEMORY, gpus()))
    result = cli("--simulate", cards(*sizes), "--retries", 9, *REPORT, path)
    had = [sizes["abcde".index(e["uuids"][0][-1])] for e in (*only()["attempts"], only())]
    assert had == sorted(set(sizes)) and len(had) == tried
    assert result.code == 1 and "No card is enough" in result.err


@pytest.mark.parametrize("how", ["option", "hint"])
def test_a_step_that_shared_is_repeated_alone(cli, how):
    hints = {PLACEMENT: {"share": True, "vramMin": 1000}} if how == "hint" else {}
    path = document(tool(f"! {FIRST} || {OUT_OF_GPU_MEMORY}", gpus(), hints))
    options = ("--steps-per-gpu", 4) if how == "option" else ()
    assert cli("--simulate", machine(1), *options, *REPORT, path).code == 0
    assert (only()["attempts"][0]["shared"], only()["shared"]) == (True, False)


def test_a_message_counts_only_when_the_step_has_failed(cli):
    says = "echo 'CUDA out of memory; trying a smaller batch'"
    argv = ("--simulate", cards(40, 80), *REPORT)
    assert cli(*argv, document(tool(says, gpus()))).code == 0 and history(only()) == [None]
    made = {"out": {"type": "File", "outputBinding": {"glob": "made"}}}
    missing = tool(f"if {FIRST}; then {says}; else touch made; fi", gpus(), outputs=made)
    result = cli(*argv, document(missing))
    assert (result.code, history(only())) == (0, ["gpu-memory", None])
    assert "ERROR" not in result.err and not result.warnings


@pytest.mark.parametrize(
    ("asks", "options", "attempts"),
    [
        (gpus(), [], 1),
        (gpus(), ["--retry-on", "any"], 3),
        (gpus(), ["--retry-on", "any", "--retries", "0"], 1),
        ({}, ["--retry-on", "any", "--retries", "4"], 5),
    ],
)
def test_a_failure_of_no_known_cause_runs_once_unless_asked(cli, asks, options, attempts):
    result = cli("--simulate", machine(1), *options, *REPORT, document(tool("exit 4", asks)))
    assert (result.code, history(only()), only()["exit_code"]) == (1, ["other"] * attempts, 4)


@pytest.mark.parametrize("cache", [(), ("--cachedir", "cache")])
def test_each_attempt_has_clean_folders_and_its_number(cli, journal, cache):
    look = 'find . "$TMPDIR" -name left; touch left "$TMPDIR/left"; echo "${CWL_CUDA_ATTEMPT-none}"'
    script = (
        f'{look}; echo "${{CWL_CUDA_ATTEMPT-none}}" >> {journal.path}; [ $CWL_CUDA_ATTEMPT = 3 ]'
    )
    argv = ("--simulate", machine(), "--retry-on", "any", *cache, document(tool(script, gpus())))
    assert cli(*argv).printed == "3" and journal.path.read_text().split() == ["none", "2", "3"]


def test_a_step_without_gpus_is_repeated_only_on_request(cli, monkeypatch):
    path = document(tool(f"! {FIRST} || exit 75", temporaryFailCodes=[75]))
    result = cli(*REPORT, path)
    assert (result.code, history(only())) == (1, ["temporary"]) and "--retries" in result.err
    monkeypatch.setenv("CWL_CUDA_RETRIES", "2")
    assert (cli(*REPORT, path).code, history(only())) == (0, ["temporary", None])
    assert only()["wait_seconds"] >= 3


def test_a_stop_cuts_the_pause_short(spawn):
    path = document(tool("exit 75", gpus(), temporaryFailCodes=[75]))
    run = spawn("--simulate", machine(), *REPORT, path)
    run.await_log("is tried again after 6 s")
    run.send_signal(signal.SIGINT)
    assert run.result(5).code == 130
    assert (only()["status"], history(only())) == ("stopped", ["temporary", "temporary", None])


@pytest.mark.parametrize("version", ["v1.0", "v1.2"])
@pytest.mark.parametrize(
    ("fields", "says", "ram"),
    [
        ({}, "std::bad_alloc", "400"),
        ({"memoryRetryMultipler": 3}, "java.lang.OutOfMemoryError", "300"),
        ({"memoryRetryMultiplier": 2.5, "memoryErrorRegex": "Who+ps"}, "Whooops", "625"),
    ],
)
def test_the_arvados_hint_gives_more_ram_and_a_rerun_finds_the_result(
    cli, version, fields, says, ram
):
    hints = {"arv:OutOfMemoryRetry": fields, "ResourceRequirement": {"ramMin": 100}}
    script = f'[ "$1" -ge 300 ] || {{ echo {says}; exit 1; }}; echo "$1"'
    path = document(tool(script, hints=hints, arguments=["$(runtime.ram)"]), version)
    result = cli("--cachedir", "cache", *REPORT, path)
    assert (result.printed, history(only())[0]) == (ram, "host-memory")
    assert "Unknown hint" not in result.err and not result.warnings
    assert (cli("--cachedir", "cache", *REPORT, path).printed, only()["status"]) == (ram, "cached")


@pytest.mark.parametrize(
    "fields", [{"memoryErrorRegex": "("}, {"memoryRetryMultiplier": 0.5}, {"multiplier": 2}]
)
def test_a_bad_field_of_that_hint(cli, fields):
    block = {"arv:OutOfMemoryRetry": fields}
    result = cli(document(tool(hints=block)))
    assert (result.code, result.warnings) == (0, 1) and "The field is ignored" in result.err
    assert cli(document(tool(requirements=block))).refused("main.cwl:", *fields)


def test_a_step_that_updates_its_inputs_runs_once(cli):
    asks = gpus() | {
        "InplaceUpdateRequirement": {"inplaceUpdate": True},
        "InitialWorkDirRequirement": {"listing": [{"entry": "$(inputs.f)", "writable": True}]},
    }
    path = document(tool(f"echo x >> data; {OUT_OF_GPU_MEMORY}", asks, inputs={"f": "File"}))
    job = write("job.json", {"f": {"class": "File", "path": write("data", "")}})
    result = cli("--simulate", cards(40, 80), path, job)
    assert (result.code, Path("data").read_text()) == (1, "x\n") and "in place" in result.err


@pytest.mark.parametrize(
    ("option", "words"),
    [(("--retries", "-1"), "0 or more"), (("--retry-on", "all"), "known")],
)
def test_a_bad_option_is_refused_before_any_step(cli, journal, option, words):
    assert cli(*option, document(tool(journal.script()))).refused(option[0], words)
    assert not journal.started


@pytest.mark.parametrize(
    ("sick", "fails", "options"),
    [
        ("c", "exit 1", KEEP_GOING),
        ("c", "exit 1", KEEP_GOING[1:]),
        ("a", "exit 1", KEEP_GOING[1:]),
        ("c", "exit 1", ("--parallel", "--retry-on", "any", "--retries", 1, *REPORT)),
        ("c", ECC, ("--parallel", *REPORT)),
        ("cf", ECC, ("--parallel", *REPORT)),
    ],
)
def test_a_sick_gpu_fails_no_step(cli, sick, fails, options):
    work = "sleep 0.5" if "--parallel" in options else ":"
    path = scatter(f"! {on(*sick)} || {fails}; {work}", 40)
    # A serial run keeps to one GPU, the smallest, so that has to be the sick one.
    sizes = [32 if letter in sick and "--parallel" not in options else 40 for letter in "abcdefgh"]
    result = cli("--simulate", cards(*sizes), *options, path)
    assert result.code == 0 and "ERROR" not in result.err
    assert Counter(entry["status"] for entry in reported().values()) == {"success": 40}
    failed_on = {each["uuids"][0] for e in reported().values() for each in e["attempts"]}
    assert failed_on == {f"GPU-{letter}" for letter in sick}
    assert result.warnings == result.err.count("is sick") == (len(failed_on) if fails == ECC else 0)


@pytest.mark.parametrize("fails", ["exit 1", ECC])
@pytest.mark.parametrize("count", [1, 2, 8])
def test_a_tool_that_fails_everywhere_blames_no_gpu(cli, fails, count):
    result = cli("--simulate", cards(*[40] * count), *KEEP_GOING, scatter(fails, 40))
    assert result.code == 1 and "40 steps failed" in result.err
    # Only hardware causes that message, so it takes three GPUs to show that it means nothing.
    assert ("sick" in result.err) == (fails == ECC and count < 3)
    assert max(len(history(entry)) for entry in reported().values()) <= 3


UNKNOWN = "{ echo 'RuntimeError: CUDA error: unknown error' >&2; exit 1; }"


@pytest.mark.parametrize("other", ["drained", "held"])
def test_a_passing_fault_on_the_only_gpu_that_is_to_be_had(cli, spawn, other):
    where = ("--simulate", machine(2))
    if other == "drained":
        assert cli("drain", *where, "0").code == 0
    else:
        spawn("exec", *where, "--gpu-policy", "first", "--", "sleep", "60").await_log("got")
    path = scatter(f"[ $1 != 0 ] || ! {FIRST} || {UNKNOWN}; echo $CWL_CUDA_DEVICES", 3)
    result = cli(*where, "--parallel", "--gpu-wait", "0.2", path)
    assert result.json["each"] == ["GPU-b\n"] * 3 and "sick" not in result.err


def test_a_moment_in_which_every_step_fails_blames_no_gpu(cli, journal):
    script = f"[ $1 -ge 8 ] || ! {FIRST} || exit 1; {journal.script(journal.barrier(8))}"
    result = cli(
        "--simulate", cards(*[40] * 8), *KEEP_GOING, "--retry-on", "any", scatter(script, 16)
    )
    assert result.code == 0 and journal.most_at_once == 8
    assert "no GPU is to blame" in result.err and "sick" not in result.err


def test_a_message_that_is_worth_another_gpu_is_repeated_on_one_by_default(cli):
    result = cli("--simulate", machine(), *REPORT, scatter(f"! {on('a')} || {UNKNOWN}", 3))
    assert result.code == 0 and "is suspect" in result.err and "sick" not in result.err
    assert sorted(map(history, reported().values()), key=len) == [
        [None],
        [None],
        ["gpu-fault", None],
    ]


def test_a_suspect_gpu_gets_one_step_later_and_a_success_clears_it(cli, monkeypatch):
    monkeypatch.setattr("cwl_cuda.recovery.blame.FIRST_HOLD", 0.3)
    script = f"[ $1 != 0 ] || ! {FIRST} || {UNKNOWN}; sleep 0.2"
    result = cli("--simulate", machine(2), "--parallel", *REPORT, scatter(script, 12))
    (suspect,) = reported()["each"]["attempts"][0]["uuids"]
    assert sum(entry["uuids"] == [suspect] for entry in reported().values()) > 1
    assert result.code == 0 and "is back in use" in result.err


@pytest.mark.parametrize("fits", ["cd", "x"])
def test_no_kernel_image_moves_the_tool_to_another_model(cli, fits):
    content = json.loads(Path(machine()).read_text())
    for gpu in content["gpus"][2:]:
        gpu |= {"name": "NVIDIA H100", "compute_capability": "9.0"}
    says = "echo 'CUDA error: no kernel image is available for execution on the device' >&2"
    path = scatter(f"{on(*fits)} || {{ {says}; exit 1; }}; sleep 0.2", 12)
    result = cli("--simulate", write("machine.json", content), *KEEP_GOING, path)
    causes = Counter(cause for entry in reported().values() for cause in history(entry))
    if fits == "cd":
        assert result.code == 0 and causes == {None: 12, "gpu-model": 2}
    else:
        assert result.code == 1 and set(causes) == {"gpu-model"} and "Use a build" in result.err


def test_a_range_that_runs_out_of_memory_under_fair_gets_more_gpus(cli):
    script = f"case $CWL_CUDA_DEVICES in *,*,*) ;; *) {OUT_OF_GPU_MEMORY};; esac"
    path = scatter(script, 8, requirements=gpus(1, 8))
    result = cli("--simulate", cards(*[40] * 8), "--parallel", "--gpu-count", "fair", *REPORT, path)
    assert result.code == 0 and min(len(entry["uuids"]) for entry in reported().values()) > 2


def test_a_range_returns_to_small_cards_if_the_large_ones_are_too_few(cli):
    script = f"case $CWL_CUDA_DEVICES in *,*,*,*) ;; *) {OUT_OF_GPU_MEMORY};; esac"
    argv = ("--simulate", cards(40, 40, 40, 40, 80, 80), "--gpu-count", "fair", *KEEP_GOING)
    assert cli(*argv, scatter(script, 6, requirements=gpus(1, 4))).code == 0


@pytest.mark.parametrize("bad", "ad")
def test_a_range_that_had_every_gpu_gets_away_from_the_bad_one(cli, bad):
    path = scatter(f"! {on(bad)} || {ECC}", 3, requirements=gpus(1, 4))
    assert cli("--simulate", machine(), *KEEP_GOING, path).code == 0
    assert not any(f"GPU-{bad}" in entry["uuids"] for entry in reported().values())


def test_a_range_that_had_two_models_finds_the_one_that_its_build_supports(cli):
    content = json.loads(Path(machine()).read_text())
    content["gpus"][3] |= {"name": "NVIDIA H100", "compute_capability": "9.0"}
    says = "echo 'CUDA error: no kernel image is available for execution on the device' >&2"
    path = document(tool(f"! {on(*'abc')} || {{ {says}; exit 1; }}", gpus(1, 4)))
    assert cli("--simulate", write("machine.json", content), *REPORT, path).code == 0
    assert only()["uuids"] == ["GPU-d"]


def test_a_tool_that_reads_its_mask_as_numbers_gets_indices(cli):
    script = f"{sys.executable} -c 'import os; print(int(os.environ[\"CUDA_VISIBLE_DEVICES\"]))'"
    result = cli("--simulate", machine(), *REPORT, scatter(script, 3))
    assert result.json["each"] == ["0\n"] * 3
    assert [len(entry["attempts"]) for entry in reported().values()] == [1, 0, 0]


def test_a_step_on_a_gpu_that_it_was_not_given_is_told_so(spawn, cli, nvml):
    nvml.set({"memory_mib": 81920}, {})
    own_choice = f"CWL_CUDA_DEVICES=GPU-a; {nvml.allocate(500, 5)}"
    run = spawn(
        *REPORT, document(tool(f"{own_choice}; {await_file('go')}; {OUT_OF_GPU_MEMORY}", gpus()))
    )
    run.await_log("was seen on a GPU that it was not given")
    write("go", "")
    assert run.result().code == 1 and only()["other_uuids"] == ["GPU-a"] and not only()["attempts"]
    shown = cli("report").out
    assert "not given" in shown and "never used" not in shown and "No card is enough" not in shown


def test_failures_that_are_not_in_a_row_are_not_repeated(cli):
    path = scatter("case $1 in 0|1|3|4|7) exit 1;; esac", 8)
    assert cli("--simulate", machine(), *KEEP_GOING[1:], path).code == 1
    assert sorted(map(history, reported().values()), key=str) == [["other"]] * 5 + [[None]] * 3


def test_a_held_back_gpu_still_serves_a_step_that_no_other_fits(cli):
    process = workflow(
        one=step(tool(f"! {on('a')} || {ECC}", gpus())),
        both=step(tool(requirements=gpus(2)), after="one"),
    )
    result = cli("--simulate", machine(2), document(process))
    assert result.json["both"] == "GPU-a,GPU-b\n" and "is sick" in result.err


@pytest.mark.parametrize(
    ("change", "words"),
    [({"lost": True}, "lost"), ({"ecc_errors": 6}, "ECC"), ({"recovery_action": 1}, "a reset")],
)
def test_the_driver_says_which_gpu_of_a_failed_step_is_faulty(cli, nvml, change, words):
    nvml.set({"ecc_errors": 5}, change, {})
    broken = write("broken.json", nvml.path.read_text())
    nvml.set({"ecc_errors": 5}, {"ecc_errors": 5}, {})
    script = f"! {FIRST} || {{ mv {broken} {nvml.path}; exit 1; }}; echo $CWL_CUDA_DEVICES"
    result = cli("--gpu-policy", "first", *REPORT, document(tool(script, gpus(2))))
    assert (result.printed, history(only())) == ("GPU-a,GPU-c", ["gpu-fault", None])
    assert words in only()["attempts"][0]["reason"] and result.warnings == 1


class RunOnly(Backend):
    """A back end with nothing but `run`, which leaves uncaptured output alone."""

    def run(self, step, command):
        with open(command.stdout, "w") as out:
            code = subprocess.call(command.argv, cwd=command.cwd, env=command.env, stdout=out)
        return Outcome(exit_code=code)


def test_a_back_end_that_knows_nothing_of_retries_gets_them(cli, monkeypatch):
    monkeypatch.setattr("cwl_cuda.backends.base.load_plugin", lambda *_: RunOnly)
    script = f"! {FIRST} || {{ echo bad_alloc; exit 1; }}; echo CUDA out of memory; exit 1"
    result = cli(*REPORT, document(tool(script, gpus(), {"arv:OutOfMemoryRetry": {}})))
    assert (result.code, history(only())) == (1, ["host-memory", "gpu-memory"])
    assert Path(only()["log"]).read_text() == "CUDA out of memory\n"


@pytest.mark.contract
@pytest.mark.parametrize("lone", [True, False])
def test_provenance_has_each_attempts_gpu_and_one_result(cli, lone):
    from prov.model import ProvDocument

    script = f"echo $CWL_CUDA_DEVICES; ! {FIRST} || {OUT_OF_GPU_MEMORY}"
    process = tool(script, gpus(), outputs={"out": "stdout"})
    path = document(process if lone else workflow(only=step(process)))
    assert cli("--simulate", cards(40, 80), "--provenance", "ro", path).code == 0
    source = "ro/metadata/provenance/primary.cwlprov.json"
    record = json.loads(Path(source).read_text())
    assert ProvDocument.deserialize(source).get_records()
    assert {agent.get("gpu:uuid") for agent in record["agent"].values()} >= {"GPU-a", "GPU-b"}
    assert {end["prov:activity"] for end in record["wasEndedBy"].values()} >= {*record["activity"]}
    kept = {path.read_text() for path in Path("ro/data").rglob("*") if path.is_file()}
    assert "GPU-b\n" in kept and "GPU-a\n" not in kept


NO_REUSE = {"WorkReuse": {"enableReuse": False}}


@pytest.mark.parametrize("says", ["no luck", "CUDA out of memory", "GPU has fallen off the bus"])
@pytest.mark.parametrize(
    ("requirements", "fields"), [(NO_REUSE, {}), ({}, {"permanentFailCodes": [1]})]
)
def test_a_step_that_must_not_be_repeated_runs_once(cli, journal, requirements, fields, says):
    posts = tool(f"{journal.script()}; echo {says} >&2; exit 1", gpus() | requirements, **fields)
    argv = ("--simulate", cards(40, 40, 80), "--parallel", "--on-error", "continue")
    assert cli(*argv, document(workflow(each=step(posts, range(12))))).code == 1
    assert sorted(map(int, journal.started)) == list(range(12))


@pytest.mark.parametrize("option", [("--retries", 1), ("--for-step", "*:retries=1")])
def test_it_is_repeated_if_retries_are_asked_for(cli, journal, option):
    script = f"{journal.script()}; ! {FIRST} || {OUT_OF_GPU_MEMORY}"
    path = document(tool(script, gpus() | NO_REUSE, permanentFailCodes=[1]))
    assert (cli("--simulate", cards(40, 80), *option, path).code, len(journal.started)) == (0, 2)


BOLTZ = "WARNING: ran out of memory, skipping batch"
COLABFOLD = "Could not predict 1UBQ. Not Enough GPU memory? RESOURCE_EXHAUSTED"


@pytest.mark.parametrize("captured", [{}, {"stderr": "err.txt"}])
@pytest.mark.parametrize("line", [BOLTZ, COLABFOLD])
def test_a_result_that_was_dropped_for_lack_of_memory_is_made_on_a_larger_card(cli, line, captured):
    drops = f"echo '{line}' >&2; yes progress | head -c 3000000 >&2"
    script = f"mkdir folds; if {on('b')}; then echo fold > folds/a; else {drops}; fi"
    folder = {"out": {"type": "Directory", "outputBinding": {"glob": "folds"}}}
    path = document(tool(script, gpus(), outputs=folder, **captured))
    result = cli("--simulate", cards(40, 80), "--cachedir", "cache", *REPORT, path)
    (entry,) = reported().values()
    assert history(entry) == ["gpu-memory", None] and line in entry["attempts"][0]["reason"]
    assert [file["basename"] for file in result.json["out"]["listing"]] == ["a"]


def test_a_dropped_result_is_a_failure_and_is_not_cached(cli, journal):
    path = document(tool(journal.script(f"echo '{BOLTZ}'"), gpus()))
    argv = ("--simulate", cards(40), "--cachedir", "cache", path)
    assert ([cli(*argv).code, cli(*argv).code], len(journal.started)) == ([1, 1], 2)
