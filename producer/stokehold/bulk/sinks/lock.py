"""Keeps a second runner out of an output."""

import secrets
import threading
import time
from contextlib import suppress

import filelock

from stokehold.bulk.places import Location
from stokehold_core.jobs.errors import InvalidRequest

LEASE_SECONDS = 60


def lock(state: Location, output: Location) -> "filelock.BaseFileLock | Lease":
    """The system frees a local one when its process dies."""
    refusal = f"another run is writing to {output}"
    if not state.is_local:
        return Lease(state, refusal)
    try:
        return filelock.FileLock((state / "lock").path, thread_local=False).acquire(blocking=False).lock
    except filelock.Timeout:
        raise InvalidRequest(refusal) from None


class Lease:
    """Numbered files, each with its holder's name and its end. Only the highest counts.

    A runner takes over by creating the next number, which the store lets only one of them do.
    """

    def __init__(self, state: Location, refusal: str) -> None:
        self._state, self._refusal, self._name = state, refusal, secrets.token_hex(8).encode()
        *_, newest = earlier = self._files()
        if (left := float((newest.read() or b"").partition(b" ")[2] or 0) - time.time()) > 0:
            raise InvalidRequest(f"{refusal}; if it has died, its lock ends in {left:.0f} s")
        self._file = state / f"lock-{int(newest.name.partition('-')[2] or 0) + 1:09}"
        with suppress(FileExistsError):
            self._write(LEASE_SECONDS, "create")
        self._renew(LEASE_SECONDS)
        for file in earlier:
            file.remove()
        self._is_released = threading.Event()
        # Its own thread, since one step of a large update can outlast a lease.
        self._renewing = threading.Thread(target=self._keep_renewing, name="stokehold-lease", daemon=True)
        self._renewing.start()

    def check(self) -> None:
        """Call it before a write. It asks the store only if renewals have been failing."""
        if time.time() > self._ends - LEASE_SECONDS / 2:
            self._renew(LEASE_SECONDS)

    def release(self) -> None:
        self._is_released.set()
        self._renewing.join()
        with suppress(OSError, InvalidRequest):
            self._renew(0)

    def _keep_renewing(self) -> None:
        while not self._is_released.wait(LEASE_SECONDS / 6):
            with suppress(OSError, InvalidRequest):  # `check` reports them
                self._renew(LEASE_SECONDS)

    def _renew(self, seconds: float) -> None:
        if not (self._files()[-1].read() or b"").startswith(self._name):
            raise InvalidRequest(self._refusal)
        self._write(seconds, "overwrite")

    def _files(self) -> list[Location]:
        files = [file for file in self._state.children() if file.name.startswith("lock")]
        return files or [self._state / "lock"]

    def _write(self, seconds: float, mode: str) -> None:
        ends = time.time() + seconds if seconds else 0  # so a release needs no agreement between clocks
        self._file.fs.pipe_file(self._file.path, b"%b %f" % (self._name, ends), mode=mode)
        self._ends = ends
