"""Keeps one worker running: starts its process, and starts a new one under the same name when it ends."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable

from stokehold_core.jobs.errors import StokeholdError, StoreError, Unavailable
from stokehold_core.jobs.status import EngineInfo, WorkerState, WorkerStatus
from stokehold_core.processes.launcher import free_port
from stokehold_core.processes.readiness import worker_name
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store.records import Blame
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.supervisor.changing.commits import at_commit
from stokehold_worker.supervisor.context import REDIS_PATIENCE_SECONDS, Context
from stokehold_worker.supervisor.failures import Failures
from stokehold_worker.supervisor.layout.placement import Placement
from stokehold_worker.supervisor.process import WorkerProcess
from stokehold_worker.supervisor.protocol import CLOSE_SECONDS, Assignment
from stokehold_worker.supervisor.watchdog import TICK_SECONDS, Watchdog

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5
_PROCESS_BYTES = 4 * 2**30  # of host memory, beside the weights


class Replica:
    def __init__(self, placement: Placement, context: Context, number: int) -> None:
        self.placement = placement  # for its next start
        self.number, self.name = number, worker_name(self.model.name, number, os.getpid())
        self.up = False  # from `start` until its processes are gone
        self.asleep = bool(self.model.idle_seconds)  # it is not this model's turn, or it has no work
        self.engine: EngineInfo | None = None
        self.commit: str | None = None  # of a model on the hub, from its first start on
        self.cause: str | None = None  # why it is down
        self._started_with, self._context = placement, context
        self._child: WorkerProcess | None = None
        self._attempt: asyncio.Task[None] | None = None
        self._stop_requested = self._retired = False
        self._progress = "waiting to load"
        self._restarts = self._resident_bytes = 0
        self._failures = Failures(self.name)
        self._log = logging.LoggerAdapter(logger, {"worker": self.name})
        if placement.choice and placement.replica == 0:
            self._log.info("%s gets %s", self.model.name, placement.choice)

    @property
    def model(self) -> ModelSettings:
        return self.placement.model

    @property
    def failed(self) -> bool:
        return self._failures.is_final

    @property
    def in_use(self) -> Placement:
        """What its process was started with, if it has one."""
        return self._started_with if self.up else self.placement

    @property
    def portion(self) -> float:
        return self.in_use.portion

    @property
    def host_bytes(self) -> int:
        """What it takes of host memory once it is loaded: as measured, or else an estimate."""
        weights = self.placement.weight_bytes
        return max(self._resident_bytes, weights and weights + _PROCESS_BYTES)

    @property
    def serving(self) -> bool:
        return bool(self.warm and self.warm.report.connected)

    @property
    def warm(self) -> WorkerProcess | None:
        """Its process, if that has a loaded engine."""
        return self._child if self._child and self._child.report.engine and not self._child.ended else None

    @property
    def startable(self) -> bool:
        return not (self._is_over or self._attempt)

    @property
    def _is_over(self) -> bool:
        return self.failed or self._retired or self._context.stopping

    def status(self) -> WorkerStatus:
        state, detail = self._state()
        return WorkerStatus(
            name=self.name,
            model=self.model.name,
            state=state,
            gpus=[gpu.id for gpu in self.placement.gpus],
            restarts=self._restarts,
            detail=detail,
            start_failure=self._failures.at_start,
            last_death=self._failures.last_death,
            engine=self.engine,
            auto_replicas=self.placement.choice,
        )

    def _state(self) -> tuple[WorkerState, str | None]:
        if self.failed:
            return "failed", self.cause
        if self._context.stopping or self._retired or (self.warm and self.warm.report.draining):
            return "draining", None
        if self.warm and not self.warm.report.connected:
            return "starting", "loaded; waiting for Redis"
        if self.warm and not self.warm.report.consuming:
            return "paused", "its consumer was cancelled; add it again in Flower, or with add_consumer"
        if self.warm:
            return "asleep" if self.asleep else "ready", self._failures.handicap
        if self.up or not (self._attempt or self.asleep):
            return "starting", self._progress
        if self._attempt and not self._stop_requested:
            return "backoff", self.cause
        return "asleep", "not loaded; it loads when it has work"

    async def keep_running(self) -> None:
        self.asleep = False
        while not self._is_over:
            await self.start(paused=False)
            await self.wait_until_down()

    async def start(self, *, paused: bool, gives_up: Callable[[], bool] = bool) -> None:
        """One try in a fresh process. Returns when the engine is warm, or the process is gone."""
        if not self.startable:
            return
        self._restarts += self.cause is not None
        self.up, self._stop_requested, self.cause = True, False, None
        self._progress, self._started_with = "waiting to load", self.placement
        self._attempt = asyncio.create_task(self._run_attempt(paused))
        await self._context.changes.until(lambda: self.warm or not self.up or gives_up())

    async def wait_until_down(self) -> None:
        """Returns when its process has ended, its jobs are back and any backoff is over."""
        if self._attempt:
            await asyncio.shield(self._attempt)

    def update(self, placement: Placement) -> None:
        """Take settings that need no restart. One that was given up may start again."""
        self.placement, self._failures.is_final = placement, False

    async def load_adapters(self) -> str | None:
        """Give its engine the adapters that its settings name. Returns why not, if it could not."""
        if not (child := self.warm):
            return "its worker is not up"
        await child.order("load adapters", self.model.loras)
        if child.ended:
            return self._cause_of_end(child)
        self.engine = child.report.engine
        return child.report.refusal

    def retire(self) -> None:
        """Stop for good."""
        self._retired = True
        self.stop()
        self._context.changes.notify()

    def stop(self, *, hurry: bool = False) -> None:
        self._stop_requested = True
        if self.warm and not hurry:
            self.warm.terminate()
            asyncio.get_running_loop().call_later(self.model.drain_seconds + CLOSE_SECONDS, self.warm.kill)
        elif self._child:
            self._child.kill()

    async def _run_attempt(self, paused: bool) -> None:
        blame: Blame | None = None
        pause = 0.0
        try:
            blame, pause = await self._run_child(paused)
        except OSError as error:
            pause = self._failed_to_start(f"no process could be started: {error}", fatal=False)
        except (StartFailure, StokeholdError) as error:
            pause = self._failed_to_start(f"the fleet's commit is not known: {error}", fatal=False)
        finally:
            self.up, self._child = False, None
            self._context.changes.notify()
        await self._hand_back_jobs(blame)
        await self._context.changes.until(lambda: self._retired or self._context.stopping, pause)
        self._attempt = None
        self._context.changes.notify()

    async def _run_child(self, paused: bool) -> tuple[Blame | None, float]:
        """Returns what to blame for its end, and how many seconds to wait before the next start."""
        context, watchdog = self._context, Watchdog(self.model)
        self.commit = self.commit or await context.commits.of(self.model)
        async with context.loading.turn(self._started_with) as turn:
            if self._stop_requested:
                return None, 0
            child = await self._load(at_commit(turn.model, self.commit), paused, watchdog)
            turn.found_blocks = child.report.engine.cache_blocks if child.report.engine else None
        if child.report.engine is None:
            if self._stop_requested:
                return None, 0
            report = child.report
            return None, self._failed_to_start(self._cause_of_end(child), report.fatal, report.speedups)
        since = time.monotonic()
        while not child.ended:
            await context.changes.until(lambda: child.ended, TICK_SECONDS)
            self._watch(child, watchdog)
        if self._stop_requested:
            return ("engine" if child.report.failure else None), 0
        self.cause = self._cause_of_end(child)
        if child.exit_code == 0:
            self._log.info("drained on a signal; starting again")
            return None, 0
        pause = self._failures.died(self.model, self.cause, ran_seconds=time.monotonic() - since)
        # SIGKILL comes from outside. Any other death may have been caused by a request.
        killed = child.exit_code == -signal.SIGKILL and not child.report.failure
        return "worker" if killed else "engine", pause

    async def _load(self, model: ModelSettings, paused: bool, watchdog: Watchdog) -> WorkerProcess:
        context, began = self._context, time.monotonic()
        withheld = list(self._failures.withheld)
        assignment = Assignment(
            name=self.name, redis_url=context.store.url, model=model, paused=paused, withheld=withheld
        )
        if withheld:
            self._log.warning("%s", self._failures.handicap)
        env = self.placement.environment | {"VLLM_PORT": str(free_port())} | self.model.env
        child = self._child = await WorkerProcess.start(assignment, env, context.changes)
        if self._stop_requested:
            child.kill()
        self._progress = f"loading {self.model.model}"
        place = ", ".join(f"GPU {gpu.id}" for gpu in self.placement.gpus) or "the CPU"
        self._log.info("%s on %s, in process %d", self._progress, place, child.pid)
        context.changes.notify()
        shown = 0
        while not (child.report.engine or child.ended):
            await context.changes.until(lambda: child.report.engine or child.ended, TICK_SECONDS)
            self._watch(child, watchdog)
            if (seconds := int(time.monotonic() - began)) >= shown + _PROGRESS_SECONDS:
                shown, memory = seconds, child.memory() / 2**30
                self._progress = f"loading {self.model.model}: {seconds} s, {memory:.1f} GiB in memory"
        if child.report.engine:
            self.engine, self._resident_bytes = child.report.engine, child.memory()
            self._log.info("%s is warm after %.1f s", self.model.name, time.monotonic() - began)
        return child

    def _watch(self, child: WorkerProcess, watchdog: Watchdog) -> None:
        cause = watchdog.tick(child.report, child.reports, child.pending, self._context.redis_answers)
        if cause and not child.ended:
            self.cause = cause
            child.kill()

    def _cause_of_end(self, child: WorkerProcess) -> str:
        code = child.exit_code or 0
        killed = f"its process was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else None
        return child.report.failure or self.cause or killed or f"its process exited with {code}"

    def _failed_to_start(self, cause: str, fatal: bool, speedups: tuple[str, ...] = ()) -> float:
        self.cause = cause
        return self._failures.did_not_start(self.model, cause, fatal=fatal, speedups=speedups)

    async def _hand_back_jobs(self, blame: Blame | None) -> None:
        """Requeue them now, so that they need not wait for the lease to lapse."""
        while not self.failed:
            try:
                async with asyncio.timeout(REDIS_PATIENCE_SECONDS):
                    await self._context.store.release_worker(self.model.name, self.name, blame)
                return
            except StoreError as error:
                self._log.error("its jobs go back only when its lease lapses: %s", error)
                return
            except (Unavailable, TimeoutError):
                if self._context.stopping:
                    return
            await asyncio.sleep(TICK_SECONDS)
