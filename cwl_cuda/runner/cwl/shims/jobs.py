"""cwltool's jobs, with the one call that starts a process sent to a back end.

cwltool still stages files, builds the engine's command line and collects outputs.
"""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import cwltool.job
from cwltool import env_to_stdout, run_job
from cwltool.context import RuntimeContext
from cwltool.docker import DockerCommandLineJob, PodmanCommandLineJob
from cwltool.executors import TMPDIR_LOCK
from cwltool.job import JobBase
from cwltool.secrets import SecretStore
from cwltool.singularity import SingularityCommandLineJob
from cwltool.udocker import UDockerCommandLineJob
from cwltool.utils import create_tmp_dir, visit_class

from cwl_cuda.base.files import remove_tree
from cwl_cuda.launch.command import Command, Container, Mount

ATTEMPT_VARIABLE = "CWL_CUDA_ATTEMPT"
_ENGINES = (  # subclasses first
    (UDockerCommandLineJob, "udocker"),
    (PodmanCommandLineJob, "podman"),
    (DockerCommandLineJob, "docker"),
    (SingularityCommandLineJob, "apptainer"),
)
_plain_popen = cwltool.job._job_popen


@dataclass(frozen=True)
class _Route:
    """Marks a job as ours. It is passed to cwltool's `_execute` in place of the monitor."""

    job: Any
    engine_arg_count: int
    own_tmpdir: bool
    secrets: SecretStore | None
    container: Container | None


@dataclass(frozen=True, kw_only=True)
class Staging:
    """Where a job was set up. Another process needs that to collect its outputs."""

    outdir_as_seen: str
    host_paths: dict[str, str]  # by the paths that the tool sees
    logs: str  # the folder of its captured output
    temporary: list[str]
    keeps_temporary: bool

    def remove_temporary(self) -> None:
        """Remove the temporary folders, unless they were to be kept."""
        for folder in () if self.keeps_temporary else self.temporary:
            remove_tree(folder)


class _Facts:
    """A mixin for cwltool's job classes, with the questions that the runner asks about a job."""

    builder: Any
    pathmapper: Any
    generatefiles: Any
    inplace_update: bool
    successCodes: Any
    temporaryFailCodes: Any
    permanentFailCodes: Any

    def updates_in_place(self) -> bool:
        """Tell whether the command may change its inputs."""
        listing = self.generatefiles["listing"]
        return bool(self.inplace_update) and any(entry.get("writable") for entry in listing)

    def is_success(self, code: int) -> bool:
        """Tell whether this exit code means success for the tool."""
        failures = (*self.temporaryFailCodes, *self.permanentFailCodes)
        return code in self.successCodes or (code == 0 and code not in failures)

    def downloads(self) -> dict[str, str]:
        """Return the temporary file of each input that cwltool has downloaded, by its URL."""
        return {
            url: entry.resolved
            for url, entry in self.pathmapper.items()
            if url.startswith(("http://", "https://")) and entry.type.endswith("File")
        }


class PreviewJob(_Facts, cwltool.job.CommandLineJob):
    """A job that is inspected but never run. Its environment has only the tool's own variables."""

    def prepare_environment(self, runtimeContext: RuntimeContext, envVarReq: Any) -> None:
        """Leave out the host's variables."""
        self.environment = dict(envVarReq)


