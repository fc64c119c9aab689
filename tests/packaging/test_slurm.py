"""examples/slurm.sh, with a real Redis and real workers. Small scripts stand in for Slurm's commands."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from stokehold_core.processes.embedded import find_server
from stokehold_core.processes.launcher import free_port
from tests.cli.commands import Running, listens, survivors, write_fleet
from tests.hosts import three_hosts
from tests.support import eventually, fake_model, runs

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm.sh"

STAND_INS = {
    "sbatch": """
        echo "$@" >asked
        for word; do case $word in --array=1-*) count=${word#*1-};; esac; done
        for task in $(seq "$count"); do
            sh -c "${@: -1}" >"slurm-7_$task.out" 2>&1 &
            echo $! >>tasks
        done
        echo "7;cluster"
    """,
    "squeue": """
        for pid in $(cat tasks); do grep -s '^State:.[^Z]' "/proc/$pid/status"; done
    """,
    "scancel": """
        [ "$1" = 7 ] && kill $(cat tasks)
    """,
}


@pytest.fixture
def submit(tmp_path):
    """submit(model) runs the script as Slurm would, on a cluster whose one node is loopback."""
    commands = tmp_path / "bin"
    commands.mkdir()
    for name, script in STAND_INS.items():
        (commands / name).write_text(f"#!/bin/bash\n{script}")
        (commands / name).chmod(0o755)
    (commands / "redis-server").symlink_to(find_server())
    (commands / "stokehold").write_text(f'#!/bin/sh\nexec {sys.executable} -m stokehold_cli "$@"')
    (commands / "stokehold").chmod(0o755)
    (tmp_path / "in.txt").write_text("".join(f"row {number} waits\n" for number in range(60)))

    def submit(model, **variables):
        env = {"PATH": f"{commands}:{os.environ['PATH']}", "WORKERS": "2", "REDIS_PORT": str(submit.port)}
        env |= {"SLURMD_NODENAME": "127.0.0.1", "SLURM_JOB_ID": "6", "REDIS_BIND": "127.0.0.1"} | variables
        fleet = write_fleet(tmp_path / "the fleet.json", m=model)
        arguments = (fleet, "m", "in.txt", "-o", "out.jsonl", "--task", "generate")
        return Running(tmp_path / "slurm-6.out", SCRIPT, *arguments, env=env, cwd=tmp_path)

    submit.port = free_port()
    return submit


@pytest.mark.slow
def test_the_rows_of_a_preempted_worker_go_to_another(submit, tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "runs"
    gate.touch()
    engine = {"wait_on": "waits", "fault_folder": str(tmp_path), "run_log": str(log)}
    with submit(fake_model(engine, slots=4, lease_seconds=5)) as job:
        job.until(lambda: len({run.pid for run in runs(log)}) == 2)
        preempted, other = (psutil.Process(int(pid)) for pid in (tmp_path / "tasks").read_text().split())
        family = [preempted, *preempted.children(recursive=True)]
        held = {run.request for run in runs(log) if run.pid in {process.pid for process in family}}
        for process in family:
            process.send_signal(signal.SIGKILL)
        gate.unlink()
        assert job.wait() == 0, job.output()
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["row"], row["error"]) for row in rows] == [(number, None) for number in range(1, 61)]
    assert "--cpus-per-task=8 --mem=64G --gpus=1" in (tmp_path / "asked").read_text()
    assert held and len(runs(log)) >= 60 + len(held)
    eventually(lambda: not survivors([other]) and not listens(submit.port))


@pytest.mark.slow
def test_it_ends_when_no_worker_can_start(submit, tmp_path):
    with submit(fake_model({"no_such_argument": 1})) as job:
        assert job.wait() == 1
    assert "every worker has ended: see slurm-7_*.out" in job.output()
    assert "no_such_argument" in (tmp_path / "slurm-7_1.out").read_text()
    eventually(lambda: not listens(submit.port))


@pytest.mark.slow
def test_other_nodes_reach_redis_where_a_nodes_own_name_means_loopback(submit):
    with three_hosts() as network:
        node, other, _ = network.hosts

        def reaches_it():
            with other.entered(), socket.socket() as connection:
                return connection.connect_ex((node.address, submit.port)) == 0

        with node.entered():
            job = submit(fake_model(), SLURMD_NODENAME="127.0.1.1", REDIS_BIND="")
        with job:
            job.until(reaches_it)
            assert job.wait() == 0, job.output()
