"""Who may use a server that asks for no key: the user who started it, and no other site's page."""

import logging
import os
import re
import socket
import struct
from collections.abc import Collection
from functools import cache
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)

# Of Linux's sock_diag(7). It finds one socket at once, where /proc/net/tcp lists them all.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_REPLY = struct.Struct("=4xH74xII")  # its type, and the socket's user and inode

Address = tuple[Any, ...]  # a host and a port come first


class Refusal(NamedTuple):
    message: str
    code: str


def refusal(
    is_own: bool, host: str, origin: str | None, listed_origins: Collection[str] = ()
) -> Refusal | None:
    """Any page in a browser on this machine can reach loopback, directly or by rebinding its own name."""
    if not is_own:
        return Refusal(
            "with no key or login set, this answers only the user who started it", "user_not_allowed"
        )
    if not _LOOPBACK_HOST.fullmatch(host):
        message = "with no key or login set, this answers only to the names localhost, 127.0.0.1 and [::1]"
        return Refusal(message, "host_not_allowed")
    if (
        origin not in (None, f"http://{host}", f"https://{host}", *listed_origins)
        and "*" not in listed_origins
    ):
        return Refusal(
            "this web page's origin is not listed (see allow_origins under [gateway])", "origin_not_allowed"
        )
    return None


def is_own_connection(client: Address, server: Address) -> bool:
    """Whether this process's user made it, or root, who can read that user's files anyway."""
    return not _system_names_users() or _user_of(client, server) in (0, os.geteuid())


@cache
def _system_names_users() -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as ours,
    ):
        if _user_of(ours.getsockname(), server.getsockname()) == os.geteuid():
            return True
    logger.warning("this system does not say whose a connection is, so only a key keeps its other users out")
    return False


def _user_of(client: Address, server: Address) -> int | None:
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    hosts = [socket.inet_pton(family, address[0]) for address in (client, server)]
    query = struct.pack("=BB2xI", family, socket.IPPROTO_TCP, _ANY)
    query += struct.pack("!HH16s16s4xII", client[1], server[1], *hosts, _ANY, _ANY)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + query)
            kind, user, inode = _REPLY.unpack_from(kernel.recv(4096))
    except (AttributeError, OSError, struct.error):  # not Linux, or no such socket
        return None
    return user if kind == _SOCK_DIAG_BY_FAMILY and inode else None  # a closed socket reads as root's
