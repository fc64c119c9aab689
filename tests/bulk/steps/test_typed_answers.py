"""The fake engine repeats its prompt, so each prompt here is the answer that the model gives."""

import datetime
import enum
import json
import math
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from stokehold import InvalidRequest, JobFailed
from stokehold.bulk.steps.columns.generated import SchemaColumns, TextColumns
from stokehold.bulk.steps.columns.pooled import PoolColumns
from stokehold_core.jobs.results import RowsResult
from tests.bulk.command import command
from tests.bulk.files import column, jsonl, records


class Team(enum.Enum):
    BILLING = "billing"
    BUGS = "bugs"


class Customer(pydantic.BaseModel):
    name: str
    since: datetime.date | None = None


class Step(pydantic.BaseModel):
    then: list["Step"] = []


class Ticket(pydantic.BaseModel):
    team: Team
    stars: Literal[1, 2, 3]
    cost: float | None = None
    orders: list[int] = []
    urgent: bool = False
    at: datetime.datetime | None = None
    customer: Customer | None = None
    code: int | str | None = None
    rest: dict[str, Any] | None = None
    plan: Step | None = None

    @pydantic.field_validator("orders")
    @classmethod
    def _distinct(cls, orders):
        assert len(set(orders)) == len(orders), "an order is named twice"
        return orders


LEAST = {"team": "bugs", "stars": 1}
FULL = LEAST | {
    "cost": 2,
    "orders": [2**53 + 1],
    "urgent": True,
    "at": "2024-02-01T12:00:00+01:00",
    "customer": {"name": "A", "since": "2020-01-31"},
    "code": "x",
    "rest": {"k": [1]},
    "plan": {"then": [{"then": []}]},
}


@pytest.fixture
def answer(fleet, tmp_path):
    def answer(answers, output="out", **options):
        texts = [json.dumps(each) if isinstance(each, dict) else each for each in answers]
        summary = fleet.client.run(texts, tmp_path / output, **{"model": "m", "task": "generate"} | options)
        return summary, records(tmp_path / output)

    return answer


def read(schema, *answers):
    """The rows that these answers give, with no model."""
    texts = [json.dumps(each) if isinstance(each, dict) else each for each in answers]
    outputs = [{"text": text, "choices": [{}], "usage": {"completion_tokens": 1}} for text in texts]
    found = SchemaColumns(schema).read(texts, RowsResult.model_construct(outputs=outputs))
    errors = list(map(found.errors.get, range(len(texts))))
    return pa.table(found.typed | {"error": errors}).to_pylist()


@pytest.mark.parametrize("schema", [Ticket, Ticket.model_json_schema()], ids=["model", "dict"])
def test_each_property_becomes_a_typed_column(answer, tmp_path, schema):
    _, (full, least) = answer([FULL, LEAST], schema=schema)
    stored = pq.read_table(tmp_path / "out").schema
    assert [stored.field(name).type for name in FULL] == [
        *(pa.string(), pa.int64(), pa.float64(), pa.list_(pa.int64()), pa.bool_(), pa.timestamp("us", "UTC")),
        pa.struct({"name": pa.string(), "since": pa.date32()}),
        *[pa.json_()] * 3,
    ]
    assert [full[name] for name in FULL] == [
        *("bugs", 1, 2.0, [2**53 + 1], True, datetime.datetime(2024, 2, 1, 11, tzinfo=datetime.UTC)),
        {"name": "A", "since": datetime.date(2020, 1, 31)},
        *('"x"', '{"k":[1]}', '{"then":[{"then":[]}]}'),
    ]
    assert (least["urgent"], least["orders"], least["customer"]) == (False, [], None)


def test_typed_answers_go_to_jsonl_and_csv_too(answer):
    _, [line] = answer([FULL], "out.jsonl", schema=Ticket)
    assert {name: line[name] for name in FULL} == FULL | {"at": "2024-02-01T11:00:00+00:00"}
    _, [cells] = answer([FULL], "out.csv", schema=Ticket)
    assert (cells["team"], cells["urgent"], json.loads(cells["customer"])) == (
        "bugs",
        "true",
        FULL["customer"],
    )


