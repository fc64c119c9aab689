"""The bytes of files, in storage that all gateways share. Paths are made of our own ids alone. Blocking."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, cast

from stokehold.bulk.places import Location
from stokehold_core.jobs.errors import InvalidRequest

CHUNK_BYTES = 2**20

_OUR_NAME = re.compile(r"(?P<id>(file-|batch_)(?P<microseconds>[0-9a-f]{14})[0-9a-f]{16})(\.jsonl)?")


class Storage:
    """Holds FILE_ID.jsonl for each file, and a folder BATCH_ID for the rows of each running batch."""

    def __init__(self, url: str) -> None:
        try:
            # Other gateways write here too, so a remembered listing would be wrong.
            self._root = Location.at(url, use_listings_cache=False)
        except InvalidRequest as error:
            raise InvalidRequest(f"[files] url cannot be used: {error}") from None
        self._url = self._root.path if self._root.is_local else url.rstrip("/")

    def place(self, id: str) -> Location:
        return self._root / _name(id)

    def url(self, id: str) -> str:
        return f"{self._url}/{_name(id)}"

    def results_url(self, batch_id: str) -> str:
        return f"{self.url(batch_id)}/results.jsonl"

    def read_results(self, batch_id: str) -> BinaryIO:
        # Buffered, since a remote file's own search for the end of a line copies a whole block each time.
        file = cast("io.RawIOBase", (self.place(batch_id) / "results.jsonl").open())
        return io.BufferedReader(file, CHUNK_BYTES)

    def create(self, id: str) -> BinaryIO:
        if self._root.is_local:
            os.makedirs(self._root.path, mode=0o700, exist_ok=True)
        return self.place(id).open("wb")

    def finish(self, file: BinaryIO) -> None:
        """Close a new file. It then outlasts a power cut, as its record in Redis does."""
        if self._root.is_local:
            file.flush()
            os.fsync(file.fileno())
        file.close()

    def remove(self, id: str) -> None:
        with suppress(FileNotFoundError):
            self._root.fs.rm(self.place(id).path, recursive=True)

    def made_before(self, time: float) -> list[str]:
        """The ids here that are older. Whatever else the folder holds is not ours."""
        names = (_OUR_NAME.fullmatch(child.name) for child in self._root.children())
        return [name["id"] for name in names if name and int(name["microseconds"], 16) / 1e6 < time]


def _name(id: str) -> str:
    return f"{id}.jsonl" if id.startswith("file-") else id


def chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
