"""What has gone wrong with one replica, and how long it waits before its next start."""

import logging
import random
import time

from stokehold_core.jobs.status import Death
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.starting.failures import is_from_outside

logger = logging.getLogger(__name__)

_MOST_DOUBLINGS = 6
_STABLE_RUN = 30  # a worker that ran for this many times retry_seconds has its backoff reset


class Failures:
    """Both methods return the seconds to wait."""

    def __init__(self, worker: str) -> None:
        self.is_final = False  # no retry can cure it
        self.at_start: str | None = None  # the cause of the latest failed start
        self.last_death: Death | None = None
        # Each speed-up that it starts without, and the failure that it met.
        self.withheld: dict[str, str] = {}
        self._worker, self._count = worker, 0
        self._log = logging.LoggerAdapter(logger, {"worker": worker})

    def did_not_start(
        self, model: ModelSettings, cause: str, *, fatal: bool, speedups: tuple[str, ...] = ()
    ) -> float:
        """`speedups` are those that this start had begun, in their order."""
        self.at_start, self.is_final = cause, fatal and not speedups
        self.last_death = Death(worker=self._worker, time=time.time(), cause=cause, at_start=True)
        if fatal or not is_from_outside(cause):
            # After a fatal cause there is only one more try. A failure with none begun clears them all.
            suspects = dict.fromkeys(speedups if fatal else speedups[-1:], cause)
            self.withheld = self.withheld | suspects if suspects else {}
        if self.is_final:
            self._log.error("%s cannot start: %s", model.name, cause)
            return 0
        self._count += 1
        pause = backoff(self._count, model.retry_seconds)
        self._log.warning("%s did not start: %s; it may try again in %.1f s", model.name, cause, pause)
        return pause

    @property
    def handicap(self) -> str | None:
        reasons = [
            f"without {name}, with which a start failed ({cause})" for name, cause in self.withheld.items()
        ]
        return f"it runs {', and '.join(reasons)}" if reasons else None

    def died(self, model: ModelSettings, cause: str, *, ran_seconds: float) -> float:
        self.last_death = Death(worker=self._worker, time=time.time(), cause=cause)
        if ran_seconds > _STABLE_RUN * model.retry_seconds:
            self._count = 0
        pause = backoff(self._count, model.retry_seconds)  # none after the first death
        self._count += 1
        self._log.error("%s died: %s; it may start again in %.1f s", model.name, cause, pause)
        return pause


def backoff(failures: int, retry_seconds: float) -> float:
    """The jitter keeps workers that failed together from trying again together."""
    longest: float = retry_seconds * 2 ** min(failures - 1, _MOST_DOUBLINGS) if failures else 0
    return random.uniform(longest / 2, longest)