def test_an_answer_that_does_not_fit_fails_its_row_and_keeps_its_text(answer):
    wrong = {
        "I cannot say": "does not fit the schema",
        "[1]": "should be an object",
        json.dumps({"team": "bugs"}): "stars: Field required",
        json.dumps(LEAST | {"team": "sales"}): "team: Input should be 'billing' or 'bugs'",
        json.dumps(LEAST | {"orders": [1, 1]}): "an order is named twice",
        json.dumps(LEAST | {"orders": [2**64]}): "orders is not a value of the type list",
        json.dumps(LEAST | {"at": "2024-02-01T12:00:00"}): "at is not a value of the type timestamp",
        json.dumps(LEAST | {"cost": math.nan}): "does not fit the schema",
    }
    summary, (first, *rows, last) = answer([LEAST, *wrong, FULL], schema=Ticket, batch_size=100)
    assert (summary.ok, summary.failed, first["team"], last["cost"]) == (2, len(wrong), "bugs", 2)
    assert "does not fit" in summary.first_error
    for row, (text, cause) in zip(rows, wrong.items(), strict=True):
        assert (row["text"].strip(), row["team"]) == (text, None)
        assert cause in row["error"]


def test_a_json_schema_says_where_an_answer_does_not_fit():
    [row] = read(Ticket.model_json_schema(), LEAST | {"team": "sales"})
    assert "$.team: 'sales' is not one of" in row["error"]


class Address(pydantic.BaseModel):
    city: str
    country: str = "UK"


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Name")
    team: Literal["billing", "bugs"]
    homes: list[Address]
    tags: list[str] = pydantic.Field(default_factory=lambda: ["new"])

    @pydantic.field_validator("name")
    @classmethod
    def _tidy(cls, name):
        return name.strip().title()

    @pydantic.field_validator("team", mode="before")
    @classmethod
    def _lower(cls, team):
        return team.lower()

    @pydantic.computed_field
    def letters(self) -> int:
        return len(self.name)


def test_columns_hold_what_a_pydantic_model_makes_of_the_answer():
    [row] = read(Person, {"Name": " ada ", "team": "BUGS", "homes": [{"city": "York"}]})
    made = {"Name": "Ada", "team": "bugs", "homes": [{"city": "York", "country": "UK"}], "tags": ["new"]}
    assert row == made | {"letters": 3, "error": None}


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
ADDRESS, YORK = Address.model_json_schema(), {"city": "York"}
IN_THE_UK = YORK | {"country": "UK"}


def having(**properties):
    return {"type": "object", "properties": properties}


CAT = having(kind={"const": "cat"}, lives=NUMBER | {"default": 9})
DOG = having(kind={"const": "dog"}, tricks=NUMBER | {"default": 0})


@pytest.mark.parametrize(
    ("schema", "given", "made"),
    [
        pytest.param(having(home=ADDRESS), {"home": YORK}, {"home": IN_THE_UK}, id="nested default"),
        pytest.param(
            having(homes={"type": "array", "items": {"anyOf": [ADDRESS, {"type": "null"}]}}),
            {"homes": [YORK, None]},
            {"homes": [IN_THE_UK, None]},
            id="default in a list",
        ),
        pytest.param(
            having(n={"$ref": "#/$defs/n"}) | {"$defs": {"n": NUMBER | {"default": 7}}},
            {},
            {"n": 7},
            id="default behind a reference",
        ),
        pytest.param(
            having(home=ADDRESS | {"default": YORK}), {}, {"home": IN_THE_UK}, id="default in a default"
        ),
        pytest.param(
            having(next={"$ref": "#", "default": {}}), {}, {"next": "{}"}, id="default that holds itself"
        ),
        pytest.param(
            having(a=TEXT) | {"allOf": [having(b=NUMBER), ADDRESS]},
            {"a": "x", "b": 1} | YORK,
            {"a": "x", "b": 1} | IN_THE_UK,
            id="allOf",
        ),
        pytest.param(
            having(home={"allOf": [ADDRESS, having(floor=NUMBER)]}),
            {"home": YORK | {"floor": 2}},
            {"home": IN_THE_UK | {"floor": 2}},
            id="nested allOf",
        ),
        pytest.param(
            having(floor=NUMBER) | {"$ref": "#/$defs/address", "$defs": {"address": ADDRESS}},
            YORK | {"floor": 2},
            IN_THE_UK | {"floor": 2},
            id="properties beside a reference",
        ),
        pytest.param(
            {"oneOf": [CAT, DOG]}, {"kind": "dog"}, {"kind": "dog", "lives": None, "tricks": 0}, id="oneOf"
        ),
        pytest.param(
            having(kind=TEXT) | {"if": having(kind={"const": "cat"}), "then": CAT, "else": DOG},
            {"kind": "cat"},
            {"kind": "cat", "lives": 9, "tricks": None},
            id="if",
        ),
    ],
)
def test_columns_hold_what_a_json_schema_makes_of_the_answer(schema, given, made):
    assert read(schema, given) == [made | {"error": None}]


