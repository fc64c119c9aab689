"""What a failover under Sentinel loses, on three hosts, while jobs arrive at a steady pace.

gpu1 has the primary, gpu2 its replica, and each host a Sentinel and workers. It needs root and nftables.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import uvloop

from benchmarks.chaos.checker import check
from benchmarks.chaos.clients import App
from benchmarks.chaos.cluster import PASSWORD, REDIS_PORT, Cluster, redis_on
from benchmarks.chaos.network import Host, Network
from benchmarks.chaos.workload import Order
from benchmarks.support.common import Report
from stokehold import Unavailable
from stokehold_core.processes.embedded import EmbeddedRedis, find_server
from stokehold_core.processes.launcher import ChildProcess
from stokehold_core.store import Store

KILL, CUT = "kill -9 of the primary", "the primary's host cut from the other two"
_GUARDED = {"min-replicas-to-write": "1", "min-replicas-max-lag": "2"}
SCENARIOS = {"kill": (KILL, {}), "cut": (CUT, {}), "guarded-cut": (CUT, _GUARDED)}

_SENTINEL_PORT = 26379
_DOWN_AFTER_MS = 2000
_CALM_SECONDS, _FAULT_SECONDS, _AFTER_SECONDS = 3, 10, 12  # Sentinel demotes an old primary within the last
_PATIENCE_SECONDS = 60


@contextmanager
def sentinel_on(host: Host, primary: Host, folder: Path) -> Iterator[Path]:
    """Gives the file in which it writes what it knows."""
    settings = folder / f"sentinel-{host.name}.conf"
    settings.write_text(
        f"bind {host.address}\nport {_SENTINEL_PORT}\nprotected-mode no\n"
        f"sentinel monitor fleet {primary.address} {REDIS_PORT} 2\nsentinel auth-pass fleet {PASSWORD}\n"
        f"sentinel down-after-milliseconds fleet {_DOWN_AFTER_MS}\nsentinel failover-timeout fleet 3000\n"
    )
    command = [find_server(), str(settings), "--sentinel"]
    with ChildProcess("Sentinel", command, cwd=folder, log_file=settings.with_suffix(".log")) as sentinel:
        with host.entered():
            sentinel.spawn()
        yield settings


async def measure(network: Network, folder: Path, scenario: str, pace: int) -> dict[str, object]:
    (fault, guard), (first, second, _) = SCENARIOS[scenario], network.hosts
    addresses = ",".join(f"{host.address}:{_SENTINEL_PORT}" for host in network.hosts)
    url = f"redis+sentinel://:{PASSWORD}@{addresses}/fleet/0"
    with ExitStack() as running:
        copying = {"masterauth": PASSWORD, "repl-diskless-sync-delay": "0"}
        primary = running.enter_context(redis_on(first, folder, copying | guard))
        running.enter_context(
            redis_on(second, folder, copying | {"replicaof": f"{first.address} {REDIS_PORT}"})
        )
        knowledge = [running.enter_context(sentinel_on(host, first, folder)) for host in network.hosts]
        cluster = Cluster(network, primary, folder, lease_seconds=7)
        cluster.env["STOKEHOLD_REDIS_URL"] = url
        running.callback(cluster.stop, _PATIENCE_SECONDS)
        cluster.start_all()
        async with asyncio.timeout(5 * _PATIENCE_SECONDS):
            await _until_ready(url, cluster, knowledge)
        app = App(url)
        await _place_jobs(app, pace, _strike(network, primary, fault))
        if not all(f"monitor fleet {second.address}" in file.read_text() for file in knowledge[1:]):
            raise RuntimeError(f"Sentinel did not fail over; its logs are in {folder}")
        await app.read_again()
    found = check(app.jobs, [], [], [])
    lost = set(found["lost"])
    times = [job.accepted_at for job in app.jobs if job.id in lost]
    accepted = sorted(job.accepted_at for job in app.jobs)
    return {
        "accepted": len(app.jobs),
        "lost": len(lost),
        "of those, answered before they were lost": sum(
            job.id in lost and job.ended_at is not None and job.outcomes[0].state == "succeeded"
            for job in app.jobs
        ),
        "of those, with a caller still waiting": sum(job.ended_at is None for job in app.jobs),
        "seconds from the first lost submit to the last": round(max(times) - min(times), 1) if times else 0,
        "two outcomes": len(found["two outcomes"]),
        "wrong answers": len(found["another job's answer"]),
        "longest pause in accepting jobs, seconds": round(
            max(b - a for a, b in itertools.pairwise(accepted)), 1
        ),
    }


async def _until_ready(url: str, cluster: Cluster, knowledge: list[Path]) -> None:
    while not all(f.read_text().count("known-") == 3 for f in knowledge):  # the replica, and two Sentinels
        await asyncio.sleep(0.2)
    async with Store(url) as store:
        while True:
            await asyncio.sleep(0.2)
            try:
                states = [worker.state for model in await store.survey() for worker in model.workers]
            except Unavailable:
                continue
            if states.count("ready") + states.count("asleep") == cluster.size:
                return


async def _strike(network: Network, primary: EmbeddedRedis, fault: str) -> None:
    first, *others = network.hosts
    await asyncio.sleep(_CALM_SECONDS)
    if fault == KILL:
        primary.process.kill()
    with first.cut(["in", "out"], others=others) if fault == CUT else nullcontext():
        await asyncio.sleep(_FAULT_SECONDS)
    await asyncio.sleep(_AFTER_SECONDS)


async def _place_jobs(app: App, pace: int, meanwhile: Coroutine[None, None, None]) -> None:
    striking, began = asyncio.create_task(meanwhile), time.monotonic()
    placed: list[asyncio.Task[None]] = []
    while not striking.done():
        while len(placed) < pace * (time.monotonic() - began):
            placed.append(asyncio.create_task(app.place(Order("generate", f"job{len(placed)} says", 5))))
        await asyncio.sleep(0.02)
    await striking
    ended, waiting = await asyncio.wait(placed, timeout=_PATIENCE_SECONDS)
    for task in waiting:
        task.cancel()
    await asyncio.gather(*ended)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", choices=SCENARIOS, action="append", help="by default, each")
    parser.add_argument("--pace", type=int, default=200, help="jobs a second")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    arguments = parser.parse_args()
    report = Report(arguments.output)
    for scenario in arguments.scenario or SCENARIOS:
        with tempfile.TemporaryDirectory(prefix="stokehold-failover-") as scratch, Network() as network:
            (folder := (arguments.keep or Path(scratch)).resolve() / scenario).mkdir(parents=True)
            with network.office.entered():
                report.add(scenario, uvloop.run(measure(network, folder, scenario, arguments.pace)))


if __name__ == "__main__":
    main()