class _Routed(_Facts):
    """Sends the job's process to a back end."""

    engine: str
    run_command: Callable[[Command], int]
    image: str | None = None  # fetched before the job was made
    hides_engine = False  # the back end has its own, so the log shows only the image
    _cidfile: str | None = None
    collect_outputs: Callable[..., Any]
    environment: MutableMapping[str, str]
    generatemapper: Any
    outdir: str
    tmpdir: str
    stagedir: str
    base_path_logs: str
    networkaccess: bool
    _mounts: tuple[Mount, ...] = ()

    def run_beside_others(self, context: RuntimeContext) -> None:
        """Run the job, while other threads run theirs."""
        cast(JobBase, self).run(context, TMPDIR_LOCK)

    def collect_from_earlier(self, staging: Staging, context: RuntimeContext) -> None:
        """Await and collect an equal job that another process set up. Nothing is staged again."""
        cast(JobBase, self)._setup(context)
        self.base_path_logs = staging.logs
        # Its cwl.output.json may name an input by the path that it was given.
        for seen, path in staging.host_paths.items():
            is_own = Path(seen).is_relative_to(staging.outdir_as_seen) or path in staging.temporary
            if not is_own:
                self.pathmapper.update(f"earlier:{seen}", path, seen, "File", False)
        self._execute([], self.environment, context)

    def staging(self, context: RuntimeContext) -> Staging:
        """Return where the job has been set up."""
        return Staging(
            outdir_as_seen=self.builder.outdir,
            host_paths=self.host_paths(),
            logs=self.base_path_logs,
            temporary=[self.tmpdir, self.stagedir],
            keeps_temporary=not context.rm_tmpdir,
        )

    def append_volume(
        self, runtime: list[str], source: str, target: str, writable: bool = False, **more: bool
    ) -> None:
        self._mounts += (Mount(source, target, writable),)
        super().append_volume(runtime, source, target, writable, **more)  # type: ignore[misc]

    def add_volumes(
        self, pathmapper: Any, runtime: list[str], tmpdir_prefix: str, **more: Any
    ) -> None:
        """Add the empty Directory literals too. cwltool mounts only what a literal holds."""
        super().add_volumes(pathmapper, runtime, tmpdir_prefix, **more)  # type: ignore[misc]
        entries = [entry for _, entry in pathmapper.items() if entry.staged]
        literals = {e.target for e in entries if e.type == "Directory" and e.resolved[:2] == "_:"}
        for target in sorted(literals - {os.path.dirname(entry.target) for entry in entries}):
            if path := self._in_outdir(target):
                os.makedirs(path, exist_ok=True)
            else:
                self.append_volume(runtime, create_tmp_dir(tmpdir_prefix), target)

    def _in_outdir(self, seen: str) -> str | None:
        """Return the host's path for one that the tool sees inside its output folder."""
        is_inside = seen.startswith(f"{self.builder.outdir}/")
        return self.outdir + seen.removeprefix(self.builder.outdir) if is_inside else None

    def describe_container(self, argv: list[str], context: RuntimeContext) -> Container:
        """Return as data what the engine's arguments ask for."""
        secrets = context.secret_store
        own = Mount(os.path.realpath(self.outdir), self.builder.outdir, writable=True)
        env = {name: str(value) for name, value in self.environment.items()}
        downloads = set(self.downloads().values())
        mounts = (
            replace(m, is_download=True) if m.source in downloads else m for m in self._mounts
        )
        return Container(
            image=argv[-1],
            mounts=list(dict.fromkeys([own, *mounts])),  # Apptainer has it as --home
            workdir=self.builder.outdir,
            env=cast(Any, secrets.retrieve(cast(Any, env))) if secrets else env,
            user=next((a.removeprefix("--user=") for a in argv if a.startswith("--user=")), None),
            network=bool(self.networkaccess),
            read_only="--read-only=true" in argv,
            pull=context.force_docker_pull or (None if context.pull_image else False),
        )

    def set_attempt(self, number: int) -> None:
        """Tell the command which attempt it is, from the second."""
        self.environment.pop(ATTEMPT_VARIABLE, None)
        if number > 1:
            self.environment[ATTEMPT_VARIABLE] = str(number)

    def host_paths(self) -> dict[str, str]:
        """Map the paths of the job's folders and inputs, as the tool sees them, to the host's."""
        inputs = {
            entry.target: entry.resolved
            for _, entry in self.pathmapper.items()
            if entry.staged and os.path.isabs(entry.resolved)
        }
        return inputs | {self.builder.tmpdir: self.tmpdir, self.builder.outdir: self.outdir}

    def staged_secrets(self, store: SecretStore | None) -> list[str]:
        """Return the files in the output folder into which cwltool has written a secret."""
        literals: list[Any] = []
        visit_class(self.generatefiles["listing"], ["File"], literals.append)
        paths = []
        for file in literals if store and self.generatemapper else ():
            if store and store.has_secret(file.get("contents")):
                target = self.generatemapper.mapper(file["location"]).target
                if path := self._in_outdir(target):
                    paths.append(path)
        return list(filter(os.path.isfile, paths))

    def fail_with(self, code: int) -> None:
        """Make the job fail, whatever the tool's codes say. Its outputs are still collected."""
        self.successCodes, self.temporaryFailCodes, self.permanentFailCodes = [], [], [code]

    def inspect_outputs(self, check: Callable[[Any, set[str]], None]) -> None:
        """Call `check` with the collected outputs, and the locations that were read for them.

        If it raises WorkflowException, the job fails.
        """
        collect, make_access = self.collect_outputs, self.builder.make_fs_access
        opened: set[str] = set()

        def make_recording_access(basedir: str) -> Any:
            access = make_access(basedir)
            plain_open = access.open
            access.open = lambda location, mode: opened.add(location) or plain_open(location, mode)  # type: ignore[func-returns-value]
            return access

        def collect_and_check(*args: Any) -> Any:
            outputs = collect(*args)
            check(outputs, opened)
            return outputs

        self.collect_outputs, self.builder.make_fs_access = collect_and_check, make_recording_access

    def create_runtime(self, env: MutableMapping[str, str], context: RuntimeContext) -> Any:
        # If cwltool sees a GPU count, it adds --gpus=N, which means GPUs 0 to N-1.
        resources = self.builder.resources
        self.builder.resources = {**resources, "cudaDeviceCount": 0}
        if self.hides_engine:  # or cwltool would warn that the limits are not applied
            context = context.copy()
            context.strict_memory_limit = context.strict_cpu_limit = True
        try:
            argv, cidfile = super().create_runtime(env, context)  # type: ignore[misc]
        finally:
            self.builder.resources = resources
        self._cidfile = None if context.cidfile_dir else cidfile
        if os.geteuid() == 0:  # root keeps its id anyway, and Podman 4.3 refuses the flag
            argv = [arg for arg in argv if arg != "--userns=keep-id"]
        return argv, cidfile

    def get_from_requirements(self, requirement: Any, *args: Any) -> Any:
        return self.image or super().get_from_requirements(requirement, *args)  # type: ignore[misc]

    def _execute(
        self, runtime: list[str], env: Any, context: RuntimeContext, _: Any = None
    ) -> None:
        container = self.describe_container(runtime, context) if runtime else None
        runtime = runtime[-1:] if self.hides_engine else runtime
        route = _Route(self, len(runtime), not context.tmpdir, context.secret_store, container)
        super()._execute(runtime, env, context, route)  # type: ignore[misc]
        if self._cidfile:  # as cwltool's monitor would have
            Path(self._cidfile).unlink(missing_ok=True)


