import json
import signal

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from stokehold import InvalidRequest
from stokehold.bulk.places import Location
from stokehold.bulk.sinks.answers import StoredAnswers
from tests.bulk.command import command
from tests.bulk.files import TOO_LONG, column, jsonl, parquet, records, texts
from tests.bulk.steps.test_typed_answers import FULL, LEAST, Ticket
from tests.support import eventually, fake_model, runs

GREEDY = {"model": "m", "task": "generate", "temperature": 0}


@pytest.fixture
def update(fleet):
    """Gives the summary, and how many rows reached the engine."""

    def update(source, output, **options):
        before = fleet.engine_calls()
        summary = fleet.client.run(source, output, **GREEDY | {"update": True} | options)
        return summary, fleet.engine_calls() - before

    return update


def afresh(fleet, source, output, **options):
    fresh = output.with_name(f"fresh-{output.name}")
    fleet.client.run(source, fresh, **GREEDY | options, overwrite=True)
    return records(fresh)


def saved(state):
    return b"".join(log.read_bytes() for log in state.rglob("log*") if log.is_file())


def test_only_new_and_changed_rows_run_and_removed_rows_go(fleet, update, tmp_path, output):
    folder, rows = tmp_path / "in", texts(40)
    parquet(folder / "a.parquet", id=range(20), text=rows[:20])
    parquet(folder / "b.parquet", id=range(20, 40), text=rows[20:])
    fleet.client.run(folder, output, **GREEDY, keep="id")
    parquet(folder / "a.parquet", id=range(21), text=["new", None, *rows[:9], "edited", *rows[11:20]])
    (folder / "b.parquet").rename(folder / "c.parquet")
    with pytest.raises(InvalidRequest, match=r"a\.parquet has changed; add --update, "):
        fleet.client.run(folder, output, **GREEDY, keep="id")
    summary, sent = update(folder, output, keep="id")
    assert (sent, summary.rows, summary.ok, summary.failed, summary.resumed) == (2, 41, 40, 1, 38)
    assert summary.notes == ["update: 2 rows were run, 38 were carried over"]
    assert records(output) == afresh(fleet, folder, output, keep="id")
    assert fleet.client.run(folder, output, **GREEDY, keep="id").resumed == 41
    assert update(folder, output, keep="id")[1] == 0
    assert not list(tmp_path.rglob("update"))


@settings(max_examples=12)
@given(
    versions=st.lists(st.lists(st.sampled_from(["a", "b", "c", "d", "", "FAIL"]), max_size=8), max_size=3),
    name=st.sampled_from(["out", "out.jsonl"]),
)
def test_any_series_of_updates_equals_a_fresh_run_and_runs_each_new_text_once(
    fleet, tmp_path_factory, versions, name
):
    output, had = tmp_path_factory.mktemp("update") / name, set()
    for rows in ([*some, "e"] for some in versions):  # an update that leaves no answer is refused
        before = fleet.engine_calls()
        fleet.client.run(iter(rows), output, **GREEDY, update=True, stop_after_failures=0)
        assert fleet.engine_calls() - before == len(set(rows) - had - {""})
        fresh = afresh(fleet, rows, output)
        # The engine's own error names its job.
        assert [row | {"error": bool(row["error"])} for row in records(output)] == [
            row | {"error": bool(row["error"])} for row in fresh
        ]
        had = set(rows)


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
@pytest.mark.parametrize(
    "options",
    [
        {"task": "embed", "temperature": None, "dtype": "float16"},
        {"task": "embed", "temperature": None},
        {"task": "classify", "temperature": None},
        {"schema": Ticket},
        {"n": 2, "logprobs": 0},
    ],
    ids=["float16", "embed", "classify", "schema", "choices"],
)
def test_each_kind_of_answer_is_carried_over_unchanged(fleet, tmp_path, name, options):
    options = {name: value for name, value in (GREEDY | options).items() if value is not None}
    rows = [json.dumps(FULL), json.dumps(LEAST | {"code": 2**64 + 1}), TOO_LONG]
    fleet.client.run(rows, tmp_path / name, **options)
    before = records(tmp_path / name)
    assert fleet.client.run(rows[::-1], tmp_path / name, **options, update=True).resumed == 3
    assert [row | {"row": 4 - row["row"]} for row in records(tmp_path / name)] == before[::-1]


def test_a_row_is_known_by_what_is_sent_and_kept_columns_follow_the_input(update, output):
    update([{"text": "a", "id": 1}, {"text": "b", "id": 2}], output, keep="id")
    rows = [{"body": "a", "tag": "x"}, {"body": "b", "tag": "y", "sampling_params": {"max_tokens": 2}}]
    assert update(rows, output, template="{body}", keep="tag")[1] == 1
    assert (column(output, "tag"), column(output, "text")) == (["x", "y"], [" a", " b b"])
    assert "id" not in records(output)[0]


