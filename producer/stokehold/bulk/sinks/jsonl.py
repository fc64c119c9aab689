"""One JSONL file. Rows are added as they end, and put in the input's order when the run ends."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, BinaryIO

import numpy as np
import orjson
import pyarrow as pa

from stokehold.bulk.column_types import JSON, exact_json, from_json_values, to_json
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.access import empty, put_in_place
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.log import Log
from stokehold.bulk.sinks.tally import ByRow
from stokehold_core.json_codec import json_line

_READ_BYTES = 2**20


class JsonlSink:
    """Set `schema` and `origin` before it is used. `is_strict` writes null for NaN, which JSON lacks."""

    schema: pa.Schema
    origin: Origin

    def __init__(
        self, file: Location, state: Location, *, locked: bool = True, is_strict: bool = True
    ) -> None:
        self.state, self._file, self._is_strict = state, file, is_strict
        self._log = Log(file, state, locked=locked)
        self.commit = self._log.commit
        self._last_key: tuple[Any, ...] = ()
        self._is_sorted = True  # every line is whole, and follows the one before it in the input
        self._not_finite = 0

    @property
    def is_full(self) -> bool:
        return self._log.is_full

    def is_empty(self) -> bool:
        return not any(piece.fs.size(piece.path) for piece in self._log.pieces())

    def stored_schema(self) -> pa.Schema | None:
        for piece in self._log.pieces():
            with piece.open() as file:
                for record in filter(None, map(_record, file)):
                    return pa.schema(field for field in self.schema if field.name in record)
        return None

    def read(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """These columns of every line. A row may have several lines. A column that they lack is null."""
        with self._joined() as file:
            yield from (table for table, _ in self._tables(file, schema))

    scan = read

    def draft_in(self, folder: Location) -> "JsonlSink":
        return JsonlSink(folder / "rows.jsonl", folder, is_strict=self._is_strict)

    def replace_with(self, folder: Location, names: list[str]) -> None:
        """Move the draft in this folder here. A killed runner may have done so already."""
        if (new := folder / "rows.jsonl").exists():
            put_in_place(new, self._file)
        self._log.remove_segments()
        self._is_sorted = True

    def clear(self) -> None:
        self._log.remove_segments()
        empty(self._file)

    def begin(self, *, drop_failed: bool) -> None:
        if drop_failed or (self._log.appends and not self._is_sorted):  # a cut line would spoil the next
            self._rewrite(drop_failed)

    def write(self, table: pa.Table) -> None:
        names, columns = table.column_names, map(self._json_values, table.columns)
        records = [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]
        for key in map(itemgetter("source", "row", *self.origin.samples), records):
            self._follow(key)
        self._log.add(json_line(orjson.Fragment(b"\n".join([*map(to_json, records), b""]))))

    def finish(self, *, is_whole: bool) -> list[str]:
        """Returns notes for the summary."""
        self.commit()
        if not self._is_sorted or self._log.pieces() != [self._file]:
            self._rewrite(drop_failed=False)
        said = f"JSON has no NaN or infinity, so such values were written as null: {self._not_finite:,}"
        return [said] if self._not_finite else []

    def _json_values(self, column: pa.ChunkedArray) -> list[Any]:
        if column.type == JSON:
            return [text and self._fragment(text) for text in column.to_pylist()]
        is_vectors = pa.types.is_list(column.type) and pa.types.is_floating(column.type.value_type)
        return list(column.to_numpy() if is_vectors else column.to_pylist())

    def _fragment(self, text: str) -> orjson.Fragment:
        if self._is_strict and ("NaN" in text or "Infinity" in text):
            return orjson.Fragment(exact_json(json.loads(text, parse_constant=self._count_not_finite)))
        return orjson.Fragment(text)

    def _count_not_finite(self, _: str) -> None:
        self._not_finite += 1

    def _follow(self, key: tuple[Any, ...]) -> None:
        self._is_sorted, self._last_key = self._is_sorted and self._last_key < key, key

    @contextmanager
    def _joined(self) -> Iterator[BinaryIO]:
        """Every line so far, in a local file."""
        pieces = self._log.pieces()
        is_whole = self._file.is_local and pieces == [self._file]
        with self._file.open() if is_whole else tempfile.TemporaryFile() as joined:
            for piece in () if is_whole else pieces:
                with piece.open() as file:
                    shutil.copyfileobj(file, joined)
                joined.write(b"\n")
            joined.seek(0)
            yield joined

    def _tables(self, file: BinaryIO, schema: pa.Schema) -> Iterator[tuple[pa.Table, list[int]]]:
        """The whole lines, and where each starts, counting from 1."""
        is_exact = any(field.type == JSON and field.name != "error" for field in schema)
        names, key = schema.names, itemgetter("source", "row", *self.origin.samples)
        self._last_key, self._is_sorted, start = (), True, 1
        while lines := file.readlines(_READ_BYTES):
            rows = {}
            for line in lines:
                if record := _record(line):  # in which long integers are rounded
                    rows[start] = tuple(map((json.loads(line) if is_exact else record).get, names))
                    self._follow(key(record))
                else:
                    self._is_sorted &= line == b"\n" and not self._log.appends
                start += len(line)
            if columns := list(map(from_json_values, zip(*rows.values(), strict=True), schema.types)):
                yield pa.table(columns, schema=schema), list(rows)

    def _rewrite(self, drop_failed: bool) -> None:
        segments, starts = self._log.segments(), ByRow(np.int64, self.origin.samples)
        publish = self._publish if self._log.appends else None
        with self._joined() as old, self._file.replacing(self.state, publish=publish) as new:
            for table, own in self._tables(old, starts.key.append(pa.field("error", JSON))):
                starts.add(table, np.where(table["error"].is_null(), own, 0) if drop_failed else own)
            for start in starts:
                old.seek(start - 1)
                new.write(old.readline())
        for segment in segments:
            segment.remove()

    def _publish(self, draft: Location, file: Location) -> None:
        """By way of a segment, so that the rows outlive a kill while they are copied into the file."""
        segment = self._log.new_segment()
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
