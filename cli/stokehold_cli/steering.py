"""What the commands jobs, cancel, resume and drain do, apart from their options."""

import asyncio
import sys
import time

from stokehold.session import Session
from stokehold.waiting import why_held
from stokehold_cli.terminal import duration, note, table
from stokehold_core.jobs.errors import InvalidRequest, ResultTimeout, StokeholdError
from stokehold_core.jobs.listing import MAX_PAGE_SIZE, Cancellation, JobFilter, JobPage, ListedJob
from stokehold_core.jobs.validation import unknown, validated

_DRAIN_POLL_SECONDS = 0.25


def filter_of(*values: object) -> JobFilter:
    """The values come in the order of its fields."""
    return validated(JobFilter, dict(zip(JobFilter.model_fields, values, strict=False)))


async def full_page(session: Session, filter: JobFilter, limit: int, after: str | None) -> JobPage:
    """Where few of many jobs match, one call's page comes back short."""
    page = await session.jobs(filter, limit, after)
    while page.next and len(page.jobs) < limit:
        rest = await session.jobs(filter, limit - len(page.jobs), page.next)
        page = rest.model_copy(update={"jobs": page.jobs + rest.jobs})
    return page


def jobs_text(jobs: list[ListedJob]) -> str:
    def row(job: ListedJob) -> tuple[str, ...]:
        age = duration(max(0, time.time() - job.submitted_at))
        detail = job.error_code if job.state == "failed" else job.worker if job.state == "running" else ""
        return (
            job.id,
            job.state,
            job.model,
            job.tenant,
            job.kind,
            job.priority,
            age,
            job.run or "-",
            detail or "",
        )

    header = ("JOB", "STATE", "MODEL", "TENANT", "KIND", "PRIORITY", "AGE", "RUN", "DETAIL")
    return table(header, map(row, jobs)) if jobs else "No jobs."


async def cancel_one(session: Session, job_id: str) -> tuple[bool, str]:
    """Whether this ended the job, and its state."""
    return await session.cancel(job_id), (await session.status(job_id)).state


def confirmed(filter: JobFilter, found: Cancellation) -> JobFilter:
    """Asks, and returns a filter that leaves out the jobs which came while the question was open."""
    runs = f", and stop these bulk runs: {', '.join(found.runs)}" if found.runs else ""
    print(f"Cancel {_jobs(found.cancelled)}{runs}? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        note("")
        raise InvalidRequest("nothing was cancelled, since nobody answered; --yes does not ask")
    if answer.strip().lower() not in ("y", "yes"):
        raise StokeholdError("nothing was cancelled")
    return filter.model_copy(update={"as_of": found.as_of})


def cancellation_text(done: Cancellation) -> str:
    stopped = (f"bulk run {run} stops; its own command resumes it" for run in done.runs)
    return "\n".join([f"cancelled {_jobs(done.cancelled)}", *stopped])


def _jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count} jobs"


async def resume(session: Session, name: str) -> tuple[bool, str | None]:
    """Whether this is a change, and what still holds its jobs."""
    return await session.set_paused(name, False), await why_held(session.store, name)


async def drain(session: Session, worker: str, timeout: float | None) -> None:
    models = {one.name: one.model for model in await session.store.survey() for one in model.workers}
    if worker not in models:
        raise InvalidRequest(f"{unknown('worker', worker, models)} (`stokehold status` lists the workers)")
    await session.set_paused(worker, True)
    began, shown = time.monotonic(), False
    while running := await _running_on(session, models[worker], worker):
        if timeout is not None and time.monotonic() - began >= timeout:
            raise ResultTimeout(f"{worker} still runs {_jobs(running)}; it takes no more")
        if not shown:
            note(f"waiting for {_jobs(running)} to end")
            shown = True
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


async def _running_on(session: Session, model: str, worker: str) -> int:
    count, after = 0, None
    while True:
        page = await session.jobs(JobFilter(model=model, state="running"), MAX_PAGE_SIZE, after)
        count, after = count + sum(job.worker == worker for job in page.jobs), page.next
        if not after:
            return count
