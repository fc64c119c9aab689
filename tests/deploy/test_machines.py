"""docs/machines.md, on three hosts that are network namespaces, with the fake engine."""

import configparser
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from stokehold_cli.listening import Invitation
from stokehold_core.jobs.errors import InvalidRequest
from tests.cli.commands import Running, survivors
from tests.hosts import three_hosts
from tests.manual import examples
from tests.support import PATIENCE, eventually
from tests.tools import tool

GUIDE = "docs/machines.md"
CARDS = {"gpu1": "0", "gpu2": "0,1", "gpu3": "3"}
UNIT = examples(GUIDE, "ini")[0]


class Machine:
    """A host, and a shell on it with a home folder of its own."""

    def __init__(self, host, folder, running):
        self.host, self.home, self._running = host, folder / host.name, running
        self.home.mkdir()
        self._env = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "STOKEHOLD_DATA_DIR": str(self.home / ".stokehold"),
            "CUDA_VISIBLE_DEVICES": CARDS[host.name],
        }

    def start(self, command):
        log = self.home / f"{len(list(self.home.glob('*.log')))}.log"
        with self.host.entered():
            process = Running(log, "sh", "-c", f"exec env {command}", env=self._env, cwd=self.home)
        return self._running.enter_context(process)

    def run(self, command):
        process = self.start(command)
        assert process.wait() == 0, process.output()
        return process.output()

    def workers(self):
        [model] = json.loads(self.run("stokehold status --json"))["models"]
        return sorted(
            (w["name"].partition("@")[2], *w["gpus"], w["state"], (w["engine"] or {}).get("revision"))
            for w in model["workers"]
        )


def every_card(revision, drained=""):
    return [
        (name, gpu, "paused" if name == drained else "ready", revision)
        for name, cards in CARDS.items()
        for gpu in cards.split(",")
    ]


@pytest.mark.slow
def test_the_guides_commands_take_a_fleet_from_one_machine_to_three(tmp_path):
    steps = re.findall(r"^(gpu\d)\$ (.*)", "".join(examples(GUIDE, "console")), re.MULTILINE)
    [up], joins, [status, generate, apply, drain, resume] = steps[:1], steps[1:3], steps[3:]
    [fleet] = examples(GUIDE, "toml")
    with three_hosts() as network, ExitStack() as running:
        machines = {host.name: Machine(host, tmp_path, running) for host in network.hosts}
        first = machines["gpu1"]

        def run(step):
            return machines[step[0]].run(step[1])

        def write_fleet(revision):
            (first.home / "fleet.toml").write_text(
                f'{fleet}backend = "fake"\nengine.revision = "{revision}"\n'
            )

        write_fleet("old")
        stack = machines[up[0]].start(up[1]).until_it_says("is encrypted")
        printed = re.search(r"STOKEHOLD_REDIS_URL=.*", stack.output())[0]
        joined = []
        for name, shown in joins:
            assert re.fullmatch(re.sub(r"PASSWORD|(?<==)KEY", r"[0-9a-f]{32,}", shown), printed)
            joined.append(machines[name].start(printed))
        eventually(lambda: first.workers() == every_card("old"))

        assert "gpu2: 2 GPUs, 2/2 ready" in run(status)
        assert "Once upon a time" in run(generate)
        write_fleet("new")
        run(apply)
        assert first.workers() == every_card("new")
        run(drain)
        assert first.workers() == every_card("new", drained="gpu3")
        run(resume)

        # The same command still joins after a restart, here as the systemd unit would run it.
        processes = joined[1].family()
        for process in (joined[1], stack):
            process.process.terminate()
            assert process.wait() == 0
        assert not survivors(processes)
        write_fleet("newer")
        first.start(up[1]).until_it_says(printed)
        variables = " ".join((first.home / ".stokehold/join.env").read_text().split())
        machines["gpu3"].start(f"{variables} {Path(service()['ExecStart']).name}")
        eventually(lambda: first.workers() == every_card("newer"), 2 * PATIENCE)


def service():
    unit = configparser.ConfigParser()
    unit.read_string(UNIT)
    return unit["Service"]


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "stokehold.service"
    unit.write_text(UNIT.replace("/opt/stokehold/.venv/bin", str(Path(sys.executable).parent)))
    checked = subprocess.run([tool("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0 and "stokehold.service" not in checked.stderr, checked.stderr


@pytest.mark.parametrize(
    ("address", "problem"),
    [("", "takes HOST or HOST:PORT"), ("127.0.0.1:port", "takes HOST"), ("192.0.2.77", "not an address of")],
)
def test_a_bad_address_to_listen_on_is_named(address, problem, tmp_path):
    with pytest.raises(InvalidRequest, match=problem):
        Invitation(address, tmp_path)


def test_a_name_that_means_loopback_here_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: [(2, 1, 6, "", ("127.0.1.1", 0))])
    with pytest.raises(InvalidRequest, match=r"here gpu1 means 127\.0\.1\.1"):
        Invitation("gpu1", tmp_path)
