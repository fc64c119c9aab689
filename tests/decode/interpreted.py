"""Runs vLLM's GPU model runner on a CPU, with Triton's interpreter for its kernels, and prints its answers.

usage: python -m tests.decode.interpreted MODEL_FOLDER 'REQUESTS_AS_JSON'
"""

import contextlib
import importlib.metadata
import json
import os
import sys
import time
from unittest import mock

os.environ |= {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}

import torch
from vllm.platforms import current_platform

with mock.patch.object(importlib.metadata, "version", return_value="0"):  # a CPU build turns Triton off
    sys.modules.pop("vllm.triton_utils", None)
    sys.modules.pop("vllm.triton_utils.importing", None)
    importlib.import_module("vllm.triton_utils")

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.worker.cpu_worker import CPUWorker

from stokehold_worker.engine.vllm.decode import stop_strings
from stokehold_worker.engine.vllm.decode.bursts import BurstRunner
from stokehold_worker.engine.vllm.decode.scheduler import BurstScheduler


class Event:
    def __init__(self, **_):
        self.synchronize = lambda: None

    def record(self, stream):
        self.time = time.monotonic()

    def elapsed_time(self, other):
        return 1


class Runner(BurstRunner):
    steps = 0  # that the scheduler has asked for

    def prepare_inputs(self, *args):
        self.steps += 1
        return super().prepare_inputs(*args)

    def warming_up_model(self):
        pass


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        torch.cuda.Event, torch.cuda.stream = Event, contextlib.nullcontext
        tensor = torch.tensor  # a grammar's mask goes through pinned memory, which needs a GPU
        torch.tensor = lambda *args, pin_memory=False, **options: tensor(*args, **options)
        self.model_runner = Runner(self.vllm_config, self.device)


def sampling(regex=None, **params):
    return SamplingParams(
        temperature=0, structured_outputs=regex and StructuredOutputsParams(regex=regex), **params
    )


def main(folder, requests):
    keep = type(current_platform).check_and_update_config

    def scheduling_ahead(config):
        keep(config)
        config.scheduler_config.async_scheduling = True

    with mock.patch.object(type(current_platform), "check_and_update_config", staticmethod(scheduling_ahead)):
        llm = LLM(
            folder,
            dtype="float32",
            enforce_eager=True,
            max_model_len=128,
            max_num_seqs=20,
            max_num_batched_tokens=256,
            block_size=32,
            kv_cache_memory_bytes=2**23,
            worker_cls=f"{__name__}.Worker",
            scheduler_cls=BurstScheduler,
            distributed_executor_backend="vllm.v1.executor.uniproc_executor.UniProcExecutor",
        )
    stop_strings.check_after_each_token(llm.llm_engine.output_processor)
    prompts, params = zip(*json.loads(requests), strict=True)
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [sampling(**own) for own in params],
        use_tqdm=False,
    )
    answers = [
        {
            "ids": list(answer.token_ids),
            "text": answer.text,
            "stop": answer.stop_reason,
            "logprobs": [{id: entry.logprob for id, entry in step.items()} for step in answer.logprobs or ()],
        }
        for answer in (output.outputs[0] for output in outputs)
    ]
    [steps] = llm.collective_rpc(lambda worker: worker.model_runner.steps)
    print(json.dumps({"steps": steps, "answers": answers}))


if __name__ == "__main__":
    main(*sys.argv[1:])
