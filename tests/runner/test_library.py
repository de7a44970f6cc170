"""Programs that use the library."""

import io
import os
import subprocess
import sys

import pytest
from cwltool.context import RuntimeContext
from cwltool.errors import WorkflowException
from cwltool.factory import Factory
from support import document, gpus, machine, step, tool, workflow

from cwl_cuda import CwlCudaError, GpuExecutor, Settings, loading_context


@pytest.mark.parametrize("make", [Settings, Settings.load])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cpu_binding": "exlusive"}, "Did you mean exclusive?"),
        ({"steps_per_gpu": 0}, "1 or more"),
        ({"gpu_busy_fraction": 10}, "from 0 to 1"),
        ({"require_gpus": "maybe"}, "neither true nor false"),
    ],
)
def test_a_bad_setting_is_refused(make, options, words):
    with pytest.raises(CwlCudaError, match=words):
        make(**options)


def test_a_setting_is_read_as_the_option_is():
    assert Settings(gpu_count="MIN", require_gpus="no") == Settings(gpu_count="min")


@pytest.mark.parametrize("wrap", [lambda lone: lone, lambda lone: workflow(only=step(lone))])
def test_a_process_from_cwltools_own_loader_is_refused(wrap):
    path = document(wrap(tool(f"touch {os.getcwd()}/ran")))
    with pytest.raises(WorkflowException, match=r"cwl_cuda\.loading_context\(\)"):
        Factory(GpuExecutor()).make(path)()
    assert not os.path.exists("ran")


def run_noisy(requirements, **streams):
    context = RuntimeContext({"basedir": os.getcwd(), "outdir": os.getcwd(), **streams})
    noisy = tool("echo noise; echo alarm >&2", requirements, outputs={})
    del noisy["stdout"]
    executor = GpuExecutor(Settings(simulate=machine()))
    return Factory(executor, loading_context(), context).make(document(noisy))()


@pytest.mark.parametrize("requirements", [{}, gpus()])
@pytest.mark.parametrize(
    ("stderr", "shown"), [(None, ["alarm"]), (subprocess.DEVNULL, []), (subprocess.STDOUT, [])]
)
def test_output_may_go_where_subprocess_can_send_it(capfd, requirements, stderr, shown):
    assert run_noisy(requirements, default_stdout=subprocess.DEVNULL, default_stderr=stderr) == {}
    assert [line for line in capfd.readouterr().err.split("\n") if line in ("noise", "alarm")] == (
        shown
    )


class OnlyWrites:
    def write(self, text):
        return len(text)

    def flush(self):
        pass


@pytest.mark.parametrize("requirements", [{}, gpus()])
@pytest.mark.parametrize("stream", [None, io.StringIO(), OnlyWrites()])
def test_standard_error_need_not_be_a_file(monkeypatch, requirements, stream):
    monkeypatch.setattr(sys, "stderr", stream)
    assert run_noisy(requirements) == {}
