"""Runs every check. One that fails does not hide those after it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from stokehold_cli.doctor import Finding
from stokehold_cli.doctor.redis import check_redis
from stokehold_core import extras
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet, load_fleet
from stokehold_core.settings.model import ModelSettings


def check_all(
    source: str | None, only: Sequence[str], redis_url: str | None, data_dir: Path | None
) -> Iterator[Finding]:
    yield from check_redis(redis_url, data_dir)
    fleet, models = None, []
    if source is not None:
        try:
            fleet = load_fleet(source)
            models = fleet.chosen(only)
            yield Finding("ok", "fleet", f"{source} is valid")
        except InvalidRequest as error:
            yield Finding("problem", "fleet", str(error))
    if hint := extras.missing("worker"):
        yield Finding("problem" if models else "warning", "workers", f"none can run here, since {hint}")
    else:
        yield from _check_workers(fleet, models)


def _check_workers(fleet: Fleet | None, models: list[ModelSettings]) -> Iterator[Finding]:
    from stokehold_cli.doctor.fleet import check_keys, check_models
    from stokehold_cli.doctor.machine import check_gpus, check_vllm
    from stokehold_worker.supervisor.layout import gpus

    installed = visible = gpus.installed_gpus()
    try:
        visible = gpus.visible_gpus(installed, os.environ)
    except InvalidRequest as error:
        yield Finding("problem", "GPUs", f"{error}: correct the variable")
    yield from check_gpus(visible, installed)
    if models and all(model.backend != "vllm" for model in models):
        vllm = Finding("ok", "vLLM", "not checked, since no model runs on it")
    else:
        vllm = check_vllm(visible)
    yield vllm
    yield from check_models(models, visible, has_vllm=vllm.level != "problem")
    if fleet:
        yield from check_keys(fleet)
