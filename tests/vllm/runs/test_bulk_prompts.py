"""What a run sends to a real instruct model, and the labels that come back."""

import json

import pytest

from tests.bulk.files import records
from tests.bulk.reading import save

pytestmark = pytest.mark.vllm

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Germany": "Berlin",
    "Egypt": "Cairo", "Russia": "Moscow", "China": "Beijing", "Greece": "Athens", "Portugal": "Lisbon",
    "Austria": "Vienna", "Poland": "Warsaw", "Ireland": "Dublin", "Norway": "Oslo", "Sweden": "Stockholm",
    "Finland": "Helsinki", "Denmark": "Copenhagen", "Hungary": "Budapest", "Thailand": "Bangkok",
    "Kenya": "Nairobi", "Peru": "Lima", "Cuba": "Havana", "Iran": "Tehran", "Iraq": "Baghdad",
}  # fmt: skip
PRAISE = [
    "I loved every minute of it.", "A wonderful film with a great cast.", "The best meal I have ever had.",
    "Excellent service and friendly staff.", "It works perfectly, and I am very happy.",
    "Beautiful, moving and funny.", "Great value, I would buy it again.", "A delightful place to stay.",
]  # fmt: skip
BLAME = [
    "I hated every minute of it.", "A terrible film with an awful cast.", "The worst meal I have ever had.",
    "Poor service and rude staff.", "It broke at once, and I am very angry.",
    "Dull, ugly and stupid.", "A waste of money, never again.", "A dirty and noisy place to stay.",
]  # fmt: skip


@pytest.fixture
def run(chat, tmp_path):
    def run(data, **options):
        summary = chat.client.run(data, tmp_path / "out", model=chat.name, overwrite=True, **options)
        assert summary.failed == 0, summary.first_error
        return records(tmp_path / "out"), summary

    return run


def test_a_csv_of_questions_gets_answers(run, chat, tmp_path):
    source = save(
        tmp_path / "a.csv", "prompt\nWhat is the capital of France?\nWhat is the capital of Japan?\n"
    )
    (france, japan), _ = run(source, temperature=0, max_tokens=8)
    assert "Paris" in france["text"] and "Tokyo" in japan["text"]
    [plain, _], _ = run(source, chat=False, temperature=0, max_tokens=8)
    assert plain["text"] == chat.generate("What is the capital of France?", temperature=0, max_tokens=8).text
    assert plain["text"] != france["text"]


def test_each_row_has_its_own_system_message(run):
    rows = [{"text": "What is your name?", "name": name} for name in ("Alice", "Bob")]
    (alice, bob), _ = run(rows, system="Your name is {name}.", temperature=0, max_tokens=8)
    assert "Alice" in alice["text"] and "Bob" in bob["text"]


def test_a_long_row_is_cut_and_its_system_message_is_not(run):
    options = {"system": "Your name is Alice.", "return_prompt_text": True, "max_tokens": 1}
    [row], _ = run(["word " * 2000], truncate_prompt_tokens=40, **options)
    [choice] = json.loads(row["choices"])
    assert row["truncated"] and 30 < row["prompt_tokens"] <= 40
    assert choice["prompt_text"].startswith(
        "<|im_start|>system\nYour name is Alice.<|im_end|>\n<|im_start|>user"
    )
    assert choice["prompt_text"].endswith("<|im_start|>assistant\n")


def test_a_row_is_cut_short_if_only_a_later_sample_is(run):
    # Each sample is one token, "A" or "B", and only "A" ends it.
    toss = {"allowed_token_ids": [49, 50], "stop_token_ids": [49], "max_tokens": 1, "temperature": 2}
    rows = [run(["Yes or no?"], n=3, seed=seed, **toss)[0][0] for seed in range(6)]
    reasons = [[choice["finish_reason"] for choice in json.loads(row["choices"])] for row in rows]
    assert any(first == "stop" and "length" in later for first, *later in reasons)
    assert [row["finish_reason"] for row in rows] == ["length" if "length" in r else "stop" for r in reasons]


