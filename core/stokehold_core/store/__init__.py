"""Every Redis key and every change of a job's state. lua/prelude.lua has the map of keys.

`Store` serves producers and supervisors; `Lease` is a worker's hold on the jobs that it runs.
"""

from stokehold_core.store.lease import Lease
from stokehold_core.store.store import Store

__all__ = ["Lease", "Store"]