def test_a_rows_hash_is_the_one_that_stored_outputs_hold(update, tmp_path):
    update([{"text": "é"}, {"text": "é", "sampling_params": {"seed": 1}}], tmp_path / "out", chat=False)
    contents = ['"é"\n', '"é"\n{"seed":1}']
    assert column(tmp_path / "out", "_row_hash") == [xxhash.xxh3_128_hexdigest(c.encode()) for c in contents]


def test_kept_columns_keep_their_types(fleet, update, tmp_path):
    for number, tags in enumerate((["x", "y"], ["z", None])):
        kept = {"tag": pa.array(tags).dictionary_encode(), "meta": pa.array(["{}", None], pa.json_())}
        kept["at"] = pa.array([1, None], pa.timestamp("ns", "UTC"))
        parquet(tmp_path / "in" / f"{number}.parquet", text=["a", None], **kept)
    update(tmp_path / "in", tmp_path / "out", keep=list(kept))
    assert records(tmp_path / "out") == afresh(fleet, tmp_path / "in", tmp_path / "out", keep=list(kept))
    assert pq.read_table(tmp_path / "out").schema == pq.read_table(tmp_path / "fresh-out").schema


def test_a_label_that_was_kept_is_not_taken_for_the_classifiers(fleet, tmp_path):
    rows, options = [{"text": "cat", "label": "mine"}], {"model": "m", "task": "classify"}
    fleet.client.run(rows, tmp_path / "out", **options, keep="label")
    [answer] = column(tmp_path / "out", "output_label")
    fleet.client.run(rows, tmp_path / "out", **options, update=True)
    assert column(tmp_path / "out", "label") == [answer]


@pytest.mark.slow
def test_a_row_that_kills_engines_fails_alone_in_an_update(client, supervise, tmp_path):
    supervise(m=fake_model({"die_on": "KILLER"}, retry_seconds=0.01))
    client.run(["a", "KILLER", "b", "KILLER"], tmp_path / "out", model="m", task="embed", update=True)
    assert ["died" in (error or "") for error in column(tmp_path / "out", "error")] == [False, True] * 2


def test_an_update_says_why_no_row_moves_while_it_reads_the_output(update, tmp_path, monkeypatch):
    seen, stored = [], StoredAnswers.read

    def stored_late(*arguments, **options):
        eventually(lambda: "reading the answers of earlier runs" in (now.waiting for now in seen))
        return stored(*arguments, **options)

    monkeypatch.setattr(StoredAnswers, "read", stored_late)
    summary, sent = update(["a"] * 5000, tmp_path / "out", on_progress=seen.append)
    assert (summary.ok, summary.waiting, sent) == (5000, None, 1)


def test_other_parameters_run_every_row_again(update, output):
    update(["a", "b"], output)
    summary, sent = update(["a", "b"], output, max_tokens=2)
    assert (sent, column(output, "text")) == (2, [" a a", " b b"])
    assert summary.notes[-1] == "no row was carried over, since params.max_tokens was None and is now 2"


def test_another_revision_of_the_model_runs_every_row_again(update, tmp_path):
    update(["a", "b"], tmp_path / "out")
    checkpoint = tmp_path / "out.run" / "checkpoint"
    checkpoint.write_text(json.dumps(json.loads(checkpoint.read_text()) | {"revisions": {"m": "old"}}))
    assert [update(["a", "b"], tmp_path / "out")[1] for _ in range(2)] == [2, 0]


def test_failed_rows_are_carried_over_unless_they_are_retried(update, output):
    update(["a", TOO_LONG], output)
    assert update(["b", "a", TOO_LONG], output)[0].failed == 1
    summary, sent = update(["b", "a", TOO_LONG], output, retry_failed=True, truncate_prompt_tokens=-1)
    assert (sent, summary.ok, summary.truncated) == (1, 3, 1)


def test_equal_sampled_rows_each_get_and_keep_an_answer_of_their_own(client, supervise, tmp_path):
    supervise(m=fake_model({"sign_answers": True}))
    greedy = {"text": "a", "sampling_params": {"temperature": 0}}

    def answers(sampled):
        rows = [greedy] * 3 + [{"text": "a"}] * sampled
        client.run(rows, tmp_path / "out", model="m", task="generate", seed=1, update=True, batch_size=1)
        return column(tmp_path / "out", "text")

    first, second = answers(4), answers(6)
    assert (len(set(first[:3])), len(set(second[3:]))) == (1, 6)
    assert second[:7] == first


