"""The cores and memory that this process may use, within the limits of its container or Slurm job."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from stokehold_core.processes.cgroups import core_limits, memory_limits


@dataclass(frozen=True, slots=True)
class Host:
    cores: int
    memory: int  # bytes


def this_host(root: Path = Path("/")) -> Host:
    """Totals, not what is free now, so that the answer is the same while a fleet runs."""
    return Host(
        cores=min([len(os.sched_getaffinity(0)), *core_limits(root)]),
        memory=min([psutil.virtual_memory().total, *(group.limit for group in memory_limits(root))]),
    )


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that could be taken now. Cached files count as free."""
    return min(
        [int(psutil.virtual_memory().available), *(limit - used for limit, used in memory_limits(root))]
    )
