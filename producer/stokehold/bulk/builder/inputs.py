"""A run's source, and the columns that it has once its texts are cut into chunks."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa

from stokehold.bulk.batch import Batch
from stokehold.bulk.cells import AUDIO_URL, IMAGE_URL, PAGE, find, fold, spellings_of
from stokehold.bulk.column_types import JSON
from stokehold.bulk.options import PARAMS, FunctionOptions, ModelOptions, RunOptions
from stokehold.bulk.served import Served
from stokehold.bulk.sinks.output import Output
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.sources import Reading, Source, kind_named_by
from stokehold.bulk.steps.keep import kept_types
from stokehold.bulk.steps.model.prompts import Prompts, params_column
from stokehold.bulk.steps.split import CHUNK_COLUMNS, Split, own_name
from stokehold_core.jobs.errors import InvalidRequest

Sink = Output | TableSink

_KINDS = ("format", "documents", "images", "audio")


def parse_options(data: Any, given: Mapping[str, Any]) -> RunOptions:
    """To name report.pdf or *.xlsx is to ask for that kind of file."""
    return RunOptions.of({**given, **({} if any(map(given.get, _KINDS)) else kind_named_by(data))})


def columns_read(options: RunOptions, columns: list[str]) -> list[str]:
    """Those of a table that a run may need, whatever its task. Where that is not plain to see, all."""
    if not (step := options.model_steps.get("")):
        return columns
    prompts = _prompts(options, step, Served(task=step.task, is_guess=not step.task), columns)
    reads = [options.image_column or "", *map(params_column, PARAMS), *prompts.reads]
    return spellings_of(reads, columns) if prompts.fits(columns) else columns


def words_of(sql: str | None) -> list[str]:
    """Whatever may be a column's name in it."""
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]+)"|(\w+)', sql or "")]


class Input:
    def __init__(self, data: Any, sink: Sink, options: RunOptions, served: Mapping[str, Served]) -> None:
        self._data, self.sink, self.options, self.served = data, sink, options, served
        self.first_step = next(iter(options.model_steps))  # that has a model
        self.source = self.open()
        self.by_source = self.source.columns
        self.text_columns: dict[str, str] = {}  # that are cut into chunks, by source
        self.split = [self._split(options.chunk_tokens)] if options.chunk_tokens else []
        self.columns = list(dict.fromkeys(chain.from_iterable(self.by_source.values())))
        self.kept = self._kept()
        self.has_batch_lines = self._has_batch_lines()

    def open(self) -> Source:
        options, first = self.options, self.prompts(self.first_step)
        reading = Reading(
            **options.model_dump(include={*_KINDS, "delimiter", "encoding", "image_column"}),
            scenes=options.images and first.task == "pool",
            named=(*chain.from_iterable(map(self._names_in, options.steps)), *options.keep),
            usual=() if first.named else tuple(first.reads),
            fits=first.fits if self.first_step == next(iter(options.steps)) else lambda _: True,
        )
        return Source(self._data, reading, self.sink.holds, self.sink.was_begun())

    def read(self, columns: list[str], source: Source | None = None) -> Iterator[Batch]:
        return (source or self.source).batches([*columns, *self.kept, *(CHUNK_COLUMNS if self.split else ())])

    @property
    def total(self) -> int | None:
        return self.source.total and round(self.source.total * (self.split[0].growth if self.split else 1))

    def prompts(self, step: str, columns: Sequence[str] = (), answers: Collection[str] = ()) -> Prompts:
        """A step gets the row's image or recording, unless it names one of the earlier steps' `answers`."""
        prompts = _prompts(self.options, self.options.model_steps[step], self.served[step], columns)
        return replace(prompts, media=None) if any(find(name, answers) for name in prompts.named) else prompts

    def types(self, names: Sequence[str], *, typed: bool) -> dict[str, pa.DataType]:
        """The source knows a column that chunks have renamed by its old name, and theirs not at all."""
        source, added = self.source, CHUNK_COLUMNS if self.split else ()
        old_names = {own_name(name): name for name in added}
        own = {name: old_names.get(fold(name), name) for name in names if name not in added}
        types = kept_types(list(own.values()), source.columns, source.schemas, source.preview, typed=typed)
        return {name: types[own[name]] if name in own else pa.int64() if typed else JSON for name in names}

    def _names_in(self, name: str) -> list[str]:
        step = self.options.steps[name]
        if isinstance(step, FunctionOptions):
            return [*step.reads, *words_of(step.when)]
        prompts = self.prompts(name)
        return [*prompts.named, *prompts.system_names, *words_of(step.when)]

    def _split(self, tokens: int) -> Split:
        columns = self.source.columns
        prompts = self.prompts(self.first_step, list(chain.from_iterable(columns.values())))
        for name in (name for name in (*prompts.named, *prompts.system_columns) if own_name(name) != name):
            raise InvalidRequest(f"chunks add a column called {name!r}, so the prompt cannot use that name")
        self.text_columns = {source: prompts.text_column(source, own) for source, own in columns.items()}
        self.by_source = {source: [*map(own_name, own), *CHUNK_COLUMNS] for source, own in columns.items()}
        budget, overlap = self.served[self.first_step].budget, self.options.chunk_overlap
        return Split(budget, tokens, overlap, self.text_columns.__getitem__, prompts.frames)

    def _kept(self) -> list[str]:
        """Pages and chunks' offsets come through as kept columns do. In memory, so do chunks' texts."""
        options, names = self.options, list(self.options.keep)
        if self.split:
            names = [own_name(name) if find(own_name(name), self.columns) else name for name in names]
            texts = self.text_columns.values() if isinstance(self.sink, TableSink) else ()
            names = list(dict.fromkeys([*CHUNK_COLUMNS, *names, *texts]))
        if options.documents or (options.images and self.served[self.first_step].task == "generate"):
            names = list(dict.fromkeys([PAGE.name, *names]))
        return names

    def _has_batch_lines(self) -> bool:
        options, step = self.options, self.options.model_steps[self.first_step]
        is_worded = self.first_step or step.column or step.template or step.ask
        if is_worded or options.image_column or options.chunk_tokens or options.format == "excel":
            return False
        holds_lines = {
            name: self.source.schemas[name] is None and {"custom_id", "body"} <= set(columns)
            for name, columns in self.by_source.items()
        }
        if len(set(holds_lines.values())) > 1:
            other, *_, one = sorted(holds_lines, key=holds_lines.__getitem__)
            raise InvalidRequest(f"{one} holds batch lines, but {other} does not: run them apart")
        return any(holds_lines.values()) or not (holds_lines or self.served[""].task)  # as an empty file may


def _prompts(options: RunOptions, step: ModelOptions, served: Served, columns: Sequence[str]) -> Prompts:
    media = IMAGE_URL if options.images or options.image_column else AUDIO_URL if options.audio else None
    return Prompts(
        **step.model_dump(include={"pool_task", "column", "template", "ask", "system"}),
        task=None if served.is_guess else served.task or "generate",
        is_chat=bool(served.is_chat or step.system),
        media=media if served.task == "generate" else None,
        known=columns,
    )