def test_a_killed_update_leaves_the_output_whole_and_keeps_its_answers(
    redis_server, client, supervise, tmp_path
):
    log, output, source = tmp_path / "runs", tmp_path / "out", tmp_path / "a.parquet"
    engine = {"run_log": log, "wait_on": "WAIT", "fault_folder": tmp_path}
    supervise(m=fake_model(engine))
    client.run(parquet(source, text=texts(10)), output, model="m", task="generate")
    before = records(output)
    parquet(source, text=["one", "two", "WAIT", *texts(9)])
    (tmp_path / "gate").touch()
    words = (source, "-o", output, "--task", "generate", "--update", "--batch-size", 1)
    with command(redis_server.url, *words) as process:
        eventually(lambda: all(answer in saved(tmp_path / "out.run") for answer in (b" one", b" two")))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert records(output) == before and (output / "_SUCCESS").exists()
    (tmp_path / "gate").unlink()
    calls, rows = len(runs(log)), ["two", "WAIT", "one", "three", *texts(9)]
    client.run(parquet(source, text=rows), output, model="m", task="generate", update=True)
    assert (len(runs(log)) - calls, column(output, "text")) == (2, [f" {text}" for text in rows])


class Killed(BaseException):
    """No handler for errors sees this."""


@pytest.mark.parametrize("then_update", [True, False])
def test_an_update_can_end_at_any_change_to_a_file(fleet, update, tmp_path, monkeypatch, output, then_update):
    old, new = ["a", "b", "c"], ["x", "c", "a"]
    steps_left = None

    def fatal_in_turn(change):
        def counted(*arguments):
            nonlocal steps_left
            if steps_left is not None and (steps_left := steps_left - 1) < 0:
                raise Killed
            change(*arguments)

        return counted

    monkeypatch.setattr(Location, "publish", fatal_in_turn(Location.publish))
    monkeypatch.setattr(Location, "remove", fatal_in_turn(Location.remove))
    for steps in range(100):
        source = jsonl(tmp_path / "a.jsonl", *({"text": text} for text in old))
        fleet.client.run(source, output, **GREEDY, overwrite=True, limit=1)
        fleet.client.run(source, output, **GREEDY)  # now in two parts
        jsonl(source, *({"text": text} for text in new))
        steps_left = steps
        try:
            update(source, output)
            break
        except Killed:
            steps_left = None
        try:
            assert update(source, output, update=then_update)[1] <= 1
        except InvalidRequest as refusal:
            assert not then_update and "has changed" in str(refusal)
            assert column(output, "text") == [f" {text}" for text in old]
        else:
            assert column(output, "text") == [f" {text}" for text in new]
    assert 5 < steps < 99


@pytest.mark.parametrize("name", ["out", "out.jsonl"])
def test_an_output_on_s3_is_updated(update, s3, tmp_path, name):
    update(["a", "b"], f"{s3}/{name}")
    assert update(["c", "a"], f"{s3}/{name}")[1] == 1
    fsspec.filesystem("s3").get(f"{s3}/{name}", str(tmp_path / name), recursive=True)
    assert column(tmp_path / name, "text") == [" c", " a"]
    assert not [path for path in fsspec.filesystem("s3").find(s3) if "/update/" in path]


def test_scattered_changes_share_tasks_and_a_shuffled_input_finds_its_vectors(fleet, tmp_path):
    options, rows = {"model": "m", "task": "embed", "batch_size": 4096}, texts(9000)
    fleet.client.run(rows, tmp_path / "out [1]", **options)
    vectors = dict(zip(rows, column(tmp_path / "out [1]", "embedding"), strict=True))
    rows = [f"new {n}" if n % 1000 == 0 else rows[n * 7 % 9000] for n in range(9000)]
    before = fleet.engine_calls()
    fleet.client.run(rows, tmp_path / "out [1]", **options, update=True)
    assert fleet.engine_calls() - before == 1
    for text, vector in zip(rows, column(tmp_path / "out [1]", "embedding"), strict=True):
        assert vector == vectors[text] if text in vectors else len(vector) == 8


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (["a"], {"limit": 1}, "update and limit"),
        (["a"], {"overwrite": True}, "update and overwrite"),
        ([{"custom_id": "a", "body": {}}], {"task": None, "temperature": None}, "batch lines"),
    ],
)
def test_a_mistake_is_refused(fleet, tmp_path, rows, options, cause):
    options = {name: value for name, value in (GREEDY | options).items() if value is not None}
    with pytest.raises(InvalidRequest, match=cause):
        fleet.client.run(rows, tmp_path / "out", **options, update=True)
    assert not (tmp_path / "out").exists()
