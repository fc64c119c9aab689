"""The `[webhooks]` table of the fleet file."""

from pydantic import Field

from stokehold_core.validation import Strict


class WebhookSettings(Strict):
    allow: list[str] = Field(default_factory=list)  # URL prefixes
