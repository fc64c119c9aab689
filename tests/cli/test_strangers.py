"""What `stokehold up` starts with no key answers the user who started it, and nobody else."""

import os
import re
import socket
import subprocess
from urllib.parse import urlsplit

import httpx
import pytest

from stokehold_core.local_access import is_own_connection
from tests.cli.commands import STOKEHOLD, Running, write_fleet
from tests.support import PATIENCE, fake_model
from tests.tools import tool

NOBODY = 65_534
as_two_users = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Its data folder, and a page of each server."""
    folder = tmp_path_factory.mktemp("strangers")
    fleet = write_fleet(folder / "fleet.json", chat=fake_model())
    options = ["--data-dir", folder / "data", "--port", 0, "--flower-port", 0]
    with Running(folder / "output", *STOKEHOLD, "up", fleet, *options) as up:
        urls = dict(
            re.findall(r"^(gateway|flower) +(\S+)", up.until_it_says("is ready").output(), re.MULTILINE)
        )
        yield folder / "data", {"gateway": f"{urls['gateway']}/v1/jobs", "flower": f"{urls['flower']}/tasks"}


@as_two_users
@pytest.mark.parametrize("server", ["gateway", "flower"])
def test_another_user_of_the_machine_is_refused(stack, server):
    def curl(**user):
        command = [
            tool("curl"),
            "--silent",
            "--noproxy",
            "*",
            "--write-out",
            " %{http_code}",
            stack[1][server],
        ]
        return subprocess.check_output(command, text=True, cwd="/", timeout=PATIENCE, **user)

    assert curl().endswith(" 200")
    refused = curl(user=NOBODY)
    assert (refused[-3:], "only the user who started it" in refused) == ("403", True)


@pytest.mark.parametrize("headers", [{"Host": "page.example"}, {"Origin": "https://page.example"}])
def test_a_web_page_cannot_reach_flower(stack, headers):
    url = stack[1]["flower"]
    assert httpx.get(url, headers=headers).status_code == 403
    assert httpx.get(url, headers={"Origin": url.removesuffix("/tasks")}).status_code == 200


def test_redis_asks_for_a_password_that_only_its_user_can_read(stack):
    folder = stack[0]
    url = urlsplit((folder / "redis-url").read_text())
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(b"KEYS *\r\n")
        assert connection.recv(100).startswith(b"-NOAUTH")
    assert [
        path.name
        for path in (folder / "redis-url", folder / "redis", folder / "logs")
        if path.stat().st_mode & 0o077
    ] == []


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_caller_that_has_hung_up_is_nobodys(host):
    try:
        server = socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])
    except OSError:
        pytest.skip(f"this machine has no {host}")
    with server:
        with socket.create_connection(server.getsockname()[:2]) as client:
            ends = client.getsockname(), server.getsockname()
            assert is_own_connection(*ends)
        assert not is_own_connection(*ends)
