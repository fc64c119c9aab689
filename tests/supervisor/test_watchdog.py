import pytest

from stokehold_core.jobs.status import EngineInfo
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.failures import backoff
from stokehold_worker.supervisor.protocol import Report
from stokehold_worker.supervisor.watchdog import TICK_SECONDS, Watchdog

SERVING = {"engine": EngineInfo(slots=1), "connected": True}


def killed_after(state, *, beating=True, pending=None, redis_answers=True):
    """Whole seconds, on default settings; None if it is left alone for two hours."""
    watchdog, report = Watchdog(ModelSettings(name="m", model="m")), Report(**state)
    for tick in range(1, int(7200 / TICK_SECONDS)):
        if watchdog.tick(report, tick * beating, pending, redis_answers):
            return int(tick * TICK_SECONDS)
    return None


def test_a_healthy_worker_is_left_alone_however_long_its_jobs_take_to_end():
    assert killed_after(SERVING) is None
    assert killed_after(SERVING, pending="pause") is None


def test_a_silent_or_stuck_worker_is_killed_well_after_its_lease():
    assert killed_after(SERVING, beating=False) == 67
    assert killed_after(SERVING | {"stuck_seconds": 5}) == 67
    assert killed_after(SERVING, pending="wake") == 67


def test_a_worker_that_is_stuck_while_redis_is_away_is_left_alone():
    assert killed_after(SERVING | {"stuck_seconds": 500}, redis_answers=False) is None
    assert killed_after(SERVING | {"connected": False}, redis_answers=False) is None


def test_a_start_may_take_long_but_not_in_silence():
    assert killed_after({}) == 3600
    assert killed_after({}, beating=False) == 120


@pytest.mark.parametrize(("failures", "longest"), [(1, 1), (2, 2), (3, 4), (7, 64), (10**6, 64)])
def test_backoff_doubles_up_to_a_limit_with_jitter(failures, longest):
    pauses = {backoff(failures, retry_seconds=1) for _ in range(20)}
    assert len(pauses) > 1
    assert longest / 2 <= min(pauses) <= max(pauses) <= longest
