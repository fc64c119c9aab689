"""Outputs on their own: Arrow tables go in, with no source, step or fleet."""

from contextlib import closing, contextmanager

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest, JobFailed
from stokehold.bulk.batch import IDENTITY
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.output import Contents, Mode, Output
from tests.bulk.files import column, records

TEXTS = ("a", "a_error", "a_finish_reason", "_a_hash")
ANSWERS = pa.schema([*IDENTITY, *((name, pa.string()) for name in TEXTS)])
SCHEMA = pa.schema([*ANSWERS, ("b_sample", pa.int64()), ("error", pa.string())])
STEP = {"task": "generate", "model": "m", "params.max_tokens": 2}


def contents(revision="one", **of_step_a):
    steps = {"a": STEP | of_step_a, "b": STEP | {"samples": 2}}
    given = {"steps": steps, "samples": {"b_sample": 2}, "revisions": {"m": revision} if revision else {}}
    return Contents(SCHEMA, Origin(settings={"task": "steps"}, **given))


@contextmanager
def opened(place, new=None, **mode):
    with closing(Output(Location.at(place), Mode(**mode))) as output:
        output.open(new or contents())
        yield output


def rows(*keys, schema=SCHEMA, **values):
    """A key is a row's number and its sample's."""
    made = [
        {"source": "f", "row": row, "b_sample": n, "a": f"a{row}", "_a_hash": f"h{row}"} for row, n in keys
    ]
    return pa.Table.from_pylist([row | values for row in made], schema)


def answers(*numbers, **values):
    return rows(*((number, None) for number in numbers), schema=ANSWERS, **values)


def whole(count):
    return [(row, sample) for row in range(1, count + 1) for sample in (0, 1)]


def finished(place, *tables, new=None, **mode):
    with opened(place, new, **mode) as output:
        for table in tables:
            output.write(table)
        output.finish(output.tally.rows, is_whole=True)
    return output


def stored(output):
    """The rows whose answers stand, each with whether it is a saved one."""
    tables = [
        (kind, table)
        for kind, table in output.answers.read("a", ANSWERS, only_new=False)
        if kind != "outdated"
    ]
    return sorted((row, kind == "saved") for kind, table in tables for row in table["row"].to_pylist())


@pytest.fixture(params=["{}/out", "{}/out.jsonl", "memory:/{}/out", "memory:/{}/out.jsonl"])
def place(request, tmp_path):
    return request.param.format(tmp_path)


def test_a_row_is_missing_until_each_of_its_samples_is_written(output):
    with opened(output) as first:
        first.write(rows((3, 1), (1, 1), (1, 0)))
    with opened(output) as second:
        assert second.resumed == 3
        assert list(second.missing(answers(1, 2, 3, 900))) == [False, True, True, True]
        assert list(second.missing(rows((3, 0), (3, 1)))) == [True, False]
        second.write(rows((3, 0), (2, 1), (2, 0)))
        second.finish(6, is_whole=True)
    keys = [(int(row["row"]), int(row["b_sample"])) for row in records(output)]
    assert (keys if output.is_file() else sorted(keys)) == whole(3)
    assert ("_a_hash" in records(output)[0]) == (output.suffix != ".csv")


def test_a_resumed_run_gets_the_saved_answers_of_the_rows_that_it_lacks(place):
    with opened(place) as first:
        first.answers.save("a", answers(1, 2, 3))
        first.answers.save("a", answers(4, a_error="failed"))
        first.write(rows((1, 0), (1, 1), (2, 0)))
    with opened(place) as second:
        assert stored(second) == [(2, True), (3, True)]
    with opened(place, update=True) as update:  # which must not count row 2's answer twice
        assert stored(update) == [(1, False), (2, False), (3, True)]


@pytest.mark.parametrize(
    ("change", "standing"),
    [
        ({}, [1, 2]),
        ({"template": "other"}, [1, 2]),  # the hash tells
        ({"revision": None}, [1, 2]),
        ({"params.max_tokens": 9}, [1]),
        ({"params.max_tokens": 1}, []),
        ({"revision": "two"}, []),
    ],
)
def test_saved_answers_stand_while_the_same_prompt_would_get_them(tmp_path, change, standing):
    with opened(tmp_path / "out") as first:
        first.answers.save("a", answers(1))
        first.answers.save("a", answers(2, a_finish_reason="length"))
    with opened(tmp_path / "out", contents(**change)) as second:
        assert stored(second) == [(row, True) for row in standing]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-99] + bytes(99)])
def test_a_damaged_end_of_the_saved_answers_costs_only_itself(tmp_path, damage):
    with opened(tmp_path / "out") as first:
        first.answers.save("a", answers(1))
        first.answers.save("a", answers(2))
        [log] = tmp_path.rglob("log")
        saved_at_once = log.read_bytes()
    log.write_bytes(damage(saved_at_once))
    with opened(tmp_path / "out") as second:
        assert stored(second) == [(1, True)]


