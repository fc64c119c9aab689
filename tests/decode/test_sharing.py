"""Attention by groups equals plain attention. Plain PyTorch stands in for FlashAttention's kernel."""

import random
from itertools import count, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.vllm
torch = pytest.importorskip("torch")
pytest.importorskip("triton")
pytest.importorskip("vllm")

from stokehold_worker.engine.vllm.decode import attention  # noqa: E402
from stokehold_worker.engine.vllm.decode.groups import blocks_from, find_groups  # noqa: E402

BLOCK, HEADS, CACHE_HEADS, WIDTH = 4, 6, 2, 16


def paged_attention(*, q, k, v, cu_seqlens_q, seqused_k, block_table, causal, softmax_scale, out=None, **_):
    """What it does not compute is NaN, as the kernel leaves such rows unwritten."""
    out = torch.full_like(q, torch.nan) if out is None else out
    lse = torch.full((HEADS, len(q)), torch.nan)
    for (start, end), length, blocks in zip(
        pairwise(cu_seqlens_q.tolist()), seqused_k, block_table, strict=True
    ):
        keys, values = (
            cache[blocks].flatten(0, 1)[:length].repeat_interleave(HEADS // CACHE_HEADS, 1)
            for cache in (k, v)
        )
        scores = torch.einsum("qhw,khw->hqk", q[start:end], keys) * softmax_scale
        if causal:
            is_future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(int(length) - (end - start) + 1)
            scores = scores.masked_fill(is_future, -torch.inf)
        out[start:end] = torch.einsum("hqk,khw->qhw", scores.softmax(-1), values)
        lse[:, start:end] = scores.logsumexp(-1)
    return out, lse


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, interpreted_kernels):
    monkeypatch.setattr(attention.flash_attn, "flash_attn_varlen_func", paged_attention, raising=False)
    monkeypatch.setattr(
        attention, "async_copy_to_gpu", lambda values, out: out.copy_(torch.from_numpy(values))
    )


def random_tree(draw, ids, depth):
    """The blocks of each sequence."""
    stem = [next(ids) for _ in range(draw.choice([0, 1, 5, 12]))]
    if not depth or draw.random() < 0.2:
        return [[*stem, next(ids), next(ids)]]
    return [stem + rest for _ in range(draw.randint(1, 3)) for rest in random_tree(draw, ids, depth - 1)]


def as_table(sequences):
    width = max(map(len, sequences))
    return np.array([blocks + [0] * (width - len(blocks)) for blocks in sequences], np.int32)


def groups_of(sequences):
    past = np.array([len(blocks) - 1 for blocks in sequences], np.int32)
    return find_groups(as_table(sequences), np.arange(len(sequences)), past)


@pytest.mark.parametrize(
    ("seed", "shares", "has_singles"),
    [*((seed, True, False) for seed in range(25)), (1, True, True), (2, True, True), (3, False, True)],
)
def test_attention_by_groups_and_of_single_queries_equals_plain_attention(seed, shares, has_singles):
    draw, ids = random.Random(seed), count(1)
    stem = [next(ids) for _ in range(6)]
    sequences = [stem + rest for _ in range(4) for rest in random_tree(draw, ids, 2)] + random_tree(
        draw, ids, 2
    )
    table = as_table(sequences)
    rows = np.array(draw.sample(range(len(table)), len(table)))
    # Two prompts follow the decoding sequences, and two rows of padding follow those.
    queries = [1] * (len(rows) - 2) + [3, 4] + [0, 0]
    lengths = np.array(
        [BLOCK * len(sequences[row]) - draw.randrange(BLOCK) for row in rows] + [0, 0], np.int32
    )
    starts = torch.tensor([0, *np.cumsum(queries)])
    torch.manual_seed(seed)
    query, (keys, values) = (
        torch.randn(sum(queries), HEADS, WIDTH),
        torch.randn(next(ids), BLOCK, CACHE_HEADS, 2 * WIDTH).chunk(2, dim=-1),
    )
    blocks = torch.from_numpy(table[[*rows, 0, 0]])
    expected, _ = paged_attention(
        q=query, k=keys, v=values, cu_seqlens_q=starts, seqused_k=lengths, block_table=blocks, causal=True,
        softmax_scale=0.7,
    )  # fmt: skip

    groups = find_groups(table, rows[:-2], (lengths[: len(rows) - 2] - 1) // BLOCK)
    plan = attention.Plan.empty(64, table.shape[1], "cpu")
    plan.load(groups, blocks_from(table, rows, np.pad(groups.shared, (0, 2)), table.shape[1]), BLOCK)
    plan = plan.first(len(queries))
    singles = has_singles * (len(rows) - 2)
    step = SimpleNamespace(
        plan=plan if shares else None,
        singles=singles,
        query_start_loc=starts[singles:] - singles,
        seq_lens=torch.from_numpy(lengths) - shares * plan.shared,
        block_table=plan.own_blocks if shares else blocks,
        max_seq_len=0,
        max_query_len=4,
        scheduler_metadata=None,
        max_num_splits=0,
    )
    output = torch.zeros_like(query)
    attention.attend(query, keys, values, step, 0.7, output)
    assert groups.saved_blocks > 0
    torch.testing.assert_close(output, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("system", "document"), [(100, 12), (30, 100)])
def test_a_system_message_and_each_document_below_it_are_read_once(system, document):
    ids = count(1)
    above = [next(ids) for _ in range(system)]
    documents = [[next(ids) for _ in range(document)] for _ in range(5)]
    groups = groups_of([above + below + [next(ids), next(ids)] for below in documents for _ in range(8)])
    assert sorted(groups.lengths) == sorted([system] + 5 * [document])
    assert set(groups.shared) == {system + document}


def test_sequences_that_share_little_or_nothing_make_no_groups():
    ids = count(4)
    assert groups_of([[next(ids) for _ in range(20)] for _ in range(30)]) is None
    assert groups_of([[1, 2, 3] + [next(ids) for _ in range(20)] for _ in range(30)]) is None


def test_a_block_that_is_not_yet_past_is_not_shared():
    table = np.array([[1, 2, 3, 4, 5, 6, 7, 8, own] for own in (9, 10, 11)], np.int32)
    groups = find_groups(table, np.arange(3), np.array([8, 8, 5], np.int32))
    assert groups.shared[2] <= 5
    assert groups.saved_blocks > 0
