"""Each kept value comes out as it went in, in every format of output."""

import datetime
import gc
import itertools
import json
import re
import time
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stokehold import InvalidRequest
from stokehold.bulk.batch import ERROR, IDENTITY
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.output import Contents, Mode, Output
from stokehold.bulk.steps.keep import Keep, kept_types
from tests.bulk.alone import open_source
from tests.bulk.files import column, jsonl, parquet, records

OUTPUTS = ["out", "out.jsonl", "out.csv"]

TEXTS = st.text(st.sampled_from("a1 ,;\t\"'\\\r\n=+-@é\x0b\x1c\x85\u2028\u2029\ufeff😀"), max_size=5)
INTEGERS = st.integers(-9, 9) | st.sampled_from([2**53 + 1, -(2**63), 2**63, 2**64, 2**64 + 1, -(10**30)])
SCALARS = st.none() | st.booleans() | INTEGERS | st.floats() | TEXTS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
KINDS = [TEXTS, INTEGERS, INTEGERS | st.floats(), st.booleans() | st.floats(), st.lists(SCALARS), VALUES]
COLUMNS = st.sampled_from(KINDS).flatmap(lambda kind: st.lists(kind | st.none(), min_size=1, max_size=6))


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    return lambda: tmp_path_factory.mktemp("kept")


def keep(data, output, name="x"):
    """From a source through the one step to a sink."""
    source, sink = open_source(data), Output(Location.at(output), Mode())
    types = kept_types([name], source.columns, source.schemas, source.preview, typed=sink.is_typed)
    step = Keep({name: pa.field(name, types[name])})
    with closing(sink):
        sink.open(Contents(pa.schema([*IDENTITY, *step.adds, ERROR]), Origin(settings={})))
        for batch in step.apply(source.batches([name])):
            sink.write(batch.table)
        sink.finish(source.total, is_whole=True)
    values = column(output, name)
    if output.is_dir() and pq.read_table(output).schema.field(name).type == pa.json_():
        return [value and json.loads(value) for value in values]
    return values


def comparable(value, typed):
    """In a typed column, 1 beside 1.5 is 1.0, and a key that an object lacks is null."""
    if isinstance(value, dict):
        return {key: comparable(item, typed) for key, item in value.items() if not (typed and item is None)}
    if isinstance(value, list):
        return [comparable(item, typed) for item in value]
    return repr(int(value) if typed and isinstance(value, float) and value.is_integer() else value)


def without_apostrophes(cell):
    cell = re.sub(r"""(?<=[;\r\n])'(?=[ \t"']*[-=+@])""", "", cell)
    return re.sub(r"^'('*(?:\s*[-=+@]|[\t\r\n]))", r"\1", cell)


def assert_unchanged(found, values, output):
    if output.endswith(".csv"):
        cells = zip(map(without_apostrophes, found), values, strict=True)
        found = [cell if isinstance(value, str) else json.loads(cell or "null") for cell, value in cells]
    if output.endswith(".jsonl"):
        values = json.loads(json.dumps(values), parse_constant=lambda _: None)
    assert comparable(found, output == "out") == comparable(values, output == "out")


@pytest.mark.parametrize("output", OUTPUTS)
@settings(max_examples=30)
@given(values=COLUMNS)
@example(values=[2**64, 2**64 + 1])
@example(values=[1.5, True])
@example(values=[{"a": 1.5}, {"a": True}])
@example(values=[2**53 + 1, 1.5])
@example(values=["a\r\nb"])
def test_values_from_python_come_out_as_they_went_in(new_folder, output, values):
    rows = [{"text": "a", "x": value} for value in values]
    assert_unchanged(keep(rows, new_folder() / output), values, output)


@pytest.mark.parametrize("output", OUTPUTS)
@settings(max_examples=30)
@given(files=st.lists(COLUMNS, min_size=1, max_size=3))
@example(files=[[2**64, 2**64 + 1]])
@example(files=[[1.5, True]])
@example(files=[[2**53 + 1], [1.5]])
def test_values_from_jsonl_files_come_out_as_they_went_in(new_folder, output, files):
    folder = new_folder()
    for number, values in enumerate(files):
        jsonl(folder / f"{number}.jsonl", *({"text": "a", "x": value} for value in values))
    assert_unchanged(keep(folder, new_folder() / output), [*itertools.chain(*files)], output)


SHARDS = [
    pa.array([None, None]),
    pa.array(["pet", None]),
    pa.array(["pet", '"cat"'], pa.large_string()),
    pa.array(["pet", "dog"]).dictionary_encode(),
    pa.array([2**53 + 1, 1]),
    pa.array([2**64 - 1], pa.uint64()),
    pa.array([1.5, float("nan")]),
    pa.array([True, None]),
    pa.array([{"a": 1, "b": None}]),
    pa.array([[1, None], []]),
]


