"""A process that still writes when its step's command has exited is awaited."""

from pathlib import Path

import pytest
from support import alive, await_file, document, gpus, machine, tool, until

from cwl_cuda.backends.local import late_writers

CALLS = {"out": {"type": "File", "outputBinding": {"glob": "calls.txt"}}}
READ = {"glob": "calls.txt", "loadContents": True, "outputEval": "$(self[0].size)"}


def bash(script, requirements=None, outputs=CALLS):
    command = {"baseCommand": ["bash", "-c", script], "outputs": outputs}
    return document(tool(requirements=requirements) | command)


@pytest.mark.parametrize("asks", [{}, gpus()])
@pytest.mark.parametrize(
    "script",
    [
        "seq 1000 > >(perl -pe '$|=1; sleep 3 if $. == 101' > calls.txt)",
        "(for n in 1 501; do sleep 1; seq $n $((n + 499)) >> calls.txt; done) > /dev/null &",
        "(seq 100; sleep 1; seq 101 1000) > calls.txt &",
        "seq 10 | tee >(while read n; do sleep 0.1; seq ${n}00 | tail -n 100 >> calls.txt; done)",
    ],
)
def test_all_that_it_writes_is_delivered_and_cached(cli, asks, script):
    argv = ("--simulate", machine(), "--cachedir", "cache", bash(script, asks))
    for outdir in ("first", "second"):
        result = cli("--outdir", outdir, *argv)
        assert Path(outdir, "calls.txt").read_text().split() == [*map(str, range(1, 1001))]
        assert (result.code, result.warnings) == (0, 0)


def test_an_idle_daemon_with_an_open_log_is_ended(cli):
    script = "(while :; do sleep 0.2; done) > daemon.log & echo $! > calls.txt"
    result = cli("--simulate", machine(), bash(script, gpus()))
    assert result.code == 0 and "left processes running" in result.err
    assert not alive(Path("calls.txt").read_text())


@pytest.mark.parametrize("options", [[], ["--no-compute-checksum"]])
@pytest.mark.parametrize(
    ("outputs", "code"),
    [
        (CALLS, 1),
        ({"out": {"type": "Directory", "outputBinding": {"glob": "."}}}, 1),
        ({"out": {"type": "int", "outputBinding": READ}}, 1),
        ({"out": "stdout"}, 0),
    ],
)
def test_a_writer_that_never_ends_fails_the_step_if_its_file_is_an_output(
    cli, monkeypatch, options, outputs, code
):
    monkeypatch.setattr(late_writers, "LONGEST_WAIT", 0.5)
    script = f"(while echo x; do sleep 0.05; done) > calls.txt & echo $! > {Path('pid').absolute()}"
    result = cli("--simulate", machine(), *options, bash(script, gpus(), outputs))
    assert (result.code, "calls.txt is incomplete" in result.err) == (code, bool(code))
    assert not alive(Path("pid").read_text()) and not Path("calls.txt").exists()


def test_a_stop_ends_the_wait(spawn):
    script = f"(while echo x; do sleep 0.05; done; {await_file('never')}) > calls.txt &"
    run = spawn("--simulate", machine(), bash(f"{script} echo $! > {Path('pid').absolute()}"))
    run.await_log("waits for a process that writes")
    run.terminate()
    assert run.result(5).code == 15
    until(lambda: not alive(Path("pid").read_text()), 1)
