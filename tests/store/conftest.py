"""The store alone: no supervisor, no worker and no engine. A test plays the worker with a lease."""

import secrets

import pytest

from stokehold import Client
from stokehold.background import blocking
from stokehold_core.connection import connect
from stokehold_core.processes.embedded import EmbeddedRedis
from tests.store.bench import Bench


@pytest.fixture(scope="package")
def shared_redis(tmp_path_factory):
    with EmbeddedRedis(tmp_path_factory.mktemp("store"), settings={"appendfsync": "no"}) as server:
        yield server


def bench_at(url):
    with connect(url) as redis, Client(url) as client:
        redis.flushall()
        bench = Bench(url, redis, client)
        bench.register("m")
        yield bench
        blocking(bench.store.close)


@pytest.fixture(params=["fakeredis", "redis"])
def bench(request):
    """An empty store with the model `m`, once on fakeredis and once on real Redis."""
    if request.param == "fakeredis":
        yield from bench_at(f"memory://{secrets.token_hex(8)}")
    else:
        yield from bench_at(request.getfixturevalue("shared_redis").url)


@pytest.fixture
def real_bench(redis_server):
    """The same on a real Redis of its own, whose settings a test may change."""
    yield from bench_at(redis_server.url)
