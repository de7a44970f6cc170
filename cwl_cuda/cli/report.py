"""Show what a run used, from the file that --gpu-report wrote."""

import os

from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import write_atomically
from cwl_cuda.base.log import printable
from cwl_cuda.cli.options import command_parser
from cwl_cuda.cli.output import print_table
from cwl_cuda.report import table
from cwl_cuda.report.best_change import all_advice
from cwl_cuda.report.failures import describe_failures, describe_repeats
from cwl_cuda.report.page import render_page
from cwl_cuda.report.record import read_report


def main(argv: list[str]) -> int:
    """Run the command."""
    parser = command_parser("report", __doc__)
    parser.add_argument("report", metavar="RUN.json")
    parser.add_argument("--html", metavar="FILE", help="Also write a page with a timeline.")
    args = parser.parse_args(argv)
    report = read_report(args.report)
    if args.html:
        if os.path.realpath(args.html) == os.path.realpath(args.report):
            raise CwlCudaError(
                f"{args.html}: that is the report itself. Give the page another name."
            )
        write_atomically(args.html, render_page(report))
    if failures := describe_failures(report) + describe_repeats(report):
        print(*failures, "", sep="\n")
    print_table(table.HEADINGS, table.rows(report), table.FIRST_FIGURE)
    print(table.FOOTNOTE, "", report.summary(), *map(printable, all_advice(report)), sep="\n")
    return 0
