"""Several steps for each row, through a fleet. The fake engine answers with its prompt."""

import itertools
import json
import signal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from PIL import Image

from stokehold import InvalidRequest, JobFailed, Step
from stokehold.bulk.sending.dispatch import Dispatcher
from tests.bulk.command import command
from tests.bulk.files import TOO_LONG, column, jsonl, parquet, records
from tests.bulk.reading import save
from tests.support import eventually, fake_model

ANSWER = Step(model="m", task="generate", chat=False, template="{question}", samples=2)
VERDICT = Step(model="m", chat=False, template="{answer}", labels=["yes", "no"])
VECTOR = Step(model="m", task="embed", template="{id}: {answer}", when="verdict = 'yes'")
STEPS = {"answer": ANSWER, "verdict": VERDICT, "vector": VECTOR}
STEPS_FILE = """
[steps.answer]
model = "m"
chat = false
template = "{question}"
samples = 2
params = { max_tokens = 200 }

[steps.check]
model = "m"
task = "generate"
chat = false
template = "check{answer}"
"""


def generate(template, **options):
    return Step(model="m", task="generate", chat=False, template=template, **options)


@pytest.fixture
def sent(sent):
    """Here sent() gives the tasks since the last call."""

    def since_last_call():
        since, sent[:] = sent[:], []
        return since

    return since_last_call


def inputs(tasks):
    return sorted(input for task in tasks for input in task)


@pytest.fixture
def questions(tmp_path):
    return save(tmp_path / "questions.csv", "id,question\n1,yes\n2,no\n3,\n")


def test_each_step_adds_its_columns_and_reads_the_earlier_ones(fleet, questions, output):
    summary = fleet.client.run(questions, output, steps=STEPS, keep="id")
    assert (summary.rows, summary.ok, summary.failed, summary.complete) == (6, 4, 2, True)
    rows = sorted(records(output), key=lambda row: (row["id"], row["answer_sample"]))
    assert [(row["id"], int(row["answer_sample"]), row["verdict"] or None) for row in rows] == [
        *[("1", 0, "yes"), ("1", 1, "yes"), ("2", 0, "no"), ("2", 1, "no"), ("3", 0, None), ("3", 1, None)]
    ]
    assert [bool(row["vector"]) for row in rows] == [True, True, False, False, False, False]
    assert [row["error"] or None for row in rows[3:]] == [None, *["answer: question is empty"] * 2]
    assert {"answer_finish_reason", "answer_prompt_tokens", "verdict_probs", "verdict_coverage"} < rows[
        0
    ].keys()
    assert ("_answer_hash" in rows[0]) == (output.suffix != ".csv")
    assert fleet.client.run(questions, output, steps=STEPS, keep="id").resumed == 6


def test_an_update_runs_only_what_an_edit_has_changed(fleet, sent, questions, output):
    def update(**edits):
        sent()
        fleet.client.run(questions, output, steps=STEPS | edits, update=True)
        return inputs(sent())

    fleet.client.run(questions, output, steps=STEPS)
    edited = VECTOR | {"template": "passage:{answer}", "when": "true"}
    with pytest.raises(InvalidRequest, match=r"step vector: template was .*--update"):
        fleet.client.run(questions, output, steps=STEPS | {"vector": edited})
    assert update(vector=edited) == ["passage: no", "passage: yes"]
    assert update(vector=edited) == []
    assert update(vector=edited, answer=ANSWER | {"samples": 3}) == ["no", "yes"]
    assert update(vector=edited, verdict=VERDICT | {"labels": ["no", "yes", "maybe"]}) == [" no", " yes"]
    assert sum(map(bool, column(output, "vector"))) == 4


def test_a_retry_runs_only_the_step_that_failed(fleet, sent, tmp_path):
    rows, steps = [{"a": "x", "b": TOO_LONG}], {"one": generate("{a}"), "two": generate("{one} {b}")}
    assert fleet.client.run(rows, tmp_path / "out", steps=steps).first_error.startswith("two: ")
    sent()
    steps["two"] |= {"truncate_prompt_tokens": -1, "max_tokens": None}
    summary = fleet.client.run(rows, tmp_path / "out", steps=steps, retry_failed=True)
    assert (summary.ok, summary.truncated, inputs(sent())) == (1, 1, [f" x {TOO_LONG}"])


