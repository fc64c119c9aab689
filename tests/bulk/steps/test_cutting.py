import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stokehold.bulk.sending.cutting import TASK_BYTES, cut_into_tasks
from stokehold.bulk.sending.rows import Rows, Target
from stokehold.bulk.sending.sorting import sort_in_memory


def cut(inputs, size=(4, 16), sort=True, kind="generate", chunk=7):
    """Each task, as the indices of its rows."""
    carried, sizes = (
        pa.table({"row": np.arange(len(inputs))}),
        np.array([len(input) for input in inputs], int),
    )
    rows = Rows(Target("m", kind), carried, [[(input, at)] for at, input in enumerate(inputs)], sizes)
    if sort and inputs:
        [rows] = sort_in_memory([rows])
    pieces = (rows[start : start + chunk] for start in range(0, len(rows), chunk))
    tasks = list(cut_into_tasks(pieces, lambda _: size))
    for task in tasks:
        assert task.asks == [[(inputs[at], at)] for at in task.table["row"].to_pylist()]
    return [task.table["row"].to_pylist() for task in tasks]


def questions(documents, preamble=""):
    draw = random.Random(0)
    asked = [(document, draw.randbytes(9).hex()) for document in range(documents) for _ in range(3)]
    draw.shuffle(asked)
    return [f"{preamble}{document:03}{'text ' * 200}{question}" for document, question in asked]


def tasks_by_document(tasks, prompts):
    homes = {}
    for number, task in enumerate(tasks):
        for index in task:
            homes.setdefault(prompts[index][:-18], set()).add(number)
    return [len(numbers) for numbers in homes.values()]


def test_questions_on_one_document_share_a_task():
    prompts = questions(50)
    assert tasks_by_document(cut(prompts), prompts) == [1] * 50
    assert max(tasks_by_document(cut(prompts, sort=False), prompts)) == 3


def test_a_preamble_that_all_rows_share_does_not_hide_their_documents():
    prompts = questions(50, preamble="You are helpful. " * 100)
    assert tasks_by_document(cut(prompts), prompts) == [1] * 50


def test_conversations_are_grouped_too():
    prompts = questions(20)
    tasks = cut([[{"role": "user", "content": prompt}] for prompt in prompts])
    assert tasks_by_document(tasks, prompts) == [1] * 20


def test_rows_that_share_nothing_are_cut_at_the_usual_size():
    prompts = [random.Random(seed).randbytes(400).hex() for seed in range(10)]
    assert cut(prompts, sort=False) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize(("kind", "most"), [("generate", TASK_BYTES), ("embed", TASK_BYTES // 4)])
def test_a_task_is_capped_in_bytes_but_always_holds_a_row(kind, most):
    texts = ["a" * (most // 2)] * 3 + ["b" * (2 * most), "c"]
    assert cut(texts, sort=False, kind=kind) == [[0, 1], [2], [3], [4]]


@given(st.lists(st.text("ab", max_size=3), max_size=40), st.integers(1, 6), st.integers(1, 20))
def test_every_row_is_in_one_task_and_the_order_is_kept(words, size, chunk):
    prompts = ["".join(letter * 300 for letter in word) for word in words]
    tasks = cut(prompts, (size, 2 * size), sort=False, chunk=chunk)
    assert [index for task in tasks for index in task] == list(range(len(words)))
    assert all(0 < len(task) <= 2 * size for task in tasks)
