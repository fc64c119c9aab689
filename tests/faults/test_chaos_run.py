"""A short chaos run is clean, and the same harness fails a worker that is broken."""

import json
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hosts import three_hosts

pytestmark = pytest.mark.slow


def chaos(folder, options):
    figures = folder / "figures.json"
    command = [
        sys.executable,
        "-m",
        "benchmarks.chaos",
        "--keep",
        folder,
        "--output",
        figures,
        *options.split(),
    ]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert figures.exists(), run.stderr
    return run, json.loads(figures.read_text())


def test_a_short_run_with_every_kind_of_fault_is_clean(tmp_path):
    run, figures = chaos(tmp_path, "--jobs 3000 --faults 15 --applies 8 --fault-seconds 1")

    assert run.returncode == 0, run.stdout + run.stderr
    assert figures["jobs"] >= 3000
    assert len(figures["faults by kind"]) == 15
    assert figures["applies"] == 8
    assert figures["reruns"] > 0


def test_a_run_with_lease_renewal_switched_off_is_not_clean(tmp_path):
    run, figures = chaos(tmp_path, "--mode no-renewal --faults 0 --lease-seconds 1 --patience 10")

    assert run.returncode == 1
    violations = figures["violations"]
    assert violations["ran again without cause"] + violations["lost"] > 0


def test_a_short_run_on_three_hosts_with_every_kind_of_cut_is_clean(tmp_path):
    with three_hosts():  # skips where none can be made
        run, figures = chaos(tmp_path, "--mode hosts --jobs 3000 --faults 9 --fault-seconds 2.5")

    assert run.returncode == 0, run.stdout + run.stderr
    assert len(figures["faults by kind"]) == 9
    assert figures["faults that no packet or submit met"] == []
    assert figures["reruns"] > 0


def test_a_cut_drops_packets_one_way_and_no_host_has_a_way_out():
    def arrives(sender, receiver):
        with receiver.entered():
            inbox = socket.socket(type=socket.SOCK_DGRAM)
        with sender.entered():
            outbox = socket.socket(type=socket.SOCK_DGRAM)
        with inbox, outbox:
            inbox.bind((receiver.address, 9))
            outbox.sendto(b"hello", inbox.getsockname())
            return bool(select.select([inbox], [], [], 2)[0])

    with three_hosts() as network:
        one, two, three = network.hosts
        with two.cut(["in"], others=[one]) as dropped:
            assert (arrives(one, two), arrives(two, one), arrives(three, two)) == (False, True, True)
            assert dropped() == 1
        assert arrives(one, two)
        for host in (network.office, *network.hosts):
            assert [route.split()[0] for route in host.run("ip route").splitlines()] == ["10.0.0.0/24"]
