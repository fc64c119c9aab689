"""Connections that break at the worst moment."""

import pytest
from celery import chain, chord

from stokehold import Client, generate_signature
from stokehold.local import survey
from tests.faults.helpers import LEASE, answer, kill_with_its_workers, read, restarts, words
from tests.support import PATIENCE, eventually, plain_app, runs

PUSH = b"\r\nLPUSH\r\n"  # only a canvas sends one: all else goes through scripts


def test_a_submit_whose_reply_is_lost_makes_one_job(register, model, relay, redis_server):
    register(chat=model())
    lost = relay.lose("reply", b"accepted")
    with Client(relay.url) as client:
        job = client.generate("chat", "once")
        assert lost.is_set()
        assert job.status().state == "queued"
    assert survey(redis_server.url)["chat"].waiting == 1


def test_a_cancel_whose_reply_is_lost_still_says_that_it_won(register, model, relay):
    register(chat=model())
    with Client(relay.url) as client:
        client.generate("chat", "loads the script").cancel()
        job = client.generate("chat", "unwanted")
        lost = relay.lose("reply", b":1\r\n")
        assert job.cancel() is True
        assert lost.is_set()
        assert job.cancel() is False


def test_a_worker_loses_nothing_and_runs_nothing_twice_when_a_command_or_its_reply_is_lost(
    supervise_at, model, client, relay, redis_server, run_log
):
    supervise_at(relay.url, chat=model({"token_seconds": 0.01}, lease_seconds=600))
    answer(client.generate("chat", "loads the scripts", stream=True))
    claim, deltas, outcome = b"one two three", b'" two~', b'"SUCCESS"'
    losses = [("reply", claim)] + [
        (what, sent) for what in ("command", "reply to") for sent in (deltas, outcome)
    ]
    for loss in losses:
        lost = relay.lose(*loss)
        job = client.generate("chat", "one two three", stream=True)

        assert read(job.stream(timeout=PATIENCE)) == (job.result().text, 0), loss
        assert answer(job) == "one two three"
        assert lost.wait(PATIENCE)
        assert len(runs(run_log, job.id)) == 1, loss
    assert survey(redis_server.url)["chat"].totals["succeeded"] == 1 + len(losses)
    assert restarts(redis_server.url) == 0


@pytest.mark.parametrize("missed", [b'" two~', b'["end"'])
def test_a_client_that_misses_a_notification_still_reads_the_whole_stream(missed, supervise, model, relay):
    supervise(chat=model({"token_seconds": 0.01}))
    with Client(relay.url) as client:
        answer(client.generate("chat", "subscribes"))
        lost = relay.lose("reply", missed)
        job = client.generate("chat", "one two three", stream=True)

        assert read(job.stream(timeout=PATIENCE)) == (job.result().text, 0)
        assert lost.is_set()


def test_a_stream_is_whole_when_its_result_was_read_before_its_last_deltas_came(
    supervise, model, client, relay, gate
):
    supervise(chat=model())
    with Client(relay.url) as deaf:
        job = deaf.generate("chat", "gated one two", stream=True)
        events = job.stream(timeout=PATIENCE)
        first = next(events)
        lost = relay.lose("reply", b'["deltas"', cut=False)
        gate.unlink()
        whole = client.job(job.id).result(PATIENCE).text

        assert lost.wait(PATIENCE)
        assert job.result(timeout=0).text == whole
        assert read([first, *events]) == (whole, 0)


@pytest.mark.parametrize("what", ["command", "reply to"])
@pytest.mark.parametrize("shape", ["chain", "chord"])
def test_a_kill_between_storing_a_result_and_following_it_neither_stalls_nor_repeats_a_canvas(
    shape, what, supervise, supervise_at, model, relay, redis_server, run_log
):
    doomed = supervise_at(relay.url, chat=model(lease_seconds=LEASE))
    sending = relay.lose(what, PUSH, cut=False)
    with plain_app(redis_server.url) as app:
        first, second, last = (
            app.signature(dict(generate_signature("chat", prompt))) for prompt in ("first", "second", "last")
        )
        canvas = chain(first, second, last) if shape == "chain" else chord([first, second], last)
        result = canvas.apply_async()
        assert sending.wait(PATIENCE)
        # A successor that reached Redis is taken at once, and would rightly run again if killed midway.
        stored = (1 if shape == "chain" else 2) + (what == "reply to")
        eventually(lambda: survey(redis_server.url)["chat"].totals["succeeded"] == stored)
        kill_with_its_workers(doomed)
        supervise(chat=model(lease_seconds=LEASE), wait=False)

        assert words(result.get(PATIENCE)) == "last"
    eventually(lambda: (chat := survey(redis_server.url)["chat"]).waiting + chat.running == 0)
    assert len(runs(run_log)) == 3
