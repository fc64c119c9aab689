"""What a run with no stack up starts for its work, on simulated GPUs."""

import json

import pytest

from stokehold_core.settings.fleet import Fleet
from stokehold_worker.supervisor.layout.gpus import Gpu
from stokehold_worker.supervisor.layout.host import Host
from stokehold_worker.supervisor.layout.placement import place
from stokehold_worker.supervisor.layout.sizing import fit_to_workloads
from tests.supervisor.gpus.test_auto_replicas import GIB, LLAMA, MINILM, SMOL, cards

HOST = Host(cores=128, memory=1024 * GIB)
SHORT = {"prompt_tokens": 500_000, "answer_tokens": 1000}
HUGE = {"prompt_tokens": 10**11, "answer_tokens": 10**9}


@pytest.fixture
def start(tmp_path):
    """start(gpus, name=(config, workload, table)) gives each model's placements."""

    def start(gpus, host=HOST, **models):
        tables = {}
        for name, (config, workload, *table) in models.items():
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "config.json").write_text(json.dumps(config))
            tables[name] = {"model": str(tmp_path / name), "workload": workload, **dict(*table)}
        placements = place(fit_to_workloads([*Fleet(models=tables).models.values()], gpus, host), gpus, host)
        return {name: [one for one in placements if one.model.name == name] for name in models}

    return start


def ids(placements):
    return ["".join(gpu.id for gpu in one.gpus) for one in placements]


def is_eager(placements):
    return all(one.model.engine.get("enforce_eager") for one in placements)


@pytest.mark.parametrize("config", [MINILM, SMOL])
def test_a_short_job_gets_one_engine_that_compiles_nothing(start, config):
    found = start(cards(8), m=(config, SHORT, {"replicas": "auto"}))["m"]
    assert ids(found) == ["0"] and is_eager(found) and not found[0].model.fast_decode


def test_a_long_run_gets_every_free_gpu_at_full_pace(start):
    gpus = [*cards(3), Gpu("3", "GPU-3", 80 * GIB, used=40 * GIB), Gpu("4", "GPU-4", 80 * GIB)]
    found = start(gpus, m=(SMOL, HUGE))["m"]
    assert sorted(ids(found)) == [*"00112244"]
    assert not any(one.model.engine.get("enforce_eager") for one in found) and found[0].model.fast_decode


def test_beside_other_programs_a_model_takes_what_is_free_of_the_emptiest_gpu(start):
    def memory(*used, **table):
        gpus = [Gpu(str(index), f"GPU-{index}", 100 * GIB, gib * GIB) for index, gib in enumerate(used)]
        [one] = start(gpus, m=(MINILM, SHORT, table))["m"]
        return one.gpus[0].id, one.model.engine.get("gpu_memory_utilization")

    assert memory(1) == ("0", None)
    assert memory(9) == ("0", 0.88)
    assert memory(80, 60, 70) == ("1", 0.37)
    assert memory(60, engine={"gpu_memory_utilization": 0.1}) == ("0", 0.1)


def test_the_same_input_is_longer_for_a_larger_model_or_a_smaller_card(start):
    work = {"prompt_tokens": 900_000}
    assert ids(start(cards(8), m=(SMOL, work))["m"]) == ["0"]
    assert ids(start(cards(8), m=(LLAMA, work))["m"]) == [*"012"]
    assert ids(start(cards(8, gib=40), m=(LLAMA, work))["m"]) == [*"0123456"]


def test_a_model_that_pools_writes_no_answers(start):
    work = {"prompt_tokens": 1000, "answer_tokens": 10**7}
    assert is_eager(start(cards(), m=(MINILM, work))["m"])
    assert not is_eager(start(cards(), m=(SMOL, work))["m"])


@pytest.mark.parametrize(("config", "workload"), [(SMOL, {"is_open_ended": True}), ({}, SHORT)])
def test_work_of_unknown_length_gets_one_gpu_at_full_pace(start, config, workload):
    found = start(cards(8), m=(config, workload))["m"]
    assert set(ids(found)) == {"0"} and not is_eager(found)


def test_the_fleet_files_own_settings_stay(start):
    def one(workload, **table):
        return start(cards(8), m=(LLAMA, workload, table))["m"]

    assert ids(one(HUGE, replicas=2)) == ["0", "1"] == ids(one(SHORT, replicas=2))
    assert ids(one(HUGE, gpus=[5])) == ["5"] and ids(one(HUGE, gpus=[])) == [""]
    assert ids(one({}, gpus="all")) == [*"01234567"]
    assert ids(one(HUGE, engine={"tensor_parallel_size": 3})) == ["012", "345"]
    assert not is_eager(one({}, engine={"enforce_eager": False}))
    assert one({}, fast_decode=True)[0].model.fast_decode


def test_several_models_divide_the_gpus_by_their_work(start):
    third = {name: tokens // 3 for name, tokens in HUGE.items()}
    found = start(cards(9), a=(LLAMA, HUGE), b=(LLAMA, third), c=(MINILM, SHORT))
    assert [ids(found[name]) for name in "abc"] == [[*"012345"], ["6", "7"], ["8"]]
    assert is_eager(found["c"]) and not any(one.model.share for one in found["a"])


@pytest.mark.parametrize("count", [1, 2])
def test_more_models_than_gpus_take_turns_on_all_of_them(start, count):
    found = start(cards(count), a=(LLAMA, HUGE), b=(LLAMA, SHORT), c=(MINILM, SHORT))
    assert all(ids(own) == [*"01"][:count] and own[0].model.share for own in found.values())


def test_on_a_cpu_models_take_turns_only_if_memory_is_short(start):
    models = {"a": (LLAMA, SHORT), "b": (LLAMA, SHORT)}
    assert not start([], **models)["a"][0].model.share
    assert start([], Host(8, 48 * GIB), **models)["a"][0].model.share


def test_on_a_cpu_only_a_short_job_imports_early(start):
    assert start([], m=(MINILM, {"prompt_tokens": 50_000}))["m"][0].model.env["STOKEHOLD_EARLY_IMPORT"] == "1"
    assert not start([], m=(MINILM, HUGE))["m"][0].model.env


def test_a_little_more_work_changes_no_setting(start):
    assert start(cards(), m=(SMOL, SHORT)) == start(cards(), m=(SMOL, SHORT | {"answer_tokens": 5000}))
