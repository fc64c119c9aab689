"""How rows find their stored answers, with no fleet."""

from collections import Counter

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st
from more_itertools import chunked

from stokehold.bulk import row_file
from stokehold.bulk.steps.reuse import TO_RUN, HashSet, Index

KEYS = st.sampled_from([0, 2, 256, 2**63, 2**64 - 2])


def keys(numbers):
    return np.array(list(numbers), np.uint64)


@given(
    wanted=st.lists(KEYS, max_size=20),
    stored=st.lists(st.tuples(KEYS, st.integers(0, 300)), max_size=20),
    batch_rows=st.integers(1, 7),
    is_ordered=st.booleans(),
)
def test_the_nth_equal_row_takes_the_nth_answer_wherever_the_batches_end(
    wanted, stored, batch_rows, is_ordered
):
    index = Index(is_ordered=is_ordered)
    for some in chunked(stored, batch_rows):
        index.add(keys(key for key, _ in some), keys(place for _, place in some), index.left)
    index.sort()
    in_order = sorted(range(len(stored)), key=lambda at: is_ordered and stored[at][1])
    own = {key: [at for at in in_order if stored[at][0] == key] + [TO_RUN] * 20 for key in wanted}
    found = [at for some in chunked(wanted, batch_rows) for at in index.take(keys(some))]
    assert found == [own[key][wanted[:nth].count(key)] for nth, key in enumerate(wanted)]
    assert index.first(keys(wanted)).tolist() == [own[key][0] for key in wanted]
    assert index.left == (Counter(key for key, _ in stored) - Counter(wanted)).total()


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
