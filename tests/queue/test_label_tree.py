"""The definition of a label's probability, on a model whose tokens are characters."""

import math

import pytest

from stokehold import InvalidRequest
from stokehold_worker.engine.labels import LabelTree


def characters(text):
    return list(map(ord, text))


def choose(labels, writes, *, after_space=False, encode=characters, most_options=128):
    """`writes` has the probability of each whole text that the model may write."""

    def mass(ids):
        return sum(share for text, share in writes.items() if encode(text)[: len(ids)] == ids)

    tree, logprobs = LabelTree(labels, encode, after_space), {}
    for question in tree.questions(most_options):
        assert len(question.options) <= most_options
        for token, node in question.options.items():
            share = mass([*question.written, token])
            logprobs[node] = math.log(share / mass(question.written)) if share else -math.inf
    return tree.choose(logprobs)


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
    chosen = tree.choose({node: -2.0 for asked in tree.questions(128) for node in asked.options.values()})
    assert chosen.coverage == 0
    assert chosen.probs["2" * 501] / chosen.probs["1" * 500] == pytest.approx(math.exp(-2))
