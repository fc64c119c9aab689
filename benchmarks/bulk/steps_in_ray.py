"""The three steps in Ray Data, with its checkpoints on, through the gateway. benchmarks.bulk.steps runs it.

python -m benchmarks.bulk.steps_in_ray GATEWAY_URL FOLDER
"""

import asyncio
import os
import sys
from typing import Any

import aiohttp
import pyarrow as pa
import ray
from ray.data.checkpoint import CheckpointConfig

from benchmarks.bulk.steps_job import STEPS, VERDICT

REQUESTS = 256  # at once, in each task
ADDED = pa.schema({"answer": pa.string(), "verdict": pa.string(), "vector": pa.list_(pa.float32())})


async def answered(rows: list[dict[str, Any]], url: str) -> list[dict[str, Any]]:
    async def post(route: str, step: str, **body: Any) -> Any:
        async with session.post(f"/v1/{route}", json={"model": STEPS[step]["model"], **body}) as reply:
            return await reply.json()

    async def chat(step: str, prompt: str, **params: Any) -> str:
        reply = await post("chat/completions", step, messages=[{"role": "user", "content": prompt}], **params)
        return str(reply["choices"][0]["message"]["content"])

    async def judge(row: dict[str, Any]) -> None:
        row["answer"] = await chat("answer", row["question"])
        row["verdict"] = await chat("verdict", VERDICT.format(**row), labels=STEPS["verdict"]["labels"])

    connector = aiohttp.TCPConnector(limit=REQUESTS)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as session:
        await asyncio.gather(*map(judge, rows))
        if accepted := [row for row in rows if row["verdict"] == "yes"]:
            reply = await post("embeddings", "vector", input=[row["answer"] for row in accepted])
            for row, item in zip(accepted, reply["data"], strict=True):
                row["vector"] = item["embedding"]
    return rows


def three_steps(table: pa.Table, url: str) -> pa.Table:
    return pa.Table.from_pylist(
        asyncio.run(answered(table.to_pylist(), url)), pa.schema([*table.schema, *ADDED])
    )


def main(url: str, folder: str) -> None:
    # A task for each row group of 1,000 rows. By default one takes them all, and a kill loses its work.
    os.environ["RAY_DATA_PARQUET_BIN_PACKING_BYTES"] = "1"
    ray.init(include_dashboard=False, log_to_driver=False, logging_level="ERROR")
    context = ray.data.DataContext.get_current()
    context.checkpoint_config = CheckpointConfig(id_column="id", checkpoint_path=f"{folder}/checkpoint")
    context.enable_progress_bars = False
    rows = ray.data.read_parquet(f"{folder}/in.parquet")
    rows = rows.map_batches(three_steps, batch_format="pyarrow", batch_size=None, fn_args=[url])
    rows.write_parquet(f"{folder}/out")


if __name__ == "__main__":
    main(*sys.argv[1:])
