"""vLLM fails a dead engine's requests, but leaves its other calls waiting for ever. A start makes several."""

from typing import Any

from vllm.v1.engine.core_client import AsyncMPClient

from stokehold_worker.engine.interface import EngineDead

_receive = AsyncMPClient.get_output_async


async def _receive_or_fail_calls(client: Any) -> Any:
    try:
        return await _receive(client)
    except Exception:
        for call in client.utility_results.values():
            if not call.done():
                call.set_exception(EngineDead("vLLM's engine process ended"))
        raise


def fail_on_death() -> None:
    """On the class, since vLLM calls a new engine before it hands that over."""
    client_class: Any = AsyncMPClient
    client_class.get_output_async = _receive_or_fail_calls
