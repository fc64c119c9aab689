"""`stokehold apply`'s side of the conversation with supervisors and gateways."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from stokehold_core.jobs.errors import InvalidRequest, StokeholdError, Unavailable
from stokehold_core.processes.embedded import write_private
from stokehold_core.settings.fleet_file import PROPOSAL_FILE, file_digest, proof
from stokehold_core.store import Store
from stokehold_core.store.processes import Action, Answer, Processes, ReloadRequest

_POLL_SECONDS = 0.1
_OUTAGE_SECONDS = 60  # of Redis, after which it stops waiting
_RETURN_SECONDS = 2  # for a process to check in again after an outage


class Applier(ExitStack):
    """Enter it, `plan`, and then `apply`."""

    def __init__(self, store: Store, file: Path, data_dir: Path, tell: Callable[[str], None]) -> None:
        super().__init__()
        if not (digest := file_digest(str(file))):
            raise InvalidRequest(f"{file}: no such fleet file, or it cannot be read")
        self._digest, self._file, self._data_dir, self._tell = digest, file, data_dir, tell
        self._processes = Processes(store)
        self._get_new_keys: list[str] = []

    async def plan(self) -> dict[str, Answer]:
        """By process, in the order in which to change them. Raises if any one cannot take the file."""
        running = await self._processes.running()
        readers = [name for name, one in running.items() if not one.has_joined]
        if not readers:
            raise Unavailable("no supervisor or gateway with a fleet file is running on this Redis")
        if not (answers := await self._ask_all(readers)):
            raise Unavailable("no supervisor or gateway answered")
        is_new_file = all(answer.state == "other file" for answer in answers.values())
        if is_new_file and len({running[name].version for name in answers}) == 1:
            self._propose()
            answers = await self._ask_all(list(answers))
        # By now, the supervisor that these have joined offers them the new fleet.
        answers |= await self._ask_all([name for name, one in running.items() if one.has_joined])
        for name, answer in answers.items():
            if answer.state == "refused":
                raise InvalidRequest(f"{answer.cause}\nnothing was changed, since {name} refuses this file")
        plans = {name: answer for name, answer in answers.items() if answer.state == "planned"}
        replaced = {running[name].version for name in plans}
        for name in answers.keys() - plans.keys():
            problem = f"{name} reads {running[name].source}, which differs from {self._file}"
            if not plans or running[name].version in replaced:
                raise InvalidRequest(f"{problem}: put the new file there first. Nothing was changed")
            self._tell(f"{problem}, so it is left alone")
        self._get_new_keys = [name for name, plan in plans.items() if plan.has_new_keys]
        # Gateways come last, so that they offer a model or an adapter only once it has loaded.
        return dict(sorted(plans.items(), key=lambda plan: running[plan[0]].kind == "gateway"))

    async def apply(self, names: list[str], on_step: Callable[[str], None]) -> None:
        """One process after another, so that one replica of the whole fleet rolls at a time."""
        # First, so that a revoked key waits for no roll, and stays revoked if one fails.
        await asyncio.gather(*(self._take_keys(name, on_step) for name in self._get_new_keys))
        still_failing = []
        for done, name in enumerate(names):
            answer = await self._ask(name, "apply", on_step)
            if answer is None or answer.state != "done":
                cause = "it stopped answering" if answer is None else answer.cause or "its file has changed"
                changed = f"\nalready changed: {', '.join(names[:done])}" if done else ""
                raise StokeholdError(f"{name} did not take the change: {cause}{changed}")
            if answer.cause:
                still_failing.append(f"on {name}, {answer.cause}")
        if still_failing:
            raise StokeholdError("the file is applied, but " + "\n".join(still_failing))

    async def _take_keys(self, name: str, on_step: Callable[[str], None]) -> None:
        answer = await self._ask(name, "take keys", on_step)
        on_step(f"{name} {'has' if answer and answer.state == 'done' else 'has not taken'} the new keys")

    def _propose(self) -> None:
        """The processes of this machine may take another file, since only their owner can write here."""
        self._data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_private(proposal := self._data_dir / PROPOSAL_FILE, str(self._file.expanduser().absolute()))
        self.callback(proposal.unlink, missing_ok=True)

    async def _ask_all(self, names: list[str]) -> dict[str, Answer]:
        answers = await asyncio.gather(*(self._ask(name, "plan", lambda _: None) for name in names))
        for name, answer in zip(names, answers, strict=True):
            if answer is None:
                self._tell(f"{name} has stopped answering, so it is left out")
        return {name: answer for name, answer in zip(names, answers, strict=True) if answer}

    async def _ask(self, name: str, action: Action, on_step: Callable[[str], None]) -> Answer | None:
        """The last answer, or None if the process is gone."""
        id, steps_told = secrets.token_hex(8), 0
        reached_at = seen_at = time.monotonic()
        while time.monotonic() < seen_at + _RETURN_SECONDS:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                status = (await self._processes.running()).get(name)
                reached_at = time.monotonic()
            except Unavailable:
                seen_at = time.monotonic()
                if seen_at > reached_at + _OUTAGE_SECONDS:
                    raise
                continue
            if status is None:
                continue
            if answer := status.answers.get(id):
                for step in answer.steps[steps_told:]:
                    on_step(step)
                steps_told = max(steps_told, len(answer.steps))
                if answer.state != "working":
                    return answer
            else:  # asked each time, since another request may have taken its place
                signed = proof(self._digest, action, status.challenge)
                request = ReloadRequest(id=id, action=action, challenge=status.challenge, proof=signed)
                with suppress(Unavailable):
                    await self._processes.ask(name, request)
            seen_at = time.monotonic()
        return None
