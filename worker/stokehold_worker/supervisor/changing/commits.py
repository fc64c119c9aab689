"""Keeps all workers of a hub model on one commit, until `apply` moves them to the newest."""

import asyncio
import logging
import re
from collections.abc import Iterable
from contextlib import suppress

from stokehold_core.jobs.errors import StokeholdError
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store import Store
from stokehold_core.store.processes import Processes
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.vllm.source import hub_access, hub_repository, on_hub

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")


def branch_of(model: ModelSettings) -> str:
    """As in org/model@main. Empty unless the model's files can change on the hub."""
    repository, revision = hub_repository(model.model), str(model.engine.get("revision") or "main")
    is_offline = model.env.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    is_fixed = _COMMIT.fullmatch(revision) or is_offline or model.backend == "fake"
    return f"{repository}@{revision}" if repository and not is_fixed else ""


def at_commit(model: ModelSettings, commit: str | None) -> ModelSettings:
    if not commit:
        return model
    engine = model.engine | {"revision": commit}
    if engine.get("tokenizer", model.model) != model.model:  # vLLM would look for this commit there too
        engine.setdefault("tokenizer_revision", model.engine.get("revision") or "main")
    return model.model_copy(update={"engine": engine})


def newest_commits(models: Iterable[ModelSettings]) -> dict[str, str]:
    """By branch. One that the hub does not give is left out: its worker says why."""
    commits = {}
    for model in filter(branch_of, models):
        with suppress(StartFailure, ImportError):
            if commit := on_hub(model.model.partition(":")[0], "config.json", hub_access(model)).files:
                commits[branch_of(model)] = commit
    return commits


class Commits:
    def __init__(self, store: Store) -> None:
        self.held: dict[str, str] = {}  # by branch, for the workers that start from now on
        self._fleet, self._asking = Processes(store), asyncio.Lock()

    async def of(self, model: ModelSettings) -> str | None:
        """Raises Unavailable if only Redis knows it."""
        branch = branch_of(model)
        if branch and branch not in self.held:
            async with self._asking:
                if branch not in self.held and (commit := await self._agree_on(model, branch)):
                    self.held.setdefault(branch, commit)
        return self.held.get(branch)

    async def publish(self, *, replacing: bool) -> None:
        """For the supervisors that start later."""
        with suppress(StokeholdError):
            for branch, commit in list(self.held.items()):
                await self._fleet.keep_commit(branch, commit, replacing=replacing)

    async def _agree_on(self, model: ModelSettings, branch: str) -> str | None:
        if not (newest := (await asyncio.to_thread(newest_commits, [model])).get(branch)):
            return None
        kept = await self._fleet.keep_commit(branch, newest, replacing=False)
        if kept == newest:
            return kept
        if await asyncio.to_thread(_was_published, model, kept):
            logger.info("%s stays at the fleet's commit %s; `apply` moves it to %s", model.name, kept, newest)
            return kept
        logger.warning(
            "%s takes commit %s, since the fleet's cannot be found on %s", model.name, newest, branch
        )
        return await self._fleet.keep_commit(branch, newest, replacing=True)


def _was_published(model: ModelSettings, commit: str) -> bool:
    """Redis may not choose what is loaded, and anyone can add a commit to a repository, as a pull request."""
    from huggingface_hub import HfApi, constants, try_to_load_from_cache

    if not _COMMIT.fullmatch(commit):
        return False
    repository, access = model.model.partition(":")[0], hub_access(model)
    if try_to_load_from_cache(repository, "config.json", revision=commit):
        return True
    if constants.HF_HUB_OFFLINE:
        return False
    try:
        history = HfApi(access.pop("endpoint")).list_repo_commits(repository, **access)
    except Exception as error:
        raise StartFailure(
            f"the hub cannot be reached for the history of {repository}: {error}", fatal=False
        ) from error
    return any(entry.commit_id == commit for entry in history)
