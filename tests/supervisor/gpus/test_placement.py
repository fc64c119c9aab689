import json

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet
from stokehold_worker.supervisor.layout.gpus import Gpu, installed_gpus, visible_gpus
from stokehold_worker.supervisor.layout.placement import place, sharing_groups

GIB = 2**30
MEMORY = "gpu_memory_utilization"
PAIR = {"tensor_parallel_size": 2}


def machine(count, busy=()):
    return [Gpu(str(n), f"GPU-a{n}{n}-ffff", 80 * GIB, 70 * GIB * (n in busy)) for n in range(count)]


def placed(gpus, **tables):
    fleet = Fleet(models={name: {"model": "org/name"} | table for name, table in tables.items()})
    return place(list(fleet.models.values()), gpus)


def layout(gpus, **tables):
    """For each model, what CUDA_VISIBLE_DEVICES is in each of its replicas."""
    placements = placed(gpus, **tables)
    return {
        name: [
            placement.environment.get("CUDA_VISIBLE_DEVICES")
            for placement in placements
            if placement.model.name == name
        ]
        for name in tables
    }


def memory(gpus, **tables):
    return [placement.model.engine.get(MEMORY) for placement in placed(gpus, **tables)]


def test_eight_gpus_hold_a_parallel_model_beside_single_replicas():
    assert layout(
        machine(8),
        rest={"replicas": 2},
        big={"gpus": [0, 1, 2, 3], "engine": {"tensor-parallel-size": "2", "pipeline_parallel_size": 2}},
        small={"gpus": ["GPU-a77", "5"], "replicas": 2},
        cpu={"gpus": []},
    ) == {"rest": ["4", "6"], "big": ["0,1,2,3"], "small": ["7", "5"], "cpu": [""]}


def test_parallel_replicas_get_gpus_in_the_order_named():
    table = {"gpus": [0, 2, 1, 3], "replicas": 2, "engine": PAIR}
    assert layout(machine(4), a=table) == {"a": ["0,2", "1,3"]}


def test_gpus_that_others_use_are_handed_out_last():
    assert layout(machine(3, busy=[0]), a={}, b={}, c={}) == {"a": ["1"], "b": ["2"], "c": ["0"]}


def test_with_no_gpus_every_replica_runs_unpinned():
    assert layout([], a={"replicas": 2}, b={"engine": PAIR}) == {"a": [None, None], "b": [None]}


def test_one_table_with_all_gpus_fits_unlike_machines():
    every = {"gpus": "all"}
    assert layout(machine(1), a=every) == {"a": ["0"]}
    assert layout(machine(4, busy=[2]), a=every) == {"a": ["0", "1", "3"]}
    assert layout(machine(2, busy=[0, 1]), a=every) == {"a": ["0", "1"]}
    assert layout(machine(5), a=every | {"engine": PAIR}) == {"a": ["0,1", "2,3"]}
    assert layout(machine(2), a=every | {"replicas": 2}) == {"a": ["0", "1", "0", "1"]}
    assert layout([], a=every) == {"a": [None]}


def test_all_gpus_are_those_that_other_models_leave():
    every, shared = {"gpus": "all"}, {"share": "x"}
    assert layout(machine(4), a=every, b={"gpus": [1]}, c={}) == {"a": ["2", "3"], "b": ["1"], "c": ["0"]}
    assert layout(machine(2), a=every | shared, b=every | shared, c=shared) == {
        "a": ["0", "1"],
        "b": ["0", "1"],
        "c": ["0"],
    }


def test_replicas_double_up_before_another_model_goes_without():
    assert layout(machine(3), a={"replicas": 4}, b={}) == {"a": ["0", "1", "0", "1"], "b": ["2"]}


def test_replicas_on_one_gpu_split_its_memory_unless_told():
    assert memory(machine(1), a={"replicas": 3}) == [0.3] * 3
    assert memory(machine(2), a={"replicas": 3}) == [0.45, None, 0.45]
    assert memory(machine(1), a={"replicas": 2, "engine": {MEMORY: 0.1}}) == [0.1, 0.1]


