import os
import threading

from stokehold.bulk.child import map_ahead


def test_work_runs_on_several_threads_in_order_and_a_bounded_way_ahead(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    together, items = threading.Barrier(3), iter(range(999))

    def work(number):
        if number < 3:
            together.wait(60)
        return number

    results = map_ahead(work, items)
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    assert next(items) < 20
