"""Bursts change when tokens come, and never which."""

import random
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.vllm import tiny_models

pytestmark = pytest.mark.vllm
stand_in = pytest.importorskip("tests.decode.stand_in")
CONTEXT, URGENT, right_answer = stand_in.CONTEXT, stand_in.URGENT, stand_in.right_answer

STEPS = 8  # in a burst of bulk work, at the stand-in's usual pace


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.base_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(folder):
    return lambda **options: stand_in.Engine(folder, **{"step_seconds": 0.12 / STEPS - 1e-6} | options)


def prompt(seed, length=20):
    return random.Random(seed).choices(range(stand_in.VOCABULARY), k=length)


def crowd(engine, count=20, **params):
    """Enough long answers for bursts to go on."""
    for number in range(count):
        engine.add(f"crowd-{number}", prompt(1000 + number), **params)


def assert_cache_is_right(engine, prompts):
    """Continues each answer, so that whatever the prefix cache kept of it is read."""
    longer = {
        f"again-{name}": (given + engine.answers[name] + [7] * 17)[:-1] for name, given in prompts.items()
    }
    longer = {name: given for name, given in longer.items() if len(given) < CONTEXT}
    for name, given in longer.items():
        engine.add(name, given, max_tokens=1)
    engine.finish()
    assert {name: engine.answers[name] for name in longer} == {
        name: right_answer(given, 1) for name, given in longer.items()
    }


@pytest.mark.parametrize("limit", ["stop token", "max_tokens", "context"])
def test_an_answer_ends_rightly_at_every_offset_in_a_burst(start, limit):
    for length in range(1, 3 * STEPS):
        given = prompt(length, CONTEXT - length if limit == "context" else 20)
        params = {
            "stop token": {"stop_token_ids": right_answer(given, length)[-1:], "min_tokens": length},
            "max_tokens": {"max_tokens": length},
            "context": {},
        }[limit]
        engine = start()
        engine.add("it", given, **params)
        crowd(engine, 17, max_tokens=40)
        engine.finish()
        assert engine.answers["it"] == right_answer(given, length)
        assert engine.endings["it"] == ("stop" if limit == "stop token" else "length")
        assert max(burst.steps for burst in engine.bursts) >= STEPS
        assert_cache_is_right(engine, {"it": given})


def test_a_cancel_at_any_moment_leaves_the_others_and_the_cache_right(start):
    for moment in range(8):
        engine = start()
        engine.add("it", prompt(0))
        crowd(engine, max_tokens=60)
        for _ in range(moment):
            engine.step()
        engine.cancel("it")
        before = list(engine.answers["it"])
        engine.add("heir", prompt(1), max_tokens=60)
        engine.finish()
        assert engine.answers["it"] == before == right_answer(prompt(0), len(before))
        assert engine.answers["heir"] == right_answer(prompt(1), 60)
        assert engine.answers["crowd-0"] == right_answer(prompt(1000), 60)
        assert_cache_is_right(engine, {"it": prompt(0)})


@pytest.mark.parametrize("seed", range(12))
def test_mixed_work_in_a_small_cache_is_preempted_and_still_right(start, seed):
    draw = random.Random(seed)
    engine = start(blocks=draw.randrange(90, 130), step_seconds=0.12 / draw.randrange(2, 20))
    documents = [prompt(f"{seed}-{number}", draw.randrange(40)) for number in range(4)]
    work, cancelled = {}, set()
    for number in range(70):
        stops = draw.sample(range(stand_in.VOCABULARY), 1)
        params = {"max_tokens": draw.randrange(1, 200), "stop_token_ids": stops}
        work[str(number)] = given, _ = draw.choice(documents) + prompt(draw.random(), 5), params
        engine.add(str(number), given, grammar=draw.random() < 0.05, **params)
        if number > 30:
            engine.step()
        if draw.random() < 0.1:
            cancelled.add(name := draw.choice(list(work)))
            engine.cancel(name)
    engine.finish()
    for name, (given, params) in work.items():
        expected = right_answer(given, **params)
        assert engine.answers[name] == (
            expected[: len(engine.answers[name])] if name in cancelled else expected
        )
    steps = engine.model.steps
    assert any(
        isinstance(before, stand_in.Burst) and before.num_scheduled_tokens.keys() & step.preempted_req_ids
        for before, step in pairwise(steps)
        if step.preempted_req_ids
    ), "no request was preempted with a burst in flight"
    assert_cache_is_right(engine, {name: given for name, (given, _) in work.items()})


