"""What a run makes of its input, with no fleet."""

from types import SimpleNamespace

from stokehold.bulk.batch import through, with_columns
from stokehold.bulk.builder import Pipeline, sink_for
from stokehold.bulk.builder.inputs import parse_options
from stokehold.bulk.sending.planner import gathered
from stokehold.bulk.sending.rows import Rows
from stokehold.bulk.served import Served
from stokehold.bulk.steps.select import Checksums

MODEL = SimpleNamespace(name="m", source="m", allow_extra=False)


class Input:
    def __init__(self, data, budget, options):
        options = parse_options(data, {"model": "m", "task": "embed"} | options)
        step = options.steps[""]
        served = {"": Served(MODEL, step.task, bool(step.chat), budget)}
        self._pipeline = Pipeline(data, sink_for("/nowhere/out", options), options, served, {"m": MODEL})
        *self._steps, self._model = (s for s in self._pipeline.steps if not isinstance(s, Checksums))
        self.left_out = self._pipeline.input.source.left_out

    @property
    def total(self):
        return self._pipeline.total

    @property
    def notes(self):
        return [note for part in (*self._steps, self._pipeline.input.source) for note in part.notes()]

    def left_to_do(self):
        """As they would be sent, and with the rows that would not be, which have an `error`."""
        batches = self._pipeline.input.read(self._pipeline.asking.reads)
        return gathered(map(self._prepared, through(self._steps, batches)), 512)

    def _prepared(self, batch):
        rows = self._model.questions[0].prepare(batch)
        table = with_columns(batch.table, rows.table.select(["error"]))
        return Rows(rows.target, table, rows.asks, rows.sizes)


def open_input(path, room=None, **options):
    return Input(path, room, options)


def rows_of(input):
    """In the input's order. Each row has its kept columns, and its `input` or its `error`."""
    rows = []
    for piece in input.left_to_do():
        for row, asks in zip(piece.table.to_pylist(), piece.asks, strict=True):
            error, prompts = row.pop("error"), [prompt for prompt, _ in asks]
            value = prompts if len(prompts) > 1 else prompts[0]
            rows.append(row | ({"error": error} if error else {"input": value}))
    return rows


def read_rows(path, **options):
    return rows_of(open_input(path, **options))


def read_texts(path, **options):
    return [row.get("input") or row["error"] for row in read_rows(path, **options)]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
