"""`stokehold up --listen`: where other machines reach the stack, and the command with which they join it."""

import ipaddress
import os
import secrets
import shlex
import socket
from pathlib import Path
from urllib.parse import urlsplit

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.processes.embedded import write_private
from stokehold_core.settings.fleet_file import KEY_VARIABLE

_NOT_ENCRYPTED = (
    "Nothing between the machines is encrypted: whoever can read their network sees Redis's password,\n"
    "the prompts and the answers. On a network that is not private, use a Redis with TLS (rediss://)."
)


class Invitation:
    def __init__(self, address: str, folder: Path) -> None:
        """The fleet's key is kept in `folder`, so that the same command still joins after a restart."""
        self._name, self.port = _split(address)
        self.host = _own_address(self._name, self.port)
        if ipaddress.ip_address(self.host).is_unspecified:
            self._name = socket.gethostname()
        self._file, key_file = folder / "join.env", folder / "fleet-key"
        if not key_file.exists():
            write_private(key_file, secrets.token_hex(32))
        self.key = os.environ.get(KEY_VARIABLE) or key_file.read_text()

    def issue(self, local_url: str) -> str:
        """Writes the variables to a file, and returns what to tell the operator."""
        redis, host = urlsplit(local_url), f"[{self._name}]" if ":" in self._name else self._name
        url = f"redis://:{redis.password}@{host}:{redis.port}/0"
        variables = [f"STOKEHOLD_REDIS_URL={shlex.quote(url)}", f"{KEY_VARIABLE}={shlex.quote(self.key)}"]
        write_private(self._file, "".join(f"{line}\n" for line in variables))
        return (
            f"To join another machine, run this on it. The two secrets are also in {self._file}.\n\n"
            f"  {' '.join(variables)} stokehold worker\n\n{_NOT_ENCRYPTED}"
        )


def _split(address: str) -> tuple[str, int | None]:
    try:
        is_bare_ipv6 = address.count(":") > 1 and "[" not in address
        parts = urlsplit(f"//[{address}]" if is_bare_ipv6 else f"//{address}")
        if parts.hostname and not parts.path:
            return parts.hostname, parts.port or None
    except ValueError:
        pass
    raise InvalidRequest(f"--listen takes HOST or HOST:PORT, such as 10.0.0.1, not {address!r}")


def _own_address(name: str, port: int | None) -> str:
    try:
        family, *_, (host, *_) = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((host, 0), family=family).close()
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"--listen: {name} is not an address of this machine ({error})") from None
    if ipaddress.ip_address(host).is_loopback and name not in (host, "localhost"):
        raise InvalidRequest(
            f"--listen: here {name} means {host}, which no other machine reaches: give an IP address"
        )
    return str(host)
