"""What the commands jobs, cancel, resume and drain do, apart from their options."""

import asyncio
import time

from stokehold.session import Session
from stokehold.waiting import why_held
from stokehold_cli.terminal import confirm, duration, table
from stokehold_core.jobs.errors import InvalidRequest, ResultTimeout
from stokehold_core.jobs.listing import MAX_PAGE_SIZE, Cancellation, JobFilter, JobPage, ListedJob
from stokehold_core.jobs.status import ModelStatus, WorkerStatus
from stokehold_core.jobs.validation import unknown, validated
from stokehold_core.logs import note

_DRAIN_POLL_SECONDS = 0.25


def filter_of(options: object) -> JobFilter:
    return validated(JobFilter, vars(options))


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
        what = (job.id, job.state, job.model, job.tenant, job.kind, job.priority)
        return (*what, age, job.run or "-", detail or "")

    header = ("JOB", "STATE", "MODEL", "TENANT", "KIND", "PRIORITY", "AGE", "RUN", "DETAIL")
    return table(header, map(row, jobs)) if jobs else "No jobs."


async def cancel_one(session: Session, job_id: str) -> tuple[bool, str]:
    """Whether this ended the job, and its state."""
    return await session.cancel(job_id), (await session.status(job_id)).state


def confirmed(filter: JobFilter, found: Cancellation) -> JobFilter:
    """Asks, and returns a filter that leaves out the jobs which came while the question was open."""
    runs = f", and stop these bulk runs: {', '.join(found.runs)}" if found.runs else ""
    confirm(f"Cancel {_jobs(found.cancelled)}{runs}?", otherwise="nothing was cancelled")
    return filter.model_copy(update={"as_of": found.as_of})


def cancellation_text(done: Cancellation) -> str:
    stopped = (f"bulk run {run} stops; its own command resumes it" for run in done.runs)
    return "\n".join([f"cancelled {_jobs(done.cancelled)}", *stopped])


def _jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count} jobs"


async def resume(session: Session, name: str) -> tuple[bool, str | None]:
    """`name` is a model's, a worker's or a machine's. Returns whether it changed, and what still holds."""
    models = await session.store.survey()
    is_model = any(name in (model.name, *model.aliases) for model in models)
    names = [] if is_model else [worker.name for worker in _workers_named(name, models)]
    changes = [await session.set_paused(one, False) for one in names or [name]]
    return any(changes), await why_held(session.store, names[0] if names else name)


async def drain(session: Session, name: str, timeout: float | None) -> None:
    """`name` is a worker's or a machine's."""
    models = await session.store.survey()
    if not (workers := _workers_named(name, models)):
        known = {known for model in models for one in model.workers for known in (one.name, one.machine)}
        raise InvalidRequest(f"{unknown('worker or machine', name, known)} (`stokehold status` lists them)")
    for worker in workers:
        await session.set_paused(worker.name, True)
    began, shown = time.monotonic(), False
    while running := await _running_on(session, {worker.name for worker in workers}):
        if timeout is not None and time.monotonic() - began >= timeout:
            raise ResultTimeout(f"{name} still runs {_jobs(running)}; it takes no more")
        if not shown:
            note(f"waiting for {_jobs(running)} to end")
            shown = True
        await asyncio.sleep(_DRAIN_POLL_SECONDS)


def _workers_named(name: str, models: list[ModelStatus]) -> list[WorkerStatus]:
    return [worker for model in models for worker in model.workers if name in (worker.name, worker.machine)]


async def _running_on(session: Session, workers: set[str]) -> int:
    count, after = 0, None
    while True:
        page = await session.jobs(JobFilter(state="running"), MAX_PAGE_SIZE, after)
        count, after = count + sum(job.worker in workers for job in page.jobs), page.next
        if not after:
            return count
