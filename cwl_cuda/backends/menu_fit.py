"""Matches a step's need against a menu, which is a list of instance types with prices."""

from collections.abc import Sequence
from dataclasses import replace

from cwl_cuda.backends.base import within_caps
from cwl_cuda.backends.step import Fit
from cwl_cuda.base.settings import Settings
from cwl_cuda.request.instances import InstanceType, choose_instance, explain_no_instance
from cwl_cuda.request.model import Need


def fit_menu(
    menu: Sequence[InstanceType], need: Need, settings: Settings
) -> tuple[Fit, InstanceType | None]:
    """Return the fit, and the cheapest instance type that meets the step's minimum.

    If no type meets a GPU hint, the hint falls back to fewer GPUs.
    """
    need, capped = within_caps(need, settings)
    fit, kind = _fit_menu(menu, need, settings)
    return fit.with_problem(capped, need), kind


def _fit_menu(
    menu: Sequence[InstanceType], need: Need, settings: Settings
) -> tuple[Fit, InstanceType | None]:
    low, high = (need.gpu.count_min, need.gpu.count_max) if need.gpu else (0, 0)
    if settings.gpu_count == "min":
        high = low
    problem = None
    if not choose_instance(menu, need, low, settings):
        problem = explain_no_instance(menu, need, low, settings)
    least = Fit(cores=need.cores_min, ram=need.ram_min, problem=problem)
    fewest = low if not need.gpu or need.gpu.required else 0
    # A range from 0 means GPUs if there are any.
    for count in range(min(max(low, min(high, 1)), _most(menu)), fewest - 1, -1):
        if kind := choose_instance(menu, need, count, settings):
            count = min(high, kind.usable_gpus) if count and not problem else count
            return replace(least, count_min=count, count_max=count), kind
    return replace(least, count_min=low, count_max=high, refused=True), None


def _most(menu: Sequence[InstanceType]) -> int:
    return max(kind.gpus for kind in menu)
