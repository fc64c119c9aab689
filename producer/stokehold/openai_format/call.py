"""What the routes share: sorting a body's keys, and the call that comes of it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stokehold.openai_format.events import Encoder
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.params import Params
from stokehold_core.jobs.requests import EmbedRequest, GenerateRequest, PoolRequest
from stokehold_core.jobs.status import PRIORITY_STEPS, Priority
from stokehold_core.jobs.validation import check_json, unknown

Json = dict[str, Any]
AnyRequest = GenerateRequest | EmbedRequest | PoolRequest

# Labels and hints that change no answer.
IGNORED = (
    "client_metadata",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
# vLLM's options that run a caller's code, or raise the engine's costs. The operator must allow each.
OPT_IN = ("chat_template", "media_io_kwargs", "mm_processor_kwargs", "repetition_detection", "vllm_xargs")

# Clients that see one of these names tokenise for themselves, with OpenAI's vocabulary.
_OPENAI_MODELS_THAT_TAKE_IDS = frozenset({
    "babbage-002", "davinci-002", "gpt-3.5-turbo-instruct",
    "text-embedding-3-large", "text-embedding-3-small", "text-embedding-ada-002",
})  # fmt: skip


@dataclass(frozen=True, slots=True)
class Call:
    route: "Route"
    model: str  # as the caller spelt it
    requests: Sequence[AnyRequest]  # one for each job; only a completion can have several
    priority: Priority
    body: Json

    @property
    def request(self) -> AnyRequest:
        return self.requests[0]

    @property
    def streams(self) -> bool:
        return isinstance(self.request, GenerateRequest) and bool(self.request.params.stream)

    def reply(self, job_id: str, result: Json) -> Json:
        """Of `result` it reads `usage`, and `choices`, `vectors` (lists or packed) or `task` and `data`."""
        reply = self.route.render(self, job_id, result)
        return {key: list(value) if isinstance(value, Iterator) else value for key, value in reply.items()}


@dataclass(frozen=True, eq=False)
class Route:
    params: type[Params]
    own: tuple[str, ...]  # keys that `build` or `render` reads from the body
    unsupported: Mapping[str, tuple[Any, ...]]  # each key with the values that change nothing, and so pass
    build: Callable[[Json, Json], AnyRequest | Sequence[AnyRequest]]  # from the body, and its parameters
    render: Callable[..., Json]  # from the call, its id and each job's result; one value may be an iterator
    ignored: tuple[str, ...] = ()  # beside those that every route ignores
    encoder: Callable[[Call], Encoder] | None = None  # of its stream

    @cached_property
    def _param_keys(self) -> frozenset[str]:
        return frozenset(self.params.model_fields).union(self.params.synonyms).difference(self.own)

    @cached_property
    def _other_keys(self) -> frozenset[str]:
        return frozenset(("model", "priority", *self.own, *self.ignored, *IGNORED))

    def parse(self, body: object, default_model: str | None, allow_extra: Collection[str]) -> Call:
        if not isinstance(body, dict):
            raise InvalidRequest("the body must be a JSON object")
        check_depth(body)
        model = model_in(body, default_model)
        params, extra = {}, {}
        for key, value in body.items():
            if key in self._param_keys:
                params[key] = value
            elif key in self._other_keys:
                continue
            elif key in allow_extra:
                extra[key] = value
            elif key in OPT_IN:
                if value is not None:
                    raise InvalidRequest(f"{key} is taken only where the model's allow_extra lists it")
            elif key not in self.unsupported:
                raise InvalidRequest(unknown("key", key, self._param_keys | self._other_keys))
            elif value is not None and value not in self.unsupported[key]:
                raise InvalidRequest(f"{key}: {value!r:.100} is not supported; leave it out")
        if extra:
            params["extra"] = object_in(params, "extra") | extra
        built = self.build(body, params)
        requests = [built] if isinstance(built, AnyRequest) else built
        return Call(self, model, requests, priority_of(body.get("priority")), body)


def check_depth(body: Json) -> None:
    """Errors and replies quote parts of the body, and writing a very deep one would fail."""
    for key, value in body.items():
        if isinstance(value, dict | list):
            check_json(value, key[:100])


def model_in(body: Json, default: str | None) -> str:
    model = body.get("model") or default
    if not isinstance(model, str):
        raise InvalidRequest("model is required, as a string")
    return model


def refuse_openai_token_ids(body: Json, prompts: list[Any]) -> None:
    """The served model would read such ids as other words, and answer without complaint."""
    model = body.get("model") or ""
    if model in _OPENAI_MODELS_THAT_TAKE_IDS and not all(isinstance(prompt, str) for prompt in prompts):
        raise InvalidRequest(
            f"token ids sent to {model} are taken to be OpenAI's, which this model cannot read: send text. "
            "In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings. "
            "To send the model's own ids, call it by another name"
        )


def required(body: Json, key: str, where: str = "") -> Any:
    if body.get(key) is None:
        raise InvalidRequest(f"{where}{key} is required")
    return body[key]


def object_in(body: Json, key: str) -> Json:
    """An optional field that must be an object."""
    value = body.get(key)
    if not isinstance(value, dict | None):
        raise InvalidRequest(f"{key} must be an object")
    return value or {}


def objects_in(items: object, where: str) -> list[Json]:
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InvalidRequest(f"{where} must be a list of objects")
    return items


def usage_of(*results: Json) -> Json:
    prompt = completion = cached = 0
    for result in results:
        prompt += result["usage"].get("prompt_tokens", 0)
        completion += result["usage"].get("completion_tokens", 0)
        cached += result["usage"].get("cached_tokens", 0)
    usage: Json = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if cached:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return usage


def priority_of(given: Any) -> Priority:
    """One of our names, or vLLM's number, in which lower goes first."""
    if given is None or (type(given) is int and given == 0):
        return "normal"
    if type(given) is int:
        return "high" if given < 0 else "low"
    if isinstance(given, str) and given in PRIORITY_STEPS:
        return given
    raise InvalidRequest(f"priority must be an integer or one of {', '.join(PRIORITY_STEPS)}")
