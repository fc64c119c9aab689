"""The grammars of a burst's riders. They all advance in one call, while the GPU runs the next step."""

from itertools import compress
from typing import Any

import xgrammar
from vllm.v1.core.sched.output import GrammarOutput

_THREADS = 4


class Grammars:
    """It works on copies of xgrammar's matchers, as the scheduler advances its own once the burst is over."""

    def __init__(self, matchers: dict[str, Any], names: list[str], bitmask: Any) -> None:
        """`names` are the requests of the batch, in its order."""
        self._names, self._bitmask = names, bitmask
        self._open = {row: matchers[name].fork() for row, name in enumerate(names) if name in matchers}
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

    def _keep(self, flags: list[bool]) -> None:
        self._open = dict(compress(self._open.items(), flags))
