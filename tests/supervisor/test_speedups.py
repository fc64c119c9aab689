"""A speed-up that takes the engine down at its start is left out of the next one."""

import os
from pathlib import Path

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.failures import Failures
from tests.supervisor.processes import workers
from tests.support import PATIENCE, fake_model

MODEL = ModelSettings(name="m", model="any")


def model(**env):
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    return fake_model(imports=["stand_in_engine"], env=env, retry_seconds=0.05)


def test_the_next_start_goes_without_the_speedup_that_killed_the_last_and_says_so(
    supervise, client, tmp_path
):
    (clash := tmp_path / "clash").touch()
    supervisor = supervise(hit=model(DEADLY_SPEEDUP="the first trick"), unlucky=model(PORT_CLASH=str(clash)))
    assert client.generate("hit", "hi").result(PATIENCE).text
    [hit], [unlucky] = workers(supervisor, "hit"), workers(supervisor, "unlucky")
    said = "it runs without the first trick, with which a start failed (its process was ended by signal 6"
    assert (hit.state, hit.restarts) == ("ready", 1)
    assert hit.detail.startswith(said)
    assert "second" not in hit.detail
    assert said in supervisor.log()
    assert (unlucky.restarts, unlucky.detail) == (1, None)  # a taken port is no speed-up's fault


def test_so_it_does_after_one_has_failed_its_own_check(supervise):
    [worker] = workers(supervise(chat=model(FAILS_ITS_CHECK="1")), "chat")
    assert (
        worker.detail == "it runs without the third trick, with which a start failed (it gives other answers)"
    )


def test_speedups_come_back_once_a_start_has_failed_without_them_all():
    failures = Failures("w")
    for speedup in ("b", "a"):
        failures.did_not_start(MODEL, "NCCL error", fatal=False, speedups=(speedup,))
    assert list(failures.withheld) == ["b", "a"]
    failures.did_not_start(MODEL, "NCCL error", fatal=False)
    assert failures.handicap is None


def test_a_fatal_failure_gets_one_more_try_without_any_speedup_that_it_had_begun():
    failures = Failures("w")
    failures.did_not_start(MODEL, "AttributeError", fatal=True, speedups=("a", "b"))
    assert (failures.is_final, list(failures.withheld)) == (False, ["a", "b"])
    failures.did_not_start(MODEL, "the model does not fit", fatal=True)
    assert (failures.is_final, failures.at_start) == (True, "the model does not fit")
