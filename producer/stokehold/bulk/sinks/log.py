"""Bytes that are only ever added to."""

import os
import secrets

from stokehold.bulk.places import Location

_SEGMENT_BYTES = 2**25


class Log:
    """Object stores cannot append, and a runner with no lock must not.

    There, `commit` puts the new bytes in a file of their own, a segment, in `folder`.
    """

    def __init__(self, file: Location, folder: Location, *, locked: bool = True) -> None:
        self._file, self._folder, self.appends = file, folder, locked and file.is_local
        self._unsaved = bytearray()

    @property
    def is_full(self) -> bool:
        return len(self._unsaved) >= _SEGMENT_BYTES

    def add(self, data: bytes) -> None:
        if not self.appends:
            self._unsaved += data
            return
        size = os.path.getsize(self._file.path) if self._file.exists() else 0
        try:
            with self._file.open("ab") as file:
                file.write(data)
        except OSError:
            if self._file.exists():
                os.truncate(self._file.path, size)
            raise

    def commit(self) -> None:
        if self.appends and self._file.exists():
            self._file.sync()
        elif self._unsaved:
            with self.new_segment().replacing(self._folder) as file:
                file.write(bytes(self._unsaved))
            self._unsaved.clear()

    def new_segment(self) -> Location:
        return self._folder / f"{secrets.token_hex(8)}.segment"

    def segments(self) -> list[Location]:
        return [child for child in self._folder.children() if child.name.endswith(".segment")]

    def remove_segments(self) -> None:
        for segment in self.segments():
            segment.remove()

    def pieces(self) -> list[Location]:
        segments = self.segments()  # first, since another runner may be merging them into the file
        return [self._file, *segments] if self._file.exists() else segments