def test_a_run_stops_when_max_tokens_cuts_every_answer_short(answer):
    with pytest.raises(JobFailed, match="cut short by max_tokens"):
        answer([LEAST] * 50, schema=Ticket, max_tokens=2, stop_after_failures=5)


def test_no_column_hides_another(fleet, tmp_path):
    schema = {"properties": {"text": {"type": "string"}, "id": {"type": "integer"}}}
    rows = [{"prompt": '{"text":"a","id":1}', "id": 7}]
    fleet.client.run(rows, tmp_path / "out", model="m", task="generate", schema=schema, keep="id")
    [row] = records(tmp_path / "out")
    assert (row["output_text"], row["id"], row["input_id"], row["text"]) == (
        "a",
        1,
        7,
        " " + rows[0]["prompt"],
    )


def test_the_command_takes_a_schema_file_and_refuses_to_resume_with_another(fleet, tmp_path):
    source, file = jsonl(tmp_path / "a.jsonl", {"text": json.dumps(LEAST)}), tmp_path / "schema.json"
    file.write_text(json.dumps(Ticket.model_json_schema()), "utf-8-sig")
    with command(
        fleet.url, source, "-o", tmp_path / "out", "--task", "generate", "--schema", file
    ) as process:
        assert process.wait() == 0
    assert column(tmp_path / "out", "stars") == [1]
    with pytest.raises(InvalidRequest, match="schema was"):
        fleet.client.run(source, tmp_path / "out", model="m", task="generate", schema=Customer)


