import itertools
import re

import httpx
import pytest
from playwright.sync_api import Error, expect, sync_playwright

from stokehold import Client, JobFailed
from stokehold_core.connection import connect
from stokehold_core.jobs.status import Sample
from stokehold_core.store.keys import key
from stokehold_core.store.runs import SILENCE_SECONDS, RunProgress
from stokehold_gateway.pages.overview import series
from tests.batches.support import chat_line, ended, start
from tests.faults.helpers import frozen, in_session
from tests.supervisor.processes import worker_process
from tests.support import PATIENCE, fake_model
from tests.tools import tool

MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>bold</b>"

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = tool("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def signed_out(browser, stack):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{stack.gateway.url}/fleet", timeout=PATIENCE * 1000)
        yield page


@pytest.fixture
def page(signed_out):
    sign_in(signed_out, "operator")
    expect(signed_out.get_by_role("status")).to_have_text("Live")
    signed_out.clear_console_messages()  # the browser logged the 401 that brought up the form
    return signed_out


def sign_in(page, api_key):
    page.get_by_label("An operator's API key").fill(api_key)
    page.get_by_role("button", name="Sign in").click()


def overview_of(stack):
    return httpx.get(f"{stack.gateway.url}/fleet/overview", auth=("", "operator")).json()


def row(page, section, text):
    return page.locator(f"#{section} tbody tr", has_text=text)


def test_it_shows_the_fleet_as_it_changes_and_users_text_stays_text(page, stack, openai, tmp_path):
    with Client(stack.redis_url) as client:
        client.generate("chat", "three private words", tenant=MARKUP).result(PATIENCE)
        failed = client.generate("chat", "word " * 200, tenant=MARKUP)
        with pytest.raises(JobFailed) as failure:
            failed.result(PATIENCE)
        client.run(["a", "b", ""], tmp_path / "<i>vectors.jsonl", model="chat", task="embed")
    batch = ended(openai, start(openai, [chat_line("a", "hi"), chat_line("b", "break")]))

    expect(row(page, "work", batch.id).locator("td")).to_contain_text(["chat", "completed", "2 of 2", "1"])
    expect(row(page, "work", "<i>vectors.jsonl").locator("td")).to_contain_text(["finished", "3", "1"])
    expect(row(page, "failed", failed.id).locator("td")).to_contain_text([MARKUP, str(failure.value)])
    expect(row(page, "usage", MARKUP).locator("td")).to_have_text([MARKUP, "chat", "3", "3"])
    expect(row(page, "workers", "CPU")).to_contain_text("ready")
    expect(page.locator("#models article")).to_contain_text("1 of 1 ready")
    expect(page.locator(".tokens_per_second figcaption")).to_contain_text(re.compile("peak .*[1-9]"))

    assert page.locator("main img, td b, td i").count() == 0
    assert page.title() == "Stokehold fleet"
    assert (page.page_errors(), [message.text for message in page.console_messages()]) == ([], [])
    assert "private" not in page.content()


def test_failed_rows_are_failures_and_show_their_cause(page, stack, openai, tmp_path):
    failed_rows = page.locator("#models dl div", has_text="Failed rows").locator("dd")
    before = overview_of(stack)["models"][0]["totals"]["rows_failed"]
    with Client(stack.redis_url) as client:
        client.run(["break"] * 3, tmp_path / "broken.jsonl", model="chat", task="generate")
        client.run(["a", "break"], tmp_path / "mixed.jsonl", model="chat", task="generate")
    batch = ended(openai, start(openai, [chat_line("a", "break")]))
    for name in ("broken.jsonl", batch.id):
        expect(row(page, "work", name).locator(".pill.bad")).to_have_text("failed")
        expect(row(page, "work", name)).to_contain_text("told to fail")
    expect(row(page, "work", "mixed.jsonl").locator(".pill.mixed")).to_have_text("finished with failures")
    expect(failed_rows).to_have_text(str(before + 5))


def test_a_killed_runner_stays_as_lost(page, stack):
    run = RunProgress(id="killed", name="killed.jsonl", model="chat", tenant="default", started_at=1)
    in_session(stack.redis_url, lambda session: session.report_run(run))
    with connect(stack.redis_url) as redis:
        redis.zincrby(key("runs", "default"), -SILENCE_SECONDS - 2, "killed")
    page.reload()
    expect(row(page, "work", "killed.jsonl")).to_contain_text("lostits runner stopped reporting")
    expect(row(page, "work", "killed.jsonl").get_by_role("button")).to_have_count(0)


def test_it_warns_of_a_redis_that_is_full_or_keeps_no_file(page, stack):
    with connect(stack.redis_url) as redis:
        before = redis.config_get("maxmemory", "appendonly")
        redis.config_set("maxmemory", 1, "appendonly", "no")
        try:
            page.reload()
            expect(page.locator("#warnings p")).to_contain_text(
                ["wait or are refused", "no append-only file"]
            )
        finally:
            redis.config_set(*itertools.chain(*before.items()))
    page.reload()
    expect(page.locator("#warnings p")).to_contain_text(["appendfsync no"])


