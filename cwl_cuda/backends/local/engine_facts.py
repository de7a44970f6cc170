"""What the installed Docker and Podman can do."""

import glob
import json
import os
import re
import subprocess
from typing import Any

from cwl_cuda.base.errors import CwlCudaError

CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_DELEGATE = "Have systemd delegate it (Delegate=cpuset for user@.service, on cgroup v2)."


def ask(*argv: str) -> str:
    """Return what a quick command prints."""
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CwlCudaError(f"`{' '.join(argv[:2])}` failed: {error}") from error
    if done.returncode:
        raise CwlCudaError(f"`{' '.join(argv[:2])}` failed: {' '.join(done.stderr.split())[:300]}")
    return done.stdout.strip()


def engine_info(engine: str) -> dict[str, Any]:
    """Return what `docker info` or `podman info` says."""
    try:
        info = dict(json.loads(ask(engine, "info", "--format", "{{json .}}")))
    except (ValueError, TypeError) as error:
        raise CwlCudaError(f"`{engine} info` printed no JSON") from error
    if errors := info.get("ServerErrors"):
        raise CwlCudaError(f"`{engine} info` failed: {errors[0]}")
    return info


def why_cannot_pin(engine: str) -> str | None:
    """Say why the engine cannot bind a container to this host's CPUs, if so."""
    try:
        if engine == "docker" and (address := _remote_docker()):
            return (
                f"Docker is remote ({address}), where this host's CPUs mean nothing. "
                "Run on the Docker host itself."
            )
        info = engine_info(engine)
    except CwlCudaError:
        return None  # the step itself will say what is wrong with the engine
    host = info.get("host") or {}
    if host.get("serviceIsRemote"):
        return "Podman is remote, where this host's CPUs mean nothing. Run on its host itself."
    if (host.get("security") or {}).get("rootless") and (
        host.get("cgroupVersion") == "v1" or "cpuset" not in (host.get("cgroupControllers") or ())
    ):
        return f"rootless Podman has no cpuset controller. {_DELEGATE}"
    if info.get("CPUSet") is False:
        rootless = "name=rootless" in (info.get("SecurityOptions") or ())
        return f"{'rootless ' * rootless}Docker has no cpuset controller. {_DELEGATE}"
    return None


def _remote_docker() -> str | None:
    address = os.environ.get("DOCKER_HOST") or ask(
        "docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"
    )
    return address if address.startswith(("tcp://", "ssh://")) else None


def cdi_names() -> frozenset[str]:
    """Return the devices that the host's CDI specifications for nvidia.com/gpu name."""
    names: set[str] = set()
    for path in (path for folder in CDI_FOLDERS for path in glob.glob(f"{folder}/*")):
        try:
            with open(path, encoding="utf-8", errors="replace") as file:
                text = file.read()
        except OSError:
            continue
        if "nvidia.com/gpu" in text:
            names.update(re.findall(r"""\bname["']?\s*:\s*["']?([\w:-]+)""", text))
    return frozenset(names)
