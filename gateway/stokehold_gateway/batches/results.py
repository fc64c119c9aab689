"""Turns the bulk runner's one output into a batch's output file and error file. Blocking."""

import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import orjson

from stokehold.bulk.sources import jsonl_cells
from stokehold_core.json_codec import json_line
from stokehold_gateway.batches.records import StoredBatch
from stokehold_gateway.batches.storage import Storage

Cause = Literal["cancelled", "expired", "failed"]

_NEVER_ENDED: dict[Cause, str] = {
    "cancelled": "the batch was cancelled before this request ended",
    "expired": "the batch's completion window closed before this request ended",
    "failed": "the batch failed before this request ended",
}


@dataclass(slots=True)
class Written:
    """One of the two files. It is made with its first line."""

    id: str
    lines: int = 0
    bytes: int = 0
    file: BinaryIO | None = None


class Results:
    def __init__(self, storage: Storage, batch: StoredBatch, output_id: str, error_id: str) -> None:
        self._storage, self._batch = storage, batch
        self.output, self.errors = Written(output_id), Written(error_id)
        self.input_tokens = self.cached_tokens = self.output_tokens = self.never_ended = 0
        self._open_files = ExitStack()

    def write(self, cause: Cause | None) -> None:
        """`cause` says why some requests may have no outcome. They go in the error file too."""
        with self._open_files:
            ended = self._split()
            if cause:
                self._add_missing(ended, cause)
            for written in (self.output, self.errors):
                if written.file:
                    self._storage.finish(written.file)

    def _split(self) -> set[int]:
        ended = set()
        with self._storage.read_results(self._batch.id) as results:
            for line in results:
                record = orjson.loads(line)
                ended.add(record["row"])
                self._add(record["id"], record["custom_id"], record["response"], record["error"])
                usage = record["response"]["body"].get("usage") or {}
                self.input_tokens += usage.get("prompt_tokens") or usage.get("input_tokens") or 0
                self.output_tokens += usage.get("completion_tokens") or usage.get("output_tokens") or 0
                details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
                self.cached_tokens += details.get("cached_tokens", 0)
        return ended

    def _add_missing(self, ended: set[int], cause: Cause) -> None:
        error = {"code": f"batch_{cause}", "message": _NEVER_ENDED[cause]}
        input = self._storage.place(self._batch.input_file_id)
        custom_ids = (id for chunk in jsonl_cells(input) for id in chunk.values("custom_id"))
        for row, custom_id in enumerate(custom_ids, 1):
            if row not in ended:
                self._add(f"batch_req_{uuid.uuid4().hex}", custom_id, None, error)
                self.never_ended += 1

    def _add(self, id: str, custom_id: str, response: Any, error: Any) -> None:
        record = {"id": id, "custom_id": custom_id, "response": response, "error": error}
        line = json_line(record) + b"\n"
        written = self.errors if error else self.output
        written.file = written.file or self._open_files.enter_context(self._storage.create(written.id))
        written.file.write(line)
        written.lines, written.bytes = written.lines + 1, written.bytes + len(line)
