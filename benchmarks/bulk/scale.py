"""The peak memory of `--update` and of the sort of prefixes, with many rows, equal rows and long rows.

It needs no model. The output to update is made up, and the fake engine answers its 0.1% of edited rows.
The sort is that of a run, over rows that are made as they are read and sent nowhere.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.bulk.update import write_input
from benchmarks.bulk.watched_run import fake_encoder, watched_run
from benchmarks.support.common import Report, running_fleet
from stokehold.bulk.batch import IDENTITY
from stokehold.bulk.places import Location
from stokehold.bulk.sending.rows import Rows, Target
from stokehold.bulk.sending.sorting import sort_on_disk
from stokehold.bulk.sinks.output import Mode, Output
from stokehold.bulk.sinks.parquet import ParquetSink
from stokehold.bulk.steps.answers import hashes_of

ROWS, BYTES = 4096, 2**22  # at a time, as a reader gives them
LONG_ROWS, LONG_BYTES = 45_000, 2**17
DIMENSIONS = 8


def documents(rows: int, *, equal: bool, edited: bool) -> Iterator[pa.Table]:
    """With `equal`, nine rows in ten have the same text."""
    for start in range(0, rows, 16 * ROWS):
        ids = np.arange(start, min(rows, start + 16 * ROWS))
        words = pc.if_else(edited & (ids % 1000 == 0), "edited", "document")
        numbers = pc.cast(np.where(equal & (ids % 10 > 0), 0, ids), "string")
        yield pa.table({"id": ids, "text": pc.binary_join_element_wise(words, numbers, " ")})


def make_up_answers(output: Path, tables: Iterator[pa.Table]) -> None:
    """In place of the one row that a real run has written, and like it."""
    real = pq.read_table(output)
    place = Location.at(output)
    sink = ParquetSink(place, place)
    sink.schema, sink.origin = real.schema, Output(place, Mode()).earlier()
    sink.clear()
    for table in tables:
        contents = [b'"%b"\n' % text for text in table["text"].cast(pa.binary()).to_pylist()]
        own = {"id": table["id"], "row": pc.add(table["id"], 1), "_row_hash": hashes_of(contents)}
        like = real.take(np.zeros(len(table), int))
        sink.write(pa.table({name: own.get(name, like[name]) for name in real.schema.names}, real.schema))
        if sink.is_full:
            sink.commit()
    sink.finish(is_whole=True)


def update(rows: int, *, equal: bool) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, running_fleet({"m": fake_encoder(DIMENSIONS)}) as fleet:
        source, output = Path(folder, "in.parquet"), Path(folder, "out")
        write_input(source, documents(1, equal=equal, edited=False))
        watched_run(fleet.redis_url, source, output, 1)
        make_up_answers(output, documents(rows, equal=equal, edited=False))
        write_input(source, documents(rows, equal=equal, edited=True))
        cost = watched_run(fleet.redis_url, source, output, rows, "--update")
    return cost.peak_megabytes, cost.cpu_seconds


def packed(asks: Any) -> bytes:
    return orjson.dumps(asks) + b"\n"


def sort(rows: int, size: int) -> tuple[float, float]:
    """Prompts of `size` bytes, in groups of four that share all but their ends, and lie far apart."""
    groups, step, identity = rows // 4, min(ROWS, BYTES // size), pa.schema(IDENTITY)

    def rows_from(start: int) -> Rows:
        numbers = range(start, min(rows, start + step))
        asks: list[Any] = [[(f"{number % groups:<{size}}{number}", None)] for number in numbers]
        carried = pa.table([["in"] * len(numbers), numbers], schema=identity)
        return Rows(Target("m", "generate"), carried, asks, np.full(len(numbers), size))

    with tempfile.TemporaryDirectory() as folder:
        count = changes = last = 0
        for piece in sort_on_disk(map(rows_from, range(0, rows, step)), Path(folder), packed, orjson.loads):
            group = piece.table["row"].to_numpy() % groups
            count, changes = count + len(piece), changes + np.count_nonzero(np.diff(group, prepend=last))
            last = group[-1]
    assert count == rows and changes < 1.05 * groups  # a few groups have the same short key
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6, time.process_time()


def in_a_new_process(rows: int, size: int) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(sort, rows, size).result()


CASES = {
    "update": lambda rows: update(rows, equal=False),
    "update-equal": lambda rows: update(rows, equal=True),
    "sort": lambda rows: in_a_new_process(rows, 256),
    "sort-long": lambda rows: in_a_new_process(min(rows, LONG_ROWS), LONG_BYTES),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=30_000_000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    report = Report(options.output)
    for case in options.cases:
        megabytes, cpu_seconds = CASES[case](options.rows)
        report.add(f"{case}: peak MB", megabytes)
        report.add(f"{case}: CPU seconds", cpu_seconds)


if __name__ == "__main__":
    main()
