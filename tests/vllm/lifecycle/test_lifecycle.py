"""A real engine's failed starts and deaths, as the supervisor and a client see them."""

from pathlib import Path

import pytest

from stokehold import Client, InvalidRequest
from stokehold.local import LocalSupervisor, survey
from tests.support import eventually
from tests.vllm import tiny_models
from tests.vllm.conftest import PATIENCE, Warm
from tests.vllm.kills import assert_kill_9_loses_no_job_and_leaves_no_descendant, worker_of

pytestmark = pytest.mark.vllm

HANG_SECONDS = 6
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 2**26}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.base_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def late_start(folder, fleet_redis, tmp_path_factory):
    """A model whose first start fails, with the jobs that were queued before it."""
    tickets = tmp_path_factory.mktemp("tickets")
    (tickets / "one").touch()
    root = Path(__file__).parents[3]
    table = {
        "model": str(folder),
        "gpus": [],
        "drain_seconds": 0,
        "lease_seconds": 5,
        "hang_seconds": HANG_SECONDS,
        "engine": SMALL
        | {
            "worker_extension_cls": "tests.vllm.port_thief.Extension",
            "disable_log_stats": True,
            "enable_lora": True,
        },
        "env": {"PORT_THIEF_TICKETS": str(tickets), "PYTHONPATH": str(root), "CXX": "/no/compiler"},
    }
    supervisor = LocalSupervisor(fleet_redis.url, {"models": {"base": table}}, tmp_path_factory.mktemp("log"))
    with supervisor, Client(fleet_redis.url) as client:
        eventually(lambda: "base" in survey(fleet_redis.url))
        jobs = [client.generate("base", "a", max_tokens=count, ignore_eos=True) for count in (1, 2, 3)]
        supervisor.wait_until_ready()
        yield Warm("base", str(folder), fleet_redis.url, client, supervisor), jobs


@pytest.fixture
def base(late_start):
    return late_start[0]


def test_a_start_that_fails_and_then_succeeds_loses_no_queued_job(base, late_start):
    jobs = late_start[1]
    assert [job.result(PATIENCE).usage.completion_tokens for job in jobs] == [1, 2, 3]
    assert [job.status().attempts for job in jobs] == [1, 1, 1]
    assert base.worker().restarts == 1
    assert "Address already in use" in survey(base.redis_url)["base"].last_start_failure


def test_a_cpu_engine_samples_on_a_machine_with_no_compiler(base):
    [choice] = base.generate("Hi", max_tokens=3, ignore_eos=True, temperature=1, logprobs=1).choices
    assert len(choice.logprobs) == 3


def test_a_model_with_no_chat_template_names_the_setting_and_takes_prompts(base):
    with pytest.raises(InvalidRequest, match=r"chat_template in \[models.base.engine\]"):
        base.generate([{"role": "user", "content": "Hi"}])
    assert base.generate("Hi", max_tokens=1).usage.prompt_tokens == 3


def test_prompt_logprobs_that_would_end_a_cpu_engine_with_lora_are_refused(base):
    with pytest.raises(InvalidRequest, match="lora_target_modules"):
        base.generate("Hi there", max_tokens=1, prompt_logprobs=1)


@pytest.mark.slow
def test_one_long_unstreamed_job_is_not_taken_for_a_hang(base):
    restarts = base.worker().restarts
    pace = base.generate("a", max_tokens=200, ignore_eos=True).engine_seconds / 200
    # Each job is sized by the one before it, until one outlasts the watchdog on this machine.
    tokens, seconds = 200, pace * 200
    while seconds < 1.3 * HANG_SECONDS:
        tokens = int(tokens * 1.5 * HANG_SECONDS / seconds)
        seconds = base.generate("a", max_tokens=tokens, ignore_eos=True).engine_seconds
    assert base.worker().restarts == restarts


@pytest.mark.slow
def test_kill_9_of_a_worker_loses_no_job_and_leaves_no_descendant(base):
    params = {"max_tokens": 300, "allowed_token_ids": list(range(66, 90))}
    assert_kill_9_loses_no_job_and_leaves_no_descendant(base, worker_of(base), "a", params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (
            {"engine": {"max_model_length": 8}},
            "unknown argument 'max_model_length'; did you mean 'max_model_len'",
        ),
        ({"model": "/no/such/model"}, "the folder /no/such/model does not exist"),
        (
            {"engine": SMALL | {"kv_cache_memory_bytes": 2**20, "max_model_len": tiny_models.CONTEXT}},
            "the model does not fit: ValueError: To serve at least one request",
        ),
    ],
    ids=["unknown argument", "missing model", "too big, found in the engine's process"],
)
def test_a_cause_that_cannot_heal_stops_at_once_by_name(folder, supervise, table, cause):
    supervisor = supervise(wait=False, doomed={"model": str(folder), "gpus": []} | table)
    assert supervisor.process.wait(PATIENCE) != 0
    assert cause in survey(supervisor.redis_url)["doomed"].last_start_failure
    assert supervisor.log().count("Initializing a V1 LLM engine") <= 1


@pytest.mark.slow
def test_an_engine_that_is_killed_as_its_start_ends_is_started_again(folder, supervise, client, tmp_path):
    (ticket := tmp_path / "ticket").touch()
    engine = SMALL | {"worker_extension_cls": "tests.vllm.early_death.Extension"}
    env = {"DEATH_TICKET": str(ticket), "PYTHONPATH": str(Path(__file__).parents[3])}
    supervisor = supervise(wait=False, base={"model": str(folder), "gpus": [], "engine": engine, "env": env})
    eventually(lambda: "base" in survey(supervisor.redis_url))
    job = client.generate("base", "a", max_tokens=2, ignore_eos=True)
    assert job.result(PATIENCE).usage.completion_tokens == 2
    assert "vLLM's engine process ended" in survey(supervisor.redis_url)["base"].last_start_failure
