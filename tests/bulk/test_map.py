import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from stokehold import AsyncClient, InvalidRequest
from tests.bulk.files import texts

pytestmark = pytest.mark.usefixtures("over_each_transport")

GENERATE = {"model": "m", "task": "generate"}
KINDS = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]


def listed(table, name):
    return pa.table(table)[name].to_pylist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_comes_back_as_its_own_kind_in_order(fleet, kind):
    table = kind({"id": list(range(300)), "body": texts(300)})
    out = fleet.client.map(table, model="m", task="embed", column="body", batch_size=7)
    assert type(out) is type(table)
    assert pa.table(out).column_names == ["id", "body", "embedding", "error", "prompt_tokens", "truncated"]
    assert (listed(out, "id"), pa.table(table).column_names) == (list(range(300)), ["id", "body"])
    vectors = fleet.client.embed("m", texts(300)).result().vectors
    assert np.array_equal(np.float32(listed(out, "embedding")), vectors)


@pytest.mark.parametrize("kind", KINDS)
def test_typed_answers_and_failed_rows_keep_their_types_and_places(fleet, kind):
    schema = {"properties": {"n": {"type": "integer"}, "any": {}}}
    table = kind({"text": [None, json.dumps({"n": 2**53 + 1, "any": [1]})], "other": [1, 2]})
    with pytest.warns(UserWarning, match="1 of 2 rows have an error, such as: text is missing"):
        out = fleet.client.map(table, **GENERATE, schema=schema, keep="text")
    assert (listed(out, "n"), listed(out, "any")) == ([None, 2**53 + 1], [None, "[1]"])
    assert (listed(out, "input_text"), listed(out, "error")[1]) == (listed(table, "text"), None)
    assert "other" not in pa.table(out).column_names


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_an_empty_table_gains_the_columns(fleet, kind):
    out = fleet.client.map(kind({"prompt": ["a"]})[:0], **GENERATE)
    assert listed(out, "text") == []


def test_a_data_frame_keeps_its_index_and_the_columns_that_arrow_cannot_hold(fleet):
    things = [object(), 1, "x"]
    frame = pd.DataFrame({"prompt": ["a", 7, "c"], 0: things}, index=["z", "y", "z"])
    with pytest.warns(UserWarning, match="1 of 3 rows"):
        out = fleet.client.map(frame, **GENERATE)
    assert (list(out.index), list(out[0])) == (["z", "y", "z"], things)
    assert list(out["text"].fillna("")) == [" a", "", " c"]


async def test_the_async_client_maps_with_each_rows_own_parameters(fleet):
    frame = pl.DataFrame({"prompt": ["go", "go"], "sampling_params": [{"max_tokens": 1}, {"max_tokens": 2}]})
    async with AsyncClient(fleet.url) as client:
        with pytest.warns(UserWarning, match="2 answers were cut short"):
            out = await client.map(frame, **GENERATE)
    assert out["text"].to_list() == [" go", " go go"]


def test_a_template_shows_a_data_frames_values_even_beside_a_mixed_column(fleet):
    frame = pd.DataFrame(
        {
            "mixed": ["a", 7, "c"],
            "share": np.float32([0.1, 0.2, 0.3]),
            "day": pd.to_datetime(["2024-01-02 03:04"] * 2 + [None]),
        }
    )
    with pytest.warns(UserWarning, match="day is missing or null"):
        out = fleet.client.map(frame, template="{mixed} {share} {day}", **GENERATE)
    assert list(out["text"].fillna("")) == [" a 0.1 2024-01-02 03:04:00", " 7 0.2 2024-01-02 03:04:00", ""]


def test_a_system_message_takes_a_column_of_the_table(fleet):
    frame = pd.DataFrame({"text": ["a", "a"], "persona": ["pirate", "very old pirate"]})
    assert list(fleet.client.map(frame, system="{persona}", **GENERATE)["prompt_tokens"]) == [2, 4]


def test_the_progress_bar_ends_full_and_stays_out_of_logs(fleet, capsys):
    table, seen = pa.table({"text": texts(5)}), []
    fleet.client.map(table, **GENERATE, on_progress=seen.append)
    assert (capsys.readouterr().err, seen[-1].ok) == ("", 5)
    fleet.client.map(table, **GENERATE, progress=True)
    assert capsys.readouterr().err.split("\r")[-1].startswith(f"{'█' * 24} 5/5 rows, 0 failed")


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (["a"], {}, "map takes a pandas or Polars DataFrame or an Arrow table, not list"),
        (pl.LazyFrame({"text": ["a"]}), {}, "not LazyFrame"),
        (pd.DataFrame({"body": ["a"]}), {}, r"no column is called .*columns: body"),
        (pd.DataFrame({"text": ["a"]}), {"keep": "txt"}, "did you mean 'text'"),
        (pd.DataFrame({"text": ["a"]}), {"limit": 1}, "limit is an option of run"),
        (pd.DataFrame({"text": ["a"]}), {"task": None}, "name the model, and the task"),
    ],
)
def test_a_mistake_is_refused(fleet, table, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        fleet.client.map(table, **GENERATE | options)