def test_a_retry_with_a_limit_keeps_the_other_steps_answers_too(fleet, sent, tmp_path):
    rows, output = [{"a": "x", "b": TOO_LONG}, {"a": "y", "b": "z"}], tmp_path / "out"
    steps = {"one": generate("{a}"), "two": generate("{one} {b}")}
    fleet.client.run(rows, output, steps=steps, limit=1)
    sent()
    steps["two"] |= {"truncate_prompt_tokens": -1}
    summary = fleet.client.run(rows, output, steps=steps, limit=1, retry_failed=True)
    assert (summary.ok, summary.complete, inputs(sent())) == (1, False, [f" x {TOO_LONG}"])
    assert fleet.client.run(rows, output, steps=steps).ok == 2
    assert len(records(output)) == 2


def test_a_retry_whose_limit_would_drop_rows_is_refused_before_it_sends_any(fleet, sent, tmp_path):
    rows, output = [{"a": TOO_LONG}, {"a": "y"}], tmp_path / "out"
    steps = {"one": generate("{a}", samples=2)}
    fleet.client.run(rows, output, steps=steps)
    sent()
    with pytest.raises(InvalidRequest, match="the limit would drop some of its 4 rows"):
        fleet.client.run(rows, output, steps=steps, limit=1, retry_failed=True)
    assert (sent(), len(records(output))) == ([], 4)
    assert fleet.client.run(rows, output, steps=steps, limit=2, retry_failed=True).rows == 4


def test_an_update_keeps_equal_rows_answers_in_order_though_a_later_step_repeats_them(fleet, tmp_path):
    numbers = itertools.count()
    draw = Step(lambda table: [next(numbers) for _ in table["text"]], version=1, adds={"draw": "int64"})
    steps = {"draw": draw, "say": generate("{draw}", samples=2)}
    fleet.client.run(["a", "a"], tmp_path / "out", steps=steps)
    fleet.client.run(["b", "a", "a", "a"], tmp_path / "out", steps=steps, update=True)
    assert column(tmp_path / "out", "draw") == [2, 2, 0, 0, 1, 1, 3, 3]


def test_steps_that_ask_one_model_about_a_row_share_its_task(fleet, sent, tmp_path):
    rows = [{"text": "a", "n": 1}, {"text": "b", "n": 2}, {"text": "c", "n": None}]
    steps = {
        "who": generate("{text} who", max_tokens=1),
        "why": generate("{text} why {n}", when="text <> 'a'"),
    }
    fleet.client.run(rows, tmp_path / "out", steps=steps, batch_size=1)
    assert sent() == [["a who"], ["b who", "b why 2"], ["c who"]]
    assert [(row["who"], row["why"], row["error"]) for row in records(tmp_path / "out")] == [
        *[(" a", None, None), (" b", " b why 2", None), (" c", None, "why: n is missing or null")]
    ]
    steps["why"] = generate("{text} why")
    fleet.client.run(rows, tmp_path / "out", steps=steps, update=True)
    assert (inputs(sent()), column(tmp_path / "out", "who")) == (
        ["a why", "b why", "c why"],
        [" a", " b", " c"],
    )


def test_samples_have_seeds_of_their_own(fleet, tmp_path, monkeypatch):
    seeds, answer = [], Dispatcher.answer

    def record(self, model, request):
        seeds.extend(params["seed"] for params in request.row_params)
        return answer(self, model, request)

    monkeypatch.setattr(Dispatcher, "answer", record)
    rows = [{"text": "a"}, {"text": "b", "sampling_params": '{"seed": 20}'}]
    fleet.client.run(rows, tmp_path / "out", steps={"a": generate("{text}", samples=2, seed=7)})
    assert seeds == [7, 8, 20, 21]


def test_a_later_step_reads_the_input_as_the_first_does(fleet, tmp_path):
    source = jsonl(tmp_path / "a.jsonl", {"x": 1}, {"x": 2.5}, {"x": 2**70}, {"x": ["é"]}, "broken")
    steps = {"one": generate("{x}"), "two": generate("{x}", when="one is not null")}
    fleet.client.run(source, tmp_path / "out", steps=steps)
    expected = [" 1", " 2.5", f" {2**70}", " ['é']", None]
    assert column(tmp_path / "out", "one") == column(tmp_path / "out", "two") == expected
    assert column(tmp_path / "out", "error")[-1].startswith("line 5: ")


def test_a_function_is_called_again_only_for_new_rows_or_a_new_version(fleet, tmp_path):
    seen = []

    def count(table):
        seen.extend(table["answer"].to_pylist())
        return {"letters": pc.utf8_length(table["answer"])}

    def run(texts, version):
        steps = {"answer": generate("{text}"), "count": Step(count, version=version)}
        steps["long"] = generate("{letters}", when="letters > 2")
        seen.clear()
        fleet.client.run(texts, tmp_path / "out", steps=steps, update=True)
        return sorted(seen)

    assert run(["a", "bb"], 1) == [" a", " bb"]
    assert run(["ccc", "a", "bb"], 1) == [" ccc"]
    assert run(["ccc", "a", "bb"], 2) == [" a", " bb", " ccc"]
    assert column(tmp_path / "out", "long") == [" 4", None, " 3"]


