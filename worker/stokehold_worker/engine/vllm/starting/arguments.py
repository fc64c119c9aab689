"""Turns a model's `engine` table into the arguments of `vllm serve`, through vLLM's own parser."""

import argparse
import json
import logging
from collections.abc import Mapping
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from stokehold_core.jobs.validation import unknown
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure

logger = logging.getLogger(__name__)

# Triton's model.json files hold these. vLLM has dropped them, or never had them, and none changes an answer.
_WITHOUT_EFFECT = (
    "disable_log_requests",
    "engine_use_ray",
    "lora_extra_vocab_size",
    "swap_space",
    "worker_use_ray",
)


def parse(parser: argparse.ArgumentParser, table: Mapping[str, Any]) -> argparse.Namespace:
    """Raises a fatal StartFailure that names the wrong argument."""
    actions = {
        option[2:].replace("-", "_"): (option, action)
        for action in parser._actions
        for option in action.option_strings
        if option.startswith("--") and action.dest != "help"
    }
    words = []
    for key, value in table.items():
        if key in actions:
            words += [] if value is None else _words(key, value, *actions[key])
        elif key in _WITHOUT_EFFECT:
            logger.info("ignoring the engine argument %s, which vLLM does not have", key)
        elif key in ModelSettings.model_fields:
            _refuse(f"{key} belongs in the model's own table, above the line that begins its `engine` table")
        else:
            _refuse(unknown("argument", key, actions))
    parser.error = _refuse  # type: ignore[method-assign]
    return parser.parse_args(words)


def least_batch_tokens(arguments: argparse.Namespace, config: Any) -> int:
    """Unless vLLM runs an input in parts, one that is longer than a batch could never begin."""
    splits = arguments.enable_chunked_prefill is not False and config.is_chunked_prefill_supported
    return 1 if splits else int(config.max_model_len)


def _words(key: str, value: Any, option: str, action: argparse.Action) -> list[str]:
    if action.nargs == 0:
        try:
            wanted = TypeAdapter(bool).validate_python(value)
        except ValidationError:
            _refuse(f"{key} must be true or false, not {value!r}")
        if wanted:
            return [option]
        negated = f"--no-{option[2:]}"
        return [negated] if negated in action.option_strings else []
    if action.nargs == "?" and isinstance(value, bool):
        return [option] if value else []
    if action.nargs not in (None, "?") and isinstance(value, list):
        return [option, *map(_word, value)] if value else []
    return [f"{option}={_word(value)}"]


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _refuse(message: str) -> NoReturn:
    raise StartFailure(f"engine: {message}", fatal=True)
