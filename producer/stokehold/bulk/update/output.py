"""An output that is being updated. It stays as it was until the new one is whole."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stokehold.bulk.options import RunOptions
from stokehold.bulk.plain_rows import PlainRows
from stokehold.bulk.scratch import RowFile
from stokehold.bulk.update.matching import EQUALS_ONE_TO_RUN, REFUSED, STORED, TO_RUN, KeyFile, match
from stokehold.bulk.update.spool import Spool
from stokehold.bulk.work import IDENTITY, ROW_HASH, Layout, Rows
from stokehold.bulk.write.checkpoint import Checkpoint, Origin
from stokehold.bulk.write.jsonl_sink import JsonlSink
from stokehold.bulk.write.output import Output, Sink
from stokehold.bulk.write.parquet_sink import ParquetSink
from stokehold.bulk.write.tally import Tally
from stokehold_core.jobs.errors import InvalidRequest, StokeholdError


class UpdatedOutput(Output):
    """While rows run, its sink and checkpoint are those of the new answers, which a kill does not lose."""

    _scratch: tempfile.TemporaryDirectory[str] | None = None

    def open(self, layout: Layout, origin: Origin, options: RunOptions) -> None:
        if not isinstance(layout, PlainRows):
            raise InvalidRequest("update does not apply to batch lines: write them to another output")
        self._layout, self._origin, self._retry_failed = layout, origin, options.retry_failed
        self._old_sink, self._old_checkpoint = self._sink_for(layout.schema), self.checkpoint
        with self._writing():
            self._claim(self._old_sink, overwrite=False)
            self._staging.prepare()
            self._scratch = tempfile.TemporaryDirectory(
                dir=self._staging.scratch.path if self.place.is_local else None, ignore_cleanup_errors=True
            )
            self._folder = Path(self._scratch.name)
            self._open_new_answers()
            self._carries_over = self._can_carry_over()
            self.checkpoint.save(origin)
        self._sink = self._new_answers

    def _open_new_answers(self) -> None:
        folder = self._staging.answers
        self.checkpoint = Checkpoint(folder, self.place)
        self._new_answers = ParquetSink(folder, folder, self._layout.schema)
        interrupted = self.checkpoint.load()
        if interrupted is None or self._why_answers_differ(interrupted):
            self._new_answers.clear()
        self._new_answers.repair()
        if self._retry_failed:
            self._new_answers.drop_failed()

    def _can_carry_over(self) -> bool:
        self._unchanged_files: list[str] = []
        if (earlier := self._old_checkpoint.load()) is None:
            self._old_checkpoint.save(self._origin)  # marks the place as a run's own
            return False
        self._old_sink.repair()
        if (stored := self._old_sink.stored_schema()) is None:
            return False
        held = set(stored.names)
        if (
            earlier.settings["task"] == "pool"
        ):  # where a stored `label` or `score` may have been a kept column
            held -= set(earlier.settings["keep"]) - set(self._origin.settings["keep"])
        lacking = [field.name for field in self._layout.answer_fields if field.name not in held]
        reason = self._why_answers_differ(earlier)
        if not reason and lacking and lacking != [ROW_HASH.name]:
            reason = f"the output has no answers in a column {lacking[0]}"
        if reason:
            self.notes.append(f"no row was carried over, since {reason}")
        elif lacking:
            self._unchanged_files = earlier.files_read_alike(self._origin)
        return not reason

    def _why_answers_differ(self, earlier: Origin) -> str | None:
        if self._retry_failed:
            earlier.allow_truncation(self._origin)
        reason = earlier.answers_difference(self._origin)
        if not reason:  # with no worker up, the revision is known only from earlier runs
            self._origin.revisions = earlier.revisions | self._origin.revisions
            self._origin.adapted = earlier.adapted
        return reason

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
            matches = self._match(None)
            self._count(matches)
            yield from self._spool.rows_to_run(matches)

    def select_again(self, read_again: Callable[[], Iterator[Rows]]) -> Iterator[Rows]:
        return self._spool.rows_to_run(self._folder / "matches")

    def _match(self, answers: RowFile | None) -> Path:
        """Copies the stored answers to `answers`, if it is given."""
        fields = self._layout.answer_fields if answers else [ROW_HASH, pa.field("error", pa.string())]
        schema, keys = pa.schema(IDENTITY + fields), KeyFile(self._folder / "stored.parquet", STORED)
        sinks: list[Sink] = [self._old_sink, self._new_answers] if self._carries_over else [self._new_answers]
        for sink in sinks:
            is_new = sink is self._new_answers
            for table in sink.read(schema):
                self._check_not_stopping()
                if self._retry_failed and not is_new:
                    table = table.filter(table["error"].is_null())
                keys.add(table.append_column("is_new", pa.repeat(is_new, len(table))))
                if answers:
                    self._renew()
                    answers.add(table)
        keys.close()
        match(self._spool.keys, keys, self._unchanged_files, self._folder / "matches")
        return self._folder / "matches"

    def _count(self, matches: Path) -> None:
        counts: Counter[int] = Counter()
        with matches.open("rb") as file:
            while len(found := np.frombuffer(file.read(2**20), np.int64)):
                counts.update(
                    {kind: int((found == kind).sum()) for kind in (TO_RUN, EQUALS_ONE_TO_RUN, REFUSED)}
                )
        self.carried = self._spool.keys.rows - counts.total()
        # For the progress bar. The tally is exact again once the new output is written.
        self.tally.ok += self.carried
        self.tally.failed += counts[REFUSED]
        shared = f", and {counts[EQUALS_ONE_TO_RUN]:,} share the answer of an equal row"
        said = f"update: {counts[TO_RUN]:,} rows were run, {self.carried:,} were carried over"
        self.notes.append(said + shared if counts[EQUALS_ONE_TO_RUN] else said)

    def finish(self, rows_read: int) -> None:
        with self._writing():
            self._new_answers.commit()
            self.tally = self._write_new_output()
            self._check_count(rows_read)
            self._staging.commit(self._origin)
            self._staging.swap_if_committed(self._old_sink, self._old_checkpoint)
        self._sink = self._old_sink
        super().finish(rows_read)

    def _write_new_output(self) -> Tally:
        answers = RowFile(self._folder / "answers.arrow", pa.schema(self._layout.answer_fields))
        matches = self._match(answers)
        answers.close()
        folder, schema, tally = self._staging.next, self._versioned(self._layout.schema), Tally()
        sink: Sink = ParquetSink(folder, folder, schema)
        if self.format != "parquet":
            sink = JsonlSink(folder / "rows.jsonl", folder, schema, locked=True)
        step = answers.rows_per_lookup
        for batch, found in self._spool.read(matches):
            if np.isin(found, (TO_RUN, EQUALS_ONE_TO_RUN)).any():
                raise StokeholdError(f"answers have gone from {self.place}; the same command runs them again")
            for start in range(0, len(batch), step):
                self._check_not_stopping()
                self._renew()
                table = _joined(
                    batch[start : start + step], answers.look_up(found[start : start + step]), schema
                )
                sink.write(table)
                tally.count(table)
        sink.finish()
        return tally

    def _check_not_stopping(self) -> None:
        if self.is_stopping:
            raise StokeholdError("the update was stopped")

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()
        super().close()


def _joined(rows: pa.RecordBatch, answers: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = dict(zip(rows["carried"].type.names, rows["carried"].flatten(), strict=True))
    columns |= dict(zip(answers.column_names, answers.columns, strict=True))
    columns[ROW_HASH.name] = rows[ROW_HASH.name]
    columns["error"] = pc.coalesce(rows["refusal"], answers["error"])
    columns["truncated"] = answers["truncated"].fill_null(False)
    return pa.table(columns, schema=schema)
