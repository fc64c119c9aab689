"""The thread that writes a run's output, so that the event loop never waits for a disk."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from stokehold.bulk.interrupts import shield
from stokehold.bulk.work import JSON, Layout, Rows
from stokehold.bulk.write.output import Output
from stokehold_core.jobs.requests import RowsRequest
from stokehold_core.jobs.results import RowsResult

T = TypeVar("T")

_TICK_SECONDS = 0.25


class Writer:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._thread = ThreadPoolExecutor(1, "stokehold-write")

    def call(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        """Shielded: rows that have come back are written even if the run is stopping."""
        return shield(asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments))

    def write(self, layout: Layout, rows: Rows, result: RowsResult) -> asyncio.Future[list[str]]:
        """Gives the errors of the rows that failed."""
        return self.call(self._write, layout, rows, result)

    def write_refused(self, layout: Layout, rows: Rows) -> asyncio.Future[None]:
        return self.call(lambda: self._output.write(layout.failures(rows)))

    async def keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.call(self._output.tick)

    def close(self) -> asyncio.Future[None]:
        self._output.is_stopping = True
        closed = self.call(self._output.close)
        self._thread.shutdown(wait=False)
        return closed

    def _write(self, layout: Layout, rows: Rows, result: RowsResult) -> list[str]:
        if result.revision:
            is_adapted = "+" in result.revision and _names_an_adapter(layout.request(rows))
            self._output.checkpoint.check_revision(result.model, result.revision, is_adapted=is_adapted)
        table = layout.outputs(rows, result)
        self._output.write(table)
        if table["error"].type == JSON:  # batch lines, whose errors are objects
            return [failure.message for failure in result.errors.values()]
        return list(table["error"].drop_null().to_pylist())


def _names_an_adapter(request: RowsRequest) -> bool:
    """A row's own parameters may still be JSON text."""
    given = [request.params, *(request.row_params or ())]
    return any(isinstance(params, dict | str) and "lora" in params for params in given)
