"""Inputs as trees of tokens, and the GPU's attention over them. PyTorch stands in for FlashAttention."""

from itertools import pairwise

import numpy as np
import pytest

from stokehold_worker.engine.vllm.packed.forest import Input, grow, spans_of

NO_TREE = np.zeros((2, 0), np.int32)


def random_inputs(seed):
    """Prompts that share at several depths, repeat or begin each other, with trees of any shape."""
    draw = np.random.default_rng(seed)

    def tree():
        depths = [0]
        for _ in range(draw.integers(8)):
            depths.append(draw.integers(max(0, depths[-1] - 1), depths[-1] + 2))
        return np.array([draw.integers(50, size=len(depths)), depths])

    prompts = [draw.integers(50, size=4)]
    for _ in range(11):
        stem = prompts[draw.integers(len(prompts))]
        own = draw.integers(50, size=draw.choice([0, 1, 5]))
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


def test_an_instruction_and_each_document_run_once_for_each_tenant_and_a_common_first_word_is_not_worth_it():
    def prompt(document, question):
        return np.array([1] * 100 + [document] * 200 + [7] + [question] * 30)

    prompts = [prompt(document, question) for question in (4, 5, 6) for document in (2, 3)]
    ours = [Input(prompt, NO_TREE) for prompt in prompts]
    theirs = [input._replace(salt="other") for input in ours]
    assert len(grow(ours, may_share=True).ids) == 100 + 2 * 201 + 6 * 30
    assert len(grow(ours + theirs, may_share=True).ids) == 2 * (100 + 2 * 201 + 6 * 30)
    assert len(grow([Input(prompt[300:], NO_TREE) for prompt in prompts[::2]], True).ids) == 3 * 31


@pytest.mark.vllm
@pytest.mark.parametrize("seed", [0, 1, 2, None])
def test_attention_by_spans_equals_attention_over_each_tokens_path(seed, monkeypatch):
    torch, interpreter = pytest.importorskip("torch"), pytest.importorskip("triton.runtime.interpreter")
    from stokehold_worker.engine.vllm import cascade
    from stokehold_worker.engine.vllm.packed.attention import attend_by_spans
    from stokehold_worker.engine.vllm.packed.sharing import Sharing

    def flash(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, out=None, **_):
        assert cu_seqlens_q[-1] == len(q) and cu_seqlens_k[-1] == len(k)
        out, lse = torch.empty_like(q) if out is None else out, torch.empty(q.shape[1], len(q))
        for queries, keys in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
            scores = torch.einsum("qhw,khw->hqk", q[slice(*queries)], k[slice(*keys)])
            assert 0 < scores.shape[1] <= max_seqlen_q and 0 < scores.shape[2] <= max_seqlen_k
            if causal:
                scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
            out[slice(*queries)] = torch.einsum("hqk,khw->qhw", scores.softmax(-1), v[slice(*keys)])
            lse[:, slice(*queries)] = scores.logsumexp(-1)
        return out, lse

    monkeypatch.setattr(cascade, "_merge", interpreter.InterpretedFunction(cascade._merge.fn))
    one_instruction = [Input(np.array([1, 2, 3, own, own]), NO_TREE) for own in range(3)]
    forest = grow(one_instruction if seed is None else random_inputs(seed), may_share=True)
    assert (spans_of(forest.parents)[1].places[:, 1] >= 0).any() == (seed is not None)
    torch.manual_seed(0)
    query, key, value, output = torch.randn(4, len(forest.ids), 3, 6)
    layout = Sharing(None, lambda values: torch.tensor(values, dtype=torch.int32), 0, 0, 0)._layout(forest)
    attend_by_spans(flash, True, None, query, key, value, output, layout)
    for token in range(len(forest.ids)):
        path = path_to(forest, token)
        weights = torch.einsum("hw,khw->hk", query[token], key[path]).softmax(-1)
        torch.testing.assert_close(output[token], torch.einsum("hk,khw->hw", weights, value[path]))
