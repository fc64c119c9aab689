"""Every Redis key and every change of a job's state. lua/shared/prelude.lua has the map of keys."""

from stokehold_core.store.store import Store

__all__ = ["Store"]
