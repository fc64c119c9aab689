"""OpenAI batch lines: each names its own route and model, and is answered in `vllm run-batch`'s envelope."""

import json
import uuid
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import pyarrow as pa

from stokehold.bulk.options import RunOptions
from stokehold.bulk.read.chunks import Chunk
from stokehold.bulk.read.readers import DataReader, Reader, reading
from stokehold.bulk.work import IDENTITY, JSON, Rows, Target, exact_json, json_array, json_sizes
from stokehold.openai_format import ROUTES, Call, error_reply, parse
from stokehold_core.jobs.errors import InvalidRequest, UnknownModel, error_for
from stokehold_core.jobs.requests import EmbedRequest, Kind, RowsRequest
from stokehold_core.jobs.results import Failure, RowsResult
from stokehold_core.jobs.validation import unknown
from stokehold_core.jobs.vectors import pack_vectors
from stokehold_core.store.records import Registration

_NOT_FOR_LINES = ("params", "column", "template", "ask", "chat", "system", "keep", "pool_task")
_URLS = {route: url for url, route in ROUTES.items()}
_NO_STREAMS = "stream must be false: batch lines get whole answers"


def holds_batch_lines(reader: Reader) -> bool:
    return reader.schema is None and "body" in reader.columns and "custom_id" in reader.columns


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


