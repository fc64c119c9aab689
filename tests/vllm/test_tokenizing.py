"""Tokenising many inputs at once, against the tokenizers themselves. No engine runs here."""

import asyncio
import functools
import logging
import signal
import string
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from stokehold_core.jobs.params import Params
from stokehold_worker.engine.vllm import tokens
from stokehold_worker.engine.vllm.tokenizing import text
from stokehold_worker.engine.vllm.tokenizing.batch import BatchTokenizer, has_token_across_words
from stokehold_worker.engine.vllm.tokenizing.processes import TokenizerPool
from stokehold_worker.engine.vllm.tokenizing.text import Inputs, Options, TextRules, TextTokenizer

LETTERS = string.ascii_lowercase + "\u03c3\u03c2東"
VOCABULARY = ["[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS), ".", "ab", "##ab"]


def word_pieces(*added):
    tokenizer = Tokenizer(
        models.WordPiece({word: id for id, word in enumerate(VOCABULARY)}, unk_token="[UNK]")
    )
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(["[CLS]", "[SEP]"])
    tokenizer.add_tokens(list(added))
    return tokenizer


def rules_for(tokenizer):
    return TextRules(tokenizer.to_str(), by_word=not has_token_across_words(tokenizer))


@functools.cache
def published(model):
    reference = Tokenizer.from_pretrained(model)
    reference.no_padding()
    reference.no_truncation()
    return reference, TextTokenizer(rules_for(reference))


def ids_of(encoded):
    return np.frombuffer(encoded.ids, np.int32).tolist()


def tokenizer_processes(parent=None):
    living = [child for child in psutil.Process(parent).children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in living if text.__file__ in child.cmdline()]


AWKWARD = [
    "a",
    "B",
    "ab",
    " ",
    "  ",
    "\n",
    "\x1c",
    "\x85",
    "\xa0",
    "\u0301",
    "É",
    "Σ",
    "東",
    ".",
    "[SEP]",
    "\0",
]


@pytest.mark.parametrize("added", [(), ("a.b",), ("a b",), ("a\nb",)])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(texts=st.lists(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=2), max_size=12).map("".join)))
@example(texts=["a b", "a.b a . b", "a" * 150])
def test_tokens_are_those_of_the_tokenizer_itself(added, texts):
    reference = word_pieces(*added)
    expected = [reference.encode(text).ids for text in texts]
    encoded = TextTokenizer(rules_for(reference)).encode(Inputs(texts), Options())
    assert encoded.lengths == list(map(len, expected))
    assert ids_of(encoded) == [id for ids in expected for id in ids]


PIECES = st.sampled_from(
    [*AWKWARD, "'s", "\t", "\r\n", "\x0c", "12345", ",", "_", " the", "<mask>", "ﬁ", "\u200b", "¨"]
)
TEXT = st.lists(PIECES | st.text(max_size=2) | st.just(" "), max_size=16).map("".join)
FAMILIES = [
    "sentence-transformers/all-MiniLM-L6-v2",  # WordPiece
    "HuggingFaceTB/SmolLM2-135M-Instruct",  # byte-level BPE
    "answerdotai/ModernBERT-base",  # the same, with tokens for runs of spaces
    "FacebookAI/xlm-roberta-base",  # SentencePiece
]


@pytest.mark.parametrize("model", FAMILIES)
@settings(max_examples=100)
@given(texts=st.lists(TEXT, max_size=10))
def test_published_tokenizers_give_their_own_ids_word_by_word(model, texts):
    reference, ours = published(model)
    assert ours._rules.by_word
    expected = [id for text in texts for id in reference.encode(text).ids]
    assert ids_of(ours.encode(Inputs(texts), Options())) == expected


def test_a_vocabulary_with_a_token_across_words_is_not_read_word_by_word():
    phrases = Tokenizer(models.BPE({"a": 0, "b": 1, " ": 2, " b": 3, "a b": 4}, [(" ", "b"), ("a", " b")]))
    assert has_token_across_words(phrases)
    assert ids_of(TextTokenizer(rules_for(phrases)).encode(Inputs(["a b"]), Options())) == [4]


@pytest.mark.parametrize(("usual_side", "named"), [("left", None), ("right", None), ("right", "left")])
@settings(max_examples=100)
@given(query=st.integers(0, 12), document=st.integers(0, 12), keep=st.integers(5, 30))
def test_pairs_are_joined_and_cut_as_the_tokenizer_itself_does(usual_side, named, query, document, keep):
    reference = word_pieces()
    ours = TextTokenizer(TextRules(reference.to_str(), usual_side))
    reference.enable_truncation(keep, direction=named or usual_side)
    first, second = " ".join(LETTERS[:query]), " ".join(LETTERS[12 : 12 + document])
    expected, found = (
        reference.encode(first, second),
        ours.encode(Inputs([second], [first]), Options(keep, named)),
    )
    assert (ids_of(found), found.boundaries) == (expected.ids, [expected.type_ids.count(0)])
    assert found.truncated == ([0] if query + document + 3 > keep else [])


@pytest.mark.parametrize(("side", "kept"), [("right", "d e f"), ("left", "g h i")])
def test_a_pair_that_is_cut_keeps_its_whole_template(side, kept):
    reference = word_pieces()
    options = Options(9, side, template=["x ", " y ", " z"])
    found = TextTokenizer(rules_for(reference)).encode(Inputs(["d e f g h i", "d"], ["q", "q"]), options)
    assert ids_of(found) == reference.encode(f"x q y {kept} z").ids + reference.encode("x q y d z").ids
    assert found.truncated == [0]


