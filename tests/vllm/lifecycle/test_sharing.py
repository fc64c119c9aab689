"""vLLM has no sleep mode on a CPU, so these models take turns by stopping and starting."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.supervisor.probed import Probed
from tests.supervisor.processes import descendants, is_gone, workers
from tests.support import eventually
from tests.vllm.conftest import MINI, PATIENCE, RANK

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

DASHBOARD = Path(__file__).parents[3] / "deploy/grafana-dashboard.json"


@pytest.fixture
def supervisor(redis_server):
    shared = {"gpus": [], "share": "cpu", "packed": False, "hang_seconds": PATIENCE}
    with Probed(
        redis_server.url, {"mini": shared | {"model": MINI}, "rank": shared | {"model": RANK}}
    ) as probed:
        eventually(lambda: probed.process.poll() is not None or "ready" in probed.passing(), 2 * PATIENCE)
        yield probed


def test_two_models_take_turns_and_the_awake_one_exports_vllms_metrics(supervisor, client):
    first_turn = descendants(supervisor)
    assert [worker.state for worker in workers(supervisor, "rank")] == ["asleep"]

    embedded = client.embed("mini", ["Bees make honey.", "Honey comes from bees.", "Trains run on rails."])
    pairs = {"query": "what do bees make", "documents": ["Trains run on rails.", "Bees make honey."]}
    ranked = client.pool("rank", pairs, task="rerank")
    eventually(lambda: workers(supervisor, "rank")[0].state != "asleep", PATIENCE)
    assert all(map(is_gone, first_turn))

    honey, bees, trains = embedded.result(PATIENCE).vectors
    assert np.dot(honey, bees) > 0.7 > 0.3 > np.dot(honey, trains)
    assert [item["index"] for item in ranked.result(PATIENCE).data] == [1, 0]
    [stopped] = workers(supervisor, "mini")
    assert (stopped.state, stopped.restarts) == ("asleep", 0)

    [awake] = workers(supervisor, "rank")
    samples = [sample for family in supervisor.metrics() for sample in family.samples]
    ended = [sample for sample in samples if sample.name == "vllm:request_success_total"]
    assert {sample.labels["worker"] for sample in ended} == {awake.name}
    assert sum(sample.value for sample in ended) >= 2
    charted = set(re.findall(r"vllm:\w+", DASHBOARD.read_text()))
    assert charted and charted <= {sample.name for sample in samples}
