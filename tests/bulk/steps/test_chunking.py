"""Long texts, cut into chunks of the model's tokens."""

import json
import random

import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from stokehold import InvalidRequest
from stokehold.bulk.steps.split import CHUNK_COLUMNS, Split, TokenBudget
from tests.bulk.alone import open_source, texts_of
from tests.bulk.reading import open_input, save
from tests.support import eventually

WORDS = ["the", "boiler", "Steam", "pressure", "naïve", "汉字没有空格", "🔥", "x" * 150, "3.14", "\u200b"]
BREAKS = [" "] * 8 + [". ", "? ", "。", "\n", "\r\n", "\n\n", ".\n \n", "\t", "   ", ""]


def trained(kind):
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        tokenizer.train_from_iterator([" ".join(WORDS[:4])], trainer)
        return tokenizer
    pieces = ["?", "the", "boil", "##er", "steam", "press", "##ure", ".", "汉"]
    tokenizer = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(pieces)}, unk_token="?"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    return tokenizer


def words(room=1000):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenBudget(tokenizer.to_str(), room)


def split(data, budget, tokens, overlap=0, column="text", others=()):
    """A row with a title has the prompt "TITLE: CHUNK !"."""

    def frames(cells, _):
        return [[["", ""] if title is None else [f"{title}: ", " !"]] for title in cells.values("title")]

    step = Split(budget, tokens, overlap, lambda _: column, frames)
    return list(step.apply(open_source(data).batches([column, "title", *CHUNK_COLUMNS, *others])))


def values(batches, *names):
    return [row for batch in batches for row in zip(*map(batch.cells.values, names), strict=True)]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("seed", range(6))
def test_every_chunk_fits_and_no_text_is_dropped(kind, seed):
    chance, tokenizer = random.Random(seed), trained(kind)
    size, room = chance.randint(5, 60), chance.randint(40, 70)
    overlap = chance.choice([0, size // 4, size // 2])
    texts = [
        "".join(chance.choice(WORDS) + chance.choice(BREAKS) for _ in range(chance.randint(1, 120)))
        for _ in range(12)
    ]
    records = [{"id": id, "title": "the " * chance.randint(0, 9), "text": t} for id, t in enumerate(texts)]
    batches = split(records, TokenBudget(tokenizer.to_str(), room, "Steam "), size, overlap)
    rows = values(batches, "id", "title", "chunk", "start", "end", "text")
    for id, text in enumerate(texts):
        own, covered = [row[1:] for row in rows if row[0] == id], 0
        for expected, (title, number, start, end, chunk) in enumerate(own):
            assert (number, chunk) == (expected, text[start:end])
            assert len(tokenizer.encode(chunk)) <= size
            assert len(tokenizer.encode(f"Steam {title}: {chunk} !")) <= room
            assert not text[covered:start].strip()
            assert end > covered
            assert overlap or start >= covered
            covered = end
        assert covered == len(text.rstrip())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A b c. D e\n\nF. G h i.", ["A b c. D e", "F. G h i."]),
        ("Title\n\nA b c d. E f g.", ["Title\n\nA b c d.", "E f g."]),
        ('A "b c." D e\nf g h.', ['A "b c."', "D e\nf g h."]),
        ("a b c d e\nf g h", ["a b c d e", "f g h"]),
        ("a b c d e f g h", ["a b c d e f", "g h"]),
    ],
)
def test_a_cut_falls_at_the_strongest_break(text, expected):
    assert texts_of(split([text], words(), 6)) == expected


def test_an_overlap_begins_at_a_sentence_or_else_at_a_word():
    assert texts_of(split(["A b c d. E f. G h i."], words(), 6, 3)) == ["A b c d. E f.", "E f. G h i."]
    assert texts_of(split(["a b c d e f g h"], words(), 6, 3)) == ["a b c d e f", "d e f g h"]


def test_rows_count_each_files_chunks(tmp_path):
    save(tmp_path / "a.txt", "a b\n" * 5000)
    save(tmp_path / "b.txt", "c d")
    table = pa.concat_tables(batch.table for batch in split(tmp_path, words(), 1))
    assert table["row"].to_pylist() == [*range(1, 10_001), 1, 2]


