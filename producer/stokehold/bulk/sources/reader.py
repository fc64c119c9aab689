"""What reads one file, and how a library's error reaches the user."""

import errno
import signal
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from lzma import LZMAError
from typing import Any

import pyarrow as pa

from stokehold.bulk.cells import Cells, spellings_of
from stokehold.bulk.child import ChildEnded, Children
from stokehold.bulk.sources.file import File, InputChanged, zstd
from stokehold.bulk.sources.isolated import UnreadableFile, extract
from stokehold_core.jobs.errors import InvalidRequest

MAX_FILE_BYTES = 2**28  # of a file that is read whole

_DAMAGE = (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error, LZMAError, zstd.ZstdError)
_ADVICE: dict[type[Exception], str] = {
    FileNotFoundError: "check that it is there",
    PermissionError: "check that this user may read it",
    UnicodeError: "save the file as UTF-8, or name its encoding",
    NotImplementedError: "save it again in a more common form",  # a rare compression or type
    **dict.fromkeys(_DAMAGE, "check that it is whole, and of the kind that its ending says"),
}
_extractors = Children(extract, seconds=120, memory_bytes=2**31)


class Reader:
    schema: pa.Schema | None = None  # None for records, whose types are in their values
    rows: int | None = None  # where that is known ahead
    fault: str | None = None  # why the file could not be opened

    def __init__(self, file: File) -> None:
        self.file, self.name = file, file.name
        self.notes: dict[str, str] = {}  # for the user; by subject, since a file may be read more than once
        self.partitions: dict[str, Any] = {}  # the columns that its folders give, with their values
        self.columns = self.schema.names if self.schema else []  # none if there are no rows to tell by
        try:
            with explaining(self.name):
                self.open()
        except UnreadableFile as error:
            self.fault, self.columns, self.rows = str(error), [], 1

    def open(self) -> None:
        """Finds the columns, unless every file of its kind has the same."""

    def read(self, columns: list[str]) -> Iterator[Cells]:
        """At least these columns, as far as the file has them."""
        raise NotImplementedError

    def cells(self, columns: list[str]) -> Iterator[Cells]:
        """One failed row stands for whatever of the file cannot be read."""
        try:
            if self.fault:
                raise UnreadableFile(self.fault)
            with explaining(self.name):
                yield from map(self._with_partitions, self.read(columns))
        except UnreadableFile as error:
            yield self._with_partitions(Cells([{}], {0: str(error)}))

    def _with_partitions(self, cells: Cells) -> Cells:
        return cells.with_columns({name: [value] * len(cells) for name, value in self.partitions.items()})

    def positions(self, columns: list[str]) -> list[int]:
        """Of those that it has. With none, the first stands in, so that its rows can be counted."""
        return sorted(map(self.columns.index, spellings_of(columns, self.columns))) or [0]

    def content(self, limit: int | None = None) -> bytes:
        limit = limit or MAX_FILE_BYTES
        with explaining("it", UnreadableFile), self.file.open() as stream:
            content = stream.read(limit + 1)
        if len(content) > limit:
            raise UnreadableFile(f"it is over the limit of {limit >> 20} MiB: split it")
        if not content:
            raise UnreadableFile("it is empty")
        return content


def extracted(action: str, content: bytes, **arguments: Any) -> Any:
    """What that function of the package `isolated` returns."""
    try:
        reply = _extractors.call(content, action=action, **arguments)
    except ChildEnded as ended:
        if ended.args[0] == -signal.SIGALRM:
            raise UnreadableFile(f"reading it took over the limit of {_extractors.seconds} seconds") from None
        memory = f"the limit of {_extractors.memory_bytes >> 20:,} MiB of memory"
        raise UnreadableFile(f"it crashed the library that reads it, or needs over {memory}") from None
    if "error" in reply:
        raise UnreadableFile(reply["error"])
    return reply["value"]


@contextmanager
def explaining(name: str, fault: type[Exception] = InvalidRequest) -> Iterator[None]:
    """Turns a library's error into a `fault` that says what to do."""
    try:
        yield
    except tuple(_ADVICE) as error:
        if getattr(error, "errno", None) == errno.EBUSY:  # s3fs, for an object that has been replaced
            raise InputChanged(name) from None
        advice = next(advice for kind, advice in _ADVICE.items() if isinstance(error, kind))
        raise fault(f"{name} cannot be read: {advice} ({str(error).strip()[:300]})") from None
