"""Chooses the order in which a step's rows are sent."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from stokehold.bulk.sending.prefixes import Repeats
from stokehold.bulk.sending.rows import Rows, Work, gathered
from stokehold.bulk.sending.sender import Sender
from stokehold.bulk.sending.sorting import DiskSort, sort_in_memory
from stokehold_core.jobs.errors import StokeholdError

MEMORY_ROWS, MEMORY_BYTES = 2**15, 2**26  # the most that are sorted without a disk

_SLICE_ROWS = 64  # given at a time in the input's order, so that few are past recall when sorting begins

ReadAgain = Callable[[], Iterable[Rows]]


class Planner:
    """Sends rows in the input's order until sorting them proves worth it, and then sorts the rest.

    It takes them `gather` at a time. `window` limits how many are sorted together; 0 sorts none. With
    `read_again` there is no limit, and a second thread looks through the input while the first rows run.
    """

    def __init__(
        self,
        sender: Sender,
        scratch: Callable[[], TemporaryDirectory[str]],
        gather: int,
        window: int,
        read_again: ReadAgain | None,
    ) -> None:
        self._sender, self._scratch, self._read_again = sender, scratch, read_again
        self._window = None if read_again else window
        self._gather, self._repeats = gather, Repeats()
        self._looking: Future[None] | None = None

    def order(self, pieces: Iterator[Rows], work: Work) -> Iterator[Rows]:
        pieces = gathered(pieces, self._gather)
        if self._window == 0:
            yield from pieces
            return
        unsent = yield from self._as_they_come(pieces)
        for window in _windows(chain(unsent, pieces), self._window):
            yield from self._sorted(window, work)

    def _as_they_come(self, pieces: Iterator[Rows]) -> Generator[Rows, None, list[Rows]]:
        """Returns the rows that it has read and not given."""
        for rows in pieces:
            if not rows.are_prompts:
                yield rows
                continue
            if self._looking is None:
                self._repeats.add(rows)
            for start in range(0, len(rows), _SLICE_ROWS):
                if self._repeats.are_worth_sorting:
                    return [rows[start:]]
                if self._read_again and self._looking is None:
                    self._start_looking_ahead(self._read_again)
                yield rows[start : start + _SLICE_ROWS]
        return []

    def _start_looking_ahead(self, read_again: ReadAgain) -> None:
        began, self._repeats = time.monotonic(), Repeats()
        thread = ThreadPoolExecutor(1, "stokehold-look-ahead")
        # Its errors are left in the future: the run's own reading meets them too, and reports them.
        looking = self._looking = thread.submit(self._look_ahead, read_again)
        thread.shutdown(wait=False)
        # A row that is sent early cannot join its group, so few go at first.
        self._sender.window.most_depth = lambda: math.inf if looking.done() else 1 + time.monotonic() - began

    def _look_ahead(self, read_again: ReadAgain) -> None:
        for rows in read_again():
            self._sender.check_running()
            if rows.are_prompts:
                self._repeats.add(rows)
            if self._repeats.are_worth_sorting:
                return

    def _sorted(self, pieces: Iterator[Rows], work: Work) -> Iterator[Rows]:
        held: list[Rows] = []
        count = size = 0
        for rows in pieces:
            if not rows.are_prompts:
                yield rows
                continue
            held.append(rows)
            count, size = count + len(rows), size + rows.nbytes
            if count >= MEMORY_ROWS or size >= MEMORY_BYTES:
                emptying = (held.pop(0) for _ in range(len(held)))
                yield from self._sorted_on_disk(chain(emptying, pieces), work)
        yield from sort_in_memory(held)

    def _sorted_on_disk(self, pieces: Iterator[Rows], work: Work) -> Iterator[Rows]:
        self._sender.waiting = "sorting the rows by their prefixes"
        try:
            with self._scratch() as folder:
                sort = DiskSort(Path(folder), work)
                for rows in pieces:
                    self._sender.check_running()
                    if rows.are_prompts:
                        sort.add(rows)
                    else:
                        yield rows
                sort.sort()
                self._sender.waiting = None
                yield from sort.read()
        except OSError as error:
            raise StokeholdError(
                f"cannot sort the rows by their prefixes: {error.strerror or error}; free some disk space, "
                "or give a group window, to sort fewer at a time. The run then resumes"
            ) from error


def _windows(pieces: Iterator[Rows], size: int | None) -> Iterator[Iterator[Rows]]:
    """Each run of `size` rows, or all as one."""
    if size is None:
        return iter([pieces])
    return (map(itemgetter(1), members) for _, members in groupby(_numbered(pieces, size), itemgetter(0)))


def _numbered(pieces: Iterator[Rows], size: int) -> Iterator[tuple[int, Rows]]:
    count = 0
    for rows in pieces:
        while len(rows):
            number, taken = divmod(count, size)
            piece, rows = rows[: size - taken], rows[size - taken :]
            count += len(piece)
            yield number, piece
