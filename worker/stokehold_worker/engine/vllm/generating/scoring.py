"""Writes the packed path's logprobs of a prompt as the ordinary path would, but straight to JSON."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import compress, count, repeat
from operator import not_
from typing import Any

import numpy as np
import orjson
from vllm.sampling_params import SamplingParams
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.logprobs import LogprobsProcessor

from stokehold_core.jobs.params import GenerateParams
from stokehold_core.jobs.results import Choice
from stokehold_worker.engine.interface import Fields
from stokehold_worker.engine.labels import Array
from stokehold_worker.engine.prefixes import common_length
from stokehold_worker.engine.vllm.serving import Serving

_CUT_SHORT = Choice(finish_reason="length").model_dump()
_PART_OF_A_CHARACTER = "\ufffd"
_OPENING = b'{"token":%b,"logprob":'
_CONTEXT = 8  # tokens before one, which settle its text


class Scorer:
    def __init__(self, serving: Serving) -> None:
        self.tokenizer, config = serving.tokens.tokenizer, serving.llm.model_config
        self._most_top: int = config.max_logprobs
        # By whether tokens go by their ids, and then by token. It is filled as they come.
        self._openings = np.full((2, config.get_vocab_size()), None)
        self._name_after = partial(LogprobsProcessor._correct_decoded_token, self)
        self._eos, self._sampling = serving.llm.renderer.get_eos_token_id(), SamplingParams()
        self._sampling.update_from_generation_config(config.try_get_generation_config(), self._eos)
        defaults = serving.handlers.openai_serving_completion.default_sampling_params
        self._writes_likeliest = defaults.get("repetition_penalty", 1) == 1 and not config.logits_processors

    def covers(self, params: GenerateParams, top: int) -> bool:
        return top <= self._most_top and (self._writes_likeliest or params.max_tokens == 0)

    def results(
        self, params: GenerateParams, inputs: list[Any], prompts: Iterable[Array], outputs: list[Array]
    ) -> Iterator[tuple[Fields, orjson.Fragment]]:
        """Each prompt's choice and logprobs. Its output has a row for what follows each of its tokens."""
        before, text = np.empty(0), b""  # each entry with a comma after it
        sizes: list[int] = []  # of those
        for input, prompt, rows in zip(inputs, prompts, outputs, strict=True):
            ids, same, before = prompt.tolist(), common_length(before, prompt), prompt
            new = [] if same else [self._first_entry(params, ids[0])]
            new += self._entries(
                params, params.prompt_logprob_count or 0, ids[1:], rows[max(0, same - 1) : -1]
            )
            text = b"".join([text[: sum(sizes[:same])], *new])
            sizes[same:] = map(len, new)
            yield self._choice(params, input, ids, rows[-1:]), _as_list(text)

    def _first_entry(self, params: GenerateParams, token: int) -> bytes:
        name = f"token_id:{token}" if params.return_tokens_as_token_ids else self.tokenizer.decode([token])
        return _OPENING % orjson.dumps(name) + b'null,"top":[]},'

    def _choice(self, params: GenerateParams, input: Any, ids: list[int], row: Array) -> Fields:
        echo = (input if isinstance(input, str) else self.tokenizer.decode(ids)) if params.echoes else ""
        choice: Fields = _CUT_SHORT | {"text": echo, "logprobs": None if params.logprob_count is None else []}
        if params.max_tokens == 0:
            return choice
        token, row[0, 0] = int(row[0, 2]), row[0, 1]  # the likeliest is the one that it writes
        if params.logprob_count is not None:
            choice["logprobs"] = _as_list(*self._entries(params, params.logprob_count, [token], row))
        if token in self._sampling.all_stop_token_ids:
            return choice | {"finish_reason": "stop", "stop_reason": None if token == self._eos else token}
        decode = partial(self.tokenizer.decode, skip_special_tokens=True)
        text = decode([*ids[-_CONTEXT:], token])[len(decode(ids[-_CONTEXT:])) :]
        return choice if text.endswith(_PART_OF_A_CHARACTER) else choice | {"text": echo + text}

    def _entries(self, params: GenerateParams, top: int, ids: list[int], rows: Array) -> list[bytes]:
        """For the last of these tokens, which have a row each. Each entry ends in a comma."""
        if not len(rows):
            return []
        start, as_id = len(ids) - len(rows), bool(params.return_tokens_as_token_ids)

        def begun(tokens: Array, logprobs: Array) -> list[Iterable[bytes]]:
            """The pieces of each token's entry, up to its list of the likeliest."""
            openings = self._openings[int(as_id), tokens].tolist()
            for index in compress(count(), map(not_, openings)):
                before = ids[max(0, start + index - _CONTEXT) : start + index]
                openings[index] = self._opening(as_id, int(tokens[index]), before)
            # As float32, which takes half the digits.
            numbers = orjson.dumps(logprobs.copy(), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")
            return [openings, numbers, repeat(b',"top":[')]

        pieces = begun(np.array(ids[start:]), rows[:, 0])
        for rank in range(1, top + 1):
            pieces += begun(rows[:, 2 * rank].astype(int), rows[:, 2 * rank - 1])
            pieces.append(repeat(b"]}," if rank < top else b"]}"))
        return list(map(b"".join, zip(*pieces, repeat(b"]},"))))

    def _opening(self, as_id: bool, token: int, before: list[int]) -> bytes:
        name = f"token_id:{token}" if as_id else convert_ids_list_to_tokens(self.tokenizer, [token])[0]
        if name.endswith(_PART_OF_A_CHARACTER):
            return _OPENING % orjson.dumps(self._name_after(token, before))
        opening = self._openings[int(as_id), token] = _OPENING % orjson.dumps(name)
        return opening


def _as_list(entries: bytes) -> orjson.Fragment:
    return orjson.Fragment(b"[%b]" % entries[:-1])
