"""What a supervisor and its child say to each other, a line at a time on a socket.

The supervisor sends one Assignment and then Commands. The child sends Reports.
"""

from typing import Literal

from pydantic import BaseModel

from stokehold_core.jobs.status import EngineInfo
from stokehold_core.settings.model import ModelSettings

# Each is sent only once the one before it is obeyed. SEND_METRICS may come at any time.
Command = Literal["pause", "resume", "sleep", "wake", "load adapters"]  # the last is followed by ":" and JSON
SEND_METRICS = "metrics"

REPORT_SECONDS = 0.5
CLOSE_SECONDS = 5  # for an engine to shut down in good order


class Assignment(BaseModel):
    name: str
    redis_url: str
    model: ModelSettings
    paused: bool
    withheld: list[str]  # the speed-ups to start without


class Report(BaseModel):
    """The child's whole state, sent on every change and as a heartbeat."""

    speedups: tuple[str, ...] = ()  # those that its start has begun, and that may be why it fails
    engine: EngineInfo | None = None  # once it is warm
    connected: bool = False  # the worker has reached Redis
    stuck_seconds: float = 0  # since the worker's thread last ran
    running: int = 0
    obeyed: int = 0  # commands; "pause" counts once the running jobs have ended
    can_sleep: bool = True
    draining: bool = False
    consuming: bool = True  # false after Celery's cancel_consumer
    failure: str | None = None  # why it did not start, or why its engine died
    refusal: str | None = None  # why the last command was not carried out, by an engine that lives on
    fatal: bool = False
    metrics: str | None = None  # only in answer to SEND_METRICS
