"""Submit refuses before Redis is full, and no script needs INFO for that."""

from importlib.resources import files

import pytest

from stokehold import Client, QueueFull
from stokehold.background import blocking
from stokehold_core.store import Store

MIB = 2**20


def url_without_info(bench):
    bench.redis.execute_command("ACL", "SETUSER", "hosted", "on", ">secret", "~*", "&*", "+@all", "-info")
    return f"redis://hosted:secret@{bench.url.rpartition('@')[2]}"


def fill(clients):
    with pytest.raises(QueueFull, match="memory limit"):
        for number in range(2000):
            clients[number % len(clients)].generate("m", "x" * 50_000)


def test_no_script_calls_info():
    packages = ("stokehold_core.store", "stokehold_gateway")
    scripts = [script for package in packages for script in (files(package) / "lua").iterdir()]
    assert scripts
    assert [script.name for script in scripts if "'INFO'" in script.read_text().upper()] == []


def test_several_clients_leave_room_for_results_and_are_accepted_as_soon_as_memory_is_free(real_bench):
    real_bench.redis.config_set("maxmemory", 32 * MIB)
    with Client(real_bench.url) as second, Client(real_bench.url) as third:
        fill([real_bench.client, second, third])
        assert 24 * MIB < real_bench.redis.info("memory")["used_memory"] < 30 * MIB
        real_bench.redis.config_set("maxmemory", 64 * MIB)
        assert third.generate("m", "x" * 50_000).status().state == "queued"


def test_without_info_jobs_run_a_full_redis_refuses_and_the_operator_is_told(real_bench):
    url = url_without_info(real_bench)
    with Client(url) as client:
        job = client.generate("m", "a")
        assert real_bench.worker().drain() == [job.id]
        assert job.result(0).text == "done"

        real_bench.redis.config_set("maxmemory", 8 * MIB)
        fill([client])
        assert real_bench.redis.info("memory")["used_memory"] < 9 * MIB

    async def risks():
        async with Store(url) as store:
            return await store.risks()

    [risk] = blocking(risks)
    assert "+info" in risk