def test_a_function_that_always_fails_stops_the_run(fleet, tmp_path):
    steps = {"f": Step(lambda table: 1 / 0, version=1, adds={"n": "int64"}), "a": generate("{n}")}
    with pytest.raises(JobFailed, match="all failed alike: f: ZeroDivisionError"):
        fleet.client.run(["a"] * 5, tmp_path / "out", steps=steps, stop_after_failures=3)


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_map_repeats_a_row_for_each_sample(fleet, kind):
    out = pa.table(fleet.client.map(kind({"id": [7, 8], "question": ["no", "yes"]}), steps=STEPS))
    assert out.select(["id", "answer_sample", "verdict"]).to_pydict() == {
        "id": [7, 7, 8, 8],
        "answer_sample": [0, 1, 0, 1],
        "verdict": ["no", "no", "yes", "yes"],
    }
    assert not [name for name in out.column_names if name.endswith("_hash")]


def test_rows_reach_the_last_step_while_the_first_still_runs(fleet, tmp_path):
    seen = []

    def rows():
        yield from ["a"] * 4096
        eventually(lambda: seen and seen[-1].ok)

    embed = Step(model="m", task="embed")
    steps = {"one": embed, "two": embed | {"template": "{one_prompt_tokens}"}}
    assert fleet.client.run(rows(), tmp_path / "out", steps=steps, on_progress=seen.append).ok == 4096


