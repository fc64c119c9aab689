"""How many steps a burst takes. More save Python, but waste steps after a stop and keep others waiting."""

import math
import time

FEWEST_RIDERS = 16  # while anyone waits, or requests are still coming in

_MOST_STEPS = 24
_BULK_SECONDS = 0.12  # of the GPU, for a burst that nobody waits for
_INTERACTIVE_SECONDS = 0.025
# A step is timed anew after so long with no burst, or with so many times the requests.
_STALE_SECONDS, _STALE_GROWTH = 2, 1.5
_QUIET_SECONDS = 10  # after an interactive request, the next may well come within this time
_MOST_ENDING = 0.15  # the share of riders that may end in one burst
_NEWEST_WEIGHT = 0.25  # in the running means


class Pace:
    def __init__(self) -> None:
        self._step_seconds = _BULK_SECONDS
        self._timed_with = 0  # so many running requests
        self._ends_per_token = 0.0
        self._interactive = 0
        self._quiet_from = self._last_arrival = self._last_burst = -math.inf

    def fewest_riders(self) -> int:
        """The last long answers of a bulk run hold up nobody, however few they are."""
        is_ending = self._is_quiet() and time.monotonic() - self._last_arrival > _BULK_SECONDS
        return 1 if is_ending else FEWEST_RIDERS

    def steps(self, running: int) -> int:
        """0 if even one would hold up an interactive request. Such a long step hides vLLM's Python anyway."""
        if self._is_stale(running):
            return 1
        is_quiet = self._is_quiet()
        in_time = (_BULK_SECONDS if is_quiet else _INTERACTIVE_SECONDS) / self._step_seconds
        if in_time < 1 and not is_quiet:
            return 0
        before_many_end = _MOST_ENDING / self._ends_per_token if self._ends_per_token else math.inf
        return max(1, int(min(_MOST_STEPS, in_time, before_many_end)))

    def mixes_urgent_and_bulk(self, requests: int) -> bool:
        return not self._is_quiet() and requests > self._interactive

    def record(self, steps: int, gpu_seconds: float, running: int, riders: int, ended: int) -> None:
        weight = 1 if self._is_stale(running) else _NEWEST_WEIGHT
        self._last_burst, self._timed_with = time.monotonic(), running
        self._step_seconds += weight * (gpu_seconds / steps - self._step_seconds)
        self._ends_per_token += _NEWEST_WEIGHT * (ended / (riders * steps) - self._ends_per_token)

    def began(self, is_interactive: bool) -> None:
        self._interactive += is_interactive
        self._last_arrival = time.monotonic()

    def interactive_ended(self) -> None:
        self._interactive -= 1
        self._quiet_from = time.monotonic() + _QUIET_SECONDS

    def _is_stale(self, running: int) -> bool:
        has_grown = running > _STALE_GROWTH * self._timed_with
        return has_grown or time.monotonic() - self._last_burst > _STALE_SECONDS

    def _is_quiet(self) -> bool:
        return not self._interactive and time.monotonic() >= self._quiet_from
