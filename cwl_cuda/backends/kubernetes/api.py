"""Requests to the API server. lightkube reads the kubeconfig and signs in; the objects stay JSON.

lightkube's typed objects would drop a template's unknown fields. The server refuses them by name.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import httpx2
import yaml
from lightkube import ConfigError, KubeConfig, SingleConfig
from lightkube.config.client_adapter import ConnectionParams

from cwl_cuda.backends.remote.cluster import AwayError
from cwl_cuda.base.errors import CwlCudaError

_TIMEOUT = 20.0
_PAGE = 500
_PASSING = (401, 408, 429)  # a token may be renewed meanwhile
_GROUPS = {"jobs": "apis/batch/v1", "selfsubjectaccessreviews": "apis/authorization.k8s.io/v1"}
_OF_THE_CLUSTER = ("nodes", "selfsubjectaccessreviews")

Object = dict[str, Any]


class RefusedError(CwlCudaError):
    """The server has refused a request, with this HTTP status."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Api:
    """A connection. Any thread may use it. Its methods raise AwayError or RefusedError."""

    def __init__(self, namespace: str | None) -> None:
        try:
            config = _find_config()
            options = ConnectionParams(timeout=httpx2.Timeout(_TIMEOUT)).httpx_params(config)
        except (ConfigError, OSError, yaml.YAMLError, *_MALFORMED) as error:
            # A parser's message may quote the line that holds a token.
            reason = error if isinstance(error, ConfigError | OSError) else "it is not complete"
            raise CwlCudaError(
                f"there is no usable kubeconfig: {reason}. Point KUBECONFIG at your cluster's, or "
                "run cwl-cuda in a pod that has a service account."
            ) from None
        self.namespace: str = namespace or config.namespace
        self.server: str = config.cluster.server
        # Each running step keeps one connection open, for its log.
        self._http = httpx2.Client(**options, limits=httpx2.Limits(max_connections=None))

    def create(self, kind: str, content: Object, **query: str) -> Object:
        """Create an object, and return it."""
        query = {"fieldValidation": "Strict", **query}
        with self._request("POST", self._path(kind), params=query, json=content) as response:
            return dict(json.loads(response.read()))

    def get(self, kind: str, name: str = "", namespace: str | None = None, **query: Any) -> Object:
        """Return an object."""
        with self._request("GET", self._path(kind, name, namespace), params=query) as response:
            return dict(json.loads(response.read()))

    def list(self, kind: str, namespace: str | None = None, **query: Any) -> Object:
        """Return a whole list, with its `items` and `metadata`."""
        items: list[Object] = []
        while True:
            page = self.get(kind, "", namespace, limit=_PAGE, **query)
            items += page["items"] or ()
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return page | {"items": items}

    def delete(self, kind: str, name: str, namespace: str | None = None) -> None:
        """Delete an object if it exists. A Job stays listed until its pod has gone."""
        query = {"propagationPolicy": "Foreground"} if kind == "jobs" else {}
        try:
            with self._request("DELETE", self._path(kind, name, namespace), params=query) as answer:
                answer.read()
        except RefusedError as error:
            if error.code != 404:
                raise

    def watch(self, kind: str, seconds: int, **query: str) -> Iterator[Object]:
        """Yield events, until the server ends the watch after so many seconds."""
        params = {"watch": "1", "allowWatchBookmarks": "1", "timeoutSeconds": seconds, **query}
        timeout = httpx2.Timeout(_TIMEOUT, read=seconds + _TIMEOUT)
        with self._request("GET", self._path(kind), params=params, timeout=timeout) as response:
            rest = b""
            for chunk in response.iter_bytes():  # `iter_lines` also splits at Unicode's line ends
                *lines, rest = (rest + chunk).split(b"\n")
                yield from map(json.loads, lines)

    def log(self, pod: str, container: str, *, follow: bool) -> Iterator[bytes]:
        """Yield a container's newest log file. Each line begins with its time and a space."""
        params = {"container": container, "follow": follow, "timestamps": True}
        timeout = httpx2.Timeout(_TIMEOUT, read=None if follow else _TIMEOUT)
        path = self._path("pods", f"{pod}/log")
        with self._request("GET", path, params=params, timeout=timeout) as response:
            yield from response.iter_bytes()

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def _path(self, kind: str, name: str = "", namespace: str | None = None) -> str:
        scope = "" if kind in _OF_THE_CLUSTER else f"namespaces/{namespace or self.namespace}"
        return "/".join(filter(None, [_GROUPS.get(kind, "api/v1"), scope, kind, name]))

    @contextlib.contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        if self._http.is_closed:
            raise AwayError("the connection is closed")
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise _error_of(response)
                yield response
        except (httpx2.HTTPError, ConfigError, OSError, json.JSONDecodeError) as error:
            raise AwayError(f"{self.server}: {error or type(error).__name__}") from error


_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, AssertionError)


def _find_config() -> SingleConfig:
    """Look where kubectl does: KUBECONFIG, then the pod's service account or ~/.kube/config."""
    if paths := [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]:
        config = KubeConfig.from_file(next(filter(os.path.exists, paths), paths[0]))
    else:
        config = KubeConfig.from_env()
    single = config.get()
    assert single
    return single


def _error_of(response: httpx2.Response) -> CwlCudaError:
    code, message = response.status_code, f"{response.status_code} {response.reason_phrase}"
    with contextlib.suppress(ValueError, KeyError, TypeError):  # a proxy answers in its own way
        message = json.loads(response.read())["message"]
    return AwayError(message) if code >= 500 or code in _PASSING else RefusedError(code, message)
