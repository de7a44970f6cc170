"""A report's steps as rows of text, for the terminal and the page alike."""

from cwl_cuda.base.log import duration, printable
from cwl_cuda.report.record import Report, StepRecord
from cwl_cuda.usage.sampler import Usage

HEADINGS = ("Step", "Status", "GPUs", "CPUs", "Wait", "Run", "GPU-s", "Peak MiB", "Util.", "Energy")
FIRST_FIGURE = HEADINGS.index("Wait")
FOOTNOTE = "* is the whole card's figure, not the step's alone. - was not measured."


def gpu_labels(report: Report) -> dict[tuple[str | None, str], str]:
    """Return a short name for each GPU of the run, by host and UUID, in the order to show them."""
    indices = {(gpu.host, gpu.uuid): gpu.index for gpu in report.gpus}
    for step in report.tries():
        for uuid in step.uuids:
            indices.setdefault((step.host, uuid), None)
    several = len({host for host, _ in indices}) > 1
    return {
        (host, uuid): printable(
            f"{f'{host}:' if several else ''}{uuid if index is None else index}"
        )
        for (host, uuid), index in sorted(indices.items(), key=lambda i: (i[0][0] or "", i[1] or 0))
    }


def rows(report: Report) -> list[list[str]]:
    """Return a row for each attempt, with the failed steps first."""
    labels = gpu_labels(report)
    steps = sorted(report.steps, key=lambda step: not step.failed)
    return [row(each, labels) for step in steps for each in step.tries()]


def row(step: StepRecord, labels: dict[tuple[str | None, str], str]) -> list[str]:
    """Return a step's cells, under HEADINGS."""

    def figure(value: float | None, form: str, scope: str | None = None) -> str:
        return "-" if value is None else form.format(value) + "*" * (scope == "card")

    usage = step.usage or Usage()
    watt_hours = None if usage.energy_joules is None else usage.energy_joules / 3600
    return [
        printable(step.step),
        printable(f"{step.status} ({step.cause})" if step.cause else step.status),
        ",".join(labels[step.host, uuid] for uuid in step.uuids) or "-",
        printable(step.cpus or "-"),
        *(
            "-" if time is None else duration(time)
            for time in (step.wait_seconds, step.run_seconds)
        ),
        figure(step.held_seconds if step.uuids else None, "{:.1f}"),
        figure(usage.peak_memory_mib, "{}", usage.memory_scope),
        figure(usage.mean_utilization, "{:.0f}%", usage.utilization_scope),
        figure(watt_hours, "{:.2f} Wh", usage.energy_scope),
    ]
