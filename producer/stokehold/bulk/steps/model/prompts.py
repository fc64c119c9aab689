"""Where each row's input comes from: a column, a pair of them, or a template."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from string import Formatter
from typing import Any

import orjson

from stokehold.bulk.batch import NOT_ASKED
from stokehold.bulk.cells import Cells, find, fold, is_null
from stokehold.bulk.steps.columns.pooled import DOCUMENTS
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.requests import Kind, PoolTask
from stokehold_core.jobs.validation import unknown

_USUAL = {
    "generate": ("prompt", "messages", "text_input", "text", "input"),
    "embed": ("text", "input", "prompt"),
    "pool": ("text", "input", "prompt", "data"),
    None: ("text", "input", "prompt", "text_input", "messages", "data", "query", "queries", "text_1"),
}
_BESIDE_AN_IMAGE = ("prompt", "text_input", "text", "input")
_QUERIES = ("query", "queries", "text_1")
_DOCUMENT_CHARACTERS = 100  # a shorter one costs little
_MANY = 0.1  # of the documents, so that a few duplicates raise no alarm
_POOLING_BODY = {"data", "model", "priority", "stream"}
_NAME_IN_BRACES = re.compile(r"(?!(?<=\{)\{[^{}]+\}\})\{([^{}]+)\}")  # {name}, but not {{name}}

Template = list[tuple[str, str | None]]  # each literal text, with the column that follows it


@dataclass
class Prompts:
    task: Kind | None = "generate"  # None while it is not known, when any usual column will do
    pool_task: PoolTask | None = None
    column: str | None = None
    template: str | None = None
    ask: dict[str, str] = field(default_factory=dict)
    system: str | None = None
    is_chat: bool = False  # each text is sent as a user's message
    media: str | None = None  # the column that has each row's image or recording
    known: Sequence[str] = ()  # the whole input's columns, which settle what the system message's braces mean

    def __post_init__(self) -> None:
        self._usual = _USUAL[self.task]
        self._template = _parse(self.template, needs_column=not self.media) if self.template else []
        self.system_names: list[str] = list(dict.fromkeys(_NAME_IN_BRACES.findall(self.system or "")))
        self.system_columns = [name for name in self.system_names if find(name, self.known)]
        *pieces, end = _NAME_IN_BRACES.split(self.system or "")  # literal texts and names take turns
        self._system: Template = [
            (text, name) if name in self.system_columns else (f"{text}{{{name}}}", None)
            for text, name in zip(pieces[::2], pieces[1::2], strict=True)
        ] + [(end, None)]
        self._questions = list(map(self._question, self.ask))
        # The columns that the user named for the input. Without any, the usual names are tried.
        self.named = [self.column] if self.column else [name for _, name in self._template if name]
        self.named += [name for question in self._questions for name in question.named]
        self.reads = [*(self.named or (*self._usual, *_QUERIES, *DOCUMENTS)), *self.system_columns]
        self.reads += [self.media] if self.media else []

    def _question(self, name: str) -> "Prompts":
        try:
            return replace(self, ask={}, template=self.ask[name])
        except InvalidRequest as error:
            raise InvalidRequest(f"ask {name}: {error}") from None

    def fits(self, columns: list[str]) -> bool:
        return all(find(name, columns) for name in self._input_columns(columns))

    def check(self, source: str, columns: list[str], keep: Sequence[str] = ()) -> None:
        listing = f"(columns: {', '.join(map(str, columns))[:500]})"
        for name in [*self.named, *self.system_columns]:
            if not find(name, columns):
                raise InvalidRequest(f"{source}: {unknown('column', name, map(str, columns))} {listing}")
        if not self.fits(columns):
            usual = ", ".join(self._usual)
            raise InvalidRequest(f"{source}: no column is called {usual}; name one as the column {listing}")
        for name in [*self._input_columns(columns), *self.system_columns, *keep]:
            if (column := find(name, columns)) and columns.count(column) > 1:
                raise InvalidRequest(f"{source}: two columns are called {name!r}: rename one")

    def _input_columns(self, columns: list[str]) -> list[str]:
        if self.named:
            return self.named
        if self.media:  # an image or a recording needs no words
            return [] if self._template or self.ask else _first(_BESIDE_AN_IMAGE, columns)
        pair = _first(_QUERIES, columns) + _first(DOCUMENTS, columns)
        if len(pair) == 2 and self.task == "pool" and self.pool_task in (None, "score", "rerank"):
            return pair
        return _first(self._usual, columns) or [self._usual[0]]

    def text_column(self, source: str, columns: list[str]) -> str:
        """The column to cut into chunks: the only one that the prompt holds, or else the usual one."""
        self.check(source, columns)
        names = list(dict.fromkeys(self._input_columns(columns)))
        chosen = names if len(names) == 1 else _first(("text", *self._usual), names)
        if not chosen or fold(chosen[0]) == "messages":
            raise InvalidRequest(
                f"{source}: chunks are cut from one column of text, and the input is {', '.join(names)}; "
                "in a template of several columns, call the long one text"
            )
        return chosen[0]

    def frames(self, cells: Cells, column: str) -> list[list[list[str]]]:
        """For each row, the frame of each of its questions."""
        each = (question._frames(cells, column) for question in self._questions or [self])
        return list(map(list, zip(*each, strict=True)))

    def _frames(self, cells: Cells, column: str) -> list[list[str]]:
        """For each row, the filled template's text before, between and after the places of this column."""
        cells = replace(cells, unreadable={})  # a bad value fails only the prompts that are built from it
        frames = [[""] for _ in range(len(cells))]
        system = [("", name) for _, name in self._system if name]  # what is filled in there takes room too
        for literal, name in [*system, *(self._template or [("", column)])]:
            is_place = name is not None and fold(name) == fold(column)
            values = cells.shown(name) if name and not is_place else repeat("")
            for frame, value in zip(frames, values, strict=False):
                frame[-1] += f"{literal}{value}"
                if is_place:
                    frame.append("")
        return frames

    def misplaced_document(self, cells: Cells) -> str | None:
        """The templates' longest column, if it recurs after different texts, and so is computed again."""
        if len(self.named) < 2:
            return None
        cells = replace(cells, unreadable={})
        document = max(self.named, key=lambda name: len(str(cells.values(name))))
        leads = defaultdict[str, set[str]](set)
        for text, frames in zip(cells.values(document), self.frames(cells, document), strict=True):
            if isinstance(text, str) and len(text) >= _DOCUMENT_CHARACTERS:
                leads[text] |= {lead for lead, *rest in frames if rest}
        return document if sum(len(own) > 1 for own in leads.values()) > _MANY * len(leads) else None

    def of(self, cells: Cells, columns: list[str]) -> list[Any]:
        """`columns` are the source's. A row with nothing to send is marked as unreadable."""
        if self._questions:
            return self._asked(cells, columns)
        inputs = self._inputs(cells, self._input_columns(columns))
        if self.task == "pool":
            return list(map(_plugin_data, inputs))
        if self.media:
            inputs = list(map(self._with_media, cells.values(self.media), inputs))
        if not (self.is_chat or self.media):
            return inputs
        _refuse_late_keys(cells, [name for name in self.system_names if name not in self.system_columns])
        return list(map(as_chat, inputs, _filled(self._system, cells, may_be_empty=True)))

    def _inputs(self, cells: Cells, names: list[str]) -> list[Any]:
        if self._template:  # an empty title beside a body is no fault; "passage: " with no text is
            return _filled(self._template, cells, may_be_empty=len(set(names)) > 1)
        if not names:
            return [None] * len(cells)
        if len(names) == 2:
            queries, documents = (_mark_missing(cells, name, cells.values(name)) for name in names)
            return [{"query": q, "documents": d} for q, d in zip(queries, documents, strict=True)]
        [name] = names
        inputs = _conversations(cells) if fold(name) == "messages" else cells.values(name)
        if self.task == "generate" and not (self.named or self.media or all(inputs)):
            # One file may mix rows that have a prompt with rows that have messages.
            other = cells.values("prompt") if name == "messages" else _conversations(cells)
            inputs = [alt if alt and not own else own for own, alt in zip(inputs, other, strict=True)]
        return _mark_missing(cells, name, inputs)

    def _asked(self, cells: Cells, columns: list[str]) -> list[list[Any]]:
        """Each row's prompts. A null spoils only the questions that use it, whose places hold the reason."""
        views = [replace(cells, unreadable=dict(cells.unreadable)) for _ in self._questions]
        each = [question.of(view, columns) for question, view in zip(self._questions, views, strict=True)]
        for prompts, view in zip(each, views, strict=True):
            for index, reason in view.unreadable.items():
                prompts[index] = {NOT_ASKED: reason}
                if all(index in other.unreadable for other in views):
                    cells.unreadable.setdefault(index, reason)
        return list(map(list, zip(*each, strict=True)))

    def _with_media(self, url: str, text: str | None) -> list[dict[str, Any]]:
        kind, words = str(self.media).removeprefix("_"), [{"type": "text", "text": text}] if text else []
        return [{"role": "user", "content": [{"type": kind, kind: {"url": url}}, *words]}]


