"""`client.run` and `LLM.generate` on the same work. Both are loaded at once, and then timed in turn."""

import itertools
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.bulk.contenders import Bare, Done, Fleet, write_work
from benchmarks.embedding.rounds import Contender, Run
from benchmarks.embedding.watch import Watch, first_gpu
from benchmarks.support.chat_requests import Work, ending_at_a_stop, single_token_words
from benchmarks.support.common import Report, chat_lengths
from benchmarks.support.remote import Remote

BARE, OURS = "LLM.generate", "run"
LONGEST = 1024  # tokens of an answer, or of a prompt that shares nothing

_LENGTHS_SEED = 102
_WARM_UP_ROWS, _WARM_UP_TOKENS = 48, 24
_TIMEOUT = 900


class Case(NamedTuple):
    title: str
    shared: int = 0  # tokens of a prefix; with none, lengths are those of chat
    sharers: int | None = None  # rows for each prefix; by default, all
    own: int = 0  # tokens after it
    answer: int = 0  # tokens, give or take a quarter
    samples: int = 1
    shuffled: bool = False
    schema: Any = None  # with one, rows are chats, and the baseline is `LLM.chat`
    system: int = 0  # tokens of their system message


_FIELDS = {
    "topic": {"enum": ["payment", "error", "delivery", "other"]},
    "mood": {"enum": ["positive", "negative", "neutral"]},
    "language": {"enum": ["en", "de", "fr"]},
    "priority": {"enum": ["low", "medium", "high"]},
    "is_urgent": {"type": "boolean"},
    "wants_refund": {"type": "boolean"},
}
_TICKET = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}

CASES = {
    "instruction": Case("one 2,000-token instruction", 2000, own=100, answer=200),
    "long-instruction": Case("one 6,000-token instruction", 6000, own=100, answer=200),
    "samples": Case("16 samples on each 2,000-token prompt", 2000, sharers=1, answer=200, samples=16),
    "unshared": Case("nothing shared"),
    "shuffled-documents": Case("shuffled questions on documents", 2000, 8, own=24, answer=8, shuffled=True),
    "schema": Case("a schema of six fields", own=60, schema=_TICKET, system=250),
}


class Comparison:
    """Every run of a case has the same lengths in the same order, but new words, which no cache has seen."""

    def __init__(self, model: str, folder: Path) -> None:
        self.model, self.folder = model, folder
        self._seeds = itertools.count(1)

    @contextmanager
    def loaded(self, engine: dict[str, Any], table: dict[str, Any], bare_engines: int = 1) -> Iterator[None]:
        """`table` is more for the fleet's model. Its `engine` is added to the one that all get."""
        os.environ.setdefault("VLLM_PLUGINS", "")
        self.fleet = Remote(Fleet, table | {"model": self.model, "engine": engine | table.get("engine", {})})
        bare = [Remote(Bare, self.model, engine) for _ in range(bare_engines)]
        self.sides = {OURS: [self.fleet], BARE: bare[:1]}
        if bare_engines > 1:
            self.sides[f"{bare_engines} x {BARE}"] = bare
        with ExitStack() as stack:
            for remote in (self.fleet, *bare):
                stack.callback(remote.kill)
            single_token_words(self.model)  # while they load
            for remote in (self.fleet, *bare):
                remote.wait(_TIMEOUT)
            yield

    def measure(self, report: Report, name: str, rows: int, rounds: int) -> None:
        case, contenders = CASES[name], {side: Contender(remotes) for side, remotes in self.sides.items()}
        for side in contenders:
            work = self.work(case, _WARM_UP_ROWS // case.samples)
            self.run(side, case, [(prompt, min(length, _WARM_UP_TOKENS)) for prompt, length in work])
        for number in range(rounds):
            amounts = []
            for side in list(contenders)[:: -1 if number % 2 else 1]:
                done, figures = self.run(side, case, self.work(case, rows))
                contenders[side].runs.append(Run(done.answer_tokens, done.seconds, np.empty(0), figures))
                amounts.append((done.prompt_tokens, done.answer_tokens))
                print(f"{name}: {side} took {done.seconds:.2f} s", flush=True)
            # Under a schema, chance decides how long an answer is.
            is_equal = np.allclose(amounts, amounts[0], rtol=0.03 if case.schema else 0.001)
            assert is_equal, f"the sides did different work, in tokens read and written: {amounts}"
        report_ratios(report, name, contenders)

    def run(self, side: str, case: Case, work: Work) -> tuple[Done, dict[str, Any]]:
        """Several engines each take an equal share of the rows."""
        remotes, params = self.sides[side], ending_at_a_stop(self.model, LONGEST)
        options = {"params": params | {"n": case.samples} if case.samples > 1 else params}
        if case.schema:
            options = {"params": {"max_tokens": LONGEST}, "schema": case.schema}
            options["system"] = self._text(random.Random(next(self._seeds)), case.system)
        sources = [
            write_work(work[number :: len(remotes)], self.folder / f"prompts-{number}.parquet")
            for number in range(len(remotes))
        ]
        watch = Watch(remotes, first_gpu(), None)
        for remote, source in zip(remotes, sources, strict=True):
            remote.send("run", source, **options)
        seconds, read, written = zip(
            *(remote.wait(_TIMEOUT, watch.sample) for remote in remotes), strict=True
        )
        return Done(max(seconds), sum(read), sum(written)), watch.figures(max(seconds))

    def work(self, case: Case, rows: int) -> Work:
        text, lengths = partial(self._text, random.Random(next(self._seeds))), random.Random(_LENGTHS_SEED)
        if case.schema:
            return [(text(case.own), 1) for _ in range(rows)]
        if not case.shared:
            return [(text(prompt), answer) for prompt, answer in chat_lengths(rows, _LENGTHS_SEED, LONGEST)]
        sharers = case.sharers or rows
        prefixes = [prefix for _ in range(rows // sharers) for prefix in sharers * [text(case.shared)]]
        if case.shuffled:
            lengths.shuffle(prefixes)
        shortest, longest = case.answer * 3 // 4, case.answer * 5 // 4
        return [(prefix + text(case.own), lengths.randint(shortest, longest)) for prefix in prefixes]

    def _text(self, draw: random.Random, tokens: int) -> str:
        return "".join(draw.choices(single_token_words(self.model), k=tokens))


def report_ratios(report: Report, case: str, contenders: dict[str, Contender]) -> None:
    for name, contender in contenders.items():
        report.add(f"{case}: {name}", contender.summary())
    rates = {name: np.array([run.rate for run in contender.runs]) for name, contender in contenders.items()}
    ours = rates.pop(OURS)
    for name, theirs in rates.items():
        report.add(f"{case}: {OURS} / {name}, of the medians", float(np.median(ours) / np.median(theirs)))
        report.add(f"{case}: {OURS} / {name}, in each round", np.round(ours / theirs, 3).tolist())
