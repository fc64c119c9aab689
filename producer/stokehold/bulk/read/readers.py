"""What every reader gives, and the reader of data in memory. A row that cannot be read keeps its place."""

import errno
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from stokehold.bulk.read.chunks import CHUNK_ROWS, Chunk, spellings_of
from stokehold.bulk.read.row_sizes import cuts, row_bytes
from stokehold.bulk.read.sources import InputChanged, zstd
from stokehold_core.jobs.errors import InvalidRequest

_DAMAGE = (
    OSError,
    EOFError,
    pa.ArrowException,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
)
# Of data in memory. It is high because a checkpoint knows such data by its chunks, which had no such bound.
_DATA_CHUNK_BYTES = 2**27


class Reader:
    name: str
    columns: list[str]  # empty if there are no rows to tell by
    schema: pa.Schema | None = None  # None for records, whose types are in their values
    rows: int | None = None  # where that is known ahead

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        """At least these columns, as far as the input has them."""
        raise NotImplementedError

    def preview(self, columns: list[str]) -> Iterator[Chunk]:
        """Rows to learn the columns' types from, before the run."""
        return self.chunks(columns)

    def notes(self) -> list[str]:
        """What the user should know of the reading so far, such as lines that are not rows."""
        return []


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns the errors of libraries into a refusal that says what to do."""
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise _refusal(name, error, "check that it is there, and that this user may read it") from None
    except UnicodeError as error:
        raise _refusal(name, error, "save the file as UTF-8, or name its encoding") from None
    except NotImplementedError as error:  # a rare compression or type
        raise _refusal(name, error, "save it again in a more common form") from None
    except _DAMAGE as error:
        if getattr(error, "errno", None) == errno.EBUSY:  # s3fs, for an object that has been replaced
            raise InputChanged(name) from None
        raise _refusal(name, error, "check that it is whole, and of the kind that its ending says") from None


def _refusal(name: str, error: Exception, advice: str) -> InvalidRequest:
    return InvalidRequest(f"{name} cannot be read: {advice} ({str(error).strip()[:300]})")


class DataReader(Reader):
    """Arrow data, or any iterable of records or inputs. It can be read once."""

    name = "<data>"

    def __init__(self, data: Any) -> None:
        self.rows = len(data) if hasattr(data, "__len__") else None
        if (batches := _as_arrow(data)) is not None:
            self.schema = batches.schema
            chunks = _arrow_chunks(batches)
        elif isinstance(data, Iterable) and not isinstance(data, bytes | Mapping):
            items = iter(data)
            head = list(islice(items, 1))
            if head and isinstance(head[0], pa.RecordBatch | pa.Table):
                self.schema, self.rows = head[0].schema, None
            chunks = (_record_chunks if self.schema is None else _arrow_chunks)(chain(head, items))
        else:
            raise InvalidRequest(
                f"input must be a path, Arrow data or an iterable, not {type(data).__name__}"
            )
        self.first = next(chunks, Chunk([]))
        self.columns = self.first.columns if self.schema is None else self.schema.names
        self._rest = chunks

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        for chunk in chain([self.first] if len(self.first) else [], self._rest):
            if isinstance(chunk.data, list):
                yield chunk
            else:
                sizes = row_bytes(
                    chunk.data.select(list(map(self.columns.index, spellings_of(columns, self.columns))))
                )
                yield from (Chunk(chunk.data[rows]) for rows in cuts(sizes, _DATA_CHUNK_BYTES))

    def preview(self, columns: list[str]) -> Iterator[Chunk]:
        """The first chunk stands for the rest."""
        yield self.first


def _as_arrow(data: Any) -> Any:
    if hasattr(data, "scanner"):  # a pyarrow Dataset
        return data.scanner().to_reader()
    if isinstance(data, pa.Array | pa.ChunkedArray):
        data = pa.table({"text": data})
    is_table = hasattr(data, "columns") or hasattr(data, "schema")  # a series is read as an iterable
    if not (is_table and hasattr(data, "__arrow_c_stream__")):
        return None
    try:
        return pa.RecordBatchReader.from_stream(data)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise _refusal("the table", error, "give each column one type, or pass its rows as dicts") from None


def _arrow_chunks(pieces: Iterable[Any]) -> Iterator[Chunk]:
    for piece in pieces:
        yield from (Chunk(batch) for batch in pa.table(piece).to_batches(CHUNK_ROWS) if len(batch))


def _record_chunks(items: Iterator[Any]) -> Iterator[Chunk]:
    records: list[dict[str, Any]] = []
    size = 0
    for item in items:
        records.append(dict(item) if isinstance(item, Mapping) else {"text": item})
        size += sum(len(value) for value in records[-1].values() if isinstance(value, str | bytes))
        if len(records) == CHUNK_ROWS or size > _DATA_CHUNK_BYTES:
            yield Chunk(records)
            records, size = [], 0
    if records:
        yield Chunk(records)
