"""What `doctor` shows of Kubernetes.

Most users can read neither claims nor nodes. So the scheduler is asked instead, with Jobs that
request a resource which no node has. They never run, and the scheduler's answer names a missing
claim, or else counts the nodes that passed every other test.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cwl_cuda.backends.base import Backend
from cwl_cuda.backends.findings import FAIL, NOTE, OK, WARN, Finding
from cwl_cuda.backends.kubernetes import quota, rights, verdicts
from cwl_cuda.backends.kubernetes.api import Api
from cwl_cuda.backends.kubernetes.manifest import JOB_LABEL, Ask, build_job, job_name
from cwl_cuda.backends.kubernetes.template import Template
from cwl_cuda.backends.kubernetes.volumes import Claims
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import plural
from cwl_cuda.base.values import Version
from cwl_cuda.launch.command import Mount
from cwl_cuda.request.instances import InstanceType
from cwl_cuda.request.model import GpuRequest, Need

_NO_SUCH_RESOURCE = "cwl-cuda.invalid/probe"
_LATER = "A run checks that they are the same volume"
_PATIENCE = 20.0
_OLDEST = Version(1, 0)
_NEED = Need(ram_min=256, ram_declared=False, cores_declared=False, image="never-pulled")


def check_cluster(
    backend: Backend, claims: Claims, template: Template, menu: Sequence[InstanceType]
) -> Iterator[Finding]:
    """Yield the findings. An error is raised if the cluster cannot be used at all."""
    with contextlib.closing(Api(backend.settings.get("k8s_namespace"))) as api:
        rights.require(api, rights.NEEDED)
        yield Finding(OK, "Kubernetes", f"you may run Jobs in {api.namespace} at {api.server}")
        if lacking := rights.missing(api, rights.FOR_SECRETS):
            text = f"you may not {' or '.join(lacking)}, so steps with credentials cannot run"
            yield Finding(WARN, "Secrets", text)
        limits = quota.read_limits(api)
        shown = ", ".join(quota.shown(name, limit) for name, limit in limits.items())
        yield Finding(OK if limits else NOTE, "quota", shown or "there is none that you can read")
        probe = _Probe(api, template, Ask(need=_NEED, gpus=0, counted=limits))
        yield from _check_claims(probe, claims)
        yield from _check_nodes(probe, menu)


def _check_claims(probe: "_Probe", claims: Claims) -> Iterator[Finding]:
    try:
        claims.check()
    except CwlCudaError as error:
        yield Finding(FAIL, "claims", str(error))
        return
    for name, folder in claims.folders.items():
        _, obstacle = probe.ask(volumes=claims.mount([Mount(folder, "/claim")])[0])
        access = "write to" if os.access(folder, os.W_OK) else "only read"
        if obstacle:
            yield Finding(FAIL, f"claim {name}", obstacle)
        else:
            yield Finding(
                OK, f"claim {name}", f"pods can mount it, and you can {access} {folder}. {_LATER}"
            )


def _check_nodes(probe: "_Probe", menu: Sequence[InstanceType]) -> Iterator[Finding]:
    request = GpuRequest(capability_min=_OLDEST, cuda_version=_OLDEST, vram_mib=1)
    remedy = (
        "Install NVIDIA's GPU Feature Discovery, or give a menu whose types have a NodeSelector"
    )
    kinds: list[InstanceType | None] = [kind for kind in menu if kind.node_selector]
    for kind in kinds or [None]:
        count, obstacle = probe.ask(kind, request if not kind or kind.gpus else None)
        if kind:
            text = f"it has {plural(count, 'node')} now" if count else f"no node now: {obstacle}"
            yield Finding(OK if count else WARN, f"type {kind.name}", text)
        elif count:
            text = f"capability, memory and CUDA version are on {plural(count, 'node')}"
            yield Finding(OK, "GPU labels", text)
        else:  # an autoscaler may add one
            yield Finding(WARN, "GPU labels", f"no node has them now ({obstacle}). {remedy}")


class _Probe:
    """Asks the scheduler about pods that can never run."""

    def __init__(self, api: Api, template: Template, ask: Ask) -> None:
        self._api, self._template, self._ask = api, template, ask

    def ask(
        self,
        kind: InstanceType | None = None,
        request: GpuRequest | None = None,
        volumes: Sequence[object] = (),
    ) -> tuple[int, str | None]:
        """Return the number of nodes that fit, or else what is in the way."""
        kind = replace(kind or InstanceType(name=""), resource=_NO_SUCH_RESOURCE)
        ask = replace(self._ask, need=replace(_NEED, gpu=request), gpus=1, kind=kind)
        job = build_job(name := job_name("doctor"), "doctor", ask, self._template, volumes=volumes)
        # If doctor is killed, Kubernetes removes the Job.
        job["spec"] |= {"activeDeadlineSeconds": 120, "ttlSecondsAfterFinished": 0}
        self._api.create("jobs", job)
        try:
            text = self._await_answer(name)
        finally:
            self._remove(name)
        fitting = re.search(rf"(\d+) Insufficient {re.escape(_NO_SUCH_RESOURCE)}", text)
        return (int(fitting[1]), None) if fitting else (0, text)

    def _await_answer(self, name: str) -> str:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.2)
            pods = self._api.list("pods", labelSelector=f"{JOB_LABEL}={name}")["items"]
            if pods and (obstacle := verdicts.obstacle_of_pod(pods[0], None)):
                return obstacle.text
            selector = f"involvedObject.name={name},type=Warning"
            for event in () if pods else self._api.list("events", fieldSelector=selector)["items"]:
                raise CwlCudaError(f"a trial Job got no pod: {event.get('message')}")
        raise CwlCudaError(
            f"a trial Job was not scheduled in {_PATIENCE:g} s. A queue such as Kueue may hold it: "
            "try again without the template's label."
        )

    def _remove(self, name: str) -> None:
        self._api.delete("jobs", name)
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            if not self._api.list("jobs", labelSelector=f"{JOB_LABEL}={name}")["items"]:
                return
            time.sleep(0.1)
