"""`replicas = "auto"`, on simulated GPUs and hosts, with the shapes of published models."""

import asyncio
import json
import signal

import pytest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet, load_fleet
from stokehold_core.settings.fleet_file import FleetFile
from stokehold_core.settings.model import ModelSettings
from stokehold_core.store import Store
from stokehold_worker.supervisor import supervisor
from stokehold_worker.supervisor.context import Context
from stokehold_worker.supervisor.layout import placement
from stokehold_worker.supervisor.layout.gpus import Gpu
from stokehold_worker.supervisor.layout.host import Host, free_memory, this_host
from stokehold_worker.supervisor.layout.model_size import estimate
from stokehold_worker.supervisor.layout.placement import place
from tests.support import PATIENCE, fake_model

GIB = 2**30
HOST = Host(cores=16, memory=128 * GIB)


def shape(architecture, width, inner, layers, heads, kv_heads, vocabulary, longest, **others):
    return {
        "architectures": [architecture],
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": longest,
    } | others


SMOL = shape("LlamaForCausalLM", 576, 1536, 30, 9, 3, 49_152, 8192)
QWEN = shape("Qwen3ForCausalLM", 1024, 3072, 28, 16, 8, 151_936, 40_960, head_dim=128)
LLAMA = shape("LlamaForCausalLM", 4096, 14_336, 32, 32, 8, 128_256, 8192, tie_word_embeddings=False)
MIXTRAL = shape("MixtralForCausalLM", 4096, 14_336, 32, 32, 8, 32_000, 32_768, num_local_experts=8)
ERNIE = shape("Ernie4_5_MoeForCausalLM", 2560, 12_288, 28, 20, 4, 103_424, 131_072)
ERNIE |= {"moe_intermediate_size": 1536, "moe_num_experts": 64}
MINILM = shape("BertModel", 384, 1536, 6, 12, None, 30_522, 512)
VISION = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "text_config": SMOL,
    "vision_config": {"hidden_size": 768, "num_hidden_layers": 12},
}


def cards(count=1, gib=80, **others):
    return [Gpu(str(number), f"GPU-{number}", gib * GIB, **others) for number in range(count)]


