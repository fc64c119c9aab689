"""One request's access to the engine. The worker sets its priority, salt and adapter here."""

import copy
import hashlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from typing import Any

import orjson
import pydantic

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import GenerateParams, Params
from stokehold_core.jobs.status import DEFAULT_TENANT
from stokehold_core.jobs.validation import describe, unknown
from stokehold_worker.engine.interface import Context
from stokehold_worker.engine.vllm import versions
from stokehold_worker.engine.vllm.serving import Serving
from stokehold_worker.engine.vllm.tokens import Fitted

# No `extra` may set these, whatever the operator lists. They belong to the worker, carry the input
# past its checks, have the engine connect elsewhere, or change the form of the answer.
_RESERVED = frozenset({
    "cache_salt", "model", "priority", "request_id", "session_id",
    "data", "documents", "input", "messages", "prompt", "prompt_embeds", "queries",
    "ec_transfer_params", "kv_transfer_params",
    "embed_dtype", "encoding_format", "endianness", "stream_options", "task", "use_beam_search",
    "extra_kwargs", "late_interaction_params", "output_kind",
})  # fmt: skip
# Parameters of ours that an earlier release took only in `extra`.
_ALSO_IN_EXTRA = frozenset({
    "include_reasoning", "logprob_token_ids", "return_prompt_text", "return_token_ids",
    "return_tokens_as_token_ids", "thinking_token_budget",
})  # fmt: skip
_VALIDATOR_NAME = re.compile(r"\.?function-\w+\[.*?\]")  # pydantic puts these in a field's path


class Call:
    """vLLM's serving handlers get this in place of the engine, so all that they submit passes through it."""

    def __init__(self, serving: Serving, params: Params, context: Context) -> None:
        self.serving = serving
        self.context = context
        self.salt = _cache_salt(context.tenant, params.cache_salt)
        self.submitted = False
        # The engine's error, held for `raise_failure`. A streaming handler would turn it into text.
        self.failure: BaseException | None = None
        self._params = params
        self._slot = ExitStack()
        self._options = {"priority": context.priority, "trace_headers": context.trace}
        if params.lora:
            adapters = serving.handlers.openai_serving_models.lora_requests
            if params.lora not in adapters:
                listed = ", ".join(adapters) or "none"
                raise InvalidRequest(f"{unknown('lora', params.lora, adapters)} (this model has: {listed})")
            self._options["lora_request"] = adapters[params.lora]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.serving.llm, name)

    def through(self, handler: Any) -> Any:
        """A copy of a serving handler that sends its work through this call."""
        handler = copy.copy(handler)
        handler.engine_client = self
        return handler

    def body(self, protocol: Any, fields: dict[str, Any]) -> Any:
        """vLLM's own request object, which checks what only vLLM knows."""
        extra = self.extra(protocol.model_fields) if self._params.extra else {}
        return protocol(**extra | fields, request_id=self.context.id, cache_salt=self.salt)

    def extra(self, known: Collection[str]) -> dict[str, Any]:
        extra = self._params.extra or {}
        for key in extra:
            is_ours = key in type(self._params).model_fields or key in self._params.synonyms
            if key in _RESERVED or (is_ours and key not in _ALSO_IN_EXTRA):
                raise InvalidRequest(f"extra cannot set {key!r}")
            if key not in self.serving.model.allow_extra:
                raise InvalidRequest(f"extra holds {key!r:.100}, which is not in the model's allow_extra")
            if key not in known:
                raise InvalidRequest(f"extra: {unknown('vLLM option', key, known)}")
        return extra

    async def quick_ids(self, input: Any, params: GenerateParams, reserved: int) -> Fitted:
        """No ids, unless the input is plain, and fits or is a text that may be cut."""
        if self.serving.prompts is None or params.return_prompt_text:
            return Fitted([], False)
        priority = self.context.priority
        encoded = await self.serving.prompts.encode([input], params, reserved, priority, may_cut=True)
        return Fitted(encoded.ids.tolist(), bool(encoded.truncated))

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        self.submitted = True
        self._slot.close()
        return given | self._options

    @asynccontextmanager
    async def tokenizer_slot(self) -> AsyncIterator[None]:
        """Held while a handler works on vLLM's threads, and released once the engine has the request."""
        slots = self.serving.tokens.slots[self.context.priority]
        await slots.acquire()
        with self._slot:
            self._slot.callback(slots.release)
            yield

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    async def read_stream(self, events: AsyncGenerator[str, None], on_choice: Callable[[Any], None]) -> None:
        """The choices in a handler's server-sent events."""
        async with aclosing(events):
            async for event in events:
                self.raise_failure()
                if event.startswith("data: {"):
                    chunk = orjson.loads(event.removeprefix("data: "))
                    if "error" in chunk:
                        raise RuntimeError(chunk["error"]["message"])
                    for choice in chunk["choices"]:
                        on_choice(choice)
        self.raise_failure()

    @contextmanager
    def refusals(self) -> Iterator[None]:
        """Turns vLLM's errors into ours. Before the engine has the request, any error means bad input."""
        try:
            yield
        except InvalidRequest:
            raise
        except Exception as error:
            cause = error.__cause__ if not str(error) and error.__cause__ else error  # vLLM's bare wrapper
            if isinstance(cause, pydantic.ValidationError):
                raise InvalidRequest(_VALIDATOR_NAME.sub("", describe(cause))) from None
            if isinstance(cause, versions.BAD_INPUT):
                raise InvalidRequest(f"{cause!s:.1000}") from error
            if not self.submitted and not isinstance(cause, MemoryError):
                raise InvalidRequest(f"vLLM cannot read this input: {cause!r:.1000}") from error
            raise cause from None


def _cache_salt(tenant: str, given: str | None) -> str | None:
    """It always depends on the tenant, or cache hits would tell one tenant what another has asked."""
    if given:
        return hashlib.sha256(f"{tenant}\0{given}".encode()).hexdigest()
    return None if tenant == DEFAULT_TENANT else hashlib.sha256(tenant.encode()).hexdigest()


def accepted(response: Any) -> Any:
    """Handlers return some of their refusals, rather than raise them."""
    if error := getattr(response, "error", None):
        raise InvalidRequest(error.message) if error.code < 500 else RuntimeError(error.message)
    return response
