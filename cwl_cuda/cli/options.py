"""The settings as command-line options."""

import argparse
from collections.abc import Iterable

from cwl_cuda.base.options import spelled
from cwl_cuda.base.settings import Settings, all_options

MACHINE = ("machine", "simulate", "gpu_config")
PLACEMENT = ("gpu_policy", "cpu_binding", "memory_binding", "gpu_ids", "gpu_count")


def add_options(parser: argparse.ArgumentParser, names: Iterable[str] | None = None) -> None:
    """Add these options, or all. Their values stay text, for Settings to check."""
    group, options = parser.add_argument_group("GPU options"), all_options()
    for name in options if names is None else names:
        option, default, flag = options[name], options[name].default, f"--{spelled(name)}"
        if option.metavar is None:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=option.help)
        else:
            suffix = "" if default is None else f" Default: {default}."
            repeats = name == "for_step" or option.is_arguments or option.repeats
            action = "append" if repeats else "store"
            group.add_argument(
                flag, action=action, metavar=option.metavar, help=option.help + suffix
            )


def settings_of(args: argparse.Namespace) -> Settings:
    """Return the settings from the options, the environment and the site files."""
    return Settings.load(**{name: getattr(args, name, None) for name in all_options()})


def command_parser(name: str, description: str | None, *options: str) -> argparse.ArgumentParser:
    """Return a subcommand's parser, with the options that every one takes."""
    parser = argparse.ArgumentParser(prog=f"cwl-cuda {name}", description=description)
    parser.add_argument("--debug", action="store_true", help="Show tracebacks and more of the log.")
    add_options(parser, (*MACHINE, *options))
    return parser