@pytest.mark.parametrize("gpus", [{"gpus": [0]}, {}])
def test_models_may_meet_on_a_gpu_when_each_states_its_memory(gpus):
    a, b = (gpus | {"engine": {MEMORY: part}} for part in (0.7, "0.3"))
    assert layout(machine(1), a=a, b=b) == {"a": ["0"], "b": ["0"]}


def test_models_that_share_get_the_same_gpus_and_leave_room_for_the_sleepers():
    shared = {"share": "x"}
    assert layout(machine(3), a=shared, b={}, c=shared) == {"a": ["0"], "b": ["1"], "c": ["0"]}
    assert layout(machine(3), a=shared, b=shared | {"gpus": [2]}) == {"a": ["2"], "b": ["2"]}
    assert memory(machine(1), a=shared, b=shared, c=shared) == [0.85] * 3


def test_each_gpu_has_its_own_turns_unless_a_model_spans_them():
    def groups(gpus, **tables):
        found = sharing_groups(placed(gpus, **{name: t | {"share": "x"} for name, t in tables.items()}))
        return sorted(
            sorted(f"{placement.model.name}{placement.replica}" for placement in group) for group in found
        )

    two = {"replicas": 2}
    assert groups(machine(2), a=two, b=two) == [["a0", "b0"], ["a1", "b1"]]
    assert groups(machine(2), a=two, b={"engine": PAIR}) == [["a0", "a1", "b0"]]
    assert groups([], a=two, b={}) == [["a0", "a1", "b0"]]
    assert groups(machine(1), a=two) == [["a0", "a1"]]


@pytest.mark.parametrize(
    ("count", "tables", "message"),
    [
        (2, {"a": {"gpus": [0, 1], "engine": PAIR}, "b": {"gpus": [1]}}, "on GPU 1 with models.b"),
        (2, {"a": {"gpus": [1]}, "b": {"gpus": ["GPU-a11"]}}, "on GPU 1 with models.b"),
        (2, {"a": {"gpus": "all"}, "b": {"gpus": "all"}}, "on GPU 0 with models.b"),
        (1, {"a": {"gpus": "all"}, "b": {}}, "on GPU 0 with models.b"),
        (1, {"a": {"share": "x"}, "b": {"share": "y"}}, "on GPU 0 with models.b"),
        (1, {"a": {"gpus": [0], "engine": {MEMORY: 0.5}}, "b": {}}, "models.b.gpus: it would run on GPU 0"),
        (
            1,
            {"a": {"engine": {MEMORY: 0.6}}, "b": {"engine": {MEMORY: 0.6}}},
            "a and b on GPU 0 add up to 1.2",
        ),
        (1, {"a": {"replicas": 2, "engine": {MEMORY: 0.9}}}, "add up to 1.8"),
        (2, {"a": {"gpus": [2]}}, "no GPU 2; visible are: 0 GPU-a00-ffff, 1 GPU-a11-ffff"),
        (0, {"a": {"gpus": [0]}}, r"gpus = \[\] means the CPU"),
        (2, {"a": {"gpus": ["GPU-a"]}}, "several GPUs begin with GPU-a"),
        (2, {"a": {"gpus": [0, "GPU-a00"], "replicas": 2}}, "named twice"),
        (2, {"a": {"gpus": [0, 1]}}, "set replicas = 2"),
        (3, {"a": {"gpus": [0, 1, 2], "replicas": 2, "engine": PAIR}}, "do not divide"),
        (1, {"a": {"engine": PAIR}}, "needs 2 GPUs"),
        (
            1,
            {"a": {"engine": {"tensor_parallel_size": "two"}}},
            "models.a.engine.tensor_parallel_size: 'two'",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused_by_name(count, tables, message):
    with pytest.raises(InvalidRequest, match=message):
        placed(machine(count), **tables)


@given(
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 4])), min_size=1, max_size=4),
    st.integers(0, 6),
)
def test_given_enough_gpus_every_replica_is_placed_and_no_models_meet(wishes, spare):
    tables = {
        f"m{n}": {"replicas": r, "engine": {"tensor_parallel_size": w}} for n, (r, w) in enumerate(wishes)
    }
    gpus = machine(sum(width for _, width in wishes) + spare)
    placements = placed(gpus, **tables)
    assert [len(set(placement.gpus)) for placement in placements] == [
        w for replicas, w in wishes for _ in range(replicas)
    ]
    for gpu in gpus:
        here = [placement.model for placement in placements if gpu in placement.gpus]
        assert len({model.name for model in here}) <= 1
        assert sum(model.engine.get(MEMORY, 0.92) for model in here) <= 0.92