def reference_for(backend, limit=8, vocabulary=None):
    """The ordinary tokenising, on a model that is only a tokenizer and two numbers."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.max_chars_per_token = 8
    config = SimpleNamespace(
        max_model_len=limit,
        get_vocab_size=lambda: vocabulary or len(tokenizer),
        encoder_config=None,
        renderer_num_workers=1,
    )
    return tokens.Tokens(SimpleNamespace(model_config=config, renderer=SimpleNamespace(tokenizer=tokenizer)))


async def encode_with(reference, texts, **params):
    tokenizer = BatchTokenizer(reference, on_gpu=False)
    try:
        return await tokenizer.encode(texts, Params(**params), 0), tokenizer
    finally:
        await tokenizer.close()


@pytest.mark.parametrize(("side", "kept"), [("right", "a b"), ("left", "c d")])
async def test_a_text_keeps_its_special_tokens_whichever_side_is_cut(side, kept):
    cut = {"truncate_prompt_tokens": 4, "truncation_side": side}
    encoded, tokenizer = await encode_with(reference_for(word_pieces()), ["a b c d"], **cut)
    assert encoded.ids.tolist() == word_pieces().encode(kept).ids
    assert tokenizer.is_quick_for(["a"])  # so both ways of tokenising agree


async def test_a_token_that_the_model_has_no_row_for_fails_its_input():
    reference = reference_for(word_pieces("novel"), vocabulary=len(VOCABULARY))
    encoded, _ = await encode_with(reference, ["a novel", "a", [len(VOCABULARY)], [5]])
    assert (encoded.lengths.tolist(), encoded.ids.tolist()) == ([0, 3, 0, 1], [1, 3, 2, 5])
    assert set(encoded.errors) == {0, 2}
    assert f"token id {len(VOCABULARY)}" in encoded.errors[0]


async def test_inputs_keep_their_place_across_chunks_and_refusals():
    texts = [(chr(ord("a") + row % 26)).ljust(100) for row in range(3000)]
    texts[5] = texts[2500] = "a " * 50
    encoded, tokenizer = await encode_with(reference_for(word_pieces()), texts)
    assert tokenizer.chunks_done == 3
    assert set(encoded.errors) == {5, 2500}
    assert "52 tokens, over the model's limit of 8" in encoded.errors[2500]
    expected = [[] if row in (5, 2500) else [1, 3 + row % 26, 2] for row in range(3000)]
    assert [ids.tolist() for ids in encoded.rows()] == expected

    encoded, _ = await encode_with(reference_for(word_pieces()), texts, truncate_prompt_tokens=-1)
    assert (encoded.errors, encoded.truncated, encoded.lengths[2500]) == ({}, [5, 2500], 8)


async def test_a_tokenizer_that_marks_the_start_of_every_text_is_read_whole(caplog):
    caplog.set_level(logging.INFO)
    marking = word_pieces()
    marking.normalizer = normalizers.Sequence([normalizers.BertNormalizer(), normalizers.Prepend(".")])
    encoded, _ = await encode_with(reference_for(marking), ["a b"])
    assert encoded.ids.tolist() == marking.encode("a b").ids
    assert caplog.messages == ["texts are tokenised in processes"]


async def test_a_tokenizer_whose_ids_we_cannot_match_is_left_to_vllm(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    reference = reference_for(word_pieces())
    monkeypatch.setattr(reference.tokenizer, "encode", lambda text, **_: [7, 7])
    encoded, _ = await encode_with(reference, ["a", [5] * 9])
    assert (encoded.ids.tolist(), list(encoded.errors)) == ([7, 7], [1])
    assert caplog.messages == ["texts are tokenised on threads, by vLLM's tokenizer"]


@pytest.fixture
async def pool():
    pool = TokenizerPool(rules_for(word_pieces()), 1)
    yield pool
    await pool.close()


async def test_urgent_texts_are_tokenised_first(pool):
    order = []

    async def encode(priority):
        await pool.encode(Inputs(["a"]), Options(), priority)
        order.append(priority)

    await asyncio.gather(*map(encode, [9, 9, 0, 3]))
    assert order == [0, 3, 9, 9]


async def test_a_killed_tokeniser_is_replaced_and_closing_leaves_none(pool):
    others = set(tokenizer_processes())
    await pool.encode(Inputs(["a"]), Options(), 0)
    (child,) = set(tokenizer_processes()) - others
    child.kill()
    assert ids_of(await pool.encode(Inputs(["b"]), Options(), 0)) == [1, 4, 2]
    await pool.close()
    assert set(tokenizer_processes()) == others


async def test_a_tokeniser_that_cannot_start_fails_the_request():
    pool = TokenizerPool(TextRules("not a tokenizer"), 2)
    with pytest.raises(RuntimeError, match="no tokeniser process could be started"):
        await pool.encode(Inputs(["a"]), Options(), 0)


WORKER = """
import asyncio, sys
from stokehold_worker.engine.vllm.tokenizing.processes import Inputs, Options, TextRules, TokenizerPool

async def main():
    pool = TokenizerPool(TextRules(sys.argv[1]), 1)
    print(await pool.encode(Inputs(["a"]), Options(), 0), flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


def test_tokenisers_end_when_their_worker_is_killed():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER, word_pieces().to_str()], **pipes) as worker:
        try:
            worker.stdout.readline()
            assert len(tokenizer_processes(worker.pid)) == 1
        finally:
            worker.send_signal(signal.SIGKILL)
        # The tokeniser shares this pipe, so it closes only when both are gone.
        assert worker.communicate(timeout=60) == (b"", b"")
