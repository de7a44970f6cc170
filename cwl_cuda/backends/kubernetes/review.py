"""What makes a workflow unfit for Kubernetes, and is known before the cluster is asked."""

import os

from cwl_cuda.backends.base import Preview
from cwl_cuda.backends.kubernetes.volumes import Claims
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import first_few, logger, printable
from cwl_cuda.base.settings import Settings
from cwl_cuda.base.step_changes import parse_changes

NO_IMAGE = (
    "on Kubernetes a step needs a Docker image that the nodes can pull. Give it a dockerPull, or "
    "use --for-step 'GLOB:image=NAME' or --default-container NAME. Leave out --no-container and "
    "--singularity."
)


def check_workflow(workflow: Preview, settings: Settings, claims: Claims) -> None:
    """Raise an error for the first thing that keeps a workflow from running."""
    _check_options(workflow, settings)
    if names := [printable(name) for name, need in workflow.needs.items() if not need.image]:
        raise CwlCudaError(f"{first_few(names)} cannot run: {NO_IMAGE}")
    claims.check()
    claims.require_inside(
        workflow.folders,
        "Steps work there. Put --tmpdir-prefix, and any --tmp-outdir-prefix, --cachedir, "
        "--tool-cache or --log-dir, inside a claim. With --samples, the cache is in --outdir.",
    )
    claims.require_inside(
        filter(os.path.exists, workflow.paths),
        "It is an input. Move it into a claim, or add a --k8s-claim that holds it.",
    )
    _warn_of_unused(workflow, settings)


def _check_options(workflow: Preview, settings: Settings) -> None:
    if settings.simulate:
        raise CwlCudaError("--simulate cannot go with --backend kubernetes. Try `cwl-cuda plan`.")
    changes = (*settings.step_changes, *parse_changes(settings.for_step or ""))
    of_steps = (c for c in changes if "engine-args" in dict(c.written))
    if settings.engine_args or any(c.matches(name) for c in of_steps for name in workflow.needs):
        raise CwlCudaError(
            "Kubernetes has no use for engine-args, and the steps may depend on them. Put their "
            "mounts and variables in a --k8s-template instead."
        )


def _warn_of_unused(workflow: Preview, settings: Settings) -> None:
    requests = [need.gpu for need in workflow.needs.values() if need.gpu]
    given = {
        "linkMin": any(request.link_min for request in requests),
        "peers": any(request.peers == "visible" for request in requests),
        "share without a menu": any(r.share for r in requests) and not settings.instance_types,
        "--steps-per-gpu": settings.steps_per_gpu != 1,
        "--stall-limit": settings.stall_limit,
        "--scrub-gpus": settings.scrub_gpus,
    }
    if unused := [name for name, is_given in given.items() if is_given]:
        logger.warning(
            "Kubernetes chooses and holds the GPUs, so these do nothing: %s.", ", ".join(unused)
        )