def test_a_label_gets_nothing_for_a_token_that_only_begins_it(run):
    [row], _ = run(["What is the capital of Japan?"], labels="Tokyo,Thessaloniki")
    assert (row["label"], row["text"]) == ("Tokyo", "Tokyo") and row["probs"]["Tokyo"] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"template": "What is the capital of {text}?"}, 18),
        ({"template": "The capital of {text} is the city of", "chat": False}, 24),
    ],
    ids=["chat", "plain"],
)
def test_countries_get_their_capitals(run, options, least):
    rows, _ = run(list(CAPITALS), labels=list(CAPITALS.values()), **options)
    right = sum(row["label"] == capital for row, capital in zip(rows, CAPITALS.values(), strict=True))
    assert right >= least


def test_reviews_are_labelled_and_the_summary_shows_how_little_the_labels_held(run):
    template = "What is the sentiment of this review? {text}"
    rows, summary = run(PRAISE + BLAME, template=template, labels="positive,negative")
    right = [
        row["label"] == label for row, label in zip(rows, ["positive"] * 8 + ["negative"] * 8, strict=True)
    ]
    assert sum(right) >= 13
    assert any("coverage is under 10%" in note for note in summary.notes)


@pytest.mark.parametrize(
    "labels",
    [
        ["review_good", "review_bad", "other"],
        [str(number) for number in range(1, 11)],
        ["bug", "bug report"],
        ["正面", "负面", "😀"],
    ],
    ids=["alike", "numbers", "one within another", "bytes"],
)
def test_each_label_has_its_own_probability(run, chat, labels):
    [row], _ = run(["Rate this: it was fine."], labels=labels)
    alone = chat.generate([{"role": "user", "content": "Rate this: it was fine."}], labels=labels)
    assert (row["label"], row["text"]) == (alone.label, alone.label)
    assert row["probs"] == pytest.approx(alone.probs, abs=1e-3)
    assert row["coverage"] == pytest.approx(alone.coverage, rel=1e-2)
    assert len(set(row["probs"].values())) == len(labels) and min(row["probs"].values()) > 0


def test_each_question_gets_its_own_label(run):
    ask = {"first": "The capital of {a} is the city of", "second": "The capital of {b} is the city of"}
    [row], _ = run([{"a": "Japan", "b": "France"}], ask=ask, labels="Paris,Tokyo", chat=False)
    assert (row["first"], row["second"]) == ("Tokyo", "Paris")
    assert min(row["first_coverage"], row["second_coverage"]) > 0.1


def test_scored_rows_and_batch_lines_have_a_single_jobs_logprobs(chat, tmp_path):
    prompts = [f'She said "東京" and sailed to {place}' for place in ("大阪", "大学", "port")]
    scoring = {"prompt_logprobs": 1, "max_tokens": 1, "temperature": 0}
    lines = [
        {"custom_id": one, "url": "/v1/completions", "body": scoring | {"prompt": one}} for one in prompts
    ]
    chat.client.run(prompts, tmp_path / "rows.jsonl", model="chat", chat=False, **scoring)
    chat.client.run(lines, tmp_path / "lines.jsonl", model="chat")
    rows, replies = records(tmp_path / "rows.jsonl"), records(tmp_path / "lines.jsonl")
    for prompt, row, reply in zip(prompts, rows, replies, strict=True):
        alone = chat.generate(prompt, **scoring).prompt_logprobs
        [choice] = reply["response"]["body"]["choices"]
        for steps in (row["prompt_logprobs"], choice["prompt_logprobs"]):
            assert [step["token"] for step in steps] == [step.token for step in alone]
            assert [step["logprob"] for step in steps] == pytest.approx(
                [step.logprob for step in alone], abs=0.05
            )
