"""The work that a task carries, checked. Producer and worker build it with the same functions."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, TypeGuard, cast, get_args

import orjson

from stokehold_core.jobs.chained import step_input
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.limits import MAX_CONVERSATION_VALUES, MAX_INPUTS, MAX_REPEATED_CHARACTERS
from stokehold_core.jobs.params import EmbedParams, GenerateParams, ParamsLike, PoolParams
from stokehold_core.jobs.token_tasks import TOKEN_TASKS, TokenTask, token_input
from stokehold_core.jobs.validation import check_json, unknown

Kind = Literal["generate", "embed", "pool"]
PoolTask = Literal["classify", "score", "rerank", "embed", "token_embed", "token_classify", "plugin"]
Prompt = str | list[int]
Conversation = list[dict[str, Any]]

_CHAT_ONLY = (
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template_kwargs",
    "return_prompt_text",
    "transcription",
)
_QUERY_KEYS = ("query", "queries", "text_1")
_DOCUMENT_KEYS = ("documents", "document", "text_2")


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    """One prompt (text or token ids) or one conversation."""

    kind: ClassVar[str] = "generate"
    input: Prompt | Conversation
    params: GenerateParams

    @classmethod
    def parse(cls, input: object, *params: ParamsLike) -> Self:
        return cls.checked(input, GenerateParams.join(*params))

    @classmethod
    def checked(cls, input: object, params: GenerateParams) -> Self:
        request = cls(_prompt_or_conversation(input), params)
        if request.is_chat and request.params.echoes:
            raise InvalidRequest("echo is for text prompts, not conversations")
        if not request.is_chat:
            for name in _CHAT_ONLY:
                if getattr(request.params, name):
                    raise InvalidRequest(f"{name} needs a conversation (a list of messages), not a prompt")
        if request.params.echoes:
            check_repeats("echo", len(request.input), request.size)
        return request

    @property
    def is_chat(self) -> bool:
        return isinstance(self.input[0], dict)

    @property
    def size(self) -> int:
        return self.params.n or 1

    def arguments(self) -> dict[str, Any]:
        return {"input": self.input, "params": self.params.given()}


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    """One or more texts, each a string or token ids."""

    kind: ClassVar[str] = "embed"
    input: list[Prompt]
    params: EmbedParams

    @classmethod
    def parse(cls, input: object, *params: ParamsLike) -> Self:
        return cls(_prompts(input, "input"), EmbedParams.join(*params))

    @property
    def size(self) -> int:
        return len(self.input)

    def arguments(self) -> dict[str, Any]:
        return {"input": self.input, "params": self.params.given()}


@dataclass(frozen=True, slots=True)
class PoolRequest:
    """`input` is {"queries", "documents"} to score or rerank, any JSON for a plugin, else a list of texts.

    With no `task`, the engine runs the model's own. token_tasks.py has the inputs of the other two.
    """

    kind: ClassVar[str] = "pool"
    input: Any
    params: PoolParams
    task: PoolTask | TokenTask | None

    @classmethod
    def parse(cls, input: object, *params: ParamsLike, task: object = None) -> Self:
        if task in TOKEN_TASKS:
            joined = PoolParams.join(*params)
            return cls(token_input(task, input, joined), joined, cast("TokenTask", task))
        if task is None and isinstance(input, dict):
            task = "score" if any(key in input for key in _QUERY_KEYS) else "plugin"
        if task is not None and task not in get_args(PoolTask):
            tasks = get_args(PoolTask)
            raise InvalidRequest(f"{unknown('pooling task', task, tasks)} (tasks: {', '.join(tasks)})")
        if task in ("score", "rerank"):
            input = _pairs(input, one_query=task == "rerank")
        elif task == "plugin":
            check_json(input, "input")
        elif isinstance(input, dict) and any(key in input for key in _QUERY_KEYS):
            input = _pairs(input, one_query=False)  # see `refuse_pairs`
        else:
            input = _prompts(input, "input")
        return cls(input, PoolParams.join(*params), cast("PoolTask | None", task))

    @property
    def size(self) -> int:
        if self.task in ("plugin", *TOKEN_TASKS):
            return 1
        return len(self.input["documents"] if isinstance(self.input, dict) else self.input)

    def refuse_pairs(self) -> None:
        """For the tasks that take texts. It is left to the engine, which first says if it lacks the task."""
        if isinstance(self.input, dict):
            raise InvalidRequest(f"{self.task} takes texts and no query: leave it out, or score or rerank")

    def arguments(self) -> dict[str, Any]:
        return {"input": self.input, "params": self.params.given(), "task": self.task}


@dataclass(frozen=True, slots=True)
class RowsRequest:
    """Many requests of one kind, each of which succeeds or fails alone. Bulk runs send these.

    The worker checks each row, so that a bad one becomes that row's error.
    """

    kind: ClassVar[str] = "rows"
    of: Kind | Literal["tokenizer", "engine"]  # the last two ask for the tokenizer, and the EngineInfo
    input: list[Any]
    params: dict[str, Any] = field(default_factory=dict)
    row_params: list[ParamsLike] | None = None  # one for each row, over `params`
    task: PoolTask | None = None
    dtype: Literal["float32", "float16"] = "float32"

    def __post_init__(self) -> None:
        check_repeats("giving each row the parameters", self.params_size, self.size)

    @property
    def params_size(self) -> int:
        """As JSON. Each row takes a copy of them into the engine."""
        return len(orjson.dumps(self.params, option=orjson.OPT_NON_STR_KEYS))

    @property
    def size(self) -> int:
        return len(self.input)

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


Request = GenerateRequest | EmbedRequest | PoolRequest | RowsRequest


def parse_request(
    kind: Kind, input: object, *params: ParamsLike, task: object = None
) -> GenerateRequest | EmbedRequest | PoolRequest:
    if kind == "pool":
        return PoolRequest.parse(input, *params, task=task)
    if task is not None:
        raise InvalidRequest(f"task is an argument of pool, not of {kind}")
    return (GenerateRequest if kind == "generate" else EmbedRequest).parse(input, *params)


def parse_task(name: str, args: list[Any], kwargs: dict[str, Any]) -> Request:
    """The request in a Celery task's arguments."""
    kind = name.removeprefix("stokehold.")
    if kind == "rows":
        return RowsRequest(**kwargs)
    names = ("input", "params", "task") if kind == "pool" else ("input", "params")
    known = (*names, "template", "system") if kind == "generate" else (*names, "template")
    for key in kwargs:
        if key not in known:
            raise InvalidRequest(f"{name}: {unknown('argument', key, known)} (arguments: {', '.join(known)})")
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(given) < len(args) + len(kwargs) or "input" not in given:
        raise InvalidRequest(
            f"{name} takes {', '.join(names)}, each once; in a chain, the previous result is the input"
        )
    input, task = given["input"], given.get("task")
    if task != "plugin" or "template" in given:  # a plugin takes whole results, or any other JSON
        input = step_input(kind, input, given.get("template"), given.get("system"))
    return parse_request(cast("Kind", kind), input, given.get("params"), task=task)


