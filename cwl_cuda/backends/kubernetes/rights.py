"""What the user may do in the namespace. Any user can ask that about themselves."""

from collections.abc import Iterable

from cwl_cuda.backends.kubernetes.api import Api
from cwl_cuda.backends.remote.cluster import AwayError
from cwl_cuda.base.errors import CwlCudaError

NEEDED = (
    "create jobs",
    "list jobs",
    "delete jobs",
    "list pods",
    "watch pods",
    "get pods/log",
    "list events",
)
FOR_SECRETS = ("create secrets", "delete secrets")


def missing(api: Api, rights: Iterable[str]) -> list[str]:
    """Return those of the rights that the user lacks."""
    try:
        return [right for right in rights if not _is_allowed(api, right)]
    except AwayError as error:
        raise CwlCudaError(
            f"Kubernetes does not let you in: {error}. Check the kubeconfig's server and "
            "credentials, as with `kubectl get jobs`."
        ) from error


def require(api: Api, rights: Iterable[str]) -> None:
    """Raise an error that names all the missing rights."""
    if lacking := missing(api, rights):
        raise CwlCudaError(
            f"in the namespace {api.namespace}, you may not {', '.join(lacking)}. Ask for the Role "
            "in the Kubernetes guide, or name another namespace with --k8s-namespace."
        )


def _is_allowed(api: Api, right: str) -> bool:
    verb, _, what = right.partition(" ")
    resource, _, subresource = what.partition("/")
    attributes = {
        "namespace": api.namespace,
        "verb": verb,
        "group": "batch" if resource == "jobs" else "",
        "resource": resource,
        "subresource": subresource,
    }
    review = api.create("selfsubjectaccessreviews", {"spec": {"resourceAttributes": attributes}})
    return bool(review["status"]["allowed"])
