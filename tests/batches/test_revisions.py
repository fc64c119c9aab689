"""A batch holds one revision's answers, also when its model is replaced while it runs."""

import pytest

from tests.batches.support import ended, line, once, records, sdk, start
from tests.supervisor.live import apply
from tests.supervisor.processes import worker_process
from tests.support import eventually, fake_model

ROWS = 200
LINES = [line(f"r{n}", "/v1/completions", model="prod", prompt=f"row {n}") for n in range(ROWS - 1)]
LINES.append(line("last", "/v1/completions", model="prod", prompt="held back"))


@pytest.fixture
def begun(supervise, start_gateway, tmp_path):
    """A batch that revision "one" has begun and cannot finish."""
    (tmp_path / "gate").touch()
    old = fake_model(
        {"revision": "one", "wait_on": "held", "fault_folder": tmp_path}, aliases=["prod"], lease_seconds=3
    )
    supervisor, gateway = supervise(chat=old), start_gateway()
    with sdk(gateway) as openai:
        batch = start(openai, LINES, "/v1/completions")
        yield supervisor, gateway, openai, once(openai, batch, lambda seen: seen.request_counts.completed)


def revisions_in(openai, batch):
    batch = ended(openai, batch)
    bodies = [record["response"]["body"] for record in records(openai, batch.output_file_id).values()]
    assert (batch.status, batch.request_counts.completed, len(bodies)) == ("completed", ROWS, ROWS)
    assert batch.usage.input_tokens == 2 * ROWS
    return {body["system_fingerprint"] for body in bodies}


@pytest.mark.parametrize("name", ["chat", "next"], ids=["a roll", "its alias moves"])
def test_a_batch_starts_again_on_the_model_that_replaces_its_own(begun, name):
    supervisor, gateway, openai, batch = begun
    apply(supervisor, **{name: fake_model({"revision": "two"}, aliases=["prod"])})
    assert revisions_in(openai, batch) == {"two"}
    assert gateway.log().count("starts again") == 1


@pytest.mark.slow
def test_it_waits_while_two_revisions_serve_and_keeps_its_answers_if_the_old_one_stays(
    begun, supervise, tmp_path
):
    supervisor, gateway, openai, batch = begun
    with supervise(chat=fake_model({"revision": "two"}, aliases=["prod"])):
        stalled = worker_process(supervisor, "chat")
        stalled.suspend()  # so its rows pass to the other worker when its lease lapses
        eventually(lambda: "waits for the workers of chat" in gateway.log())
        stalled.resume()
    (tmp_path / "gate").unlink()
    assert revisions_in(openai, batch) == {"one"}
    assert "starts again" not in gateway.log()
