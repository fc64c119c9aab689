"""Step 4, store: act on each task's events, and write its deltas and its outcome to Redis."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from more_itertools import constrained_batches

from stokehold_core.store.records import Outcome
from stokehold_worker.celery.signals import TaskSignals
from stokehold_worker.tasks import events
from stokehold_worker.tasks.decode import Work
from stokehold_worker.tasks.held import HeldTask, HeldTasks
from stokehold_worker.tasks.lease import STAGED_BYTES, Ending, Lease
from stokehold_worker.tasks.overflow import Overflow
from stokehold_worker.tasks.spans import Spans
from stokehold_worker.tasks.streams import Streams

logger = logging.getLogger(__name__)

_OUTCOMES_PER_CALL = 256
# Of bulk outcomes. That is two tasks of 1,024 short vectors, since with one for each call, waiting for Redis
# would limit the run. But an urgent job waits for such a call, so for a while after one, calls are halved.
_BYTES_PER_CALL, _URGENT_SECONDS = 5 * 2**20, 10


class Recorder:
    """Remembers all that Redis has yet to hear, so that after a failure the next `store` repeats it."""

    def __init__(
        self,
        lease: Lease,
        held: HeldTasks,
        inbox: deque[events.Event],
        abort: Callable[[HeldTask], None],
        send_canvas: Callable[[HeldTask], None],
    ) -> None:
        self.signals, self._spans = TaskSignals(), Spans()
        self._lease, self._held, self._inbox = lease, held, inbox
        self._abort, self._send_canvas = abort, send_canvas
        self._streams = Streams(lease)
        self._overflow = Overflow(lease, held)
        self._endings: dict[HeldTask, Ending] = {}
        self._large: dict[HeldTask, int] = {}  # the slots of each bulk task among them with a large outcome
        self._to_hand_back: dict[str, float | None] = {}  # job id: the time before which it must not run
        self._urgent_until = 0.0

    def admit(self, decoded: list[Work | events.Event]) -> list[Work]:
        """Hold newly claimed tasks. Returns those that are to run."""
        to_run = []
        for item in decoded:
            if earlier := self._held.get(item.task.id):  # Redis forgot that it gave us this one
                self._drop(earlier)
            self._held[item.task.id] = item.task
            if not item.task.is_bulk:
                self._urgent_until = time.monotonic() + _URGENT_SECONDS
            if isinstance(item, Work):
                self._held.mark_running(item.task, item.request.size)
                self.signals.on_start(item.task, item.trace)
                item.trace = self._spans.on_start(item.task, item.trace)
                to_run.append(item)
            else:
                if isinstance(item, events.Ended):
                    self.signals.on_start(item.task)
                self._inbox.append(item)
        return to_run

    @property
    def is_behind(self) -> bool:
        return bool(self._large) or self._overflow.is_due

    def store(self) -> None:
        """Large bulk outcomes go last and a few at a time, so call it again while it `is_behind`."""
        self.read_events()
        if self._held.in_doubt:
            self._reconcile()
        for job_id in self._streams.send():
            self._hand_back(job_id)
        if self._overflow.is_due:
            self._store_endings(self._overflow.oldest_first())
        first = [task for task in self._endings if task not in self._large and task not in self._overflow]
        for batch in self._in_batches(first):
            self._store_endings(batch)
            self._lease.renew_if_due()
        if self._large:
            self._store_endings(next(self._in_batches(self._large)))
        if self._to_hand_back:
            self._lease.release(self._to_hand_back.items())
            self._to_hand_back.clear()

    def read_events(self) -> None:
        for _ in range(len(self._inbox)):  # not until it is empty: the engine keeps adding
            event = self._inbox.popleft()
            task = event.task
            match event:
                case events.CanvasSent() if self._held.get(task.id) is task:
                    self._endings[task] = Ending(task.id, None, canvas_follows=False)
                case events.EndedElsewhere() if task in self._overflow:
                    self._overflow.discard(task)
                    self._replace_outcome(task, None)
                case _ if task.ended:
                    pass  # the first outcome wins
                case events.Streamed():
                    self._streams.add(task, event.delta)
                case events.RowsEnded():
                    self._held.add_slots(task, -event.count)
                case events.Ended():
                    self._end(task, event.outcome)
                case events.EndedElsewhere():
                    self._abort(task)
                    self._end(task, None)
                case events.Postponed():
                    self._hand_back(task.id, event.due)
                case events.EngineDied():
                    self._held.engine_death = event.cause

    def drop_all(self) -> None:
        for task in list(self._held.values()):
            self._drop(task)

    def _end(self, task: HeldTask, outcome: Outcome | None) -> None:
        if task.is_bulk and outcome and len(outcome.text) >= STAGED_BYTES:
            self._large[task] = task.slots
            self._held.unstored_slots += task.slots
        self._held.mark_ended(task)
        self._endings[task] = Ending(task.id, outcome, task.canvas is not None, self._streams.close(task))

    def _hand_back(self, job_id: str, due: float | None = None) -> None:
        if task := self._held.get(job_id):
            self._drop(task)
        self._to_hand_back[job_id] = due

    def _drop(self, task: HeldTask) -> None:
        """Forget a task that is no longer ours."""
        if task.running:
            self._abort(task)
        self._held.mark_ended(task)
        self.signals.on_hand_back(task)
        self._spans.on_end(task, None, otherwise="handed_back")
        self._streams.close(task)
        self._forget_ending(task)
        del self._held[task.id]

    def _forget_ending(self, task: HeldTask) -> None:
        self._endings.pop(task, None)
        self._overflow.discard(task)
        self._free_slots(task)

    def _free_slots(self, task: HeldTask) -> None:
        self._held.unstored_slots -= self._large.pop(task, 0)

    def _reconcile(self) -> None:
        """Agree with Redis on what is held, after a lost reply or lost data."""
        leased = self._lease.held()
        for job_id in leased - self._held.keys() - self._to_hand_back.keys():
            self._hand_back(job_id)
        for job_id in self._held.keys() - leased:
            self._drop(self._held[job_id])
        self._held.in_doubt = False

    def _replace_outcome(self, task: HeldTask, outcome: Outcome | None) -> None:
        self._endings[task] = self._endings[task]._replace(outcome=outcome)

    def _in_batches(self, tasks: Iterable[HeldTask]) -> Iterator[Sequence[HeldTask]]:
        sizes = {task: self._endings[task].result_bytes for task in tasks}
        most_bytes = _BYTES_PER_CALL // (2 if time.monotonic() < self._urgent_until else 1)
        return constrained_batches(sizes, most_bytes, _OUTCOMES_PER_CALL, sizes.__getitem__, strict=False)

    def _store_endings(self, tasks: Sequence[HeldTask]) -> None:
        sizes = {task: size for task in tasks if (size := self._endings[task].result_bytes)}
        reserved, refusals = self._overflow.ask(sizes)
        for task, reason in refusals.items():
            self._replace_outcome(task, Outcome(reason, "invalid_request"))
        for task in self._large.keys() & self._overflow.keys():  # other tenants' bulk work must go on
            self._free_slots(task)
        tasks = [task for task in tasks if task not in self._overflow]
        endings = [self._endings[task] for task in tasks]
        not_ours = self._lease.finish(endings, reserved) if endings else set()
        for task, (_, outcome, canvas_follows, _) in zip(tasks, endings, strict=True):
            if task.id in not_ours:
                self._drop(task)
                continue
            self._forget_ending(task)
            self.signals.on_end(task, outcome)
            self._spans.on_end(task, outcome, otherwise="interrupted")
            if outcome:
                level = logging.INFO if outcome.code else logging.DEBUG
                logger.log(level, "job ended: %s", outcome.code or "succeeded", extra={"job_id": task.id})
            if canvas_follows:
                self._send_canvas(task)
            else:
                del self._held[task.id]
