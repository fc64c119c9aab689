"""The cycle that keeps an engine full: claim, decode, run, store."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from stokehold_core.jobs.errors import StoreError
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store.records import Blame
from stokehold_worker.engine.interface import Engine
from stokehold_worker.tasks.claim import Claimer
from stokehold_worker.tasks.decode import Decoder, Deliver
from stokehold_worker.tasks.events import Event
from stokehold_worker.tasks.held import HeldTask, HeldTasks
from stokehold_worker.tasks.lease import Lease, LeaseLost
from stokehold_worker.tasks.notifications import Notifications
from stokehold_worker.tasks.run import Runner
from stokehold_worker.tasks.store import Recorder

logger = logging.getLogger(__name__)

_MAX_SECONDS = 0.25  # even under endless quick work, Celery must get to hear a drain, a pause or a revoke


class Cycle:
    """Runs on Celery's consumer thread. If Redis fails, Celery reconnects and the next cycle catches up."""

    def __init__(
        self,
        lease: Lease,
        notifications: Notifications,
        model: ModelSettings,
        engine: Engine,
        loop: asyncio.AbstractEventLoop,
        deliver: Deliver,
        send_canvas: Callable[[HeldTask], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called from other threads, and must have `run` called soon."""
        self.lease, self.held, self.slots = lease, HeldTasks(), model.slots or engine.info.slots
        self.events: deque[Event] = deque()
        self.claimer = Claimer(lease, notifications, self.held, self.slots, self.events.append)
        self.decoder = Decoder(model, deliver)
        self.runner = Runner(engine, loop, model, self.events.append, wake)
        self.recorder = Recorder(lease, self.held, self.events, self.runner.abort, send_canvas)
        self._wake, self._retry_at = wake, 0.0

    def run(self) -> bool:
        """Returns whether it went through."""
        if time.monotonic() < self._retry_at:
            return False
        try:
            self._fill_the_engine()
            return True
        except StoreError as error:  # Redis is up, so a new connection would not help
            logger.error("%s; trying again in a second", error)
            self.held.in_doubt, self._retry_at = True, time.monotonic() + 1
        except LeaseLost:
            logger.warning("the lease lapsed; the jobs that it held run elsewhere")
            self.recorder.drop_all()
            self.lease.replace()
        return False

    def _fill_the_engine(self) -> None:
        stop_at = time.monotonic() + _MAX_SECONDS
        self.lease.renew_if_due()
        self.recorder.store()
        while self.claimer.should_claim() and time.monotonic() < stop_at:
            claims = self.claimer.claim()
            decoded = [self.decoder.decode(claim) for claim in claims]
            self.runner.start(self.recorder.admit(decoded))
            self.claimer.watch()  # only now, so that the engine does not wait for it
            self.recorder.store()
            self.lease.renew_if_due()
        if self.recorder.is_behind:
            self._wake()  # and not a loop here, since Celery's must first hear of urgent work

    def close(self, blame: Blame | None) -> None:
        """Store what has ended, and hand back the rest."""
        with suppress(LeaseLost):
            self.recorder.store()
            while self.recorder.is_behind:
                self.recorder.store()
        self.lease.close(blame)
        self.recorder.drop_all()
