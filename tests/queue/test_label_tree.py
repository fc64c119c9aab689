"""The definition of a label's probability, on a model whose tokens are characters."""

import math

import numpy as np
import pytest

from stokehold import InvalidRequest
from stokehold_core.jobs.results import Labelled
from stokehold_worker.engine.labels import LabelTree


def characters(text):
    return list(map(ord, text))


def logprobs_of(tree, writes, encode=characters, most_options=128):
    """`writes` has the probability of each whole text that the model may write."""

    def mass(ids):
        return sum(share for text, share in writes.items() if encode(text)[: len(ids)] == ids)

    logprobs = np.full((1, len(tree.tokens)), np.nan)
    for question in tree.questions(most_options):
        assert len(question.options) <= most_options
        for token, node in question.options.items():
            share = mass([*question.written, token])
            logprobs[0, node] = math.log(share / mass(question.written)) if share else -math.inf
    return logprobs


def choose(labels, writes, *, after_space=False, encode=characters, most_options=128):
    tree = LabelTree(labels, encode, after_space)
    return Labelled(**tree.choose(logprobs_of(tree, writes, encode, most_options))[0])


def masses(chosen):
    return pytest.approx({label: share * chosen.coverage for label, share in chosen.probs.items()})


WRITES = {"yes": 0.1, "Yes!": 0.2, " yes": 0.05, " Yes": 0.05, "YES": 0.2, "no": 0.3, "n": 0.1}


@pytest.mark.parametrize("most_options", [1, 128])
def test_spellings_add_up_and_only_a_whole_label_counts(most_options):
    chosen = choose(["no", "yes"], WRITES, most_options=most_options)
    assert (chosen.label, masses(chosen)) == ("yes", {"yes": 0.4, "no": 0.3})


def test_after_white_space_no_spelling_begins_with_a_space():
    assert masses(choose(["yes", "n"], WRITES, after_space=True)) == {"yes": 0.3, "n": 0.4}


def test_a_capital_belongs_to_the_label_that_is_spelt_so():
    assert masses(choose(["yes", "Yes"], WRITES)) == {"yes": 0.15, "Yes": 0.25}


def test_a_continuation_counts_only_for_the_longest_label_that_it_begins_with():
    writes = {"1.": 0.1, "10.": 0.2, "100": 0.3, "12": 0.15, "2": 0.25}
    assert masses(choose(["1", "10", "100"], writes)) == {"1": 0.25, "10": 0.2, "100": 0.3}


def test_equal_tokens_count_once_and_labels_with_equal_tokens_are_refused():
    def uncased(text):
        return characters(text.strip().lower())

    assert masses(choose(["yes", "no"], WRITES, encode=uncased)) == {"yes": 0.6, "no": 0.3}
    with pytest.raises(InvalidRequest, match="'NO' is the same as 'no'"):
        choose(["no", "NO"], WRITES, encode=uncased)


def test_long_labels_keep_their_shares_though_their_probabilities_round_to_zero():
    tree = LabelTree(["1" * 500, "2" * 501], characters, after_space=True)
    chosen = Labelled(**tree.choose(np.full((1, len(tree.tokens)), -2.0))[0])
    assert chosen.coverage == 0
    assert chosen.probs["2" * 501] / chosen.probs["1" * 500] == pytest.approx(math.exp(-2))


@pytest.mark.parametrize("logprob", [np.nan, -np.inf])
def test_a_prompt_whose_labels_have_no_probability_gets_no_choice_and_spoils_no_other(logprob):
    tree = LabelTree(["a", "b"], characters, after_space=True)
    bad, good = tree.choose(np.array([[logprob] * 4, [-2.0] * 4]))
    assert bad is None and good["probs"] == {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(("room", "shortest"), [(40, 1), (1000, 2)])
def test_pruning_asks_for_less_and_moves_no_share_by_more_than_a_thousandth(room, shortest):
    """Whether or not the likeliest first tokens lead to a label."""
    draw = np.random.default_rng(0)
    words = {
        "".join(draw.choice(list("abcdefghijklmnopqrstuvwxyz"), draw.integers(shortest, 6)))
        for _ in range(80)
    }
    tree = LabelTree(sorted(words), characters, after_space=True)
    exact = -(draw.exponential(1, (200, len(tree.tokens))) ** 2) * np.where(tree.depths == 0, 30, 3)
    exact -= np.log(26)  # so that no node's children hold more than all
    known = np.tile(tree.depths == 0, (len(exact), 1))
    while (asked := tree.worth_asking(np.where(known, exact, -np.inf), known, room)).any():
        assert (asked[:, tree.depths == 0] @ tree.branch_costs).max() <= room
        known |= asked
    assert known.mean() < 0.7
    for pruned, whole in zip(tree.choose(np.where(known, exact, -np.inf)), tree.choose(exact), strict=True):
        assert pruned["probs"] == pytest.approx(whole["probs"], abs=0.001)
        assert pruned["coverage"] == pytest.approx(whole["coverage"], rel=0.001)
