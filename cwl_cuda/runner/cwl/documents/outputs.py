"""The outputs that a failed step did not make, and the names that they would have had."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cwltool.process import Process, shortname
from cwltool.utils import aslist
from cwltool.workflow import Workflow

_NOT_LITERAL = re.compile(r"\$[({]|[*?\[]")


class Expected(NamedTuple):
    """What the document says about the files of one output."""

    names: tuple[str, ...] = ()  # the file names that a glob gives literally
    once: bool = False  # whether each is delivered exactly once, whatever the inputs
    drops_nulls: bool = False


class Missing(dict[str, Any]):
    """Takes the place of null for a failed element of a scatter, until its outputs are named.

    A skipped element is null too, but it must not use up a number. This is an empty record,
    so that cwltool can copy it and log it.
    """

    names: tuple[str, ...] = ()
    inputs: Mapping[str, Any]  # the element's values of the scattered inputs


def missing(process: Process, output: str, inputs: Mapping[str, Any]) -> Missing:
    """Return the stand-in for an output of this process."""
    value = Missing()
    value.names, value.inputs = expected_of(process, output).names, inputs
    return value


def expected_outputs(process: Process) -> dict[str, Expected]:
    """Return what is expected of each of a process's outputs."""
    names = (shortname(port["id"]) for port in process.tool["outputs"])
    return {name: expected_of(process, name) for name in names}


def expected_of(process: Process, output: str) -> Expected:
    """Follow an output to the tools that make it, and return what their globs say."""
    port: Any = next((p for p in process.tool["outputs"] if shortname(p["id"]) == output), {})
    if not isinstance(process, Workflow):
        binding = port.get("outputBinding") or {}
        globs = [] if "outputEval" in binding else aslist(binding.get("glob", []))
        names = [os.path.basename(glob.rstrip("/")) for glob in globs]
        literal = tuple(name for name in names if name != "." and not _NOT_LITERAL.search(name))
        return Expected(literal, port.get("type") in ("File", "Directory"))
    sources = aslist(port.get("outputSource", []))
    found = []
    for step in process.steps:
        for source in (each["id"] for each in step.tool["outputs"] if each["id"] in sources):
            inner = expected_of(step.embedded_tool, shortname(source))
            varies = step.tool.keys() & {"scatter", "when", "loop"}
            found.append(inner._replace(once=inner.once and not varies))
    return Expected(
        tuple(name for each in found for name in each.names),
        all(each.once for each in found) and "pickValue" not in port,
        port.get("pickValue") == "all_non_null",
    )