@pytest.mark.parametrize("name", ["out", pytest.param("out.jsonl", marks=pytest.mark.slow)])
def test_a_killed_run_loses_no_row_and_asks_for_no_saved_answer_again(
    redis_server, client, supervise, sent, tmp_path, name
):
    supervise(m=fake_model({"wait_on": "check WAIT", "fault_folder": tmp_path, "sign_answers": True}))
    gate = tmp_path / "gate"
    gate.touch()
    source = parquet(tmp_path / "a.parquet", question=["same", "WAIT", "same"])
    steps, output = save(tmp_path / "steps.toml", STEPS_FILE), tmp_path / name
    with command(
        redis_server.url, source, "-o", output, "--steps", steps, "--batch-size", 1, model=None
    ) as process:
        eventually(
            lambda: (
                output.exists()
                and any(output.glob("*") if output.is_dir() else [1])
                and len(records(output)) == 4
            )
        )
        process.kill()
        assert process.wait() == -signal.SIGKILL
    gate.unlink()
    summary = client.run(source, output, steps=steps)
    assert [prompt.startswith("check WAIT") for prompt in inputs(sent())] == [True, True]
    assert (summary.ok, summary.resumed, len(set(column(output, "answer")))) == (6, 4, 6)
    assert not (tmp_path / f"{name}.run" / "answers").exists()


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        ({"a": generate("{b}"), "b": generate("{text}")}, {}, "step a: .*unknown column 'b'"),
        ({"a": generate("{text}", when="txet = 1")}, {}, "step a: when: .*txet"),
        ({"a": generate("{text}", when="count(*) > 1")}, {}, "step a: when: "),
        ({"a": generate("{text}", tempreature=1)}, {}, "step a: .*did you mean 'temperature'"),
        ({"a": generate("{text}", limit=1)}, {}, "limit is not an option of a step"),
        ({"a": generate("{text}")}, {"template": "{text}"}, "template is an option of each step"),
        ({"a": generate("{text}"), "a_error": generate("{text}")}, {}, "two columns called 'a_error'"),
        ({"row": generate("{text}")}, {}, "two columns called 'row'"),
        ({"a": {"template": "{text}"}}, {}, "step a: name its model"),
        ({"a": generate("{text}", samples=10**6)}, {}, "10,000 rows of one at most"),
        ({"a": generate("{text}"), "f": len}, {}, "step f: .*version"),
        ({"a": generate("{text}"), "f": Step(len)}, {}, "step f: version"),
        ({"a": generate("{text}"), "f": Step(lambda t: {"n": []}, version=1)}, {}, "step f: .*adds="),
        ({}, {}, "at least one must have a model"),
        ("missing.toml", {}, "missing.toml cannot be read"),
        (None, {"samples": 2}, "options of a step"),
    ],
)
def test_a_mistake_is_refused_before_any_work(fleet, tmp_path, steps, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        fleet.client.run(["a"], tmp_path / "out", steps=steps, **options)
    assert not list(tmp_path.iterdir())


def test_a_preview_runs_a_random_sample_forecasts_the_whole_and_writes_nothing(fleet, sent, tmp_path):
    source = parquet(tmp_path / "a.parquet", id=range(9000), question=["yes"] * 9000)
    summary = fleet.client.run(source, tmp_path / "out", steps=STEPS, preview=20)
    preview, rows = summary.preview, [row["row"] for row in summary.preview.sample]
    assert (summary.rows, len(set(rows)), len(inputs(sent()))) == (40, 20, 3 * 40)
    assert rows[0] < 4096 < rows[-1]
    assert preview.sample[0]["vector_prompt"] == f"{rows[0] - 1}:  yes"
    assert (preview.rows, preview.prompt_tokens, preview.completion_tokens) == (
        18_000,
        18_000 * 4,
        summary.completion_tokens * 450,
    )
    assert 0 < preview.seconds[0] < preview.seconds[1]
    assert list(tmp_path.iterdir()) == [source]


def test_a_preview_of_labels_shows_the_conversation_and_the_label(fleet, questions):
    with command(
        fleet.url, questions, "--column", "question", "--labels", "yes,no", "--preview", 3
    ) as process:
        assert "prompt: [user] no\ntext: no\nlabel: no\n" in process.stdout.read()


def test_the_command_previews_with_no_output(fleet, questions):
    words = (questions, "--template", "Is it {question}?", "--system", "Be brief.", "--preview", 9)
    with command(fleet.url, *words) as process:
        shown = process.stdout.read()
        assert process.wait() == 3
    assert "── questions.csv, row 2\nprompt: " in shown and "Be brief." in shown
    assert "text:  Is it no?" in shown and "The whole run: 3 rows, about " in shown
    with command(fleet.url, *words, "--json") as process:
        assert len(json.load(process.stdout)["preview"]["sample"]) == 3
    with command(fleet.url, questions) as process:
        assert "name the output" in process.stderr.read()


def test_a_limited_run_goes_on_with_rows_that_were_sorted_on_disk(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr("stokehold.bulk.sending.planner.MEMORY_ROWS", 5)
    texts = [letter * 300 for letter in "abcabcabc"]
    source, output = parquet(tmp_path / "a.parquet", text=texts), tmp_path / "out"
    steps = {"a": generate("{text} a", samples=2), "b": generate("{text} b"), "c": generate("{b}")}
    assert not fleet.client.run(source, output, steps=steps, limit=2).complete
    assert fleet.client.run(source, output, steps=steps).resumed == 4
    assert column(output, "c") == [f" {text} b" for text in texts for _ in range(2)]


def test_chunks_are_cut_for_the_first_step_and_later_ones_read_them(fleet):
    frame = pd.DataFrame({"id": [1, 2], "text": ["one two three", "four"]})
    steps = {"a": generate("{text}", samples=2), "b": generate("{id} {text}{a}", when="chunk = 0")}
    out = fleet.client.map(frame, steps=steps, chunk_tokens=2)
    assert out[["id", "text"]].to_numpy().tolist()[::2] == [[1, "one two"], [1, "three"], [2, "four"]]
    assert list(out["b"].fillna(""))[1::2] == [" 1 one two one two", "", " 2 four four"]


def test_an_image_goes_to_the_steps_that_read_no_answer(fleet, sent, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    look = {"model": "m", "task": "generate"}
    steps = {"a": look | {"template": "What?"}, "b": look | {"template": "Why?"}, "c": generate("{a} {b}")}
    assert fleet.client.run(tmp_path / "a.png", tmp_path / "out", steps=steps).ok == 1
    assert [["image_url" in str(prompt) for prompt in task] for task in sent()] == [[True, True], [False]]


def test_an_empty_input_gives_the_steps_columns(fleet, tmp_path):
    source = save(tmp_path / "a.csv", "id,question\n")
    assert fleet.client.run(source, tmp_path / "out", steps=STEPS).complete
    assert "vector" in pd.read_parquet(tmp_path / "out")


def test_a_key_that_only_late_rows_have_is_not_left_in_a_system_message_unnoticed(fleet, tmp_path):
    rows = [{"text": "a", "id": 1}] * 4096 + [{"text": "a", "id": 2, "persona": "pirate"}]
    steps = {"a": Step(model="m", system="Be {persona}", when="id = 2")}
    assert "names persona" in fleet.client.run(rows, tmp_path / "out", steps=steps).first_error
