import gc
import itertools
import logging
import os
import signal
from contextlib import ExitStack

import pytest
from hypothesis import settings

from stokehold import Client
from stokehold.background import blocking
from stokehold.local import LocalSupervisor
from stokehold_core.processes.embedded import EmbeddedRedis
from stokehold_core.services import upkeep
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store
from tests.released import RELEASES, Release
from tests.support import plain_app
from tests.tenths import tenth_of
from tests.transports import address_of, gateways, transport  # noqa: F401

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and would pass that on to the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.vllm.kills")

SHARED_ENGINES = {"chat", "mini", "rank", "prithvi"}  # fixtures of vllm/conftest.py

# The order of a parallel run. The shared engines' tests are the longest series, so they start first.
# Engines of a test's own come last, so that their starts take no CPU from the tests of leases and faults.
ON_SHARED_ENGINES, WITHOUT_VLLM, ON_ITS_OWN_ENGINE = range(3)
# An engine takes 2 to 4 GB, so tests with their own run one at a time. The rest are grouped by file.
GROUPS = {ON_SHARED_ENGINES: "shared-engines", ON_ITS_OWN_ENGINE: "own-engines"}


def stage_of(test):
    if not test.get_closest_marker("vllm"):
        return WITHOUT_VLLM
    if test.get_closest_marker("slow") and SHARED_ENGINES.isdisjoint(test.fixturenames):
        return ON_ITS_OWN_ENGINE
    return ON_SHARED_ENGINES


def pytest_addoption(parser):
    parser.addoption(
        "--tenth", type=int, metavar="N", help="run only this tenth of the slow tests (N modulo 10)"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """xdist gives each group of tests to one process, in which they share their fixtures."""
    if (number := config.getoption("tenth")) is not None:
        items[:] = tenth_of(items, number)
    if not hasattr(config, "workerinput"):  # not a parallel run
        return
    # A file that uses no shared engine goes before they start, so that its own add nothing to the peak.
    sharing = {test.path for test in items if not SHARED_ENGINES.isdisjoint(test.fixturenames)}
    # The demo loads three engines at once, and has room for them only once the shared ones have gone.
    items.sort(key=lambda test: (stage_of(test), test.name.startswith("test_the_demo"), test.path in sharing))
    for test in items:
        file = test.nodeid.partition("::")[0]
        test.add_marker(pytest.mark.xdist_group(GROUPS.get(stage_of(test), file)))


def pytest_collection_finish():
    """Imports leave a million objects. Under load, a collection that walks them can time a connection out."""
    gc.collect()
    gc.freeze()


def pytest_make_parametrize_id(val, argname):
    """A file's bytes can hold the time, and every process of a parallel run must collect the same ids."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_own_stack(tmp_path_factory):
    for name in ("STOKEHOLD_URL", "STOKEHOLD_REDIS_URL", "STOKEHOLD_API_KEY"):
        os.environ.pop(name, None)
    os.environ["STOKEHOLD_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session", params=RELEASES)
def released(request, tmp_path_factory):
    """Each released commit in turn, as a Release."""
    return Release.unpack(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def redis_server(tmp_path):
    """A real, empty Redis. `stop()` and `start()` keep its data and its port."""
    with EmbeddedRedis(tmp_path / "redis", settings={"appendfsync": "no"}) as server:
        yield server


@pytest.fixture
def client(redis_server):
    with Client(redis_server.url) as client:
        yield client


@pytest.fixture
def plain(redis_server):
    with plain_app(redis_server.url) as app:
        yield app


@pytest.fixture
def register(redis_server):
    """register(chat=fake_model()) makes models known, with no worker up."""

    async def register(models):
        async with Store(redis_server.url) as store:
            await upkeep.register(store, Fleet(models=models))

    return lambda **models: blocking(register, models)


@pytest.fixture
def supervise(redis_server, tmp_path):
    """supervise(chat=fake_model()) starts a supervisor, and by default waits for its workers."""
    folders = (tmp_path / f"supervisor-{number}" for number in itertools.count())
    with ExitStack() as running:

        def supervise(*, wait=True, tables=None, **models):
            fleet = {"models": models} | (tables or {})
            supervisor = running.enter_context(LocalSupervisor(redis_server.url, fleet, next(folders)))
            return supervisor.wait_until_ready() if wait else supervisor

        yield supervise


@pytest.fixture(autouse=True)
def _warnings_are_logged():
    """A library that vLLM imports raises the levels of the root logger and its handlers to ERROR."""
    logging.root.setLevel(logging.WARNING)
    for handler in logging.root.handlers:
        handler.setLevel(logging.NOTSET)


@pytest.fixture
def interpreted_kernels(monkeypatch):
    """Triton's interpreter runs, on the CPU, every kernel and the functions that it calls."""
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    def launch(kernel, grid):
        return InterpretedFunction(kernel.fn)[grid]

    def call(function, *args, **options):
        return InterpretedFunction(function.fn)(*args, **options)

    monkeypatch.setattr(triton.JITFunction, "__getitem__", launch)
    monkeypatch.setattr(triton.JITFunction, "__call__", call)
