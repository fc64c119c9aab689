"""Turns a run's options into a source, a list of steps and a sink. No part of a run reads the options."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from math import prod
from typing import Any

import pyarrow as pa

from stokehold.bulk.batch import ERROR, IDENTITY, ROW_HASH, Batch, CircuitBreaker, Step, column_of
from stokehold.bulk.cells import AUDIO_URL, BATCH_ROWS, IMAGE_URL, PAGE, find, fold, spellings_of
from stokehold.bulk.column_types import JSON, free_name
from stokehold.bulk.migrations.first_release import READER_VERSION, misreading
from stokehold.bulk.options import PARAMS, FunctionOptions, ModelOptions, RunOptions
from stokehold.bulk.places import Place
from stokehold.bulk.sending.planner import Planner
from stokehold.bulk.sending.rows import Rows, Target, gathered
from stokehold.bulk.sending.sender import Sender
from stokehold.bulk.served import Served
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.output import Contents, Mode, Output
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.sources import Reading, Source, kind_named_by
from stokehold.bulk.steps.answers import StepAnswers
from stokehold.bulk.steps.carry import Carry
from stokehold.bulk.steps.columns import answer_columns
from stokehold.bulk.steps.condition import Condition
from stokehold.bulk.steps.function import Function, columns_added_by
from stokehold.bulk.steps.keep import Keep, kept_types
from stokehold.bulk.steps.model.batch_lines import BatchLines, holds_batch_lines
from stokehold.bulk.steps.model.prompts import Prompts, Wording
from stokehold.bulk.steps.model.question import Question, Titles, one_pass_share, params_column
from stokehold.bulk.steps.model.step import ModelStep
from stokehold.bulk.steps.select import Checksums, Limit, RandomRows, Samples, Unfinished
from stokehold.bulk.steps.split import CHUNK_COLUMNS, Split, own_name
from stokehold_core.celery.messages import check_extra
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown
from stokehold_core.store.records import Registration

Sink = Output | TableSink

_GROUP_WINDOW = 10_000  # rows, for an input that is read only once
_SLOW_ROWS = 512  # of documents or images, that are gathered for tasks. More would keep the engine waiting.
_KINDS_OF_INPUT = ("format", "documents", "images", "audio")
_NOT_FOR_LINES = ("params", "column", "template", "ask", "chat", "system", "keep", "pool_task", "preview")
# Settings, on which a resumed run must agree. Of the last group, only those that are used are stored.
_OF_A_STEP = {"pool_task", "column", "template", "system", "dtype"}
_OF_THE_INPUT = {"format", "delimiter", "encoding"}
_IF_USED = {
    "ask",
    "when",
    "samples",
    "documents",
    "images",
    "audio",
    "image_column",
    "chunk_tokens",
    "chunk_overlap",
}
_BUDGET = "the room for a chunk"


def parse_options(data: Any, given: Mapping[str, Any]) -> RunOptions:
    """To name report.pdf or *.xlsx is to ask for that kind of file."""
    return RunOptions.of({**given, **({} if any(map(given.get, _KINDS_OF_INPUT)) else kind_named_by(data))})


def sink_for(output: Any, options: RunOptions) -> Sink:
    """With no output, and in a preview, the rows stay in memory."""
    if output is None or options.preview:
        return TableSink("preview" if options.preview else "map")
    mode = Mode(
        overwrite=options.overwrite,
        update=options.update,
        retry_failed=options.retry_failed,
        accepts_errors=not options.stop_after_failures,
        is_limited=options.limit is not None,
    )
    return Output(Place.at(output), mode)


def columns_read(options: RunOptions, columns: list[str]) -> list[str]:
    """Those of a table that a run may need. Where that is not plain to see, all."""
    if not (step := options.model_steps.get("")):
        return columns
    words = step.model_dump(include={"pool_task", "column", "template", "ask", "system"})
    media = IMAGE_URL if options.image_column else None
    prompts = [Prompts(Wording(task, media=media, **words), columns) for task in PARAMS]
    reads = [
        options.image_column or "",
        *map(params_column, PARAMS),
        *(name for p in prompts for name in p.reads),
    ]
    return spellings_of(reads, columns) if any(each.fits(columns) for each in prompts) else columns


def through(steps: Iterable[Step], batches: Iterator[Batch]) -> Iterator[Batch]:
    return reduce(lambda rows, step: step.apply(rows), steps, batches)


class Pipeline:
    """Building one checks the input and the options, and writes nothing. `models` are the fleet's."""

    def __init__(
        self,
        data: Any,
        sink: Sink,
        options: RunOptions,
        served: Mapping[str, Served],
        models: Mapping[str, Registration],
    ) -> None:
        self.sink, self._data, self._options, self._served = sink, data, options, served
        self.senders: list[Sender] = []
        self.answers: list[StepAnswers] = []
        self.breakers: list[CircuitBreaker] = []
        self.copies = prod(step.samples or 1 for step in options.model_steps.values())  # of each input row
        self.models = list(dict.fromkeys(each.model.name for each in served.values() if each.model))
        self.reads: list[str] = []  # the input's columns
        self.text_columns: dict[str, str] = {}  # that are cut into chunks, by source
        self._first = next(iter(options.model_steps))
        self._samples: dict[str, int] = {}
        self._added: list[pa.Field] = []  # the steps' columns so far
        self._typed: dict[str, pa.Field] = {}  # the input's columns that SQL and functions get
        self._settings: dict[str, dict[str, Any]] = {}  # by step
        self._carry, self.keep, self._asking = Carry(), Keep({}), list[Step]()

        self.source = self._open_source()
        self._columns = self._source_columns()
        self._inputs = list(dict.fromkeys(chain.from_iterable(self._columns.values())))
        self._split = self._new_split()
        if self._has_batch_lines():
            schema, settings = self._add_batch_lines(models)
        else:
            schema, settings = self._add_steps()
        self.limit = Limit(options.limit, lasts=self.source.lasts)
        self.steps: list[Step] = [
            *self._split,
            *(
                []
                if self.source.files or isinstance(sink, TableSink)
                else [Checksums(self._all_reads(), sink.check_batch)]
            ),
            self.limit,
            *([RandomRows(options.preview)] if options.preview else []),
            Unfinished(sink.missing, self.copies),
            self.keep,
            *self._asking,
        ]
        self.contents = Contents(
            schema=schema,
            origin=self._origin(settings),
            adopt=partial(self._adopt, schema),
            reread=self._reread,
            has_validators=any(isinstance(s.json_schema, type) for s in options.model_steps.values()),
        )

    def batches(self) -> Iterator[Batch]:
        """The rows for the sink, once it is open and while the senders serve."""
        self._arrange()
        return through(self.steps, self.read())

    def read(self, source: Source | None = None) -> Iterator[Batch]:
        return (source or self.source).batches([*self._all_reads(), *(CHUNK_COLUMNS if self._split else ())])

    @property
    def total(self) -> int | None:
        """The input's rows or chunks: an estimate, until all have been read."""
        if self.limit.has_ended:
            return self.limit.rows
        total = self.source.total
        for split in self._split:
            total = total and round(total * split.growth)
        return min((count for count in (total, self.limit.limit) if count is not None), default=None)

    # The source

    def _open_source(self) -> Source:
        options, steps = self._options, self._options.steps
        first = self._prompts(self._first)
        named = [name for step in steps for name in self._names_in(step)]
        reading = Reading(
            **options.model_dump(include={*_OF_THE_INPUT, *_KINDS_OF_INPUT, "image_column"}),
            scenes=options.images and self._served[self._first].task == "pool",
            named=(*named, *options.keep),
            usual=() if first.named else tuple(first.reads),
            fits=first.fits if self._first == next(iter(steps)) else lambda _: True,
        )
        return Source(self._data, reading, self.sink.holds, self.sink.was_begun())

    def _names_in(self, name: str) -> list[str]:
        """What may be a column, in the user's words for this step."""
        step = self._options.steps[name]
        if isinstance(step, FunctionOptions):
            return [*step.reads, *_words(step.when)]
        prompts = self._prompts(name)
        return [*prompts.named, *prompts.system_names, *_words(step.when)]

    def _source_columns(self) -> dict[str, list[str]]:
        if not self._options.chunk_tokens:
            return self.source.columns
        return {name: [*map(own_name, own), *CHUNK_COLUMNS] for name, own in self.source.columns.items()}

    def _new_split(self) -> list[Split]:
        if not (tokens := self._options.chunk_tokens):
            return []
        prompts = self._prompts(self._first, list(chain.from_iterable(self.source.columns.values())))
        for name in (name for name in (*prompts.named, *prompts.system_columns) if own_name(name) != name):
            raise InvalidRequest(f"chunks add a column called {name!r}, so the prompt cannot use that name")
        self.text_columns = {
            name: prompts.text_column(name, own) for name, own in self.source.columns.items()
        }
        budget, overlap = self._served[self._first].budget, self._options.chunk_overlap
        return [Split(budget, tokens, overlap, self.text_columns.__getitem__, prompts.frames_of_questions)]

    def _kept_names(self) -> list[str]:
        """A row's page and its chunk's offsets come through as kept columns do."""
        options = self._options
        has_pages = options.documents or (options.images and self._served[self._first].task == "generate")
        places = [*([PAGE.name] if has_pages else []), *(CHUNK_COLUMNS if self._split else ())]
        if not places:
            return list(options.keep)
        renamed = [
            own_name(n) if self._split and find(own_name(n), self._inputs) else n for n in options.keep
        ]
        texts = self.text_columns.values() if isinstance(self.sink, TableSink) else ()
        return list(dict.fromkeys([*places, *renamed, *texts]))

    def _all_reads(self) -> list[str]:
        return [*self.reads, *self._kept_names()]

    def _types(self, names: Sequence[str], *, typed: bool) -> dict[str, pa.DataType]:
        """The source knows a column that chunks have renamed by its old name, and theirs not at all."""
        added = CHUNK_COLUMNS if self._split else ()
        old = {n: next((c for c in added if fold(n) == own_name(c)), n) for n in names if n not in added}
        source = self.source
        types = kept_types(list(old.values()), source.columns, source.schemas, source.preview, typed=typed)
        return {name: types[old[name]] if name in old else pa.int64() if typed else JSON for name in names}

    # The steps

    def _has_batch_lines(self) -> bool:
        options, step = self._options, self._options.model_steps[self._first]
        if self._first or step.column or step.template or step.ask or options.image_column:
            return False
        columns, schemas = self.source.columns, self.source.schemas
        with_lines = [name for name in columns if holds_batch_lines(columns[name], schemas[name])]
        if options.chunk_tokens or options.format == "excel":
            return False
        if with_lines and (other := next((name for name in columns if name not in with_lines), None)):
            raise InvalidRequest(f"{with_lines[0]} holds batch lines, but {other} does not: run them apart")
        return bool(with_lines or not (columns or self._served[""].task))  # an empty file needs no task

    def _add_batch_lines(self, models: Mapping[str, Registration]) -> tuple[pa.Schema, dict[str, Any]]:
        given = dict(self._options) | dict(self._options.steps[""])
        for name in filter(given.get, _NOT_FOR_LINES):
            raise InvalidRequest(f"{name} does not apply to batch lines, which carry their own requests")
        model = self._served[""].model
        lines = BatchLines(models, model, self._new_sender(), self.sink.check_revision)
        for name in self.source.columns:
            lines.check(name, partial(self.source.preview, name, []))
        self._asking.append(lines)
        return lines.schema, {"model": model and model.name, "task": "batch lines"}

    def _add_steps(self) -> tuple[pa.Schema, dict[str, Any]]:
        options = self._options
        for name, step in options.steps.items():
            try:
                self._add_function(name, step) if isinstance(step, FunctionOptions) else self._add_model(
                    name, step
                )
            except InvalidRequest as error:
                raise type(error)(f"step {name}: {error}") if name else error from None
        if self._first:
            self._asking[:0] = [Keep(self._typed), self._carry]
            self._added.append(ERROR)
            self.reads = list(dict.fromkeys([*self._typed, *self._carry.names]))
        names, taken = self._kept_names(), [field.name for field in (*IDENTITY, *self._added)]
        titles = {
            name: free_name(name, "input_", [*taken, *names]) if name in taken else name for name in names
        }
        types = self._types(list(titles), typed=self.sink.is_typed)
        self.keep = Keep({name: pa.field(title, types[name]) for name, title in titles.items()})
        settings = {"task": "steps"} | self._settings.pop("", {}) | {"keep": names}
        return pa.schema([*IDENTITY, *self.keep.adds, *self._added]), settings | options.model_dump(
            include=_OF_THE_INPUT
        )

    def _add_function(self, name: str, step: FunctionOptions) -> None:
        known = [
            *self._earlier(),
            *(column for column in self._inputs if column not in (IMAGE_URL, AUDIO_URL)),
        ]
        for column in (column for column in step.reads if not find(column, known)):
            raise InvalidRequest(f"reads: {unknown('column', column, known)}")
        reads = self._typed_fields(step.reads or known)
        schema = pa.schema((column, field.type) for column, field in reads.items())
        fields = [
            *columns_added_by(name, step.function, schema, step.adds),
            pa.field(f"{name}_error", pa.string()),
        ]
        condition = Condition(step.when, self._typed_fields(_words(step.when)))
        self._asking.append(
            Function(step.function, reads, condition, self._new_answers(name, fields), self._new_breaker())
        )
        self._settings[name] = {
            "task": "function",
            "version": step.version,
            "when": step.when,
            "reads": list(reads),
        }
        self._settings[name]["schema"] = {field.name: str(field.type) for field in fields}

    def _add_model(self, name: str, step: ModelOptions) -> None:
        if step.samples:
            self._asking.append(samples := Samples(column_of(name, "sample"), step.samples))
            self._samples[samples.adds[0].name] = step.samples
            self._asking.append(Unfinished(self.sink.missing, self.copies // prod(self._samples.values())))
            self._add_fields(samples.adds)
        question, last = self._question(name, step), self._asking[-1] if self._asking else None
        if isinstance(last, ModelStep) and last.can_ask_too(question):
            last.questions.append(question)
        else:
            self._asking.append(ModelStep(question, self._new_sender(), step.dtype))

    def _question(self, name: str, step: ModelOptions) -> Question:
        options, served = self._options, self._served[name]
        if not (served.model and served.task):
            raise InvalidRequest("name the model, and the task: generate, embed or pool")
        parsed = PARAMS[served.task].join(*step.params)
        check_extra(parsed, served.model.allow_extra)
        if getattr(parsed, "stream", None):
            raise InvalidRequest("stream is for single jobs: a run writes whole answers")
        known = list(dict.fromkeys([*self._earlier(), *self._inputs]))
        prompts = self._prompts(name, known)
        for source, own in ({"the rows": known} if name and self._inputs else self._columns).items():
            prompts.check(source, own, options.keep)
        reads = [*prompts.reads, params_column(served.task)]
        columns = answer_columns(
            served.task,
            parsed.given(),
            pool_task=step.pool_task,
            dtype=step.dtype,
            labels=step.labels,
            schema=step.json_schema,
            ask=list(step.ask),
            audio=prompts.wording.media == AUDIO_URL,
        )
        params = columns.params(parsed.given())
        if options.preview and (prompts.wording.is_chat or prompts.wording.media):
            params["return_prompt_text"] = True

        self._settings[name] = (
            {"model": served.model.name, "model's source": served.model.source, "task": served.task}
            | {"chat": served.is_chat, **step.model_dump(include=_OF_A_STEP)}
            | step.model_dump(include=_IF_USED, exclude_defaults=True)
            | {f"params.{key}": value for key, value in parsed.given().items()}
            | dict(columns.settings)
            | ({"system's columns": prompts.system_columns} if prompts.system_columns else {})
        )
        self.reads = reads
        condition = Condition(step.when, self._typed_fields(_words(step.when))) if name else None
        carried = {
            own: own if own in self._earlier() else self._carry.column_for(own)
            for own in spellings_of(reads, known)
        }
        # Release 0.1 had no `score` or `label` for pool, so a kept column with such a name must keep it.
        reserved = self._kept_names() if served.task == "pool" and not name else []
        titles = Titles.of(name, columns, reserved, shows_prompt=bool(options.preview))
        target = Target(served.model.name, served.task, step.pool_task, len(step.ask), one_pass_share(params))
        answers = self._new_answers(name, titles.fields)
        return Question(
            target,
            prompts,
            params,
            columns,
            titles,
            answers,
            self._columns,
            condition,
            carried if name else None,
        )

    def _prompts(self, name: str, columns: Sequence[str] = ()) -> Prompts:
        """A step gets the row's image or recording, unless it reads an earlier step's answer."""
        options, step, served = self._options, self._options.model_steps[name], self._served[name]
        media = IMAGE_URL if options.images or options.image_column else AUDIO_URL if options.audio else None
        wording = Wording(
            **step.model_dump(include={"pool_task", "column", "template", "ask", "system"}),
            task=served.task or "generate",
            is_chat=bool(served.is_chat or step.system),
            media=media if served.task == "generate" else None,
        )
        prompts = Prompts(wording, columns)
        is_later = spellings_of(prompts.named, self._earlier()) if name != self._first else None
        return Prompts(replace(wording, media=None), columns) if is_later else prompts

    def _earlier(self) -> list[str]:
        """The columns of the steps so far."""
        hashes = {answers.hash for answers in self.answers}
        return [field.name for field in self._added if field.name not in hashes]

    def _typed_fields(self, names: Iterable[str]) -> dict[str, pa.Field]:
        """Each of these names that is a column, with its field in the batches' tables."""
        added = {field.name: field for field in self._added}
        found = spellings_of(names, [*self._earlier(), *self._inputs])
        new = self._types([name for name in found if name not in added | self._typed], typed=True)
        self._typed |= {name: pa.field(f"_value.{name}", type) for name, type in new.items()}
        return {name: added.get(name) or self._typed[name] for name in found}

    def _add_fields(self, fields: Iterable[pa.Field]) -> None:
        for field in fields:
            if self._first and find(field.name, [other.name for other in (*IDENTITY, ERROR, *self._added)]):
                raise InvalidRequest(f"the output would have two columns called {field.name!r}")
            self._added.append(field)

    def _new_answers(self, name: str, fields: Sequence[pa.Field]) -> StepAnswers:
        self.answers.append(answers := StepAnswers(name, fields, self.sink, self._samples, self._columns))
        self._add_fields(answers.schema)
        return answers

    def _new_breaker(self) -> CircuitBreaker:
        self.breakers.append(breaker := CircuitBreaker(self._options.stop_after_failures))
        return breaker

    def _new_sender(self) -> Sender:
        self.senders.append(sender := Sender(self._options.batch_size, self._new_breaker()))
        return sender

    def _arrange(self) -> None:
        """The first model's rows are gathered and sorted. Later steps take them as they come."""
        options, source = self._options, self.source
        step = next(step for step in self._asking if isinstance(step, ModelStep | BatchLines))
        before = self._asking[: self._asking.index(step)]

        def read_again() -> Iterator[Rows]:
            steps = [Limit(options.limit, lasts=True), Unfinished(self.sink.missing, 1), *before]
            stateless = [s for number, s in enumerate(steps) if number < 2 or not isinstance(s, Unfinished)]
            batches = through(stateless, self._open_source().batches(self.reads))
            return chain.from_iterable(map(step.prompts, batches))

        is_costly = source.is_slow or options.image_column or self._split or options.preview
        is_costly = is_costly or any(isinstance(earlier, Function) for earlier in before)
        plans_all = source.lasts and not is_costly and options.group_window is None
        window = _GROUP_WINDOW if options.group_window is None else options.group_window
        planner = Planner(step.sender, self.sink.scratch, window, read_again if plans_all else None)

        def arrange(pieces: Iterator[Rows]) -> Iterator[Rows]:
            if source.lasts or self.sink.is_update or options.preview:
                pieces = gathered(pieces, _SLOW_ROWS if source.is_slow else BATCH_ROWS)
            return planner.order(pieces, step) if window else pieces

        step.arrange = arrange

    # The sink

    def _origin(self, settings: dict[str, Any]) -> Origin:
        options, source, earlier = self._options, self.source, self.sink.earlier()
        settings = settings | options.model_dump(include=_IF_USED, exclude_defaults=True)
        if self._split:  # a check before the model is up cannot know it, and so lets it pass
            budget = self._served[self._first].budget
            settings[_BUDGET] = budget.tokens if budget else earlier and earlier.settings.get(_BUDGET)
        fault = None
        if earlier and earlier.reader_version < READER_VERSION:
            prompts = self._prompts(self._first)
            named, reads = [*prompts.named, *options.keep], [*prompts.reads, *options.keep]
            fault = misreading(source, earlier.files, named, reads)
        return Origin(
            settings=settings,
            steps=self._settings,
            samples=self._samples,
            files=source.files,
            revisions={s.model.name: s.revision for s in self._served.values() if s.model and s.revision},
            reader_version=READER_VERSION,
            read_by=source.read_by,
            misreading=fault,
        )

    def _adopt(self, schema: pa.Schema, stored: pa.Schema) -> pa.Schema:
        """The columns with which an output goes on."""
        self.keep.adopt(stored)
        fields = {field.name: field for field in (*schema, *self.keep.adds)}
        return pa.schema(fields[name] for name in stored.names if name in fields)

    def _reread(self) -> Iterator[pa.Table]:
        """Every row, done or not, with its kept columns and what it sends."""
        step = self._asking[0]
        if isinstance(step, BatchLines) or not self.source.lasts:
            return
        for batch in through([*self._new_split(), self.keep], self.read(self._open_source())):
            table = batch.table.drop_columns("error")
            if isinstance(step, ModelStep):
                table = table.append_column(ROW_HASH, step.questions[0].prepare(batch).table[ROW_HASH.name])
            yield table


def _words(sql: str | None) -> list[str]:
    """Whatever may be a column's name in it."""
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]+)"|(\w+)', sql or "")]
