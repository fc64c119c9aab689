"""What a supervisor and its child say to each other, as lines of JSON on a socket.

The supervisor sends one Assignment and then Commands. The child sends Reports.
"""

from typing import Literal

from pydantic import BaseModel

from stokehold_core.settings.model import ModelSettings
from stokehold_core.status import EngineInfo

Command = Literal["pause", "resume", "sleep", "wake", "metrics"]

REPORT_SECONDS = 0.5


class Assignment(BaseModel):
    name: str
    redis_url: str
    model: ModelSettings
    paused: bool


class Report(BaseModel):
    """The child's whole state, sent on every change and as a heartbeat."""

    progress: str | None = None  # of loading
    engine: EngineInfo | None = None  # once it is warm
    connected: bool = False  # the worker has reached Redis
    stuck_seconds: float = 0  # since the worker's thread last ran
    obeyed: int = 0  # how many commands, other than "metrics", are carried out
    idle: bool = False  # paused, with nothing left in the engine
    can_sleep: bool = True
    draining: bool = False
    failure: str | None = None  # why it did not start, or why its engine died
    fatal: bool = False
    metrics: str | None = None  # only in answer to "metrics"
