"""One file of an input: how it is opened, and whether it has changed."""

import bz2
import copy
import gzip
import hashlib
import io
import lzma
import os
import posixpath
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from stokehold.bulk.cells import fold, not_text
from stokehold.bulk.places import Location
from stokehold_core.jobs.errors import InvalidRequest

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_HASHED_BYTES = 2**26  # a larger input is known by its files' sizes and times, to spare a second reading
_LARGEST_WINDOW: Any = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

# A file may unpack to this many times its size, or to this many bytes if that is more.
_MAX_EXPANSION, _ALWAYS_UNPACKED_BYTES = 10_000, 2**26

CODECS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(zstd.open, options=_LARGEST_WINDOW),
    ".zstd": partial(zstd.open, options=_LARGEST_WINDOW),
    ".lz4": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "lz4")),
    ".br": lambda stream: io.BufferedReader(pa.CompressedInputStream(stream, "brotli")),
}


@dataclass(frozen=True)
class Reading:
    """How to read an input. `stokehold run --help` describes the options of these names."""

    format: str | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"
    documents: bool = False
    images: bool = False
    scenes: bool = False  # the images are GeoTIFFs
    audio: bool = False
    image_column: str | None = None
    named: tuple[str, ...] = ()  # the columns that the user named; no other partition becomes a column
    usual: tuple[str, ...] = ()  # the columns that are tried for the input, if the user named none
    fits: Callable[[list[str]], bool] = bool  # whether a sheet with these columns has the input


def ending(name: str) -> str:
    return posixpath.splitext(name.lower())[1]


def inner_ending(name: str) -> str:
    """That of a.csv.gz is .csv."""
    return ending(posixpath.splitext(name)[0] if ending(name) in (*CODECS, ".zip") else name)


class InputChanged(InvalidRequest):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} changed during the run: update the output, or overwrite it")


class _UnchangedFile(io.FileIO):
    """Gives no byte that was saved after the file was listed, so that two versions never mix."""

    def __init__(self, path: str, stamp: str) -> None:
        super().__init__(path)
        self._stamp = stamp

    def readinto(self, buffer: Any) -> int | None:
        count = super().readinto(buffer)
        saved = os.fstat(self.fileno()).st_mtime
        if saved and self._stamp not in ("", str(saved)):  # a file that has no such time is stamped otherwise
            raise InputChanged(os.path.basename(self.name))
        return count

    readall = io.RawIOBase.readall  # FileIO's own would not go through readinto


def open_unchanged(place: Location, stamp: str) -> IO[bytes]:
    if place.is_local:
        return io.BufferedReader(_UnchangedFile(place.path, stamp))
    file = place.open()
    # Once it is open, s3fs itself asks for that version in every read.
    if "s3" in place.fs.protocol and stamp not in ("", file.details.get("ETag", stamp)):  # type: ignore[attr-defined]
        file.close()
        raise InputChanged(place.name)
    return file


@dataclass(slots=True)
class File:
    place: Location
    name: str  # its path from the input's folder: the output's `source`
    format: str
    reading: Reading
    size: int = 0  # as stored
    stamp: str = ""  # changes when the stored file does
    member: zipfile.ZipInfo | None = None  # if `place` is a zip archive
    archive: Callable[[], zipfile.ZipFile] | None = None
    _stored: IO[bytes] | None = None

    @property
    def path(self) -> str:
        return f"{self.place}/{self.member.filename}" if self.member else str(self.place)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        decompress = CODECS.get(ending(self.path), nullcontext)
        with self._open_stored() as self._stored, decompress(self._stored) as file:
            try:
                yield file
            except OSError as error:  # Arrow before 27 keeps only the words of our error
                if str(changed := InputChanged(self.place.name)) in str(error):
                    raise changed from None
                raise

    def _open_stored(self) -> IO[bytes]:
        if not (self.archive and self.member):
            return open_unchanged(self.place, self.stamp)
        if self.member.compress_type != zipfile.ZIP_BZIP2:
            return self.archive().open(self.member)
        # zipfile would unpack gigabytes in one read. Its checksum is lost, but bzip2 has its own.
        stored = copy.copy(self.member)
        stored.compress_type, stored.file_size = zipfile.ZIP_STORED, stored.compress_size
        del stored.CRC
        return bz2.open(self.archive().open(stored))

    def text(
        self, length: int, newline: str | None, read: Callable[[Any, int], str] = io.TextIOWrapper.readline
    ) -> Iterator[str]:
        """In pieces of this length at most, which by default end with a line.

        A byte that is not text becomes a lone surrogate, so that it fails only its own row.
        """
        encoding, unpacked = "utf-8-sig" if self.reading.encoding == "utf-8" else self.reading.encoding, 0
        with self.open() as file, io.TextIOWrapper(file, encoding, "surrogateescape", newline) as text:
            while piece := read(text, length):
                yield piece
                if (unpacked := unpacked + len(piece)) > _ALWAYS_UNPACKED_BYTES:
                    self.check_unpacked(unpacked)

    def head(self, length: int = 1024) -> str:
        """Refuses UTF-16 and binary files, which would pass for UTF-8 with NULs."""
        head = next(self.text(length, "", io.TextIOWrapper.read), "")
        if "\0" in head[:8]:
            raise InvalidRequest(f"{self.name}: {not_text(self.reading.encoding)}")
        return head

    def check_unpacked(self, size: int) -> None:
        if size > max(_ALWAYS_UNPACKED_BYTES, _MAX_EXPANSION * self.size):
            limit = f"{_MAX_EXPANSION:,} times its size, which is the limit"
            raise InvalidRequest(f"{self.name} unpacks to over {limit}: save it uncompressed")

    def partitions(self) -> dict[str, str | None]:
        """As in Hive, a folder called lang=en gives the column `lang`. The names are folded."""
        folders = self.path.encode(errors="backslashreplace").decode().split("/")[:-1]
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
        return {fold(key): None if value == _NULL_PARTITION else value for key, value in pairs}

    @property
    def position(self) -> int:
        """How many of its stored bytes have been read."""
        if self._stored is None or self._stored.closed:
            return self.size
        return self.size * self._stored.tell() // max(1, self.member.file_size if self.member else self.size)


def fingerprints(files: list[File]) -> dict[str, str]:
    if sum(file.size for file in files) > _HASHED_BYTES:
        return {file.name: f"{file.size} {file.stamp}" for file in files}
    places = {file.place.path: file.place for file in files}  # an archive is hashed once
    hashes = {path: _hash(place) for path, place in places.items()}
    return {file.name: hashes[file.place.path] for file in files}


def _hash(place: Location) -> str:
    try:
        return hashlib.sha256(place.read() or b"").hexdigest()
    except PermissionError:  # its reader will say so
        return "unreadable"