@pytest.mark.parametrize("output", OUTPUTS)
@settings(max_examples=20)
@given(shards=st.lists(st.sampled_from(SHARDS), min_size=1, max_size=3))
@example(shards=[SHARDS[4], SHARDS[6]])
@example(shards=[SHARDS[6], SHARDS[7]])
def test_values_from_unlike_parquet_shards_come_out_as_they_went_in(new_folder, output, shards):
    folder = new_folder()
    for number, shard in enumerate(shards):
        parquet(folder / f"{number}.parquet", text=["a"] * len(shard), x=shard)
    values = [value for shard in shards for value in shard.to_pylist()]
    assert_unchanged(keep(folder, new_folder() / output), values, output)


@pytest.mark.parametrize("output", OUTPUTS)
def test_shards_of_nulls_then_strings_then_a_dictionary_give_plain_text(fleet, tmp_path, output):
    for number, tag in enumerate([pa.nulls(1), pa.array(["pet"]), pa.array(["pet"]).dictionary_encode()]):
        parquet(tmp_path / "in" / f"{number}.parquet", text=["a"], tag=tag)
    fleet.client.run(tmp_path / "in", tmp_path / output, model="m", task="embed", keep="tag")
    assert [tag or None for tag in column(tmp_path / output, "tag")] == [None, "pet", "pet"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_quoted_line_end_in_a_csv_is_kept(tmp_path, output):
    (tmp_path / "a.csv").write_bytes(b'text,x\r\na,"one\r\ntwo"\r\nb,"one\rtwo"\r\n')
    assert keep(tmp_path / "a.csv", tmp_path / output) == ["one\r\ntwo", "one\rtwo"]


def test_objects_with_keys_of_their_own_are_json_text_at_the_cost_of_any_other_column(tmp_path, request):
    gc.disable()  # one full collection can take longer than either run
    request.addfinalizer(gc.enable)

    def cpu_seconds(name, metas):
        source = jsonl(tmp_path / f"{name}.jsonl", *({"text": None, "x": meta} for meta in metas))
        before = time.process_time()
        assert keep(source, tmp_path / name) == metas
        return time.process_time() - before

    alike = cpu_seconds("alike", [{"key": number} for number in range(10_000)])
    own = cpu_seconds("own", [{f"key{number}": number} for number in range(10_000)])
    assert own < 10 * alike
    assert column(tmp_path / "alike", "x")[7] == {"key": 7}
    assert column(tmp_path / "own", "x")[7] == '{"key7":7}'


@pytest.mark.parametrize(("first", "later"), [(1.5, True), (1, 1.5), ("a", 1), ({"a": 1}, {"a": 1, "b": 2})])
def test_a_late_value_that_an_iterables_type_would_change_is_refused(fleet, tmp_path, first, later):
    rows = [{"text": None, "x": first}] * 4096 + [{"text": "a", "x": later}]
    with pytest.raises(InvalidRequest, match="keep: column 'x' began as"):
        fleet.client.run(iter(rows), tmp_path / "out", model="m", task="embed", keep="x")


def test_arrow_values_that_json_has_no_form_for_are_spelt_out(fleet, tmp_path):
    kept = {
        "twice": pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int64())),
        "by_day": pa.array([[(datetime.date(2024, 2, 1), 1)]], pa.map_(pa.date32(), pa.int64())),
        "pretty": pa.array(['{\r\n"a": 1}'], pa.json_()),
        "broken": pa.array(["{"], pa.json_()),
        "blob": pa.array([b"\xff"]),
    }
    source = parquet(tmp_path / "a.parquet", text=["a"], **kept)
    assert fleet.client.run(source, tmp_path / "out.jsonl", model="m", task="embed", keep=list(kept)).ok == 1
    [row] = records(tmp_path / "out.jsonl")
    assert [row[name] for name in kept] == [[["a", 1], ["a", 2]], [["2024-02-01", 1]], {"a": 1}, "{", "/w=="]


@pytest.mark.parametrize("value", [float("nan"), "\ud800", 10**400])
def test_a_row_counts_as_done_though_strict_json_lacks_its_kept_value(fleet, tmp_path, value):
    rows, output = [{"text": "a", "x": value}], tmp_path / "out.jsonl"
    assert [fleet.client.run(rows, output, model="m", task="embed", keep="x").resumed for _ in "ab"] == [0, 1]
