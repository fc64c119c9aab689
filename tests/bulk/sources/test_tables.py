"""JSON arrays, Arrow IPC and saved Hugging Face datasets."""

import gzip
import json

import pyarrow as pa
import pyarrow.feather
import pytest

from stokehold import InvalidRequest
from tests.bulk.reading import open_input, read_rows, read_texts, rows_of, save


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_each_item_of_a_json_array_is_a_row(tmp_path, name, indent):
    items = [{"text": "é", "id": 2**70, "score": 0.1}, "bare", 5, {"text": "last"}]
    content = json.dumps(items, indent=indent, ensure_ascii=False).encode("utf-8-sig")
    rows = read_rows(
        save(tmp_path / name, gzip.compress(content) if "gz" in name else content), keep="id,score"
    )
    assert [row.get("input") or row["error"] for row in rows] == [
        "é",
        "bare",
        "not a JSON object or string",
        "last",
    ]
    assert (json.loads(rows[0]["id"]), rows[0]["score"]) == (2**70, 0.1)


@pytest.mark.parametrize("rest", ['{"text": "b', "oops]", "[" * 100_000], ids=range(3))
def test_where_a_json_array_breaks_one_failed_row_says_so(tmp_path, rest):
    first, broken = read_texts(save(tmp_path / "a.json", '[{"text": "a"}, ' + rest))
    assert first == "a"
    assert broken.startswith("the rest of the file")


@pytest.mark.parametrize("piece_length", [1, 7, 2**20])
def test_an_array_is_read_as_the_same_items_in_jsonl(tmp_path, monkeypatch, piece_length):
    monkeypatch.setattr("stokehold.bulk.sources.lines._PIECE_LENGTH", piece_length)
    items = [
        b'{"text": "a \\ud83d b"}',
        b'{"text": "\\ud83d\\ude00 ], \\" [", "unused": [NaN, -Infinity, 1.5e3]}',
        b'{"text": NaN}',
        b'{"text": "a", "text": "b"}',
        b'{"text": "caf\xe9"}',
        b'{"text": "a\tb"}',
        b'{"text": "deep", "in": ' + b"[" * 300 + b"]" * 300 + b"}",
        b'{"text": "long", "n": ' + b"1" * 5000 + b"}",
        b'{"text": "last", "in": {"text": 1}}',
    ]
    array = read_rows(save(tmp_path / "a.json", b"[" + b" ,\r\n".join(items) + b"]\n"))
    lines = read_rows(save(tmp_path / "a.jsonl", b"\n".join(items)))
    assert [row.get("input") for row in array] == [None, '😀 ], " [', *[None] * 6, "last"]
    for item, line in zip(array, lines, strict=True):
        assert item.get("input") == line.get("input")
        assert item.get("error", "") == line.get("error", "").partition(": ")[2]


def test_text_after_a_json_array_is_not_dropped_in_silence(tmp_path):
    first, rest = read_texts(save(tmp_path / "a.json", '[{"text": "a"}]\n[{"text": "b"}]'))
    assert (first, rest[:20]) == ("a", "the rest of the file")


def arrow_stream(*texts):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, pa.schema({"text": pa.string()})) as writer:
        for text in texts:
            writer.write(pa.record_batch({"text": [text]}))
    return sink.getvalue().to_pybytes()


def test_arrow_is_read_as_a_file_or_a_stream_as_far_as_it_is_whole(tmp_path):
    pa.feather.write_feather(
        pa.table({"text": ["a"], "id": pa.array([7], pa.int8())}), tmp_path / "a.feather"
    )
    save(tmp_path / "b.arrow", arrow_stream("b", "c" * 99)[:-50])
    a, b, cut = read_rows(tmp_path, format="arrow", keep="id")
    assert (a["input"], a["id"], b["input"]) == ("a", 7, "b")
    assert cut["error"].startswith("the rest of the file cannot be read")


def test_a_saved_dataset_gives_the_rows_of_each_split_and_not_its_cache(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {
        "test": Dataset.from_dict({"text": ["a", "b"]}),
        "train": Dataset.from_dict({"text": ["c", "d"]}),
    }
    DatasetDict(splits).save_to_disk(tmp_path, num_shards={"test": 1, "train": 2})
    save(tmp_path / "train" / "cache-1.arrow", arrow_stream("stale"))
    input = open_input(tmp_path)
    assert [row["input"] for row in rows_of(input)] == ["a", "b", "c", "d"]
    assert {"train/cache-1.arrow", "dataset_dict.json"} < input.left_out.keys()
    assert read_texts(tmp_path / "train") == ["c", "d"]
    (tmp_path / "train" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InvalidRequest, match="lacks its file train/data-00001"):
        open_input(tmp_path)
