"""Fits the fleet's steps into a canvas of the user's own Celery app: its routes, result backend and tests."""

import inspect
import math
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from celery import Celery, current_app, signals
from celery.backends.base import DisabledBackend
from celery.backends.redis import RedisBackend
from celery.canvas import Signature
from kombu.exceptions import OperationalError
from redis import RedisError

from stokehold_core.celery.canvas import keep_chord
from stokehold_core.jobs.errors import InvalidRequest, Unavailable, UnknownModel
from stokehold_core.jobs.validation import unknown
from stokehold_core.store.keys import key, queue_name
from stokehold_core.store.registry import by_name, parse_registrations

_PREFIX = queue_name("")  # of our queues, and of our tasks too
_FRESH_SECONDS = 5
_LINKS = ("link", "link_error", "chain", "chord")
_ROUTE = ("queue", "exchange", "routing_key", "priority")
_SET_BROKER = (
    "set broker_url to the fleet's Redis or, in tests, to the redis_url of a stokehold.testing.FakeFleet"
)
_OTHER_BACKEND = (
    "the fleet stores results in the broker's Redis database, and this app's result_backend is another, "
    "so {} would wait for ever; set result_backend to the broker's URL"
)


class _Fleet:
    """What one broker and result backend hold of the fleet."""

    def __init__(self, app: Any) -> None:
        conf = app.conf
        self.models: dict[str, str] | None = None  # each name and alias: its model; None until Redis answers
        self.shares_backend = True
        self.read_at = -math.inf
        # The same broker, with the results read from where the fleet stores them.
        self.app = Celery(broker=conf.broker_write_url, set_as_current=False)
        self.app.backend_cls = conf.broker_write_url
        self.app.conf.broker_use_ssl = self.app.conf.redis_backend_use_ssl = conf.broker_use_ssl
        self.app.conf.broker_transport_options = conf.broker_transport_options
        self.app.conf.result_backend_transport_options = conf.broker_transport_options

    def read(self, app: Any) -> None:
        # An outage is left to the send that follows, which meets it with the app's own retry policy.
        with suppress(RedisError, OperationalError), app.connection_for_write() as broker:
            is_redis = broker.transport.driver_type == "redis"
            models = []
            if is_redis:
                redis = broker.default_channel.client
                models = parse_registrations(
                    redis.hvals(key("models")), redis.zrange(key("registered"), 0, -1)
                )
            self.models = {name: model.name for name, model in by_name(models).items()}
            backend = app.backend
            self.shares_backend = isinstance(backend, RedisBackend) and backend.client.exists(key("models"))
        self.read_at = time.monotonic()


_fleets: dict[tuple[str, str], _Fleet] = {}


def _fleet_of(app: Any, model: str) -> _Fleet:
    urls = (str(app.conf.broker_write_url), str(app.backend_cls or app.conf.result_backend))
    fleet = _fleets.get(urls) or _fleets.setdefault(urls, _Fleet(app))
    may_be_new = fleet.models is not None and model not in fleet.models
    if may_be_new or time.monotonic() > fleet.read_at + _FRESH_SECONDS:
        fleet.read(app)
    return fleet


