"""The fake engine's two tasks on a stock Celery worker, with the settings that Celery advises for safety."""

import itertools
import secrets
import time
from typing import Any

from celery import Celery

app = Celery("stock")
app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_prefetch_multiplier=1)


@app.task(name="stokehold.generate")
def generate(input: str, params: dict[str, Any]) -> dict[str, Any]:
    time.sleep(0.05 * params["max_tokens"])
    signature, words = secrets.token_hex(4), itertools.cycle(input.split())
    return {"text": "".join(f" {next(words)}~{signature}" for _ in range(params["max_tokens"]))}


@app.task(name="stokehold.pool")
def pool(input: Any, task: str) -> dict[str, Any]:
    return {"data": input}
