"""Symbolic links in a result, which must stay right when the cache or the inputs move.

cwltool stages an input as a link, and tools make links of their own. A link within the result is
made relative. A link to an input is recorded by that input's contents. When the result is used
again and the old input is gone or has changed, the link is pointed at the present one.
"""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cwl_cuda.runner.cwl.objects import container_of
from cwl_cuda.runner.results.manifest import Files, walk

Inputs = Mapping[str, str]  # the digest of each input, by its real path


def find_links(folder: str) -> Iterator[str]:
    """Yield the paths of the links in a folder, at any depth."""
    links = (name for name, status in walk(folder) if stat.S_ISLNK(status.st_mode))
    return (os.path.join(folder, name) for name in links)


def repoint(link: str, target: str) -> None:
    """Change a link's target in one step."""
    draft = os.path.join(os.path.dirname(link), f".{secrets.token_hex(6)}")
    os.symlink(target, draft)
    os.replace(draft, link)


def settle_links(folder: str, on_host: Mapping[str, str], temporary: Sequence[str]) -> None:
    """Keep a finished step's links right once its container and its temporary folders are gone.

    `on_host` maps the paths that the tool saw to those on this host.
    """
    for link in list(find_links(folder)):
        target = os.path.normpath(os.readlink(link))
        if not (seen := container_of(target, on_host)):
            continue
        target = on_host[seen] + target.removeprefix(seen)
        with contextlib.suppress(PermissionError):
            if container_of(target, [folder]):
                repoint(link, os.path.relpath(target, os.path.dirname(link)))
            elif not container_of(os.path.realpath(target), temporary):
                repoint(link, target)
            elif os.path.exists(target):
                os.unlink(link)
                (shutil.copytree if os.path.isdir(target) else shutil.copy2)(target, link)


def describe_input_link(link: str, inputs: Inputs) -> dict[str, Any] | None:
    """Return the manifest's record of a link, if it leads into one of the inputs."""
    written = os.readlink(link)
    for target in (os.path.normpath(written), os.path.realpath(link)):
        if os.path.isabs(written) and (path := container_of(target, inputs)):
            inside = os.path.relpath(target, path)
            return {"kind": "input", "input": inputs[path], "inside": inside}
    return None


def refresh_input_links(
    folder: str, files: Files, inputs: Inputs, digest_of: Callable[[str], str], may_change: bool
) -> None:
    """Make each link to an input lead to the right contents, or raise OSError."""
    paths = {digest: path for path, digest in inputs.items()}
    for name, record in files.items():
        if record["kind"] != "input":
            continue
        link = os.path.join(folder, name)
        wanted = os.path.normpath(os.path.join(paths[record["input"]], record["inside"]))
        if os.path.realpath(link) == os.path.realpath(wanted):
            continue
        # Another run may be using the link, so it is left alone while it is still right.
        if not (os.path.exists(link) and digest_of(link) == digest_of(wanted)):
            if not may_change:
                raise FileNotFoundError(f"the link {name} leads to an input that has moved")
            repoint(link, wanted)
