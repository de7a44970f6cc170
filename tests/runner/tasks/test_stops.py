"""However a run ends, nothing of it is left."""

import json
import os
import signal
from pathlib import Path

import pytest
from support import alive, document, gpus, javascript, machine, step, tool, until, workflow

GONE_WITHIN = 5  # seconds, as the documentation promises


def stubborn():
    """Return a script with a child, a grandchild and a daemon, all of which ignore SIGTERM."""
    pids = Path("pids").absolute()
    pids.touch()
    sleeper = f"sh -c 'echo $$ >> {pids}; exec sleep 100'"
    return f"trap '' TERM; echo $$ >> {pids}; ({sleeper} &); (setsid {sleeper} &); env -i {sleeper}"


def pids():
    return Path("pids").read_text().split()


def temporary():
    return (
        "--tmpdir-prefix",
        Path("tmp").absolute() / "t",
        "--tmp-outdir-prefix",
        Path("tmp").absolute() / "o",
    )


@pytest.mark.parametrize(
    ("program", "number", "mode", "code"),
    [
        ("cwl-cuda", signal.SIGINT, ["--parallel"], 130),
        ("cwltool", signal.SIGTERM, ["--parallel"], 15),
        ("cwltool", signal.SIGINT, [], 130),
        ("cwl-cuda", signal.SIGHUP, [], 129),
    ],
)
def test_a_signal_ends_every_process_and_removes_the_folders(spawn, program, number, mode, code):
    process = workflow(gpu=step(tool(stubborn(), gpus()), range(4)), cpu=step(tool(stubborn())))
    argv = (
        "--enable-ext",
        "--simulate",
        machine(2),
        "--gpu-report",
        "run.json",
        *temporary(),
        *mode,
    )
    run = spawn(
        *argv,
        document(process),
        program=program,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    until(lambda: len(pids()) == (12 if mode else 4))
    run.send_signal(number)
    result = run.result(GONE_WITHIN)
    assert (result.code, result.out) == (code, "") and "Traceback" not in result.err
    assert not any(map(alive, pids()))
    assert os.listdir("tmp") == os.listdir("state") == []
    report = json.loads(Path("run.json").read_text())
    assert (report["status"], {entry["status"] for entry in report["steps"]}) == (
        "interrupted",
        {"stopped"},
    )


@javascript
def test_a_signal_breaks_into_a_long_expression(spawn):
    process = {
        "class": "ExpressionTool",
        "requirements": {"InlineJavascriptRequirement": {}},
        "inputs": {},
        "outputs": {"out": "Any"},
        "expression": "${while (true) {}}",
    }
    run = spawn("--disable-js-validation", document(workflow(endless=step(process))))
    run.await_log("[step endless] start")
    run.terminate()
    assert run.result(GONE_WITHIN).code == 15


@pytest.mark.parametrize(
    "script", [stubborn, lambda: f"trap 'exit 0' TERM; {stubborn().partition(';')[2]} & wait"]
)
def test_a_step_that_overruns_its_limit_has_failed_and_is_gone(cli, script):
    limited = tool(script(), gpus() | {"ToolTimeLimit": {"timelimit": 1}})
    result = cli("--simulate", machine(), *temporary(), document(limited))
    assert result.code == 1 and "exceeded its time limit of 1" in result.err
    assert pids() and not any(map(alive, pids()))
    assert os.listdir("tmp") == os.listdir("state") == []


def test_after_a_failure_a_signal_ends_the_steps_that_still_run(spawn):
    fails = f"while [ `wc -l < {Path('pids').absolute()}` -lt 4 ]; do sleep 0.05; done; exit 3"
    each = tool(f'if [ "$1" = 0 ]; then {fails}; fi; {stubborn()}', gpus())
    argv = ("--simulate", machine(2), "--parallel", "--gpu-report", "run.json", *temporary())
    run = spawn(*argv, document(workflow(each=step(each, range(6)))))
    run.await_log("Nothing new starts")
    assert len(pids()) == 4 and all(map(alive, pids()))
    run.send_signal(signal.SIGINT)
    assert run.result(GONE_WITHIN).code == 130 and not any(map(alive, pids()))
    statuses = [entry["status"] for entry in json.loads(Path("run.json").read_text())["steps"]]
    assert sorted(statuses) == ["permanentFail"] + ["stopped"] * 5
    assert os.listdir("tmp") == os.listdir("state") == []


def test_outputs_that_were_made_survive_a_later_failure(cli):
    good = tool("echo kept") | {"outputs": {"out": "stdout"}}
    result = cli(
        "--parallel", document(workflow(good=step(good), bad=step(tool("exit 1"), after="good")))
    )
    assert result.code == 1 and Path(result.partial["good"]["path"]).read_text() == "kept\n"


def test_outputs_that_cannot_be_moved_are_kept(cli):
    Path("a-file").touch()
    path = document(tool("echo kept") | {"outputs": {"out": "stdout"}})
    assert cli(*temporary(), "--outdir", "a-file/below", path).refused("are kept under")
    assert [file.read_text() for file in Path("tmp").rglob("out.txt")] == ["kept\n"]


def test_leave_tmpdir_leaves_them(cli):
    path = cli(
        "--leave-tmpdir", *temporary(), document(tool('touch "$TMPDIR/x"; echo "$TMPDIR/x"'))
    ).printed
    assert os.path.exists(path) and path.startswith(str(Path("tmp/t").absolute()))


@pytest.mark.parametrize(
    ("number", "code"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 15), (signal.SIGHUP, 129), (signal.SIGQUIT, 131)],
)
def test_a_signal_before_the_first_step_removes_the_folders(spawn, number, code):
    os.mkfifo("machine.yml")  # the run makes its folders, and then waits to read this
    os.mkdir("tmp")
    options = ("--simulate", "machine.yml", "--tmpdir-prefix", "tmp/")
    path = document(tool("true", gpus()))
    run = spawn(*options, path, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    with open("machine.yml", "w"):
        assert os.listdir("tmp")
        run.send_signal(number)
    # Python handles a signal that came just before the read only once the read has returned.
    assert run.result().code == code
    assert os.listdir("tmp") == []
