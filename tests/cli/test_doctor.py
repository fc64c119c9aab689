"""`stokehold doctor`."""

import json
import sys
from types import SimpleNamespace

import pytest
import redis

from stokehold_cli.doctor import machine
from stokehold_core import extras
from stokehold_worker.supervisor.layout import gpus
from tests.cli.commands import write_fleet
from tests.support import fake_model

GIB = 2**30


@pytest.fixture
def doctor(stokehold, tmp_path):
    """Gives the exit code and the findings, each as one line."""

    def doctor(*options, **models):
        fleet = [write_fleet(tmp_path / "fleet.json", **models)] if models else []
        ran = stokehold("doctor", *fleet, *options)
        return ran.code, " ".join(ran.out.replace("\n", " | ").split())

    return doctor


@pytest.fixture
def machine_with(monkeypatch):
    """Stands in for NVML, and for a vLLM of any release and build."""

    def machine_with(cards=(), release=(0, 26, 0), device="cuda", drivers_cuda=13):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("VLLM_LOGGING_STREAM", "ext://sys.stderr")
        monkeypatch.setattr(gpus, "installed_gpus", lambda: list(cards))
        monkeypatch.setattr(machine, "_drivers_cuda", lambda: drivers_cuda)
        name = ".".join(map(str, release))
        modules = {
            "vllm": SimpleNamespace(__version__=name, __version_tuple__=release, __spec__=True),
            "vllm.platforms": SimpleNamespace(current_platform=SimpleNamespace(device_type=device)),
            "torch.version": SimpleNamespace(cuda="13.0"),
        }
        for module_name, module in modules.items():
            monkeypatch.setitem(sys.modules, module_name, module)

    return machine_with


def test_a_sound_setup_passes_and_no_password_is_shown(doctor, redis_server):
    code, said = doctor("--redis-url", redis_server.url, m=fake_model(replicas=2))
    assert code == 0
    assert "ok models.m: 2 replicas on the CPU" in said
    assert "warning Redis: Redis has appendfsync no" in said
    assert redis_server.url.split("@")[0] not in said
    assert "`stokehold up` will start" in doctor(m=fake_model())[1]


def test_it_goes_on_after_a_problem_and_says_what_to_change(doctor, redis_server):
    with redis.Redis.from_url(redis_server.url) as server:
        server.config_set("maxmemory", GIB, "maxmemory-policy", "allkeys-lru")
    code, said = doctor("--redis-url", redis_server.url, m=fake_model(gpus=[7]))
    assert code == 1
    assert "problem Redis: Redis evicts keys when full, which loses jobs: set maxmemory-policy" in said
    assert "problem fleet: models.m.gpus: there is no GPU 7" in said
    redis_server.stop()
    code, said = doctor("--redis-url", redis_server.url, "--json", m=fake_model())
    assert (code, [found["subject"] for found in json.loads(said[:-1]) if found["level"] != "ok"]) == (
        1,
        ["Redis"],
    )


CARD = gpus.Gpu("0", "GPU-a", 80 * GIB)


@pytest.mark.parametrize(
    ("setup", "code", "words"),
    [
        ({"cards": [CARD]}, 0, "ok GPU 0: 80.0 of 80.0 GiB are free | ok vLLM: 0.26.0, for cuda"),
        ({"cards": [gpus.Gpu("0", "GPU-a", 80 * GIB, 60 * GIB)]}, 0, "warning GPU 0: only 20.0 of 80.0"),
        ({"cards": [CARD], "release": (0, 11, 2)}, 1, "0.11.2 is too old: install 0.26 or 0.32"),
        ({"cards": [CARD], "release": (0, 36, 0)}, 0, "warning vLLM: 0.36.0 was never tested"),
        ({"cards": [CARD], "drivers_cuda": 12}, 1, "runs only CUDA 12: upgrade the driver"),
        ({"cards": [CARD], "device": "cpu"}, 1, "is built for the CPU"),
        ({"device": ""}, 1, "finds no device that it was built for"),
    ],
)
def test_it_checks_the_gpus_and_vllm_against_each_other(doctor, machine_with, setup, code, words):
    machine_with(**setup)
    assert (found := doctor())[0] == code
    assert words in found[1]


def test_it_finds_a_typo_a_missing_folder_and_weights_that_do_not_fit(doctor, machine_with, tmp_path):
    machine_with([gpus.Gpu("0", "GPU-a", GIB)])
    assert "did you mean 'replicas'" in doctor(m=fake_model(replica=2))[1]
    assert "does not exist" in doctor(m={"model": "./absent"})[1]
    (tmp_path / "large").mkdir()
    with (tmp_path / "large/model.safetensors").open("wb") as weights:
        weights.truncate(2 * GIB)
    assert "its weights take 2.0 GiB, and a replica's GPUs have 1.0" in doctor(m={"model": "./large"})[1]


def test_a_model_on_its_own_library_needs_no_vllm(doctor, machine_with, monkeypatch, tmp_path):
    machine_with(release=(0, 11, 2))
    (tmp_path / "empty").mkdir()
    model = {"model": "./empty", "backend": "sentence-transformers", "engine": {"max_model_len": 64}}
    monkeypatch.setitem(extras.MODULES, "sentence-transformers", ())
    code, said = doctor(m=model)
    assert (code, "ok models.m: 1 replica" in said) == (0, True)
    monkeypatch.setitem(extras.MODULES, "sentence-transformers", ("absent",))
    code, said = doctor(m=model)
    assert (code, "problem models.m: absent is missing" in said) == (1, True)


@pytest.mark.vllm
@pytest.mark.slow
def test_real_vllm_checks_engine_arguments_with_no_model_loaded(launch, tmp_path):
    (tmp_path / "empty").mkdir()
    good = {"model": "./empty", "gpus": [], "engine": {"max_model_len": 64}}
    fleet = write_fleet(tmp_path / "fleet.json", good=good, bad=good | {"engine": {"max_model_length": 64}})
    command = launch("doctor", fleet)
    assert command.process.wait() == 1
    said = " ".join(command.output().split())
    assert "ok vLLM: 0." in said and "ok models.good" in said
    assert "problem models.bad: engine: unknown argument 'max_model_length'; did you mean" in said
