"""Which files an input names. Each file that is found is either read, or left out with a reason."""

import glob
import os
import posixpath
import re
import weakref
import zipfile
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any

import orjson
from fsspec.utils import glob_translate

from stokehold.bulk.places import Location
from stokehold.bulk.sources.file import File, Reading, ending, open_unchanged
from stokehold.bulk.sources.formats import NO_FORMAT, TABLES, format_of, kind_of, why_left_out
from stokehold.bulk.sources.reader import explaining
from stokehold_core.jobs.errors import InvalidRequest

_STAMPS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "last_modified", "created")
_HIDDEN = "its name starts with . or _"
_ZIP_ENCRYPTED = 0x1  # a flag of a member


class Listing:
    def __init__(self, input: Location, reading: Reading) -> None:
        self._input, self._fs, self._reading = input, input.fs, reading
        self._open_archive = lru_cache(1)(_open_archive)  # its members are read one after another
        self.left_out: dict[str, str] = {}  # the reasons, by name
        self.root = input.path  # the folder that names start from
        if self._fs.isfile(input.path):
            self.root = posixpath.dirname(str(input))
            files = self._named_file()
        elif self._fs.isdir(input.path):
            files = self._files_among(self._walk([input.path]))
        elif glob.has_magic(input.path):
            while glob.has_magic(self.root):
                self.root = posixpath.dirname(self.root)
            files = self._files_among(self._glob(input.path))
        elif self._fs.exists(input.path):
            raise InvalidRequest(
                f"{input} is a pipe or a device, which cannot be read twice: save it as a file"
            )
        else:
            raise InvalidRequest(f"{input} does not exist")
        self.files = sorted(files, key=lambda file: file.name)
        if not self.files:
            examples = "".join(f"; {name}: {reason}" for name, reason in sorted(self.left_out.items())[:3])
            raise InvalidRequest(f"{input} has no files that this run reads{examples}")
        [(name, count)] = Counter(file.name for file in self.files).most_common(1)
        if count > 1:
            raise InvalidRequest(f"{input} has {count} files called {name}: rename all but one")

    def _named_file(self) -> list[File]:
        file = self._file(self._input.path, self._fs.info(self._input.path))
        if ending(file.name) == ".zip":
            return self._members(file)
        if format := file.format or self._reading.format:
            return [replace(file, format=format)]
        reason = why_left_out(file.name, self._reading)
        advice = f"; give one of: {', '.join(TABLES)}" if reason == NO_FORMAT else ""
        raise InvalidRequest(f"{file.name}: {reason}{advice}")

    def _files_among(self, entries: Iterator[tuple[str, dict[str, Any]]]) -> list[File]:
        files, found = [], dict(entries)
        is_shard = self._saved_datasets(found)
        for path, info in found.items():
            file = self._file(path, info)
            if hidden := _hidden_part(file.name):
                self.left_out[hidden] = _HIDDEN
            elif is_shard.get(path):
                files.append(replace(file, format="arrow"))
            elif path in is_shard:
                self.left_out[file.name] = "it is a saved dataset's own record or cache"
            elif not file.format:
                self.left_out[file.name] = why_left_out(file.name, self._reading)
            elif info["type"] == "other":
                self.left_out[file.name] = "it is a pipe or a device"
            else:
                files += self._members(file) if ending(file.name) == ".zip" else [file]
        return files

    def _saved_datasets(self, found: dict[str, Any]) -> dict[str, bool]:
        """The files that Hugging Face's `save_to_disk` wrote, each with whether it holds rows."""
        if kind_of(self._reading) not in (None, "arrow"):
            return {}
        is_shard: dict[str, bool] = {}
        for state in (path for path in found if path.endswith("/state.json")):
            folder = posixpath.dirname(state)
            if f"{folder}/dataset_info.json" not in found:
                continue
            try:
                listed = orjson.loads(Location(self._fs, state).read() or b"")["_data_files"]
                shards = {f"{folder}/{file['filename']}" for file in listed}
            except (ValueError, KeyError, TypeError):  # some other state.json
                continue
            if lost := shards - found.keys():
                raise InvalidRequest(f"the saved dataset lacks its file {self._name(min(lost))}")
            is_shard |= {path: path in shards for path in found if posixpath.dirname(path) == folder}
            is_shard[f"{posixpath.dirname(folder)}/dataset_dict.json"] = False
        return is_shard

    def _file(self, path: str, info: dict[str, Any]) -> File:
        name = self._name(path)
        format = format_of(name, self._reading) or ""
        stamp = next((str(info[key]) for key in _STAMPS if info.get(key)), "")
        return File(Location(self._fs, path), name, format, self._reading, info.get("size") or 0, stamp)

    def _name(self, path: str) -> str:
        name = str(Location(self._fs, path)).removeprefix(self.root).lstrip("/")
        return name.encode(errors="backslashreplace").decode()

    def _glob(self, pattern: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The files that match, and the files in the folders that match."""
        try:
            matches = re.compile(glob_translate(pattern)).match
        except ValueError as error:
            raise InvalidRequest(f"{pattern}: {error}") from None
        # Neither library's ** is safe with linked folders, so that part of the pattern is walked here.
        start = "/".join(takewhile(lambda part: part != "**", pattern.split("/")))
        if self._input.is_local:
            found = {path: self._followed(path) for path in glob.glob(start, include_hidden=True)}
        else:
            found = self._fs.glob(start, detail=True)
        folders = [path for path, info in found.items() if info["type"] == "directory"]
        yield from (
            (path, info) for path, info in found.items() if info["type"] != "directory" and matches(path)
        )
        for path, info in self._walk(sorted(folders)):
            if matches(path) or any(matches(str(parent)) for parent in PurePosixPath(path).parents):
                yield path, info

    def _walk(self, folders: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Every file under these folders, with what its file system says of it."""
        if not self._input.is_local:
            for folder in folders:
                found = self._fs.find(folder, detail=True)
                yield from ((path, info) for path, info in found.items() if info["type"] != "directory")
            return
        # fsspec's own walk skips linked and unreadable folders without a word.
        pending = deque(sorted(folders, key=os.path.islink))
        first_names: dict[str, str] = {}  # by real path
        while pending:
            folder = pending.popleft()
            name = self._name(folder)
            if hidden := _hidden_part(name):
                self.left_out[hidden] = _HIDDEN
            elif (first := first_names.setdefault(os.path.realpath(folder), name)) != name:
                self.left_out[name] = f"it is the same folder as {first or 'the input'}"
            else:
                for info in sorted(self._fs.ls(folder, detail=True), key=lambda info: str(info["name"])):
                    if info["type"] == "directory":
                        pending.appendleft(info["name"])
                    elif info["islink"] and os.path.isdir(info["name"]):
                        pending.append(info["name"])  # last, so that a folder is read under its own name
                    else:
                        yield info["name"], self._followed(info["name"]) if info["islink"] else info

    def _followed(self, path: str) -> dict[str, Any]:
        """A broken link passes for a file, which is refused if the run comes to read it."""
        return self._fs.info(path) if os.path.exists(path) else {"type": "file"}

    def _members(self, archive: File) -> list[File]:
        """A zip archive is a folder. If it holds one file, that file goes by the archive's name."""
        opened = partial(self._open_archive, archive.place, archive.stamp)
        with explaining(archive.name):
            members = [info for info in opened().infolist() if not info.is_dir()]
        archive.check_unpacked(sum(info.file_size for info in members))
        if any(info.flag_bits & _ZIP_ENCRYPTED for info in members):
            raise InvalidRequest(f"{archive.name} has a password: unpack it, and run its files")
        visible = [info for info in members if not _hidden_part(info.filename)]
        files = []
        for info in members:
            name, format = f"{archive.name}/{info.filename}", format_of(info.filename, self._reading) or ""
            file = replace(archive, member=info, archive=opened)
            if visible == [info] and (archive.format or format):
                files.append(replace(file, format=archive.format or format))
            elif hidden := _hidden_part(info.filename):
                self.left_out[f"{archive.name}/{hidden}"] = _HIDDEN
            elif ending(name) == ".zip":
                self.left_out[name] = NO_FORMAT
            elif not format:
                self.left_out[name] = why_left_out(name, self._reading)
            else:
                files.append(replace(file, name=name, format=format, size=info.compress_size))
        if not members:
            self.left_out[archive.name] = "it holds no files"
        return files


def _open_archive(place: Location, stamp: str) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(stored := open_unchanged(place, stamp))
    weakref.finalize(archive, stored.close)
    return archive


def _hidden_part(name: str) -> str | None:
    """The name as far as its first hidden file or folder. As in Spark, the partition _id=1 is not hidden."""
    parts = PurePosixPath(name).parts
    for count, part in enumerate(parts, 1):
        is_partition = "=" in part
        if part.startswith(".") or (part.startswith("_") and not is_partition):
            return "/".join(parts[:count])
    return None
