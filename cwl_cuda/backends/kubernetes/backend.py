"""The Kubernetes back end: what it offers a step, and when the step's Job is created."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cwl_cuda.backends.base import Backend, Preview, within_caps
from cwl_cuda.backends.findings import Finding
from cwl_cuda.backends.kubernetes import review
from cwl_cuda.backends.kubernetes.manifest import Ask, build_job, job_name
from cwl_cuda.backends.kubernetes.template import Template
from cwl_cuda.backends.kubernetes.volumes import Claims
from cwl_cuda.backends.menu_fit import fit_menu
from cwl_cuda.backends.step import Fit, Outcome, Step, use_once
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import logger
from cwl_cuda.base.settings import Settings
from cwl_cuda.base.values import MIB
from cwl_cuda.launch.command import Command
from cwl_cuda.report.record import GpuRecord
from cwl_cuda.request.instances import InstanceType, choose_instance
from cwl_cuda.request.menu import load_menu
from cwl_cuda.request.model import GpuRequest, Need

if TYPE_CHECKING:
    from cwl_cuda.backends.kubernetes.attempts import Attempts

_MOST_JOBS = 100
_WHOLE_MODEL = re.compile(r"(?:NVIDIA|Tesla|Quadro|GRID)[\w .-]+")


class KubernetesBackend(Backend):
    """Runs each attempt as a Job. Until `review` connects it, it knows only the menu."""

    remote = has_own_engine = adopts = True
    plan_key = "manifest"

    def __init__(self, settings: Settings, *, parallel: bool = False, max_cores: int = 0) -> None:
        self._menu = load_menu(settings.instance_types) if settings.instance_types else ()
        labels = {label for kind in self._menu for label, _ in kind.node_selector}
        self._template = Template(settings.get("k8s_template"), labels)
        super().__init__(settings, parallel=parallel, max_cores=max_cores)
        self.max_running, self.container_setup = _MOST_JOBS, self._template.seen_by_tools
        self._claims = Claims(settings)
        self._connected: Attempts | None = None
        self._not_run: set[Step] = set()
        self._resources = contextlib.ExitStack()

    @classmethod
    def check(cls, settings: Settings) -> Iterator[Finding]:
        """Check the rights, the claims and the labels of the GPU nodes."""
        with contextlib.closing(cls(settings)) as backend:
            yield from backend.findings()

    @classmethod
    def plan(cls, settings: Settings, steps: Sequence[tuple[str, Need, int]]) -> list[Any]:
        """Return each step's Job, without the parts that come from its inputs."""
        with contextlib.closing(cls(settings)) as backend:
            return [backend.manifest(*step) for step in steps]

    def findings(self) -> Iterator[Finding]:
        """Yield the lines of `doctor`."""
        with _needing_client():
            from cwl_cuda.backends.kubernetes.checks import check_cluster
        yield from check_cluster(self, self._claims, self._template, self._menu)

    def manifest(self, name: str, need: Need, count: int) -> Any:
        """Return a Job for `plan`."""
        ask = self._ask(need, count)
        if not need.image:  # with a menu, `plan` does not call `assess`
            logger.warning("%s cannot run: %s", name, review.NO_IMAGE)
        if need.gpu and need.gpu.model and count and self._products(need.gpu, ask.kind) is None:
            logger.warning("%s: its model is matched to the nodes' labels only in a run.", name)
        return build_job(job_name(name), name, ask, self._template)

    def review(self, preview: Callable[[], Preview]) -> None:
        """Check the workflow and the options, and then connect to the cluster."""
        with _needing_client():
            from cwl_cuda.backends.kubernetes import rights
            from cwl_cuda.backends.kubernetes.api import Api
            from cwl_cuda.backends.kubernetes.attempts import Attempts
        api = Api(self.settings.get("k8s_namespace"))
        self._resources.callback(api.close)
        review.check_workflow(known := preview(), self.settings, self._claims)
        rights.require(api, rights.NEEDED + rights.FOR_SECRETS * known.has_secrets)
        self._connected = Attempts(api, self, self._claims, self._template)

    def open(self, folders: Sequence[str]) -> None:
        """Begin to watch, and cancel the Jobs of killed runs that cannot be adopted."""
        self._resources.callback(self._attempts.close)
        self._attempts.open(folders[0])

    @property
    def _attempts(self) -> Attempts:
        assert self._connected, "`review` comes first"
        return self._connected

    def assess(self, need: Need) -> Fit:
        """Check a need against the menu and the quotas. Whether a node fits shows only later."""
        if not need.image:
            return Fit(problem=review.NO_IMAGE, refused=True)
        fit = fit_menu(self._menu, need, self.settings)[0] if self._menu else self._fit(need)
        if fit.refused or not self._connected:
            return fit
        if need.gpu and fit.count_max:
            fit = self._within_cluster(fit, need, need.gpu)
        limit = self._attempts.exceeded([self._ask(need, fit.count_max)])
        if limit and not fit.refused:
            problem = f"it asks for more than the namespace's quota, {limit}. Ask for less."
            return replace(fit, problem=problem, refused=True)
        return fit

    def _fit(self, need: Need) -> Fit:
        """Settle a range without a menu. Nothing says how many GPUs a node has, so it gets Min."""
        fit, request = super().assess(need), within_caps(need, self.settings)[0].gpu
        takes_most = self.settings.gpu_count != "min"  # a range from 0 then gets one
        count = fit.count_min or int(bool(request and request.count_max and takes_most))
        return replace(fit, count_min=count, count_max=count, is_unchecked=count > 0)

    def _within_cluster(self, fit: Fit, need: Need, request: GpuRequest) -> Fit:
        """Lower the number of GPUs to what the quota allows, or further if no node meets a hint."""
        ask, attempts = self._ask(need, fit.count_max), self._attempts
        name = f"requests.{ask.gpu_resource}"
        count = int(min(fit.count_max, attempts.cluster.limits.get(name, fit.count_max)))
        problem = None
        if count < min(fit.count_max, request.count_min):
            problem = (
                f"it asks for {request.describe()}, and the namespace's quota is {name}={count}. "
                "Ask for fewer."
            )
        if unmet := attempts.unmet(request, count):
            count, problem = unmet.most, unmet.reason if request.count_min else None
        elif not problem and self._products(request, ask.kind) is None:
            problem = (
                f"the model {request.model!r} can be matched only if you may list the nodes. Give "
                "its whole name, as in NVIDIA-A100-SXM4-40GB, or a menu whose NodeSelector has "
                "nvidia.com/gpu.product."
            )
        return replace(fit, count_min=count, count_max=count).with_problem(problem, need)

    def _ask(self, need: Need, count: int) -> Ask:
        kind = choose_instance(self._menu, need, count, self.settings)
        products = need.gpu and self._products(need.gpu, kind)
        counted = self._connected.cluster.limits if self._connected else ()
        return Ask(need=need, gpus=count, kind=kind, products=products or (), counted=counted)

    def _products(self, request: GpuRequest, kind: InstanceType | None) -> list[str] | None:
        """Return the labels that match a request's model; None if they cannot be known."""
        if not request.model or (kind and kind.model):
            return []
        known = self._connected.cluster.nodes.products() if self._connected else []
        if matching := list(filter(request.allows_model, known)):
            return matching
        if _WHOLE_MODEL.fullmatch(request.model):
            return [request.model.replace(" ", "-")]
        return [re.sub(r"[^A-Za-z0-9]+", "-", f"no {request.model} yet")] if known else None

    def _reserve(self, step: Step) -> bool:
        if is_booked := self._attempts.book(step, self._ask(step.need, step.gpu_count)):
            self._not_run.add(step)
        return is_booked

    def run(self, step: Step, command: Command) -> Outcome:
        """Create the step's Job, or take the one that it has adopted, and wait for its verdict."""
        use_once(self._not_run, step)
        ask = self._ask(replace(step.need, time_limit=command.time_limit), step.gpu_count)
        return self._attempts.run(step, command, ask)

    def adopt(self, step: Step, job: Any) -> str | None:
        """Take over a Job that waits or runs, or whose pod still has its verdict."""
        return self._attempts.adopt(step, job, self._ask(step.need, step.fit.count_max))

    def discard(self, jobs: Sequence[Any]) -> list[str]:
        """Delete the Jobs of a killed run."""
        return self._attempts.discard(jobs)

    def release(self, step: Step) -> None:
        """Delete the step's Job. Until the result was saved, a rerun could have needed it."""
        self._not_run.discard(step)
        self._attempts.release(step)
        super().release(step)

    def drain(self) -> None:
        """Create no more Jobs."""
        super().drain()
        self._attempts.jobs.submitter.closed = True

    def gpu_memory(self, step: Step, outcome: Outcome) -> tuple[int | None, int | None]:
        """Take the sizes of GPUs from the menu, or else from the nodes' labels."""
        nodes, kind = self._attempts.cluster.nodes, self._ask(step.need, step.gpu_count).kind
        had = kind.vram // MIB if kind and kind.vram else nodes.memory_mib(outcome.host)
        sizes = [each.vram // MIB for each in self._menu if each.vram]
        return had, max(sizes or filter(None, map(nodes.memory_mib, nodes.labels)), default=None)

    def hold_back(self, gpus: Collection[GpuRecord]) -> None:
        """Prefer other nodes for the next Jobs. A pod cannot choose among a node's GPUs."""
        self._attempts.held_back = {gpu.host for gpu in gpus if gpu.host}

    def board(self) -> list[tuple[str, str]]:
        """Return the Jobs that hold or await GPUs."""
        return self._attempts.jobs.board()

    def close(self) -> None:
        """Leave nothing on the cluster."""
        self._resources.close()
        super().close()


@contextlib.contextmanager
def _needing_client() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise CwlCudaError(
            f"--backend kubernetes needs its client library ({error}). Install the extra: "
            "pip install 'cwl-cuda[kubernetes]'."
        ) from error
