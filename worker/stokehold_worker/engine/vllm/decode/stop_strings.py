"""Ends an answer at the very token that completes a stop string, also in the midst of a burst.

vLLM's front end looks for stop strings once in each output. It would cut the text rightly, but keep the
later tokens' ids and logprobs, count them, and let a later stop win.
"""

from collections.abc import Iterator
from typing import Any

from vllm.v1.engine import EngineCoreOutput


def check_after_each_token(processor: Any) -> None:
    """Changes vLLM's `OutputProcessor`. It ignores whatever comes for a request that has stopped."""
    process, states = processor.process_outputs, processor.request_states

    def pieces(output: Any) -> Iterator[Any]:
        state = states.get(output.request_id)
        if len(output.new_token_ids) > 1 and state and getattr(state.detokenizer, "stop", None):
            return _token_by_token(output)
        return iter([output])

    def process_outputs(outputs: list[Any], *args: Any, **options: Any) -> Any:
        return process([piece for output in outputs for piece in pieces(output)], *args, **options)

    processor.process_outputs = process_outputs


def _token_by_token(output: Any) -> Iterator[Any]:
    logprobs, last = output.new_logprobs, len(output.new_token_ids) - 1
    for place, token in enumerate(output.new_token_ids):
        piece = output if place == last else EngineCoreOutput(output.request_id, [])
        piece.new_token_ids, piece.new_logprobs = [token], logprobs and logprobs.slice_request(place, 1)
        yield piece
