"""Why a model's jobs wait, and for how long one of them will."""

from typing import Any

from stokehold.session import JobStore
from stokehold_core.jobs.status import DEFAULT_TENANT, ModelStatus
from stokehold_core.store import Store
from stokehold_core.store.records import JobRecord

_HELD_BACK = "Redis has no room for more of this tenant's results until some are read or expire"


async def explain_wait(store: Store, job_id: str, record: JobRecord) -> dict[str, Any]:
    """The fields of JobStatus that describe a queued job."""
    if record.get("message_waits") == "delayed":
        return {"reason": "its countdown or ETA has not come yet"}
    if record.get("message_waits") == "suspects":
        return {"reason": "an engine died under it more than once, so it waits to run apart from other jobs"}
    position = await store.position(job_id)
    if await store.is_held_back(DEFAULT_TENANT if record.get("plain") else record["tenant"]):
        return {"position": position, "reason": _HELD_BACK}
    for model in await store.survey(record["model"]):
        if obstacle := _obstacle(model):
            return {"position": position, "reason": obstacle}
        paced = position is not None and model.tasks_per_second > 0
        estimate = round(((position or 0) + 1) / model.tasks_per_second, 1) if paced else None
        reason = f"every worker is busy ({model.running} jobs running)" if model.running else "it is next"
        return {"position": position, "estimated_wait": estimate, "reason": reason}
    return {"position": position, "reason": f"no worker is up for model {record['model']}"}


async def why_held(store: JobStore, name: str) -> str | None:
    """What keeps jobs from a model, an alias or a worker, if anything does."""
    for model in await store.survey():
        workers = [worker for worker in model.workers if worker.name == name]
        if workers or name in (model.name, *model.aliases):
            return _obstacle(model.model_copy(update={"workers": workers or model.workers}))
    return None


def _obstacle(model: ModelStatus) -> str | None:
    if model.paused:
        return f"model {model.name} is paused until `stokehold resume {model.name}`"
    states = {worker.state for worker in model.workers}
    if "ready" in states:
        return None
    if "asleep" in states:
        return f"model {model.name} is asleep while another model has its GPU, or until it is loaded"
    for worker in model.workers:
        if worker.state == "paused":
            return f"worker {worker.name} is paused ({worker.detail})"
    failure = f"; the last failed start: {model.last_start_failure}" if model.last_start_failure else ""
    if model.last_death and not model.last_death.at_start:
        failure = f"; the last death of a worker: {model.last_death.cause}"
    if "starting" in states:
        return f"the engine of model {model.name} is starting{failure}"
    if "backoff" in states:
        return f"the engine of model {model.name} is down and will be started again{failure}"
    return f"no worker is up for model {model.name}{failure}"
