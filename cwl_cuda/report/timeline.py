"""A run as an SVG timeline, with a lane for each GPU."""

import math
from html import escape

from cwl_cuda.base.log import printable
from cwl_cuda.report import table
from cwl_cuda.report.advice import never_used_gpu
from cwl_cuda.report.record import Report, StepRecord

_WIDTH, _RIGHT, _TOP, _GAP, _BAR = 1100, 24, 24, 6, 26
_CHARACTER = 6.8  # pixels, about
_COLOURS = ("#3b6fb6", "#2a8a7a", "#8659b5", "#a9701c", "#4f7d2c", "#b04f8a", "#47788f", "#6d6f3a")
FAILED, IDLE = "#c9362b", "#80868f"

_Bar = tuple[float, float, StepRecord]


def colours(report: Report) -> dict[str, str]:
    """Return each tool's colour."""
    tools = dict.fromkeys(step.tool or step.step for step in report.steps if step.started)
    return {tool: _COLOURS[index % len(_COLOURS)] for index, tool in enumerate(tools)}


def timeline(report: Report) -> str:
    """Return the SVG, or an empty string if no step ran."""
    bars = [(s.started, s.ended, s) for s in report.tries() if s.started is not None and s.ended]
    if not bars:
        return ""
    bars.sort(key=lambda bar: bar[0])
    labels = table.gpu_labels(report)
    lanes: dict[str, list[_Bar]] = {f"GPU {label}": [] for label in labels.values()}
    for bar in bars:
        for name in [f"GPU {labels[bar[2].host, uuid]}" for uuid in bar[2].uuids] or ["no GPU"]:
            lanes.setdefault(name, []).append(bar)
    origin = min(step.queued or start for start, _, step in bars)
    span = max(max(end for _, end, _ in bars) - origin, 0.001)
    left = 14 + _CHARACTER * min(max(map(len, lanes)), 30)
    scale = (_WIDTH - left - _RIGHT) / span
    palette = colours(report)
    shapes, y = [], float(_TOP)
    for name, lane in lanes.items():
        rows = _stack(lane)
        height = max(_BAR / max(len(rows), 1), min(14, 5 * _BAR / max(len(rows), 1)))
        depth = height * max(len(rows), 1)
        shapes.append(
            f'<rect class="lane" x="{left:.0f}" y="{y:.1f}" '
            f'width="{span * scale:.0f}" height="{depth:.1f}"/>'
            f'<text x="{left - 8:.0f}" y="{y + depth / 2 + 4:.1f}" '
            f'text-anchor="end">{escape(name[:30])}</text>'
        )
        for level, members in enumerate(rows):
            for start, end, step in members:
                box = (
                    left + (start - origin) * scale,
                    y + level * height,
                    (end - start) * scale,
                    height,
                )
                shapes.append(_bar(step, box, palette, labels))
        y += depth + _GAP
    return (
        f'<svg viewBox="0 0 {_WIDTH} {y:.0f}" role="img" aria-label="Steps over time, by GPU">'
        f"{_axis(span, left, scale, y - _GAP)}{''.join(shapes)}</svg>"
    )


def _stack(bars: list[_Bar]) -> list[list[_Bar]]:
    """Put steps that ran side by side into rows of their own."""
    rows: list[list[_Bar]] = []
    for bar in bars:
        row = next((row for row in rows if row[-1][1] <= bar[0]), None)
        if row is None:
            rows.append([bar])
        else:
            row.append(bar)
    return rows


def _bar(
    step: StepRecord,
    box: tuple[float, float, float, float],
    palette: dict[str, str],
    labels: dict[tuple[str | None, str], str],
) -> str:
    x, y, width, height = box
    colour = IDLE if never_used_gpu(step) else palette.get(step.tool or step.step, IDLE)
    cells = zip(table.HEADINGS, table.row(step, labels), strict=True)
    tip = "\n".join(f"{heading}: {cell}" for heading, cell in cells if cell != "-")
    shape = (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{max(width - min(1, width / 5), 0.5):.1f}" '
        f'height="{height - min(1, height / 5):.1f}" '
        f'fill="{colour if step.status == "success" else FAILED}">'
        f"<title>{escape(tip)}</title></rect>"
    )
    name, room = printable(step.step), int((width - 8) / _CHARACTER)
    if height < 13 or room < min(len(name), 5):
        return shape
    text = name if len(name) <= room else name[: room - 1] + "…"
    place = f'x="{x + 4:.1f}" y="{y + height / 2 + 3.5:.1f}"'
    return f'{shape}<text class="in" {place}>{escape(text)}</text>'


def _axis(span: float, left: float, scale: float, bottom: float) -> str:
    unit, name = (3600, "h") if span > 4 * 3600 else (60, "min") if span > 300 else (1, "s")
    rough = span / unit / 10
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    marks = []
    for tick in range(int(span / unit / step) + 1):
        x = left + tick * step * unit * scale
        marks.append(
            f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{_TOP - 6}" y2="{bottom:.0f}"/>'
            f'<text x="{x:.1f}" y="{_TOP - 10}" text-anchor="middle">{tick * step:g} {name}</text>'
        )
    return "".join(marks)
