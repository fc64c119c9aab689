"""Finds a model's files and names their version, before the slow import of vLLM."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, Self

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.vllm.starting.failures import causes

logger = logging.getLogger(__name__)

# The engine arguments that change what a model answers, and not only how fast, or how much it takes.
DECIDING_ARGUMENTS = (
    # The network:
    "config_format", "convert", "disable_sliding_window", "hf_config_path", "hf_overrides", "code_revision",
    "lora_target_modules", "model_class_overrides", "model_impl", "runner",
    # Its precision:
    "dtype", "kv_cache_dtype", "lora_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "quantization",
    "quantization_config",
    # What it is given:
    "chat_template", "chat_template_content_format", "default_chat_template_kwargs", "default_mm_loras",
    "interleave_mm_strings", "io_processor_plugin", "media_io_kwargs", "mm_processor_kwargs", "tokenizer",
    "tokenizer_mode", "tokenizer_revision", "video_pruning_rate",
    # What is made of its output:
    "generation_config", "logits_processors", "logprobs_mode", "override_generation_config", "pooler_config",
    "reasoning_config", "reasoning_parser", "reasoning_parser_plugin", "structured_outputs_config",
    "tool_call_parser", "tool_parser_plugin",
)  # fmt: skip
_MAY_NAME_FILES = (
    "chat_template", "generation_config", "hf_config_path", "reasoning_parser_plugin", "tokenizer",
    "tool_parser_plugin",
)  # fmt: skip
_AS_IF_UNSET: tuple[object, ...] = (None, False, "auto", "main", {}, [])

_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
# Files are hashed at this many places, so that a copy of a folder keeps its revision and a start stays quick.
_SAMPLES = 64
_SAMPLE_BYTES = 64 * 2**10


@dataclass(frozen=True, slots=True)
class Source:
    files: str | None = None  # their commit on the hub, or their fingerprint
    config: dict[str, Any] = field(default_factory=dict)  # config.json, where the model has one
    choices: dict[str, Any] = field(default_factory=dict)  # all else that decides its answers
    adapters: dict[str, str | None] = field(default_factory=dict)  # each one's revision

    def decided_by(self, **choices: Any) -> Self:
        """The same files, run in a way that gives other answers, and so under another revision."""
        return replace(self, choices=self.choices | choices)

    @property
    def revision(self) -> str | None:
        """FILES-CHOICES+ADAPTERS, without the parts that the model does not have."""
        revision = self.files
        if self.choices:
            revision = f"{revision}-{_digest(json.dumps(self.choices, sort_keys=True, default=str))}"
        return f"{revision}+{_digest(repr(self.adapters))}" if self.adapters else revision


def locate(model: ModelSettings) -> Source:
    """Raises StartFailure for a model or adapter that is missing, or whose hub is down."""
    base = _locate(model.model, "config.json", hub_access(model))
    return replace(base, adapters=locate_adapters(model.loras)).decided_by(**_choices(model.engine))


def locate_adapters(loras: Mapping[str, str]) -> dict[str, str | None]:
    """Each one's revision."""
    return {name: _locate(place, "adapter_config.json", {}).revision for name, place in sorted(loras.items())}


def hub_access(model: ModelSettings) -> dict[str, Any]:
    """The arguments with which the hub's client finds what the model's own worker would."""
    token = model.engine.get("hf_token")
    return {
        "revision": model.engine.get("revision"),
        "token": token if isinstance(token, str) else model.env.get("HF_TOKEN"),
        "endpoint": model.env.get("HF_ENDPOINT"),
    }


def hub_repository(name: str) -> str | None:
    """None for a folder or a bucket's URL. After a colon comes a GGUF variant."""
    is_elsewhere = os.path.exists(name) or name.startswith(("/", ".", "~")) or "://" in name
    return None if is_elsewhere else name.partition(":")[0]


def _choices(engine: Mapping[str, Any]) -> dict[str, Any]:
    """An argument that names a file or folder counts by what that holds."""
    choices = {name: engine[name] for name in DECIDING_ARGUMENTS if engine.get(name) not in _AS_IF_UNSET}
    if engine.get("load_format") == "dummy":  # its other values read the same weights in other ways
        choices["weights"] = "random"
    paths = {name: str(choices[name]) for name in choices.keys() & _MAY_NAME_FILES}
    return choices | {name: fingerprint(Path(path)) for name, path in paths.items() if os.path.exists(path)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _locate(name: str, config_name: str, access: Mapping[str, Any]) -> Source:
    if repository := hub_repository(name):
        source, variant = on_hub(repository, config_name, access), name.partition(":")[2]
        return Source(source.files).decided_by(gguf=variant) if variant else source
    if "://" in name:
        return Source(_in_bucket(name))
    if not (path := Path(name)).exists():
        raise StartFailure(f"the folder {name} does not exist", fatal=True)
    return Source(fingerprint(path), _read(path / config_name))


def _in_bucket(url: str) -> str:
    """From a listing, since every read of a bucket is slow. An object's tag changes with its content."""
    import fsspec  # it comes with vLLM

    try:
        bucket, folder = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        logger.warning("new files at %s will not count as another revision: %s", url, error)
        return _digest(url)
    listing = sorted(bucket.find(folder, detail=True).items())
    files = [
        (name.removeprefix(folder.rstrip("/")), i["size"], i.get("ETag", i.get("etag")))
        for name, i in listing
    ]
    return _digest(repr(files))


def on_hub(name: str, config_name: str, access: Mapping[str, Any]) -> Source:
    from huggingface_hub import constants, errors, hf_hub_download  # it comes with vLLM

    try:
        config = Path(hf_hub_download(name, config_name, **access))
    except errors.RemoteEntryNotFoundError as error:  # it exists, in a layout of its own
        return Source(error.response.headers.get("x-repo-commit"))
    except Exception as error:
        statuses = [getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes(error)]
        if isinstance(error, errors.HFValidationError) or any(status in _REFUSED for status in statuses):
            wanted = f"{name} at revision {revision}" if (revision := access.get("revision")) else name
            problem = "is no folder here, and the hub has no such model or refuses access (is HF_TOKEN set?)"
            raise StartFailure(f"{wanted} {problem}", fatal=True) from error
        if constants.HF_HUB_OFFLINE:
            raise StartFailure(f"{name} is not downloaded, and HF_HUB_OFFLINE is set", fatal=True) from error
        raise StartFailure(f"the hub cannot be reached for {name}: {error}", fatal=False) from error
    return Source(config.parent.name, _read(config))  # the cache names a snapshot by its commit


def _read(config: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(config.read_bytes())) if config.is_file() else {}
    except (ValueError, TypeError) as error:
        raise StartFailure(f"{config} is not a JSON object: {error}", fatal=True) from error


def fingerprint(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        name = file.relative_to(path)
        if not file.is_file() or any(part.startswith(".") or part == "__pycache__" for part in name.parts):
            continue
        size = file.stat().st_size
        digest.update(f"{name} {size}".encode())
        with file.open("rb") as data:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                data.seek(offset)
                digest.update(data.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
