"""What a person sees while engines load."""

import time

from stokehold_core.jobs.status import WorkerStatus
from stokehold_core.logs import inert, note

_REMINDER_SECONDS = 15  # between a loading worker's lines of progress


class LoadingLines:
    """With `live`, each worker has one line that is redrawn. Otherwise each change is a new line."""

    def __init__(self, *, live: bool) -> None:
        self._began = time.monotonic()
        self._printed: dict[str, tuple[str, float]] = {}  # by worker: the state last printed, and when
        self._lines: dict[str, str] = {}
        self._explained: set[str] = set()
        self._live = None
        if live:
            from rich.console import Console  # rich is slow to import
            from rich.live import Live

            console = Console(stderr=True, markup=False, highlight=False, emoji=False)
            self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)

    def show(self, worker: WorkerStatus) -> None:
        if worker.auto_replicas and worker.model not in self._explained:
            self._explained.add(worker.model)
            note(f"{worker.model} gets {worker.auto_replicas}")
        state, printed_at = self._printed.get(worker.name, ("", 0))
        seconds = time.monotonic() - self._began
        reminder_is_due = self._live or seconds > printed_at + _REMINDER_SECONDS
        if worker.state == state and not (state == "starting" and reminder_is_due):
            return
        self._printed[worker.name] = worker.state, seconds
        place = f"GPU {','.join(worker.gpus)}" if worker.gpus else "CPU"
        detail = f": {worker.detail}" if worker.detail else ""
        self._lines[worker.name] = inert(f"{seconds:5.0f} s  {worker.model} ({place}) {worker.state}{detail}")
        if self._live:
            self._live.start()
            self._live.update("\n".join(self._lines.values()), refresh=True)
        else:
            note(self._lines[worker.name])

    def stop_redrawing(self) -> None:
        if self._live:
            self._live.stop()
        self._live = None
