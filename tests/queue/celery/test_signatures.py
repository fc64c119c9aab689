"""The typed signatures, inside a Celery app that has tasks, routes and settings of its own."""

import json
import re
import uuid
from pathlib import Path

import pytest
from celery import Celery, chord, group
from celery.contrib.testing.worker import start_worker

from stokehold import (
    InvalidRequest,
    Unavailable,
    UnknownModel,
    embed_signature,
    generate_signature,
    pool_signature,
)
from stokehold_core.connection import connect
from stokehold_core.jobs.requests import parse_task
from tests.support import PATIENCE, closing_app, eventually

MANUAL = Path(__file__).parents[3] / "docs/celery.md"


@pytest.fixture
def make_app(fleet):
    """Makes the current app, with these settings and a task `shout`."""
    apps = []

    def make_app(**settings):
        app = Celery("own")
        app.conf.update({"broker_url": fleet.redis_url, "result_backend": fleet.redis_url} | settings)
        app.shout = app.task(name="own.shout", shared=False)(shout)
        apps.append(app)
        return app

    yield make_app
    for app in apps:
        if hasattr(app.backend, "result_consumer"):
            with closing_app(app):
                pass


def shout(result):
    return result["text"].upper()


def other_database(fleet):
    return re.sub(r"(/\d+)?$", "/1", fleet.redis_url, count=1)


def next_task_in(fleet, queue):
    with connect(fleet.redis_url) as redis:
        return json.loads(eventually(lambda: redis.rpop(queue)))["headers"]["task"]


def test_a_chord_of_texts_gives_one_vector_for_each_in_order(make_app, warm):
    make_app()
    header = [generate_signature("slow", f"w{n}", max_tokens=4 - n) for n in (1, 2, 3)]
    vectors = chord(header, embed_signature("quick")).delay().get(PATIENCE)["vectors"]
    assert vectors == warm.embed("quick", [" w1 w1 w1", " w2 w2", " w3"]).result().vectors.tolist()


RESULT, OTHER = {"text": "a {b}", "choices": []}, {"text": "c", "choices": []}


@pytest.mark.parametrize(
    ("kind", "given", "options", "expected"),
    [
        ("generate", [RESULT, OTHER], {}, "a {b}\n\nc"),
        ("generate", RESULT, {"template": "{{x}}: {text}"}, "{x}: a {b}"),
        ("generate", ["a", "b"], {"template": "<{text}>"}, "<a\n\nb>"),
        (
            "generate",
            OTHER,
            {"system": "s", "template": "{text}?"},
            [{"role": "system", "content": "s"}, {"role": "user", "content": "c?"}],
        ),
        ("embed", [RESULT, "own"], {"template": "query: {text}"}, ["query: a {b}", "query: own"]),
        ("pool", [RESULT, OTHER], {"task": "classify"}, ["a {b}", "c"]),
        ("pool", OTHER, {}, ["c"]),
        ("pool", [OTHER], {"task": "plugin"}, [OTHER]),
    ],
)
def test_a_step_takes_the_text_of_the_results_before_it(kind, given, options, expected):
    assert parse_task(f"stokehold.{kind}", [given], options).input == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *[({"template": bad}, "must hold {text}") for bad in ("none", "{text} {id}", "{", "{text.x}", 3)],
        ({"template": "{text:>999999999}"}, "must hold {text}"),
        ({"system": 3}, "system must be text"),
        ({"input": [1, 2], "template": "{text}"}, "must be text"),
        ({"input": "a" * 10**6, "template": "{text}" * 10**4}, "over the limit"),
        ({"tenant": ""}, "tenant must be"),
        ({"tenant": "é"}, "must be ASCII"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_option_is_refused_when_the_signature_is_built(options, cause):
    with pytest.raises(InvalidRequest, match=re.escape(cause)):
        generate_signature("quick", **options)


def test_a_template_a_system_message_and_a_tenant_reach_the_worker(make_app, warm):
    make_app()
    second = generate_signature("quick", template="say{text} twice", system="Be brief.", tenant="acme")
    sent = (generate_signature("quick", "hello") | second).delay()
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "say hello twice"}]
    direct = warm.generate("quick", chat).result(PATIENCE)
    result = sent.get(PATIENCE)
    assert (result["text"], result["usage"]) == (direct.text, direct.usage.model_dump())
    assert [warm.job(step.id).status().tenant for step in (sent.parent, sent)] == ["default", "acme"]


def test_a_tenant_header_that_cannot_be_used_fails_its_job(app):
    sent = app.send_task("stokehold.embed", ["a"], queue="stokehold.quick", headers={"stokehold_tenant": 7})
    with pytest.raises(ValueError, match="stokehold_tenant must be"):
        sent.get(PATIENCE)


