"""The settings as command-line options."""

import argparse
from collections.abc import Iterable

from cwl_cuda.base.settings import ADDED_UP, OPTIONS, Settings, spelled

MACHINE = ("machine", "simulate", "gpu_config")
PLACEMENT = ("gpu_policy", "cpu_binding", "memory_binding", "gpu_ids", "gpu_count")


def add_options(parser: argparse.ArgumentParser, names: Iterable[str] = OPTIONS) -> None:
    """Add options whose values stay text, for Settings to check."""
    group = parser.add_argument_group("GPU options")
    defaults = Settings()
    for name in names:
        option, default, flag = OPTIONS[name], getattr(defaults, name), f"--{spelled(name)}"
        if option.metavar is None:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=option.help)
        else:
            suffix = "" if default is None else f" Default: {default}."
            action = "append" if name in ("for_step", *ADDED_UP) else "store"
            group.add_argument(
                flag, action=action, metavar=option.metavar, help=option.help + suffix
            )


def settings_of(args: argparse.Namespace) -> Settings:
    """Return the settings from the options, the environment and the site files."""
    return Settings.load(**{name: getattr(args, name, None) for name in OPTIONS})


def command_parser(name: str, description: str | None, *options: str) -> argparse.ArgumentParser:
    """Return a subcommand's parser, with the options that every one takes."""
    parser = argparse.ArgumentParser(prog=f"cwl-cuda {name}", description=description)
    parser.add_argument("--debug", action="store_true", help="Show tracebacks and more of the log.")
    add_options(parser, (*MACHINE, *options))
    return parser
