"""`client.run` and `LLM.generate` on the same work. Both are loaded at once, and then timed in turn."""

import itertools
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    shared: int = 0  # tokens of a prefix; with none, lengths are those of chat
    sharers: int | None = None  # rows for each prefix; by default, all
    own: int = 0  # tokens after it
    answer: int = 0  # tokens, give or take a quarter
    samples: int = 1
    shuffled: bool = False


CASES = {
    "instruction": Case(2000, own=100, answer=200),
    "long-instruction": Case(6000, own=100, answer=200),
    "samples": Case(2000, sharers=1, answer=200, samples=16),
    "unshared": Case(),
    "shuffled-documents": Case(2000, sharers=8, own=24, answer=8, shuffled=True),
}


class Comparison:
    """Every run of a case has the same lengths in the same order, but new words, which no cache has seen."""

    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._folder = model, folder
        self._seeds = itertools.count(1)

    @contextmanager
    def loaded(self, engine: dict[str, Any], table: dict[str, Any]) -> Iterator[None]:
        """`table` is more for the fleet's model. Its `engine` is added to the one that both get."""
        os.environ.setdefault("VLLM_PLUGINS", "")
        ours = table | {"model": self._model, "engine": engine | table.get("engine", {})}
        self.remotes = {BARE: Remote(Bare, self._model, engine), OURS: Remote(Fleet, ours)}
        with ExitStack() as stack:
            for remote in self.remotes.values():
                stack.callback(remote.kill)
            single_token_words(self._model)  # while they load
            for remote in reversed(self.remotes.values()):
                remote.wait(_TIMEOUT)
            yield

    def measure(self, report: Report, name: str, rows: int, rounds: int) -> None:
        case, contenders = CASES[name], {side: Contender([remote]) for side, remote in self.remotes.items()}
        for side in contenders:
            short = [
                (prompt, _WARM_UP_TOKENS) for prompt, _ in self.work(case, _WARM_UP_ROWS // case.samples)
            ]
            self.run(side, case, short)
        for number in range(rounds):
            work, amounts = self.work(case, rows), set()
            for side in [BARE, OURS] if number % 2 else [OURS, BARE]:
                done, figures = self.run(side, case, work)
                contenders[side].runs.append(Run(done.answer_tokens, done.seconds, np.empty(0), figures))
                amounts.add((done.prompt_tokens, done.answer_tokens))
                print(f"{name}: {side} took {done.seconds:.2f} s", flush=True)
            assert len(amounts) == 1, f"the two sides did different work: {amounts}"
        _report(report, name, contenders)

    def run(self, side: str, case: Case, work: Work) -> tuple[Done, dict[str, Any]]:
        remote, source = self.remotes[side], write_work(work, self._folder / "prompts.parquet")
        params = ending_at_a_stop(self._model, LONGEST) | ({"n": case.samples} if case.samples > 1 else {})
        watch = Watch([remote], first_gpu(), None)
        done = remote.send("run", source, params).wait(_TIMEOUT, watch.sample)
        return done, watch.figures(done.seconds)

    def work(self, case: Case, rows: int) -> Work:
        words, lengths = random.Random(next(self._seeds)), random.Random(_LENGTHS_SEED)

        def text(tokens: int) -> str:
            return "".join(words.choices(single_token_words(self._model), k=tokens))

        if not case.shared:
            return [(text(prompt), answer) for prompt, answer in chat_lengths(rows, _LENGTHS_SEED, LONGEST)]
        sharers = case.sharers or rows
        prefixes = [prefix for _ in range(rows // sharers) for prefix in sharers * [text(case.shared)]]
        if case.shuffled:
            lengths.shuffle(prefixes)
        shortest, longest = case.answer * 3 // 4, case.answer * 5 // 4
        return [(prefix + text(case.own), lengths.randint(shortest, longest)) for prefix in prefixes]


def _report(report: Report, case: str, contenders: dict[str, Contender]) -> None:
    for name, contender in contenders.items():
        report.add(f"{case}: {name}", contender.summary())
    bare, ours = (np.array([run.seconds for run in contenders[name].runs]) for name in (BARE, OURS))
    report.add(f"{case}: {OURS} / {BARE}, of the medians", float(np.median(bare) / np.median(ours)))
    report.add(f"{case}: {OURS} / {BARE}, in each round", np.round(bare / ours, 3).tolist())
