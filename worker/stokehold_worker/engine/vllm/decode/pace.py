"""How many steps a burst takes. More save Python, but waste steps after a stop and keep others waiting."""

import math
import time

FEWEST_RIDERS = 16  # while anyone waits, or requests are still coming in

_MOST_STEPS = 24
_BULK_SECONDS = 0.12  # of the GPU, for a burst that nobody waits for
_INTERACTIVE_SECONDS = 0.025
_STALE_SECONDS = 5  # with no burst for so long, one is taken to time the step again
_QUIET_SECONDS = 10  # after an interactive request, the next may well come within this time
_MOST_ENDING = 0.15  # the share of riders that may end in one burst
_NEWEST_WEIGHT = 0.25  # in the running means


class Pace:
    def __init__(self) -> None:
        self._step_seconds = 0.01  # until a burst has been timed
        self._ends_per_token = 0.0
        self._interactive = 0
        self._quiet_from = self._last_arrival = self._last_burst = -math.inf

    def fewest_riders(self) -> int:
        """The last long answers of a bulk run hold up nobody, however few they are."""
        is_ending = self._is_quiet() and time.monotonic() - self._last_arrival > _BULK_SECONDS
        return 1 if is_ending else FEWEST_RIDERS

    def steps(self) -> int:
        """0 if even one would hold up an interactive request. Such a long step hides vLLM's Python anyway."""
        is_quiet = self._is_quiet()
        in_time = int((_BULK_SECONDS if is_quiet else _INTERACTIVE_SECONDS) / self._step_seconds)
        if not in_time:
            return int(is_quiet or self._is_stale())
        before_many_end = _MOST_ENDING / self._ends_per_token if self._ends_per_token else math.inf
        return max(1, int(min(_MOST_STEPS, in_time, before_many_end)))

    def record(self, steps: int, gpu_seconds: float, riders: int, ended: int) -> None:
        if self._is_stale():
            self._step_seconds = min(self._step_seconds, gpu_seconds / steps)
        self._last_burst = time.monotonic()
        self._step_seconds += _NEWEST_WEIGHT * (gpu_seconds / steps - self._step_seconds)
        self._ends_per_token += _NEWEST_WEIGHT * (ended / (riders * steps) - self._ends_per_token)

    def began(self, is_interactive: bool) -> None:
        self._interactive += is_interactive
        self._last_arrival = time.monotonic()

    def interactive_ended(self) -> None:
        self._interactive -= 1
        self._quiet_from = time.monotonic() + _QUIET_SECONDS

    def _is_stale(self) -> bool:
        return time.monotonic() - self._last_burst > _STALE_SECONDS

    def _is_quiet(self) -> bool:
        return not self._interactive and time.monotonic() >= self._quiet_from
