"""Queues that a released version filled, and partly cancelled, are counted, served and removed."""

import pytest

from stokehold import JobCancelled, QueueFull
from stokehold.background import blocking

FILL = """
import json, sys
from stokehold import Client

with Client(sys.argv[1]) as client:
    jobs = [client.generate(model, "a", tenant=t) for model in "mn" for t in (None, "t", None, "t")]
    assert jobs[0].cancel() and jobs[1].cancel()
    print(json.dumps([job.id for job in jobs]))
"""


def test_jobs_queued_and_cancelled_by_the_release(real_bench, released):
    bench = real_bench
    bench.register("m", max_backlog=4)
    bench.register("n")
    ids = released.script(FILL, bench.url)
    bench.upkeep()
    assert (bench.survey().waiting, bench.survey().oldest_seconds > 0) == (2, True)
    later = [bench.submit(tenant="t").id for _ in range(2)]
    with pytest.raises(QueueFull):
        bench.submit()

    assert sorted(bench.worker().drain()) == sorted([*ids[2:4], *later])
    assert (bench.survey().waiting, bench.redis.exists("stokehold:ended:m")) == (0, 0)

    assert blocking(bench.store.remove, "n") == 4
    with pytest.raises(JobCancelled, match="removed"):
        bench.client.job(ids[-1]).result(0)
