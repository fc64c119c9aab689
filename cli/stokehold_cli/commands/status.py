"""The commands status, job, failed and remove."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from stokehold_cli.options import AsJson, DataDir, RedisUrl, Timeout
from stokehold_cli.terminal import note, show, show_json
from stokehold_core.jobs.errors import InvalidRequest, JobCancelled, JobExpired, JobFailed

if TYPE_CHECKING:
    from stokehold.session import Session

T = TypeVar("T")

JobId = Annotated[str, typer.Argument(metavar="ID")]

_ALL_FAILED = 10_000  # as many as the store lists


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second.")] = False,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Show each model's backlog and throughput, its workers, bulk runs, and tokens by tenant."""
    from stokehold_cli import views

    if watch:
        ask(redis_url, data_dir, lambda session: views.watch_fleet(session, as_json=as_json))
    else:
        fleet = ask(redis_url, data_dir, views.look_at)
        show_json(fleet) if as_json else show(views.fleet_text(fleet))


def job(
    id: JobId,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the job to end; exit 1 if it fails.")
    ] = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Show where a job stands, why it waits, or its result."""
    from contextlib import suppress

    from stokehold import Client
    from stokehold_cli import answers, views

    handle = Client(redis_url, data_dir=data_dir).job(id)
    found = handle.status()
    wait = wait or timeout is not None
    if wait:
        with suppress(JobFailed, JobCancelled, JobExpired), answers.explaining_the_wait(handle):
            handle.result(timeout)
        found = handle.status()
    result = handle.result() if found.state == "succeeded" else None
    if as_json:
        show_json(found.model_dump(mode="json") | {"result": result and answers.result_json(result)})
    else:
        show(views.job_text(found) + (f"\n\n{answers.result_text(result)}" if result else ""))
    if wait and not result:
        raise typer.Exit(1)


def failed(
    replay: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Submit this failed job again, as a new job.")
    ] = None,
    replay_all: Annotated[bool, typer.Option("--replay-all", help="Replay all that can be.")] = False,
    model: Annotated[str | None, typer.Option(help="Only this model's.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 50,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """List failed and expired jobs with their causes, newest first, or replay them."""
    from stokehold_cli import views

    async def list_or_replay(session: "Session") -> None:
        name = model and (await session.model(model)).name
        jobs = [job for job in await session.store.failed(_ALL_FAILED) if name in (None, job.model)]
        if not (replay or replay_all):
            show_json(jobs[:limit]) if as_json else show(views.failed_text(jobs[:limit]))
            if len(jobs) > limit:
                note(f"and {len(jobs) - limit} more: raise --limit")
            return
        ids = replay or [job.id for job in reversed(jobs) if job.replayable]
        for id in ids:
            new = await session.replay(id)
            show_json({"id": id, "replayed_as": new}) if as_json else show(f"{id} runs again as {new}")
        if not ids:
            note("no failed job can be replayed")

    if replay and replay_all:
        raise InvalidRequest("give --replay or --replay-all, not both")
    ask(redis_url, data_dir, list_or_replay)


def remove(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Remove a model that no longer has workers, and cancel its jobs."""
    cancelled = ask(redis_url, data_dir, lambda session: session.remove(model))
    if as_json:
        show_json({"model": model, "cancelled": cancelled})
    else:
        show(f"model {model} was removed; jobs cancelled: {cancelled}")


def ask(redis_url: str | None, data_dir: Path | None, question: Callable[["Session"], Awaitable[T]]) -> T:
    import asyncio

    from stokehold.link import Link

    async def asked() -> T:
        async with Link(redis_url, data_dir).open_session() as session:
            return await question(session)

    return asyncio.run(asked())
