"""How rows find their stored answers, with no fleet."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from more_itertools import chunked

from stokehold.bulk import row_file
from stokehold.bulk.steps.reuse import OLD, OUTDATED, SAVED, TO_RUN, HashSet, Index

KEYS = st.sampled_from([0, 4, 2**63, 2**64 - 4])


def plainly_matched(wanted, stored):
    seen = Counter()
    for key, may_share in wanted:
        own = sorted(
            (kind, at) for at, (other, kind) in enumerate(stored) if other == key and kind != OUTDATED
        )
        if seen[key] < len(own):
            yield own[seen[key]][1]
        else:
            yield own[0][1] if own and may_share else TO_RUN
        seen[key] += 1


def keys(numbers):
    return np.array(list(numbers), np.uint64)


@given(
    wanted=st.lists(st.tuples(KEYS, st.booleans()), max_size=20),
    stored=st.lists(st.tuples(KEYS, st.sampled_from([OLD, SAVED, OUTDATED])), max_size=20),
    batch_rows=st.integers(1, 7),
)
def test_rows_are_matched_alike_wherever_the_batches_end(wanted, stored, batch_rows):
    batches = chunked(enumerate(stored), batch_rows)
    index = Index((keys(sum(row) for _, row in some), keys(at for at, _ in some)) for some in batches)
    found = []
    for some in chunked(wanted, batch_rows):
        found += index.find(keys(key for key, _ in some), np.array([shares for _, shares in some])).tolist()
    assert found == list(plainly_matched(wanted, stored))
    old = Counter(key for key, kind in stored if kind != SAVED)
    assert index.unclaimed == (old - Counter(key for key, _ in wanted)).total()


@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_an_answer_that_is_repeated_in_one_place_counts_once(monkeypatch, at_once):
    monkeypatch.setattr("stokehold.bulk.steps.reuse._ENTRIES_AT_ONCE", at_once)
    index = Index([(keys([4, 4, 4, 4]), keys([1, 1, 2, 2]))])
    assert index.find(keys([4, 4, 4]), np.zeros(3, bool)).tolist() == [0, 2, TO_RUN]


@given(st.lists(st.lists(st.integers(0, 30), max_size=9), max_size=12))
def test_a_hash_is_new_only_once(batches):
    hashes, seen = HashSet(), []
    for numbers in batches:
        had = hashes.add(np.array([number.to_bytes(16) for number in numbers], "S16"))
        assert had.tolist() == [number in seen + numbers[:at] for at, number in enumerate(numbers)]
        seen += numbers


def test_one_long_row_among_short_ones_is_looked_up_in_bounded_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(row_file, "_LOOKUP_BYTES", 2**16)
    file = row_file.RowFile(tmp_path / "rows")
    file.add(pa.table({"text": ["long" * 2**12, *["short"] * 4000]}))
    found = list(file.look_up(np.array([0] * 100 + [-1, 7])))
    assert max(piece.nbytes for piece in found) <= 2**16
    assert pa.concat_tables(found)["text"].to_pylist() == ["long" * 2**12] * 100 + [None, "short"]
