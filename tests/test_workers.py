from cwl_cuda.base.background import in_background
from cwl_cuda.runner.tasks.workers import Workers


def test_a_wait_ends_though_its_time_is_over_before_it_begins():
    # SimpleQueue.get hangs in about one such wait of 5,000, before Python 3.13.
    waits = in_background(lambda: [Workers().results(1e-6) for _ in range(30_000)])
    assert waits.result(60) == [[]] * 30_000


def test_wakes_cut_a_wait_short_and_are_not_results():
    workers = Workers()
    workers.wake()
    workers.wake()
    assert in_background(lambda: workers.results(3600)).result(60) == []


def test_no_result_is_lost_or_left_unannounced():
    workers, found = Workers(), []

    def work():
        for batch in range(20):
            for number in range(10 * batch, 10 * batch + 10):
                workers.submit(lambda number=number: number)
            while workers.busy:
                found.extend(workers.results(3600))

    in_background(work).result(60)
    workers.close()
    assert sorted(found) == list(range(200))
