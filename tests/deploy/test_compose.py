"""No Docker engine is used: compose resolves the file, and each service's command then runs natively."""

import json
import os
import re
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from dockerfile_parse import DockerfileParser

from stokehold import Client
from stokehold.local import survey
from stokehold_core.connection import connect
from stokehold_core.processes.embedded import free_port
from stokehold_core.settings.fleet import load_fleet
from tests.cli.commands import STOKEHOLD, Running, write_fleet
from tests.support import PATIENCE, fake_model
from tests.tools import tool

ROOT = Path(__file__).parents[2]
FLEET = load_fleet(ROOT / "deploy/fleet.toml")


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    path = tmp_path_factory.mktemp("compose") / ".env"
    subprocess.run([sys.executable, ROOT / "scripts/make_secrets.py", path], check=True)
    return path


def compose(env_file, *options):
    command = [tool("docker-compose"), "--env-file", env_file, *options, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env={"PATH": os.defpath}, capture_output=True, text=True)


def services(env_file, *options):
    resolved = compose(env_file, *options)
    assert (resolved.returncode, resolved.stderr) == (0, "")
    return json.loads(resolved.stdout)["services"]


def test_there_is_no_default_password():
    refused = compose(os.devnull)
    assert refused.returncode and "run make .env" in refused.stderr


def test_the_cpu_is_the_default_and_the_gpu_profile_pins_one_worker_to_each_card(secrets):
    assert set(services(secrets)) == {"redis", "worker", "gateway", "flower"}
    workers = [service for name, service in services(secrets, "--profile", "gpu").items() if "worker" in name]
    cards = [worker["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for worker in workers]
    assert cards == [["0"], ["1"]]
    assert [worker["command"][-1] for worker in workers] == list(FLEET.models)


def test_only_loopback_is_published_and_workers_have_room_to_load_and_drain(secrets):
    everything = services(secrets, "--profile", "*")
    published = {name: port["host_ip"] for name, s in everything.items() for port in s.get("ports", ())}
    assert published == {"gateway": "127.0.0.1", "flower": "127.0.0.1"}
    for worker in (service for name, service in everything.items() if "worker" in name):
        assert int(worker["shm_size"]) >= 2**30
        assert {"weights": "/weights"}.items() <= {
            v["source"]: v["target"] for v in worker["volumes"]
        }.items()
        grace = int(worker["stop_grace_period"].removesuffix("s"))
        assert all(grace > model.drain_seconds + 10 for model in FLEET.models.values())


def test_the_dockerfile_has_the_targets_and_extras_that_are_asked_for(secrets):
    with (ROOT / "Dockerfile").open("rb") as file:
        steps = DockerfileParser(fileobj=file).structure
    stages = {step["value"].split()[-1] for step in steps if step["instruction"] == "FROM"}
    assert {
        s["build"]["target"] for s in services(secrets, "--profile", "*").values() if "build" in s
    } == stages
    installs = re.findall(r"/src\[(.*?)\]", " ".join(step["value"] for step in steps))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert len(installs) == len(stages) and set(",".join(installs).split(",")) <= set(extras)


def test_every_cache_of_the_worker_image_is_on_the_volume():
    with (ROOT / "Dockerfile").open("rb") as file:
        variables = DockerfileParser(fileobj=file).envs
    caches = ("HF_HOME", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    assert {Path(variables[name]).parent for name in caches} == {Path("/weights")}


class Native:
    """A service outside its container: on loopback and free ports, with the fake engine for each model."""

    def __init__(self, service, folder, redis_port):
        folder.mkdir()
        fleet = write_fleet(folder / "fleet.json", **dict.fromkeys(FLEET.models, fake_model()))
        self.port = free_port()
        self._swaps = {"/etc/stokehold/fleet.toml": fleet, "/data": folder, "0.0.0.0": "127.0.0.1"}
        self._swaps |= {"@redis:": "@127.0.0.1:", "6379": redis_port, "python3": sys.executable}
        self._swaps |= dict.fromkeys(("9100", "8000", "5555"), self.port)
        self.env = {name: self._swap(value) for name, value in service["environment"].items() if value}
        words = list(map(self._swap, service["command"]))
        command = [*STOKEHOLD, *words] if "build" in service else [*words, "--bind", "127.0.0.1"]
        kind, *check = map(self._swap, service["healthcheck"]["test"])
        self._check = ["sh", "-c", *check] if kind == "CMD-SHELL" else check
        self.running = Running(folder / "output", *command, env=self.env)

    def _swap(self, text):
        pattern = "|".join(rf"\b{old}\b" if old.isdigit() else re.escape(old) for old in self._swaps)
        return re.sub(pattern, lambda found: str(self._swaps[found[0]]), text)

    def is_healthy(self):
        return subprocess.run(self._check, env=os.environ | self.env, capture_output=True).returncode == 0


def test_every_service_runs_and_passes_its_own_health_check(secrets, tmp_path):
    tool("redis-server")
    everything, redis_port = services(secrets, "--profile", "*"), free_port()
    with ExitStack() as stack:
        parts = {}
        for name in sorted(everything, key=lambda name: "depends_on" in everything[name]):
            parts[name] = Native(everything[name], tmp_path / name, redis_port)
            stack.enter_context(parts[name].running)
        for part in parts.values():
            part.running.until(part.is_healthy)

        url = parts["worker"].env["STOKEHOLD_REDIS_URL"]
        with connect(url) as redis:
            wanted = {"appendonly": "yes", "appendfsync": "always", "maxmemory-policy": "noeviction"}
            wanted["list-max-listpack-size"] = "-5"
            assert redis.config_get(*wanted) == wanted
        assert {name: len(model.workers) for name, model in survey(url).items()} == {"chat": 2, "mini": 2}
        with Client(url) as client:
            assert client.embed("mini", "a").result(PATIENCE).vectors.shape == (1, 8)

        completions = f"http://127.0.0.1:{parts['gateway'].port}/v1/completions"
        body = {"model": "chat", "prompt": "hi", "max_tokens": 1}
        key = {"Authorization": f"Bearer {parts['gateway'].env['STOKEHOLD_API_KEY']}"}
        assert httpx.post(completions, json=body).status_code == 401
        answer = httpx.post(completions, json=body, headers=key, timeout=PATIENCE)
        assert answer.json()["choices"][0]["text"] == " hi"

        queues = f"http://127.0.0.1:{parts['flower'].port}/broker"
        assert httpx.get(queues).status_code == 401
        assert (
            "stokehold.chat"
            in httpx.get(queues, auth=tuple(parts["flower"].env["FLOWER_BASIC_AUTH"].split(":"))).text
        )
    assert [name for name, part in parts.items() if part.is_healthy()] == []
