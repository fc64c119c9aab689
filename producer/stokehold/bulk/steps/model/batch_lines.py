"""OpenAI batch lines: each names its own route and model, and is answered in `vllm run-batch`'s envelope."""

import uuid
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, cast

import numpy as np
import orjson
import pyarrow as pa
from more_itertools import flatten

from stokehold.bulk.batch import IDENTITY, Batch
from stokehold.bulk.cells import Cells, is_text
from stokehold.bulk.column_types import JSON, json_array
from stokehold.bulk.sending.rows import Rows, Target
from stokehold.bulk.sending.sender import Sender, Sending
from stokehold.openai_format import ROUTES, Call, error_reply, parse
from stokehold_core.jobs.errors import InvalidRequest, UnknownModel, error_for
from stokehold_core.jobs.requests import EmbedRequest, Kind, RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult, with_parsed_logprobs
from stokehold_core.jobs.validation import unknown
from stokehold_core.jobs.vectors import pack_vectors
from stokehold_core.store.records import Registration

_URLS = {route: url for url, route in ROUTES.items()}
_NO_STREAMS = "stream must be false: batch lines get whole answers"
_VECTOR_BYTES = 4096  # for each further text of a line, roughly


class BadLine(InvalidRequest):
    """A fault in a line's envelope, for which the Batch API refuses the file. A bad body fails alone."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def model_of(
    line: dict[str, Any], models: Mapping[str, Registration], chosen: Registration | None
) -> Registration:
    """The model that serves this line. Raises BadLine for a fault in its envelope."""
    url, body = line.get("url"), line.get("body")
    if not isinstance(line.get("custom_id"), str):
        raise BadLine("missing_required_parameter", "custom_id is required, as a string")
    if str(line.get("method", "POST")).upper() != "POST":
        raise BadLine("invalid_method", "method must be POST")
    if not isinstance(url, str) or url not in ROUTES:
        raise BadLine("invalid_url", f"{unknown('url', url, ROUTES)} (urls: {', '.join(ROUTES)})")
    if not isinstance(body, dict):
        raise BadLine("missing_required_parameter", "body is required, as an object")
    if body.get("stream") is True:
        raise BadLine("invalid_request", _NO_STREAMS)
    if model := chosen or models.get(str(body.get("model"))):
        return model
    raise BadLine("model_not_found", _unknown_model(body.get("model"), models))


def _unknown_model(name: object, models: Mapping[str, Registration]) -> str:
    names = ", ".join(sorted({model.name for model in models.values()}))
    return f"{unknown('model', name, models)} (models: {names})"


def repeated_ids(read: Callable[[], Iterator[Cells]]) -> Iterator[tuple[int | str, BadLine]]:
    """Each with its line. Hashes take far less memory than ids, so only those that repeat are read again."""
    hashes = array(
        "q", (hash(id) for cells in read() for id in cells.values("custom_id") if isinstance(id, str))
    )
    distinct, counts = np.unique(hashes, return_counts=True)
    repeated = set(distinct[counts > 1].tolist())
    first_lines: dict[str, int | str] = {}
    for cells in read() if repeated else ():
        for index, id in enumerate(cells.values("custom_id")):
            if isinstance(id, str) and hash(id) in repeated:
                line = cells.lines[index] if cells.lines else index + 1
                if (first := first_lines.setdefault(id, line)) != line:
                    said = f"line {line} repeats the custom_id {id!r:.100} of line {first}"
                    yield line, BadLine("duplicate_custom_id", said)


class BatchLines(Sender):
    """`models` are the fleet's, by name and alias. The run's own model, if it has one, serves every line."""

    adds = pa.schema({"id": pa.string(), "custom_id": pa.string(), "response": JSON, "error": JSON})

    def __init__(
        self, models: Mapping[str, Registration], model: Registration | None, sending: Sending
    ) -> None:
        super().__init__(sending)
        self._models, self._model = models, model

    def check(self, source: str, read: Callable[[], Iterator[Cells]]) -> None:
        """Refuse a repeated custom_id, and a file that names no model of the fleet."""
        bodies = (body for cells in read() for body in cells.values("body") if isinstance(body, dict))
        names = (str(body.get("model")) for body in bodies)
        first = None if self._model else next(names, None)
        if first is not None and self._models.keys().isdisjoint(chain([first], names)):
            advice = "give one of them this alias, or name a model for the run"
            raise UnknownModel(f"{source}: {_unknown_model(first, self._models)}; {advice}")
        for _, fault in repeated_ids(read):
            raise InvalidRequest(f"{source}: {fault}")

    def to_send(self, batches: Iterator[Batch]) -> Iterator[Rows]:
        for pieces, failed in map(self._parsed, batches):
            if len(failed):
                self.pass_on(failed)
            yield from pieces

    def prompts(self, batch: Batch) -> Iterator[Rows]:
        return iter(self._parsed(batch)[0])

    def _parsed(self, batch: Batch) -> tuple[list[Rows], pa.Table]:
        """The lines to send, and the output of the bad ones."""
        self.check_running()
        cells, failures, by_target = batch.cells, {}, defaultdict(list)
        assert cells
        asks, sizes = list[Any]([None] * len(cells)), np.zeros(len(cells), np.int64)
        for index, line in enumerate(cells.data):
            try:
                if index in cells.unreadable:
                    raise InvalidRequest(cells.unreadable[index])
                target, call = self._parse(line)
                asks[index] = [(call.request.input, call)]
                sizes[index] = len(orjson.dumps(line["body"])) + _VECTOR_BYTES * (len(_inputs(call)) - 1)
                by_target[target].append(index)
            except (InvalidRequest, orjson.JSONEncodeError) as error:
                message = f"{cells.line_prefix(index)}{error}"
                failures[index] = Failure(code="invalid_request", message=message)
        ids = [id if isinstance(id, str) and is_text(id) else None for id in cells.values("custom_id")]
        table = batch.table.drop_columns("error").append_column("custom_id", pa.array(ids, pa.string()))
        pieces = [Rows(target, table, asks, sizes).take(indices) for target, indices in by_target.items()]
        return pieces, self._envelopes(table.take(np.fromiter(failures, int)), failures.values())

    def _parse(self, line: dict[str, Any]) -> tuple[Target, Call]:
        model = model_of(line, self._models, self._model)
        call = parse(line["url"], line["body"], default_model=model.name, allow_extra=model.allow_extra)
        if call.streams:
            raise InvalidRequest(_NO_STREAMS)
        return Target(model.name, cast("Kind", call.request.kind), getattr(call.request, "task", None)), call

    def pack(self, asks: Any) -> bytes:
        [(_, call)] = asks
        return super().pack({"custom_id": "", "url": _URLS[call.route], "body": call.body})

    def unpack(self, packed: bytes) -> Any:
        _, call = self._parse(orjson.loads(packed))
        return [(call.request.input, call)]

    def request(self, rows: Rows) -> RowsRequest:
        calls = [call for [(_, call)] in rows.asks]
        params = flatten([call.request.params.given()] * len(_inputs(call)) for call in calls)
        inputs = flatten(map(_inputs, calls))
        return RowsRequest(rows.target.kind, list(inputs), {}, list(params), rows.target.task)

    def answered(self, rows: Rows, result: RowsResult) -> pa.Table:
        calls = [call for [(_, call)] in rows.asks]
        if result.outputs is not None:
            outputs = map(with_parsed_logprobs, result.outputs)
            answers = [result.errors.get(index) or output for index, output in enumerate(outputs)]
        else:
            offsets = accumulate((call.request.size for call in calls), initial=0)
            answers = [_embedded(result, range(start, end)) for start, end in pairwise(offsets)]
        return self._envelopes(rows.table, answers, calls, result.revision)

    def failed(self, row: Rows, failure: Failure) -> pa.Table:
        return self._envelopes(row.table, [failure])

    def _envelopes(
        self, table: pa.Table, answers: Iterable[Any], calls: Sequence[Call] = (), revision: str | None = None
    ) -> pa.Table:
        ids, responses, errors = [], [], []
        for index, answer in enumerate(answers):
            id, error = uuid.uuid4().hex, None
            if isinstance(answer, Failure):
                status, body = error_reply(error_for(answer.code, answer.message))
                error = answer.model_dump()
            else:
                status, body = 200, calls[index].reply(id, answer) | {"system_fingerprint": revision}
            ids.append(f"batch_req_{id}")
            responses.append({"status_code": status, "request_id": id, "body": body})
            errors.append(error)
        source, row, custom_id = table.columns
        columns = [source, row, ids, custom_id, json_array(responses), json_array(errors)]
        return pa.table(columns, schema=pa.schema([*IDENTITY, *self.adds]))


def _inputs(call: Call) -> list[Any]:
    """A line with several texts to embed becomes as many of a task's rows."""
    return call.request.input if isinstance(call.request, EmbedRequest) else [call.request.input]


def _embedded(result: RowsResult, span: range) -> Failure | dict[str, Any]:
    for index in span:
        if failure := result.errors.get(index):
            return Failure(code=failure.code, message=f"input[{index - span.start}]: {failure.message}")
    width = result.widths[span.start] if result.widths else None
    return {
        "vectors": pack_vectors(result.vectors[span.start : span.stop, :width]),
        "usage": {"prompt_tokens": sum(result.prompt_tokens[span.start : span.stop])},
    }