@pytest.fixture
def folder(tmp_path):
    def folder(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return str(tmp_path)

    return folder


def placed(model, cards, host=HOST, names="m", **table):
    tables = {name: {"model": model, "replicas": "auto"} | table for name in names}
    return place(list(Fleet(models=tables).models.values()), cards, host)


@pytest.mark.parametrize(
    ("config", "published"),
    [(SMOL, 135e6), (QWEN, 596e6), (LLAMA, 8.03e9), (MIXTRAL, 46.7e9), (ERNIE, 21.8e9)],
)
def test_the_estimate_is_near_the_published_size(folder, config, published):
    size = estimate(ModelSettings(name="m", model=folder(config)))
    assert size.parameters == pytest.approx(published, rel=0.01)


def test_the_weight_files_outweigh_a_config_in_unknown_words(folder, tmp_path):
    model = folder(SMOL | {"experts_by_another_name": 160, "dtype": "bfloat16"})
    weights = {"model-1.safetensors": 22e9, "model-2.safetensors": 21.6e9}
    for name, size in (weights | {"consolidated.safetensors": 43.6e9, "pytorch_model.bin": 43.6e9}).items():
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(int(size))
    [only] = placed(model, cards())
    assert "about 21.8B parameters" in only.choice
    assert len(placed(model, cards(), engine={"load_format": "dummy"})) == 2


@pytest.mark.vllm
def test_a_model_on_the_hub_is_sized_by_its_listing():
    size = estimate(ModelSettings(name="m", model="cross-encoder/ms-marco-MiniLM-L6-v2"))
    assert size.parameters == pytest.approx(22.7e6, rel=0.005)  # its config alone gives 25.9M


@pytest.mark.parametrize(
    ("config", "gpus", "host", "table", "count", "reason"),
    [
        (SMOL, cards(), HOST, {}, 2, "about 134M parameters"),
        (SMOL, cards(), HOST, {"fast_decode": False}, 7, "2 of the host's 16 cores"),
        (SMOL, cards(), Host(64, 512 * GIB), {"fast_decode": False}, 8, "about 134M parameters"),
        (SMOL, cards(), Host(2, 512 * GIB), {}, 1, "2 cores"),
        (SMOL, cards(), Host(64, 16 * GIB), {"fast_decode": False}, 2, "of the host's 16 GiB"),
        (SMOL, cards(gib=24), HOST, {"fast_decode": False}, 2, "8 GiB of the GPU's 24 GiB"),
        (QWEN, cards(), HOST, {"fast_decode": False}, 3, "of the GPU's 80 GiB"),
        (QWEN, cards(gib=140), HOST, {}, 2, "about 596M parameters"),
        (QWEN, cards(gib=16), HOST, {}, 1, "of the GPU's 16 GiB"),
        (QWEN, cards(), HOST, {"engine": {"max_model_len": 300_000}}, 1, "41 GiB of the GPU's"),
        (LLAMA, cards(gib=140), HOST, {}, 1, "about 8.0B parameters"),
        (VISION, cards(), HOST, {}, 3, "of the GPU's 80 GiB"),
        (MINILM, cards(), HOST, {}, 1, "packed path"),
        (MINILM, cards(), HOST, {"packed": False}, 7, "cores"),
        (QWEN, cards(), HOST, {"engine": {"runner": "pooling"}}, 1, "packed path"),
        (SMOL, [], HOST, {}, 1, "CPU"),
        (SMOL, cards(), HOST, {"gpus": []}, 1, "CPU"),
        (SMOL, cards(), HOST, {"share": "x"}, 1, "takes turns"),
        (SMOL, cards(), HOST, {"engine": {"gpu_memory_utilization": 0.2}}, 1, "utilization is set"),
        (SMOL, cards(exclusive=True), HOST, {}, 1, "only one process"),
        (SMOL, [Gpu("MIG-a")], HOST, {}, 1, "memory is not known"),
    ],
)
def test_the_count_comes_with_its_reason(folder, config, gpus, host, table, count, reason):
    placements = placed(folder(config), gpus, host, **table)
    assert [one.replica for one in placements] == list(range(count))
    assert placements[0].choice.startswith(f"{count} replica") and reason in placements[0].choice
    assert sum(one.model.engine.get("gpu_memory_utilization", 0.9) for one in placements) < 0.91


def test_a_model_on_its_own_library_is_not_taken_for_a_packed_one(folder):
    assert len(placed(folder(MINILM), cards(), backend="sentence-transformers")) == 7


def test_sentence_transformers_files_make_an_embedder_of_a_generator(folder, tmp_path):
    (tmp_path / "modules.json").write_text("[]")
    [only] = placed(folder(QWEN), cards())
    assert "packed path" in only.choice


@pytest.mark.parametrize("config", ["{", "[]", {}, SMOL | {"hidden_size": "wide"}, SMOL | {"head_dim": [1]}])
def test_a_config_that_tells_no_size_gives_one_replica(folder, config):
    [only] = placed(folder(config), cards())
    assert "no config.json tells" in only.choice


def test_a_folder_with_no_config_gives_one_replica(tmp_path):
    assert len(placed(str(tmp_path), cards())) == 1


def test_it_fills_the_gpus_that_are_named_or_else_one_and_divides_the_cores(folder):
    def ids(placements):
        return ["+".join(gpu.id for gpu in one.gpus) for one in placements]

    model = folder(SMOL)
    assert ids(placed(model, cards(4), fast_decode=False)) == ["0"] * 7
    assert ids(placed(model, cards(4), gpus=[1, 3], fast_decode=False)) == ["1", "3"] * 3
    assert ids(placed(model, cards(4), names="ab", fast_decode=False)) == ["0"] * 3 + ["1"] * 3
    large = placed(folder(LLAMA), cards(4), gpus=[0, 1, 2, 3], engine={"tensor_parallel_size": 2})
    assert ids(large) == ["0+1", "2+3"]


def test_it_is_the_default_only_where_no_fleet_file_was_written(folder, tmp_path):
    (tmp_path / "fleet.toml").write_text('[models.m]\nmodel = "org/name"')
    sources = ("org/name", folder(SMOL), tmp_path / "fleet.toml")
    assert [m.replicas for s in sources for m in load_fleet(s).models.values()] == ["auto", "auto", 1]


@pytest.mark.parametrize("given", ['"many"', "0", "257", "1.5"])
def test_another_word_or_number_is_refused(tmp_path, given):
    (tmp_path / "fleet.toml").write_text(f'[models.m]\nmodel = "org/name"\nreplicas = {given}')
    with pytest.raises(InvalidRequest, match=r'models\.m\.replicas: give a number from 1 to 256, or "auto"'):
        load_fleet(tmp_path / "fleet.toml")


CONTROL_GROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/cpu.max": "max 100000",
        "sys/fs/cgroup/job/memory.max": "1048576",
        "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 9999\nshmem 24",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/step/cpu.max": "150000 100000",
    },
    "version 1": {
        "proc/self/cgroup": "4:memory:/job/step\n2:cpu,cpuacct:/docker/elsewhere\n1:name=systemd:/\n0::/",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1048576",
        "sys/fs/cgroup/memory/job/memory.stat": "rss 1\nshmem 1\ntotal_rss 1000\ntotal_shmem 24",
        "sys/fs/cgroup/memory/job/step/memory.limit_in_bytes": "9223372036854771712",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/cpu,cpuacct/docker/cpu.cfs_quota_us": "-1",
        "sys/fs/cgroup/cpu,cpuacct/docker/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("version", CONTROL_GROUPS)
def test_the_tightest_limit_of_the_control_groups_counts(tmp_path, version):
    assert this_host(tmp_path).memory > 2**30
    for name, text in CONTROL_GROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert this_host(tmp_path) == Host(cores=1, memory=2**20)
    assert free_memory(tmp_path) == 2**20 - 1024


def test_a_pooling_model_that_cannot_be_packed_gets_more_replicas_once_that_shows(
    folder, redis_server, monkeypatch, tmp_path
):
    """The real supervisor, on a simulated machine. The fake engine never takes the packed path."""
    monkeypatch.setattr(supervisor, "installed_gpus", cards)
    monkeypatch.setattr(placement, "this_host", lambda: Host(6, 128 * GIB))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    fleet = Fleet(models={"m": fake_model(model=folder(MINILM), gpus=None, replicas="auto")})

    async def choices():
        async with Store(redis_server.url) as store:
            context = Context(store)
            boss = supervisor.Supervisor(FleetFile(source="", version="", fleet=fleet), (), context, tmp_path)
            first = [replica.placement.choice for replica in boss.replicas]
            running = asyncio.create_task(boss.run(checks_names=True))
            await context.changes.until(lambda: [r.serving for r in boss.replicas] == [True] * 2, PATIENCE)
            later = [replica.placement.choice for replica in boss.replicas]
            signal.raise_signal(signal.SIGTERM)
            await running
            return first, later

    first, later = asyncio.run(choices())
    assert first == ["1 replica, since one engine on the packed path fills a GPU"]
    assert [choice.partition(",")[0] for choice in later] == ["2 replicas"] * 2