def params_column(task: str) -> str:
    return "sampling_params" if task == "generate" else "pooling_params"


def as_chat(input: Any, system: str | None) -> Any:
    messages = [{"role": "user", "content": input}] if isinstance(input, str) else input
    if not (system and isinstance(messages, list) and messages):
        return messages
    if not isinstance(messages[0], dict) or messages[0].get("role") == "system":
        return messages  # token ids, or a conversation with a system message of its own
    return [{"role": "system", "content": system}, *messages]


def _first(names: tuple[str, ...], columns: list[str]) -> list[str]:
    """The first of these that is a column, if any is."""
    return [name for name in names if find(name, columns)][:1]


def _filled(template: Template, cells: Cells, *, may_be_empty: bool) -> list[str]:
    pieces: list[Any] = []
    for literal, name in template:
        pieces.append(repeat(literal, len(cells)))
        if name:
            pieces.append(map(str, _mark_missing(cells, name, cells.shown(name), may_be_empty=may_be_empty)))
    return list(map("".join, zip(*pieces, strict=True)))


def _mark_missing(cells: Cells, name: str, values: list[Any], *, may_be_empty: bool = False) -> list[Any]:
    if set(map(type, values)) == {str} and all(values):  # the usual case, without a loop in Python
        return values
    for index, value in enumerate(values):
        if is_null(value):
            cells.unreadable.setdefault(index, f"{name} is missing or null")
        elif isinstance(value, str | list | dict) and not value and not may_be_empty:
            cells.unreadable.setdefault(index, f"{name} is empty")
    return values


