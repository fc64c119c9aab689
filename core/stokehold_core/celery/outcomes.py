"""A job's outcome, in the form that Celery's result backend keeps. Failures are written by outcomes.lua."""

from datetime import UTC, datetime
from typing import Any

import orjson

from stokehold_core.jobs.errors import error_for
from stokehold_core.jobs.results import Failure

_OPTIONAL = dict.fromkeys(("stop_reason", "reasoning", "tool_calls", "logprobs"))  # of a choice
_DROPPED = Failure(
    code="result_dropped",
    message="the job succeeded, but its result had been read and was dropped when Redis ran short of memory",
)


def shortened(choices: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without what `result_in` can put back: null fields, and the first text, which the result has too."""
    first, *others = (
        {name: value for name, value in choice.items() if value is not None or name not in _OPTIONAL}
        for choice in choices
    )
    return [first | {"text": None}, *others]


def encode_success(job_id: str, result: object) -> bytes:
    entry = {"status": "SUCCESS", "result": result, "date_done": datetime.now(UTC), "task_id": job_id}
    return orjson.dumps(entry, option=orjson.OPT_NON_STR_KEYS)


def failure_in(outcome: dict[str, Any]) -> Failure | None:
    if outcome["status"] == "SUCCESS":
        return None
    if "dropped" in outcome:
        return _DROPPED
    if "error" in outcome:
        return Failure.model_validate(outcome["error"])
    # Another Celery worker wrote it.
    if outcome["status"] == "REVOKED":
        return Failure(code="cancelled", message="the job was revoked")
    return Failure(code="engine_error", message=str(outcome["result"]))


def result_in(outcome: dict[str, Any]) -> dict[str, Any]:
    """The result's JSON, or the exception that stands for the failure."""
    if failure := failure_in(outcome):
        raise error_for(failure.code, failure.message)
    result: dict[str, Any] = outcome["result"]
    if "choices" in result and result["choices"][0].get("text") is None:
        result["choices"] = [_OPTIONAL | choice for choice in result["choices"]]
        result["choices"][0]["text"] = result["text"]
    return result
