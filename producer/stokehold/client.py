"""The clients. Both may be shared by threads and coroutines, and used after a fork."""

import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from stokehold.background import blocking
from stokehold.bulk.summary import OnProgress, RunSummary
from stokehold.job import AsyncJob, Job
from stokehold.link import Link
from stokehold.temporary import TemporaryStacks
from stokehold_core import extras
from stokehold_core.celery.messages import JobOptions
from stokehold_core.jobs.listing import DEFAULT_PAGE_SIZE, Cancellation, JobFilter, JobPage
from stokehold_core.jobs.params import ParamsLike
from stokehold_core.jobs.requests import EmbedRequest, GenerateRequest, PoolRequest, PoolTask, Request
from stokehold_core.jobs.results import EmbedResult, GenerateResult, PoolResult
from stokehold_core.jobs.status import Priority
from stokehold_core.jobs.validation import validated

Generating = TypeVar("Generating")
Embedding = TypeVar("Embedding")
Pooling = TypeVar("Pooling")
Table = TypeVar("Table")

_Parse = Callable[[], Request]  # called late, so that an async call raises its errors when awaited
_Path = str | os.PathLike[str]


class _Submits(Generic[Generating, Embedding, Pooling]):
    """The three kinds of job. Each call returns once the job is stored in Redis.

    `params` is a dict, a JSON string or a parameter model; other keywords are joined with it, and win.
    `deadline` is the seconds from now in which the job must finish. A second submit with the same
    `tenant` and `idempotency_key` returns the first one's job; with `retry_failed`, not if that job failed,
    expired or was cancelled. `webhook` is told when the job ends. `metadata`, a small JSON object, comes back
    in the status and the webhook.
    """

    def generate(
        self,
        model: str,
        input: str | Sequence[int] | Sequence[Mapping[str, Any]],
        params: ParamsLike = None,
        *,
        priority: Priority = "normal",
        deadline: float | None = None,
        tenant: str | None = None,
        idempotency_key: str | None = None,
        webhook: str | None = None,
        metadata: dict[str, Any] | None = None,
        retry_failed: bool = False,
        **fields: Any,
    ) -> Generating:
        """Complete one prompt or one conversation. `GenerateParams` lists the fields."""
        parse = partial(GenerateRequest.parse, input, params, fields)
        options = (priority, deadline, tenant, idempotency_key, webhook, metadata, retry_failed)
        job: Generating = self._submit(model, parse, *options)
        return job

    def embed(
        self,
        model: str,
        input: str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]],
        params: ParamsLike = None,
        *,
        priority: Priority = "normal",
        deadline: float | None = None,
        tenant: str | None = None,
        idempotency_key: str | None = None,
        webhook: str | None = None,
        metadata: dict[str, Any] | None = None,
        retry_failed: bool = False,
        **fields: Any,
    ) -> Embedding:
        """Embed one text or a list of them. `EmbedParams` lists the fields."""
        parse = partial(EmbedRequest.parse, input, {"encoding_format": "base64"}, params, fields)
        options = (priority, deadline, tenant, idempotency_key, webhook, metadata, retry_failed)
        job: Embedding = self._submit(model, parse, *options)
        return job

    def pool(
        self,
        model: str,
        input: Any,
        params: ParamsLike = None,
        *,
        task: PoolTask | None = None,
        priority: Priority = "normal",
        deadline: float | None = None,
        tenant: str | None = None,
        idempotency_key: str | None = None,
        webhook: str | None = None,
        metadata: dict[str, Any] | None = None,
        retry_failed: bool = False,
        **fields: Any,
    ) -> Pooling:
        """Classify, score, rerank, pool by token, or run a plugin. `PoolParams` lists the fields."""
        parse = partial(PoolRequest.parse, input, params, fields, task=task)
        options = (priority, deadline, tenant, idempotency_key, webhook, metadata, retry_failed)
        job: Pooling = self._submit(model, parse, *options)
        return job

    def _submit(self, model: str, parse: _Parse, *options: Any) -> Any:
        raise NotImplementedError


