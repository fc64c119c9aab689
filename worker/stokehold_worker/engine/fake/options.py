"""How the fake engine is told what to answer and when to fail."""

from pathlib import Path
from typing import Any

from pydantic import Field

from stokehold_core.jobs.validation import Strict


class ScriptedCall(Strict):
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)


class FakeOptions(Strict):
    """The `engine` table of a model whose backend is "fake"."""

    # From a phrase in the prompt to its answer, which is a text or a list of tool calls.
    replies: dict[str, str | list[ScriptedCall]] = Field(default_factory=dict)
    dimensions: int = 8
    max_model_len: int = 2048
    has_chat_template: bool = True
    revision: str = "fake"
    gpu_memory_utilization: float | None = None  # only the supervisor reads these two
    enable_lora: bool = False
    token_seconds: float = 0  # for each generated token
    in_step: bool = False  # all requests get their next token together, as in a real batch
    request_seconds: float = 0
    texts_per_second: float | None = None  # embed requests take turns at this pace, as on a GPU
    start_seconds: float = 0
    switch_seconds: float | None = 0  # to sleep or to wake; None for an engine that cannot
    sign_answers: bool = False  # each attempt writes other text, as a sampling model does
    run_log: Path | None = None  # gets a line at the start and end of each request
    request_log: Path | None = None  # gets each request as a line of JSON

    # Faults. The first five are set off by a phrase in the input.
    die_on: str | None = None
    hang_on: str | None = None
    fail_on: str | None = None
    nan_on: str | None = None
    wait_on: str | None = None  # generation pauses after a token, while `fault_folder` holds a file "gate"
    # While this folder holds a file named "fail-start*", a start removes it and fails.
    # A file named "die-PID" or "hang-PID" does that to the engine in that process.
    fault_folder: Path | None = None
