"""The grammars of a burst's riders. They all advance in one call, while the GPU runs the next step."""

from itertools import compress
from typing import Any

import xgrammar
from vllm.v1.core.sched.output import GrammarOutput

from stokehold_worker.engine.vllm.decode.scheduler import Burst

_THREADS = 4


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
        own = [tokens[row] for row in self._open]
        self._keep(self._batch.batch_accept_token(list(self._open.values()), own))
        self._accepted.update(self._names[row] for row in self._open)

    def _keep(self, flags: list[bool]) -> None:
        self._open = dict(compress(self._open.items(), flags))