DOUBLING = {
    "properties": {"a": {"$ref": "#/$defs/0"}},
    "$defs": {str(n): {"properties": dict.fromkeys("abcd", {"$ref": f"#/$defs/{n + 1}"})} for n in range(12)}  # noqa: RUF024
    | {"12": {"type": "string"}},
}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": "missing.json"}, "the schema missing.json cannot be read"),
        ({"schema": __file__}, "is not valid JSON"),
        ({"schema": {"type": "string"}}, "must describe an object"),
        ({"schema": {"properties": {"a": {"type": "text"}}}}, r"schema: \$.properties.a.type"),
        ({"schema": {"properties": {"a": {"$ref": "other.json"}}}}, "names no part of this schema"),
        ({"schema": DOUBLING}, "over 10000 parts"),
        ({"schema": Ticket(**LEAST)}, "a pydantic model's class"),
        ({"schema": Ticket, "n": 2}, "n cannot be combined with schema"),
        ({"schema": Ticket, "response_format": {"type": "json_object"}}, "response_format cannot be"),
        ({"schema": Ticket, "labels": "a,b"}, "not both"),
        ({"labels": "a"}, "give 2 to 1000 labels"),
        ({"labels": "a,b,a"}, "each once"),
        ({"labels": ["a", "b\n"]}, "printable"),
        ({"labels": "a,b", "logprobs": 0}, "logprobs cannot be combined with labels"),
        ({"labels": "a,b", "n": 2}, "n cannot be combined with labels"),
        ({"labels": "a,b", "task": "embed"}, "needs task generate"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(answer, tmp_path, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        answer(["a"], **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("given", [{"labels": "billing, bug"}, {"params": {"labels": ["billing", "bug"]}}])
def test_labels_give_a_label_its_probabilities_and_their_coverage(fleet, answer, given):
    _, [row] = answer(["a bug"], **given)
    alone = fleet.client.generate("m", "a bug", labels=["billing", "bug"]).result()
    assert (row["label"], row["text"]) == ("bug", "bug")
    assert (row["probs"], row["coverage"]) == (alone.probs, alone.coverage)


@pytest.mark.parametrize(("unsure", "notes"), [(1, []), (3, ["coverage is under 10% in 3 of 8 new answers"])])
@pytest.mark.parametrize("options", [{}, {"ask": {"kind": "{text}"}}], ids=["one question", "ask"])
def test_the_summary_says_when_coverage_is_low_on_many_rows(answer, options, unsure, notes):
    summary, _ = answer(["sales"] * unsure + ["bug"] * (8 - unsure), labels="billing,bug", **options)
    assert (summary.ok, [note.partition(",")[0] for note in summary.notes]) == (8, notes)


@pytest.mark.parametrize("output", ["out", "out.jsonl"])
def test_a_thousand_labels_are_written_and_carried_over(answer, output):
    labels = [f"class {number}" for number in range(1000)]
    answer(["class 999"], output, labels=labels)
    summary, rows = answer(["class 7", "class 999"], output, labels=labels, update=True)
    assert summary.resumed == 1
    assert [(row["label"], list(row["probs"])) for row in rows] == [
        ("class 7", labels),
        ("class 999", labels),
    ]


def test_a_row_with_other_labels_fails(fleet, tmp_path):
    rows = [{"text": "c", "sampling_params": {"labels": ["a", "c"]}}]
    fleet.client.run(rows, tmp_path / "out", model="m", task="generate", labels="a,b")
    assert column(tmp_path / "out", "error") == ["a row cannot have labels of its own"]


@pytest.mark.parametrize(
    ("reasons", "said"), [(["stop", "stop", "length"], "length"), (["stop", "tool_calls", "stop"], "stop")]
)
def test_a_sample_that_was_cut_short_does_not_hide_behind_the_first(reasons, said):
    choices = [{"text": "a", "finish_reason": reason} for reason in reasons]
    output = {"text": "a", "choices": choices, "usage": {"completion_tokens": 3}}
    answers = TextColumns().read(["prompt"], RowsResult.model_construct(outputs=[output]))
    assert answers.fixed["finish_reason"] == [said]


@pytest.mark.parametrize("task", ["classify", "pool"])
def test_a_classifiers_answer_is_typed_and_a_kept_label_keeps_its_name(fleet, tmp_path, task):
    rows = [{"text": "cat", "label": 7}, {"text": ["cat", "dog"], "label": 8}]
    fleet.client.run(rows, tmp_path / "out", model="m", task=task, keep="label")
    one, several = records(tmp_path / "out")
    [alone] = fleet.client.pool("m", "cat").result().data
    assert (one["label"], one["output_label"], one["probs"]) == (7, alone["label"], alone["probs"])
    assert (several["output_label"], len(json.loads(several["data"]))) == (None, 2)


def test_a_row_with_one_text_has_its_entities():
    rome = {"label": "LOC", "text": "Rome", "start": 3, "end": 7, "score": 0.9}
    found = ([[rome]], [[]], [[rome], [rome]])
    outputs = [{"task": "token_classify", "data": [[[1.0]]] * len(each), "entities": each} for each in found]
    columns = PoolColumns("token_classify")
    answers = columns.read(["In Rome", "Here", ["In Rome"] * 2], RowsResult.model_construct(outputs=outputs))
    [field] = columns.typed
    assert pa.array(answers.typed["entities"], field.type).to_pylist() == [[rome], [], None]
