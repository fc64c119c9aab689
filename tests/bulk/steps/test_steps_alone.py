"""Each step on its own: batches go in and come out, with no source, sink or fleet."""

from collections import Counter

import pyarrow as pa
import pytest

from stokehold.bulk.batch import Batch, CircuitBreaker, through
from stokehold.bulk.cells import Cells
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.steps.answers import StepAnswers
from stokehold.bulk.steps.condition import Condition
from stokehold.bulk.steps.function import Function
from stokehold.bulk.steps.select import Limit, RandomRows, Samples, Unfinished


def batch(first=1, **columns):
    given = pa.table(columns)
    table = Batch.numbered("a", first, Cells(given.to_pylist())).table
    return Batch(
        pa.table(table.to_pydict() | given.to_pydict()).cast(pa.unify_schemas([table.schema, given.schema]))
    )


def applied(step, *batches):
    return pa.concat_tables(out.table for out in through([step], iter(batches))).to_pydict()


@pytest.mark.parametrize(("limit", "rows", "left_rows"), [(3, [1, 2, 3], True), (4, [1, 2, 3, 4], False)])
def test_a_limit_knows_whether_it_has_left_rows(limit, rows, left_rows):
    step = Limit(limit, lasts=True)
    assert (applied(step, batch(x=[0, 0]), batch(3, x=[0, 0]))["row"], step.left_rows) == (rows, left_rows)


def test_a_finished_row_is_left_out_and_counted_with_its_samples():
    step = Unfinished(lambda table: table["row"].to_numpy() != 2, copies=3)
    assert (applied(step, batch(x=[0, 0, 0]))["row"], step.skipped) == ([1, 3], 3)


def test_many_samples_come_in_order_and_in_small_batches():
    out = list(Samples("n", 1000).apply(iter([batch(x=["a", "b"])])))
    table = pa.concat_tables(each.table for each in out)
    assert (table["x"].to_pylist(), table["n"].to_pylist()) == (
        ["a"] * 1000 + ["b"] * 1000,
        [*range(1000)] * 2,
    )
    assert max(map(len, out)) < 1000


def test_every_row_is_as_likely_to_be_previewed():
    batches = [batch(x=[0]), batch(2, x=[0] * 3)]
    counts = Counter(row for _ in range(600) for row in applied(RandomRows(2), *batches)["row"])
    assert [counts[row] for row in (1, 2, 3, 4)] == [pytest.approx(300, abs=75)] * 4  # six deviations


def test_a_condition_passes_over_nulls_and_failed_rows_and_fails_only_the_rows_that_break_it():
    rows = batch(n=["1", "9", None, "many", "9"], error=[None, None, None, None, "broken"])
    is_chosen, errors = Condition("n::int > 5", {"n": pa.field("n", pa.string())}).apply(rows.table)
    assert is_chosen.tolist() == [False, True, False, False, False]
    assert list(errors) == [3] and "'many'" in errors[3]


@pytest.mark.parametrize(
    ("function", "results", "error"),
    [
        (lambda table: [6 // n for n in table["n"].to_pylist()], [3, None, 2], "f: ZeroDivisionError: "),
        (lambda table: {"f": [n or "none" for n in table["n"].to_pylist()]}, [2, None, 3], "f: Arrow"),
        (
            lambda table: [n for n in table["n"].to_pylist() if n],
            [2, None, 3],
            "f: ValueError: it gave 0 rows",
        ),
    ],
)
def test_a_function_fails_only_the_rows_that_it_cannot_answer(function, results, error):
    answers = StepAnswers(
        "f", [pa.field("f", pa.int64()), pa.field("f_error", pa.string())], TableSink(""), {}, []
    )
    step = Function(
        function, {"n": pa.field("n", pa.int64())}, Condition(None, {}), answers, CircuitBreaker(0)
    )
    out = applied(step, batch(n=[2, 0, 3]))
    answers.close()
    assert out["f"] == results and out["error"][::2] == [None, None] and out["error"][1].startswith(error)
