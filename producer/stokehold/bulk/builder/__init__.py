"""Turns a run's options into a source, a list of steps and a sink. None of those reads the options."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa

from stokehold.bulk.batch import IDENTITY, ROW_HASH, Step, through
from stokehold.bulk.builder.inputs import Input, Sink
from stokehold.bulk.builder.steps import Steps
from stokehold.bulk.cells import BATCH_ROWS
from stokehold.bulk.column_types import free_name
from stokehold.bulk.migrations.first_release import READER_VERSION, misreading
from stokehold.bulk.options import RunOptions
from stokehold.bulk.places import Location
from stokehold.bulk.sending.planner import Planner
from stokehold.bulk.sending.rows import Rows
from stokehold.bulk.sending.sender import Sender
from stokehold.bulk.served import Models, Served
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.output import Contents, Mode, Output
from stokehold.bulk.sinks.table import TableSink
from stokehold.bulk.steps.function import Function
from stokehold.bulk.steps.keep import Keep
from stokehold.bulk.steps.model.step import ModelStep
from stokehold.bulk.steps.select import Checksums, Limit, RandomRows, Unfinished
from stokehold_core.jobs.errors import InvalidRequest

_GROUP_WINDOW = 10_000  # rows, for an input that is read only once
_SLOW_ROWS = 512  # of documents or images, that are gathered for tasks. More would keep the engine waiting.
_QUICK_ROWS = BATCH_ROWS // 2  # so that a batch that is nearly full does not wait for a second
# Settings, on which a resumed run must agree.
_ALWAYS_STORED = {"format", "delimiter", "encoding"}
_STORED_IF_USED = {"documents", "images", "audio", "image_column", "chunk_tokens", "chunk_overlap"}
_BUDGET = "the room for a chunk"


def sink_for(output: Any, options: RunOptions) -> Sink:
    if options.preview:
        return TableSink("preview")
    if output is None:
        raise InvalidRequest("name the output, or ask for a preview")
    mode = Mode(
        overwrite=options.overwrite,
        update=options.update,
        retry_failed=options.retry_failed,
        accepts_errors=not options.stop_after_failures,
    )
    return Output(Location.at(output), mode)


class Pipeline:
    """Building one checks the input and the options, and writes nothing. `models` are the fleet's."""

    def __init__(self, data: Any, sink: Sink, options: RunOptions, served: dict[str, Served], models: Models):
        self.sink, self.served, self.options = sink, served, options
        self.input = input = Input(data, sink, options, served)
        self.asking = asking = Steps(input, models)
        self.limit = Limit(options.limit, lasts=input.source.lasts)
        self.keep = self._keep()
        self.senders = [step for step in asking.steps if isinstance(step, Sender)]

        self.steps: list[Step] = [*input.split]
        if isinstance(sink, Output) and not input.source.files:
            self.steps.append(Checksums([*asking.reads, *input.kept], sink.check_batch))
        self.steps.append(self.limit)
        if options.preview:
            self.steps.append(RandomRows(options.preview))
        self.steps += [Unfinished(sink.missing, options.copies), self.keep, *asking.steps]

        schema = pa.schema([*IDENTITY, *self.keep.adds, *asking.fields])
        most_rows = options.limit and self.output_rows(options.limit)
        self.contents = Contents(schema, self._origin(), self._adopt, self._reread, most_rows)

    def tables(self) -> Iterator[pa.Table]:
        """The rows for the sink, once it is open. They come while the senders serve."""
        if self.sink.tally.ok or (self.sink.is_update and self.options.retry_failed):
            for breaker in self.asking.breakers:  # the settings are known to work
                breaker.limit = 0
        self._plan_first_model()
        return (batch.table for batch in through(self.steps, self.input.read(self.asking.reads)))

    def finish(self) -> None:
        if isinstance(sink := self.sink, Output):
            if (unread := self.rows - self.output_rows(self.limit.rows)) and self.options.limit is None:
                raise sink.refusal(f"it has {unread} rows that the input does not")
            for answers in self.asking.answers:
                answers.close()
                sink.notes += answers.notes()
            sink.finish(self.rows, is_whole=not self.limit.left_rows, removed=self.removed)

    def close(self) -> None:
        for answers in self.asking.answers:
            answers.close()
        self.sink.close()

    @property
    def total(self) -> int | None:
        """The input's rows or chunks: an estimate, until all have been read."""
        if self.limit.has_ended:
            return self.limit.rows
        counts = (self.input.total, self.options.limit)
        return min((count for count in counts if count is not None), default=None)

    def output_rows(self, input_rows: int) -> int:
        return min(input_rows, self.options.preview or input_rows) * self.options.copies

    @property
    def rows(self) -> int:
        """The output's, once those read so far are written."""
        skipped = sum(step.skipped for step in self.steps if isinstance(step, Unfinished))
        return self.sink.resumed + self.output_rows(self.limit.rows) - skipped

    @property
    def removed(self) -> int:
        return self.asking.answers[0].removed if self.sink.is_update else 0

    def _keep(self) -> Keep:
        names, taken = self.input.kept, [field.name for field in (*IDENTITY, *self.asking.fields)]
        fields = {}
        for name, type in self.input.types(names, typed=self.sink.is_typed).items():
            fields[name] = pa.field(free_name(name, "input_", taken + names) if name in taken else name, type)
        return Keep(fields)

    def _plan_first_model(self) -> None:
        """Its rows are gathered and sorted. Later steps take them as they come."""
        options, source, steps, first = self.options, self.input.source, self.asking.steps, self.senders[0]
        before = [step for step in steps[: steps.index(first)] if not isinstance(step, Unfinished)]

        def read_again() -> Iterator[Rows]:
            left = [Limit(options.limit, lasts=True), Unfinished(self.sink.missing, 1), *before]
            batches = through(left, self.input.open().batches(self.asking.reads))
            return chain.from_iterable(map(first.prompts, batches))

        is_costly = source.is_slow or options.image_column or options.chunk_tokens or options.preview
        has_function = any(isinstance(step, Function) for step in before)
        plans_all = source.lasts and options.group_window is None and not (is_costly or has_function)
        window = _GROUP_WINDOW if options.group_window is None else options.group_window
        gather = _SLOW_ROWS if source.is_slow else _QUICK_ROWS if source.lasts or self.sink.is_update else 1
        first.planner = Planner(self.sink.scratch, gather, window, read_again if plans_all else None)

    def _origin(self) -> Origin:
        options, input, earlier = self.options, self.input, self.sink.earlier()
        steps = dict(self.asking.settings)
        settings = steps.pop("", {"task": "steps"})
        if not input.has_batch_lines:
            settings |= options.model_dump(include=_ALWAYS_STORED) | {"keep": input.kept}
        settings |= options.model_dump(include=_STORED_IF_USED, exclude_defaults=True)
        if options.chunk_tokens:  # a check before the model is up cannot know it, and so lets it pass
            budget = self.served[input.first_step].budget
            settings[_BUDGET] = budget.tokens if budget else earlier and earlier.settings.get(_BUDGET)
        origin = Origin(
            settings=settings,
            steps=steps,
            samples=self.asking.samples,
            files=input.source.files,
            revisions={s.model.name: s.revision for s in self.served.values() if s.model and s.revision},
            reader_version=READER_VERSION,
            read_by=input.source.read_by,
            has_validators=any(isinstance(step.json_schema, type) for step in options.model_steps.values()),
        )
        if earlier and earlier.reader_version < READER_VERSION:
            prompts = input.prompts(input.first_step)
            named, reads = [*prompts.named, *options.keep], [*prompts.reads, *options.keep]
            origin.misreading = misreading(input.source, earlier.files, named, reads)
        return origin

    def _adopt(self, stored: pa.Schema) -> pa.Schema:
        """The columns with which an output goes on."""
        self.keep.adopt(stored)
        fields = {field.name: field for field in (*self.contents.schema, *self.keep.adds)}
        return pa.schema(fields[name] for name in stored.names if name in fields)

    def _reread(self) -> Iterator[pa.Table]:
        """Every row of a plain run, done or not, with its kept columns and the hash of what it sends."""
        input, step = self.input, self.asking.steps[0]
        if isinstance(step, ModelStep) and input.source.lasts:
            for batch in through([*input.split, self.keep], input.read(self.asking.reads, input.open())):
                hashes = step.questions[0].prepare(batch).table[ROW_HASH.name]
                yield batch.table.drop_columns("error").append_column(ROW_HASH, hashes)
