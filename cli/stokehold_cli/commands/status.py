"""The commands status, job, failed and remove."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from stokehold_cli.options import Remote, Timeout
from stokehold_cli.terminal import show, show_json
from stokehold_core.jobs.errors import JOB_ERRORS, InvalidRequest
from stokehold_core.logs import note

if TYPE_CHECKING:
    from stokehold.session import Session

_ALL_FAILED = 10_000  # as many as the store lists


def status(
    remote: Remote,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every second.")] = False,
) -> None:
    """Show each model's backlog and throughput, its workers, bulk runs, and tokens by tenant."""
    from stokehold_cli import views

    if watch:
        remote.ask(lambda session: views.watch_fleet(session, as_json=remote.as_json))
    else:
        fleet = remote.ask(views.look_at)
        remote.show(fleet, views.fleet_text(fleet))


def job(
    id: Annotated[str, typer.Argument(metavar="ID")],
    remote: Remote,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the job to end; exit 1 if it fails.")
    ] = False,
    timeout: Timeout = None,
) -> None:
    """Show where a job stands, why it waits, or its result."""
    from stokehold_cli import answers, views

    handle = remote.client().job(id)
    found = handle.status()
    wait = wait or timeout is not None
    if wait:
        with suppress(*JOB_ERRORS), answers.explaining_the_wait(handle):
            handle.result(timeout)
        found = handle.status()
    result = handle.result() if found.state == "succeeded" and not found.error else None
    if remote.as_json:
        show_json(found.model_dump(mode="json") | {"result": result and answers.result_json(result)})
    else:
        show(views.job_text(found) + (f"\n\n{answers.result_text(result)}" if result else ""))
    if wait and not result:
        raise typer.Exit(1)


def failed(
    remote: Remote,
    replay: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Submit this failed job again, as a new job.")
    ] = None,
    replay_all: Annotated[bool, typer.Option("--replay-all", help="Replay all that can be.")] = False,
    model: Annotated[str | None, typer.Option(help="Only this model's.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to list.")] = 50,
) -> None:
    """List failed and expired jobs with their causes, newest first, or replay them."""
    from stokehold_cli import views

    async def list_or_replay(session: "Session") -> None:
        name = model and (await session.model(model)).name
        jobs = [job for job in await session.store.failed(_ALL_FAILED) if name in (None, job.model)]
        if not (replay or replay_all):
            remote.show(jobs[:limit], views.failed_text(jobs[:limit]))
            if len(jobs) > limit:
                note(f"and {len(jobs) - limit} more: raise --limit")
            return
        ids = replay or [job.id for job in reversed(jobs) if job.replayable]
        for id in ids:
            new = await session.replay(id)
            remote.show({"id": id, "replayed_as": new}, f"{id} runs again as {new}")
        if not ids:
            note("no failed job can be replayed")

    if replay and replay_all:
        raise InvalidRequest("give --replay or --replay-all, not both")
    remote.ask(list_or_replay)


def remove(model: Annotated[str, typer.Argument(metavar="MODEL")], remote: Remote) -> None:
    """Remove a model that no longer has workers, and cancel its jobs."""
    cancelled = remote.ask(lambda session: session.remove(model))
    remote.show(
        {"model": model, "cancelled": cancelled}, f"model {model} was removed; jobs cancelled: {cancelled}"
    )
