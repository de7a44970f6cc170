"""A report as one self-contained page, with no script."""

from collections.abc import Iterable
from html import escape

from cwl_cuda.base.log import duration, plural, printable
from cwl_cuda.report import table, timeline
from cwl_cuda.report.advice import never_used_gpu
from cwl_cuda.report.best_change import all_advice
from cwl_cuda.report.failures import describe_failures, describe_repeats
from cwl_cuda.report.record import Report

_MAX_KEYS = 16
_STYLE = f"""
:root {{ color-scheme: light dark; --ink: #1d232b; --soft: #5b6470; --line: #d9dde3; --back: #fff }}
@media (prefers-color-scheme: dark) {{
  :root {{ --ink: #e3e6ea; --soft: #9aa3ae; --line: #39404a; --back: #171a1f }} }}
body {{ font: 14px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--back);
  max-width: 1100px; margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }}
h1 {{ font-size: 21px; margin: 0 }} h2 {{ font-size: 15px; margin: 22px 0 8px }}
p {{ margin: 4px 0; color: var(--soft) }} ul {{ margin: 0; padding-left: 20px }}
pre {{ margin: 0; padding-left: 12px; border-left: 3px solid {timeline.FAILED};
  font-size: 12px; white-space: pre-wrap }}
svg {{ width: 100%; font-size: 12px }} svg text {{ fill: var(--soft) }}
svg line {{ stroke: var(--line) }} svg .lane {{ fill: var(--line); opacity: .35 }}
svg .in {{ fill: #fff; font-size: 11px; pointer-events: none }}
.key {{ margin-right: 14px; display: inline-block }}
.key i {{ display: inline-block; width: 10px; height: 10px; margin-right: 5px }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }}
th, td {{ padding: 3px 8px; border-bottom: 1px solid var(--line); text-align: left }}
th {{ position: sticky; top: 0; background: var(--back) }}
:is(th, td):nth-child(n+2) {{ overflow-wrap: normal }}
:is(th, td):nth-child(n+{table.FIRST_FIGURE + 1}) {{ text-align: right; white-space: nowrap }}
"""


def render_page(report: Report) -> str:
    """Return the HTML."""
    title = _text(report.workflow or "CWL run")
    facts = [report.status or "status unknown", plural(len(report.steps), "step")]
    if report.started and report.ended:
        facts.append(duration(report.ended - report.started))
    facts += dict.fromkeys(gpu.name for gpu in report.gpus if gpu.name)
    rows = "\n".join(_row("td", cells) for cells in table.rows(report))
    failures = "\n".join(map(escape, describe_failures(report)))
    repeats = "".join(f"<li>{escape(line)}</li>" for line in describe_repeats(report))
    advice = "".join(f"<li>{_text(line)}</li>" for line in all_advice(report))
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}: GPU report</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1><p>{_text(" · ".join(facts))}</p><p>{_text(report.summary())}</p>
{f"<h2>Failures</h2><pre>{failures}</pre>" if failures else ""}
{f"<h2>Repeated</h2><ul>{repeats}</ul>" if repeats else ""}
{f"<h2>Advice</h2><ul>{advice}</ul>" if advice else ""}
<h2>Timeline</h2>{timeline.timeline(report) or "<p>No step ran.</p>"}<p>{_legend(report)}</p>
<h2>Steps</h2><table><thead>{_row("th", table.HEADINGS)}</thead><tbody>
{rows}
</tbody></table><p>{_text(table.FOOTNOTE)}</p></body></html>
"""


def _text(text: str) -> str:
    return escape(printable(text))


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _legend(report: Report) -> str:
    keys = list(timeline.colours(report).items())[:_MAX_KEYS]
    if any(step.started and step.status != "success" for step in report.tries()):
        keys.append(("failed or stopped", timeline.FAILED))
    if any(map(never_used_gpu, report.steps)):
        keys.append(("never used its GPU", timeline.IDLE))
    return "".join(
        f'<span class="key"><i style="background:{colour}"></i>{_text(name)}</span>'
        for name, colour in keys
    )
