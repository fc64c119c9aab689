"""The fleet page's buttons, in a real browser."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from stokehold import Client, JobCancelled, JobFailed
from stokehold.local import survey
from stokehold_core.store.runs import RunProgress
from tests.batches.support import chat_line, ended, start
from tests.batches.test_page import MARKUP, browser, page, row, sign_in, signed_out  # noqa: F401
from tests.faults.helpers import frozen, in_session
from tests.support import PATIENCE, eventually, fake_model, plain_app

# ruff: noqa: F811
OPERATOR = {"Authorization": "Bearer operator"}
ACTIONS = {
    "/v1/client/set_paused": {"name": "chat", "paused": True},
    "/v1/client/cancel_jobs": {"filter": {"tenant": "default"}, "dry_run": False},
    "/v1/client/cancel_batch": {"id": "any"},
}


@pytest.fixture
def app(stack):
    with Client(stack.redis_url) as client:
        yield client


@pytest.fixture
def paused(stack):
    def set_paused(paused):
        body = {"name": "chat", "paused": paused}
        httpx.post(
            f"{stack.gateway.url}/v1/client/set_paused", json=body, headers=OPERATOR
        ).raise_for_status()

    set_paused(True)
    yield
    set_paused(False)


def press(place, label):
    place.get_by_role("button", name=label, exact=True).click()


def test_an_operator_pauses_a_model_cancels_a_tenants_backlog_and_resumes(page, app):
    page.set_viewport_size({"width": 360, "height": 740})
    card = page.locator("#models article")
    press(card, "Pause")
    expect(card).to_contain_text("paused")
    theirs = [app.generate("chat", "a", tenant=MARKUP) for _ in range(3)]
    others = app.generate("chat", "b", tenant="bob")
    backlog = row(page, "backlogs", MARKUP)
    expect(backlog.locator("td").nth(2)).to_have_text("3")
    # On a phone, nothing is off to the side.
    assert page.evaluate(
        "[...document.querySelectorAll('html, div[id]')].every(e => e.scrollWidth <= e.clientWidth)"
    )

    press(backlog, "Cancel")
    press(page, "Go back")
    expect(page.locator("#notice")).to_be_empty()
    assert {job.status().state for job in theirs} == {"queued"}
    press(backlog, "Cancel")
    expect(page.get_by_role("dialog")).to_contain_text(f"Cancel 3 jobs that {MARKUP} has waiting for chat?")
    late = app.generate("chat", "c", tenant=MARKUP)
    press(page, "Cancel jobs")
    expect(page.locator("#notice")).to_have_text("Cancelled 3 jobs.")
    assert {job.status().state for job in theirs} == {"cancelled"}

    press(card, "Resume")
    assert [job.result(PATIENCE).text for job in (others, late)] == [" b", " c"]
    assert (page.page_errors(), page.locator("main img, dialog img").count()) == ([], 0)


def test_an_operator_replays_a_failed_job(page, app):
    failed = app.generate("chat", "break", tenant="replayer")
    with pytest.raises(JobFailed):
        failed.result(PATIENCE)
    press(row(page, "failed", failed.id), "Replay")
    expect(page.locator("#notice")).to_contain_text("runs again as")
    new_id = page.locator("#notice").text_content().split()[-1].rstrip(".")
    assert new_id != failed.id
    assert app.job(new_id).status().tenant == "replayer"


def test_an_operator_stops_a_bulk_run_and_a_batch(page, app, openai, paused, tmp_path):
    batch = start(openai, [chat_line("a", "hi")])
    with ThreadPoolExecutor() as threads:
        run = threads.submit(app.run, ["a", "b"], tmp_path / "night.jsonl", model="chat", task="embed")
        eventually(lambda: len({job.run for job in app.jobs(state="queued").jobs}) == 2)
        press(row(page, "work", "night.jsonl"), "Cancel")
        press(page, "Stop run")
        with pytest.raises(JobCancelled):
            run.result(PATIENCE)
    expect(row(page, "work", "night.jsonl")).to_contain_text("stopped")

    by_filter = app.cancel_jobs(model="chat")
    assert by_filter.cancelled == 0
    assert "tasks of batches are left alone (1)" in by_filter.notes[0]
    press(row(page, "work", batch.id), "Cancel")
    press(page, "Cancel batch")
    assert ended(openai, batch).status == "cancelled"
    expect(row(page, "work", batch.id).locator("td")).to_contain_text(["cancelled", "0 of 1", "0"])


def posts_of(page):
    """A list that grows by the body of each action that the page sends."""
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.post_data_json))
    return posts


# For a section's first button: clicks the one that takes its place.
CLICK_ITS_SUCCESSOR = """(button, count) => {
  const place = button.closest("div[id]"), meaning = (e) => e.dataset.action + e.dataset.about;
  const observer = new MutationObserver(() => {
    const there = place.querySelector("button");
    if (meaning(there) === meaning(button)) return;
    observer.disconnect();
    // A slow double click comes after the new button has settled, and a second tap before.
    setTimeout(() => {
      there.dispatchEvent(new MouseEvent("click", { bubbles: true, detail: count }));
      document.title = "clicked again";
    }, count === 2 ? 800 : 0);
  });
  document.title = "";
  observer.observe(document.querySelector("main"), { childList: true, subtree: true });
}"""


@pytest.mark.parametrize("count", [1, 2], ids=["two taps", "a double click"])
def test_two_clicks_act_once_on_what_was_clicked(page, app, count):
    def click_twice(button):
        button.evaluate(CLICK_ITS_SUCCESSOR, count)
        button.click()
        expect(page).to_have_title("clicked again")

    for _ in range(2):
        with pytest.raises(JobFailed):
            (newest := app.generate("chat", "break")).result(PATIENCE)
    page.reload()
    posts = posts_of(page)
    click_twice(row(page, "failed", newest.id).get_by_role("button"))
    click_twice(page.get_by_role("button", name="Pause"))
    press(page, "Resume")
    expect(page.locator("#notice")).to_have_text("chat is resumed.")
    pause, resume = {"name": "chat", "paused": True}, {"name": "chat", "paused": False}
    assert posts == [{"id": newest.id}, pause, resume, {"name": "chat"}]


@pytest.mark.parametrize("hold", ["drained", "its consumer was cancelled"])
def test_resume_says_what_still_holds_the_model(page, stack, paused, hold):
    [worker] = survey(stack.redis_url)["chat"].workers

    def set_held(is_held):
        with plain_app(stack.redis_url) as celery:
            if hold == "drained":
                in_session(stack.redis_url, lambda session: session.set_paused(worker.name, is_held))
            else:
                (celery.control.cancel_consumer if is_held else celery.control.add_consumer)("stokehold.chat")
        eventually(lambda: (survey(stack.redis_url)["chat"].workers[0].state == "paused") == is_held)

    set_held(True)
    try:
        page.reload()
        press(page, "Resume")
        expect(page.locator("#notice")).to_contain_text(f"still wait: worker {worker.name} is paused ({hold}")
        expect(page.locator("#models .pill")).to_have_text("worker paused")
    finally:
        set_held(False)


def ask_to_cancel_a_run(page, stack, name):
    run = RunProgress(id=name, name=name, model="chat", tenant="default", started_at=1)
    in_session(stack.redis_url, lambda session: session.report_run(run))
    page.reload()
    press(row(page, "work", name), "Cancel")
    expect(page.get_by_role("dialog")).to_be_visible()
    finished = run.model_copy(update={"state": "finished"})
    in_session(stack.redis_url, lambda session: session.report_run(finished))


def test_cancelling_a_run_that_has_finished_meanwhile_says_so(page, stack):
    ask_to_cancel_a_run(page, stack, "quick.jsonl")
    press(page, "Stop run")
    expect(page.locator("#notice")).to_have_text("The run quick.jsonl had already ended.")


def test_a_key_that_stops_working_closes_an_open_question(page, stack):
    ask_to_cancel_a_run(page, stack, "asked.jsonl")
    posts = posts_of(page)
    page.evaluate("sessionStorage.setItem('stokehold-key', 'revoked')")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(page.get_by_role("dialog")).to_be_hidden()
    sign_in(page, "operator")
    expect(page.get_by_role("status")).to_have_text("Live")
    assert posts == []


def test_an_action_that_gets_no_answer_says_that_it_may_still_take_effect(page, stack, paused):
    page.clock.install()
    page.reload()
    resume = page.get_by_role("button", name="Resume")
    expect(resume).to_be_enabled()
    with frozen(stack.redis_pid):
        resume.click()
        expect(page.locator("#notice")).to_have_text("Working…")
        page.clock.fast_forward(8000)
        expect(page.locator("#notice")).to_contain_text(
            "did not answer. That may still take effect", timeout=5000
        )
    expect(page.get_by_role("status")).to_have_text("Live")


@pytest.mark.parametrize("path", ACTIONS)
def test_an_action_needs_an_operators_key_that_no_browser_sends_by_itself(stack, path):
    post = partial(httpx.post, stack.gateway.url + path, json=ACTIONS[path])
    replies = [post(), post(auth=("", "operator")), post(headers={"Authorization": "Bearer tenant-0"})]
    assert [reply.status_code for reply in replies] == [401, 401, 403]


@pytest.fixture
def other_site(tmp_path):
    (tmp_path / "index.html").write_text(
        "<link rel=icon href=data:,><form method=post enctype=text/plain><input></form>"
    )
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def statuses_of_posts_from(tab, site, gateway_url):
    """What the gateway answers when that site's page posts each action, by a script and then by a form."""
    statuses = []
    tab.goto(site)
    for path, body in (ACTIONS | {"/v1/jobs/cancel": {"model": "chat"}}).items():
        options = {"method": "POST", "mode": "no-cors", "credentials": "include", "body": json.dumps(body)}
        session = tab.context.new_cdp_session(tab)  # the page itself may not see these answers
        session.on("Network.responseReceivedExtraInfo", lambda event: statuses.append(event["statusCode"]))
        session.send("Network.enable")
        expected = len(statuses) + 1
        tab.evaluate("([url, options]) => fetch(url, options).catch(() => {})", [gateway_url + path, options])
        eventually(lambda expected=expected: tab.evaluate("true") and len(statuses) >= expected)
        session.detach()
    with tab.expect_navigation() as navigation:
        tab.evaluate(
            "url => { const [form] = document.forms; form.action = url; form.submit() }",
            f"{gateway_url}/v1/client/set_paused",
        )
    return {*statuses, navigation.value.status}


def test_another_site_cannot_act_through_a_signed_in_browser(page, app, stack, other_site, paused):
    job = app.generate("chat", "a")
    assert statuses_of_posts_from(page, other_site, stack.gateway.url) <= {401, 403}
    assert job.status().state == "queued"


def test_nor_on_a_gateway_with_no_keys_that_lets_that_site_submit(browser, start_gateway, client, other_site):
    gateway = start_gateway(tables={"gateway": {"allow_origins": [other_site]}}, chat=fake_model())
    job = client.generate("chat", "a")
    with browser.new_page() as tab:
        assert statuses_of_posts_from(tab, other_site, gateway.url) == {403}
        assert job.status().state == "queued"
        tab.goto(f"{gateway.url}/fleet")
        press(row(tab, "backlogs", "default"), "Cancel")
        press(tab, "Cancel jobs")
        expect(tab.locator("#notice")).to_have_text("Cancelled 1 job.")
