import argparse
import json
import re
from pathlib import Path

import pytest

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.settings.fleet import Fleet, load_fleet
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.vllm.starting import arguments

CHAT = '[models.chat]\nmodel = "org/name"\n'
TRITON = {"model": "org/name", "disable_log_requests": True, "enforce_eager": "true", "max_model_len": 64}
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def write(tmp_path):
    def write(content, name="fleet.toml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_a_file_from_notepad_or_in_json_reads_like_a_clean_one(write):
    clean = load_fleet(write(CHAT))
    assert clean.models["chat"].model == "org/name"
    assert load_fleet(write("\ufeff" + CHAT.replace("\n", "\r\n"))) == clean
    assert load_fleet(write('\ufeff{"models": {"chat": {"model": "org/name"}}}', "fleet.json")) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CHAT + "replica = 2", "models.chat: unknown key 'replica'; did you mean 'replicas'?"),
        ("[model.chat]", "unknown key 'model'; did you mean 'models'?"),
        ("[models.chat]", "models.chat.model: Field required"),
        ('[models]\nmodel = "org/name"', "such as [models.chat]"),
        ('[[models]]\nmodel = "org/name"', "one table for each model"),
        (CHAT + "replicas = 0", "models.chat.replicas: "),
        (CHAT + "gpus = [-1]", "models.chat.gpus: -1 is neither an index"),
        (CHAT + "gpus = [true]", "models.chat.gpus: True is neither an index"),
        (CHAT + 'gpus = "every"', 'models.chat.gpus: give a list of GPUs, such as [0, 1], or "all"'),
        (CHAT + "gpus = [0", "not valid TOML"),
        (CHAT + "engine = 3", "models.chat.engine: "),
        (CHAT + 'name = "other"', "models.chat.name: "),
        (CHAT + 'env = {CUDA_VISIBLE_DEVICES = "1"}', "name the GPUs in `gpus`"),
        (CHAT + 'env = {"A=B" = "1"}', "models.chat.env.A=B"),
        (CHAT + "engine = {max-model-len = 1, max_model_len = 2}", "max_model_len is given twice"),
        (CHAT + 'engine = {hf_overrides = "[1]"}', "hf_overrides must be a table"),
        (CHAT + 'engine = {pooler_config = "CLS"}', "pooler_config must be a table"),
        (CHAT + 'engine = {model = "other"}', "belongs in the model's own table"),
        (CHAT + 'model_json = "none.json"', "none.json: cannot be read: No such file"),
        (CHAT + '[models.b]\nmodel = "m"\naliases = ["chat"]', "'chat' already names models.chat"),
        (CHAT + 'aliases = ["x"]\n[models.b]\nmodel = "m"\naliases = ["x"]', "'x' already names models.chat"),
        ('[models."a:b"]\nmodel = "m"', "use only letters, digits"),
        (CHAT.encode("utf-16"), "save it as UTF-8"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(write, content, message):
    path = write(content)
    with pytest.raises(InvalidRequest, match=f"^{re.escape(str(path))}: .*{re.escape(message)}"):
        load_fleet(path)


@pytest.mark.parametrize(
    "key", ["max_model_len", "max-model-len", "max_loras", "max_logprobs", "gpu_memory_utilization", "dtype"]
)
def test_an_argument_of_vllm_in_a_models_table_is_sent_to_engine_with_no_guess(write, key):
    with pytest.raises(InvalidRequest, match=f"models.chat: unknown key '{key}'; .* under `engine`$"):
        load_fleet(write(f"{CHAT}{key} = 1"))


def test_a_models_setting_under_engine_is_sent_back():
    with pytest.raises(StartFailure, match="replicas belongs in the model's own table"):
        arguments.parse(argparse.ArgumentParser(), {"replicas": 2})


@pytest.mark.parametrize(
    "source", ["feet.toml", "conf/fleet.TOML", "fleet.tml", "model.json", "./weights", "a/b/c"]
)
def test_a_mistyped_path_is_not_taken_for_a_model_id(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidRequest, match="no such file"):
        load_fleet(source)


@pytest.mark.parametrize("source", ["gpt2", "Qwen/Qwen2.5-0.5B", "org/name-GGUF:Q4_K_M"])
def test_a_model_id_is_a_fleet_of_one_that_answers_to_that_id(source):
    [model] = load_fleet(source).models.values()
    assert model.model == source
    assert source in (model.name, *model.aliases)


def test_a_folder_is_a_fleet_of_one_named_after_it(write):
    folder = write("{}", "my weights/config.json").parent
    [model] = load_fleet(folder).models.values()
    assert (model.name, model.aliases, model.model) == ("my-weights", ["my weights"], str(folder))


@pytest.mark.parametrize(
    ("place", "name"), [("model.json", "org/name"), ("vllm_model/1/model.json", "vllm_model")]
)
def test_a_triton_file_is_a_fleet_of_one(write, place, name):
    model = load_fleet(write(json.dumps(TRITON), place)).models[name]
    assert {"model": model.model} | model.engine == TRITON


def test_a_table_takes_its_engine_from_a_triton_file_and_wins_over_it(write):
    write(json.dumps(TRITON), "triton/model.json")
    table = '[models.chat]\nmodel_json = "triton/model.json"\nengine = {max-model-len = 8}\n'
    model = load_fleet(write(table)).models["chat"]
    assert {"model": model.model} | model.engine == TRITON | {"max_model_len": 8}
    assert load_fleet(write(table + 'model = "own/name"')).models["chat"].model == "own/name"


def test_paths_are_relative_to_the_file_that_names_them(write, tmp_path):
    write("{}", "weights/config.json")
    write('{"model": "./inner"}', "triton/model.json")
    fleet = load_fleet(
        write("""
            files.url = "kept"
            models.triton.model_json = "triton/model.json"
            [models.chat]
            model = "weights"
            allow_paths = ["tiles", "/srv"]
            loras = {near = "./lora", far = "org/lora"}
            engine = {chat_template = "./chat.jinja", dtype = "weights"}
        """)
    )
    chat = fleet.models["chat"]
    assert chat.model == f"{tmp_path}/weights"
    assert chat.allow_paths == [f"{tmp_path}/tiles", "/srv"]
    assert chat.loras == {"near": f"{tmp_path}/lora", "far": "org/lora"}
    assert chat.engine == {"chat_template": f"{tmp_path}/chat.jinja", "dtype": "weights"}
    assert fleet.models["triton"].model == f"{tmp_path}/triton/inner"
    assert fleet.files.url == f"{tmp_path}/kept"


def test_the_manual_names_every_setting():
    manual = (DOCS / "fleet.md").read_text()
    assert [key for key in ModelSettings.model_fields if f"`{key}`" not in manual] == ["name"]
    assert [table for table in Fleet.model_fields if f"`[{table}" not in manual] == []