@functools.cache
def routed(plain: type[JobBase]) -> type[JobBase]:
    """Return a subclass whose jobs call their `run_command` in place of starting a process."""
    cwltool.job._job_popen = _popen  # other jobs pass straight through
    return type(plain.__name__, (_Routed, plain), {"engine": engine_of(plain)})


def engine_of(plain: type[JobBase]) -> str:
    """Return the engine that one of cwltool's job classes uses."""
    return next((name for kind, name in _ENGINES if issubclass(plain, kind)), "none")


def _popen(commands: list[str], *args: Any, **given: Any) -> int:
    route = given.get("monitor_function")
    if not isinstance(route, _Route):
        return _plain_popen(commands, *args, **given)
    job, env = route.job, dict(given["env"])
    tool_at = len(commands) - len(job.command_line)
    engine_at = tool_at - route.engine_arg_count
    if job.engine != "none":
        env = {name: value for name, value in env.items() if os.environ.get(name) != value}
    script = given["job_script_contents"]
    script_dir = given["make_job_dir"]() if script else None
    try:
        if script_dir:
            _stage_script(script, script_dir)
        shm = job.builder.get_requirement("http://commonwl.org/cwltool#ShmSize")[0]
        variables = route.container.env if route.container else env
        command = Command(
            mpi_argv=commands[:engine_at],
            engine=job.engine,
            engine_argv=commands[engine_at:tool_at],
            argv=commands[tool_at:],
            env=env,
            cwd=given["cwd"],
            stdin=given["stdin_path"],
            stdout=given["stdout_path"] and os.path.abspath(given["stdout_path"]),
            stderr=given["stderr_path"] and os.path.abspath(given["stderr_path"]),
            time_limit=given["timelimit"],
            shm_size=shm and str(shm["shmSize"]),
            tmpdir=job.tmpdir if route.own_tmpdir else None,
            script_dir=script_dir,
            container=route.container,
            secrets=_secrets_in([*commands, *variables.values()], route.secrets),
        )
        return int(job.run_command(command))
    finally:
        if script_dir:
            shutil.rmtree(script_dir, ignore_errors=True)


def _secrets_in(texts: list[str], store: SecretStore | None) -> list[str]:
    values = set(store.secrets.values()) if store else ()
    return [value for value in values if value and any(value in text for text in texts)]


def _stage_script(script: str, folder: str) -> None:
    """Write the wrapper script that SoftwareRequirement's resolvers use to set up a step."""
    with open(os.path.join(folder, "run_job.bash"), "w", encoding="utf-8") as file:
        file.write(script)
    for module in (run_job, env_to_stdout):
        shutil.copy(str(module.__file__), folder)
