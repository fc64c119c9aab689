"""Defaults for vLLM's environment variables. A value that the operator sets always wins."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from stokehold_core.jobs.limits import MAX_STOP_STRINGS
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm import loopback
from stokehold_worker.engine.vllm.source import Source

_EVERYWHERE = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork of a process with threads can hang
    # vLLM tracks only a message's last frame, and reuses the first frame's buffer too early if that last
    # one is small enough for ZeroMQ to copy.
    "VLLM_MSGPACK_ZERO_COPY_THRESHOLD": "65536",
    "VLLM_MAX_STOP_STRINGS": str(MAX_STOP_STRINGS),  # vLLM 0.36 takes only four by itself
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
    "NO_ALBUMENTATIONS_UPDATE": "1",  # TerraTorch would look for a newer release on import
}
_ON_CPU = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine's process runs the model itself
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every engine on the machine takes the same cores
}
# An engine's processes talk to each other with no key.
_ON_ONE_MACHINE = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_FOR_OTHER_MACHINES = (
    "data_parallel_address", "data_parallel_rank", "data_parallel_size_local", "ec_transfer_config",
    "kv_transfer_config", "master_addr", "weight_transfer_config",
)  # fmt: skip


def before_import(model: ModelSettings, source: Source) -> None:
    os.environ.update(model.env)
    _default(_EVERYWHERE)
    if sys.platform == "linux" and not _spans_machines(model.engine):
        _default(_ON_ONE_MACHINE)
    if (chosen := os.environ.get("VLLM_PLUGINS")) is not None:
        os.environ["VLLM_PLUGINS"] = f"{chosen},{loopback.NAME}"
    # vLLM loads every installed plugin in each of its processes, and TerraTorch's take many seconds.
    plugins = [point.name for point in _installed_plugins()]
    others = [name for name in plugins if not name.startswith("terratorch")]
    if others != plugins and "terratorch" not in f"{source.config} {model.engine}".lower():
        _default({"VLLM_PLUGINS": ",".join(others)})


def _spans_machines(engine: Mapping[str, Any]) -> bool:
    backends = {engine.get("distributed_executor_backend"), engine.get("data_parallel_backend")}
    return bool(backends & {"ray", "external_launcher"}) or any(
        name in engine for name in _FOR_OTHER_MACHINES
    )


def on_cpu() -> None:
    _default(_ON_CPU)


def without_compiler() -> None:
    """Even an eager engine compiles its sampler. On a CPU that needs g++, and only slows the start."""
    _default({"TORCHDYNAMO_DISABLE": "1"})


@contextmanager
def log_levels_kept() -> Iterator[None]:
    """A library that vLLM imports sets the root logger to ERROR, which would silence the worker."""
    root = logging.getLogger()
    owners: list[logging.Logger | logging.Handler] = [root, *root.handlers]
    levels = [owner.level for owner in owners]
    try:
        yield
    finally:
        for owner, level in zip(owners, levels, strict=True):
            owner.setLevel(level)


def _installed_plugins() -> list[EntryPoint]:
    points = entry_points()
    # vLLM loads endpoint plugins only when they are named, and a worker has no use for them.
    groups = [group for group in points.groups if group.startswith("vllm.") and "endpoint" not in group]
    return [point for group in groups for point in points.select(group=group)]


def _default(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
