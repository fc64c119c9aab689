"""Paths and URLs, on any file system that fsspec knows."""

import builtins
import os
import posixpath
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stokehold_core.jobs.errors import InvalidRequest


@dataclass(frozen=True, slots=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def at(cls, name: str | os.PathLike[str], **options: Any) -> "Location":
        if not os.fspath(name):
            raise InvalidRequest("a path is empty")
        try:
            fs, path = fsspec.core.url_to_fs(os.fspath(name), **options)
        except (ValueError, ImportError) as error:
            raise InvalidRequest(str(error)) from None
        fs.invalidate_cache()  # fsspec would answer from what an earlier run in this process listed
        return cls(fs, os.path.abspath(path) if isinstance(fs, LocalFileSystem) else path.rstrip("/"))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path}/{name}")

    def __str__(self) -> str:
        is_url = "://" in self.path
        return self.path.split("?")[0] if is_url else self.path  # a query may hold a signature

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def holds(self, other: "Location") -> bool:
        """Whether `other` is this place, or lies under it."""
        ours, theirs = (os.path.realpath(p.path) if p.is_local else p.path for p in (self, other))
        return type(self.fs) is type(other.fs) and f"{theirs}/".startswith(f"{ours.rstrip('/')}/")

    def children(self) -> list["Location"]:
        self.fs.invalidate_cache(self.path)
        try:
            return [Location(self.fs, path) for path in sorted(self.fs.ls(self.path, detail=False))]
        except FileNotFoundError:
            return []

    def exists(self) -> bool:
        self.fs.invalidate_cache(self.path)
        return bool(self.fs.exists(self.path))

    def make_folder(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    def open(self, mode: str = "rb") -> BinaryIO:
        open_file = open if self.is_local else self.fs.open
        return cast("BinaryIO", open_file(self.path, mode))

    def read(self) -> bytes | None:
        self.fs.invalidate_cache(self.path)
        try:
            return bytes(self.fs.cat_file(self.path))
        except FileNotFoundError:
            return None

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    def remove_tree(self) -> None:
        if self.is_local:
            shutil.rmtree(self.path, ignore_errors=True)
            return
        self.fs.invalidate_cache()
        for path in self.fs.find(self.path):  # not fsspec's `rm`, which would read the name as a glob
            Location(self.fs, path).remove()

    def sync(self) -> None:
        with self.open() as file:
            os.fsync(file.fileno())

    def publish(self, name: "Location") -> None:
        """Give this finished draft its name, so that it appears whole or not at all."""
        if self.is_local:
            self.sync()
            os.replace(self.path, name.path)
        else:
            self.fs.cp_file(self.path, name.path)
            self.remove()

    @contextmanager
    def replacing(
        self,
        drafts: "Location",
        open_local: Callable[[str, str], Any] = builtins.open,
        publish: Callable[["Location", "Location"], None] | None = None,
    ) -> Iterator[BinaryIO]:
        """The file is written under another name, in the folder `drafts`."""
        draft = drafts / f".{secrets.token_hex(6)}.draft"
        try:
            with (open_local if draft.is_local else draft.fs.open)(draft.path, "wb") as file:
                yield file
            (publish or Location.publish)(draft, self)
        except BaseException:
            with suppress(OSError):
                draft.remove()
            raise
