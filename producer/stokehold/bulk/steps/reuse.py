"""Finds a row's stored answer by the hash of what it sends."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stokehold.bulk.row_file import Positions

Keys = NDArray[np.uint64]  # multiples of 4, since a stored row's kind is added
Mask = NDArray[np.bool_]

# The kinds of stored rows, in the order in which they lie under one key.
OLD, SAVED, OUTDATED = range(3)
TO_RUN = -1  # in place of a position

_ENTRY = np.dtype([("key", ">u8"), ("place", ">u8"), ("position", ">u4")])  # which sort as their bytes do
_ENTRIES_AT_ONCE = 2**18


class Index:
    """Takes each stored row's key plus its kind, and a number for its place in the input."""

    def __init__(self, stored: Iterable[tuple[Keys, Keys]]) -> None:
        self._keys, self._positions = _distinct(_sorted_entries(stored))
        self._asked = np.zeros(len(self._keys) + 1, np.uint32)  # for each key, at its first entry
        self.unclaimed = int(np.count_nonzero(self._keys.astype(np.uint8) % 4 != SAVED))  # of the old output

    def find(self, keys: Keys, may_share: Mask) -> Positions:
        """Of equal rows, the nth takes the nth answer. One that `may_share` and has none takes the first."""
        found = np.full(len(keys), TO_RUN)
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        old, saved, outdated, end = (np.searchsorted(self._keys, keys + np.uint64(kind)) for kind in range(4))
        nth = self._asked[old] + np.arange(len(keys)) - np.searchsorted(keys, keys)
        np.add.at(self._asked, old[old < end], 1)
        self.unclaimed -= int(np.count_nonzero(nth < (saved - old) + (end - outdated)))
        entries = np.where(may_share[order] & (old + nth >= outdated), old, old + nth)
        has_answer = entries < outdated
        found[order[has_answer]] = self._positions[entries[has_answer]]
        return found


def _sorted_entries(stored: Iterable[tuple[Keys, Keys]]) -> NDArray[np.void]:
    entries = np.empty(0, _ENTRY)
    for keys, places in stored:
        start = len(entries)
        entries.resize(start + len(keys), refcheck=False)  # in place, as there may be gigabytes
        entries[start:] = np.rec.fromarrays([keys, places, np.arange(start, len(entries))], dtype=_ENTRY)
    entries.view(f"S{_ENTRY.itemsize}").sort()
    return entries


def _distinct(entries: NDArray[np.void]) -> tuple[Keys, NDArray[np.uint32]]:
    """Keys and positions, less an output's repeats of an answer for each sample that a later step took.

    It takes `entries` apart from their end, so that both are never whole in memory.
    """
    keys, positions = np.empty(len(entries), np.uint64), np.empty(len(entries), np.uint32)
    filled_from = len(entries)
    for start in reversed(range(0, len(entries), _ENTRIES_AT_ONCE)):
        part, before = entries[start:].copy(), entries[np.arange(start, len(entries)) - 1]
        is_first = (part["key"] != before["key"]) | (part["place"] != before["place"])
        is_first[0] |= start == 0
        firsts = part[is_first]
        filled_from -= len(firsts)
        keys[filled_from:][: len(firsts)] = firsts["key"]
        positions[filled_from:][: len(firsts)] = firsts["position"]
        entries.resize(start, refcheck=False)
    return keys[filled_from:], positions[filled_from:]


class HashSet:
    """In 16 bytes a hash: a few sorted arrays, each under half as long as the one before."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []

    def add(self, hashes: NDArray[np.bytes_]) -> Mask:
        """Gives which of them it had already, or had by the time that it came to them."""
        new, firsts = np.unique(hashes, return_index=True)
        for run in self._runs:
            is_new = run[np.searchsorted(run, new) % len(run)] != new
            new, firsts = new[is_new], firsts[is_new]
        while self._runs and len(self._runs[-1]) <= 2 * len(new):
            new = np.sort(np.concatenate([self._runs.pop(), new]), kind="stable")
        if len(new):
            self._runs.append(new)
        return np.isin(np.arange(len(hashes)), firsts, invert=True)
