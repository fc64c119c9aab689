"""A fleet of real engines changes under load. The models are tiny, and each has weights of its own."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from stokehold import QueueFull, StokeholdError, UnknownModel
from stokehold.local import survey
from tests.supervisor.live import apply
from tests.supervisor.processes import is_gone, worker_process
from tests.support import eventually
from tests.vllm import tiny_models
from tests.vllm.conftest import PATIENCE

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

PROMPT, TOKENS = list(range(10, 250)), 6  # longer than a block, so the prefix cache serves every repeat


def write_model(folder, seed):
    """Returns the network, as the reference for what the engine must answer."""
    import torch
    from transformers import LlamaForCausalLM

    config = LlamaForCausalLM.config_class.from_pretrained(tiny_models.base_model(folder))
    config.initializer_range = 0.2  # large enough that attention, and so an adapter, matters
    torch.manual_seed(seed)
    (network := LlamaForCausalLM(config)).save_pretrained(folder)
    return network


def write_adapter(folder, base, seed):
    """Returns a copy of `base` with the adapter merged into its weights."""
    import copy
    import json

    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    merged, weights = copy.deepcopy(base), {}
    for number, layer in enumerate(merged.model.layers):
        down, up = torch.randn(8, 64) * 0.3, torch.randn(64, 8) * 0.3
        layer.self_attn.o_proj.weight.data += up @ down
        name = f"base_model.model.model.layers.{number}.self_attn.o_proj"
        weights |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


def answer_of(network, tokens=TOKENS):
    import torch

    ids = list(PROMPT)
    for _ in range(tokens):
        ids.append(int(network(torch.tensor([ids])).logits[0, -1].argmax()))
    return tuple(ids[len(PROMPT) :])


def table(folder, engine=None, **settings):
    lean = {"max_model_len": 512, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**24}
    return {"model": folder, "gpus": [], "hang_seconds": PATIENCE, "engine": lean | (engine or {})} | settings


def ask(client, model, lora=None):
    params = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return tuple(client.generate(model, PROMPT, params, lora=lora).result(PATIENCE).choices[0].token_ids)


def test_a_cpu_build_on_a_machine_with_a_gpu_spawns_its_engine_anew(supervise, client, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a")
    expected = answer_of(write_model(tmp_path / "chat", 0))
    supervisor = supervise(chat=table(tmp_path / "chat", gpus=[0]))
    assert ask(client, "chat") == expected
    assert "imported vLLM early" not in supervisor.log()


def test_apply_under_load_leaves_every_job_with_the_right_models_answer(supervise, client, tmp_path):
    networks = {
        name: write_model(tmp_path / name, seed) for seed, name in enumerate(("tuned", "gone", "new"))
    }
    adapter = tmp_path / "adapter"
    base, gone, new = map(answer_of, networks.values())
    first_style = answer_of(write_adapter(adapter, networks["tuned"], 10))
    tuned = table(tmp_path / "tuned", {"lora_target_modules": ["o_proj"]}, loras={"style": adapter})
    tuned["env"] = {"STOKEHOLD_EARLY_IMPORT": "1", "TORCHDYNAMO_DISABLE": "1"}
    supervisor = supervise(tuned=tuned, gone=table(tmp_path / "gone"))
    tuned_process = worker_process(supervisor, "tuned")
    assert supervisor.log().count("imported vLLM early") == 1

    answers = {("tuned", None): [], ("tuned", "style"): [], ("gone", None): [], ("new", None): []}
    over = threading.Event()

    def keep_asking(key):
        while not over.wait(0.2):
            with suppress(UnknownModel, QueueFull):  # not accepted: it is not there yet, or is on its way out
                answers[key].append(ask(client, *key))

    with ThreadPoolExecutor(len(answers)) as pool:
        load = [pool.submit(keep_asking, key) for key in answers]
        try:
            eventually(lambda: len(answers["tuned", "style"]) > 1 and answers["gone", None], PATIENCE)
            # Trained again into the same folder.
            second_style = answer_of(write_adapter(adapter, networks["tuned"], 11))
            capped = table(tmp_path / "gone", {"override_generation_config": {"max_new_tokens": 3}})
            apply(supervisor, tuned=tuned, gone=capped, new=table(tmp_path / "new"))
            assert (ask(client, "tuned", "style"), ask(client, "gone"), ask(client, "new")) == (
                second_style,
                gone[:3],
                new,
            )

            (broken := tmp_path / "broken").mkdir()
            with pytest.raises(StokeholdError, match="adapters of tuned cannot be loaded"):
                apply(supervisor, tuned=tuned | {"loras": {"style": broken}}, gone=capped)
            eventually(lambda: gone[:3] in answers["gone", None] and answers["new", None], PATIENCE)
            apply(supervisor, tuned=tuned, new=table(tmp_path / "new"))
        finally:
            over.set()
        for task in load:
            task.result()

    assert len({base, first_style, second_style, gone, new}) == 5
    in_order = {key: [answer for answer, _ in itertools.groupby(found)] for key, found in answers.items()}
    assert in_order["tuned", None] == [base]
    assert in_order["tuned", "style"] == [first_style, second_style]
    assert set(in_order["gone", None]) == {gone, gone[:3]}  # both revisions served for a moment
    assert in_order["new", None] == [new]
    assert not is_gone(tuned_process)
    assert list(survey(supervisor.redis_url)) == ["new", "tuned"]
