"""An input whose values overflow fails alone, though attention over shared prefixes spreads its NaN."""

import numpy as np
import pytest

from tests.vllm import tiny_models
from tests.vllm.in_process import TEXTS, embed, hidden_states, started, unit
from tests.vllm.language_model import Reference, assert_same_choice
from tests.vllm.pooling.test_one_pass import task

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

SOUND = [TEXTS[3] + word for word in ("ash", "coal", "steam", "water")]
OVERFLOWING = TEXTS[3] + "b~"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A causal model in which the token `~` overflows."""
    from safetensors.numpy import load_file, save_file

    folder = tiny_models.qwen3(tmp_path_factory.mktemp("overflowing"))
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][tiny_models.tokenizer().convert_tokens_to_ids("~")] = np.inf
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


async def test_the_other_texts_keep_their_vectors(model):
    expected = unit(np.array([states[-1] for states in hidden_states(model, SOUND)]))
    async with started(model, runner="pooling") as engine:
        spoilt, *vectors = (await embed(engine, [OVERFLOWING, *SOUND])).vectors
    assert np.isnan(spoilt).all()
    np.testing.assert_allclose(vectors, expected, atol=1e-4)


async def test_the_other_rows_keep_their_labels(model):
    reference, labels = Reference(model), ["y", "no"]
    async with started(model) as engine:
        error, *chosen = await task(engine, [OVERFLOWING, *SOUND], labels=labels)
    assert "the model gave the labels no probability" in error
    for one, text in zip(chosen, SOUND, strict=True):
        assert_same_choice(one, reference.label_masses(reference.ids_of(text), labels))
