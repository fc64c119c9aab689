"""The `[gateway]` table of the fleet file."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt

from stokehold_core.jobs.limits import MAX_JOB_BYTES, MAX_NAME_LENGTH
from stokehold_core.jobs.status import Priority
from stokehold_core.jobs.validation import Strict


def _names_a_key(text: str) -> str:
    if not re.fullmatch(r"env:\w+|sha256:[0-9a-fA-F]{64}", text):
        raise ValueError('write "env:VARIABLE" or "sha256:HEX_DIGEST", so that the file holds no secret')
    return text


TenantName = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH, pattern=r"^[\P{C}]+$")]


class TenantSettings(Strict):
    keys: list[Annotated[str, AfterValidator(_names_a_key)]] = Field(default_factory=list)
    operator: bool = False  # may read metrics, the fleet page and every tenant's jobs
    requests_per_minute: PositiveInt | None = None  # that submit work, over all gateways
    max_backlog: PositiveInt | None = None  # waiting jobs, for each model
    max_priority: Priority = "high"  # a job that asks for more gets this


class GatewaySettings(Strict):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000
    processes: PositiveInt = 1
    max_body_bytes: Annotated[int, Field(ge=1, le=MAX_JOB_BYTES)] = MAX_JOB_BYTES
    drain_seconds: Annotated[int, Field(ge=0)] = 20  # for open calls to end, after SIGTERM
    allow_origins: list[str] = Field(default_factory=list)  # web pages that may call it
    tenants: dict[TenantName, TenantSettings] = Field(default_factory=dict)
