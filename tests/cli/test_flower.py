import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from flower.urls import settings
from playwright.sync_api import expect, sync_playwright

from stokehold import JobFailed
from stokehold_cli.flower.pages import TEMPLATE_EDITS
from stokehold_core.connection import connect
from stokehold_core.processes.embedded import free_port
from stokehold_gateway.local import LocalGateway
from tests.cli.commands import STOKEHOLD, listens
from tests.supervisor.probed import Probed
from tests.support import PATIENCE, eventually, fake_model
from tests.tools import tool

SECRET = "classified"


@pytest.fixture
def flower(launch, redis_server, plain):
    """Starts Flower, and gives its URL once it hears events."""

    def start(**env):
        port = free_port()
        command = launch("flower", "--port", port, env={"STOKEHOLD_REDIS_URL": redis_server.url} | env)
        with plain.connection() as connection:
            redis = connection.default_channel.client
            command.until(lambda: listens(port) and redis.publish("/0.celeryev/none", "") > 0)
        return f"http://127.0.0.1:{port}"

    return start


@pytest.fixture
def page():
    chromium = tool("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.set_default_timeout(PATIENCE * 1000)
        yield page


def status(redis_url, *options):
    """In a process of its own, because Playwright holds this thread's event loop."""
    return subprocess.check_output([*STOKEHOLD, "status", "--redis-url", redis_url, *options], text=True)


def states(url):
    return {id: task["state"] for id, task in httpx.get(f"{url}/api/tasks").json().items()}


def test_a_browser_sees_true_states_and_counts_no_text_and_can_cancel(
    flower, supervise, client, redis_server, plain, page, tmp_path
):
    url = flower()
    supervise(m=fake_model({"fail_on": "boom", "token_seconds": 0.01}, slots=1))
    plain.conf.task_send_sent_event = True
    sent = plain.send_task("stokehold.generate", kwargs={"input": SECRET}, queue="stokehold.m")
    assert sent.get(PATIENCE)["text"] == f" {SECRET}"
    failed = client.generate("m", f"boom {SECRET}")
    with pytest.raises(JobFailed):
        failed.result(PATIENCE)
    running = client.generate("m", SECRET, max_tokens=10**6)
    eventually(lambda: running.status().state == "running")
    queued, waiting, dropped = (client.generate("m", SECRET, tenant=name) for name in "abc")
    dropped.cancel()
    expected = {sent.id: "SUCCESS", failed.id: "FAILURE", running.id: "STARTED", dropped.id: "REVOKED"}
    expected |= {queued.id: "PENDING", waiting.id: "PENDING"}
    eventually(lambda: states(url) == expected)
    wait = {"timeout": PATIENCE * 1000}

    page.goto(f"{url}/tasks")
    for job_id, state in expected.items():
        expect(page.locator(f"tr:has(a[href$='{job_id}'])")).to_contain_text(state, **wait)
    badge = page.locator(f"tr:has(a[href$='{failed.id}']) .badge")
    red, green, blue = badge.evaluate(
        "e => getComputedStyle(e).backgroundColor.match(/[\\d.]+/g).map(Number)"
    )[:3]
    assert red > 2 * max(green, blue)
    page.screenshot(path=tmp_path / "tasks.png")

    worker = running.status().worker
    eventually(lambda: [w["active"] for w in httpx.get(f"{url}/workers?json=1").json()["data"]] == [1])
    page.goto(url)
    expect(page.locator("#workers-table tbody tr")).to_have_text(
        [re.compile(f"{re.escape(worker)}.*Online")], **wait
    )
    page.screenshot(path=tmp_path / "workers.png")

    page.goto(f"{url}/broker")
    assert page.locator("#queue-table tbody td").all_inner_texts()[:5] == ["stokehold.m", "3", "1", "2", "1"]

    eventually(lambda: running.id in httpx.get(f"{url}/worker/{worker}", timeout=PATIENCE).text)
    paths = [
        "broker",
        "api/tasks",
        "api/workers",
        f"worker/{worker}",
        f"api/task/result/{sent.id}",
    ]
    for path in paths + [f"task/{job_id}" for job_id in expected]:
        shown = httpx.get(f"{url}/{path}", timeout=PATIENCE).text
        assert SECRET not in shown and urlsplit(redis_server.url).password not in shown, path

    for job, button in ((queued, "Revoke"), (running, "Terminate")):
        page.goto(f"{url}/task/{job.id}")
        page.get_by_role("button", name=button).click()
        eventually(lambda job=job: job.status().state == "cancelled" and states(url)[job.id] == "REVOKED")
    assert waiting.result(PATIENCE).text == f" {SECRET}"


def test_flowers_own_page_alone_can_revoke_and_it_holds_with_no_worker_up(
    flower, register, supervise, client, plain
):
    register(m=fake_model())
    sent = plain.send_task("stokehold.generate", ["a"], queue="stokehold.m")
    url, job = flower(), client.generate("m", "a")
    assert httpx.post(f"{url}/api/task/revoke/{job.id}").status_code == 403
    assert job.status().state == "queued"
    with httpx.Client(base_url=url) as browser:
        token = browser.get("/tasks").cookies["_xsrf"]
        for job_id in (job.id, sent.id):
            browser.post(f"/api/task/revoke/{job_id}", headers={"X-XSRFToken": token}).raise_for_status()
    assert job.status().state == "cancelled"
    supervise(m=fake_model())
    assert eventually(lambda: sent.ready() and sent.state) == "REVOKED"


def test_a_state_that_changed_while_flower_was_cut_off_is_found_out(flower, register, client, redis_server):
    register(m=fake_model())
    url, job = flower(), client.generate("m", "a")
    eventually(lambda: states(url) == {job.id: "PENDING"})
    with connect(redis_server.url) as redis:
        redis.execute_command(
            "ACL",
            "SETUSER",
            "default",
            "resetchannels",
            "&stokehold:*",
            "&celery-task*",
            "&/0.celeryev/task.multi",
        )
        eventually(lambda: redis.publish("/0.celeryev/task.multi", "{}") == 0)
    job.cancel()
    eventually(lambda: states(url) == {job.id: "REVOKED"})


def test_a_login_guards_pages_and_api(flower):
    url = flower(FLOWER_BASIC_AUTH="me:secret")
    for path in ("tasks", "broker", "api/tasks", "api/queues/length"):
        assert httpx.get(f"{url}/{path}").status_code == 401
        assert httpx.get(f"{url}/{path}", auth=("me", "secret")).status_code == 200


@pytest.mark.parametrize("login", [{}, {"FLOWER_BASIC_AUTH": ""}])
def test_beyond_loopback_it_refuses_to_start_with_no_login(launch, redis_server, login):
    command = launch("flower", "--host", "0.0.0.0", "--port", 0, "--redis-url", redis_server.url, env=login)
    assert command.wait() == 2
    assert "FLOWER_BASIC_AUTH" in command.output()


@pytest.mark.slow
def test_a_busy_workers_page_opens_and_offers_only_the_controls_that_work(
    flower, supervise, client, redis_server, page, tmp_path
):
    supervise(m=fake_model({"token_seconds": 0.01}))
    earlier = client.generate("m", SECRET, max_tokens=10**6)
    worker = eventually(lambda: earlier.status().worker)
    url = flower()  # it has missed that job's events
    later = client.generate("m", SECRET, max_tokens=10**6)
    eventually(lambda: states(url) == {later.id: "STARTED"})
    eventually(lambda: [w["active"] for w in httpx.get(f"{url}/workers?json=1").json()["data"]] == [2])

    def open_tab(name, showing):
        def is_shown():  # Flower draws from its cache, and refreshes that afterwards
            assert page.goto(f"{url}/worker/{worker}").status != 500
            return showing(page.content())

        eventually(is_shown)
        page.get_by_role("tab", name=name).click()

    def worker_state():
        (model,) = json.loads(status(redis_server.url, "--json"))["models"]
        return model["workers"][0]["state"]

    open_tab("Tasks", lambda html: earlier.id in html and later.id in html)
    assert SECRET not in page.content()
    buttons = {
        " ".join(text.split()) for text in page.locator(".worker-detail-page button").all_text_contents()
    }
    assert buttons == {"Actions", "Shut Down", "Refresh", "Refresh All", "Cancel Consumer", "Add"}

    page.get_by_role("tab", name="Queues").click()
    page.get_by_role("button", name="Cancel Consumer").click()
    eventually(lambda: worker_state() == "paused")
    waiting = client.generate("m", "a")
    assert "paused" in waiting.status().reason

    open_tab("Queues", lambda html: "worker-cancel-consumer-" not in html)
    expect(page.get_by_label("New consumer")).to_have_value("stokehold.m")
    page.screenshot(path=tmp_path / "paused.png")
    assert waiting.status().state == "queued"
    page.get_by_role("button", name="Add").click()
    assert waiting.result(PATIENCE).text == " a"
    eventually(lambda: worker_state() == "ready")


def test_a_cancelled_consumer_is_paused_on_every_surface_even_after_an_outage(
    redis_server, plain, client, page, tmp_path
):
    models = {"m": fake_model()}
    with (
        Probed(redis_server.url, models) as supervisor,
        LocalGateway(redis_server.url, {"models": models}, tmp_path / "gateway") as gateway,
    ):
        url = gateway.wait_until_ready().url
        eventually(lambda: "ready" in supervisor.passing())
        plain.control.cancel_consumer("stokehold.m", reply=True, limit=1, timeout=PATIENCE)
        eventually(lambda: httpx.get(f"{url}/v2/models/m/ready").status_code != 200)
        assert "is paused" in supervisor.http.get("/ready").text
        assert "paused" in status(redis_server.url)
        page.goto(f"{url}/fleet")
        expect(page.locator("article", has_text="Waiting")).to_contain_text("paused", timeout=PATIENCE * 1000)

        redis_server.stop()
        redis_server.start()
        job = client.generate("m", "a")
        with plain.connection_for_write() as fresh:  # Celery would wait for the reply on a dead connection
            queues = eventually(lambda: plain.control.inspect(limit=1, connection=fresh).active_queues())
        assert list(queues.values()) == [[]]
        assert job.status().state == "queued"
        plain.control.add_consumer("stokehold.m")
        assert job.result(PATIENCE).text == " a"
        eventually(lambda: "ready" in supervisor.passing())


@pytest.mark.parametrize("name", TEMPLATE_EDITS)
def test_each_edit_of_flowers_templates_still_finds_its_place(name):
    source = Path(settings["template_path"], name).read_text()
    assert [pattern for pattern in TEMPLATE_EDITS[name] if len(re.findall(pattern, source, re.S)) != 1] == []


def test_a_bulk_task_whose_rows_all_fail_is_a_failure(flower, supervise, client, tmp_path):
    url = flower()
    supervise(m=fake_model({"fail_on": "boom"}))
    client.run(["boom", "boom", "boom", "a"], tmp_path / "out", model="m", task="generate", batch_size=2)
    eventually(lambda: sorted(states(url).values()) == ["FAILURE", "SUCCESS"])
