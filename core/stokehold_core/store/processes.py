"""How `stokehold apply` finds the running supervisors and gateways, and what they keep while they change."""

from contextlib import suppress
from typing import Literal

from pydantic import Field, ValidationError
from redis import OutOfMemoryError

from stokehold_core.connection import text, translating
from stokehold_core.jobs.results import Record
from stokehold_core.store.keys import key
from stokehold_core.store.reports import WORKER_SILENCE_SECONDS
from stokehold_core.store.store import Store

_SECONDS = WORKER_SILENCE_SECONDS  # for which an entry or a request stands

Action = Literal["plan", "take keys", "apply"]
Kind = Literal["supervisor", "gateway"]


class ReloadRequest(Record):
    """It names no file and holds no setting, since anyone who can submit jobs could have written it."""

    id: str
    action: Action
    challenge: str
    proof: str


class Answer(Record):
    state: Literal["other file", "refused", "planned", "working", "done", "failed"]
    settings: list[str] = Field(default_factory=list)  # those that differ
    steps: list[str] = Field(default_factory=list)  # to be taken, or taken so far
    has_new_keys: bool = False  # with "planned": a gateway's tenants differ
    cause: str = ""  # with "done": what is still wrong, such as a model that cannot start


class ProcessStatus(Record):
    name: str
    kind: Kind
    source: str  # its fleet file
    version: str  # of that file, when it was last applied
    serves: dict[str, list[str]]  # the names that it keeps workers for, and what identifies each one's model
    has_joined: bool = False  # it has no file, and takes its fleet from the supervisor that has
    offers: list[str] = Field(default_factory=list)  # sealed fleets, for those that join it
    check_ins: int = 0  # so far
    challenge: str  # for the next request
    answers: dict[str, Answer]  # to the latest few requests, by id

    @property
    def is_changing(self) -> bool:
        return any(answer.state == "working" for answer in self.answers.values())


class Processes:
    def __init__(self, store: Store) -> None:
        self._redis, self._run = store.redis, store.run

    @translating
    async def check_in(self, status: ProcessStatus) -> ReloadRequest | None:
        """Returns the latest request to that process. An entry must be repeated every few seconds."""
        stored = await self._run("processes", "check in", status.name, status.model_dump_json(), _SECONDS)
        try:
            return ReloadRequest.model_validate_json(stored) if stored else None
        except ValidationError:
            return None

    @translating
    async def leave(self, name: str) -> None:
        await self._redis.hdel(key("processes"), name)

    @translating
    async def running(self) -> dict[str, ProcessStatus]:
        statuses = []
        for stored in await self._run("processes", "list"):
            with suppress(ValidationError):  # not written by a supervisor or gateway
                statuses.append(ProcessStatus.model_validate_json(stored))
        return {status.name: status for status in sorted(statuses, key=lambda status: status.name)}

    @translating
    async def ask(self, name: str, request: ReloadRequest) -> None:
        await self._run("processes", "ask", name, request.model_dump_json(), _SECONDS)

    @translating
    async def close_model(self, model: str) -> tuple[int, int]:
        """Refuse its new jobs. Returns how many wait or run, and how many more are not yet due."""
        left, delayed = await self._run("close", model)
        return left, delayed

    @translating
    async def is_drained(self, model: str, worker: str) -> bool:
        return bool(await self._redis.hexists(key("model", model), f"drained:{worker}"))

    @translating
    async def keep_commit(self, branch: str, commit: str, *, replacing: bool) -> str:
        """Returns the fleet's commit of that branch, which is this one if it had none."""
        with suppress(OutOfMemoryError):  # workers must still start, since they are what empties Redis
            await self._redis.set(key("commit", branch), commit, nx=not replacing)
        return text(await self._redis.get(key("commit", branch)) or commit)
