"""Which engines get fast decoding, and what its check at start lets pass."""

import asyncio
import logging
from types import SimpleNamespace

import pytest

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.speedups import speedups
from tests.vllm import tiny_models

pytestmark = pytest.mark.vllm
decode = pytest.importorskip("stokehold_worker.engine.vllm.decode")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    from vllm.config import ModelConfig

    return ModelConfig(str(tiny_models.base_model(tmp_path_factory.mktemp("model"))), dtype="float32")


@pytest.fixture
def filled_in(config, monkeypatch, caplog):
    """The arguments of an engine on a GPU."""
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from stokehold_worker.engine.vllm.starting.arguments import parse

    monkeypatch.setattr(decode.coverage, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    caplog.set_level(logging.INFO, decode.__name__)

    def filled_in(engine, **settings):
        arguments = parse(make_arg_parser(FlexibleArgumentParser()), engine)
        decode.fill_in(arguments, ModelSettings(name="chat", model="it", **settings), config)
        return arguments

    return filled_in


def test_a_plain_generator_gets_it_with_a_graph_for_its_whole_batch(filled_in):
    arguments = filled_in({"max_num_seqs": 1000})
    assert arguments.worker_cls.endswith("DecodeWorker")
    assert max(arguments.cudagraph_capture_sizes) == 1024


@pytest.mark.parametrize(("width", "packed", "in_a_step"), [(1024, 4, 2), (2048, 2, 2), (4096, 2, 1)])
def test_a_narrower_model_gets_larger_batches(filled_in, config, monkeypatch, width, packed, in_a_step):
    monkeypatch.setattr(decode, "_batch_limits", lambda arguments: (8192, 1024))
    monkeypatch.setattr(type(config), "get_hidden_size", lambda config: width)
    arguments = filled_in({})
    assert arguments.max_num_batched_tokens == 8192 * packed
    assert arguments.max_num_scheduled_tokens == 8192 * in_a_step


@pytest.mark.parametrize("context", [12_000, 40_000])
def test_a_step_holds_the_longest_prompt_where_none_is_split(filled_in, config, monkeypatch, context):
    monkeypatch.setattr(decode, "_batch_limits", lambda arguments: (4096, 1024))
    monkeypatch.setattr(config, "max_model_len", context)
    arguments = filled_in({"enable_chunked_prefill": False})
    assert arguments.max_num_batched_tokens >= arguments.max_num_scheduled_tokens == context


def test_the_operators_own_sizes_win(filled_in):
    own = {"max_num_batched_tokens": 4096, "compilation_config": {"max_cudagraph_capture_size": 64}}
    arguments = filled_in({"max_num_seqs": 1000} | own)
    assert (arguments.max_num_batched_tokens, arguments.cudagraph_capture_sizes) == (4096, None)


@pytest.mark.parametrize(
    ("engine", "settings", "reason"),
    [
        ({}, {"fast_decode": False}, "fast_decode is off"),
        ({"enable_lora": True}, {}, "it has LoRA adapters"),
        ({"tensor_parallel_size": 2}, {}, "it spans several GPUs"),
        ({"distributed_executor_backend": "mp"}, {}, "its model runs in another process"),
        ({"max_num_seqs": 8}, {}, "its batch or its context is too small"),
    ],
)
def test_any_other_engine_is_stock_and_the_log_says_why(filled_in, caplog, engine, settings, reason):
    arguments = filled_in(engine, **settings)
    assert (arguments.worker_cls, arguments.scheduler_cls) == ("auto", None)
    assert f"chat decodes as stock vLLM does, as {reason}" in caplog.text


def test_after_a_failed_start_the_next_is_stock(filled_in, monkeypatch):
    monkeypatch.setattr(speedups, "withheld", ["fast decoding"])
    assert filled_in({}).worker_cls == "auto"


class Llm:
    """Its answers' logprobs are off by `always`, and by `in_a_crowd` more when many run together."""

    def __init__(self, always, in_a_crowd, bursts=5):
        self.bursts = bursts
        self._always, self._in_a_crowd, self._running = always, in_a_crowd, 0
        self.vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(worker_cls=decode._WORKER))
        self.model_config = SimpleNamespace(get_vocab_size=lambda: 100)
        self.output_processor = SimpleNamespace(process_outputs=None, request_states={})

    async def collective_rpc(self, method, args=()):
        if method == "decode_counts":
            return [{"bursts": self.bursts, "sharing": 0}]
        return [{"bursts": None, "sharing": "its prefix cache is off"}]

    async def generate(self, prompt, sampling, name):
        self._running += 1
        await asyncio.sleep(0)
        off = self._always + (self._in_a_crowd if self._running > 3 else 0)
        await asyncio.sleep(0)
        self._running -= 1
        ids, count = prompt["prompt_token_ids"], sampling.max_tokens
        answer = SimpleNamespace(token_ids=count * [7], logprobs=count * [{7: SimpleNamespace(logprob=-off)}])
        steps = [{token: SimpleNamespace(logprob=0)} for token in ids]
        yield SimpleNamespace(prompt_token_ids=ids, prompt_logprobs=steps, outputs=[answer])


@pytest.mark.parametrize(("always", "in_a_crowd"), [(0, 0.05), (0.2, 0.1)])
async def test_the_check_allows_rounding_and_the_log_says_what_is_in_use(caplog, always, in_a_crowd):
    caplog.set_level(logging.INFO, decode.__name__)
    await decode.attach(Llm(always, in_a_crowd), ModelSettings(name="chat", model="it"))
    assert caplog.messages == [
        "chat takes several decode steps a pass",
        "chat never attends to a shared prefix once, as its prefix cache is off",
    ]


async def test_a_check_that_met_no_burst_says_so(caplog):
    caplog.set_level(logging.INFO, decode.__name__)
    await decode.attach(Llm(0, 0, bursts=0), ModelSettings(name="chat", model="it"))
    assert "chat gave the check at start no chance to try bursts" in caplog.messages


async def test_a_difference_fails_the_start_but_not_for_good():
    with pytest.raises(StartFailure, match=r"logprobs are off by 0\.5") as failure:
        await decode.attach(Llm(0.02, 0.48), ModelSettings(name="chat", model="it"))
    assert not failure.value.fatal
