"""The `[gateway]` table of the fleet file."""

from stokehold_core.validation import Strict


class GatewaySettings(Strict):
    host: str = "127.0.0.1"
    port: int = 8000