def test_a_cut_list_says_so_and_leads_to_the_rest(page, stack):
    with Client(stack.redis_url) as client:
        for job in [client.generate("chat", "break") for _ in range(53)]:
            with pytest.raises(JobFailed):
                job.result(PATIENCE)
    total = len(in_session(stack.redis_url, lambda session: session.store.failed(1000)))
    page.reload()
    expect(page.locator("#failed .more")).to_contain_text(f"50 of {total}")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#failed tbody tr")).to_have_count(total)
    expect(page.locator("#failed .more")).to_have_count(0)


# The buttons and states that lie off the screen, outside their card, or over one another.
OUT_OF_REACH = """() => {
  const all = (selector) => [...document.querySelectorAll(selector)], box = (e) => e.getBoundingClientRect();
  const overlap = (a, b) =>
    Math.min(a.right - b.left, b.right - a.left, a.bottom - b.top, b.bottom - a.top) > 1;
  const parts = all("main button, .pill, .title h2"), card = (e) => e.closest(".card");
  const covered = parts.filter((e) => box(e).right > box(card(e)).right
    || parts.some((other) => other !== e && card(other) === card(e) && overlap(box(e), box(other))));
  const scrolling = all("html, div[id], .title > *").filter((e) => e.scrollWidth > e.clientWidth + 1);
  return [...covered, ...scrolling.filter((e) => e.className !== "faint")].map((e) => e.id || e.textContent);
}"""


def with_long_names(overview):
    name, tenant = "HuggingFaceTB/SmolLM2-135M-Instruct-fine-tuned-for-support", "t" * 60
    [model] = overview["models"]
    workers = [model["workers"][0] | {"model": name, "name": f"{name}.0.12345@gpu-host.example.com"}]
    of_both = {"model": name, "tenant": tenant, "cause": "RuntimeError: " + "something broke " * 12}
    run = {
        "kind": "run",
        "id": "r",
        "name": "n" * 80,
        "started_at": 1,
        "total": 10**9,
        "ok": 10**8,
        "failed": 10**6,
    }
    return overview | {
        "models": [model | {"name": name, "source": name, "workers": workers}],
        "backlogs": [of_both | {"waiting": 10**6, "oldest_seconds": 100}],
        "work": [of_both | run | {"state": state, "open": True} for state in ("running", "completed")],
        "failed": [of_both | {"id": "j" * 36, "failed_at": 1, "code": "invalid_request", "replayable": True}],
        "usage": [of_both | {"prompt_tokens": 10**11, "completion_tokens": 10**10}],
    }


def test_everything_is_in_reach_at_any_width(page, stack):
    overview = with_long_names(overview_of(stack))
    page.route("**/overview?*", lambda route: route.fulfill(json=overview))
    page.reload()
    expect(page.get_by_role("button", name="Replay")).to_have_count(1)
    for width in (320, 390, 620, 800, 1024, 1201, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OUT_OF_REACH) == [], width


@pytest.mark.parametrize("path", ["/", "/fleet/"])
def test_the_addresses_that_people_type_lead_to_it(page, stack, path):
    page.goto(stack.gateway.url + path)
    expect(page.get_by_role("status")).to_have_text("Live")


def test_it_says_which_model_holds_a_gpu(page, stack):
    overview = overview_of(stack)
    [model] = overview["models"]
    overview["models"] = [
        model
        | {"name": name, "workers": [model["workers"][0] | {"model": name, "state": state, "gpus": gpus}]}
        for name, state, gpus in (("small", "asleep", ["1"]), ("large", "ready", ["0", "1"]))
    ]
    page.route("**/overview?*", lambda route: route.fulfill(json=overview))
    page.reload()
    cells = ["GPU 0", "large", "ready", "GPU 1", "large", "ready", "GPU 1", "small", "asleep"]
    expect(page.locator("#workers td:nth-child(-n+3)")).to_have_text(cells)


def test_it_groups_workers_by_machine(page, stack):
    overview = overview_of(stack)
    [model] = overview["models"]
    places = (("m.0.1@gpu10", "0", "ready"), ("m.0.1@gpu2", "1", "backoff"), ("m.1.1@gpu2", "0", "ready"))
    model["workers"] = [model["workers"][0] | {"name": n, "gpus": [g], "state": s} for n, g, s in places]
    page.route("**/overview?*", lambda route: route.fulfill(json=overview))
    page.reload()
    expect(page.locator("#workers h3")).to_have_text(["gpu2 1 of 2 ready", "gpu10 1 of 1 ready"])
    expect(page.locator("#workers table").first.locator("code")).to_have_text(["m.1.1@gpu2", "m.0.1@gpu2"])


