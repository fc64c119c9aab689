"""What a source says of its whole input."""

import pyarrow as pa
import pytest

from stokehold import InvalidRequest
from stokehold.bulk.sources import Reading, Source
from tests.bulk.alone import open_source, read_alone
from tests.bulk.files import parquet
from tests.bulk.reading import save


def test_rows_are_numbered_within_each_file(tmp_path):
    save(tmp_path / "a.txt", "a\n" * 5000)
    save(tmp_path / "b.csv", "")
    parquet(tmp_path / "c.parquet", text=["c", "c"])
    source = open_source(tmp_path)
    table = pa.concat_tables(batch.table for batch in source.batches(["text"]))
    assert table["source"].to_pylist() == ["a.txt"] * 5000 + ["c.parquet"] * 2
    assert table["row"].to_pylist() == [*range(1, 5001), 1, 2]
    assert list(source.columns) == ["a.txt", "c.parquet"]


def test_the_total_is_estimated_until_it_is_known(tmp_path):
    source = open_source(save(tmp_path / "a.txt", "a text\n" * 50_000))
    batches = source.batches(["text"])
    assert source.total is None
    next(batches)
    assert 35_000 < source.total <= 50_000
    list(batches)
    assert source.total == 50_000


def test_a_preview_does_not_use_an_iterator_up():
    source = open_source(iter(["a", "b"]))
    [cells] = source.preview("<data>", ["text"])
    [batch] = source.batches(["text"])
    assert cells.values("text") == batch.cells.values("text") == ["a", "b"]


def test_an_iterators_own_error_is_not_taken_for_a_damaged_file():
    def texts():
        yield from ["a"] * 5000
        raise OSError("the database is away")

    with pytest.raises(OSError, match="the database is away"):
        read_alone(texts())


def test_an_output_in_the_inputs_folder_is_not_read_if_a_run_wrote_it(tmp_path):
    save(tmp_path / "a.txt", "a")
    save(tmp_path / "out.jsonl", '{"text": "answer"}')

    def is_output(place):
        return place.name == "out.jsonl"

    assert list(Source(tmp_path, Reading(), is_output, output_exists=True).files) == ["a.txt"]
    with pytest.raises(InvalidRequest, match="is, or holds, the input"):
        Source(tmp_path, Reading(), is_output, output_exists=False)
