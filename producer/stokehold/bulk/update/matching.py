"""Finds each input row's stored answer.

DuckDB sorts both sides by hash, on disk, and one pass pairs them. Its joins and windows would hold all the
rows of one hash in memory.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stokehold.bulk.scratch import KeyFile, sorted_keys
from stokehold.bulk.work import IDENTITY, ROW_HASH

# A row's match is the position of its answer, or one of these.
TO_RUN = -1
EQUALS_ONE_TO_RUN = -2
REFUSED = -3

WANTED = pa.schema([*IDENTITY, ROW_HASH, ("is_deterministic", pa.bool_())])
STORED = pa.schema([*IDENTITY, ROW_HASH, ("is_new", pa.bool_()), ("stands", pa.bool_())])

# Among equal rows come first the old answers, then the new ones, and then the rows of the input.
_OLD, _NEW, _WANTED = range(3)
_BY_HASH = f"""
    select hash::varchar as hash, side, position, flag from (
        select _row_hash::uuid as hash, is_new::tinyint as side, source, row, position, stands as flag
        from {{stored}}
        union all
        select _row_hash::uuid, {_WANTED}::tinyint, null, position, position, is_deterministic from wanted
    ) as keys order by keys.hash, side, source, row
"""
_HASHED_BY_PLACE = """(
    select stored.* replace (coalesce(stored._row_hash, same._row_hash) as _row_hash)
    from stored left join (from wanted semi join unchanged using (source)) as same using (source, row)
)"""


class Matches(NamedTuple):
    found: NDArray[np.signedinteger[Any]]  # for each row of the input
    removed: int  # the old rows that the input no longer has


def match(wanted: KeyFile, stored: KeyFile, unchanged_files: list[str], folder: Path) -> Matches:
    """Of equal rows, the nth takes the nth answer, so sampled rows never share one.

    A deterministic row that has none of its own takes the first.
    Release 0.1 stored no hashes. Its rows from `unchanged_files` take the hash of the row in their place.
    """
    query = _BY_HASH.format(stored=_HASHED_BY_PLACE if unchanged_files else "stored")
    unchanged = pa.table({"source": pa.array(unchanged_files, pa.string())})
    tables = {"wanted": wanted, "stored": stored, "unchanged": unchanged}
    batches = sorted_keys(query, tables, folder, "cannot match the rows of the update")
    integer: Any = np.int32 if stored.rows < 2**31 else np.int64
    found, answers = np.empty(wanted.rows, integer), np.empty(stored.rows + 1, integer)
    count_answers, count_wanted, count_old = _CountInGroup(), _CountInGroup(), _CountInGroup()
    last_hash, answers_seen, removed = None, 0, 0
    for batch in batches:
        hashes = np.asarray(batch["hash"].fill_null(""))
        side, position = np.asarray(batch["side"]), np.asarray(batch["position"])
        flag = np.asarray(batch["flag"].fill_null(False))
        starts = hashes != np.concatenate([[last_hash], hashes[:-1]])
        is_wanted, is_old, is_answer = side == _WANTED, side == _OLD, (side != _WANTED) & flag
        seen = answers_seen + np.cumsum(is_answer)
        answers[answers_seen : seen[-1]] = position[is_answer]
        last_hash, answers_seen = hashes[-1], seen[-1]

        available, nth = count_answers(is_answer, starts), count_wanted(is_wanted, starts)
        has_own, may_share = nth <= available, flag & (nth > 1)
        answer = answers[seen - available + np.where(has_own & is_wanted, nth - 1, 0)]
        cases = [hashes == "", has_own, ~may_share, available > 0]
        matches = np.select(cases, [REFUSED, answer, TO_RUN, answer], EQUALS_ONE_TO_RUN)
        found[position[is_wanted]] = matches[is_wanted]
        removed += int(is_old.sum() - (is_wanted & (nth <= count_old(is_old, starts))).sum())
    return Matches(found, removed)


class _CountInGroup:
    """How many rows are chosen from the start of each row's group up to that row, across batches."""

    def __init__(self) -> None:
        self._last = 0

    def __call__(self, is_chosen: NDArray[np.bool_], starts: NDArray[np.bool_]) -> NDArray[np.int64]:
        total = self._last + np.cumsum(is_chosen)
        counts: NDArray[np.int64] = total - np.maximum.accumulate(np.where(starts, total - is_chosen, 0))
        self._last = counts[-1]
        return counts
