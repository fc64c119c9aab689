"""Gives a running gateway new models, tenants and keys. Calls that are open go on as they began."""

from starlette.datastructures import State

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.services.reloading import Change, Reloader
from stokehold_core.settings.fleet import Fleet
from stokehold_core.settings.fleet_file import FleetFile
from stokehold_core.store.processes import Kind
from stokehold_gateway.auth import Keys

_READ_AT_START = ("host", "port", "processes", "drain_seconds", "allow_origins")


class LiveSettings:
    kind: Kind = "gateway"

    def __init__(self, state: State, file: FleetFile, *, needs_keys: bool) -> None:
        self._state, self._needs_keys = state, needs_keys
        self._reloader = Reloader(self, file, state.gateway.store, state.gateway.data_dir)

    async def follow_file(self) -> None:
        """Until cancelled."""
        try:
            await self._reloader.run()
        finally:
            await self._reloader.leave()

    def serves(self) -> dict[str, list[str]]:
        return {}

    async def plan(self, fleet: Fleet) -> list[str]:
        if not Keys(fleet.gateway) and self._needs_keys:
            raise InvalidRequest(
                "this gateway can be reached from other machines, so it must keep an API key"
            )
        now: Fleet = self._state.gateway.fleet
        fixed = [
            f"gateway.{n}" for n in _READ_AT_START if getattr(now.gateway, n) != getattr(fleet.gateway, n)
        ]
        fixed += ["[files]"] if now.files != fleet.files else []
        return [f"keep its {', '.join(fixed)} until it is started again"] if fixed else []

    async def change(self, change: Change) -> None:
        for step in await self.plan(change.fleet):
            change.note(f"the gateway will {step}")
        now: Fleet = self._state.gateway.fleet
        settings = change.fleet.gateway.model_copy(
            update={n: getattr(now.gateway, n) for n in _READ_AT_START}
        )
        self._state.keys = Keys(settings)
        self._state.gateway.use(change.fleet.model_copy(update={"gateway": settings, "files": now.files}))
