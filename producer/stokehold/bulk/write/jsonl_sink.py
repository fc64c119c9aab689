"""One JSONL file. Rows are added as they end, and put in the input's order when the run ends.

Object stores cannot append, and a runner with no lock must not. Their rows wait in segments until then.
"""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import orjson
import pyarrow as pa

from stokehold.bulk.places import Place
from stokehold.bulk.work import IDENTITY, JSON, exact_json, to_json
from stokehold.bulk.write.access import empty, put_in_place
from stokehold.bulk.write.column_types import from_json_values
from stokehold.bulk.write.tally import NumberByRow
from stokehold_core.json_codec import json_line

_SEGMENT_BYTES = 2**25
_READ_BYTES = 2**22
_TALLIED = pa.schema(
    [*IDENTITY, ("error", pa.bool_()), ("truncated", pa.bool_()), ("finish_reason", pa.string())]
)


class JsonlSink:
    """`is_strict` writes null for NaN and infinity, which JSON lacks."""

    def __init__(
        self, file: Place, state: Place, schema: pa.Schema, *, locked: bool, is_strict: bool = True
    ) -> None:
        self.schema = schema
        self._file, self._state, self._appends = file, state, locked and file.is_local
        self._is_strict, self._not_finite = is_strict, 0
        self._unsaved = bytearray()  # for the next segment
        self._last = ("", 0)
        self._is_sorted = True  # every line is whole, and follows the one before it in the input

    def is_empty(self) -> bool:
        return not any(piece.fs.size(piece.path) for piece in self._pieces())

    def stored_schema(self) -> pa.Schema | None:
        for piece in self._pieces():
            with piece.open() as file:
                for record in filter(None, map(_record, file)):
                    return pa.schema(field for field in self.schema if field.name in record)
        return None

    def scan(self) -> Iterator[pa.Table]:
        self._last, self._is_sorted = ("", 0), True
        with self._joined() as file:
            marks = (
                (
                    record["source"],
                    record["row"],
                    None if record["error"] is None else True,
                    record.get("truncated"),
                    "length" if record.get("finish_reason") == "length" else None,
                )
                for record, _ in self._records(file)
            )
            while some := list(islice(marks, 2**16)):
                yield pa.table(list(zip(*some, strict=True)), schema=_TALLIED)

    def repair(self) -> None:
        """A row may be both in the file and in a segment."""
        if self._pieces() not in ([], [self._file]):
            self._rewrite(with_failed=True)

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """These columns of every row. One that the output lacks is null."""
        is_exact = JSON in schema.types  # orjson would round a long integer
        with self._joined() as file:
            while lines := file.readlines(_READ_BYTES):
                records = [json.loads(line) if is_exact else r for line in lines if (r := _record(line))]
                arrays = [from_json_values([row.get(f.name) for row in records], f.type) for f in schema]
                yield pa.table(arrays, schema=schema)

    def replace_with(self, folder: Place, names: list[str]) -> None:
        """The folder has no such file if an earlier try has put it in place."""
        for file in folder.children():
            if file.name.endswith(".jsonl"):
                put_in_place(file, self._file)
        self._is_sorted = True

    def clear(self) -> None:
        for segment in self._segments():
            segment.remove()
        empty(self._file)

    def drop_failed(self) -> None:
        self._rewrite(with_failed=False)

    def begin(self) -> None:
        if self._appends and not self._is_sorted:  # a line that was cut short would spoil the next
            self._rewrite(with_failed=True)

    def write(self, table: pa.Table) -> None:
        names = table.column_names
        lines: list[bytes] = []
        for values in zip(*map(_json_values, table.columns), strict=True):
            self._follow(values[0], values[1])
            record = to_json(dict(zip(names, values, strict=True)))
            if self._is_strict and (b"NaN" in record or b"Infinity" in record):
                record = exact_json(json.loads(record, parse_constant=self._count_not_finite))
            lines += (json_line(orjson.Fragment(record)), b"\n")
        if not self._appends:
            self._unsaved += b"".join(lines)
            if len(self._unsaved) >= _SEGMENT_BYTES:
                self.commit()
            return
        size = os.path.getsize(self._file.path) if os.path.exists(self._file.path) else 0
        try:
            with self._file.open("ab") as file:
                file.writelines(lines)
        except OSError:
            if os.path.isfile(self._file.path):
                os.truncate(self._file.path, size)
            raise

    def commit(self) -> None:
        if self._appends and os.path.exists(self._file.path):
            with self._file.open() as file:
                os.fsync(file.fileno())
        elif self._unsaved:
            with self._new_segment().replacing(self._state) as file:
                file.write(bytes(self._unsaved))
            self._unsaved.clear()

    def finish(self, *, is_whole: bool) -> None:
        self.commit()
        if not self._is_sorted or self._pieces() != [self._file]:
            self._rewrite(with_failed=True)

    def notes(self) -> list[str]:
        said = f"JSON has no NaN or infinity, so such values were written as null: {self._not_finite:,}"
        return [said] if self._not_finite else []

    def _count_not_finite(self, _: str) -> None:
        self._not_finite += 1

    def _new_segment(self) -> Place:
        return self._state / f"{secrets.token_hex(8)}.segment"

    def _segments(self) -> list[Place]:
        return [child for child in self._state.children() if child.name.endswith(".segment")]

    def _pieces(self) -> list[Place]:
        segments = self._segments()
        self._file.fs.invalidate_cache()
        return [self._file, *segments] if self._file.fs.exists(self._file.path) else segments

    @contextmanager
    def _joined(self) -> Iterator[BinaryIO]:
        """Every line so far, in a local file."""
        pieces = self._pieces()
        if self._file.is_local and pieces == [self._file]:
            with self._file.open() as file:
                yield file
            return
        with tempfile.TemporaryFile() as joined:
            for piece in pieces:
                with piece.open() as file:
                    shutil.copyfileobj(file, joined)
                joined.write(b"\n")
            joined.seek(0)
            yield joined

    def _records(self, file: BinaryIO) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole line, with its offset."""
        offset = 0
        for line in file:
            if record := _record(line):
                self._follow(record["source"], record["row"])
                yield record, offset
            else:
                self._is_sorted &= line == b"\n" and not self._appends
            offset += len(line)

    def _follow(self, source: str, row: int) -> None:
        self._is_sorted &= (source, row) > self._last
        self._last = max(self._last, (source, row))

    def _rewrite(self, *, with_failed: bool) -> None:
        segments = self._segments()
        starts = NumberByRow()  # one more than each line's offset
        publish = self._publish if self._appends else None
        with self._joined() as old, self._file.replacing(self._state, publish=publish) as new:
            for record, offset in self._records(old):
                key = record["source"], record["row"]
                if (with_failed or record["error"] is None) and not starts.get(*key):
                    starts.set(*key, offset + 1)
            for start in starts:
                old.seek(start - 1)
                new.write(old.readline())
        for segment in segments:
            segment.remove()
        self._is_sorted = True

    def _publish(self, draft: Place, file: Place) -> None:
        """By way of a segment, so that the rows outlive a kill while they are copied into the file."""
        segment = self._new_segment()
        draft.publish(segment)
        put_in_place(segment, file)


def _record(line: bytes) -> dict[str, Any] | None:
    """None for a line that was cut short or damaged."""
    try:
        try:
            record: dict[str, Any] = orjson.loads(line)
        except orjson.JSONDecodeError:  # a kept value may be NaN, which only the slower parser reads
            record = json.loads(line)
        is_whole = line.endswith(b"\n") and "error" in record and isinstance(record["source"], str)
        return record if is_whole and record["row"] > 0 else None
    except (ValueError, KeyError, TypeError):
        return None


def _json_values(column: pa.ChunkedArray) -> list[Any]:
    if column.type == JSON:
        return [text and orjson.Fragment(text) for text in column.to_pylist()]
    if pa.types.is_list(column.type) and pa.types.is_floating(column.type.value_type):
        return list(column.to_numpy())
    return list(column.to_pylist())
