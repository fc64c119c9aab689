"""Labels and scoring from file to file: `client.run` against vLLM's `LLM`, which answers with one token.

Both engines are on the GPU at once, so `--engine` must give each its share: set `kv_cache_memory_bytes`, and
a `gpu_memory_utilization` under a half.
"""

import argparse
import json
import random
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from benchmarks.bulk.comparison import BARE, OURS, Comparison, report_ratios
from benchmarks.embedding.rounds import Contender, Run
from benchmarks.embedding.watch import Watch, first_gpu
from benchmarks.support.chat_requests import single_token_words
from benchmarks.support.common import Report

CHAT, IN_PARTS, OURS_WITH_FOUR = "LLM.chat", "LLM.generate in parts", "run with four labels"
FOUR = [
    "account",
    "error",
    "order",
    "other",
]  # of one token each, as the baseline has only one to answer with
HARNESS = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}  # as lm-eval sends them

_WARM_UP_ROWS = 500
_TIMEOUT = 600


class Case(NamedTuple):
    own: int  # tokens of each row
    labels: int  # with none, the rows are scored
    baselines: tuple[str, ...] = (BARE, IN_PARTS)
    instruction: int = 0  # tokens of a system message; with none, rows are not chats
    shared: int = 0  # tokens before a row's own, which `sharers` rows have in common
    sharers: int = 1
    part: int = 2000  # rows in each call of IN_PARTS, since a long queue slows vLLM
    capitals: bool = False  # a label that begins with one has a single spelling, and any other has two


CASES = {
    "labels": Case(own=70, labels=4, instruction=300),
    "labels-and-chat": Case(own=70, labels=4, instruction=300, baselines=(CHAT,)),
    "many-labels": Case(own=70, labels=77, instruction=300, baselines=(OURS_WITH_FOUR,)),
    "many-capitalized-labels": Case(70, 77, (OURS_WITH_FOUR,), instruction=300, capitals=True),
    "candidates": Case(own=16, labels=2, shared=4000, sharers=500, part=1000),
    "continuations": Case(own=10, labels=0, shared=500, sharers=4, part=200),
}


def measure(
    comparison: Comparison, report: Report, case: str, rows: int, rounds: int, **options: Any
) -> None:
    """In each round, all sides get the same new rows. They must read as many tokens, and answer each row.

    `options` are more for `client.run`.
    """
    work, draw = CASES[case], random.Random()
    contenders = {side: Contender(_remotes(comparison, side)) for side in (OURS, *work.baselines)}
    for number in range(-1, rounds):  # the first warms them up
        system, texts = _rows(comparison.model, draw, work, rows if number >= 0 else min(rows, _WARM_UP_ROWS))
        pq.write_table(pa.table({"prompt": texts}), comparison.folder / "rows.parquet")
        sides = list(contenders)[:: -1 if number % 2 else 1]
        runs = {side: _run(comparison, side, work, system, options) for side in sides}
        for side, run in runs.items():
            print(f"{case}: {side} took {run.seconds:.2f} s", flush=True)
            contenders[side].runs += [run] * (number >= 0)
            assert run.documents == len(texts), f"{side} answered {run.documents} of {len(texts)} rows"
            assert np.allclose(run.outputs, runs[OURS].outputs, rtol=[0, 0, 0.01], atol=0), (
                f"in tokens read, tokens scored and mean logprob, {side} has {run.outputs} "
                f"and {OURS} has {runs[OURS].outputs}"
            )
    report_ratios(report, case, contenders)


def _remotes(comparison: Comparison, side: str) -> list[Any]:
    return comparison.sides[OURS if side in (OURS, OURS_WITH_FOUR) else BARE]


def _rows(model: str, draw: random.Random, case: Case, rows: int) -> tuple[str | None, list[str]]:
    def text(tokens: int) -> str:
        return "".join(draw.choices(single_token_words(model), k=tokens))

    prefixes = [text(case.shared) for _ in range(max(1, rows // case.sharers))]
    texts = [prefix + text(case.own) for prefix in prefixes for _ in range(case.sharers)]
    return text(case.instruction) or None, texts


@cache
def many_labels(model: str, count: int, *, capitals: bool = False) -> list[str]:
    """Of two to six tokens in each spelling. No two begin alike, so their tree is as large as can be."""
    from transformers import AutoTokenizer

    draw, words = random.Random(0), [word for word in single_token_words(model) if word.islower()]
    encode = partial(AutoTokenizer.from_pretrained(model).encode, add_special_tokens=False)
    firsts = [word[1:] for word in words if len(encode(word[1:]) + encode(word[1:].title())) == 2]
    chosen = enumerate(first.title() if capitals else first for first in draw.sample(firsts, count))
    return [first + "".join(draw.choices(words, k=1 + number % 5)) for number, first in chosen]


def _run(comparison: Comparison, side: str, case: Case, system: str | None, options: dict[str, Any]) -> Run:
    [remote], source = _remotes(comparison, side), comparison.folder / "rows.parquet"
    count = len(FOUR) if side == OURS_WITH_FOUR else case.labels
    labels = {2: ["yes", "no"], 4: FOUR}.get(count)
    if count > len(FOUR):
        labels = many_labels(comparison.model, count, capitals=case.capitals)
    watch, is_ours = Watch([remote], first_gpu(), None), remote is comparison.fleet
    if is_ours:
        remote.send("run", source, {} if labels else HARNESS, system, labels=labels, **options)
    else:
        at_once = case.part if side == IN_PARTS else None
        remote.send(
            "one_token", source, system, from_ids=side != CHAT, scores_prompt=not labels, at_once=at_once
        )
    done = remote.wait(_TIMEOUT, watch.sample)
    figures = watch.figures(done.seconds)

    if is_ours:
        answers = ds.dataset(sorted(source.with_name("answers").glob("[!_.]*.parquet"))).to_table()
    else:
        answers = pq.read_table(source.with_suffix(".answers"))
    logprobs = []
    if labels and is_ours:
        shares = np.array([list(row.values()) for row in answers["probs"].to_pylist()])
        assert shares.shape[1] == count and np.allclose(shares.sum(1), 1), "some rows lack their labels"
        figures["share of labels pruned"] = float(np.mean(shares == 0))
    elif is_ours:
        rows = map(orjson.loads, answers["prompt_logprobs"].to_pylist())
        logprobs = [step["logprob"] for row in rows for step in row[1:]]
    elif not labels:
        logprobs = answers["logprobs"].combine_chunks().flatten().to_pylist()
    work = np.array([done.prompt_tokens, len(logprobs), np.mean(logprobs or [0])])
    return Run(len(answers), done.seconds, work, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, help="a model id or folder")
    add("--cases", nargs="+", default=["labels:20000"], help=f"NAME:ROWS; {', '.join(CASES)}")
    add("--engine", type=json.loads, default={}, help="engine arguments for both, as JSON")
    add("--table", type=json.loads, default={}, help="more settings of the fleet's model, as JSON")
    add("--rounds", type=int, default=3)
    add("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    cases = [(name, CASES[name], int(rows)) for name, rows in (case.split(":") for case in args.cases)]
    report = Report(args.output)
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(args.model, Path(scratch))
        with comparison.loaded(args.engine, args.table):
            for name, _, rows in cases:
                measure(comparison, report, name, rows, args.rounds)


if __name__ == "__main__":
    main()
