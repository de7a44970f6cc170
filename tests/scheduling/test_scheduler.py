"""The queue, without processes or files."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cwl_cuda import load_machine
from cwl_cuda.leases.records import Record
from cwl_cuda.scheduling.claims import Claim, ExternalUse, Tenant
from cwl_cuda.scheduling.fair import fair_count
from cwl_cuda.scheduling.order import SizeOrder, rank_of
from cwl_cuda.scheduling.scheduler import Scheduler

MACHINE = load_machine("dgx1-v100")
CORES, RAM = 12, 100


def claim(count, **more):
    return Claim(
        **{"cores": 1, "candidates": MACHINE.pool, "count_min": count, "count_max": count, **more}
    )


@st.composite
def claims(draw):
    candidates = tuple(sorted(draw(st.sets(st.sampled_from(MACHINE.pool), min_size=1))))
    low = draw(st.integers(0, len(candidates)))
    high = draw(st.integers(low, len(candidates)))
    slots = draw(st.sampled_from([1, 3])) if high == 1 else 1
    return Claim(
        cores=draw(st.integers(1, CORES)),
        ram=draw(st.integers(0, RAM)),
        candidates=candidates,
        count_min=low,
        count_max=high,
        fair=low < high and draw(st.booleans()),
        tool=draw(st.sampled_from([None, "measured"])) if high == 1 else None,
        policy=draw(st.sampled_from(["pack", "spread", "first"])),
        tenant=Tenant(draw(st.booleans()), slots, draw(st.sampled_from([4000, 16000, 30000]))),
        cpu_binding=draw(st.sampled_from(["near", "exclusive", "none"])),
        cpus=draw(st.integers(1, 50)),
    )


ranks = st.builds(
    rank_of,
    repeated=st.booleans(),
    gpu=st.booleans(),
    depth=st.integers(0, 2),
    size=st.integers(0, 3),
)


class Allocator(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(MACHINE, CORES, RAM)
        self.waiting, self.running, self.foreign = set(), [], frozenset()

    def start(self):
        lease = Record(token="t", gpus=self.foreign, uid=0, since=0)
        started = list(self.scheduler.start(ExternalUse(leases=[lease])))
        for entry in started:
            self.waiting.remove(entry)
            self.running.append(entry)
            wanted = entry.claim
            assert set(entry.gpus) <= set(wanted.candidates) - self.foreign
            most = min(wanted.count_max, len(set(wanted.candidates) - self.foreign))
            assert len(set(entry.gpus)) == most or (wanted.fair and 0 < len(entry.gpus) < most)
            assert len(entry.gpus) >= wanted.count_min
        return started

    @rule(wanted=claims(), places=st.lists(ranks, min_size=1, max_size=3))
    def add(self, wanted, places):
        self.waiting |= {self.scheduler.add(None, wanted, rank) for rank in places}
        self.start()

    @rule(slots=st.integers(1, 4), vram=st.sampled_from([0, 9000]), load=st.sampled_from([0, 40]))
    def measure(self, slots, vram, load):
        self.scheduler.set_estimate("measured", Tenant(False, slots, vram, load))
        self.start()

    @precondition(lambda self: self.running)
    @rule(data=st.data(), early=st.booleans())
    def finish(self, data, early):
        entry = data.draw(st.sampled_from(self.running))
        if early:
            self.scheduler.release_gpus(entry)
        else:
            self.running.remove(entry)
            self.scheduler.release(entry)
        self.start()

    @rule(gpu=st.sampled_from(MACHINE.pool))
    def run_out_of_memory(self, gpu):
        self.scheduler.mark_full(gpu)

    @rule(gpus=st.sets(st.sampled_from(MACHINE.pool)))
    def others_come_and_go(self, gpus):
        self.foreign = frozenset(gpus).difference(*(entry.gpus for entry in self.running))
        self.start()

    @rule(data=st.data())
    def give_up(self, data):
        if lines := list(self.scheduler.lines):
            self.waiting -= set(self.scheduler.withdraw([data.draw(st.sampled_from(lines))]))

    @invariant()
    def its_own_check_passes(self):
        self.scheduler.check()

    @invariant()
    def nothing_is_double_booked(self):
        assert sum(entry.claim.cores for entry in self.running) <= CORES
        assert sum(entry.claim.ram for entry in self.running) <= RAM
        for gpu in MACHINE.gpus:
            tenants = [entry.tenant for entry in self.running if gpu.index in entry.gpus]
            if len(tenants) > 1:
                assert sum(tenant.vram_mib for tenant in tenants) <= gpu.memory_mib
                assert sum(tenant.load for tenant in tenants) < 100
                assert all(t.share for t in tenants) or all(
                    len(tenants) <= t.slots for t in tenants
                )
        own = (entry.cpus for entry in self.running if entry.claim.cpu_binding == "exclusive")
        assert max(Counter(cpu for cpus in own for cpu in cpus).values(), default=1) == 1

    def teardown(self):
        self.foreign = frozenset()
        while self.running or self.waiting:  # every feasible request is served
            while self.running:
                self.scheduler.release(self.running.pop())
            assert self.start() or not self.waiting
        everything = claim(8, cores=CORES, ram=RAM, cpu_binding="exclusive", cpus=80)
        self.waiting.add(self.scheduler.add(None, everything))
        assert len(self.start()[0].cpus) == 80  # nothing has leaked


TestAllocator = Allocator.TestCase
TestAllocator.settings = settings(max_examples=60, stateful_step_count=30)


def overtakes_before_start(large, small, held):
    """Keep small steps coming, one ending at a time, and count those that pass the large one."""
    scheduler = Scheduler(MACHINE, CORES, RAM)
    for _ in range(held):
        scheduler.add("small", small)
    running = list(scheduler.start(ExternalUse()))
    scheduler.add("large", large)
    for _ in range(500):
        scheduler.add("small", small)
    passed = 0
    while True:
        for entry in scheduler.start(ExternalUse()):
            if entry.item == "large":
                return passed
            running.append(entry)
            passed += 1
        scheduler.release(running.pop(0))


def test_a_large_step_is_overtaken_four_times_the_pool_and_no_more():
    assert overtakes_before_start(claim(8), claim(1), held=4) == 32


def test_a_step_with_many_cores_is_not_starved_either():
    assert overtakes_before_start(claim(0, cores=CORES), claim(0), held=4) == 32


def test_cpu_steps_pass_a_starving_gpu_step():
    scheduler = Scheduler(MACHINE, 1000, RAM)
    outside = ExternalUse(taken=frozenset([0]))
    scheduler.add("large", claim(8, cores=1000))
    for _ in range(40):
        scheduler.add("small", claim(1))
    while started := list(scheduler.start(outside)):
        for entry in started:
            scheduler.release(entry)
    scheduler.add("cpu", claim(0))
    assert [entry.item for entry in scheduler.start(outside)] == ["cpu"]
    assert sorted(len(line.entries) for line in scheduler.lines) == [1, 8]


def test_sharers_take_idle_gpus_before_they_double_up():
    scheduler = Scheduler(MACHINE, 100, RAM)
    for _ in range(16):
        scheduler.add(None, claim(1, tenant=Tenant(slots=4)))
    assert set(Counter(entry.gpus for entry in scheduler.start(ExternalUse())).values()) == {2}


def test_a_full_gpu_takes_no_newcomer_until_its_steps_have_left():
    scheduler = Scheduler(MACHINE, CORES, RAM)
    for _ in range(9):
        scheduler.add(None, claim(1, candidates=(0,), tenant=Tenant(slots=3)))
    running = list(scheduler.start(ExternalUse()))
    scheduler.mark_full(0)
    newcomers = []
    for entry in running:
        scheduler.release(entry)
        newcomers.append(len(list(scheduler.start(ExternalUse()))))
    assert newcomers == [0, 0, 3]


def test_the_check_finds_a_grant_that_was_changed_from_outside():
    scheduler = Scheduler(MACHINE, CORES, RAM)
    entry = scheduler.add(None, claim(2))
    assert list(scheduler.start(ExternalUse())) == [entry]
    scheduler.check()
    entry.gpus = entry.gpus[:1]
    with pytest.raises(AssertionError, match="leaked"):
        scheduler.check()


def rank(gpu=True, depth=0, **more):
    return rank_of(**{"repeated": False, "gpu": gpu, "depth": depth, **more})


def one_at_a_time(scheduler):
    order = []
    while started := list(scheduler.start(ExternalUse())):
        for entry in started:
            order.append(entry.item)
            scheduler.release(entry)
    return order


def test_repeats_go_first_then_gpu_steps_then_depth_then_size():
    scheduler = Scheduler(MACHINE, 1, RAM)
    steps = {
        "repeated": (0, rank(False, repeated=True)),
        "deep GPU": (1, rank(depth=1, size=1)),
        "large GPU": (2, rank(size=9)),
        "small GPU": (1, rank(size=1)),
        "deep CPU": (0, rank(False, 2)),
        "CPU": (0, rank(False)),
    }
    for name, (count, place) in reversed(steps.items()):
        scheduler.add(name, claim(count), place)
    assert one_at_a_time(scheduler) == list(steps)


def test_a_step_with_a_free_gpu_collects_the_cores_that_fall_free():
    scheduler = Scheduler(MACHINE, 4, RAM)
    for _ in range(20):
        scheduler.add("cpu", claim(0), rank(False))
    running = list(scheduler.start(ExternalUse()))
    scheduler.add("gpu", claim(1, cores=3), rank())
    started = []
    for entry in running:
        scheduler.release(entry)
        started.append([entry.item for entry in scheduler.start(ExternalUse())])
    assert started == [[], [], ["gpu"], ["cpu"]]


@pytest.mark.parametrize(("count", "place"), [(0, rank(False)), (1, rank(depth=0))])
def test_a_low_tier_waits_for_the_allowance_and_no_longer(count, place):
    scheduler = Scheduler(MACHINE, 1, RAM)
    for _ in range(2):
        scheduler.add("low", claim(count), place)
    for _ in range(100):
        scheduler.add("high", claim(1), rank(depth=1))
    assert [at for at, item in enumerate(one_at_a_time(scheduler)) if item == "low"] == [32, 65]


def test_steps_that_all_differ_in_memory_wait_in_a_few_lines():
    scheduler = Scheduler(MACHINE, 1, 5000)
    for size in range(1, 5000):
        scheduler.add(size, claim(1, ram=size, tenant=Tenant(vram_mib=size)))
    assert len(scheduler.lines) == 13
    assert one_at_a_time(scheduler) == list(range(1, 5000))


@pytest.mark.parametrize(
    ("sizes", "order"),
    [
        ([1, 3, 2], [1, 2, 0]),
        ([1, None, 3, None, 2], [2, 1, 4, 3, 0]),
        ([None, 1, 1, 2], [0, 3, 1, 2]),
        ([None, None], [0, 1]),
    ],
)
def test_the_largest_go_first_and_an_unknown_size_keeps_its_place(sizes, order):
    arranged = SizeOrder().arrange("tool", sizes)
    assert [at for at, _ in arranged] == order
    assert sorted(arranged, key=lambda pair: -pair[1]) == arranged


@pytest.mark.parametrize(
    ("spans", "cores", "counts"),
    [
        ([(1, 8)], 12, [8]),
        ([(1, 4)], 12, [4]),
        ([(1, 8)] * 3, 12, [3, 3, 2]),
        ([(1, 8)] * 12, 12, [1] * 8),
        ([(2, 8)] * 12, 12, [2] * 4),
        ([(0, 8)] * 12, 12, [1] * 8),
        ([(1, 8)] * 12, 2, [4, 4]),
        ([(1, 8), (1, 1)], 12, [7, 1]),
        ([(1, 8), (6, 6)], 12, [2, 6]),
    ],
)
def test_fair_divides_the_free_gpus_among_the_steps_that_can_start(spans, cores, counts):
    scheduler = Scheduler(MACHINE, cores, RAM)
    for low, high in spans:
        scheduler.add(None, claim(low, count_max=high, fair=low < high))
    assert [len(entry.gpus) for entry in scheduler.start(ExternalUse())] == counts


def test_fair_never_gives_less_than_min():
    assert fair_count(1, (2, 8), [(1, 1)]) == 2
