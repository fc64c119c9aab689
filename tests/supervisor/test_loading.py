"""Which engines load at the same time, on simulated GPUs."""

import asyncio

from stokehold_worker.supervisor.changes import Changes
from stokehold_worker.supervisor.loading import Loading
from tests.supervisor.gpus.test_placement import GIB, MEMORY, machine, placed
from tests.supervisor.processes import workers
from tests.support import eventually, fake_model


class Loads:
    """Starts every placement at once. Each stays loading until the test ends it."""

    def __init__(self, placements):
        self._loading, self._placements = Loading(Changes()), placements
        self.now, self._tasks = {}, []

    async def begin(self, *names):
        for placement in self._placements:
            if (name := f"{placement.model.name}{placement.replica}") in names or not names:
                self._tasks.append(asyncio.create_task(self._load(name, placement)))
        return await self._settled()

    async def end(self, *names, blocks=100):
        for name in names:
            self.now[name][1].set_result(blocks)
        return await self._settled()

    def engine(self, name):
        return self.now[name][0].model.engine

    async def _load(self, name, placement):
        async with self._loading.turn(placement) as turn:
            self.now[name] = turn, asyncio.Future()
            turn.found_blocks = await self.now[name][1]
            del self.now[name]

    async def _settled(self):
        for _ in range(5):
            await asyncio.sleep(0)
        return sorted(self.now)


async def test_the_first_measures_alone_and_the_others_load_together_with_its_size():
    loads = Loads(placed(machine(1), a={"replicas": 3}))
    assert await loads.begin() == ["a0"]
    assert loads.engine("a0") == {MEMORY: 0.3}
    assert await loads.end("a0", blocks=123) == ["a1", "a2"]
    told = {MEMORY: 0.3, "kv_cache_memory_bytes": 24 * GIB, "num_gpu_blocks_override": 123}
    assert loads.engine("a1") == loads.engine("a2") == told


async def test_no_engine_loads_beside_one_that_measures():
    table = {"gpus": [0], "replicas": 2, "engine": {MEMORY: 0.2}}
    loads = Loads(placed(machine(2), a=table, b=table, c={}))
    assert await loads.begin("a0", "a1", "c0") == ["a0", "c0"]
    assert await loads.end("a0", "c0") == ["a1"]
    assert await loads.begin("b0", "b1") == ["a1"]
    assert await loads.end("a1") == ["b0"]
    assert await loads.begin("a0") == ["b0"]
    assert await loads.end("b0") == ["a0", "b1"]


async def test_models_that_state_their_cache_size_load_together_but_not_beside_one_that_measures():
    stated = {"gpus": [0], "engine": {MEMORY: 0.2, "kv_cache_memory_bytes": GIB}}
    loads = Loads(placed(machine(1), a=stated, b=stated, c={"gpus": [0], "engine": {MEMORY: 0.2}}))
    assert await loads.begin() == ["a0", "b0"]
    assert await loads.end("a0") == ["b0"]
    assert await loads.end("b0") == ["c0"]
    assert await loads.begin("a0") == ["c0"]


async def test_the_replicas_of_a_share_load_alone_since_each_sleeps_as_it_starts():
    loads = Loads(placed(machine(1), a={"replicas": 3, "share": "card"}))
    assert await loads.begin() == ["a0"]
    assert await loads.end("a0") == ["a1"]
    assert await loads.end("a1") == ["a2"]


async def test_after_a_failed_start_the_next_try_measures_again():
    loads = Loads(placed(machine(1), a={"replicas": 3}))
    await loads.begin()
    assert await loads.end("a0", blocks=None) == ["a1"]
    assert await loads.end("a1") == ["a2"]
    await loads.end("a2", blocks=None)
    assert await loads.begin("a0", "a2") == ["a0"]
    assert loads.engine("a0") == {MEMORY: 0.3}


async def test_on_a_cpu_all_load_at_once_and_a_lone_replica_always_measures():
    assert await Loads(placed([], a={"replicas": 2})).begin() == ["a0", "a1"]
    loads = Loads(placed(machine(1), a={}))
    await loads.begin()
    await loads.end("a0")
    await loads.begin()
    assert loads.engine("a0") == {}


def test_a_supervisor_loads_siblings_side_by_side(supervise, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a")
    supervisor = supervise(m=fake_model(gpus=[0], replicas=3))
    eventually(lambda: [worker.state for worker in workers(supervisor, "m")] == ["ready"] * 3)
    steps = [line for line in supervisor.log().splitlines() if "loading fake" in line or "is warm" in line]
    assert ["is warm" in line for line in steps] == [False, True, False, False, True, True]