class Client(_Submits[Job[GenerateResult], Job[EmbedResult], Job[PoolResult]]):
    """Submits jobs to a fleet, and finds them again by id."""

    def __init__(
        self, redis_url: str | None = None, *, api_key: str | None = None, data_dir: _Path | None = None
    ) -> None:
        """The URL is Redis's, or a gateway's (http or https), whose key is `api_key` or STOKEHOLD_API_KEY.

        With none: STOKEHOLD_URL, STOKEHOLD_REDIS_URL, then the stack that `up` runs in the data folder.
        """
        self._client = AsyncClient(redis_url, api_key=api_key, data_dir=data_dir)

    def job(self, job_id: str) -> Job[Any]:
        """A handle on a job from any process. It works until the job's result expires."""
        return Job(self._client.job(job_id))

    def jobs(self, *, limit: int = DEFAULT_PAGE_SIZE, after: str | None = None, **filter: Any) -> JobPage:
        """A page of jobs, by `model`, `tenant`, `state`, `priority`, `run`, `older_than` or `newer_than`."""
        return blocking(self._client.jobs, limit=limit, after=after, **filter)

    def cancel_jobs(self, *, dry_run: bool = False, **filter: Any) -> Cancellation:
        """Cancel the queued and running jobs that `jobs` lists for this filter. A dry run only counts."""
        return blocking(self._client.cancel_jobs, dry_run=dry_run, **filter)

    def run(
        self, input: Any, output: _Path | None = None, *, on_progress: OnProgress = None, **options: Any
    ) -> RunSummary:
        """Put every row of `input` through the fleet, as `stokehold run` does. The same call again resumes.

        `input` is a file, folder, glob or URL, Arrow data, or any iterable. `output` is a folder for Parquet,
        or a file ending in .jsonl. The options are those of `stokehold run --help`, with `_` for `-`.
        Other keywords are parameters, as for a single job. If no running stack has the model, the client
        starts it from its id or folder, or from the file `fleet`, and keeps it loaded until `close`.
        """
        from stokehold.bulk.interrupts import blocking_to_the_end

        return blocking_to_the_end(self._client.run, input, output, on_progress=on_progress, **options)

    def map(
        self, table: Table, *, progress: bool | None = None, on_progress: OnProgress = None, **options: Any
    ) -> Table:
        """As `run`, from a pandas, Polars or Arrow table to a new one of its kind, with the answers' columns.

        `progress` shows a bar; by default it does so in a notebook or a terminal.
        """
        from stokehold.bulk.interrupts import blocking_to_the_end

        return blocking_to_the_end(
            lambda: self._client.map(table, progress=progress, on_progress=on_progress, **options)
        )

    def close(self) -> None:
        """Give the connections back. Jobs go on. A model that `run` or `map` started is stopped."""
        blocking(self._client.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(self, model: str, parse: _Parse, *options: Any) -> Job[Any]:
        return Job(blocking(self._client._send, model, parse(), JobOptions(*options)))


class AsyncClient(
    _Submits[
        Coroutine[Any, Any, AsyncJob[GenerateResult]],
        Coroutine[Any, Any, AsyncJob[EmbedResult]],
        Coroutine[Any, Any, AsyncJob[PoolResult]],
    ]
):
    """`Client` for asyncio: every method but `job` is awaited."""

    def __init__(
        self, redis_url: str | None = None, *, api_key: str | None = None, data_dir: _Path | None = None
    ) -> None:
        self._link = Link(redis_url, Path(data_dir) if data_dir else None, api_key)
        self._stacks = TemporaryStacks()

    def job(self, job_id: str) -> AsyncJob[Any]:
        return AsyncJob(self._link, job_id)

    async def jobs(
        self, *, limit: int = DEFAULT_PAGE_SIZE, after: str | None = None, **filter: Any
    ) -> JobPage:
        return await self._link.session().jobs(validated(JobFilter, filter), limit, after)

    async def cancel_jobs(self, *, dry_run: bool = False, **filter: Any) -> Cancellation:
        return await self._link.session().cancel_jobs(validated(JobFilter, filter), dry_run)

    async def run(
        self, input: Any, output: _Path | None = None, *, on_progress: OnProgress = None, **options: Any
    ) -> RunSummary:
        extras.require("bulk")
        async with self._stacks.head_start(self._link):
            from stokehold.bulk.launch import run_dataset

            return await run_dataset(self._link, self._stacks, input, output, on_progress, options)

    async def map(
        self, table: Table, *, progress: bool | None = None, on_progress: OnProgress = None, **options: Any
    ) -> Table:
        extras.require("bulk")
        from stokehold.bulk.frames import map_table

        answered: Table = await map_table(self._link, self._stacks, table, progress, on_progress, options)
        return answered

    async def close(self) -> None:
        try:
            await self._link.close()
        finally:
            await self._stacks.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _submit(self, model: str, parse: _Parse, *options: Any) -> AsyncJob[Any]:
        return await self._send(model, parse(), JobOptions(*options))

    async def _send(self, model: str, request: Request, options: JobOptions) -> AsyncJob[Any]:
        mailbox = await self._link.session().submit(model, request, options)
        return AsyncJob(self._link, mailbox.job_id, mailbox)
