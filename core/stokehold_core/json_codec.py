"""Which library reads and writes JSON. It is orjson, except where a function here says why not."""

from typing import Any

import orjson
from pydantic_core import from_json, to_json

from stokehold_core.jobs.errors import InvalidRequest

# JSON lets these stand in a string as they are, but `str.splitlines` and its kin split at them.
_LINE_ENDS = {end.encode(): rb"\u%04x" % ord(end) for end in "\x85\u2028\u2029"}


def json_line(value: object) -> bytes:
    """The value's JSON, with no line end in it or after it."""
    json = orjson.dumps(value)
    if not json.isascii():
        for end, escape in _LINE_ENDS.items():
            json = json.replace(end, escape)
    return json


def dump_given(value: object, name: str = "the job") -> bytes:
    """For what a user gave, which may not be JSON."""
    try:
        return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError as error:
        raise InvalidRequest(f"{name} cannot be written as JSON: {error}") from None


def dump_models(value: object) -> bytes:
    """For a value that holds pydantic's models, which orjson does not know."""
    return to_json(value)


def load_result(json: bytes | str, *, may_be_cut: bool = False) -> Any:
    """On one long string, such as packed vectors, pydantic's parser is several times quicker than orjson."""
    return from_json(json, allow_partial=may_be_cut)
