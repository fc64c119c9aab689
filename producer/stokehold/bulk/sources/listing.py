"""Which files an input names. Each file that is found is either read, or left out with a reason."""

import glob
import os
import posixpath
import re
import weakref
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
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
_ZIP_ENCRYPTED = 0x1  # a flag of a member

_Found = dict[str, dict[str, Any]]  # what the file system says of each file, by path


class Listing:
    def __init__(self, input: Location, reading: Reading) -> None:
        self._input, self._fs, self._reading = input, input.fs, reading
        self._open_archive = lru_cache(1)(_open_archive)  # its members are read one after another
        self._left_out: dict[str, str] = {}  # the reasons, by name
        self._root = input.path  # the folder that names start from
        if self._fs.isfile(input.path):
            self._root = posixpath.dirname(str(input))
            files = self._named_file()
        elif self._fs.isdir(input.path):
            files = self._files_among(self._walk([input.path]))
        elif glob.has_magic(input.path):
            while glob.has_magic(self._root):
                self._root = posixpath.dirname(self._root)
            files = self._files_among(self._glob(input.path))
        elif self._fs.exists(input.path):
            raise InvalidRequest(f"{input} is a pipe or a device, which cannot be read twice: save it first")
        else:
            raise InvalidRequest(f"{input} does not exist")
        self._files = sorted(files, key=lambda file: file.name)
        for name, count in Counter(file.name for file in self._files).most_common(1):
            if count > 1:
                raise InvalidRequest(f"{input} has {count} files called {name}: rename all but one")

    def files(
        self, is_output: Callable[[Location], bool], output_exists: bool
    ) -> tuple[list[File], dict[str, str]]:
        """The files to read, and why each other is left out. A run's own output is neither."""
        left_out, root = sorted(self._left_out.items()), Location(self._fs, self._root)
        if not self._files:
            examples = "".join(f"; {name}: {reason}" for name, reason in left_out[:3])
            raise InvalidRequest(f"{self._input} has no files that this run reads{examples}")
        files = [file for file in self._files if not is_output(file.place)]
        if is_output(self._input) or not files or (len(files) < len(self._files) and not output_exists):
            raise InvalidRequest(f"the output is, or holds, the input {self._input}: choose another")
        return files, {name: reason for name, reason in left_out if not is_output(root / name)}

    def _named_file(self) -> Iterator[File]:
        file = self._file(self._input.path, self._fs.info(self._input.path))
        if ending(file.name) == ".zip":
            return self._members(file)
        if format := file.format or self._reading.format:
            return iter([replace(file, format=format)])
        reason = why_left_out(file.name, self._reading)
        advice = f"; give one of: {', '.join(TABLES)}" if reason == NO_FORMAT else ""
        raise InvalidRequest(f"{file.name}: {reason}{advice}")

    def _files_among(self, found: _Found) -> Iterator[File]:
        is_shard = self._saved_datasets(found) if kind_of(self._reading) in (None, "arrow") else {}
        for path, info in found.items():
            file = self._file(path, info)
            if self._leaves_hidden(file.name):
                continue
            if is_shard.get(path):
                yield replace(file, format="arrow")
            elif path in is_shard:
                self._left_out[file.name] = "it is a saved dataset's own record or cache"
            elif not file.format:
                self._left_out[file.name] = why_left_out(file.name, self._reading)
            elif info["type"] == "other":
                self._left_out[file.name] = "it is a pipe or a device"
            else:
                yield from self._members(file) if ending(file.name) == ".zip" else [file]

    def _members(self, archive: File) -> Iterator[File]:
        """A zip archive is a folder. If it holds one file, that file goes by the archive's name."""
        opened = partial(self._open_archive, archive.place, archive.stamp)
        with explaining(archive.name):
            members = [info for info in opened().infolist() if not info.is_dir()]
        archive.check_unpacked(sum(info.file_size for info in members))
        if any(info.flag_bits & _ZIP_ENCRYPTED for info in members):
            raise InvalidRequest(f"{archive.name} has a password: unpack it, and run its files")
        if not members:
            self._left_out[archive.name] = "it holds no files"
        visible = [info for info in members if not self._leaves_hidden(info.filename, f"{archive.name}/")]
        for info in visible:
            name, format = f"{archive.name}/{info.filename}", format_of(info.filename, self._reading)
            file = replace(archive, member=info, archive=opened)
            if len(visible) == 1 and (archive.format or format):
                yield replace(file, format=archive.format or format)
            elif ending(name) == ".zip":
                self._left_out[name] = NO_FORMAT
            elif not format:
                self._left_out[name] = why_left_out(name, self._reading)
            else:
                yield replace(file, name=name, format=format, size=info.compress_size)

    def _saved_datasets(self, found: _Found) -> dict[str, bool]:
        """The files that Hugging Face's `save_to_disk` wrote, each with whether it holds rows."""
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

    def _leaves_hidden(self, name: str, inside: str = "") -> bool:
        """Only the first hidden folder is named. As in Spark, the partition _id=1 is not hidden."""
        parts = PurePosixPath(name).parts
        for count, part in enumerate(parts, 1):
            if part.startswith(".") or (part.startswith("_") and "=" not in part):
                self._left_out[inside + "/".join(parts[:count])] = "its name starts with . or _"
                return True
        return False

    def _file(self, path: str, info: dict[str, Any]) -> File:
        place, name, size = Location(self._fs, path), self._name(path), info.get("size") or 0
        stamp = next((str(info[key]) for key in _STAMPS if info.get(key)), "")
        return File(place, name, format_of(name, self._reading), self._reading, size, stamp)

    def _name(self, path: str) -> str:
        name = str(Location(self._fs, path)).removeprefix(self._root).lstrip("/")
        return name.encode(errors="backslashreplace").decode()

    def _glob(self, pattern: str) -> _Found:
        """The files that match, and the files in the folders that match."""
        try:
            matches = re.compile("|".join(map(glob_translate, (pattern, f"{pattern}/**")))).match
        except ValueError as error:
            raise InvalidRequest(f"{pattern}: {error}") from None
        # Neither library's ** is safe with linked folders, so that part of the pattern is walked here.
        start = "/".join(takewhile(lambda part: part != "**", pattern.split("/")))
        if self._input.is_local:
            found = {path: self._followed(path) for path in glob.glob(start, include_hidden=True)}
        else:
            found = self._fs.glob(start, detail=True)
        found |= self._walk(sorted(path for path, info in found.items() if info["type"] == "directory"))
        return {path: info for path, info in found.items() if info["type"] != "directory" and matches(path)}

    def _walk(self, folders: list[str]) -> _Found:
        if not self._input.is_local:
            entries = (entry for folder in folders for entry in self._fs.find(folder, detail=True).items())
            return {path: info for path, info in entries if info["type"] != "directory"}
        # fsspec's own walk skips linked and unreadable folders without a word.
        found, pending = {}, deque(sorted(folders, key=os.path.islink))
        first_names: dict[str, str] = {}  # by real path
        while pending:
            if self._leaves_hidden(name := self._name(folder := pending.popleft())):
                continue
            if (first := first_names.setdefault(os.path.realpath(folder), name)) != name:
                self._left_out[name] = f"it is the same folder as {first or 'the input'}"
                continue
            for info in sorted(self._fs.ls(folder, detail=True), key=lambda info: str(info["name"])):
                if info["type"] == "directory":
                    pending.appendleft(info["name"])
                elif info["islink"] and os.path.isdir(info["name"]):
                    pending.append(info["name"])  # last, so that a folder is read under its own name
                else:
                    found[info["name"]] = self._followed(info["name"]) if info["islink"] else info
        return found

    def _followed(self, path: str) -> dict[str, Any]:
        """A broken link passes for a file, which is refused if the run comes to read it."""
        return self._fs.info(path) if os.path.exists(path) else {"type": "file"}


def _open_archive(place: Location, stamp: str) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(stored := open_unchanged(place, stamp))
    weakref.finalize(archive, stored.close)
    return archive
