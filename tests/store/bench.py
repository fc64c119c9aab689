"""A client, a store and hand-driven workers around one Redis."""

import json
import uuid
from threading import Event
from types import SimpleNamespace
from unittest import mock

from kombu import Connection

from stokehold.background import blocking
from stokehold_core.celery.outcomes import encode_success
from stokehold_core.services import upkeep
from stokehold_core.settings.fleet import Fleet
from stokehold_core.store import Store
from stokehold_core.store.keys import inbox_keys
from stokehold_core.store.records import Outcome
from stokehold_worker.celery.consumer import Delivery
from stokehold_worker.tasks.cycle import Cycle
from stokehold_worker.tasks.events import Ended
from stokehold_worker.tasks.lease import Ending, Lease
from tests.support import fake_model

SLOTS = 8


class Bench:
    def __init__(self, url, redis, client):
        self.url, self.redis, self.client = url, redis, client
        self.store = Store(url)
        self.models = {}

    def register(self, name, **settings):
        fleet = Fleet(models={name: fake_model(**settings)})
        self.models |= fleet.models
        blocking(upkeep.register, self.store, fleet)

    def submit(self, model="m", **options):
        return self.client.generate(model, "a", **options)

    def push_plain(self, model="m", body=""):
        """A message as a plain Celery producer sends it, at the highest priority. Returns its id."""
        headers = {"lang": "py", "task": "stokehold.generate", "id": str(uuid.uuid4())}
        self.redis.lpush(
            inbox_keys(model)[0], json.dumps({"body": body, "headers": headers, "properties": {}})
        )
        return headers["id"]

    def states(self, jobs):
        return [blocking(self.store.record, job.id)["state"] for job in jobs]

    def now(self):
        seconds, microseconds = self.redis.time()
        return seconds + microseconds / 1e6

    def survey(self, model="m"):
        [status] = blocking(self.store.survey, model)
        return status

    def upkeep(self, seconds_since_last=0.5):
        """One round, however recent the last one was."""
        self.redis.set("stokehold:clock", self.now() - seconds_since_last)
        return blocking(self.store.upkeep, 15)

    def worker(self, name="w", model="m"):
        return Worker(Lease(self.redis, self.models[model], name))


def success(job_id, text, tokens=(0, 0)):
    choices = [{"index": 0, "text": None, "finish_reason": "stop"}]
    usage = dict(zip(("prompt_tokens", "completion_tokens"), tokens, strict=True))
    result = {"text": text, "model": "m", "choices": choices, "usage": usage}
    return Outcome(encode_success(job_id, result), None, *tokens)


class Worker:
    def __init__(self, lease):
        self.lease = lease
        lease.renew()

    def claim(self, room=1, bulk_room=None):
        """The ids of the jobs taken."""
        return [claim.id for claim in self.lease.claim(room, room if bulk_room is None else bulk_room).claims]

    def finish(self, job_id, text="done", tokens=(0, 0)):
        """True if the lease held the job."""
        return not self.lease.finish([Ending(job_id, success(job_id, text, tokens), False)])

    def fail(self, job_id, code="engine_error", message="it broke"):
        return not self.lease.finish([Ending(job_id, Outcome(message, code), False)])

    def drain(self):
        """Run every job, one at a time. Returns their ids in that order."""
        order = []
        while claimed := self.claim():
            assert all(self.finish(job_id) for job_id in claimed)
            order += claimed
        return order


class CycleWorker:
    """A worker's real cycle. Its engine runs nothing: the test ends the jobs."""

    def __init__(self, bench, name="w"):
        channel, self.woken = Connection("memory://").channel(), Event()
        self.notifications = mock.Mock(pending=True)
        self.cycle = Cycle(
            Lease(bench.redis, bench.models["m"], name),
            self.notifications,
            bench.models["m"],
            engine=SimpleNamespace(info=SimpleNamespace(slots=SLOTS)),
            loop=mock.Mock(),
            deliver=lambda envelope: Delivery(channel.message_to_python(envelope)),
            send_canvas=print,
            wake=self.woken.set,
        )

    def end(self, jobs, size):
        self.cycle.events += [Ended(self.cycle.held[job.id], success(job.id, "a" * size)) for job in jobs]

    def work(self, size):
        """Answer with this many bytes, until no more can be claimed or stored."""
        while True:
            self.notifications.pending = True
            self.cycle.run()
            running = [task for task in self.cycle.held.values() if task.running]
            if not (running or self.cycle.recorder.is_behind):
                return
            self.end(running, size)
