"""Mends how vLLM cuts an image into tiles for Idefics3 and SmolVLM. The import does the work."""

from typing import Any

from vllm.model_executor.models.idefics3 import Idefics3MultiModalProcessor

from stokehold_worker.engine.vllm.starting.older_runner import Extension

EXTENSION = f"{__name__}.{Extension.__name__}"  # so that the model's process imports this module too

_processor: Any = Idefics3MultiModalProcessor
_fields_of = _processor._get_mm_fields_config


def _checked_fields(processor: Any, inputs: Any, *args: Any) -> Any:
    """Whatever is wrong with the tiles would otherwise show in the model, and end the engine."""
    if "num_patches" in inputs:
        counts = inputs["num_patches"].clamp_(min=1)  # transformers counts an unsplit image as no tile
        tiles, side = inputs["pixel_values"], processor.info.get_hf_config().vision_config.image_size
        # The model takes a tile of zeros for padding, and drops it.
        if tiles.shape != (counts.sum(), 3, side, side) or not tiles.flatten(1).any(1).all():
            raise ValueError(f"mm_processor_kwargs must leave normalised tiles of {side} by {side} pixels")
    return _fields_of(processor, inputs, *args)


_processor._get_mm_fields_config = _checked_fields
