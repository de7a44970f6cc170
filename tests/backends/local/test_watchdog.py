"""Steps that stall, and steps that only seem to."""

import os
import sys

import pytest
from support import (
    FIRST,
    REPORT,
    document,
    gpus,
    history,
    machine,
    reported,
    tool,
)

from cwl_cuda.backends.local import watchdog

LIMIT = ("--stall-limit", "1.5", *REPORT)


def test_a_stalled_step_is_ended_and_repeated(cli, nvml):
    script = f"{nvml.allocate(500, 0)}; ! {FIRST} || sleep 60; echo done"
    assert cli(*LIMIT, document(tool(script, gpus()))).printed == "done"
    assert history(reported()["main.cwl"]) == ["stalled", None]


@pytest.mark.parametrize("busy", ["gpu", "cpu", "stderr", "stdout"])
def test_a_step_that_is_busy_in_any_way_is_never_ended(cli, nvml, busy):
    spin = "import time\nt = time.time()\nwhile time.time() < t + 4: pass"
    work = {
        "gpu": "sleep 4",
        "cpu": f"{sys.executable} -c '{spin}'",
        "stderr": "for i in 1 2 3 4 5 6 7 8; do printf . >&2; sleep 0.5; done",
        "stdout": "for i in 1 2 3 4 5 6 7 8; do printf .; sleep 0.5; done",
    }[busy]
    script = f"{nvml.allocate(500, 30 * (busy == 'gpu'))}; {work}"
    assert cli(*LIMIT, document(tool(script, gpus()))).code == 0
    assert history(reported()["main.cwl"]) == [None]


def test_where_usage_cannot_be_measured_nothing_is_ended(cli):
    result = cli("--simulate", machine(), *LIMIT, document(tool("sleep 3", gpus())))
    assert result.code == 0 and result.err.count("usage cannot be measured") == 1


def test_without_a_limit_there_is_one_warning_and_status_shows_it(cli, spawn, nvml, monkeypatch):
    monkeypatch.setattr(watchdog, "WARN_AFTER", 1.0)
    os.mkfifo(pipe := os.path.abspath("pipe"))
    watch = f"for i in `seq 20`; do cwl-cuda status | grep stalled && break; done > {pipe}"
    spawn("-c", watch, program="sh")
    result = cli(document(tool(f"{nvml.allocate(500, 0)}; cat {pipe}", gpus())))
    assert ", stalled for" in result.printed and result.err.count("--stall-limit ends such") == 1


@pytest.mark.parametrize("touches", [True, False])
def test_a_step_that_has_not_touched_its_gpu_is_warned_of_as_it_runs(
    cli, nvml, monkeypatch, touches
):
    monkeypatch.setattr(watchdog, "UNTOUCHED_AFTER", 1.0)
    monkeypatch.setattr(watchdog, "_LONGEST_GAP", 0.2)
    script = f"{nvml.allocate(500, 5) if touches else ':'}; sleep 2.5; echo ending >&2"
    result = cli(document(tool(script, gpus())))
    assert result.err.rpartition("\nending")[0].count("has not touched its GPU") == (not touches)


@pytest.mark.parametrize("limit", ["-5", "0", "soon"])
def test_a_bad_limit_is_refused(cli, limit):
    assert cli(f"--stall-limit={limit}", document(tool())).refused("--stall-limit")