def _refuse_late_keys(cells: Cells, names: list[str]) -> None:
    """A JSON file's columns are those of its first rows, which were sent with these braces as text."""
    keys = cells.columns if names and isinstance(cells.data, list) else []
    for name in (name for name in names if find(name, keys)):
        reason = f"the system message names {name}, which the first rows lack: give it to every row"
        for index, value in enumerate(cells.typed_values(name)):
            if not is_null(value):
                cells.unreadable.setdefault(index, reason)


def _conversations(cells: Cells) -> list[Any]:
    """A CSV cell holds its messages as JSON."""
    conversations = cells.values("messages")
    for index, value in enumerate(conversations):
        if isinstance(value, str) and value:
            try:
                conversations[index] = orjson.loads(value)
            except orjson.JSONDecodeError as error:
                cells.unreadable.setdefault(index, f"messages is not valid JSON ({error.msg})")
    return conversations


def _plugin_data(input: Any) -> Any:
    """GuideLLM's rows hold a whole body for /pooling, of which the plugin wants the data."""
    if isinstance(input, dict) and isinstance(input.get("data"), dict) and input.keys() <= _POOLING_BODY:
        return input["data"]
    return input


def _parse(template: str, *, needs_column: bool) -> Template:
    advice = "write a column as {name}, and a brace itself as {{ or }}"
    try:
        pieces = list(Formatter().parse(template))
    except ValueError as error:
        raise InvalidRequest(f"template: {error}; {advice}") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in pieces):
        raise InvalidRequest(f"template: {advice}")
    if needs_column and not any(name for _, name, _, _ in pieces):
        raise InvalidRequest(f"template: it names no column; {advice}")
    return [(literal, name) for literal, name, _, _ in pieces]
