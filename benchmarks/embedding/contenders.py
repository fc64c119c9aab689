"""The contenders. `prepare` is off the clock; `run` turns its Parquet file into a folder of outputs."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from filelock import FileLock

from benchmarks.embedding.data import vector_table
from benchmarks.support.common import running_fleet
from stokehold import Client
from stokehold_worker.engine.vllm.starting import environment

FLEET_MODEL = "model"
_CURATOR_CHUNK = 8192
_QUICK_PARQUET = {"compression": "none", "use_dictionary": False, "write_statistics": False}


class Fleet:
    def __init__(self, model: Path, engine: dict[str, Any], settings: dict[str, Any]) -> None:
        self._stack = ExitStack()
        table = {"model": str(model), "engine": {"runner": "pooling"} | engine} | settings
        self._supervisor = self._stack.enter_context(running_fleet({FLEET_MODEL: table}))
        self._client = Client(self._supervisor.redis_url)

    def redis_url(self) -> str:
        return self._supervisor.redis_url

    def prepare(self, source: Path) -> None:
        self._source = source

    def run(self, target: Path) -> None:
        task = "score" if "query" in pq.read_schema(self._source).names else "embed"
        params = {"truncate_prompt_tokens": -1}
        self._client.run(self._source, target, model=FLEET_MODEL, task=task, params=params)

    def notes(self) -> list[str]:
        """What the worker has logged about its path and its tokeniser."""
        about_paths = r'[^\n"]*(?:packed path|ordinary path|tokenised|reads the pairs)[^\n"]*'
        return re.findall(about_paths, self._supervisor.log())


class Vllm:
    """`LLM.embed` as NeMo Curator drives it: token ids in chunks, with the next chunk prepared meanwhile.

    Pairs go to `LLM.score`, which takes only text.
    """

    def __init__(self, model: Path, engine: dict[str, Any]) -> None:
        os.environ.setdefault("VLLM_PLUGINS", "")  # some take many seconds to load
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        # Or vLLM's engine now and then overwrites a large step's outputs while they are being sent.
        os.environ.setdefault("VLLM_MSGPACK_ZERO_COPY_THRESHOLD", "65536")
        from vllm import LLM
        from vllm.platforms import current_platform

        if current_platform.is_cpu():
            environment.on_cpu()

        load = partial(LLM, str(model), **{"runner": "pooling", "disable_log_stats": True} | engine)
        compiled, first = model.with_suffix(".compiled"), None
        with FileLock(model.with_suffix(".lock")):  # one engine compiles, and the others read its cache
            if not compiled.exists():
                first = load()
                compiled.touch()
        self._llm = first or load()
        self._tokenizer = self._llm.get_tokenizer()
        self._cut = {"truncation": True, "max_length": engine["max_model_len"]}

    def prepare(self, source: Path) -> None:
        """The first chunk is free: in a long run, all tokenising hides behind the engine."""
        self._chunks = pq.ParquetFile(source).iter_batches(_CURATOR_CHUNK)
        self._first = self._next_chunk()

    def run(self, target: Path) -> None:
        def write(outputs: list[Any], part: int) -> None:
            vectors = np.stack([output.outputs.data.float().numpy() for output in outputs])
            pq.write_table(vector_table(vectors), target / f"{part:05}.parquet", **_QUICK_PARQUET)

        def write_scores(outputs: list[Any], part: int) -> None:
            scores = np.array([[output.outputs.score] for output in outputs], np.float32)
            pq.write_table(vector_table(scores), target / f"{part:05}.parquet", **_QUICK_PARQUET)

        chunk, writes = self._first, []
        with ThreadPoolExecutor(2) as threads:
            while chunk:
                ahead = threads.submit(self._next_chunk)
                if isinstance(chunk, dict):
                    pairs = chunk["query"], chunk["document"]
                    outputs = self._llm.score(*pairs, use_tqdm=False, tokenization_kwargs=dict(self._cut))
                    writes.append(threads.submit(write_scores, outputs, len(writes)))
                else:
                    # `LLM.embed` is this call, and then a copy of each vector into Python floats.
                    outputs = self._llm.encode(chunk, pooling_task="embed", use_tqdm=False)
                    writes.append(threads.submit(write, outputs, len(writes)))
                chunk = ahead.result()
            for written in writes:
                written.result()

    def _next_chunk(self) -> Any:
        if (rows := next(self._chunks, None)) is None:
            return None
        if "query" in rows.column_names:
            return rows.to_pydict()
        encoded = self._tokenizer(rows["text"].to_pylist(), return_attention_mask=False, **self._cut)
        return [{"prompt_token_ids": ids} for ids in encoded["input_ids"]]


class CrossEncoder:
    """sentence-transformers. Scores stay on the GPU until the end, so tokenising overlaps its work."""

    def __init__(self, model: Path, engine: dict[str, Any]) -> None:
        import sentence_transformers

        self._model = sentence_transformers.CrossEncoder(
            str(model), max_length=engine["max_model_len"], model_kwargs={"dtype": engine["dtype"]}
        )

    def prepare(self, source: Path) -> None:
        self._source = source

    def run(self, target: Path, batch_size: int) -> None:
        rows = pq.read_table(self._source).to_pydict()
        pairs = list(zip(rows["query"], rows["document"], strict=True))
        scores = self._model.predict(pairs, batch_size=batch_size, convert_to_tensor=True)
        table = vector_table(scores.float().cpu().numpy().reshape(-1, 1))
        pq.write_table(table, target / "00000.parquet", **_QUICK_PARQUET)
