"""The status in Prometheus' text format."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from prometheus_client import Metric, generate_latest

from cwl_cuda.base.log import printable
from cwl_cuda.base.values import MIB

_Sample = tuple[dict[str, Any], float | None]


def as_metrics(gpus: list[dict[str, Any]], waiting: list[dict[str, Any]]) -> str:
    """Format the data of `status --json` as metrics. Unknown values are left out."""

    def each(value: Any) -> Iterator[_Sample]:
        return ((_labels(gpu), value(gpu)) for gpu in gpus)

    def size(key: str) -> Iterator[_Sample]:
        return each(lambda gpu: gpu[key] and gpu[key] * MIB)

    leases = Counter((n, h["user"], h["step"]) for n, g in enumerate(gpus) for h in g["holders"])
    steps: Counter[tuple[str, str]] = Counter()
    for wait in waiting:
        steps[wait["user"], wait["priority"]] += 1 + wait["behind"]
    metrics: dict[tuple[str, str], Iterable[_Sample]] = {
        ("gpu_info", "Each GPU, with its name."): (
            (_labels(gpu) | {"name": gpu["name"]}, 1) for gpu in gpus
        ),
        ("gpu_available", "Whether a step could have it to itself now."): each(
            lambda gpu: int(not (gpu["holders"] or gpu["unavailable"]))
        ),
        ("gpu_leases", "The leases on it."): each(lambda gpu: len(gpu["holders"])),
        ("gpu_holder", "Its leases, by user and step."): (
            (_labels(gpus[n]) | {"user": user, "step": step}, count)
            for (n, user, step), count in leases.items()
        ),
        ("gpu_drained", "Whether it is drained, by whom and why."): (
            (
                _labels(gpu) | {key: (gpu["drained"] or {}).get(key) for key in ("user", "reason")},
                int(bool(gpu["drained"])),
            )
            for gpu in gpus
        ),
        ("gpu_memory_bytes", "Its memory."): size("memory_mib"),
        ("gpu_memory_used_bytes", "Its memory in use."): size("memory_used_mib"),
        ("gpu_utilization_ratio", "The part of its time that it works."): each(
            lambda gpu: gpu["utilization"] and gpu["utilization"] / 100
        ),
        ("waiting_runs", "The runs that wait for GPUs."): [({}, len(waiting))],
        ("waiting_steps", "Their steps, by user and priority."): (
            ({"user": user, "priority": priority}, n) for (user, priority), n in steps.items()
        ),
    }
    families = []
    for (name, text), samples in metrics.items():
        families.append(family := Metric(f"cwl_cuda_{name}", text, "gauge"))
        for labels, value in samples:
            if value is not None:
                family.add_sample(family.name, _as_text(labels), value)
    return generate_latest(_Collector(families)).decode().rstrip("\n")


class _Collector(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _labels(gpu: dict[str, Any]) -> dict[str, Any]:
    return {"gpu": gpu["index"], "uuid": gpu["uuid"]}


def _as_text(labels: dict[str, Any]) -> dict[str, str]:
    """Return the known labels. Line breaks stay, and other control characters are escaped."""
    lines = {name: str(value).split("\n") for name, value in labels.items() if value is not None}
    return {name: "\n".join(map(printable, each)) for name, each in lines.items()}
