"""Inputs as trees of tokens, and attention over them: the CPU's, and the GPU's kernel, interpreted."""

from types import SimpleNamespace

import numpy as np
import pytest

from stokehold_worker.engine.vllm.packed.forest import KEY_TILE, QUERIES, Input, grow, reach_of

NO_TREE = np.zeros((2, 0), np.int32)


def random_inputs(seed, scale=1):
    """Prompts that share at several depths, repeat or begin each other, with trees of any shape."""
    draw = np.random.default_rng(seed)

    def tree():
        depths = [0]
        for _ in range(draw.integers(8)):
            depths.append(draw.integers(max(0, depths[-1] - 1), depths[-1] + 2))
        return np.array([draw.integers(50, size=len(depths)), depths])

    prompts = [draw.integers(50, size=4 * scale)]
    for _ in range(11):
        stem = prompts[draw.integers(len(prompts))]
        own = draw.integers(50, size=draw.choice([0, 1, 5 * scale]))
        prompts.append(np.append(stem[: draw.integers(1, len(stem) + 3)], own))
    return [Input(prompt, tree(), draw.choice(["", "", "other"]), draw.random() < 0.5) for prompt in prompts]


def path_to(forest, token):
    return [] if token < 0 else [*path_to(forest, forest.parents[token]), token]


@pytest.mark.parametrize("seed", range(40))
def test_each_token_is_scored_after_the_tokens_that_lead_to_it(seed):
    inputs, expected = random_inputs(seed), []
    for prompt, tree, _, scores_prompt in inputs:
        path = prompt.tolist()
        expected += [path[: end + 1] for end in range(1, len(path))] if scores_prompt else []
        for token, depth in tree.T:
            expected.append(path := [*path[: len(prompt) + depth], token])
    forest = grow(inputs, may_share=True)
    pairs = zip(forest.sources, forest.targets, strict=True)
    assert [[*forest.ids[path_to(forest, source)], target] for source, target in pairs] == expected
    assert forest.positions.tolist() == [len(path_to(forest, token)) - 1 for token in range(len(forest.ids))]
    assert len(forest.ids) < len(grow(inputs, may_share=False).ids)


def test_an_instruction_and_each_document_run_once_for_each_tenant():
    def prompt(document, question):
        return np.array([1] * 100 + [document] * 200 + [7] + [question] * 30)

    prompts = [prompt(document, question) for question in (4, 5, 6) for document in (2, 3)]
    ours = [Input(prompt, NO_TREE) for prompt in prompts]
    theirs = [input._replace(salt="other") for input in ours]
    assert len(grow(ours, may_share=True).ids) == 100 + 2 * 201 + 6 * 30
    assert len(grow(ours + theirs, may_share=True).ids) == 2 * (100 + 2 * 201 + 6 * 30)


def test_a_tile_of_queries_reads_only_the_instruction_and_its_own_rows():
    prompts = [np.array([1] * 256 + [row] * 64) for row in range(2, 102)]
    reach = reach_of(grow([Input(prompt, NO_TREE) for prompt in prompts], may_share=True).parents, 32)
    assert (reach.runs[-1] * KEY_TILE).tolist() == [0, 256]
    assert (reach.other_tiles[reach.other_starts[-2] :] * KEY_TILE).tolist() == [6592, 6624]


def test_the_run_that_needs_no_mask_is_the_document_where_that_is_longer_than_the_instruction():
    prompts = [np.array([1] * 64 + [document] * 320 + [row] * 64) for document in (2, 3) for row in (4, 5)]
    reach = reach_of(grow([Input(prompt, NO_TREE) for prompt in prompts], may_share=True).parents, 64)
    assert (reach.runs[-1] * KEY_TILE).tolist() == [512, 832]


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("seed", "tile", "cap"), [(0, 32, 0), (1, 32, 0), (1, 64, 0), (2, 64, 0), (3, 32, 2.0)]
)
def test_attention_over_trees_equals_attention_over_each_tokens_path(seed, tile, cap, interpreted_kernels):
    import torch

    from stokehold_worker.engine.vllm.kernels import trees
    from stokehold_worker.engine.vllm.packed.attention import _on_cpu
    from stokehold_worker.engine.vllm.packed.sharing import Sharing

    instruction = np.arange(100 * (seed % 2))  # whose tiles need no mask
    inputs = [
        one._replace(prompt=np.append(instruction, one.prompt)) for one in random_inputs(seed, scale=15)
    ]
    forest = grow(inputs, may_share=True)
    tokens, scale = len(forest.ids), 0.5
    assert tokens > 2 * QUERIES
    torch.manual_seed(0)
    query, key, value = torch.randn(tokens, 8, 6).split([4, 2, 2], dim=1)  # as a fused projection gives them
    expected = torch.empty(tokens, 4, 6)
    for token in range(tokens):
        keys, values = (part[path_to(forest, token)].repeat_interleave(2, dim=1) for part in (key, value))
        scores = scale * torch.einsum("hw,khw->hk", query[token], keys)
        weights = (cap * (scores / cap).tanh() if cap else scores).softmax(-1)
        expected[token] = torch.einsum("hk,khw->hw", weights, values)

    layout = Sharing(None, lambda values: torch.tensor(values, dtype=torch.int32), 0, 0, 0, tile)._layout(
        forest
    )
    on_gpu, on_cpu = torch.full((2, tokens, 4, 6), torch.nan)
    trees.attend(query, key, value, on_gpu, layout.reach, tile, scale, cap)
    torch.testing.assert_close(on_gpu, expected)
    if not cap:
        layer = SimpleNamespace(impl=SimpleNamespace(scale=scale), num_heads=4, num_kv_heads=2)
        _on_cpu(layer)(query, key, value, on_cpu, layout)
        torch.testing.assert_close(on_cpu, expected)


@pytest.mark.vllm
def test_the_gpus_summary_of_logits_is_torchs(interpreted_kernels):
    import torch

    from stokehold_worker.engine.vllm.kernels.logits import summarize

    torch.manual_seed(0)
    logits = (10 * torch.randn(5, 20_100))[:, :20_000]  # as when the vocabulary is padded
    logits[1, :9000] = -torch.inf
    logits[2, [300, 700, 19_000]] = logits[3, -1] = 200
    logits[4, 10_000] = torch.nan
    log_totals, likeliest = summarize(logits)
    torch.testing.assert_close(log_totals, logits.logsumexp(1), equal_nan=True)
    assert likeliest[:4].tolist() == logits[:4].argmax(1).tolist()