def check_prompt(prompt: object, where: str) -> Prompt:
    if not isinstance(prompt, str | list):
        found = "null" if prompt is None else type(prompt).__name__
        raise InvalidRequest(f"{where} must be a string or a list of token ids, not {found}")
    if not prompt:
        raise InvalidRequest(f"{where} is empty")
    if not (isinstance(prompt, str) or _is_token_ids(prompt)):
        raise InvalidRequest(f"{where} must be a string or a list of token ids (integers from 0)")
    return prompt


def check_repeats(what: str, characters: int, times: int) -> None:
    if characters * times > MAX_REPEATED_CHARACTERS:
        raise InvalidRequest(
            f"{what} repeats {characters} characters {times} times, "
            f"over the limit of {MAX_REPEATED_CHARACTERS} characters in all"
        )


def _is_token_ids(value: list[Any]) -> TypeGuard[list[int]]:
    return all(type(token) is int and 0 <= token < 2**31 for token in value)


def _prompts(input: object, where: str) -> list[Prompt]:
    if isinstance(input, tuple):
        input = list(input)
    if not isinstance(input, list) or (input and type(input[0]) is int):
        return [check_prompt(input, where)]
    if not input:
        raise InvalidRequest(f"{where} is empty: there is no {where}[0]")
    if len(input) > MAX_INPUTS:
        raise InvalidRequest(f"{where} has {len(input)} items, over the limit of {MAX_INPUTS}; use `run`")
    return [check_prompt(prompt, f"{where}[{index}]") for index, prompt in enumerate(input)]


def _prompt_or_conversation(input: object) -> Prompt | Conversation:
    if not isinstance(input, list) or not input or type(input[0]) is int:
        return check_prompt(input, "input")
    if isinstance(input[0], str | list):
        raise InvalidRequest("a generate job is one prompt or one conversation; for many prompts, use `run`")
    for index, message in enumerate(input):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InvalidRequest(f"input[{index}] must be a message with a role")
    check_json(input, "input", MAX_CONVERSATION_VALUES)
    return input


def _pairs(input: object, *, one_query: bool) -> dict[str, list[Any]]:
    if not isinstance(input, dict):
        raise InvalidRequest('input must be an object such as {"query": "...", "documents": ["..."]}')
    for key in input:
        if key not in _QUERY_KEYS + _DOCUMENT_KEYS:
            raise InvalidRequest(f"input: {unknown('key', key, _QUERY_KEYS + _DOCUMENT_KEYS)}")
    queries, documents = _side(input, _QUERY_KEYS), _side(input, _DOCUMENT_KEYS)
    if len(queries) > 1 and one_query:
        raise InvalidRequest(f"rerank takes one query, not {len(queries)}")
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest(
            f"{len(queries)} queries cannot be paired with {len(documents)} documents: "
            "give one query, or one for each document"
        )
    if len(queries) == 1:
        check_repeats("the query", len(queries[0]), len(documents))
    return {"queries": queries, "documents": documents}


def _side(input: dict[str, Any], spellings: tuple[str, ...]) -> list[Any]:
    present = [key for key in spellings if input.get(key) is not None]
    if len(present) != 1:
        raise InvalidRequest(f"input needs exactly one of {', '.join(spellings)}")
    texts = _prompts(input[present[0]], present[0])
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(f"{present[0]} must be text, not token ids")
    return texts
