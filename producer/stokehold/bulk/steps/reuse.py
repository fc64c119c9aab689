"""Finds a row's stored answer by the hash of what it sends."""

import numpy as np
from numpy.typing import NDArray

from stokehold.bulk.row_file import Positions

Keys = NDArray[np.uint64]  # even numbers
Mask = NDArray[np.bool_]

TO_RUN = -1  # in place of a position


class Index:
    """The positions of stored rows, in 12 bytes each. If it `is_ordered`, 8 more hold their places.

    A row that has not been taken has 1 added to its key, and so lies after those that have.
    """

    def __init__(self, *, is_ordered: bool) -> None:
        # Big-endian, so that entries sort as their bytes do.
        entry = np.dtype([("key", ">u8"), ("place", ">u8", (1 if is_ordered else 0,)), ("position", ">u4")])
        self._entries, self._bytes = np.empty(0, entry), f"S{entry.itemsize}"
        self.left = 0  # the rows that have not been taken

    def add(self, keys: Keys, places: Keys, first_position: int) -> None:
        self._entries.resize(self.left + len(keys), refcheck=False)  # in place, as there may be gigabytes
        new, self.left = self._entries[self.left :], len(self._entries)
        new["key"], new["place"] = keys + 1, places[:, None]
        new["position"] = first_position + np.arange(len(keys))

    def sort(self) -> None:
        self._entries.view(self._bytes).sort()

    def take(self, keys: Keys) -> Positions:
        """Of equal rows, the nth takes the nth answer."""
        order = np.argsort(keys, kind="stable")
        keys, found = keys[order], np.full(len(keys), TO_RUN)
        nth = np.arange(len(keys)) - np.searchsorted(keys, keys)
        rows, at = self._matches(keys, self._search(keys + 1) + nth)
        found[order[rows]], self._entries["key"][at] = self._entries["position"][at], keys[rows]
        self.left -= len(rows)
        return found

    def first(self, keys: Keys) -> Positions:
        """Whether it has been taken or not."""
        found = np.full(len(keys), TO_RUN)
        rows, at = self._matches(keys, self._search(keys))
        found[rows] = self._entries["position"][at]
        return found

    def _search(self, keys: Keys) -> Positions:
        return np.searchsorted(self._entries.view(self._bytes), keys.astype(">u8").view("S8"))

    def _matches(self, keys: Keys, at: Positions) -> tuple[Positions, Positions]:
        rows = np.flatnonzero(at < len(self._entries))
        rows = rows[self._entries["key"][at[rows]] >> 1 == keys[rows] >> 1]
        return rows, at[rows]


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
