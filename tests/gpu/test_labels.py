"""Labels and scoring on a GPU's packed path, compiled and beside fast decoding: `make test-gpu`.

The model has a 0.6B model's width and random weights, whose logprobs hang on every token before them.
"""

import numpy as np
import pytest

from benchmarks.support.remote import Remote
from tests.gpu.engines import PATIENCE, Engine, prompts, random_model

SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
ENGINE = {
    "max_model_len": 4608,
    "max_num_seqs": 64,
    "gpu_memory_utilization": 0.03,
    "kv_cache_memory_bytes": 2**30,
}
HARNESS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
ROUNDING = 0.05  # a mean difference of logprobs, in bfloat16


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = random_model(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=4, **SHAPE)
    remote = Remote(Engine, {"model": str(folder), "engine": ENGINE})
    try:
        remote.wait(PATIENCE)
        yield remote
    finally:
        remote.kill()


def labels(count):
    """A token is a letter, and two letters make a tree with forks at every depth."""
    return [f"{number:b}".replace("0", "a").replace("1", "b")[1:] + "!" for number in range(2, 2 + count)]


def logprobs(fields):
    if "probs" in fields:
        return np.log(np.array(list(fields["probs"].values())) * fields["coverage"] + 1e-300)
    steps = fields["prompt_logprobs"][1:]
    return np.array([[step["logprob"], step["top"][0]["logprob"]] for step in steps])


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((0, 0, 1, 3, 1), {"labels": ["0", "1"]}),
        ((300, 0, 70, 1, 600), {"labels": labels(4)}),
        ((300, 0, 70, 1, 60), {"labels": labels(77)}),
        ((300, 3700, 16, 2, 500), {"labels": ["yes", "no"]}),
        ((0, 500, 10, 40, 4), HARNESS),
    ],
    ids=["nothing shared", "an instruction", "77 labels", "documents", "continuations"],
)
def test_the_packed_path_gives_the_ordinary_paths_logprobs(engine, shape, params):
    given = prompts(0, *shape)
    compared = sorted({*range(0, len(given), 1 + len(given) // 4), len(given) - 1})
    packed, ordinary = engine.send("on_both_paths", given, params, compared).wait(PATIENCE)
    assert all(packed), f"{packed.count(None)} of {len(packed)} rows were left to the ordinary path"
    ours, theirs = (
        np.array([logprobs(packed[row]) for row in compared]),
        np.array(list(map(logprobs, ordinary))),
    )
    is_kept = ours > -600  # and not pruned
    gaps, gaps_to_others = np.abs(ours - theirs)[is_kept], np.abs(ours - np.roll(theirs, 1, 0))[is_kept]
    print(
        f"\nlogprobs differ by {gaps.mean():.4f} on average and {gaps.max():.3f} at most, "
        f"and from another row's by {gaps_to_others.mean():.3f}; {1 - is_kept.mean():.0%} were pruned"
    )
    assert gaps.mean() < min(ROUNDING, gaps_to_others.mean() / 4)
    assert gaps.max() < 10 * ROUNDING
