"""Which scatters can stream into which, and where a barrier remains.

A scatter *streams* from another if its element i needs only element i of the other. Otherwise there
is a *barrier*: it waits for the whole of the other scatter.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from cwltool.process import Process, shortname
from cwltool.utils import aslist
from cwltool.workflow import Workflow, WorkflowStep


class Link(NamedTuple):
    """A scatter that takes an output of another scatter in the same workflow."""

    consumer: WorkflowStep
    producer: WorkflowStep
    source: str  # the output's id
    obstacle: str | None  # why it cannot stream


class Barrier(NamedTuple):
    """A link that does not stream. The steps are named by their paths."""

    step: str
    waits_for: str
    reason: str


def links_of(workflow: Workflow) -> Iterator[Link]:
    """Yield the links between a workflow's own steps."""
    makers = {port["id"]: step for step in workflow.steps for port in step.tool["outputs"]}
    for consumer in workflow.steps:
        ports = consumer.tool["inputs"]
        for source in dict.fromkeys(s for port in ports for s in _sources(port) if s in makers):
            producer, users = makers[source], [port for port in ports if source in _sources(port)]
            is_wanted = "scatter" in consumer.tool or any(
                _is_scattered_inside(consumer, p) for p in users
            )
            if is_wanted and ("scatter" in producer.tool or _comes_from_inside(producer, source)):
                yield Link(consumer, producer, source, _obstacle(consumer, producer, users))


@functools.lru_cache(256)
def streamed_sources(workflow: Workflow) -> dict[str, set[str]]:
    """Return the sources from which each step can stream, by the step's id."""
    sources = defaultdict(set)
    for link in (link for link in links_of(workflow) if not link.obstacle):
        sources[link.consumer.id].add(link.source)
    return dict(sources)


def find_barriers(process: Process, why_none: str | None, path: str = "") -> list[Barrier]:
    """Return the barriers at every depth. `why_none` says why the run does not stream at all."""
    if not isinstance(process, Workflow):
        return []
    found = {
        Barrier(path + shortname(link.consumer.id), path + shortname(link.producer.id), reason)
        for link in links_of(process)
        if (reason := link.obstacle or why_none)
    }
    for step in process.steps:
        found.update(find_barriers(step.embedded_tool, why_none, f"{path}{shortname(step.id)}/"))
    return sorted(found)


def _obstacle(consumer: WorkflowStep, producer: WorkflowStep, users: list[Any]) -> str | None:
    for step in (producer, consumer):
        if "scatter" not in step.tool:
            return f"the scatter is inside the subworkflow {shortname(step.id)}"
        if step.tool.get("scatterMethod", "dotproduct") != "dotproduct":
            return f"{shortname(step.id)} is a cross product"
    for port in users:
        name = shortname(port["id"])
        if port["id"] not in aslist(consumer.tool["scatter"]):
            return f"its input {name} takes the whole array"
        if len(_sources(port)) > 1:
            return f"its input {name} has several sources"
        if merging := sorted(port.keys() & {"linkMerge", "pickValue"}):
            return f"its input {name} has {merging[0]}"
    return None


def _sources(port: Any) -> list[str]:
    return list(aslist(port.get("source", [])))


def _inner_scatters(step: WorkflowStep) -> list[WorkflowStep]:
    return [inner for inner in getattr(step.embedded_tool, "steps", ()) if "scatter" in inner.tool]


def _is_scattered_inside(step: WorkflowStep, port: Any) -> bool:
    inputs = step.embedded_tool.tool["inputs"]
    ids = {each["id"] for each in inputs if shortname(each["id"]) == shortname(port["id"])}
    return any(
        each["id"] in aslist(inner.tool["scatter"]) and ids.intersection(_sources(each))
        for inner in _inner_scatters(step)
        for each in inner.tool["inputs"]
    )


def _comes_from_inside(step: WorkflowStep, source: str) -> bool:
    made = {port["id"] for inner in _inner_scatters(step) for port in inner.tool["outputs"]}
    return any(
        shortname(port["id"]) == shortname(source)
        and made.intersection(aslist(port.get("outputSource", [])))
        for port in step.embedded_tool.tool["outputs"]
    )