@pytest.mark.parametrize(
    ("outer", "ids"), [("3, 1", ["3", "1"]), ("GPU-a22", ["2"]), ("MIG-x", ["MIG-x"]), ("", []), ("-1", [])]
)
def test_an_outer_variable_narrows_and_orders_the_gpus(outer, ids):
    assert [gpu.id for gpu in visible_gpus(machine(4), {"CUDA_VISIBLE_DEVICES": outer})] == ids


def test_indices_count_within_an_outer_variable():
    gpus = visible_gpus(machine(8), {"CUDA_VISIBLE_DEVICES": "6,7"})
    assert layout(gpus, a={"gpus": [1]}, b={}) == {"a": ["7"], "b": ["6"]}
    with pytest.raises(InvalidRequest, match="no GPU GPU-a00"):
        placed(gpus, a={"gpus": ["GPU-a00"]})
    with pytest.raises(InvalidRequest, match="names GPU 9"):
        visible_gpus(machine(8), {"CUDA_VISIBLE_DEVICES": "9"})


def test_gpus_and_their_modes_come_from_nvml_and_one_split_by_mig_is_kept(monkeypatch):
    modes = {0: pynvml.NVML_COMPUTEMODE_DEFAULT, 2: pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS}

    def memory_of(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return pynvml.c_nvmlMemory_t(total=80 * GIB, used=GIB)

    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": "GPU-{}".format,
        "nvmlDeviceGetMemoryInfo": memory_of,
        "nvmlDeviceGetComputeMode": modes.__getitem__,
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    assert installed_gpus() == [
        Gpu("0", "GPU-0", 80 * GIB, GIB),
        Gpu("1", "GPU-1"),
        Gpu("2", "GPU-2", 80 * GIB, GIB, exclusive=True),
    ]


def test_a_model_that_names_no_gpus_keeps_those_that_it_has():
    gpus = machine(4)
    tables = {"new": {}, "grows": {"replicas": 2}, "stays": {}}
    fleet = Fleet(models={name: {"model": "org/name"} | table for name, table in tables.items()})
    placements = place(list(fleet.models.values()), gpus, held={"stays": gpus[:1], "grows": gpus[1:2]})
    found = [(placement.model.name, placement.gpus[0].id) for placement in placements]
    assert found == [("new", "2"), ("grows", "1"), ("grows", "3"), ("stays", "0")]


def test_small_models_of_a_share_divide_the_gpu_as_far_as_they_fit(tmp_path):
    def shaped(width):
        config = {"hidden_size": width, "num_hidden_layers": 30, "num_attention_heads": 9, "head_dim": 64}
        config |= {"num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192}
        (folder := tmp_path / str(width)).mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLM"]}))
        return {"model": str(folder), "share": "x"}

    def parts(**tables):
        return {(one.model.engine[MEMORY], 1 / one.portion) for one in placed(machine(1), **tables)}

    small, large = shaped(576), shaped(4096)
    assert parts(**dict.fromkeys("abcdefgh", small)) == {(0.106, 8)}
    assert parts(**dict.fromkeys("abcdefghijkl", small)) == {(0.104, 7)}  # the other five sleep
    assert parts(a=small, b=small, c=large) == {(0.431, 2), (0.85, 1)}
    assert parts(a=large, b=large) == {(0.875, 1)}
