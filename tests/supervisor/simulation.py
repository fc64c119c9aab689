"""The sharing policy on simulated arrivals, with an engine that behaves like an 8B model on an H100."""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from stokehold_worker.supervisor.policy import Contender, expected_drain, next_turn

# 160 tokens/s for one sequence, and 10,600 for 512.
STEP_SECONDS, TOKEN_SECONDS, SLOTS = 0.00617, 0.0000823, 512
SLEEP_SECONDS, WAKE_SECONDS = 0.35, 0.87
SURVEY_SECONDS = 0.1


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


@dataclass
class Model:
    name: str
    max_wait: float
    queue: deque = field(default_factory=deque)
    since: float = 0
    drains: deque = field(default_factory=lambda: deque(maxlen=5))
    jobs: int = 0
    job_seconds: float = 0
    waits: list = field(default_factory=lambda: [0])  # for each of its turns

    def waited(self, now):
        return now - max(self.since, self.queue[0].time) if self.queue else 0

    def contender(self, now):
        drain = expected_drain(self.drains, self.job_seconds / max(1, self.jobs))
        priority = self.queue[0].priority if self.queue else 0
        pace = (drain, SLEEP_SECONDS, WAKE_SECONDS)
        return Contender(self.name, len(self.queue), priority, self.waited(now), self.max_wait, *pace)


class Simulation:
    def __init__(self, arrivals, max_wait=120):
        self.models = {name: Model(name, max_wait) for name in sorted({a.model for a in arrivals})}
        self.now = self.idle_with_work = 0.0
        self.switches = 0
        self._arrivals = deque(sorted(arrivals))
        self._holder = next(iter(self.models.values()))
        self._running = []  # the step at which each ends, and when it began
        self._step = 0
        while self._arrivals or self._running or any(model.queue for model in self.models.values()):
            self._work(SURVEY_SECONDS, taking=True)
            self._decide()

    def _decide(self):
        holder, now = self._holder, self.now
        others = [model.contender(now) for model in self.models.values() if model is not holder]
        choice = next_turn(
            holder.contender(now), others, held=now - holder.since, running=bool(self._running)
        )
        if choice is None:
            if not (self._running or holder.queue):
                holder.since = now
            return
        if self._running:
            self._work(math.inf, taking=False)
            holder.drains.append(self.now - now)
        holder.since = self.now = self.now + SLEEP_SECONDS
        self.now += WAKE_SECONDS
        self._holder = self.models[choice.name]
        self._holder.waits.append(self._holder.waited(self.now))
        self._holder.since = self.now
        self.switches += 1

    def _work(self, seconds, taking):
        holder, until = self._holder, self.now + seconds
        while self.now < until:
            while self._arrivals and self._arrivals[0].time <= self.now:
                self.models[self._arrivals[0].model].queue.append(self._arrivals.popleft())
            while taking and holder.queue and len(self._running) < SLOTS:
                heapq.heappush(self._running, (self._step + holder.queue.popleft().tokens, self.now))
            if not self._running:
                if taking:
                    self.idle_with_work += (until - self.now) * any(m.queue for m in self.models.values())
                    self.now = until
                return
            self.now += STEP_SECONDS + TOKEN_SECONDS * len(self._running)
            self._step += 1
            while self._running and self._running[0][0] <= self._step:
                holder.jobs += 1
                holder.job_seconds += self.now - heapq.heappop(self._running)[1]


def seconds_alone(arrivals):
    """Each model's work on a GPU to itself, all of it waiting from the start."""
    models = {arrival.model for arrival in arrivals}
    return sum(Simulation([a._replace(time=0) for a in arrivals if a.model == m]).now for m in models)
