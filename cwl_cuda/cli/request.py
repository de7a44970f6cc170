"""A GPU request typed on the command line, for `place` and `exec`."""

import argparse
from collections.abc import Callable
from typing import Any

from cwl_cuda.base import values
from cwl_cuda.base.errors import shorten_values
from cwl_cuda.base.links import parse_link_min
from cwl_cuda.request.model import GpuRequest


def add_request_options(parser: argparse.ArgumentParser) -> None:
    """Add the count, and the conditions that documents can state."""
    group = parser.add_argument_group("the request")

    def add(
        flags: str, parse: Callable[[str], Any], metavar: str, text: str, default: Any = None
    ) -> None:
        def checked(word: str) -> Any:
            try:
                return parse(word)
            except ValueError as error:
                raise argparse.ArgumentTypeError(shorten_values(str(error))) from None

        group.add_argument(
            *flags.split(), type=checked, metavar=metavar, help=text, default=default
        )

    add("-n --count", values.whole(1), "K", "How many GPUs. Default: 1.", 1)
    add("--cores", values.whole(1), "N", "The fewest CPUs to bind to. Default: 1.", 1)
    add("--capability-min", values.capability, "X.Y", "The lowest compute capability.")
    add("--vram-min", values.mebibytes, "SIZE", "The least memory of each GPU.")
    add("--model", str, "GLOB", "The GPU's name, such as '*A100*'.")
    add("--link-min", parse_link_min, "LINK", "The weakest link, such as nvlink.")


def request_of(args: argparse.Namespace) -> GpuRequest:
    """Return the request."""
    return GpuRequest(
        count_min=args.count,
        count_max=args.count,
        capability_min=args.capability_min,
        vram_mib=args.vram_min,
        model=args.model,
        link_min=args.link_min,
        where="the command line",
    )
