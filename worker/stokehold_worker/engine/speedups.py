"""Speed-ups that a worker can start without.

One may take the whole engine down as it starts, where no `except` can help. So the worker tells its
supervisor which it has begun last. If that start fails, the next one goes without it.
"""

from collections.abc import Callable, Collection


class Speedups:
    """Each is named as a sentence would name it, as in "runs without the packed path"."""

    def __init__(self) -> None:
        self.withheld: Collection[str] = ()
        self.on_begin: Callable[[str], None] = lambda name: None

    def begin(self, name: str) -> bool:
        """Whether to use it. If so, a failure from now until the next `begin` is laid to it."""
        if name in self.withheld:
            return False
        self.on_begin(name)
        return True


speedups = Speedups()
