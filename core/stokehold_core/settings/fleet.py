"""The fleet file as a whole."""

import json
import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from stokehold_core.settings.gateway import GatewaySettings
from stokehold_core.settings.model import ModelSettings
from stokehold_core.settings.webhooks import WebhookSettings
from stokehold_core.validation import Strict, validated


class Fleet(Strict):
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    webhooks: WebhookSettings = Field(default_factory=WebhookSettings)

    @field_validator("models", mode="before")
    @classmethod
    def _named_by_key(cls, tables: Any) -> Any:
        if not isinstance(tables, dict):
            return tables
        return {name: {"name": name} | t if isinstance(t, dict) else t for name, t in tables.items()}


def load_fleet(source: str | Path) -> Fleet:
    parse = json.loads if Path(source).suffix == ".json" else tomllib.loads
    return validated(Fleet, parse(Path(source).read_text("utf-8-sig")))
