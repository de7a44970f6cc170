"""Run a workflow."""

import argparse
from collections.abc import Callable

from cwl_cuda.base.log import logging_to_stderr
from cwl_cuda.cli.options import add_options, settings_of
from cwl_cuda.runner.cwl.main import parse_arguments, run_cwltool
from cwl_cuda.runner.executor import GpuExecutor


def main(argv: list[str], plain: Callable[[], int] | None = None) -> int:
    """Run the command. `plain` is cwltool itself, when that is what the user typed."""
    args = parse_arguments(argv, _extend)
    if plain and not args.enable_ext:  # the flag was one of the workflow's own inputs
        return plain()
    with logging_to_stderr(args.debug):
        settings = settings_of(args)
    executor = GpuExecutor(settings, parallel=args.parallel, max_cores=args.parallel_max)
    args.on_error = args.on_error or ("continue" if settings.samples else "stop")
    return run_cwltool(args, argv, executor, input_required=not settings.samples)


def _extend(parser: argparse.ArgumentParser) -> None:
    add_options(parser)
    parser.set_defaults(on_error=None)  # it depends on --samples
