"""Watches where a contender's time goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import pynvml

from benchmarks.support.remote import Remote
from stokehold_core.jobs.results import Result

# A word of a process's command line, and the stage that it marks. The first that matches counts.
_STAGES = {
    "tokenizing/text.py": "tokenisers",
    "EngineCore": "engine",
    "multiprocessing.spawn": "engine",
    "redis-server": "redis",
    "valkey-server": "redis",
    "stokehold_worker.supervisor.child": "worker",
    "stokehold_cli": "supervisor",
}


def first_gpu() -> Any:
    """NVML's handle, or None on a machine with no GPU."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByIndex(0)
    except pynvml.NVMLError:
        return None


class Watch:
    """One run's CPU time by stage and GPU use. `probe` runs one interactive job."""

    def __init__(self, remotes: list[Remote], gpu: Any, probe: Callable[[], Result] | None) -> None:
        self._remotes, self._gpu, self._probe = remotes, gpu, probe
        self._busy: list[int] = []
        self._waits: list[tuple[float, float, float]] = []
        self._before = self._thread_seconds()

    def sample(self) -> None:
        if self._gpu is not None:
            self._busy.append(pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu)
        if self._probe:
            began = time.perf_counter()
            result = self._probe()
            self._waits.append((result.queue_seconds, result.engine_seconds, time.perf_counter() - began))

    def figures(self, seconds: float) -> dict[str, Any]:
        spent: dict[str, dict[bool, list[float]]] = defaultdict(lambda: defaultdict(list))
        for key, total in self._thread_seconds().items():
            stage, _, thread = key
            spent[stage][thread is None].append(total - self._before.get(key, 0))
        figures: dict[str, Any] = {
            "cpu_seconds": {stage: round(sum(times[True]), 1) for stage, times in spent.items()},
            # A stage whose busiest thread nears 1 is the limit, except the engine's: it spins as it waits.
            "busiest_thread": {
                stage: round(max(times[False]) / seconds, 2) for stage, times in spent.items()
            },
        }
        if self._busy:
            figures["gpu_busy"] = round(float(np.mean(self._busy)) / 100, 2)
        if self._waits:
            queued, running, whole = np.percentile(self._waits, 95, axis=0) * 1000
            figures["interactive"] = {
                "jobs": len(self._waits),
                "p95_queue_ms": round(float(queued), 1),
                "p95_engine_ms": round(float(running), 1),
                "p95_submit_to_result_ms": round(float(whole), 1),
            }
        return figures

    def _thread_seconds(self) -> dict[tuple[str, int, int | None], float]:
        """By stage, process and thread. The thread None is the whole process, ended threads included."""
        seconds: dict[tuple[str, int, int | None], float] = {}
        hosts = [remote.process for remote in self._remotes]
        for process in (process for remote in self._remotes for process in remote.family()):
            with contextlib.suppress(psutil.Error):
                command, threads, whole = " ".join(process.cmdline()), process.threads(), process.cpu_times()
                known = (stage for word, stage in _STAGES.items() if word in command)
                stage = "runner" if process in hosts else next(known, "other")
                seconds[stage, process.pid, None] = whole.user + whole.system
                seconds |= {(stage, process.pid, t.id): t.user_time + t.system_time for t in threads}
        return seconds
