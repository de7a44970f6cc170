"""A manifest says how a result was made, and which files it has. It holds no secret."""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cwl_cuda.base.files import write_atomically
from cwl_cuda.runner.results.checksums import Checksums, StoppedError, stamp_of

VERSION = 1

# What is recorded of each name in a result's folder, by its "kind":
#   file     size, stamp and checksum. The checksum is None if the file could not be read.
#   link     target
#   input    a link into an input. It has the input's digest, and the path inside that input.
#   folder, other
Files = dict[str, dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The record of one result."""

    tool: str
    step: str
    sample: str | None = None
    date: float  # seconds since 1970
    key: str
    parts: Mapping[str, str]
    image_id: str | None
    exit_code: int
    outdir: str  # the output folder, by the path that the tool saw
    old_folder: str | None = None  # relative to the cache, for a result in cwltool's layout
    files: Files

    def write(self, path: Path, *, private: bool) -> None:
        """Save it whole, or raise CwlCudaError."""
        content = {"version": VERSION, **vars(self)}
        text = json.dumps(content | {"digest": _digest(content)}, indent=1)
        write_atomically(str(path), text + "\n", 0o600 if private else 0o666)


class NewerManifestError(ValueError):
    """A later release wrote this manifest."""


def read_manifest(path: Path) -> Manifest:
    """Return a manifest. Raise OSError if it cannot be read, and ValueError if it is no good."""
    try:
        content = dict(json.loads(path.read_bytes()))
        if content["version"] > VERSION:
            raise NewerManifestError("a later release made its result")
        if content.pop("digest") == _digest(content):
            del content["version"]
            return Manifest(**content)
    except NewerManifestError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise ValueError("the manifest of its result is damaged")


def walk(folder: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative name and the status of everything in a folder. No link is followed."""
    for name in sorted(os.listdir(os.path.join(folder, prefix))):
        status = os.lstat(os.path.join(folder, prefix, name))
        yield prefix + name, status
        if stat.S_ISDIR(status.st_mode) and os.access(f"{folder}/{prefix}{name}", os.R_OK):
            yield from walk(folder, f"{prefix}{name}/")


def describe_file(path: str, status: os.stat_result, checksums: Checksums) -> dict[str, Any]:
    """Return the record of anything but a link into an input."""
    if (kind := _kind_of(status)) == "link":
        return {"kind": kind, "target": os.readlink(path)}
    if kind != "file":
        return {"kind": kind}
    try:
        checksum = checksums.of_finished(path)
    except (PermissionError, StoppedError):  # then only the stamp can vouch for it
        checksum = None
    stamp = stamp_of(path, status)
    return {"kind": kind, "size": status.st_size, "stamp": stamp, "checksum": checksum}


def find_mismatch(folder: str, files: Files, checksums: Checksums) -> str | None:
    """Say how a folder differs from its manifest, if it does. Unchanged files are not read."""
    found = dict(walk(folder))
    if missing := files.keys() - found.keys():
        return f"{min(missing)} is missing from its result"
    if added := found.keys() - files.keys():
        return f"{min(added)} was added to its result"
    for name, status in found.items():
        if not _matches(os.path.join(folder, name), status, files[name], checksums):
            return f"{name} has changed in its result"
    return None


def _matches(
    path: str, status: os.stat_result, record: Mapping[str, Any], checksums: Checksums
) -> bool:
    kind = _kind_of(status)
    if kind == "link":
        return bool(record["kind"] == "input" or record.get("target") == os.readlink(path))
    if kind != "file" or record["kind"] != "file":
        return bool(kind == record["kind"])
    if record["stamp"] == stamp_of(path, status):
        if record["checksum"]:
            checksums.learn(record["stamp"], record["checksum"])
        return True
    return bool(record["size"] == status.st_size and record["checksum"] == checksums.of(path))


def _kind_of(status: os.stat_result) -> str:
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    return kinds.get(stat.S_IFMT(status.st_mode), "other")


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
