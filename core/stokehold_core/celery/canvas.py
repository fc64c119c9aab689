"""Sends what follows a task in a chain, chord or errback, from its stored outcome."""

import json
import logging
from typing import Any

from celery import signature, states
from celery.app.amqp import AMQP
from celery.app.task import Context
from kombu.exceptions import OperationalError
from redis import RedisError

from stokehold_core.celery import app as celery_app
from stokehold_core.connection import connect
from stokehold_core.jobs.errors import Unavailable
from stokehold_core.store.keys import CHORD_KEY_ENDINGS, CHORD_SECONDS, key

logger = logging.getLogger(__name__)


class Backend(celery_app.Backend):
    def store_result(self, task_id: str, result: Any, *args: Any, **kwargs: Any) -> Any:
        if self.get_state(task_id) not in states.READY_STATES:  # the first outcome wins
            super().store_result(task_id, result, *args, **kwargs)
        return result

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        super().set_chord_size(group_id, chord_size)
        keep_chord(self, group_id)

    # Nobody here waits for the tasks that are sent, so their results need no subscription.
    def on_task_call(self, producer: Any, task_id: str) -> None:
        pass

    def add_pending_result(self, result: Any, *_: Any, **__: Any) -> Any:
        return result


class AMQPWithoutReprs(AMQP):
    def as_task_v2(self, *args: Any, **kwargs: Any) -> Any:
        # The reprs would show our answer in Flower, through the next task's worker.
        return super().as_task_v2(*args, **kwargs | {"argsrepr": "", "kwargsrepr": ""})


def make_canvas_app(redis_url: str, **redis_options: Any) -> Any:
    app = celery_app.make_app(redis_url, **redis_options)
    app.backend_cls = f"{__name__}:Backend"
    app.amqp_cls = AMQPWithoutReprs
    app.conf.broker_connection_timeout = 0.5  # Celery derives a chord's lock time from this
    return app


def keep_chord(backend: Any, group_id: str) -> None:
    """Celery's count of a chord's parts expires as results do, and then the chord's body never runs."""
    with backend.client.pipeline(transaction=False) as writes:
        for ending in CHORD_KEY_ENDINGS:
            writes.expire(backend.get_key_for_group(group_id, ending), CHORD_SECONDS, gt=True)
        writes.execute()


def canvas_of(headers: dict[str, Any], links: dict[str, Any] | None) -> dict[str, Any] | None:
    """Celery's request context, if other tasks follow this one. `links` is the last part of its body."""
    return {**headers, **links, "delivery_info": {}} if links and any(links.values()) else None


def send_successors(app: Any, canvas: dict[str, Any], *, errbacks_if_revoked: bool = False) -> bool:
    """False if it must be tried again."""
    app.set_current()  # for this thread alone: nested signatures look for their app there
    try:
        return _send(app, Context(canvas), errbacks_if_revoked)
    except (RedisError, OperationalError, OSError):
        return False
    except Exception as error:
        logger.error("a canvas is malformed (%s)", type(error).__name__, extra={"job_id": canvas["id"]})
        return True


def _send(app: Any, request: Any, errbacks_if_revoked: bool) -> bool:
    backend = app.backend
    outcome = backend.get_task_meta(request.id, cache=False)
    status, result = outcome["status"], outcome["result"]
    if status == states.SUCCESS:
        lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
        for callback in request.callbacks or ():
            signature(callback, app=app).apply_async((result,), **lineage)
        if request.chain:
            *rest, successor = request.chain
            signature(successor, app=app).apply_async((result,), chain=rest, **lineage)
        backend.mark_as_done(request.id, result, request=request, store_result=False)
    elif status in states.PROPAGATE_STATES:
        errbacks = status == states.FAILURE or errbacks_if_revoked
        backend.mark_as_failure(request.id, result, request=request, call_errbacks=errbacks, state=status)
    if not request.chord:
        return True
    # Whoever claimed the chord's body may have died before sending it. If so, a later try takes over.
    claim, size = backend.client.mget(backend.get_key_for_group(request.group, end) for end in (".c", ".s"))
    if size and not claim:  # each part that ends shortens its life again
        keep_chord(backend, request.group)
    return claim in (None, b"done") or size is None  # a chord that failed keeps its claim, and loses its size


def end_removed_canvases(redis_url: str) -> None:
    """A removed model has no worker to do this. A message stays in Redis until its canvas is told."""
    logging.getLogger("celery").addHandler(logging.NullHandler())  # or each failed chord prints a traceback
    app, unfinished = make_canvas_app(redis_url), False
    with connect(redis_url) as redis, app.connection_for_write() as broker:
        for job_id, entry in redis.hscan_iter(key("removed-canvases")):
            cause, message = entry.split(b" ", 1)
            canvas = _canvas_in(broker.default_channel, message)
            if canvas is None or send_successors(app, canvas, errbacks_if_revoked=cause == b"removal"):
                redis.hdel(key("removed-canvases"), job_id)
            else:
                unfinished = True
    if unfinished:
        raise Unavailable("some of the cancelled tasks' chains and chords were not told: run this again")


def _canvas_in(channel: Any, stored: bytes) -> dict[str, Any] | None:
    try:
        message = channel.message_to_python(json.loads(stored))
        message.accept = {"application/json"}
        return canvas_of(message.headers, message.decode()[2])
    except Exception:  # a worker would have refused it too
        return None
