"""The chaos run's checker finds each kind of violation that is planted, and nothing else."""

from dataclasses import replace

import pytest

from benchmarks.chaos.checker import VIOLATIONS, Fault, Job, Outcome, check

ANSWER = Outcome("succeeded", " a~2 b~2", stamp=1)
GOOD = Job("job", " a b", 10, 20, [ANSWER, ANSWER], [[" a~1", None, " a~2", " b~2"]], attempts=2)
KILL = Fault("kill", 12, 13, lethal=True)


def ended(state, **fields):
    return replace(GOOD, outcomes=[Outcome(state)], **fields)


def found(*jobs, faults=(KILL,), keys=(), processes=()):
    return {kind: culprits for kind, culprits in check(jobs, faults, keys, processes).items() if culprits}


PLANTED = [
    ("lost", replace(GOOD, ended_at=None, outcomes=[])),
    ("lost", replace(GOOD, outcomes=[ANSWER, Outcome("unknown")])),
    ("lost", ended("dropped")),
    ("two outcomes", replace(GOOD, outcomes=[ANSWER, Outcome("dropped"), replace(ANSWER, stamp=2)])),
    ("two outcomes", replace(GOOD, outcomes=[ANSWER, replace(ANSWER, answer=" a~3 b~3")])),
    ("two outcomes", replace(GOOD, outcomes=[ANSWER, replace(ANSWER, stamp=2)])),
    ("two outcomes", replace(GOOD, outcomes=[ANSWER, Outcome("cancelled")])),
    ("another job's answer", replace(GOOD, expected=" c d")),
    ("glued stream", replace(GOOD, streams=[[" a~1", " b~2"]])),
    ("glued stream", replace(GOOD, streams=[[" a~0", " b~1", None, " a~2", " b~2"]])),
    ("glued stream", replace(GOOD, streams=[[" a~2", " b~2"], [" a~2"]])),
    ("glued stream", replace(GOOD, streams=[[" a~2", " a~2", " b~2"]])),
    ("glued stream", ended("expired", has_deadline=True, streams=[[" a~1", " b~2"]])),
    ("ended without cause", ended("cancelled")),
    ("ended without cause", ended("expired")),
    ("ended without cause", ended("engine_error")),
    ("ended without cause", ended("engine_killer")),
    ("cancel with two winners", replace(GOOD, cancel="won")),
    ("cancel with two winners", ended("cancelled", cancel="lost")),
    ("ran again without cause", replace(GOOD, ended_at=11)),
]


@pytest.mark.parametrize(("kind", "job"), PLANTED)
def test_a_planted_violation_is_found(kind, job):
    assert found(replace(GOOD, id="other"), job) == {kind: ["job"]}


def test_a_result_may_be_dropped_once_it_has_been_read():
    assert found(replace(GOOD, outcomes=[ANSWER, Outcome("dropped")])) == {}


def test_keys_and_processes_that_are_left_are_found():
    keys = ["stokehold:models", "stokehold:model:chat", "stokehold:job:1", "stokehold.chat"]
    assert found(keys=keys, processes=["child"]) == {"key left": keys[2:], "process left": ["child"]}


def test_every_kind_of_violation_is_planted_somewhere():
    assert {kind for kind, _ in PLANTED} | {"key left", "process left"} == set(VIOLATIONS)


def test_a_successor_must_be_built_on_the_stored_answer_and_not_on_another_attempts():
    successor = replace(GOOD, id="successor", follows=["job"], streams=[])
    assert found(GOOD, successor) == {}
    astray = replace(successor, outcomes=[Outcome("succeeded", " a~1 b~1")])
    assert found(GOOD, astray) == {"another job's answer": ["successor"]}


@pytest.mark.parametrize(
    "job",
    [
        GOOD,
        replace(GOOD, cancel="lost"),
        ended("cancelled", cancel="won"),
        ended("cancelled", cancel="unanswered"),
        ended("expired", has_deadline=True),
        ended("engine_killer", is_killer=True),
    ],
)
def test_an_ending_with_a_cause_is_no_violation(job):
    assert found(job) == {}


def test_only_three_lethal_faults_in_its_life_excuse_taking_a_job_for_a_killer():
    job = ended("engine_killer")
    assert found(job, faults=[KILL] * 3) == {}
    for third in (
        replace(KILL, lethal=False),
        replace(KILL, start=1, end=2),
        replace(KILL, start=21, end=22),
    ):
        assert found(job, faults=[KILL, KILL, third]) == {"ended without cause": ["job"]}