def test_the_views_that_polars_gives_are_copied_for_each_chunk():
    frame = pl.DataFrame({"text": ["a b", "c"], "tag": ["x", "y"]})
    assert values(split(frame, words(), 1), "text", "tag") == [("a", "x"), ("b", "x"), ("c", "y")]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_tables_columns_come_through_and_a_bad_row_keeps_its_place(ending, tmp_path):
    records = [{"Body": body, "start": "May"} for body in ["a b c", None, " ", *["d"] * 100]]
    save(tmp_path / "in.jsonl", "\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    batches = split(tmp_path / f"in.{ending}", words(), 2, column="body")
    assert texts_of(batches, "body") == ["a b", "c", "body is missing or null", "body is empty", *["d"] * 100]
    assert values(batches, "start", "input_start")[:3] == [(0, "May"), (4, "May"), (None, "May")]


def test_a_row_whose_template_leaves_no_room_fails_alone():
    records = [{"title": "a b c d", "text": "x"}, {"title": "a", "text": "x y z w"}]
    failed, *chunks = texts_of(split(records, words(5), 4))
    assert failed.startswith("no text fits in a chunk")
    assert chunks == ["x y z", "w"]


def test_a_chunk_fits_the_model_with_the_template_around_it(fleet, tmp_path):
    rows = [{"title": "word " * 10, "text": "word " * 50}]
    options = {"model": "m", "task": "embed", "template": "{title}{text}", "chunk_tokens": 50}
    fleet.client.run(rows, tmp_path / "out", **options)
    assert pq.read_table(tmp_path / "out").sort_by("row")["prompt_tokens"].to_pylist() == [50, 20]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chunk_overlap": 2}, "needs chunk_tokens"),
        ({"chunk_tokens": 4, "chunk_overlap": 3}, "half of it at most"),
        ({"chunk_tokens": 4, "task": "score"}, "is for texts"),
        ({"chunk_tokens": 4, "template": "{a} {b}"}, "one column of text"),
    ],
)
def test_chunks_that_cannot_be_cut_are_refused(options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        open_input([{"a": "x", "b": "y"}], **options)


def test_the_fleets_tokenizer_makes_chunks_fit_with_the_models_own_prompt(fleet, tmp_path):
    data = ({"id": id, "text": "word " * 100} for id in range(2))
    options = {"model": "m", "task": "embed", "prompt_name": "query", "chunk_tokens": 64, "keep": "id"}
    summary = fleet.client.run(data, tmp_path / "out", **options)
    assert (summary.failed, summary.notes) == (
        0,
        ["chunks have 50 tokens at most, so that they fit the model"],
    )
    rows = pq.read_table(tmp_path / "out").sort_by("row")
    assert rows["prompt_tokens"].to_pylist() == [50, 50, 3] * 2
    assert rows["id"].to_pylist() == [0, 0, 0, 1, 1, 1]
    unnamed = options | {"prompt_name": None, "input_type": "search_query"}
    with pytest.raises(InvalidRequest, match="give prompt_name"):
        fleet.client.run([{"id": 0, "text": "a"}], tmp_path / "other", **unnamed)


def test_a_run_leaves_no_process_behind(fleet, tmp_path):
    def splitters():
        return [child for child in psutil.Process().children() if child.pid not in before]

    before = {child.pid for child in psutil.Process().children()}
    fleet.client.run(["a b c"], tmp_path / "out", model="m", task="embed", chunk_tokens=2)
    eventually(lambda: not splitters())


def test_a_chunk_leaves_room_for_the_answer(fleet, tmp_path):
    options = {"model": "m", "task": "generate", "chat": False, "chunk_tokens": 50, "max_tokens": 20}
    fleet.client.run(["word " * 70], tmp_path / "out", **options)
    assert pq.read_table(tmp_path / "out").sort_by("row")["prompt_tokens"].to_pylist() == [30, 30, 10]


@pytest.mark.parametrize("kind", [pa.table, pd.DataFrame, pl.DataFrame])
def test_a_table_in_memory_gives_a_row_for_each_chunk(fleet, kind):
    table = kind({"start": [7, 8, 9], "text": ["a b c", None, "d"]})
    options = {"model": "m", "task": "embed", "chunk_tokens": 2}
    with pytest.warns(UserWarning, match="1 of 4 rows"):
        rows, texts = fleet.client.map(table, **options), fleet.client.map(table, keep="text", **options)
    assert pa.table(rows).select(["input_start", "start", "text"]).to_pydict() == {
        "input_start": [7, 7, 8, 9],
        "start": [0, 4, None, 0],
        "text": ["a b", "c", None, "d"],
    }
    assert pa.table(texts)["text"].to_pylist() == ["a b", "c", None, "d"]


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_a_large_kept_column_is_copied_for_only_a_few_chunks_at_a_time(tmp_path, ending):
    row = {"text": "word " * 100, "html": "x" * 2**20}
    save(tmp_path / "in.jsonl", json.dumps(row))
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    batches = split(tmp_path / f"in.{ending}", words(), 1, others=["html"])
    sizes = [sum(map(len, batch.cells.values("html"))) for batch in batches]
    assert sum(sizes) >> 20 == 100
    assert max(sizes) >> 20 <= 32
