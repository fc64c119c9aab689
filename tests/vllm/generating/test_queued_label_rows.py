"""The last release's bulk runner asked for labels as a constrained answer. Its tasks still run."""

import json

import pytest

from tests.released import of_last_release

pytestmark = pytest.mark.vllm

RUN = """
    import sys
    from stokehold import Client
    with Client(sys.argv[1]) as client:
        texts = ["Is fire hot? Say Yes or No.", "Is ice hot? Say Yes or No."]
        client.run(texts, sys.argv[2], model="chat", task="generate", chat=True, labels=["Yes", "No"])
"""


@of_last_release
def test_a_label_run_of_the_last_release_ends_on_todays_worker(chat, released, tmp_path):
    released.script(RUN, chat.redis_url, output := tmp_path / "labels.jsonl")
    rows = list(map(json.loads, output.read_text().splitlines()))
    assert [row["error"] for row in rows] == [None, None]
    assert all(row["text"] == row["label"] and 0.5 < row["probs"][row["label"]] < 1 for row in rows)