class FleetSignature(Signature):
    """It travels as a plain signature, so the app's workers need not know this class."""

    def clone(self, *args: Any, **kwargs: Any) -> "FleetSignature":
        return FleetSignature(super().clone(*args, **kwargs), app=self._app)

    def freeze(self, *args: Any, **options: Any) -> Any:
        """Celery calls this on every step of a canvas before it sends the first."""
        fleet = self._find_model()
        frozen = super().freeze(*args, **options)
        if fleet.shares_backend:
            return frozen
        if options.get("chord"):
            raise InvalidRequest(_OTHER_BACKEND.format("this chord"))
        if options.get("group_index") is not None and not isinstance(self.app.backend, DisabledBackend):
            warnings.warn(_OTHER_BACKEND.format("this group's get()"), stacklevel=2)
        return fleet.app.AsyncResult(frozen.id)

    def apply_async(
        self, args: Any = None, kwargs: Any = None, route_name: Any = None, **options: Any
    ) -> Any:
        if self.app.conf.task_always_eager:
            return self.apply(args, kwargs, **options)
        fleet = self._find_model()
        if fleet.shares_backend:
            return super().apply_async(args, kwargs, route_name, **options)
        links = self.options | options
        followers = _steps(links.get(name) for name in _LINKS)
        if links.get("chord") or any(step.get("subtask_type") == "chord" for step in followers):
            raise InvalidRequest(_OTHER_BACKEND.format("this chord"))
        return fleet.app.AsyncResult(super().apply_async(args, kwargs, route_name, **options).id)

    def apply(self, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        """For `task_always_eager`: the fleet runs this step, and the caller waits for it."""
        fleet = self._find_model()
        if fleet.models is None:
            raise Unavailable(f"even with task_always_eager, this task needs a broker; {_SET_BROKER}")
        args, kwargs, options = self._merge(args, kwargs, options)
        to_send = {name: value for name, value in self.options.items() if name not in _LINKS}
        # A local task does the waiting, so that Celery itself runs callbacks and errbacks as it would.
        local = self.app.task(name="stokehold.eager", shared=False, lazy=False)(_send_and_wait)
        links = {name: options.get(name) for name in ("link", "link_error")}
        return local.apply((fleet.app, self.task, args, kwargs, to_send), **links)

    def _find_model(self) -> _Fleet:
        """Check the model's name, and turn an alias into its model's queue."""
        queue = self.options.get("queue")
        name = getattr(queue, "name", str(queue)).removeprefix(_PREFIX)
        fleet = _fleet_of(self.app, name)
        if fleet.models is None:
            return fleet
        if not fleet.models:
            raise UnknownModel(f"no fleet has registered a model in this app's broker; {_SET_BROKER}")
        if name not in fleet.models:
            listing = ", ".join(sorted(set(fleet.models.values())))
            raise UnknownModel(f"{unknown('model', name, fleet.models)} (models: {listing})")
        if fleet.models[name] != name:
            self.options["queue"] = queue_name(fleet.models[name])
        return fleet


def _send_and_wait(app: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    return app.send_task(name, args, kwargs, **options).get(disable_sync_subtasks=False)


@signals.before_task_publish.connect
def _prepare_followers(sender: str, body: Any, **_: Any) -> None:
    """A fleet worker sends the steps that follow its own, and knows nothing of this app's routes."""
    if not isinstance(body, tuple):  # Celery's first message protocol
        return
    followers = list(_steps(body[2].values()))
    ours = [step for step in followers if step["task"].startswith(_PREFIX)]
    if not (ours or sender.startswith(_PREFIX)):
        return
    for step in followers:
        if not step.get("subtask_type") and "queue" not in step.setdefault("options", {}):
            _write_route(step)
    errbacks = [step["options"].get("link_error") for step in ours]
    for errback in _steps([body[2]["errbacks"] if sender.startswith(_PREFIX) else None, errbacks]):
        _warn_if_it_needs_an_exception(errback)


@signals.before_task_publish.connect
def _keep_chords(headers: dict[str, Any], body: Any, **_: Any) -> None:
    """The fleet's upkeep does this too, but all of the fleet may be down for as long as the parts wait."""
    if not isinstance(body, tuple):
        return
    own = {"chord": body[2]["chord"], "group_id": headers.get("group")}
    for options in (own, *(step.get("options", {}) for step in body[2]["chain"] or ())):
        if options.get("chord") and options.get("group_id"):
            backend = getattr(options["chord"], "app", current_app).backend
            if isinstance(backend, RedisBackend):
                with suppress(RedisError):
                    keep_chord(backend, options["group_id"])


def _steps(canvases: Iterable[Any]) -> Iterator[Any]:
    """Every signature in these, at any depth. Each may be a signature, a list of them, or None."""
    for canvas in canvases:
        if isinstance(canvas, dict):
            yield canvas
            yield from _steps(canvas.get("options", {}).get(name) for name in _LINKS)
            if canvas.get("subtask_type"):
                yield from _steps(canvas["kwargs"].get(name) for name in ("tasks", "header", "body"))
        elif canvas:
            yield from _steps(canvas)


def _write_route(step: Any) -> None:
    app = getattr(step, "app", current_app)
    task = app.tasks.get(step["task"])
    own = {name: value for name in _ROUTE if (value := getattr(task, name, None)) is not None}
    options = own | step["options"]
    route = app.amqp.router.route(options, step["task"], step.get("args"), step.get("kwargs"), task)
    for name in _ROUTE:
        if route.get(name) is not None:
            step["options"][name] = getattr(route[name], "name", route[name])  # of a Queue or an Exchange


def _warn_if_it_needs_an_exception(errback: Any) -> None:
    task = getattr(errback, "app", current_app).tasks.get(errback["task"])
    if task is None or errback.get("subtask_type") or errback.get("immutable"):
        return
    try:
        inspect.signature(task.run).bind("task id", *errback.get("args", ()), **errback.get("kwargs", {}))
    except TypeError:
        warnings.warn(
            f"after a Stokehold task fails, the errback {task.name} gets only that task's id; "
            "declare it as (request, exc=None, traceback=None)",
            stacklevel=2,
        )
