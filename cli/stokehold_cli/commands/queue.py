"""Steering the queue: the commands jobs, cancel, pause, resume and drain."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

import typer

from stokehold_cli.options import Priority, Remote
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.logs import note

_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def _seconds(age: str) -> float:
    if not (parts := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([smhd]?)", age)):
        raise typer.BadParameter("write an age such as 90s, 10m, 2h or 1d")
    return float(parts[1]) * _UNIT_SECONDS[parts[2]]


State = Literal["queued", "running", "succeeded", "failed", "cancelled", "expired"]
Age = Annotated[float | None, typer.Option(metavar="AGE", parser=_seconds, help="Such as 90s, 10m or 2h.")]
Run = Annotated[str | None, typer.Option(help="A bulk run: its id, or the last part of its output's path.")]


@dataclass(kw_only=True)
class Filter:
    model: Annotated[str | None, typer.Option(help="Only this model's jobs.")] = None
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None
    state: Annotated[State | None, typer.Option(help="Only those in this state.")] = None
    priority: Annotated[Priority | None, typer.Option(help="Only this priority.")] = None
    run: Run = None
    older_than: Age = None
    newer_than: Age = None


def jobs(
    chosen: Filter,
    remote: Remote,
    limit: Annotated[int, typer.Option(help="The size of a page, up to 1000.")] = 100,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="Go on after a page.")] = None,
) -> None:
    """List jobs, a page at a time: queued ones, then running ones, then those that ended lately."""
    from stokehold_cli import steering

    filter = steering.filter_of(chosen)
    page = remote.ask(lambda session: steering.full_page(session, filter, limit, after))
    remote.show(page, steering.jobs_text(page.jobs))
    for remark in page.notes:
        note(remark)
    if page.next and not remote.as_json:
        note(f"for the next page, add --after {page.next}")


def cancel(
    chosen: Filter,
    remote: Remote,
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="One job, in place of a filter.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Cancel one job, or every queued and running job that meets a filter. --run stops a bulk run."""
    from stokehold_cli import steering

    filter = steering.filter_of(chosen)
    if (id is not None) == bool(filter.model_dump(exclude_none=True)):
        raise InvalidRequest("give either a job's id, or a filter such as --model (--older-than 0 takes all)")
    if id is not None:
        won, ended = remote.ask(lambda session: steering.cancel_one(session, id))
        said = f"job {id} was cancelled" if won else f"job {id} had already ended: {ended}"
        remote.show({"id": id, "cancelled": won, "state": ended}, said)
        return
    done = remote.ask(lambda session: session.cancel_jobs(filter, dry_run=not yes))
    if not yes and (done.cancelled or done.runs):
        agreed = steering.confirmed(filter, done)
        done = remote.ask(lambda session: session.cancel_jobs(agreed, dry_run=False))
    remote.show(done, steering.cancellation_text(done))
    for remark in done.notes:
        note(remark)


def pause(model: Annotated[str, typer.Argument(metavar="MODEL")], remote: Remote) -> None:
    """Let a model start no more jobs. Running ones finish, and new ones are accepted and wait."""
    changed = remote.ask(lambda session: session.set_paused(model, True))
    said = (
        f"{model} is paused: its jobs wait until you resume it" if changed else f"{model} was already paused"
    )
    remote.show({"name": model, "paused": True, "changed": changed}, said)


def resume(name: Annotated[str, typer.Argument(metavar="MODEL|WORKER|MACHINE")], remote: Remote) -> None:
    """Let a paused model, or a drained worker or machine, take jobs again."""
    from stokehold_cli import steering

    changed, held = remote.ask(lambda session: steering.resume(session, name))
    said = f"{name} is resumed" if changed else f"{name} was not paused"
    remote.show({"name": name, "paused": False, "changed": changed}, said)
    if held:
        note(f"its jobs still wait: {held}")


def drain(
    name: Annotated[str, typer.Argument(metavar="WORKER|MACHINE", help="Its name, as `status` shows it.")],
    remote: Remote,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="Stop waiting after this long. The drain goes on."),
    ] = None,
) -> None:
    """Let a worker, or all on a machine, take no more jobs, and wait until the running ones have ended."""
    from stokehold_cli import steering

    remote.ask(lambda session: steering.drain(session, name, timeout))
    said = f"{name} is drained: it takes no job until you resume it"
    remote.show({"name": name, "drained": True}, said)
