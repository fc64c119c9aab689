"""A whole dataset from the shell."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stokehold_cli.commands.jobs import Pairs, Params, Tenant
from stokehold_cli.inputs import fields_of
from stokehold_cli.options import AsJson, DataDir, RedisUrl
from stokehold_cli.terminal import duration, show, show_json
from stokehold_core.logs import note

if TYPE_CHECKING:
    from stokehold import RunSummary
    from stokehold.bulk.summary import Preview

SOME_ROWS_FAILED = 3  # the exit code

_LISTED = 20
_SHOWN_CHARACTERS = 4000  # of a value in a preview
_LOG_SECONDS = 30  # between lines of progress, where there is no terminal for a bar

Task = Literal[
    "generate", "embed", "pool", "classify", "score", "rerank", "token_embed", "token_classify", "plugin"
]


def run(
    context: typer.Context,
    input: Annotated[str, typer.Argument(metavar="INPUT", help="A file, folder, quoted glob or URL.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="A folder for Parquet, or a .jsonl or .csv file.")
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="FILE", help="Several steps for each row, each with its own model.")
    ] = None,
    preview: Annotated[
        int | None, typer.Option(metavar="N", help="Run and show N random rows, and forecast the whole.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-m", help="A running stack's model, or an id or folder to start for this run."
        ),
    ] = None,
    fleet: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Start the model from this fleet file, unless it is running."),
    ] = None,
    task: Annotated[
        Task | None,
        typer.Option(
            metavar="TASK", help="generate, embed, pool, or a pooling task. By default the model's own."
        ),
    ] = None,
    column: Annotated[str | None, typer.Option(help="The input's column, if not text or prompt.")] = None,
    template: Annotated[str | None, typer.Option(help="A prompt from columns: 'passage: {text}'.")] = None,
    ask: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=TEMPLATE", help="One of several questions; its answer is the column NAME."
        ),
    ] = None,
    chat: Annotated[
        bool | None,
        typer.Option(
            help="Send each text as a user's message. By default, if the model has a chat template."
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message, which may name a {column}.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="To carry through: id,label.")
    ] = None,
    json_schema: Annotated[
        str | None,
        typer.Option("--schema", metavar="FILE", help="A JSON schema: its properties become columns."),
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Choose one; adds label, probs and coverage.")
    ] = None,
    params: Params = None,
    param: Pairs = None,
    format: Annotated[
        Literal["parquet", "jsonl", "json", "csv", "tsv", "text", "excel", "arrow"] | None,
        typer.Option(help="The input's, if its ending does not say."),
    ] = None,
    documents: Annotated[
        bool, typer.Option("--documents", help="Each Markdown, HTML, PDF, Word or text file is one row.")
    ] = False,
    images: Annotated[bool, typer.Option("--images", help="Each image or PDF page is one row.")] = False,
    audio: Annotated[bool, typer.Option("--audio", help="Each audio file is one row.")] = False,
    image_column: Annotated[str | None, typer.Option(help="A table's column of images.")] = None,
    chunk_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="Cut each text into rows of up to N tokens.")
    ] = None,
    chunk_overlap: Annotated[int, typer.Option(metavar="N", help="Tokens that chunks may share.")] = 0,
    delimiter: Annotated[
        str | None, typer.Option(help="A CSV's, where the header does not settle it: ';' or 'tab'.")
    ] = None,
    encoding: Annotated[str, typer.Option(help="Of CSV, JSONL and text files.")] = "utf-8",
    limit: Annotated[int | None, typer.Option(help="Only the first rows.")] = None,
    dtype: Annotated[Literal["float32", "float16"], typer.Option(help="Of the vectors.")] = "float32",
    batch_size: Annotated[
        int | None, typer.Option(help="Rows in a task. By default it suits the engine.")
    ] = None,
    group_window: Annotated[
        int | None, typer.Option(metavar="ROWS", help="Sort only so many at a time by prefix; 0: none.")
    ] = None,
    stop_after_failures: Annotated[
        int | None, typer.Option(metavar="ROWS", help="Stop if the first 1000 fail alike; 0: never.")
    ] = None,
    retry_failed: Annotated[
        bool,
        typer.Option("--retry-failed", help="Run failed rows again; with a larger max_tokens, cut ones too."),
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh, and do not resume.")] = False,
    update: Annotated[
        bool, typer.Option("--update", help="Match a changed input: run only new and changed rows.")
    ] = False,
    tenant: Tenant = None,
    as_json: AsJson = False,
    redis_url: RedisUrl = None,
    data_dir: DataDir = None,
) -> None:
    """Put a file or folder through the fleet. The same command again resumes."""
    from stokehold import Client
    from stokehold.bulk.options import ModelOptions, RunOptions

    names = RunOptions.model_fields.keys() | ModelOptions.model_fields.keys()
    options = {name: value for name, value in context.params.items() if name in names}
    options |= {"keep": ",".join(keep or ()), "params": (params, fields_of(param))}
    with Client(redis_url, data_dir=data_dir) as client, _progress(update) as on_progress:
        summary = client.run(input, output, on_progress=on_progress, **options)
    if as_json:
        show_json(summary.model_dump(exclude={"total", "waiting", *([] if preview else ["preview"])}))
    elif summary.preview:
        show(_preview_in_words(summary.preview))
    else:
        show(_in_words(summary))
    _note_some([f"left out {name}: {reason}" for name, reason in summary.left_out.items()], "files left out")
    _note_some(summary.notes, "notes")
    if summary.cut:
        advice = (
            "Raise max_tokens."
            if preview
            else "To run only those again, raise max_tokens and add --retry-failed."
        )
        note(f"{summary.cut:,} answers were cut short. {advice}")
    if not (summary.complete or preview):
        note("The output is not finished: leave --limit off to do the rest.")
    if summary.failed:
        first = f", such as: {summary.first_error}" if summary.first_error else ""
        advice = "" if preview else "\nAdd --retry-failed to run them again."
        note(f"The failed rows have an error{first}{advice}")
        raise typer.Exit(SOME_ROWS_FAILED)


def _note_some(lines: list[str], what: str) -> None:
    for line in lines[:_LISTED]:
        note(line)
    if len(lines) > _LISTED:
        note(f"{len(lines):,} {what} in all; --json lists them")


def _in_words(summary: "RunSummary") -> str:
    counted = ("truncated", "cut", "resumed", "removed")
    notes = [f"{count:,} {what}" for what in counted if (count := getattr(summary, what))]
    counts = f"{summary.rows:,} rows in = {summary.ok:,} ok + {summary.failed:,} failed"
    words = f"{counts} ({', '.join([*notes, duration(summary.seconds)])})"
    if not (summary.completion_tokens or summary.cached_tokens):
        return words
    cached, prompt = summary.cached_tokens, summary.prompt_tokens
    return (
        f"{words}\n{cached:,} of {prompt:,} prompt tokens came from the cache ({cached / max(prompt, 1):.0%})"
    )


def _preview_in_words(preview: "Preview") -> str:
    lines = []
    for row in preview.sample:
        lines.append(f"── {row['source']}, row {row['row']}")
        for name, value in row.items():
            is_routine = value is None or (
                name.endswith(("truncated", "finish_reason")) and value in (False, "stop")
            )
            if not (is_routine or name in ("source", "row") or name.endswith("_tokens")):
                lines.append(f"{name}: " + _shortened(value).replace("\n", "\n  │ "))
        lines.append("")
    quickest, slowest = map(duration, preview.seconds)
    time = slowest if quickest == slowest else f"{quickest} to {slowest} (a larger sample narrows this)"
    tokens = f"{preview.prompt_tokens:,} prompt and {preview.completion_tokens:,} completion tokens"
    return "\n".join([*lines, f"The whole run: {preview.rows:,} rows, about {tokens}, {time}"])


def _shortened(value: object) -> str:
    if isinstance(value, list) and len(value) > 8 and isinstance(value[0], float):
        return f"[{value[0]:.4f}, {value[1]:.4f}, … {len(value):,} in all]"
    if isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value):
        value = "\n".join(f"[{message['role']}] {message.get('content')}" for message in value)
    text, half = str(value), _SHOWN_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]} […] {text[-half:]}"


def _pace(now: "RunSummary", is_update: bool) -> str:
    done = now.ok + now.failed
    # An update passes over the rows that it keeps, and will keep many of those to come.
    rate = (done if is_update else done - now.resumed) / now.seconds
    words = [f"{done:,}/{now.total:,} rows" if now.total else f"{done:,} rows", f"{now.failed:,} failed"]
    if now.waiting:
        return ", ".join([*words, f"waiting: {now.waiting}"])
    left = [f"{duration(max(0, now.total - done) / rate)} left"] if now.total and rate else []
    return ", ".join([*words, f"{rate:,.{0 if rate >= 100 else 1}f} rows/s", *left])


@contextmanager
def _progress(is_update: bool) -> Iterator[Callable[["RunSummary"], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from stokehold_core.logs import inert

    console = Console(stderr=True)
    logged: tuple[float, str | None] = (0, None)
    columns = (BarColumn(24), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        line = bar.add_task("starting", total=None)

        def on_progress(now: "RunSummary") -> None:
            nonlocal logged
            pace = _pace(now, is_update)
            bar.update(line, description=inert(pace), completed=now.ok + now.failed, total=now.total)
            if bar.disable and (
                now.seconds > logged[0] + _LOG_SECONDS or bool(now.waiting) > bool(logged[1])
            ):
                logged = (now.seconds, now.waiting)
                note(pace)

        yield on_progress
