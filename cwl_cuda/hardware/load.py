"""Getting the machine that a command works with."""

import os
from collections.abc import Callable
from dataclasses import replace

from cwl_cuda.base.errors import CwlCudaError, suggest
from cwl_cuda.base.files import read_text
from cwl_cuda.base.settings import Settings
from cwl_cuda.hardware.builtin import BUILTIN
from cwl_cuda.hardware.discovery import read_host
from cwl_cuda.hardware.machine import Machine
from cwl_cuda.hardware.machine_file import parse_machine_file
from cwl_cuda.hardware.masks import apply_masks
from cwl_cuda.hardware.nvml import Nvml
from cwl_cuda.hardware.overrides import apply_overrides
from cwl_cuda.hardware.sysfs import Sysfs
from cwl_cuda.hardware.topo_text import is_topo_text, parse_topo_text


def load_machine(source: str | os.PathLike[str]) -> Machine:
    """Return a described machine.

    The source is the path of a machine file or of `nvidia-smi topo -m` output, the text of
    either, or the name of a built-in machine. Raises CwlCudaError.
    """
    name = os.fspath(source)
    if "\n" in name:
        text, name = "\n".join(name.lstrip("\ufeff").splitlines()), "<text>"
    elif name in BUILTIN and not os.path.isfile(name):
        return BUILTIN[name]()
    elif not os.path.exists(name):
        raise CwlCudaError(
            f"{name}: there is no such file, and no built-in machine of that name. "
            f"{suggest(name, BUILTIN)}"
        )
    else:
        text = read_text(name, "machine file")
    return (parse_topo_text if is_topo_text(text) else parse_machine_file)(text, name)


def discover() -> Machine:
    """Return this host, with the site files and CUDA_VISIBLE_DEVICES applied.

    Raises CwlCudaError where there is no working driver.
    """
    return require_driver(open_machine(replace(Settings.load(), machine=None, simulate=None)))


def open_machine(settings: Settings, open_nvml: Callable[[], Nvml] = Nvml) -> Machine:
    """Return the machine that the settings name. Without a driver it has a `problem`."""
    if settings.simulate:
        machine = replace(load_machine(settings.simulate), simulated=True)
        return apply_overrides(machine, settings.overrides)
    if settings.machine:
        text = read_text(settings.machine, "machine file")
        if is_topo_text(text):
            raise CwlCudaError(
                f"{settings.machine}: `nvidia-smi topo -m` output has no UUIDs, so it cannot "
                "name real devices. Give it to --simulate, or give --machine what "
                "`cwl-cuda devices --json` prints."
            )
        machine = replace(parse_machine_file(text, settings.machine), layout=Sysfs().layout())
    else:
        try:
            machine = read_host(open_nvml(), Sysfs())
        except CwlCudaError as error:
            return Machine(problem=str(error), layout=Sysfs().layout())
    return apply_masks(apply_overrides(machine, settings.overrides), os.environ)


def require_driver(machine: Machine) -> Machine:
    """Return the machine, or raise its problem."""
    if machine.problem:
        raise CwlCudaError(machine.problem)
    return machine