def test_a_request_that_cannot_ride_takes_one_step_a_pass_while_the_others_take_several(start):
    engine = start()
    engine.add("it", prompt(0), grammar=True, max_tokens=10)
    crowd(engine)
    while "it" not in engine.endings:
        engine.step()
    assert engine.answers["it"] == right_answer(prompt(0), 10)
    assert len(engine.answers["crowd-0"]) > 8 * STEPS  # the first two bursts time a single step


@pytest.mark.parametrize(
    ("priority", "seconds_later", "bursts"),
    [(stand_in.BULK, 0, False), (stand_in.BULK, 1, True), (3, 1, False)],
)
def test_a_few_requests_take_bursts_only_at_the_end_of_bulk_work(
    start, monkeypatch, priority, seconds_later, bursts
):
    engine, clock = start(), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("stokehold_worker.engine.vllm.decode.pace.time", clock)
    engine.add("it", prompt(0), max_tokens=30, priority=priority)
    clock.monotonic = lambda: seconds_later
    engine.finish()
    assert (engine.answers["it"], bool(engine.bursts)) == (right_answer(prompt(0), 30), bursts)


def test_an_urgent_request_waits_for_no_new_burst(start):
    for moment in (6, 7):
        engine = start()
        crowd(engine)
        for _ in range(moment):
            engine.step()
        engine.add("urgent", prompt(0), priority=URGENT)
        engine.step()
        assert "urgent" in engine.model.steps[-1].num_scheduled_tokens


@pytest.mark.parametrize("interactive", [{"priority": 3}, {"output_kind": stand_in.DELTA}])
def test_bursts_are_short_until_interactive_requests_have_long_been_gone(start, monkeypatch, interactive):
    def steps_now():
        for _ in range(8):
            engine.step()
        return engine.bursts[-1].steps

    engine = start(step_seconds=0.009)
    crowd(engine, 30)
    assert steps_now() >= 12
    engine.add("it", prompt(0), max_tokens=4, **interactive)
    assert steps_now() == 2
    assert (steps_now(), "it" in engine.endings) == (2, True)
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 11)
    monkeypatch.setattr("stokehold_worker.engine.vllm.decode.pace.time", later)
    assert steps_now() >= 12


def test_slow_steps_take_no_bursts_beside_an_interactive_request_until_they_have_become_quick(
    start, monkeypatch
):
    def new_bursts():
        before = len(engine.bursts)
        for _ in range(8):
            engine.step()
        return [burst.steps for burst in engine.bursts[before:]]

    engine, clock = start(step_seconds=0.06), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("stokehold_worker.engine.vllm.decode.pace.time", clock)
    crowd(engine, 30)
    assert new_bursts()
    engine.add("it", prompt(0), max_tokens=100, priority=URGENT)
    engine.model.step_seconds = 0.005
    assert not new_bursts()
    clock.monotonic = lambda: 6
    assert new_bursts()[-1] >= 4


def test_a_crowd_that_follows_a_few_quick_steps_gets_no_long_burst(start):
    engine = start(step_seconds=0.001)
    crowd(engine, 16)
    for _ in range(6):
        engine.step()
    before, engine.model.step_seconds = len(engine.bursts), 0.03
    for number in range(15):
        engine.add(f"more {number}", prompt(100 + number, 4), max_tokens=60)
    engine.finish()
    assert engine.bursts[before - 1].steps > 16
    assert max(burst.steps for burst in engine.bursts[before:]) == 4


@pytest.mark.parametrize(("priorities", "most"), [((9, 9), 512), ((URGENT, URGENT), 512), ((URGENT, 9), 256)])
def test_bulk_prompts_fill_only_half_a_step_beside_an_urgent_request(start, priorities, most):
    engine = start()
    for number in range(30):
        engine.add(str(number), prompt(number, 30), priority=priorities[bool(number)])
    engine.step()
    assert engine.model.steps[0].total_num_scheduled_tokens == most


def test_short_answers_waste_few_steps(start):
    engine = start(step_seconds=0.001)
    for number in range(600):
        engine.add(str(number), prompt(number, 4), stop_token_ids=list(range(25)))
    engine.finish()
    assert engine.model.tokens - 600 * 3 < 1.5 * sum(map(len, engine.answers.values()))  # less the prompts
