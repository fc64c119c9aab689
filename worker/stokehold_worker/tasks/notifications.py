"""Wakes an idle worker the moment that there is work, without taking any."""

import random
from typing import Any

from redis import Redis
from redis.exceptions import OutOfMemoryError

from stokehold_core.store.keys import inbox_keys, key

_PEEK_SECONDS = 30
# A job wakes every worker that listens. So after a claim each rests, for so long that all of a model's
# workers together make one claim in about this time. That is also how long a job waits for the first of them.
_SECONDS_BETWEEN_CLAIMS = 0.004
_MAX_REST_SECONDS = 0.5


class Notifications:
    """Our scripts publish on a channel. A plain producer only pushes, so each inbox has a blocking peek."""

    def __init__(self, redis: Redis, model: str) -> None:
        self.pending = False  # one has come since the last claim
        self._pool = redis.connection_pool
        self._channel, self._inboxes = key("bell", model), inbox_keys(model)
        self._hub: Any = None
        self._connections: dict[str, Any] = {}
        self._listening: set[str] = set()
        self._rest: Any = None  # the timer that ends it
        self._heard_in_rest = False

    def open(self, hub: Any) -> None:
        """Listen on Celery's event loop."""
        self.close()
        self._hub, self.pending = hub, True

    def watch(self, empty_steps: int, workers: int) -> None:
        """Watch the inboxes that were found empty. A peek at any other would return at once."""
        if self._rest:
            self._rest.cancel()
        if workers == 1:
            self._listen(empty_steps)
        else:
            longest = min(_MAX_REST_SECONDS, 2 * _SECONDS_BETWEEN_CLAIMS * (workers - 1))
            self._rest = self._hub.call_later(random.uniform(0, longest), self._listen, empty_steps)

    def close(self) -> None:
        if self._rest:
            self._rest.cancel()
        for connection in self._connections.values():
            self._pool.release(connection)
        self._pool.disconnect()
        self._connections.clear()
        self._listening.clear()

    def _listen(self, empty_steps: int) -> None:
        self.pending |= self._heard_in_rest
        self._rest, self._heard_in_rest = None, False
        commands = {
            inbox: ("BLMOVE", inbox, inbox, "RIGHT", "RIGHT", _PEEK_SECONDS)
            for inbox in self._inboxes[:empty_steps]
        }
        for name, command in {self._channel: ("SUBSCRIBE", self._channel), **commands}.items():
            if name not in self._listening:
                self._connection(name).send_command(*command)
                self._listening.add(name)

    def _connection(self, name: str) -> Any:
        if name not in self._connections:
            connection = self._connections[name] = self._pool.get_connection()
            self._hub.add_reader(connection._sock, self._on_readable, name)
        return self._connections[name]

    def _on_readable(self, name: str) -> None:
        connection = self._connections[name]
        while connection.can_read():
            try:
                reply = connection.read_response()
            except OutOfMemoryError:  # a full Redis refuses the peek, so try again in a second
                self._hub.call_later(1, self._listening.discard, name)
                return
            if name != self._channel:
                self._listening.discard(name)
            elif self._rest and reply[0] == b"message" and name in self._listening:
                connection.send_command("UNSUBSCRIBE")  # or Redis would write to every worker for each job
                self._listening.discard(name)
        if self._rest:
            self._heard_in_rest = True
        else:
            self.pending = True
