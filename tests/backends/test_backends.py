"""The plugin interface, as a back end's author meets it."""

import contextlib
import os
import subprocess

import pytest
from support import machine

from cwl_cuda import (
    Backend,
    Command,
    CwlCudaError,
    GpuRequest,
    LocalBackend,
    Need,
    Outcome,
    Settings,
)
from cwl_cuda.backends.single import granted
from cwl_cuda.backends.slurm.backend import SlurmBackend
from cwl_cuda.testing import BackendContract


class BuiltInContract(BackendContract):
    def test_a_second_run_of_one_step_is_refused(self, tmp_path):
        command = Command(argv=["/bin/sh", "-c", "echo ran >> runs"], cwd=str(tmp_path))
        with self._opened(tmp_path) as backend:
            with granted(backend, "twice", Need(ram_min=256, gpu=GpuRequest())) as step:
                assert backend.run(step, command).exit_code == 0
                with pytest.raises(CwlCudaError, match="twice has run already"):
                    backend.run(step, command)
            with pytest.raises(CwlCudaError, match="holds no GPUs"):
                backend.run(step, command)
        assert (tmp_path / "runs").read_text() == "ran\n"


class TestLocal(BuiltInContract):
    backend = LocalBackend


@pytest.mark.engine("slurm")
class TestSlurm(BuiltInContract):
    backend = SlurmBackend

    @pytest.fixture(autouse=True)
    def cluster(self, engine):
        engine("slurm")


def test_the_contract_fails_a_back_end_that_runs_words_through_a_shell(tmp_path):
    class Careless(Backend):
        def run(self, step, command):
            line = f"{' '.join(command.argv)} < {command.stdin}"
            return Outcome(exit_code=subprocess.call(line, shell=True, cwd=command.cwd))

    contract = type("Contract", (BackendContract,), {"backend": Careless})()
    with pytest.raises(AssertionError):
        contract.test_a_command_gets_its_folder_variables_and_streams(tmp_path)


def test_a_stopped_back_end_starts_nothing():
    backend = LocalBackend(Settings(simulate=machine()))
    with contextlib.closing(backend), granted(backend, "late", Need(gpu=GpuRequest())) as step:
        backend.stop.set()
        assert backend.run(step, Command(argv=["touch", "ran"], cwd=".")).stopped
    assert not os.path.exists("ran")
