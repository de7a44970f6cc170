"""Stop one sample or step of a running run, and let the rest go on."""

import time

from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.log import printable
from cwl_cuda.cli.names import add_name, find_name, has_ended
from cwl_cuda.cli.options import command_parser
from cwl_cuda.report.runs import RunRecord, request_cancel

_TIMEOUT = 30.0


def main(argv: list[str]) -> int:
    """Run the command."""
    parser = command_parser("cancel", __doc__)
    add_name(parser)
    run, name = find_name(parser.parse_args(argv))
    if has_ended(run, name):
        raise CwlCudaError(f"{name} has ended already ({_status(run, name)}) in the run {run.id}.")
    request, deadline = request_cancel(run, name), time.monotonic() + _TIMEOUT
    while not has_ended(run, name):
        if time.monotonic() > deadline:
            print(printable(f"{name} has not ended yet. The run will cancel it as soon as it can."))
            return 0
        time.sleep(0.05)
        is_taken = not request.exists()
        run.refresh()
        run.read_journal()
        if is_taken and name not in run.samples and name not in run.steps:
            print(printable(f"{name} is cancelled, and will not start."))
            return 0
    if (status := _status(run, name)) != "cancelled":
        raise CwlCudaError(f"{name} ended before it could be cancelled ({status}).")
    print(printable(f"{name} is cancelled."))
    return 0


def _status(run: RunRecord, name: str) -> str:
    record = run.samples.get(name) or run.steps.get(name)
    return record.status if record and record.status not in ("waiting", "running") else "not run"
