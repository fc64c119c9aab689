"""What the gateway's Batch API needs: a file's validation, before any of its lines is run, and the run."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from stokehold.bulk.options import RunOptions
from stokehold.bulk.places import Location
from stokehold.bulk.run import Run
from stokehold.bulk.sinks.output import Mode, Output
from stokehold.bulk.sources import jsonl_cells
from stokehold.bulk.steps.model.batch_lines import BadLine, model_of, repeated_ids
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.session import Session
from stokehold_core.coroutines import first_to_end
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.results import Record
from stokehold_core.store.records import Registration
from stokehold_core.store.registry import by_name

_MAX_PROBLEMS = 100


class LineError(Record):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


@dataclass(slots=True)
class BatchCheck:
    lines: int = 0  # not counting blank ones
    models: set[str] = field(default_factory=set)  # as the lines spell them
    problems: list[LineError] = field(default_factory=list)


async def check_batch(session: Session, url: str, *, endpoint: str) -> BatchCheck:
    return await asyncio.to_thread(_check, url, endpoint, by_name(await session.store.models()))


def _check(url: str, endpoint: str, models: Mapping[str, Registration]) -> BatchCheck:
    check, place = BatchCheck(), Location.at(url)
    faults: dict[int | str, BadLine] = {}  # by line
    try:
        for cells in jsonl_cells(place):
            check.lines += len(cells)
            for index, (number, line) in enumerate(zip(cells.lines or (), cells.data, strict=True)):
                try:
                    if index in cells.unreadable:
                        raise BadLine("invalid_json_line", cells.unreadable[index])
                    model_of(line, models, None)
                    check.models.add(str(line["body"]["model"]))
                    if line["url"] != endpoint:
                        said = f"url is {line['url']}, but the batch's endpoint is {endpoint}"
                        raise BadLine("mismatched_url", said)
                except BadLine as fault:
                    faults[number] = fault
            if len(faults) >= _MAX_PROBLEMS:
                break
        faults = dict(islice(repeated_ids(partial(jsonl_cells, place)), _MAX_PROBLEMS)) | faults
    except InvalidRequest as error:
        message = str(error).removeprefix(f"{place.name}: ")
        check.problems.append(LineError(code="invalid_json_line", message=message))
    first = sorted(faults.items())[:_MAX_PROBLEMS]
    check.problems[:0] = [
        LineError(code=fault.code, message=str(fault), line=int(line)) for line, fault in first
    ]
    return check


async def run_batch(
    session: Session, input: str, output: str, options: RunOptions, notify: OnProgress, stop: asyncio.Event
) -> RunSummary:
    """The batch's own lease keeps other runners out. `stop` makes the rows so far the output."""
    sink = await asyncio.to_thread(lambda: Output(Location.at(output), Mode(locked=False)))
    if not stop.is_set():
        run, models = Run(input, sink, options, notify), by_name(await session.store.models())
        ended = await first_to_end(run.on(session, models, is_batch=True), stop.wait())
        if isinstance(ended, RunSummary):
            return ended
    tally = await asyncio.to_thread(sink.gather)
    return RunSummary(rows=tally.rows, ok=tally.ok, failed=tally.failed)
