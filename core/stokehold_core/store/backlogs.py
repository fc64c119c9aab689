"""How many jobs each tenant has waiting."""

from stokehold_core.connection import translating
from stokehold_core.jobs.listing import TenantBacklog
from stokehold_core.jobs.status import DEFAULT_TENANT, PRIORITY_STEPS, ModelStatus
from stokehold_core.store.store import Store
from stokehold_core.store.walk import tenants

_TENANTS_AT_ONCE = 100  # for one call of Redis


@translating
async def tenant_backlogs(store: Store, models: list[ModelStatus]) -> list[TenantBacklog]:
    """The largest first. A plain producer's job waits in the default tenant's queue, and counts there."""
    found: dict[tuple[str, str], tuple[int, float]] = {}
    busy = [(m.name, PRIORITY_STEPS[step.priority]) for m in models for step in m.backlog if step.waiting]
    for model, step in busy:
        everyone = list({DEFAULT_TENANT, *await tenants(store, model, step)})
        for first in range(0, len(everyone), _TENANTS_AT_ONCE):
            some = everyone[first : first + _TENANTS_AT_ONCE]
            counts = await store.run("backlogs", model, step, *some)
            for tenant, (waiting, age) in zip(some, counts, strict=True):
                if waiting:
                    so_far, oldest = found.get((tenant, model), (0, 0))
                    found[tenant, model] = so_far + waiting, max(oldest, float(age))
    backlogs = [
        TenantBacklog(tenant=tenant, model=model, waiting=waiting, oldest_seconds=oldest)
        for (tenant, model), (waiting, oldest) in sorted(found.items())
    ]
    return sorted(backlogs, key=lambda backlog: -backlog.waiting)
