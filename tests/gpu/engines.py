"""A random model, prompts for it, and its engine in a process of its own, so that two can load at once."""

import asyncio
import itertools
import logging
import random

import orjson

from stokehold_core.jobs.requests import GenerateRequest
from stokehold_core.jobs.status import PRIORITY_STEPS
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import Context
from stokehold_worker.tasks.answers import answer_alone
from tests.vllm import tiny_models

PATIENCE = 500
VOCABULARY = 32_000


def random_model(folder, model_type, **shape):
    import torch
    import transformers

    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), VOCABULARY)])
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, eos_token_id=1, **shape)
    torch.manual_seed(0)
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def prompts(seed, system, document, own, documents=4, each=48):
    """Random token ids: a system message, then one of some documents, then each prompt's own."""
    draw = random.Random(seed)

    def tokens(count):
        return draw.choices(range(300, VOCABULARY), k=count)

    above = tokens(system)
    return [stem + tokens(own) for _ in range(documents) for stem in each * [above + tokens(document)]]


class Engine:
    def __init__(self, table):
        logging.basicConfig()
        logging.getLogger("stokehold_worker").setLevel(logging.INFO)  # which says why a fast path is off
        self._loop, self._ids = asyncio.new_event_loop(), map(str, itertools.count())
        self._engine = self._loop.run_until_complete(start_engine(ModelSettings(name="test", **table)))

    def generate(self, requests):
        """All at once, as bulk work. Each is a prompt and its parameters."""

        async def all_of_them():
            parsed = [GenerateRequest.parse(*request) for request in requests]
            contexts = [Context(next(self._ids), PRIORITY_STEPS["bulk"]) for _ in parsed]
            return await asyncio.gather(*map(self._engine.generate, parsed, contexts))

        return self._loop.run_until_complete(all_of_them())

    def on_both_paths(self, inputs, params, compared):
        """The packed path's results, and the ordinary path's for some. The two run at the same time."""

        async def both():
            requests = [GenerateRequest.parse(inputs[index], params) for index in compared]
            return await asyncio.gather(
                self._engine.in_one_pass(inputs, requests[0].params, Context("packed")),
                *(answer_alone(self._engine, request, Context(next(self._ids))) for request in requests),
            )

        assert self._engine.info.packed, "the packed path is off; the log above says why"
        packed, *ordinary = self._loop.run_until_complete(both())
        return orjson.loads(orjson.dumps(list(packed))), [fields for fields, _ in ordinary]

    def counts(self):
        """How often each way to decode faster has been used, and how many requests were preempted."""
        from vllm.v1.metrics.reader import get_metrics_snapshot

        [counts] = self._loop.run_until_complete(self._engine._llm.collective_rpc("decode_counts"))
        [preempted] = [one.value for one in get_metrics_snapshot() if one.name == "vllm:num_preemptions"]
        return counts | {"preempted": preempted}
