"""The answers that a run need not ask for again: those that runners saved, and in an update, the output's."""

import time
from collections.abc import Iterator
from functools import reduce
from operator import or_

import pyarrow as pa
import pyarrow.compute as pc

from stokehold.bulk.batch import ROW_HASH, column_of, hash_column
from stokehold.bulk.column_types import conformed
from stokehold.bulk.migrations.corrections import EVERY_ROW, JUDGED_BY, files_read_alike, needs_no_entities
from stokehold.bulk.sinks.checkpoint import Origin
from stokehold.bulk.sinks.formats import Sink
from stokehold.bulk.sinks.resume import Contents, Mode
from stokehold.bulk.sinks.saved import SavedAnswers
from stokehold.bulk.sinks.state import State
from stokehold.bulk.sinks.tally import Tally


class StoredAnswers:
    """`sink` is the output as the run found it, and `before` counts its rows."""

    def __init__(
        self, state: State, sink: Sink, before: Tally, contents: Contents, mode: Mode, is_update: bool
    ) -> None:
        self._state, self._sink, self.before, self._is_update = state, sink, before, is_update
        self._contents, self._origin, self._is_retry = contents, contents.origin, mode.retry_failed
        self.reasons: dict[str, str] = {}  # by step, why none of the output's answers stand
        parents = [state.answers_of_runs, state.answers_of_updates] if is_update else [state.answers_of_runs]
        folders = (folder for parent in parents for folder in (parent, *parent.children()))
        self._earlier = [SavedAnswers(each, origin) for each in folders if (origin := state.origin_in(each))]
        for origin in [sink.origin, *(saved.origin for saved in self._earlier)]:
            self._take_revisions(origin)
        self.new = SavedAnswers(parents[-1] / str(time.time_ns()), self._origin)
        self.new.begin()

    def read(self, step: str, schema: pa.Schema) -> Iterator[pa.Table]:
        """These columns, and then whether each answer `stands`, and whether it `is_saved`."""
        if self._is_update and self.before.rows:
            yield from self._in_output(step, schema)
        for saved in [*self._earlier, self.new]:
            if self._why_none_stand(saved.origin, step):
                continue
            outdated, _ = self._outdated(saved.origin, step, with_failed=saved is not self.new)
            for table in self._unwritten(saved, step):
                if set(schema.names) - set(self._origin.samples) <= set(table.column_names):
                    yield _marked(table, schema, outdated, is_saved=True)

    def unhashed_files(self) -> list[str]:
        """The files whose rows in the output have no hashes, but are known to be unchanged."""
        stored = None if self._sink.origin.steps or not self._is_update else self._sink.stored_schema()
        if stored is None or ROW_HASH.name in stored.names or self._origin.misreading:
            return []
        return files_read_alike(self._sink.origin.model_dump(), self._origin.model_dump())

    def _in_output(self, step: str, schema: pa.Schema) -> Iterator[pa.Table]:
        outdated, reads = self._outdated(self._sink.origin, step, with_failed=self._is_retry)
        columns = [*schema, *(f for f in self._contents.schema if f.name in reads - set(schema.names))]
        if reason := self._why_none_stand(self._sink.origin, step) or self._lacking_column(step, schema):
            self.reasons[step], outdated = reason, [EVERY_ROW]
            columns = [*self.before.earlier_rows.key, ROW_HASH.with_name(hash_column(step))]
        for table in self._sink.read(pa.schema(columns)):
            yield _marked(table, schema, outdated, is_saved=False)

    def _unwritten(self, saved: SavedAnswers, step: str) -> Iterator[pa.Table]:
        """A run's answers, unlike an update's, may be in the output too, and must not count twice."""
        is_of_a_run = self._state.answers_of_runs.holds(saved.folder)
        for table in saved.read(step):
            if is_of_a_run and saved.origin.samples == self._sink.origin.samples:
                held = self.before.earlier_rows.get(table)
                table = table.filter(~(held.any(axis=1) if self._is_update else held.all(axis=1)))
            yield table

    def _why_none_stand(self, earlier: Origin, step: str) -> str | None:
        if step not in earlier.step_names:
            return "the output had other steps"
        for fault, rows in self._contents.corrections_since(earlier).items():
            if rows is EVERY_ROW:
                return fault
        return earlier.answers_difference(self._origin, step, is_retry=self._is_retry)

    def _outdated(
        self, earlier: Origin, step: str, *, with_failed: bool
    ) -> tuple[list[pc.Expression], set[str]]:
        """The conditions under which an answer does not stand, and the columns that they read."""
        conditions = list(self._contents.corrections_since(earlier).values())
        reads = set(JUDGED_BY if conditions else ())
        if with_failed:
            reads.add(error := column_of(step, "error"))
            conditions.append(pc.field(error).is_valid())
        if earlier.has_lower_limit(self._origin, step):
            reads.add(reason := column_of(step, "finish_reason"))
            conditions.append(pc.field(reason) == "length")
        return conditions, reads

    def _lacking_column(self, step: str, schema: pa.Schema) -> str | None:
        stored, was = self._sink.stored_schema() or schema, self._sink.origin.settings
        held = {*stored.names, *self._origin.samples, hash_column(step)}
        if was["task"] == "pool":  # a stored `label` or `score` may have been a kept column
            held -= set(was["keep"]) - set(self._origin.settings["keep"])
            if "entities" not in held and needs_no_entities(stored, self._sink.read):
                held.add("entities")
        lacking = [name for name in schema.names if name not in held]
        return f"the output has no answers in a column {lacking[0]}" if lacking else None

    def _take_revisions(self, earlier: Origin) -> None:
        """With no worker up, a model's revision is known only from the runs whose answers stand."""
        for step in self._origin.step_names:
            model = self._origin.settings_of(step).get("model")
            if model in earlier.revisions and not self._why_none_stand(earlier, step):
                self._origin.revisions.setdefault(model, earlier.revisions[model])
                if model in earlier.adapted and model not in self._origin.adapted:
                    self._origin.adapted.append(model)


def _marked(table: pa.Table, schema: pa.Schema, outdated: list[pc.Expression], *, is_saved: bool) -> pa.Table:
    stands = pa.repeat(True, len(table))
    if outdated:
        from pyarrow.dataset import dataset  # which is slow to import

        is_outdated = pc.coalesce(reduce(or_, outdated), pc.scalar(False))
        stands = dataset(table).to_table({"stands": ~is_outdated}, use_threads=False)["stands"]
    table = conformed(table, schema).append_column("stands", stands)
    return table.append_column("is_saved", pa.repeat(is_saved, len(table)))
