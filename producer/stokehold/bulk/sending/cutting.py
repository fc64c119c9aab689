"""Cuts rows into tasks. Neighbours that share a prefix go into the same one, and so to the same engine."""

from collections.abc import Callable, Generator, Iterable
from itertools import pairwise

import numpy as np

from stokehold.bulk.sending.prefixes import prefix_hashes, prompts, shared_blocks
from stokehold.bulk.sending.rows import Rows, Target, joined

TASK_BYTES = 2**22
# Rows that no group holds together. A task is tokenised whole before it runs, and Redis syncs it whole.
_POOLING_TASK_BYTES = 2**20

# How many rows a task should hold, and how many it may hold to keep a group together.
TaskSize = Callable[[Target], tuple[int, int]]


def cut_into_tasks(pieces: Iterable[Rows], task_size: TaskSize) -> Generator[Rows, None, None]:
    unsent: dict[Target, Rows] = {}  # the last rows of a piece, whose group may go on in the next
    for rows in pieces:
        if rows.target in unsent:
            [rows] = joined([unsent.pop(rows.target), rows])
        if rest := (yield from _cut(rows, task_size, may_go_on=rows.are_prompts)):
            unsent[rows.target] = rest
    for rows in unsent.values():
        yield from _cut(rows, task_size, may_go_on=False)


def _cut(rows: Rows, task_size: TaskSize, *, may_go_on: bool) -> Generator[Rows, None, Rows]:
    """Returns the rows that it has kept back."""
    start = 0
    while start < len(rows):
        usual, most = task_size(rows.target)
        ahead = rows[start : start + most + 1]
        if may_go_on and len(ahead) <= most and ahead.sizes.sum() < TASK_BYTES:
            break
        size = _first_task(ahead, usual, most)
        yield ahead[:size]
        start += size
    return rows[start:]


def _first_task(rows: Rows, usual: int, most: int) -> int:
    """How many of these rows it takes."""
    most_bytes = TASK_BYTES if rows.are_prompts else _POOLING_TASK_BYTES
    fitting = int(np.searchsorted(np.cumsum(rows.sizes[:most]), most_bytes, "right"))
    longest = max(1, fitting)
    end = min(usual, longest)
    if not rows.are_prompts or _shared_at(rows, range(end, end + 1)) == [0]:
        return end
    # Cut where neighbours share least. Of equal places, take the nearest to the usual size.
    places = range((end + 1) // 2, longest + 1)
    shared = dict(zip(places, _shared_at(rows, places), strict=True))
    return min(places, key=lambda place: (shared[place], abs(place - end)))


def _shared_at(rows: Rows, places: range) -> list[int]:
    """For each place, the blocks that its row shares with the one before. Past the last row, none."""
    hashes = [prefix_hashes(prompt) for prompt in prompts(rows[places.start - 1 : places.stop])]
    return [shared_blocks(*pair) for pair in pairwise([*hashes, []])][: len(places)]