@pytest.mark.slow
def test_it_and_the_health_route_tell_of_a_killed_worker_and_a_vanished_supervisor(
    browser, start_gateway, supervise, plain
):
    supervisor, gateway = supervise(chat=fake_model()), start_gateway(chat=fake_model())
    with browser.new_page() as page:
        page.goto(f"{gateway.url}/fleet", timeout=PATIENCE * 1000)
        card = page.locator("#models article", has_text="fake")
        worker_process(supervisor, "chat").kill()
        expect(card).to_contain_text(re.compile(r"Last death \(\d+ s ago, .*signal 9"))
        expect(card).to_contain_text("1 of 1 ready")
        assert httpx.get(f"{gateway.url}/v2/models/chat/ready").status_code == 200

        supervisor.process.kill()
        plain.send_task("stokehold.generate", ["hi"], queue="stokehold.caht", ignore_result=True)
        expect(card.locator(".trouble")).to_contain_text("its supervisor stopped reporting")
        expect(card).to_contain_text("no worker")
        assert httpx.get(f"{gateway.url}/v2/models/chat/ready").status_code == 400
        expect(page.locator("#models article", has_text="caht")).to_contain_text("not registered")
        expect(page.locator("#models article", has_text="caht").locator("dd")).to_have_text("1")
    overview = httpx.get(f"{gateway.url}/fleet/overview").json()
    assert overview["unowned_queues"] == [{"model": "caht", "waiting": 1}]


def test_it_says_when_it_is_out_of_date(page):
    expect(page.get_by_role("status")).to_have_text("Live")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("Not updating")


def test_it_says_so_while_a_selected_word_holds_it_still(page):
    page.locator("#models h2").dblclick(position={"x": 5, "y": 10})
    expect(page.get_by_role("status")).to_have_text("Not updating while text is selected")
    for _ in range(2):  # the first answer has been dealt with by the time of the second
        page.wait_for_event("response", timeout=PATIENCE * 1000)
    assert page.evaluate("getSelection().toString()") == "chat"
    expect(page.get_by_role("status")).to_contain_text("Not updating")
    page.get_by_role("banner").get_by_text("Stokehold").click()
    expect(page.get_by_role("status")).to_have_text("Live")


def test_it_says_so_while_it_still_waits_for_a_frozen_redis(page, stack):
    with frozen(stack.redis_pid):
        # Exactly these words: a request that has failed or been given up adds its reason.
        expect(page.get_by_role("status")).to_have_text(
            "Not updating: the gateway or its Redis does not answer"
        )
    expect(page.get_by_role("status")).to_have_text("Live")


def test_the_sign_in_form_says_what_is_wrong_with_a_key_and_asks_again(signed_out):
    page, refusal = signed_out, signed_out.locator("form [role=alert]")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(refusal).to_be_empty()
    for given, words in (("wrong", "not valid"), ("tenant-0", "a tenant's key"), ("ключ", "not valid")):
        sign_in(page, given)
        expect(refusal).to_contain_text(words)
        expect(page.locator("main")).to_be_hidden()
    sign_in(page, "operator")
    expect(page.locator("#models article")).to_contain_text("chat")
    expect(page.locator("form")).to_be_hidden()
    assert page.page_errors() == []


def test_a_session_outlasts_a_reload_and_ends_at_sign_out(page):
    page.reload()
    expect(page.locator("#models article")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("#models article")).to_have_count(0)
    page.reload()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_the_browser_adds_the_session_to_no_request_by_itself(page, stack):
    assert page.context.cookies() == []
    assert page.evaluate("async () => (await fetch('/fleet/overview')).status") == 401
    assert page.context.new_page().goto(f"{stack.gateway.url}/fleet/overview").status == 401


def test_the_browser_would_refuse_markup_even_from_the_pages_own_script(page):
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("text => { document.body.innerHTML = text }", MARKUP)


@pytest.mark.parametrize("path", ["/fleet", "/fleet/overview"])
def test_it_is_for_operators_only(stack, path):
    logins = (None, ("", "wrong"), ("", "tenant-0"), ("", "operator"))
    replies = [httpx.get(stack.gateway.url + path, auth=login) for login in logins]
    assert [reply.status_code for reply in replies] == [401, 401, 403, 200]
    assert "default-src 'none'" in replies[-1].headers["content-security-policy"]
    assert httpx.get(stack.gateway.url + path, headers={"Authorization": "Bearer operator"}).is_success


def test_an_hour_of_samples_is_thinned_without_losing_a_peak_or_a_token():
    history = [
        Sample(time=5 * n, waiting=900 if n == 301 else 1, running=0, tasks=n, tokens=50 * n)
        for n in range(720)
    ]
    points = series(history)
    assert (len(points), points[-1]["time"]) == (120, history[-1].time)
    assert {point["tokens_per_second"] for point in points} == {10}
    assert max(point["waiting"] for point in points) == 900
    assert series([]) == series(history[:1]) == []
