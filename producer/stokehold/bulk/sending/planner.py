"""Chooses the order in which a step's rows are sent."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

from more_itertools import peekable

from stokehold.bulk.cells import BATCH_BYTES
from stokehold.bulk.sending.prefixes import Repeats
from stokehold.bulk.sending.rows import Rows, joined
from stokehold.bulk.sending.sorting import Pack, Unpack, sort_in_memory, sort_on_disk
from stokehold_core.jobs.errors import StokeholdError

MEMORY_ROWS, MEMORY_BYTES = 2**15, 2**26  # the most that are sorted without a disk

_SLICE_ROWS = 64  # given at a time in the input's order, so that few are past recall when sorting begins


@dataclass
class Planner:
    """Sends rows in the input's order until sorting them proves worth it, and then sorts the rest."""

    scratch: Callable[[], TemporaryDirectory[str]] = TemporaryDirectory
    gather: int = 1  # rows, so that those of small files, or the scattered changes of an update, share tasks
    window: int = 0  # the most rows that are sorted together
    read_again: Callable[[], Iterable[Rows]] | None = None  # to look ahead in; lifts the window's limit
    is_looking_ahead: bool = False
    is_sorting_on_disk: bool = False
    _repeats: Repeats = field(default_factory=Repeats)

    def order(self, given: Iterator[Rows], pack: Pack, unpack: Unpack) -> Iterator[Rows]:
        pieces = peekable(gathered(given, self.gather))
        window = sys.maxsize if self.read_again else self.window
        yield from self._until_worth_sorting(pieces) if window else pieces
        while pieces:
            yield from self._sorted(_first(pieces, window), pack, unpack)

    def _until_worth_sorting(self, pieces: "peekable[Rows]") -> Iterator[Rows]:
        search = None
        for rows in pieces:
            if not rows.are_prompts:
                yield rows
                continue
            if not search:
                self._repeats.add(rows)
            if self.read_again and not (search or self._repeats.are_worth_sorting):
                self._repeats, self.is_looking_ahead = Repeats(), True
                search = Thread(target=self._look_ahead, args=[self.read_again], name="stokehold-look-ahead")
                search.start()
            for start in range(0, len(rows), _SLICE_ROWS):
                if self._repeats.are_worth_sorting:
                    return pieces.prepend(rows[start:])
                yield rows[start : start + _SLICE_ROWS]

    def _look_ahead(self, read_again: Callable[[], Iterable[Rows]]) -> None:
        """On a thread, so that an input with nothing shared starts at once, and never waits for this."""
        with suppress(Exception):  # the run's own reading meets it too, and reports it
            for rows in (rows for rows in read_again() if rows.are_prompts):
                self._repeats.add(rows)
                if self._repeats.are_worth_sorting:
                    break
        self.is_looking_ahead = False

    def _sorted(self, pieces: Iterator[Rows], pack: Pack, unpack: Unpack) -> Iterator[Rows]:
        held, is_all = _take(pieces, MEMORY_ROWS, MEMORY_BYTES)
        if is_all:
            yield from sort_in_memory(held)
            return
        self.is_sorting_on_disk, emptying = True, (held.pop(0) for _ in range(len(held)))
        try:
            with self.scratch() as folder:
                for rows in sort_on_disk(chain(emptying, pieces), Path(folder), pack, unpack):
                    self.is_sorting_on_disk = False
                    yield rows
        except OSError as error:
            raise StokeholdError(
                f"cannot sort the rows by their prefixes: {error.strerror or error}; free some disk space, "
                "or give a group window, to sort fewer at a time. The run then resumes"
            ) from error


def _take(pieces: Iterator[Rows], enough_rows: int, enough_bytes: int) -> tuple[list[Rows], bool]:
    """The next pieces, and whether they ran out first."""
    held, count, size = [], 0, 0
    for rows in pieces:
        held.append(rows)
        count, size = count + len(rows), size + rows.nbytes
        if count >= enough_rows or size >= enough_bytes:
            return held, False
    return held, True


def gathered(pieces: Iterator[Rows], enough_rows: int) -> Iterator[Rows]:
    while held := _take(pieces, enough_rows, BATCH_BYTES)[0]:
        yield from joined(held)


def _first(pieces: "peekable[Rows]", count: int) -> Iterator[Rows]:
    while count and (rows := next(pieces, None)):
        if len(rows) > count:
            pieces.prepend(rows[count:])
        yield rows[:count]
        count -= min(count, len(rows))
