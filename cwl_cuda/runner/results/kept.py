"""Keeping the outputs of finished steps, when a run without a cache does not reach its end."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cwl_cuda.runner.cwl.objects import container_of, file_objects
from cwl_cuda.runner.results.links import find_links, repoint
from cwl_cuda.runner.results.names import Namer


@dataclass(frozen=True)
class Finished:
    """A step that has succeeded."""

    name: str
    outputs: Any
    folder: str | None  # None if it is in the cache
    scattered_inputs: Mapping[str, Any]
    sample: str | None


def keep(steps: Sequence[Finished], prefix: str) -> str:
    """Move the steps' folders into a new one, under the steps' names, and return its path.

    Outputs that are not files, such as numbers, go into its `outputs.json`.
    """
    parent, stem = os.path.split(prefix)
    top = tempfile.mkdtemp(prefix=f"{stem}finished-", dir=parent)
    namer = Namer(["outputs.json"])
    moved: dict[str, str] = {}
    for step in steps:
        if step.folder:
            name = namer.reserve(step.name.replace("/", "_")[:60].strip(".") or "_", "")[0]
            moved[os.path.realpath(step.folder)] = os.path.join(top, name)
    for old, new in moved.items():
        os.rename(old, new)
    # A step's staged inputs are links into the folders of the steps before it.
    for link in list(find_links(top)):
        if folder := container_of(target := os.readlink(link), moved):
            target = moved[folder] + target.removeprefix(folder)
            with contextlib.suppress(PermissionError):
                repoint(link, os.path.relpath(target, os.path.dirname(link)))
    values = {
        step.name: {k: v for k, v in (step.outputs or {}).items() if not any(file_objects(v))}
        for step in steps
    }
    with open(os.path.join(top, "outputs.json"), "w", encoding="utf-8") as file:
        json.dump(values, file, indent=1, default=str)
    return top
