"""How well a generate run feeds its engine, measured with no GPU.

The work is that of generation.py. vLLM's tokenizer, scheduler and prefix cache are real, and a sleep
stands in for the model. An engine that is kept waiting takes more steps for the same tokens.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from benchmarks.bulk.comparison import Comparison, add_arguments
from benchmarks.support.common import Report

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN_BYTES = 256  # in the KV cache of SHAPE
SHAPE = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
ENGINE = {
    "worker_cls": "benchmarks.bulk.paced_worker.PacedWorker",
    # As on one GPU. By its short name, LLM() on a CPU would swap it for one with another process.
    "distributed_executor_backend": "vllm.v1.executor.uniproc_executor.UniProcExecutor",
    "load_format": "dummy",
    "dtype": "float32",
    "enforce_eager": True,
    "max_num_seqs": 448,
    "max_num_batched_tokens": 8192,
    "max_model_len": 4096,
    "block_size": 32,
}
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def write_model(folder: Path) -> str:
    from transformers import AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = SHAPE | {"vocab_size": len(tokenizer), "intermediate_size": 64, "max_position_embeddings": 4096}
    LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    add = parser.add_argument
    add("--cached-tokens", type=int, default=393_216, help="by default, what 48 GiB hold of the 8B shape")
    add("--fleet-engine", type=json.loads, default={}, help="more engine arguments for the fleet alone")
    add("--slowdown", type=float, default=1, help="longer steps, to make up for slow or busy cores")
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT, SLOWDOWN=str(args.slowdown))
    engine = ENGINE | {"kv_cache_memory_bytes": args.cached_tokens * TOKEN_BYTES}
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(write_model(Path(scratch, "model")), args, Path(scratch))
        with comparison.loaded(engine, {"gpus": [], "engine": args.fleet_engine}):
            comparison.measure(Report(args.output))


if __name__ == "__main__":
    main()
