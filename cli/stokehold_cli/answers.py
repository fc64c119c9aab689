"""Waiting for a job, and printing what it gives."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stokehold import EmbedResult, GenerateResult, Job, PoolResult, StokeholdError
from stokehold_cli.terminal import show, show_json
from stokehold_core.jobs.results import Result, RowsResult
from stokehold_core.logs import note

_QUIET_SECONDS = 2  # a job that is queued for longer says why


def deliver(
    job: Job[Any], *, detach: bool, timeout: float | None, as_json: bool, streamed: bool = False
) -> None:
    if detach:
        return show_json({"id": job.id}) if as_json else show(job.id)
    try:
        with explaining_the_wait(job):
            if streamed:
                _show_stream(job, timeout, as_json)
            elif as_json:
                show_json({"id": job.id} | result_json(job.result(timeout)))
            else:
                show(result_text(job.result(timeout)))
    except (KeyboardInterrupt, BrokenPipeError):
        if job.cancel():
            note(f"\njob {job.id} was cancelled")
        raise


@contextmanager
def explaining_the_wait(job: Job[Any]) -> Iterator[None]:
    over = threading.Event()

    def explain() -> None:
        said = None
        while not over.wait(_QUIET_SECONDS):
            with suppress(StokeholdError):
                reason = job.status().reason or ""
                wording = re.sub(r"\d+", "", reason)  # do not repeat it for a changed count
                if reason and wording != said and not over.is_set():
                    note(f"job {job.id} is queued: {reason}")
                said = wording

    threading.Thread(target=explain, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _show_stream(job: Job[Any], timeout: float | None, as_json: bool) -> None:
    try:
        for event in job.stream(timeout=timeout):
            if as_json:
                show_json(event.model_dump(mode="json", exclude_none=True))
            elif event.type == "reset":
                show("\n[the job started again: drop the text above]")
            else:
                show(event.text, end="")
    finally:
        if not as_json:
            show("")


def result_json(result: Result) -> dict[str, Any]:
    fields = result.model_dump(mode="json")
    if isinstance(result, EmbedResult) and not isinstance(result, RowsResult):
        fields["vectors"] = result.vectors.tolist()
    return fields


def result_text(result: Result) -> str:
    """An answer as text, and anything else as one line of JSON for each input."""
    if isinstance(result, GenerateResult):
        answers = [
            "\n".join(filter(None, [choice.text, *map(json.dumps, choice.tool_calls or ())]))
            for choice in result.choices
        ]
        return "\n---\n".join(answers)
    if isinstance(result, RowsResult):
        return f"{len(result.prompt_tokens)} rows of a bulk run, of which {len(result.errors)} failed"
    data = result.data if isinstance(result, PoolResult) else result_json(result)["vectors"]
    return "\n".join(map(json.dumps, data if isinstance(data, list) else [data]))
