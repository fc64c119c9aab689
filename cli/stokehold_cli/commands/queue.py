"""Steering the queue: the commands jobs, cancel, pause, resume and drain."""

import re
from typing import Annotated, Literal

import typer

from stokehold_cli.commands.status import ask
from stokehold_cli.options import AsJson, DataDir, RedisUrl
from stokehold_cli.terminal import note, show, show_json
from stokehold_core.jobs.errors import InvalidRequest

_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def _seconds(age: str) -> float:
    if not (parts := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd]?)", age)):
        raise typer.BadParameter("write an age such as 90s, 10m, 2h or 1d")
    return float(parts[1]) * _UNIT_SECONDS[parts[2]]


Model = Annotated[str | None, typer.Option(help="Only this model's jobs.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's.")]
State = Annotated[
    Literal["queued", "running", "succeeded", "failed", "cancelled", "expired"] | None,
    typer.Option(help="Only those in this state."),
]
Priority = Annotated[
    Literal["high", "normal", "low", "bulk"] | None, typer.Option(help="Only this priority.")
]
Run = Annotated[str | None, typer.Option(help="A bulk run: its id, or the last part of its output's path.")]
OlderThan = Annotated[
    float | None, typer.Option(metavar="AGE", parser=_seconds, help="Such as 90s, 10m or 2h.")
]
NewerThan = Annotated[
    float | None, typer.Option(metavar="AGE", parser=_seconds, help="Such as 90s, 10m or 2h.")
]


def jobs(
    model: Model = None,
    tenant: Tenant = None,
    state: State = None,
    priority: Priority = None,
    run: Run = None,
    older_than: OlderThan = None,
    newer_than: NewerThan = None,
    limit: Annotated[int, typer.Option(help="The size of a page, up to 1000.")] = 100,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="Go on after a page.")] = None,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """List jobs, a page at a time: queued ones, then running ones, then those that ended lately."""
    from stokehold_cli import steering

    filter = steering.filter_of(model, tenant, state, priority, run, older_than, newer_than)
    page = ask(redis_url, data_dir, lambda session: steering.full_page(session, filter, limit, after))
    show_json(page) if as_json else show(steering.jobs_text(page.jobs))
    for remark in page.notes:
        note(remark)
    if page.next and not as_json:
        note(f"for the next page, add --after {page.next}")


def cancel(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="One job, in place of a filter.")] = None,
    model: Model = None,
    tenant: Tenant = None,
    state: State = None,
    priority: Priority = None,
    run: Run = None,
    older_than: OlderThan = None,
    newer_than: NewerThan = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Cancel one job, or every queued and running job that meets a filter. --run stops a bulk run."""
    from stokehold_cli import steering

    filter = steering.filter_of(model, tenant, state, priority, run, older_than, newer_than)
    if (id is not None) == bool(filter.model_dump(exclude_none=True)):
        raise InvalidRequest("give either a job's id, or a filter such as --model (--older-than 0 takes all)")
    if id is not None:
        won, ended = ask(redis_url, data_dir, lambda session: steering.cancel_one(session, id))
        said = f"job {id} was cancelled" if won else f"job {id} had already ended: {ended}"
        show_json({"id": id, "cancelled": won, "state": ended}) if as_json else show(said)
        return
    done = ask(redis_url, data_dir, lambda session: session.cancel_jobs(filter, dry_run=not yes))
    if not yes and (done.cancelled or done.runs):
        agreed = steering.confirmed(filter, done)
        done = ask(redis_url, data_dir, lambda session: session.cancel_jobs(agreed, dry_run=False))
    show_json(done) if as_json else show(steering.cancellation_text(done))
    for remark in done.notes:
        note(remark)


def pause(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Let a model start no more jobs. Running ones finish, and new ones are accepted and wait."""
    changed = ask(redis_url, data_dir, lambda session: session.set_paused(model, True))
    said = (
        f"{model} is paused: its jobs wait until you resume it" if changed else f"{model} was already paused"
    )
    show_json({"name": model, "paused": True, "changed": changed}) if as_json else show(said)


def resume(
    name: Annotated[str, typer.Argument(metavar="MODEL|WORKER|MACHINE")],
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Let a paused model, or a drained worker or machine, take jobs again."""
    from stokehold_cli import steering

    changed, held = ask(redis_url, data_dir, lambda session: steering.resume(session, name))
    said = f"{name} is resumed" if changed else f"{name} was not paused"
    show_json({"name": name, "paused": False, "changed": changed}) if as_json else show(said)
    if held:
        note(f"its jobs still wait: {held}")


def drain(
    name: Annotated[str, typer.Argument(metavar="WORKER|MACHINE", help="Its name, as `status` shows it.")],
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="Stop waiting after this long. The drain goes on."),
    ] = None,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Let a worker, or all on a machine, take no more jobs, and wait until the running ones have ended."""
    from stokehold_cli import steering

    ask(redis_url, data_dir, lambda session: steering.drain(session, name, timeout))
    said = f"{name} is drained: it takes no job until you resume it"
    show_json({"name": name, "drained": True}) if as_json else show(said)
