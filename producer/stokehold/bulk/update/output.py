"""An output that is being updated. It stays as it was until the new one is whole, and no worse."""

import tempfile
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stokehold.bulk.options import RunOptions
from stokehold.bulk.plain_rows import PlainRows
from stokehold.bulk.scratch import KeyFile, RowFile
from stokehold.bulk.update.matching import EQUALS_ONE_TO_RUN, REFUSED, STORED, TO_RUN, Matches, match
from stokehold.bulk.update.spool import Spool
from stokehold.bulk.work import IDENTITY, ROW_HASH, Layout, Rows
from stokehold.bulk.write.checkpoint import Checkpoint, Origin
from stokehold.bulk.write.jsonl_sink import JsonlSink
from stokehold.bulk.write.migrations import CHOSEN_BY, Choice, corrections, every_row
from stokehold.bulk.write.output import Output, ReadWhole, Sink
from stokehold.bulk.write.parquet_sink import ParquetSink
from stokehold.bulk.write.tally import Tally, are_cut, have_failed
from stokehold_core.jobs.errors import InvalidRequest, JobFailed, StokeholdError


class UpdatedOutput(Output):
    """While rows run, its sink and checkpoint are those of the new answers, which a kill does not lose.

    It also serves a retry of cut answers, which must not go before the longer ones have come.
    """

    _scratch: tempfile.TemporaryDirectory[str] | None = None
    _first_error: str | None = None

    def open(self, layout: Layout, origin: Origin, options: RunOptions, read_whole: ReadWhole) -> None:
        if not isinstance(layout, PlainRows):
            raise InvalidRequest("update does not apply to batch lines: write them to another output")
        self._layout, self._origin, self._options = layout, origin, options
        self._old_sink, self._old_checkpoint = self._sink_for(layout.schema), self.checkpoint
        with self._writing():
            self._claim(self._old_sink, overwrite=False)
            self._staging.prepare()
            self._scratch = tempfile.TemporaryDirectory(
                dir=self._staging.scratch.path if self.place.is_local else None, ignore_cleanup_errors=True
            )
            self._folder = Path(self._scratch.name)
            self._open_old_answers()
            self._open_new_answers()
            self.checkpoint.save(origin)
        self._sink = self._new_answers

    def _open_old_answers(self) -> None:
        self._unchanged_files: list[str] = []
        self._before, self._outdated = Tally(), list[Choice]([every_row])
        if (earlier := self._old_checkpoint.load()) is None:
            self._old_checkpoint.save(self._origin)  # marks the place as a run's own
            return
        self._old_sink.repair()
        for table in self._old_sink.scan():
            self._before.count(table)
        if (stored := self._old_sink.stored_schema()) is None:
            return
        reason, outdated = self._outdated_in(earlier)
        if not self._options.update and (difference := earlier.difference(self._origin)):
            raise self._old_checkpoint.refusal(difference, can_update=True)
        if ROW_HASH.name not in stored.names:
            self._unchanged_files = earlier.files_read_alike(self._origin)
        if reason := reason or self._lacking_answer(earlier, stored):
            self.notes.append(f"no row was carried over, since {reason}")
        else:
            self._outdated = outdated

    def _open_new_answers(self) -> None:
        folder = self._staging.answers
        self.checkpoint = Checkpoint(folder, self.place)
        self._new_answers = ParquetSink(folder, folder, self._layout.schema)
        self._new_answers.repair()
        interrupted = self.checkpoint.load()
        reason, outdated = self._outdated_in(interrupted) if interrupted else ("", [])
        stored = self._new_answers.stored_schema()
        if not (interrupted and stored) or reason or self._lacking_answer(interrupted, stored):
            self._new_answers.clear()
        else:  # errors go too, since they may be why it stopped
            self._new_answers.drop(lambda table: _any_of([*outdated, have_failed], table))

    def _outdated_in(self, earlier: Origin) -> tuple[str | None, list[Choice]]:
        """Why none of an earlier run's answers stand, or else those of them that do not."""
        corrected = corrections(earlier, self._options)
        outdated = list(corrected.values())
        if self._options.retry_failed:
            earlier.allow_truncation(self._origin)
            outdated.append(have_failed)
        if earlier.allow_more_tokens(self._origin):
            outdated.append(are_cut)
        faults = (f"an earlier release {fault}" for fault, rows in corrected.items() if rows is every_row)
        if not (reason := next(faults, None) or earlier.answers_difference(self._origin)):
            # With no worker up, the revision is known only from earlier runs.
            self._origin.revisions = earlier.revisions | self._origin.revisions
            self._origin.adapted = sorted({*earlier.adapted, *self._origin.adapted})
        return reason, outdated

    def _lacking_answer(self, earlier: Origin, stored: pa.Schema) -> str | None:
        held = {*stored.names, ROW_HASH.name}
        if earlier.settings["task"] == "pool":  # a stored `label` or `score` may have been a kept column
            held -= set(earlier.settings["keep"]) - set(self._origin.settings["keep"])
            if "entities" not in held and self._holds_classes_or_scores(stored):
                held.add("entities")  # which earlier releases lacked, and such a model leaves null
        lacking = (field.name for field in self._layout.answer_fields if field.name not in held)
        return next((f"the output has no answers in a column {name}" for name in lacking), None)

    def _holds_classes_or_scores(self, stored: pa.Schema) -> bool:
        fields = [field for field in self._layout.answer_fields if field.name in ("label", "score")]
        tables = self._old_sink.read(pa.schema(field for field in fields if field.name in stored.names))
        return any(column.null_count < len(column) for table in tables for column in table.columns)

    def select(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """Reads the whole input before it gives any row."""
        with self._writing():
            self._spool = Spool(self._folder, self._layout)
        for rows in pieces:
            self._check_not_stopping()
            with self._writing():
                self._spool.add(rows)
        with self._writing():
            self._spool.close()
            found, self.removed = self._match(None)
            if self.removed and not self._options.update:
                raise self._old_checkpoint.refusal("the input has changed", can_update=True)
            self._count(found)
            self._is_to_run = found == TO_RUN
            del found
            yield from self._spool.rows_to_run(self._is_to_run)

    def select_again(self, read_again: Callable[[], Iterator[Rows]]) -> Iterator[Rows]:
        return self._spool.rows_to_run(self._is_to_run)

    def _match(self, answers: RowFile | None) -> Matches:
        """Copies the stored answers to `answers`, if it is given."""
        keys = KeyFile(self._folder / "stored.parquet", STORED)
        for sink, outdated in ((self._old_sink, self._outdated), (self._new_answers, [])):
            names = [ROW_HASH.name, *(CHOSEN_BY if outdated and every_row not in outdated else ())]
            is_whole = answers and every_row not in outdated
            fields = [field for field in self._layout.answer_fields if is_whole or field.name in names]
            for table in sink.read(pa.schema(IDENTITY + fields)):
                self._check_not_stopping()
                is_new = pa.repeat(sink is self._new_answers, len(table))
                stands = pa.array(~_any_of(outdated, table))
                keys.add(table.append_column("is_new", is_new).append_column("stands", stands))
                if answers:
                    answers.add(table if is_whole else self._no_answers(len(table)))
        keys.close()
        return match(self._spool.keys, keys, self._unchanged_files, self._folder)

    def _no_answers(self, count: int) -> pa.Table:
        schema = pa.schema(self._layout.answer_fields)
        return pa.table([pa.nulls(count, field.type) for field in schema], schema=schema)

    def _count(self, found: NDArray[np.signedinteger]) -> None:
        to_run, sharing, refused = (
            int((found == kind).sum()) for kind in (TO_RUN, EQUALS_ONE_TO_RUN, REFUSED)
        )
        self.carried = len(found) - to_run - sharing - refused
        # For the progress bar. The tally is exact again once the new output is written.
        self.tally.ok += self.carried
        self.tally.failed += refused
        said = f"update: {to_run:,} rows were run, {self.carried:,} were carried over"
        self.notes.append(f"{said}, and {sharing:,} share the answer of an equal row" if sharing else said)

    @property
    def successes(self) -> int:
        """Carried rows say nothing for the rest, unless rows that are known to fail are being retried."""
        return self.tally.ok - (0 if self._options.retry_failed else self.carried)

    def write(self, table: pa.Table) -> None:
        self._first_error = self._first_error or next(iter(table["error"].drop_null().to_pylist()), None)
        super().write(table)

    def finish(self, rows_read: int, *, is_whole: bool) -> None:
        with self._writing():
            self._new_answers.commit()
            self.tally = self._write_new_output()
            self._check_count(rows_read)
            if refusal := self._why_it_is_worse():
                self._staging.prepare()  # which frees the new output's disk space
                raise refusal
            self._check_lock()
            self._staging.commit(self._origin)
            self._staging.swap_if_committed(self._old_sink, self._old_checkpoint)
        self._sink, self.checkpoint = self._old_sink, self._old_checkpoint
        super().finish(rows_read, is_whole=is_whole)

    def _why_it_is_worse(self) -> StokeholdError | None:
        """A few changed rows may fail. Under other settings, rows that fail had answers before."""
        old, new = self._before, self.tally
        has_other_settings = every_row in self._outdated or are_cut in self._outdated
        has_too_many_errors = new.failed > (old.failed if has_other_settings else max(old.failed, new.ok))
        may_stop = self._options.stop_after_failures and has_too_many_errors
        if new.ok >= old.ok or (new.ok and not may_stop):
            return None
        loss = f"{self.place} stays as it was, since the update would leave {new.ok:,} answers of {old.ok:,}"
        advice = "add --stop-after-failures 0" if new.ok else "overwrite it"
        if not self._first_error:
            return InvalidRequest(f"{loss}: the input has no other row to run. If that is right, {advice}")
        errors = f"{new.failed:,} errors, such as: {self._first_error}"
        return JobFailed(f"{loss}, and {errors}\nIf that is right, {advice}")

    def _write_new_output(self) -> Tally:
        answers = RowFile(self._folder / "answers.arrow", pa.schema(self._layout.answer_fields))
        matches = self._match(answers)
        answers.close()
        folder, schema, tally = self._staging.next, self._versioned(self._layout.schema), Tally()
        sink: Sink = ParquetSink(folder, folder, schema, self.checkpoint.footer)
        if self.format != "parquet":
            is_strict = self.format == "jsonl"
            sink = JsonlSink(folder / "rows.jsonl", folder, schema, locked=True, is_strict=is_strict)
        for batch, found in self._spool.read(matches.found):
            if np.isin(found, (TO_RUN, EQUALS_ONE_TO_RUN)).any():
                raise StokeholdError(f"answers have gone from {self.place}; the same command runs them again")
            for some in answers.look_up(found):
                self._check_not_stopping()
                table, batch = _joined(batch[: len(some)], some, schema), batch[len(some) :]
                sink.write(table)
                tally.count(table)
        sink.finish(is_whole=False)
        self.notes += sink.notes()
        return tally

    def _check_not_stopping(self) -> None:
        if self.is_stopping:
            raise StokeholdError("the update was stopped")

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()
        super().close()


def _any_of(choices: list[Choice], table: pa.Table) -> NDArray[np.bool_]:
    return reduce(or_, (choose(table) for choose in choices), np.zeros(len(table), bool))


def _joined(rows: pa.RecordBatch, answers: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = dict(zip(rows["carried"].type.names, rows["carried"].flatten(), strict=True))
    columns |= dict(zip(answers.column_names, answers.columns, strict=True))
    columns[ROW_HASH.name] = rows[ROW_HASH.name]
    columns["error"] = pc.coalesce(rows["refusal"], answers["error"])
    columns["truncated"] = answers["truncated"].fill_null(False)
    return pa.table(columns, schema=schema)