SHAPES = {
    "chain": lambda ours, own: ours | own,
    "link": lambda ours, own: ours.set(link=own),
    "chord": lambda ours, own: chord([ours, ours.clone()], own),
    "fan out": lambda ours, own: ours | group(own, own.clone()),
    "two steps on": lambda ours, own: ours | generate_signature("quick") | own,
    "errback": lambda ours, own: generate_signature("quick", "FAIL").on_error(own),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("setting", ["task_default_queue", "task_routes", "the task's queue"])
def test_the_apps_own_step_goes_where_the_app_would_send_it(make_app, fleet, setting, shape):
    queue = f"own-{uuid.uuid4()}"
    settings = {"task_default_queue": queue, "task_routes": {"own.*": {"queue": queue}}}
    app = make_app(**{setting: settings[setting]} if setting in settings else {})
    if setting not in settings:
        app.shout.queue = queue
    SHAPES[shape](generate_signature("quick", "hi"), app.shout.s()).delay()
    assert next_task_in(fleet, queue) == "own.shout"


def test_the_apps_worker_runs_steps_around_the_fleets_and_the_manuals_errback(make_app):
    app = make_app(task_default_queue=f"own-{uuid.uuid4()}", worker_hijack_root_logger=False)
    heard = []
    manual = {"app": app, "print": lambda *words: heard.append(words), "__name__": "manual"}
    exec(re.search(r"@app\.task\ndef on_error.*?(?=```)", MANUAL.read_text(), re.S)[0], manual)
    with start_worker(app, perform_ping_check=False, shutdown_timeout=PATIENCE):
        steps = (
            app.shout.s({"text": "hi"}) | generate_signature("quick", template="{text} you") | app.shout.s()
        )
        assert steps.delay().get(PATIENCE) == " HI YOU"
        ours = generate_signature("quick", "FAIL").on_error(manual["on_error"].s()).delay()
        own = app.shout.s({}).on_error(manual["on_error"].s()).delay()
        eventually(lambda: len(heard) == 2)
    assert {task_id: type(error) for task_id, error in heard} == {ours.id: RuntimeError, own.id: KeyError}


def test_an_errback_that_requires_the_exception_is_warned_of(make_app):
    @make_app().task(shared=False)
    def on_error(request, exc, traceback):
        pass

    with pytest.warns(UserWarning, match="exc=None, traceback=None"):
        generate_signature("quick", "fine").on_error(on_error.s()).delay()


def test_a_misspelt_model_is_refused_before_anything_is_sent(make_app, fleet):
    app = make_app(task_default_queue="never-sent")
    wrong = generate_signature("quik", "a")
    for canvas in (wrong, app.shout.s({}) | wrong, group(wrong, wrong), chord([app.shout.s({})], wrong)):
        with pytest.raises(UnknownModel, match="did you mean 'quick'"):
            canvas.delay()
    with connect(fleet.redis_url) as redis:
        assert not redis.exists("never-sent", "stokehold.quik")


def test_an_alias_reaches_its_model_whatever_serializer_the_app_prefers(make_app):
    make_app(task_serializer="pickle")
    steps = generate_signature("gpt-4o-mini", "a") | generate_signature("gpt-4o-mini")
    assert steps.delay().get(PATIENCE)["model"] == "quick"


def test_with_another_result_backend_tasks_and_chains_work_and_a_chord_is_refused(make_app, fleet):
    app = make_app(result_backend=other_database(fleet))
    first = generate_signature("quick", "a")
    assert first.delay().get(PATIENCE)["text"] == " a"
    assert len((first | embed_signature("quick")).delay().get(PATIENCE)["vectors"]) == 1
    fan_out = first | group(app.shout.s(), app.shout.s()) | app.shout.s()
    for canvas in (chord([first, first], pool_signature("quick")), fan_out):
        with pytest.raises(InvalidRequest, match="set result_backend to the broker's URL"):
            canvas.delay()
    with pytest.warns(UserWarning, match="this group's get"):
        group(first, first).delay()


def test_an_eager_app_waits_for_the_fleet_and_runs_its_own_steps_in_place(make_app):
    app = make_app(task_always_eager=True, result_backend=None)
    assert generate_signature("quick", "a").delay().result["text"] == " a"
    assert (generate_signature("quick", "hi") | app.shout.s()).delay().get() == " HI"
    header = [generate_signature("quick", word) for word in "ab"]
    assert len(chord(header, embed_signature("quick")).delay().get()["vectors"]) == 2
    with pytest.raises(RuntimeError, match="told to fail"):
        generate_signature("quick", "FAIL").delay().get()


def test_an_eager_app_with_no_fleet_is_told_what_to_use(make_app):
    app = make_app(task_always_eager=True, broker_url="memory://", result_backend=None)
    with pytest.raises(UnknownModel, match=r"stokehold\.testing\.FakeFleet"):
        (generate_signature("quick", "hi") | app.shout.s()).delay()


def test_an_eager_app_whose_broker_is_down_is_told_what_to_use(make_app, redis_server):
    redis_server.stop()
    make_app(task_always_eager=True, broker_url=redis_server.url, broker_connection_timeout=0.1)
    with pytest.raises(Unavailable, match=r"stokehold\.testing\.FakeFleet"):
        generate_signature("quick", "hi").delay()
