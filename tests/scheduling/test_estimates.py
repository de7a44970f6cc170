"""What measurements say about sharing, and finished steps about the time left."""

import random

import pytest

from cwl_cuda.scheduling.estimates import Measurement, estimate
from cwl_cuda.scheduling.forecast import Forecast


def used(peak, load=10, **more):
    return Measurement(card_mib=40000, peak_mib=peak, load=load, **more)


SMALL, HUNGRY, CLASH = used(4000), used(39000), Measurement(peak_tenants=4, clashed=True)
SHARER = used(4000, peak_tenants=4)


@pytest.mark.parametrize(
    ("steps", "kind", "most"),
    [
        ([SMALL], "shares", 8),
        ([used(4000, 30)], "shares", 3),
        ([used(4000, 25)], "shares", 3),
        ([used(16000)], "shares", 2),
        ([used(4000), used(7000)], "shares", 4),
        ([used(16001)], "large", 1),
        ([used(4000, 50)], "busy", 1),
        ([used(4000, 100)] * 5, "busy", 1),
        ([used(30500)] * 2, "reserved", 1),
        ([used(38900)], "reserved", 1),
        ([HUNGRY, *[SMALL] * 4], "shares", 8),
        ([*[HUNGRY] * 3, *[SMALL] * 12], "shares", 8),
        ([used(4000, 100), *[SMALL] * 9], "shares", 8),
        ([HUNGRY, SMALL, SMALL] * 5, "large", 1),
        ([*[HUNGRY] * 30, *[SMALL] * 20], "shares", 8),
        ([*[SHARER] * 9, CLASH] * 4, "shares", 8),
        ([SMALL, SMALL, CLASH] * 3, "clashes", 1),
        ([SHARER, SHARER, CLASH] * 4, "clashes", 1),
        ([*[CLASH] * 3, *[SHARER] * 5], "shares", 8),
        ([*[SHARER] * 100, *[CLASH] * 5], "shares", 8),
        ([*[CLASH] * 3, *[SMALL] * 197], "clashes", 1),
        ([*[CLASH] * 3, *[SMALL] * 198], "shares", 8),
        ([Measurement()], "unmeasured", 1),
        ([used(0, 0)], "unmeasured", 1),
        ([used(4000, None)], "unmeasured", 1),
        ([Measurement(peak_mib=4000, load=10)], "unmeasured", 1),
    ],
)
def test_how_many_steps_fit_on_a_gpu(steps, kind, most):
    found = estimate(steps)
    assert (found.kind, found.steps_per_gpu, found.tenant.slots > 1) == (kind, most, most > 1)


def test_rare_clashes_do_not_end_the_sharing_of_a_long_run():
    chance = random.Random(0)
    steps = [CLASH if chance.random() < 0.03 else SHARER for _ in range(3000)]
    assert {estimate(steps[:end]).kind for end in range(20, len(steps))} == {"shares"}


def test_the_number_on_a_card_doubles_as_steps_get_on_together():
    companies = [
        [SMALL],
        [SMALL, used(4000, peak_tenants=2)],
        [SMALL, used(4000, peak_tenants=2), CLASH],
    ]
    assert [estimate(steps).tenant.slots for steps in companies] == [2, 4, 4]


def test_a_step_whose_neighbour_ran_out_of_memory_does_not_raise_the_number():
    survivor = used(4000, peak_tenants=4, survived=True)
    assert estimate([used(4000, peak_tenants=2), CLASH, survivor]).tenant.slots == 4
    assert estimate([CLASH, survivor]).tenant.slots == 2


def test_a_reservation_comes_with_the_variable_that_ends_it():
    assert "XLA_PYTHON_CLIENT_PREALLOCATE=false" in estimate([used(30500)]).reason
    assert "TF_FORCE_GPU_ALLOW_GROWTH=true" in estimate([used(38900)]).reason


@pytest.mark.parametrize(
    ("running", "to_come", "parallel", "left"),
    [
        ([("new", 5)], {"new": 3}, True, None),
        ([("gpu", 4)], {}, True, (6, False)),
        ([("gpu", 40)], {"gpu": 1}, True, (10, False)),
        ([("gpu", 0), ("gpu", 0)], {"gpu": 6}, True, (40, False)),
        ([("gpu", 0)], {"gpu": 1, "new": 1}, True, (20, True)),
        ([("gpu", 0), ("cpu", 0)], {"cpu": 9}, True, (20, False)),
        ([("gpu", 0)], {"cpu": 1}, False, (12, False)),
    ],
)
def test_the_time_left_comes_from_finished_steps_of_the_same_tool(running, to_come, parallel, left):
    forecast = Forecast()
    for tool, seconds in (("gpu", 8), ("gpu", 12), ("cpu", 2)):
        forecast.add(tool, seconds, uses_gpus=tool == "gpu")
    assert forecast.time_left(running, to_come, parallel) == left
