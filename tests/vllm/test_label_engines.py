"""Labels on an engine that speculates, for a model whose template can turn its thinking off."""

import pytest

from tests.vllm import tiny_models
from tests.vllm.language_model import Reference, assert_same_choice

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

TEMPLATE = (
    "{{ messages[-1].content }}<think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}"
)
QUESTION, LABELS = [{"role": "user", "content": "abababab"}], ["ab", "abc", "é"]


@pytest.fixture(scope="module")
def thinker(warm, tmp_path_factory):
    folder = tiny_models.base_model(tmp_path_factory.mktemp("thinker"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    engine = {"max_num_seqs": 4, "reasoning_parser": "deepseek_r1", "speculative_config": ngram}
    with warm("thinker", model=str(folder), engine=engine) as model:
        yield model


def test_thinking_is_turned_off_where_the_template_allows(thinker):
    reference, result = Reference(thinker.source), thinker.generate(QUESTION, labels=LABELS)
    assert result.choices[0].reasoning is None
    prompt = reference.ids_of(QUESTION, enable_thinking=False)
    assert_same_choice(result, reference.label_masses(prompt, LABELS))


def test_a_request_that_asks_for_thinking_is_scored_after_it(thinker):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 6}
    reference, result = Reference(thinker.source), thinker.generate(QUESTION, thinking, labels=LABELS)
    prompt = reference.ids_of(QUESTION)
    thought = reference.greedy(prompt, 6)
    assert result.choices[0].reasoning == reference.tokenizer.decode(thought)
    closed = prompt + thought + reference.plain_ids("</think>")
    assert_same_choice(result, reference.label_masses(closed, LABELS))
