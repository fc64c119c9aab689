"""The Batch API's validation of a file, which comes before any of its lines is run."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stokehold.bulk.batch_lines import BadLine, model_of
from stokehold.bulk.places import Place
from stokehold.bulk.read.line_readers import jsonl_chunks
from stokehold.session import Session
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
    check = BatchCheck()
    first_lines: dict[str, int] = {}  # by custom_id

    def check_line(number: int, line: dict[str, Any]) -> None:
        model_of(line, models, None)
        check.models.add(str(line["body"]["model"]))
        if line["url"] != endpoint:
            raise BadLine("mismatched_url", f"url is {line['url']}, but the batch's endpoint is {endpoint}")
        if (first := first_lines.setdefault(line["custom_id"], number)) != number:
            raise BadLine(
                "duplicate_custom_id", f"custom_id {line['custom_id']!r:.100} is also on line {first}"
            )

    place = Place.at(url)
    try:
        for chunk in jsonl_chunks(place):
            check.lines += len(chunk)
            for index, (number, line) in enumerate(zip(map(int, chunk.lines or ()), chunk.data, strict=True)):
                try:
                    if index in chunk.unreadable:
                        raise BadLine("invalid_json_line", chunk.unreadable[index])
                    check_line(number, line)
                except BadLine as fault:
                    check.problems.append(LineError(code=fault.code, message=str(fault), line=number))
                if len(check.problems) == _MAX_PROBLEMS:
                    return check
    except InvalidRequest as error:
        message = str(error).removeprefix(f"{place.name}: ")
        check.problems.append(LineError(code="invalid_json_line", message=message))
    return check
