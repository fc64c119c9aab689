"""The parts of an update and of a sort that work on disk, with no fleet."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stokehold.bulk import scratch
from stokehold.bulk.update import matching
from stokehold.bulk.update.matching import EQUALS_ONE_TO_RUN, REFUSED, STORED, TO_RUN, WANTED

HASHES = st.sampled_from([None, "0" * 32, "7" * 32, "f" * 32])


def key_file(path, schema, rows):
    file = scratch.KeyFile(path, schema)
    records = [dict(zip(schema.names, ("a", number, *row), strict=True)) for number, row in enumerate(rows)]
    file.add(pa.Table.from_pylist(records, schema))
    file.close()
    return file


def plainly_matched(wanted, stored):
    seen = Counter()
    for hash, is_deterministic in wanted:
        own = sorted((is_new, at) for at, (h, is_new, stands) in enumerate(stored) if h == hash and stands)
        if hash is None:
            yield REFUSED
        elif seen[hash] < len(own):
            yield own[seen[hash]][1]
        elif is_deterministic and seen[hash]:
            yield own[0][1] if own else EQUALS_ONE_TO_RUN
        else:
            yield TO_RUN
        seen[hash] += 1


@settings(max_examples=30)
@given(
    wanted=st.lists(st.tuples(HASHES, st.booleans()), max_size=20),
    stored=st.lists(st.tuples(HASHES, st.booleans(), st.booleans()), max_size=20),
    batch_rows=st.integers(1, 7),
)
def test_rows_are_matched_alike_wherever_the_batches_end(tmp_path_factory, wanted, stored, batch_rows):
    def in_small_batches(*arguments):
        for batch in scratch.sorted_keys(*arguments):
            yield from pa.table(batch).to_batches(batch_rows)

    folder = tmp_path_factory.mktemp("matching")
    files = key_file(folder / "wanted", WANTED, wanted), key_file(folder / "stored", STORED, stored)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matching, "sorted_keys", in_small_batches)
        found, removed = matching.match(*files, [], folder)
    assert found.tolist() == list(plainly_matched(wanted, stored))
    old = Counter(hash for hash, is_new, _ in stored if not is_new)
    assert removed == (old - Counter(hash for hash, _ in wanted)).total()


def test_one_long_row_among_short_ones_is_looked_up_in_bounded_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "_LOOKUP_BYTES", 2**16)
    table = pa.table({"text": ["long" * 2**12, *["short"] * 4000]})
    file = scratch.RowFile(tmp_path / "rows", table.schema)
    file.add(table)
    file.close()
    found = list(file.look_up(np.array([0] * 100 + [-1, 7])))
    assert max(piece.nbytes for piece in found) <= 2**16
    assert pa.concat_tables(found)["text"].to_pylist() == ["long" * 2**12] * 100 + [None, "short"]