class BatchLines:
    """`models` are the fleet's, by name and alias. The run's own model, if it has one, serves every line."""

    def __init__(
        self, options: RunOptions, models: Mapping[str, Registration], readers: Sequence[Reader]
    ) -> None:
        for name in _NOT_FOR_LINES:
            value = getattr(options, name)
            if any(value) if isinstance(value, tuple) else value:
                raise InvalidRequest(f"{name} does not apply to batch lines, which carry their own requests")
        self._models, self._model = models, models[options.model] if options.model else None
        for reader in readers:
            with reading(reader.name):
                self._check(reader)
        envelope = [("id", pa.string()), ("custom_id", pa.string()), ("response", JSON), ("error", JSON)]
        self.schema = pa.schema(IDENTITY + envelope)
        self.reads: list[str] = []
        self.settings: dict[str, Any] = {"model": self._model and self._model.name, "task": "batch lines"}

    def _check(self, reader: Reader) -> None:
        """Refuse a repeated custom_id, and a file that names no model of the fleet."""

        def chunks() -> Iterator[Chunk]:
            return iter([reader.first]) if isinstance(reader, DataReader) else reader.chunks([])

        hashes, model_names = array("q"), set()
        for chunk in chunks():
            hashes.extend(hash(id) for id in chunk.values("custom_id") if isinstance(id, str))
            model_names |= {str(body.get("model")) for body in chunk.values("body") if isinstance(body, dict)}
        if model_names and not self._model and model_names.isdisjoint(self._models):
            advice = "give one of them this alias, or name a model for the run"
            raise UnknownModel(f"{reader.name}: {_unknown_model(min(model_names), self._models)}; {advice}")
        # Hashes take far less memory than ids. Only the ids whose hash repeats are read again.
        distinct, counts = np.unique(hashes, return_counts=True)
        repeated = set(distinct[counts > 1].tolist())
        first_lines: dict[str, int | str] = {}
        for chunk in chunks() if repeated else ():
            for index, id in enumerate(chunk.values("custom_id")):
                if isinstance(id, str) and hash(id) in repeated:
                    line = chunk.lines[index] if chunk.lines else index + 1
                    if (first := first_lines.setdefault(id, line)) != line:
                        raise InvalidRequest(
                            f"{reader.name}: line {line} repeats the custom_id {id!r:.100} of line {first}"
                        )

    def adopt(self, stored: pa.Schema) -> None:
        """Every release writes the same columns."""

    def prepare(self, chunk: Chunk, identity: pa.Table, todo: Sequence[int]) -> Iterator[Rows]:
        assert isinstance(chunk.data, list)
        sizes = json_sizes(chunk.data, chunk.unreadable)
        inputs: list[Any] = [None] * len(chunk)
        calls: list[Call | None] = [None] * len(chunk)
        ids: list[str | None] = [None] * len(chunk)
        by_target: dict[Target | None, list[int]] = {}
        for index in todo:
            line, target = chunk.data[index], None
            try:
                if index in chunk.unreadable:
                    raise InvalidRequest(chunk.unreadable[index])
                ids[index] = line["custom_id"] if isinstance(line.get("custom_id"), str) else None
                target, call = self._parse(line)
                inputs[index], calls[index] = call.request.input, call
                if target.kind == "embed":  # count about 4 KiB for each further vector that comes back
                    sizes[index] += 4096 * (call.request.size - 1)
            except InvalidRequest as error:
                inputs[index] = Failure(code="invalid_request", message=f"{chunk.line_prefix(index)}{error}")
            by_target.setdefault(target, []).append(index)
        carried = identity.append_column("custom_id", pa.array(ids, pa.string()))
        for target, members in by_target.items():
            yield Rows(target, carried, inputs, sizes, calls).take(members)

    def _parse(self, line: dict[str, Any]) -> tuple[Target, Call]:
        model = model_of(line, self._models, self._model)
        call = parse(line["url"], line["body"], default_model=model.name, allow_extra=model.allow_extra)
        if call.streams:
            raise InvalidRequest(_NO_STREAMS)
        return Target(model.name, cast("Kind", call.request.kind), getattr(call.request, "task", None)), call

    def pack(self, rows: Rows) -> list[bytes]:
        assert rows.own
        return [
            exact_json({"custom_id": "", "url": _URLS[call.route], "body": call.body}) for call in rows.own
        ]

    def unpack(self, packed: list[bytes]) -> tuple[list[Any], list[Any] | None]:
        calls = [self._parse(json.loads(line))[1] for line in packed]
        return [call.request.input for call in calls], calls

    def notes(self) -> list[str]:
        return []

    def request(self, rows: Rows) -> RowsRequest:
        """A line with several texts to embed becomes as many rows."""
        assert rows.target and rows.own
        inputs: list[Any] = []
        params: list[Any] = []
        for call in rows.own:
            own = call.request.input if isinstance(call.request, EmbedRequest) else [call.request.input]
            inputs += own
            params += [call.request.params.given()] * len(own)
        return RowsRequest(rows.target.kind, inputs, {}, params, rows.target.task)

    def outputs(self, rows: Rows, result: RowsResult) -> pa.Table:
        assert rows.own
        if result.outputs is not None:
            answers = [result.errors.get(index) or output for index, output in enumerate(result.outputs)]
        else:
            offsets = accumulate((call.request.size for call in rows.own), initial=0)
            answers = [_embedded(result, range(start, end)) for start, end in pairwise(offsets)]
        return self._table(rows, answers, result.revision)

    def failures(self, rows: Rows) -> pa.Table:
        return self._table(rows, rows.inputs)

    def _table(self, rows: Rows, answers: list[Any], revision: str | None = None) -> pa.Table:
        assert rows.own
        ids, responses, errors = [], [], []
        for call, answer in zip(rows.own, answers, strict=True):
            id, error = uuid.uuid4().hex, None
            if isinstance(answer, Failure):
                status, body = error_reply(error_for(answer.code, answer.message))
                error = answer.model_dump()
            else:
                status, body = 200, call.reply(id, answer) | {"system_fingerprint": revision}
            ids.append(f"batch_req_{id}")
            responses.append({"status_code": status, "request_id": id, "body": body})
            errors.append(error)
        source, row, custom_id = rows.carried.columns
        return pa.table(
            [source, row, ids, custom_id, json_array(responses), json_array(errors)], schema=self.schema
        )


def _embedded(result: RowsResult, span: range) -> Failure | dict[str, Any]:
    for index in span:
        if failure := result.errors.get(index):
            return Failure(code=failure.code, message=f"input[{index - span.start}]: {failure.message}")
    width = result.widths[span.start] if result.widths else None
    return {
        "vectors": pack_vectors(result.vectors[span.start : span.stop, :width]),
        "usage": {"prompt_tokens": sum(result.prompt_tokens[span.start : span.stop])},
    }
