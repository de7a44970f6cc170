"""Steps' data and credentials reach neither other users, nor the log, the report or its page."""

import os
from pathlib import Path

import pytest
from support import REPORT, document, gpus, machine, reported, step, tool, workflow


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def everything_shown(cli, result):
    table = cli("report", "run.json", "--html", "run.html").out
    return [result.err, table, Path("run.json").read_text(), Path("run.html").read_text()]


def test_folders_that_are_left_are_private(cli):
    process = tool('touch "$TMPDIR/x"', gpus())
    process["inputs"]["file"] = {"type": "File", "default": {"class": "File", "contents": "x"}}
    prefixes = ("--tmpdir-prefix", "left/t", "--tmp-outdir-prefix", "left/o")
    assert cli("--simulate", machine(), "--leave-tmpdir", *prefixes, document(process)).code == 0
    modes = [path.stat().st_mode & 0o777 for path in Path("left").iterdir()]
    assert len(modes) >= 3 and set(modes) == {0o700}


def test_a_users_own_history_is_private(cli, monkeypatch):
    monkeypatch.delenv("CWL_CUDA_HISTORY_DIR")
    assert cli("--simulate", machine(), document(tool(requirements=gpus()))).code == 0
    state = Path("home-state/cwl-cuda")
    assert list(state.glob("*.jsonl")) and state.stat().st_mode & 0o777 == 0o700


def test_captured_output_of_a_silent_failure_is_only_in_the_private_log(cli):
    path = document(tool("echo patient | tr a-z A-Z; exit 1", gpus()) | {"outputs": {}})
    result = cli("--simulate", machine(), *REPORT, path)
    (entry,) = reported().values()
    assert Path(entry["log"]).read_text() == "PATIENT\n"
    assert ["PATIENT" in text for text in everything_shown(cli, result)] == [False] * 4


def test_the_reason_for_a_wrong_output_quotes_no_other_output(cli):
    process = tool("echo patient | tr a-z A-Z", gpus())
    process["outputs"]["count"] = {"type": "int", "outputBinding": {"outputEval": "$(null)"}}
    cli("--simulate", machine(), *REPORT, document(process))
    (entry,) = reported().values()
    assert "count" in entry["reason"] and "PATIENT" not in entry["reason"]


def test_a_url_is_shown_without_its_user_part_and_query(cli):
    url = "https://user:hunter2@example.org/a.bam?signature=abc123"
    each = step(tool('echo "cannot get $1" >&2; exit 1', gpus(), stderr="err.txt"), [url])
    result = cli("--simulate", machine(), *REPORT, document(workflow(each=each)))
    assert reported()["each"]["inputs"] == {"n": "https://example.org/a.bam"}
    for text in everything_shown(cli, result):
        assert "https://example.org/a.bam" in text
        assert "hunter2" not in text and "abc123" not in text


def test_control_characters_in_a_steps_name_are_escaped(cli):
    process = workflow(**{"a\x1b[2Jb": step(tool(requirements=gpus()))}) | {"outputs": {}}
    result = cli("--disable-color", "--simulate", machine(), document(process))
    assert r"[job a\x1b[2Jb] got 1 simulated GPU" in result.err and "\x1b[2J" not in result.err
