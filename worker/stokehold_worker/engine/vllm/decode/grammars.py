"""The grammars of a burst's riders. They advance on several cores, while the GPU runs the next step."""

from concurrent.futures import ThreadPoolExecutor
from itertools import chain, compress
from typing import Any

import xgrammar
from more_itertools import chunked
from vllm.v1.core.sched.output import GrammarOutput

from stokehold_worker.engine.vllm.decode.scheduler import Burst

_THREADS = 4
_PER_THREAD = 128  # matchers; each takes about 20 µs for a token, and needs no GIL meanwhile
_accepting = ThreadPoolExecutor(_THREADS, "grammar")


class Grammars:
    """It advances the scheduler's own matchers, and counts in the burst how many tokens each has taken."""

    def __init__(self, burst: Burst, names: list[str], bitmask: Any) -> None:
        """`names` are the requests of the batch, in its order."""
        self._accepted, self._names, self._bitmask = burst.accepted, names, bitmask
        self._open = {row: burst.matchers[name] for row, name in enumerate(names) if name in burst.matchers}
        self._batch = xgrammar.BatchGrammarMatcher(_THREADS)

    def masks(self) -> Any:
        """What each grammar allows next. One that has ended allows anything, which is then dropped."""
        self._keep([not matcher.is_terminated() for matcher in self._open.values()])
        self._batch.batch_fill_next_token_bitmask(list(self._open.values()), self._bitmask)
        names = [self._names[row] for row in self._open]
        return GrammarOutput(names, self._bitmask[: len(names)].numpy())

    def accept(self, tokens: list[int]) -> None:
        """One for each request of the batch."""
        matchers = chunked(self._open.values(), _PER_THREAD)
        own = chunked([tokens[row] for row in self._open], _PER_THREAD)
        self._keep(list(chain(*_accepting.map(self._batch.batch_accept_token, matchers, own))))
        self._accepted.update(self._names[row] for row in self._open)

    def _keep(self, flags: list[bool]) -> None:
        self._open = dict(compress(self._open.items(), flags))
