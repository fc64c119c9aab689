"""If Celery, kombu or Flower drops a name that we override, our method is silently never called."""

import importlib
import inspect

import pytest
from celery.app.defaults import DEFAULTS
from celery.worker import control
from celery.worker.consumer import consumer

from stokehold_worker.celery.app import make_worker_app
from stokehold_worker.celery.transport import Channel

MODULES = [
    "stokehold.canvas",
    "stokehold_core.celery.app",
    "stokehold_core.celery.canvas",
    "stokehold_worker.celery.app",
    "stokehold_worker.celery.consumer",
    "stokehold_worker.celery.transport",
    "stokehold_cli.flower.state",
]
LIBRARIES = ("celery", "kombu", "flower")

# Every other name in a subclass must be an override.
OUR_OWN = {
    "FleetSignature": {"_find_model"},
    "Consumer": {"deliver", "_accept"},
    "FleetState": {"_task_event", "_track", "catch_up"},
    "FleetEvents": {"_take"},
}
# Celery looks these up on a bootstep with getattr, so no base class has them.
CALLED_BY_NAME = {"register_with_event_loop", "shutdown"}


def library_bases(subclass):
    return [base for base in subclass.__mro__ if base.__module__.partition(".")[0] in LIBRARIES]


def subclasses():
    for module in map(importlib.import_module, MODULES):
        for _, found in inspect.getmembers(module, inspect.isclass):
            if found.__module__ == module.__name__ and library_bases(found):
                yield found


def orphans(subclass):
    defined = {name for name in vars(subclass) if not name.startswith("__")}
    overrides = defined - OUR_OWN.get(subclass.__name__, set()) - CALLED_BY_NAME
    return {name for name in overrides if not any(name in vars(base) for base in library_bases(subclass))}


@pytest.mark.parametrize(
    "subclass", list(subclasses()), ids=lambda found: f"{found.__module__}.{found.__name__}"
)
def test_every_name_that_we_override_is_still_in_the_library(subclass):
    assert orphans(subclass) == set()


def test_a_name_that_leaves_kombu_is_noticed(monkeypatch):
    monkeypatch.delattr("kombu.transport.redis.Channel._brpop_start")
    assert orphans(Channel) == {"_brpop_start"}


@pytest.mark.parametrize("name", sorted(CALLED_BY_NAME))
def test_celery_still_calls_the_bootstep_hooks(name):
    assert f"'{name}'" in inspect.getsource(consumer) or f"blueprint.{name}(" in inspect.getsource(consumer)


@pytest.mark.parametrize(
    ("module", "path"),
    [
        ("kombu.transport.virtual", "Transport._deliver"),
        ("kombu.transport.redis", "Channel._connparams"),
        ("kombu.transport.redis", "Channel._fanout_queues"),
    ],
)
def test_the_private_names_that_we_use_are_still_there(module, path):
    owner, name = path.split(".")
    assert hasattr(getattr(importlib.import_module(module), owner), name)


def test_every_control_command_that_we_replace_is_celerys_own():
    ours = [
        name for name in control.Panel.meta if control.Panel.data[name].__module__.startswith("stokehold")
    ]
    assert "revoke" in ours
    assert [name for name in ours if not hasattr(control, name)] == []


def test_every_setting_that_we_give_is_celerys_own():
    conf = make_worker_app("redis://localhost").conf
    given = set(conf.table(with_defaults=False)) - {"deprecated_settings"}
    assert "worker_prefetch_multiplier" in given
    assert [name for name in given if name not in DEFAULTS] == []
