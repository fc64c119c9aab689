"""Stops a run in which the fleet fails every row, and all in the same way."""

import re

from stokehold.bulk.read.prompts import NOT_ASKED
from stokehold_core.jobs.errors import JobFailed


class CircuitBreaker:
    def __init__(self, limit: int) -> None:
        self._limit, self._is_armed = limit, limit > 0
        self._failures = 0
        self._causes: set[str] = set()  # the messages, without their numbers

    def check(self, errors: list[str], rows_ok: int) -> None:
        errors = [error for error in errors if f": {NOT_ASKED}, " not in error]  # faults of the input
        if not (self._is_armed and errors):
            return
        self._failures += len(errors)
        self._causes |= {re.sub(r"\d+", "", message) for message in errors}
        self._is_armed = rows_ok == 0 and len(self._causes) == 1
        if self._is_armed and self._failures >= self._limit:
            raise JobFailed(f"stopped, since the first {self._failures} rows all failed alike: {errors[0]}")
