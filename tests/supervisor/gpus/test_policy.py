from dataclasses import replace

import pytest

from stokehold_worker.supervisor.turns.policy import Contender, next_turn
from stokehold_worker.supervisor.turns.sharing import SURVEY_SECONDS
from tests.supervisor.simulation import Simulation, poisson, seconds_alone

HIGH, NORMAL, BULK = 0, 3, 9


def model(name, **changes):
    return replace(
        Contender(name, 100, NORMAL, waited=1, max_wait=1000, drain=2, sleep=0.5, wake=0.5), **changes
    )


def chosen(holder, *others, held, running=True):
    choice = next_turn(holder, others, held=held, running=running)
    return choice and choice.name


def test_a_model_keeps_the_gpu_while_no_other_has_work():
    assert chosen(model("a", waiting=0), model("b", waiting=0), held=1e6, running=False) is None


def test_an_idle_or_dead_holder_gives_way_at_once():
    assert chosen(model("a", waiting=0), model("b", priority=BULK), held=0, running=False) == "b"
    assert chosen(None, model("b"), held=0, running=False) == "b"


@pytest.mark.parametrize(
    ("holder", "other", "turn"),
    [({}, {}, 18), ({}, {"priority": HIGH}, 6), ({"waiting": 0}, {}, 6), ({}, {"wake": 10.5}, 108)],
)
def test_a_turn_is_a_multiple_of_what_ending_it_wastes(holder, other, turn):
    a, b = model("a", **holder), model("b", **other)
    assert chosen(a, b, held=turn - 0.1) is None
    assert chosen(a, b, held=turn) == "b"


def test_less_urgent_work_waits_for_its_bound_less_the_time_to_reach_it():
    a, b = model("a"), model("b", priority=BULK, max_wait=100)
    assert chosen(a, replace(b, waited=86), held=500) is None
    assert chosen(a, replace(b, waited=88), held=500) == "b"


def test_a_bound_that_cannot_be_met_still_lets_each_turn_do_some_work():
    a, b = model("a", wake=60), model("b", max_wait=1)
    assert chosen(a, b, held=59) is None
    assert chosen(a, b, held=61) == "b"


def test_the_next_model_is_chosen_by_bound_then_priority_then_backlog_and_age():
    large, old = model("large", waiting=1000), model("old", waited=50)
    urgent, due = (
        model("urgent", waiting=1, priority=HIGH),
        model("due", waiting=1, priority=BULK, waited=897),
    )
    field = [model("plain"), large, old, urgent, due]
    for size in range(1, len(field) + 1):
        assert chosen(None, *field[:size], held=0, running=False) == field[size - 1].name


def test_two_overloaded_models_keep_most_of_their_throughput():
    arrivals = poisson("a", 30, 400) + poisson("b", 30, 400)
    assert seconds_alone(arrivals) / Simulation(arrivals).now > 0.85


@pytest.mark.parametrize(
    ("rates", "priorities", "bound"),
    [
        ((30, 30), (NORMAL, NORMAL), 60),
        ((60, 0.2), (HIGH, BULK), 60),
        ((20, 20, 20), (NORMAL, NORMAL, NORMAL), 120),
        ((40, 30, 1, 1), (HIGH, HIGH, NORMAL, BULK), 120),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_no_model_waits_past_the_bound(rates, priorities, bound, seed):
    streams = zip("abcd", rates, priorities, strict=False)
    arrivals = [a for name, rate, priority in streams for a in poisson(name, rate, 300, priority, seed)]
    waits = [max(model.waits) for model in Simulation(arrivals, bound).models.values()]
    assert bound / 2 < max(waits) <= bound


def test_urgent_work_does_not_wait_for_a_bulk_backlog_to_have_a_full_turn():
    def longest_wait(priority):
        arrivals = poisson("a", 60, 300, BULK) + poisson("b", 0.2, 300, priority)
        return max(Simulation(arrivals).models["b"].waits)

    assert longest_wait(HIGH) < 0.6 * longest_wait(BULK)


def test_under_a_light_load_waits_are_short_and_the_gpu_never_idles_on_work():
    simulation = Simulation(poisson("a", 0.5, 600) + poisson("b", 0.5, 600))
    assert max(max(model.waits) for model in simulation.models.values()) < 25
    assert 0 < simulation.idle_with_work <= SURVEY_SECONDS * simulation.switches
