"""Tests that a back end's author can run on it, with pytest."""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

from cwl_cuda.backends.base import Backend
from cwl_cuda.backends.single import granted
from cwl_cuda.backends.step import Outcome, Step
from cwl_cuda.base.settings import Settings
from cwl_cuda.launch.command import Command
from cwl_cuda.request.model import GpuRequest, Need

__all__ = ["BackendContract"]

_NO_GPU = Need(ram_min=256, ram_max=256)
_ONE_GPU = Need(ram_min=256, ram_max=256, gpu=GpuRequest())


class BackendContract:
    """What a run expects of every back end. Subclass it as `TestMine`, and set `backend`.

    The steps work in pytest's `tmp_path`, so give a back end with other hosts a shared --basetemp.
    """

    backend: ClassVar[type[Backend]]
    options: ClassVar[dict[str, Any]] = {"simulate": "dgx-a100"}  # for Settings
    patience: ClassVar[float] = 120  # seconds, after which a back end is taken to hang

    def test_a_command_gets_its_folder_variables_and_streams(self, tmp_path: Path) -> None:
        """The arguments reach the command unchanged, and not through a shell."""
        (tmp_path / "in").write_text("input")
        command = Command(
            argv=["sh", "-c", 'echo "$(cat) $WORD $0" > made; echo out; echo err >&2', "a; $b"],
            cwd=str(tmp_path),
            env={"PATH": os.defpath, "WORD": "word"},
            stdin=str(tmp_path / "in"),
            stdout=str(tmp_path / "out"),
            stderr=str(tmp_path / "err"),
        )
        outcome = self._run(tmp_path, command)
        assert (outcome.exit_code, outcome.failure, outcome.stopped) == (0, None, False), outcome
        written = {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()}
        expected = {"made": "input word a; $b\n", "out": "out\n", "err": "err\n"}
        assert written.items() >= expected.items(), written

    def test_an_exit_code_is_no_failure(self, tmp_path: Path) -> None:
        """The back end only reports the exit code. The tool's successCodes decide on success."""
        outcome = self._run(tmp_path, _shell("exit 3", tmp_path))
        assert (outcome.exit_code, outcome.failure) == (3, None), outcome

    def test_a_time_limit_is_a_failure_and_not_a_stop(self, tmp_path: Path) -> None:
        """The command is ended, and the outcome says why."""
        outcome = self._run(tmp_path, _shell(f"exec sleep {self.patience}", tmp_path, limit=1))
        assert outcome.failure and not outcome.stopped, outcome

    def test_a_gpu_step_gets_what_was_promised(self, tmp_path: Path) -> None:
        """The count is within the fit, and the outcome lists that many GPUs or none."""
        with self._opened(tmp_path) as backend, granted(backend, "gpu", _ONE_GPU) as step:
            assert step.fit.count_min == step.gpu_count == step.fit.count_max == 1, step
            outcome = backend.run(step, _shell("true", tmp_path))
        assert outcome.exit_code == 0 and len(outcome.gpus) in (0, 1), outcome

    def test_a_stop_ends_a_running_command(self, tmp_path: Path) -> None:
        """The outcome says that it was stopped."""
        command = _shell(f"touch began; exec sleep {2 * self.patience}", tmp_path)
        with (
            ThreadPoolExecutor(1) as pool,
            self._opened(tmp_path) as backend,
            granted(backend, "long", _NO_GPU) as step,
        ):
            running = pool.submit(backend.run, step, command)
            for _ in self._polls("the command never began"):
                if (tmp_path / "began").exists() or running.done():
                    break
            backend.stop.set()
            outcome = running.result(self.patience)
        assert outcome.stopped, outcome

    def test_a_serial_run_starts_each_step_once_and_one_at_a_time(self, tmp_path: Path) -> None:
        """A step that is released without having run frees its place too."""
        with self._opened(tmp_path) as backend:
            fit = backend.assess(_ONE_GPU)
            waiting = {Step(name=f"step_{n}", need=_ONE_GPU, fit=fit) for n in range(20)}
            for step in waiting:
                backend.enqueue(step)
            for _ in self._polls("some steps never became ready"):
                if steps := backend.ready():
                    assert len(steps) == 1 and not backend.ready(), "two steps at once"
                    assert steps[0] in waiting, "a step became ready twice"
                    waiting.remove(steps[0])
                    backend.release(steps[0])
                if not waiting:
                    break

    @contextlib.contextmanager
    def _opened(self, folder: Path) -> Iterator[Backend]:
        with contextlib.closing(self.backend(Settings(**self.options))) as backend:
            backend.open([str(folder)])
            yield backend

    def _run(self, folder: Path, command: Command) -> Outcome:
        with self._opened(folder) as backend, granted(backend, "step", _NO_GPU) as step:
            return backend.run(step, command)

    def _polls(self, complaint: str) -> Iterator[None]:
        deadline = time.monotonic() + self.patience
        while time.monotonic() < deadline:
            yield
            time.sleep(Backend.poll_seconds)
        raise AssertionError(complaint)


def _shell(script: str, folder: Path, limit: int | None = None) -> Command:
    return Command(
        argv=["sh", "-c", script], cwd=str(folder), env={"PATH": os.defpath}, time_limit=limit
    )