def test_saved_answers_go_once_the_output_is_whole_or_overwritten(tmp_path):
    for ending in ({}, {"overwrite": True}):
        with opened(tmp_path / "out") as first:
            first.answers.save("a", answers(9))
        with opened(tmp_path / "out", **ending) as second:
            assert stored(second) == ([] if ending else [(9, True)])
            second.finish(0, is_whole=True)
        assert not list(tmp_path.rglob("log"))


def test_an_update_changes_nothing_until_it_ends_and_keeps_its_answers(place):
    finished(place, rows(*whole(2)))
    with opened(place, update=True) as stopped:
        stopped.answers.save("a", answers(3))
        stopped.write(rows(*whole(3)))
    assert finished(place).resumed == 4
    with opened(place, update=True) as update:
        assert [row for row, is_saved in stored(update) if is_saved] == [3]
        update.answers.save("a", answers(4, a_error="failed"))
        [(_, new)] = update.answers.read("a", ANSWERS, only_new=True)
        assert new["row"].to_pylist() == [4]
        update.write(rows(*whole(3)))
        update.finish(6, is_whole=True)
    assert finished(place).resumed == 6
    fs, path = fsspec.url_to_fs(f"{place}.run")
    assert {name.rpartition("/")[2].partition("-")[0] for name in fs.find(path)} <= {"checkpoint", "lock"}


def test_a_retry_of_named_steps_keeps_a_failed_rows_other_answers(tmp_path):
    failed = [rows((1, 0), (1, 1), error="b: no"), rows((2, 0), (2, 1), a_error="no", error="a: no")]
    finished(tmp_path / "out", *failed, rows((3, 0), (3, 1)))
    with opened(tmp_path / "out", retry_failed=True) as retry:
        assert {row for row, _ in stored(retry)} == {1, 3}
    with pytest.raises(InvalidRequest, match="step a: template was None and is now 'x'; add --update"):
        finished(tmp_path / "out", new=contents(template="x"), retry_failed=True)


def test_an_update_that_would_put_errors_in_the_place_of_most_answers_is_refused(output):
    finished(output, rows(*whole(3)))
    worse = [rows(*whole(1)), rows(*whole(3)[2:], error="no")]
    with pytest.raises(JobFailed, match="2 answers of 6, and 4 errors, such as: no"):
        finished(output, *worse, update=True)
    assert not any(column(output, "error"))
    assert finished(output, *worse, update=True, accepts_errors=True).tally.failed == 4
    assert sum(map(bool, column(output, "error"))) == 4


def test_a_stale_runners_repeated_rows_count_once(tmp_path):
    output = tmp_path / "out.jsonl"
    with opened(output, locked=False) as stale, opened(output, locked=False) as successor:
        stale.write(rows((2, 0), (1, 1), (1, 0)))
        successor.write(rows((1, 0), (2, 1), (2, 0)))
    assert finished(output, locked=False).resumed == 4
    assert [(row["row"], row["b_sample"]) for row in records(output)] == whole(2)


def test_a_moved_output_of_named_steps_is_matched_with_the_input(tmp_path):
    def read_by_this_release():
        new = contents()
        new.origin.read_by = {"stokehold": "now"}
        return new

    finished(tmp_path / "old", rows(*whole(1)), new=read_by_this_release())
    moved = (tmp_path / "old").rename(tmp_path / "out")
    with opened(moved, read_by_this_release()) as output:
        assert list(output.missing(answers(1))) == [True] and stored(output) == [(1, False)]
        with pytest.raises(InvalidRequest, match=r"the input has changed in 1 of its rows; add --update"):
            output.finish(0, is_whole=True, removed=1)


def test_more_elements_than_an_arrow_array_holds_are_written_in_parts(tmp_path, monkeypatch):
    """Arrow and the sink are real. The writer only counts, which spares 4 GB of disk."""
    parts = []

    class Counting:
        def __init__(self, *_, **__):
            parts.append(0)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def add_key_value_metadata(self, _):
            pass

        def write_table(self, table):
            table.validate()
            parts[-1] += sum(len(chunk.flatten()) for chunk in table["embedding"].chunks)

    monkeypatch.setattr(pq, "ParquetWriter", Counting)
    rows, width = 2048, 1024
    vectors = pa.ListArray.from_arrays(np.arange(rows + 1, dtype="i4") * width, np.zeros(rows * width, "f2"))
    task = pa.table({"source": ["a"] * rows, "embedding": vectors, "error": pa.nulls(rows, pa.string())})
    tasks = [task.append_column("row", [np.arange(rows) + number * rows]) for number in range(1025)]
    finished(tmp_path / "out", *tasks, new=Contents(tasks[0].schema, Origin(settings={"task": "embed"})))
    assert sum(parts) == 1025 * rows * width > 2**31 > 16 * max(parts)
