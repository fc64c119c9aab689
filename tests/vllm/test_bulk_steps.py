"""Steps and previews on real models."""

import pandas as pd
import pytest

from stokehold import Step

pytestmark = pytest.mark.vllm

GREEDY = {"model": "chat", "temperature": 0, "max_tokens": 8}
FRAME = pd.DataFrame({"text": ["Paris is the capital of France.", "Bees make honey."]})


def test_steps_that_share_a_task_answer_as_they_do_alone(chat):
    about = GREEDY | {"template": "{text} What is this about?"}
    topic = {
        "model": "chat",
        "template": "{text} Is this about a city or an insect?",
        "labels": ["city", "insect"],
    }
    both = chat.client.map(FRAME, steps={"about": about, "topic": topic})
    assert list(both["about"]) == list(chat.client.map(FRAME, **about)["text"])
    for together, alone in zip(both["topic_probs"], chat.client.map(FRAME, **topic)["probs"], strict=True):
        assert together == pytest.approx(alone, abs=0.05)


def test_samples_with_a_seed_differ_and_come_again(chat):
    steps = {
        "story": Step(model="chat", template="{text}", samples=3, seed=1, temperature=1.5, max_tokens=12)
    }
    first, again = (list(chat.client.map(FRAME[:1], steps=steps)["story"]) for _ in range(2))
    assert len(set(first)) == 3 and first == again


def test_a_preview_shows_each_prompt_in_the_chat_template(chat):
    steps = {
        "answer": GREEDY | {"system": "Be brief."},
        "verdict": Step(model="chat", template="{answer} Right?", labels=["yes", "no"]),
    }
    [row] = chat.client.run(FRAME[:1], steps=steps, preview=1).preview.sample
    assert row["answer_prompt"] == (
        "<|im_start|>system\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nParis is the capital of France.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert row["verdict_prompt"] == [{"role": "user", "content": f"{row['answer']} Right?"}]
    assert row["verdict"] in ("yes", "no")
