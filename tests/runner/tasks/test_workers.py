"""The threads for slow work."""

import threading

from cwl_cuda.base.background import in_background
from cwl_cuda.runner.tasks.workers import Lane, Workers


def drain(workers, lane=None, until=None):
    def wait():
        while not until() if until else workers.busy:
            if lane:
                lane.advance()
            for call in workers.wait(0.02 if lane else 3600):
                call()

    in_background(wait).result(60)


def test_a_wait_ends_though_its_time_is_over_before_it_begins():
    # SimpleQueue.get hangs in about one such wait of 5,000, before Python 3.13.
    waits = in_background(lambda: [Workers().wait(1e-6) for _ in range(30_000)])
    assert waits.result(60) == [[]] * 30_000


def test_wakes_cut_a_wait_short_and_are_not_results():
    workers = Workers()
    workers.wake()
    workers.wake()
    assert in_background(lambda: workers.wait(3600)).result(60) == []


def test_no_result_is_lost_or_left_unannounced():
    workers, found = Workers(), []
    for batch in range(20):
        for number in range(10 * batch, 10 * batch + 10):
            workers.submit(lambda number=number: number, lambda done: found.append(done.result()))
        drain(workers)
    workers.close()
    assert sorted(found) == list(range(200))


def test_any_error_reaches_the_main_thread():
    workers, errors = Workers(), []
    workers.submit(lambda: exit(3), lambda done: errors.append(done.exception()))
    drain(workers)
    assert [type(error) for error in errors] == [SystemExit]


def test_a_lane_goes_by_rank_and_passes_a_slow_piece():
    workers, go, order = Workers(), threading.Event(), []
    lane = Lane(workers)
    lane.add(0, go.wait, lambda _: order.append("slow"))
    for rank in (3, 1, 2):
        lane.add(rank, lambda rank=rank: order.append(rank), lambda _: None)
    drain(workers, lane, until=lambda: len(order) == 3)
    go.set()
    drain(workers)
    assert order == [1, 2, 3, "slow"]
