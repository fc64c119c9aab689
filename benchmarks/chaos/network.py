"""Hosts on one machine: network namespaces that reach each other through a switch, and nothing else.

The namespaces have no name, so they end with the last process that uses them. Every `ip` and `nft` runs
inside one, and the machine's own routes and rules are never touched. It needs root.
"""

import ctypes
import os
import re
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Literal

Direction = Literal["in", "out"]  # as the host that is cut sees it

_NETWORK, _HOSTNAME = 0x40000000, 0x04000000  # CLONE_NEWNET and CLONE_NEWUTS
_LIBC = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _namespaces_of_this_thread() -> list[int]:
    return [os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts")]


class Host:
    def __init__(self, name: str, address: str) -> None:
        self.name, self.address = name, address
        self._cuts = 0
        with ThreadPoolExecutor(1) as thread:  # which alone moves to the new namespaces
            self._namespaces = thread.submit(self._create).result()
        self.run("ip link set lo up")

    def _create(self) -> list[int]:
        _check(_LIBC.unshare(_NETWORK | _HOSTNAME))
        socket.sethostname(self.name)
        return _namespaces_of_this_thread()

    def close(self) -> None:
        for descriptor in self._namespaces:
            os.close(descriptor)

    @property
    def path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._namespaces[0]}"

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets, threads and processes that this thread makes meanwhile are on this host for good."""
        earlier = _namespaces_of_this_thread()
        try:
            for descriptor in self._namespaces:
                _check(_LIBC.setns(descriptor, 0))
            yield
        finally:
            for descriptor in earlier:
                _check(_LIBC.setns(descriptor, 0))
                os.close(descriptor)

    def run(self, command: str, stdin: str = "") -> str:
        with self.entered():
            return subprocess.run(
                command.split(), input=stdin, stdout=subprocess.PIPE, text=True, check=True
            ).stdout

    @contextmanager
    def cut(
        self, directions: Sequence[Direction], *, port: int | None = None, others: Sequence["Host"] = ()
    ) -> Iterator[Callable[[], int]]:
        """Silently drops its packets to or from any server on `port`, or to or from `others`.

        It gives a function that counts the packets dropped so far.
        """
        self._cuts += 1
        table, chains = f"inet cut{self._cuts}", []
        for direction in directions:
            hook, far = ("input", "s") if direction == "in" else ("output", "d")
            addresses = ", ".join(other.address for other in others)
            match = f"tcp {far}port {port}" if port else f"ip {far}addr {{ {addresses} }}"
            chains.append(f"chain {hook} {{ type filter hook {hook} priority 0; {match} counter drop; }}")
        self.run("nft -f -", "\n".join([f"table {table} {{", *chains, "}\n"]))

        def dropped() -> int:
            return sum(map(int, re.findall(r"packets (\d+)", self.run(f"nft list table {table}"))))

        try:
            yield dropped
        finally:
            self.run(f"nft delete table {table}")


class Network(ExitStack):
    """gpu1 to gpu3, at 10.0.0.1 to 10.0.0.3. The office has the switch, and is where clients run."""

    def __enter__(self) -> "Network":
        with ExitStack() as made:
            self.office, *self.hosts = (
                made.enter_context(closing(Host(name, f"10.0.0.{number}")))
                for name, number in (("office", 100), ("gpu1", 1), ("gpu2", 2), ("gpu3", 3))
            )
            self._wire()
            self.enter_context(made.pop_all())
        return self

    def _wire(self) -> None:
        self.office.run("ip link add name switch type bridge")
        for host in self.hosts:
            self.office.run(f"ip link add name {host.name} type veth peer name eth0 netns {host.path}")
            self.office.run(f"ip link set {host.name} master switch up")
        for host, device in [(self.office, "switch"), *((host, "eth0") for host in self.hosts)]:
            host.run(f"ip address add {host.address}/24 dev {device}")
            host.run(f"ip link set {device} up")
