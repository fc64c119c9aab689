"""A TCP relay in front of Redis that loses one chosen command or reply."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Trap:
    phrase: bytes
    what: str
    cut: bool
    sprung: threading.Event = field(default_factory=threading.Event)


class Relay:
    def __init__(self, server):
        self.target = server.port  # of new connections
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = server.url.replace(f":{server.port}/", f":{self._listener.getsockname()[1]}/")
        self._traps = []
        threading.Thread(target=self._accept, daemon=True).start()

    def lose(self, what, phrase, *, cut=True):
        """Lose the next "command" or "reply" that holds `phrase`, or the "reply to" such a command.

        That connection is then cut, or else stays silent. Returns an event that is set when it happens.
        """
        self._traps.append(trap := Trap(phrase, what, cut))
        return trap.sprung

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as server:
            doomed = []
            replies = threading.Thread(target=self._pass, args=[server, client, "reply", doomed], daemon=True)
            replies.start()
            self._pass(client, server, "command", doomed)
            replies.join()

    def _pass(self, source, sink, what, doomed):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                trap = doomed.pop() if what == "reply" and doomed else self._trap(what, data)
                if trap:
                    trap.sprung.set()
                    while not trap.cut and source.recv(2**16):
                        pass
                    break
                if what == "command" and (later := self._trap("reply to", data)):
                    doomed.append(later)
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _trap(self, what, data):
        for trap in self._traps:
            if trap.what == what and trap.phrase in data:
                self._traps.remove(trap)
                return trap
        return None
