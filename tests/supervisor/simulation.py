"""Runs the real TurnScheduler on a virtual clock, over engines that behave like an 8B model on an H100.

Only what lies outside the supervisor is simulated: the arrivals, Redis's counts and the workers.
"""

import asyncio
import heapq
import random
import selectors
from collections import deque
from types import SimpleNamespace
from typing import NamedTuple

from stokehold_core.jobs.status import PRIORITY_STEPS
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.turns.sharing import TurnScheduler

# 160 tokens/s for one sequence, and 10,600 for 512.
STEP_SECONDS, TOKEN_SECONDS, SLOTS = 0.00617, 0.0000823, 512
SLEEP_SECONDS, WAKE_SECONDS = 0.35, 0.87

PRIORITIES = {step: name for name, step in PRIORITY_STEPS.items()}


class Arrival(NamedTuple):
    time: float
    model: str
    tokens: int
    priority: int = 3


def poisson(model, rate, seconds, priority=3, seed=0):
    """Answers of chat-like lengths: about 190 tokens on average, and 1,024 at most."""
    draw, now, arrivals = random.Random(f"{model}{seed}"), 0.0, []
    while (now := now + draw.expovariate(rate)) < seconds:
        arrivals.append(Arrival(now, model, min(1024, 4 + int(draw.lognormvariate(4.85, 0.9))), priority))
    return arrivals


class VirtualClock(selectors.SelectSelector):
    """Where an event loop would wait for its next timer, this jumps to it."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class Worker:
    """Stands in for one model's queue, its Replica and that replica's process."""

    startable, up, asleep, portion, host_bytes = False, True, False, 1, 0

    def __init__(self, model, arrivals, simulation):
        self.model, self.warm, self._simulation = model, self, simulation
        self.queue, self._arrivals = deque(), deque(sorted(arrivals))
        self.waits = [0]  # for each of its turns
        self.taking_jobs = self.awake = False
        self.worked_until = self._slept_at = 0.0
        self._running = []  # the step at which each ends, and when it began
        self._steps = self._jobs_done = self._job_seconds = 0

    @property
    def report(self):
        return SimpleNamespace(running=len(self._running), can_sleep=True)

    @property
    def has_work_left(self):
        return bool(self._arrivals or self.queue or self._running)

    async def order(self, command):
        simulation = self._simulation
        simulation.catch_up()
        match command:
            case "pause":
                self.taking_jobs = False
                simulation.switches += 1
                while self._running:
                    self._step()
                await asyncio.sleep(self.worked_until - simulation.now)
            case "sleep":
                await asyncio.sleep(SLEEP_SECONDS)
                self.awake, self._slept_at = False, simulation.now
            case "wake":
                assert not any(worker.awake for worker in simulation.models.values())
                self.awake = True
                await asyncio.sleep(WAKE_SECONDS)
            case "resume":
                self.taking_jobs, self.worked_until = True, simulation.now
                if self.queue:
                    self.waits.append(simulation.now - max(self._slept_at, self.queue[0].time))

    def work(self, until):
        """Returns the seconds for which it had the GPU and nothing to run."""
        idle = 0
        while self.taking_jobs and self.worked_until < until:
            self._admit(self.worked_until)
            while self.queue and self.queue[0].time <= self.worked_until and len(self._running) < SLOTS:
                heapq.heappush(self._running, (self._steps + self.queue.popleft().tokens, self.worked_until))
            if self._running:
                self._step()
            else:
                next_job = min(until, self._arrivals[0].time) if self._arrivals else until
                idle += next_job - self.worked_until
                self.worked_until = next_job
        self._admit(until)
        return idle

    def status(self, now):
        priority = PRIORITIES[self.queue[0].priority] if self.queue else "normal"
        return SimpleNamespace(
            name=self.model.name,
            paused=False,
            waiting=len(self.queue),
            running=len(self._running),
            oldest_seconds=now - self.queue[0].time if self.queue else 0,
            backlog=[SimpleNamespace(priority=priority, waiting=len(self.queue))],
            engine_seconds=SimpleNamespace(sum=self._job_seconds, count=self._jobs_done),
        )

    def _admit(self, now):
        while self._arrivals and self._arrivals[0].time <= now:
            self.queue.append(self._arrivals.popleft())

    def _step(self):
        self.worked_until += STEP_SECONDS + TOKEN_SECONDS * len(self._running)
        self._steps += 1
        while self._running and self._running[0][0] <= self._steps:
            self._jobs_done += 1
            self._job_seconds += self.worked_until - heapq.heappop(self._running)[1]


class Simulation:
    """Runs until every job is done. It stands in for the store."""

    redis = run = None  # a simulated model has no commit to look up

    def __init__(self, arrivals, max_wait=120):
        self._clock = VirtualClock()
        self.idle_with_work = self.switches = 0
        self.models = {}
        for name in sorted({arrival.model for arrival in arrivals}):
            model = ModelSettings(name=name, model="simulated", share="gpu", max_wait_seconds=max_wait)
            self.models[name] = Worker(model, [a for a in arrivals if a.model == name], self)
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self._clock)) as runner:
            runner.get_loop().time = lambda: self.now
            runner.run(self._run())

    @property
    def now(self):
        return self._clock.now

    async def _run(self):
        async with asyncio.TaskGroup() as tasks:
            scheduling = tasks.create_task(TurnScheduler(list(self.models.values()), Context(self)).run())
            while any(worker.has_work_left for worker in self.models.values()):
                assert self.now < 10_000, "some model never gets a turn"
                await asyncio.sleep(1)
            scheduling.cancel()

    def catch_up(self):
        idle = sum(worker.work(self.now) for worker in self.models.values())
        if others_since := [w.queue[0].time for w in self.models.values() if w.queue and not w.taking_jobs]:
            self.idle_with_work += min(idle, self.now - min(others_since))

    async def survey(self, *names):
        self.catch_up()
        return [self.models[name].status(self.now) for name in names]


def seconds_alone(arrivals):
    """Each model's work on a GPU to itself, all of it waiting from the start."""
    seconds = 0
    for name in {arrival.model for arrival in arrivals}:
        worker = Worker(None, [a._replace(time=0) for a in arrivals if a.model == name], None)
        worker.taking_jobs = True
        while worker.has_work_left:
            worker.work(until=worker.worked_until + STEP_SECONDS)
        seconds += worker.worked_until
    return seconds
