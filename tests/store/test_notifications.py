"""A job wakes the workers that listen. Where a model has several, each rests after a claim."""

import pytest
from kombu.asynchronous import Hub

from stokehold_core.connection import connect
from stokehold_worker.tasks.notifications import Notifications
from tests.support import eventually


class Listener:
    """Notifications on a hub that the test turns. A rest lasts until the test ends it."""

    def __init__(self, bench):
        self.hub, self.notifications = Hub(), Notifications(connect(bench.url), "m")
        self.hub.call_later = self.call_later
        self.notifications.open(self.hub)

    def call_later(self, seconds, callback, *arguments):
        self.end_rest = lambda: callback(*arguments)
        return self.hub.timer.Entry(print)

    def is_woken(self):
        for socket, _ in self.hub.poller.poll(0.05):
            callback, arguments = self.hub.readers[socket]
            callback(*arguments)
        woken, self.notifications.pending = self.notifications.pending, False
        return woken


@pytest.fixture
def listener(real_bench):
    listener = Listener(real_bench)
    listener.notifications.watch(4, workers=1)
    while listener.is_woken():  # by its own subscription
        pass
    yield listener
    listener.notifications.close()
    listener.hub.close()


@pytest.mark.parametrize("tenant", [None, "named"])
def test_a_job_that_comes_during_a_rest_wakes_the_worker_at_its_end(real_bench, listener, tenant):
    listener.notifications.watch(4, workers=50)
    real_bench.submit(tenant=tenant)
    assert not any(listener.is_woken() for _ in range(3))
    listener.end_rest()
    eventually(listener.is_woken)


def test_a_resting_worker_leaves_the_channel_and_misses_nothing(real_bench, listener):
    def subscribers():
        return real_bench.redis.pubsub_numsub("stokehold:bell:m")[0][1]

    listener.notifications.watch(4, workers=50)
    real_bench.submit(tenant="first")
    eventually(lambda: not listener.is_woken() and subscribers() == 0)
    listener.end_rest()
    eventually(listener.is_woken)
    while listener.is_woken():
        pass
    assert subscribers() == 1
    real_bench.submit(tenant="second")
    eventually(listener.is_woken)


def test_an_idle_worker_stops_claiming(real_bench, listener):
    listener.notifications.watch(0, workers=2)
    real_bench.submit(tenant="named")
    woken = []
    for _ in range(6):
        listener.is_woken()
        listener.end_rest()
        woken.append(listener.notifications.pending)
        listener.notifications.pending = False
        listener.notifications.watch(0, workers=2)
    assert woken[0] and not woken[-1]
