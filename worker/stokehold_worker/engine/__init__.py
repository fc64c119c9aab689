"""Engines: the interface, vLLM, a model's own library, and a fake."""

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import Engine


async def start_engine(model: ModelSettings) -> Engine:
    """Load the model and return a warm engine, or raise StartFailure."""
    if model.backend == "fake":
        from stokehold_worker.engine.fake import FakeEngine

        return await FakeEngine.start(model)

    from stokehold_worker.engine import backends

    return await backends.start(model)
