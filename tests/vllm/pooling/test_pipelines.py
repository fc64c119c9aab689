"""Which back end a model's files call for, and whether its revision changes. No engine runs here."""

import json

import pytest

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.pooling.pipeline import read_pipeline
from stokehold_worker.engine.vllm.pooling import pipelines
from stokehold_worker.engine.vllm.source import locate

BERT = {"architectures": ["BertModel"], "position_embedding_type": "absolute"}
SCORER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}
OLD, NEW = "sentence_transformers.models.", "sentence_transformers.base.modules.any."
MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}
DENSE = {"activation_function": "torch.nn.modules.linear.Identity"}
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture
def read(tmp_path):
    def read(config=BERT, package=OLD, settings=None, engine=None, **modules):
        files = {"config.json": config, "config_sentence_transformers.json": settings or {}}
        if modules:
            files["sentence_bert_config.json"] = modules.pop(
                "Transformer", {"max_seq_length": 9, "do_lower_case": False}
            )
            files |= {f"{name}/config.json": own for name, own in modules.items()}
            paths = {"Transformer": ""} | {name: name for name in modules}
            files["modules.json"] = [{"type": package + name, "path": path} for name, path in paths.items()]
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(content))
        model = ModelSettings(name="m", model=str(tmp_path), engine=engine or {})
        return pipelines.with_default_pooling(read_pipeline(model, locate(model)), model), model

    return read


@pytest.mark.parametrize(
    "files",
    [
        {"engine": {"pooler_config": {"pooling_type": "CLS"}}},
        {"config": {"architectures": ["GPT2LMHeadModel"]}},
        {"Pooling": MEAN, "Dense": DENSE, "Normalize": {}},
        {"Pooling": MEAN | {"include_prompt": False}, "settings": {"prompts": {"query": ""}}},
        {"Pooling": MEAN, "Normalize": {}, "settings": {"similarity_fn_name": "dot"}},
        {"package": NEW, "Pooling": {"pooling_mode": "cls"}, "Normalize": {}},
        {"config": SCORER | {"sbert_ce_default_activation_function": IDENTITY}},
        {"config": SCORER | {"architectures": ["Qwen3ForSequenceClassification"]}},
        {
            "config": {"architectures": ["NewModel"]},
            "engine": {"hf_overrides": '{"architectures": ["GteNewModel"]}'},
        },
    ],
    ids=str,
)
def test_a_model_that_vllm_alone_ran_rightly_stays_there_under_its_revision(read, files):
    assert pipelines.obstacle(*read(**files)) is None
    assert not pipelines.was_misread(*read(**files))


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"package": NEW, "Pooling": {"pooling_mode": "mean"}, "Normalize": {}},
        {"package": NEW, "Pooling": {"pooling_mode": "cls"}},
        {"Pooling": {"pooling_mode": "mean"}},
        {"Pooling": MEAN, "Transformer": {"max_seq_length": 9}},
        {"Pooling": {"pooling_mode_max_tokens": True}},
        {"Pooling": MEAN | {"pooling_mode_cls_token": True}},
        {"Pooling": {"pooling_mode_mean_sqrt_len_tokens": True}},
        {"Pooling": MEAN, "Normalize": {}, "Dense": DENSE},
        {"Pooling": MEAN, "Dense": DENSE | {"use_residual": True}},
        {"Pooling": MEAN, "settings": {"truncate_dim": 8}},
        {"Pooling": MEAN, "settings": {"similarity_fn_name": "dot"}},
        {"Pooling": MEAN, "settings": {"prompts": {"a": "a: "}, "default_prompt_name": "a"}},
        {"Pooling": MEAN, "settings": {"prompts": {"query": "q: "}}},
        {
            "config": SCORER,
            "Transformer": {},
            "settings": {"model_type": "CrossEncoder", "activation_fn": IDENTITY},
        },
        {
            "config": SCORER
            | {"problem_type": "regression", "sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}
        },
    ],
    ids=str,
)
def test_a_model_that_vllm_alone_got_wrong_is_corrected_under_another_revision(read, files):
    assert pipelines.obstacle(*read(**files)) is None
    assert pipelines.was_misread(*read(**files))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"config": {"architectures": ["DebertaV2ForTokenClassification"]}}, "no code for DebertaV2"),
        ({"config": {"architectures": ["BartModel"]}}, "no code for BartModel"),  # which vLLM once had
        ({"WeightedLayerPooling": {}, "Pooling": MEAN}, "Transformer, WeightedLayerPooling, Pooling"),
        ({"Pooling": MEAN, "Dense": {"module_input_name": "token_embeddings"}}, "its modules"),
        ({"package": "custom.", "Pooling": MEAN}, "custom.Transformer"),
        ({"Pooling": MEAN, "Transformer": {"query_length": 32}}, "query_length"),
        ({"Pooling": MEAN, "Transformer": {"modality_config": {"message": {}}}}, "chat template"),
        ({"Pooling": MEAN, "config": SCORER}, "another kind of model"),
        ({"config": SCORER | {"sbert_ce_default_activation_function": "torch.nn.Tanh"}}, "activation, Tanh"),
        ({"Dense": DENSE, "settings": {"model_type": "MultiVectorEncoder"}}, "a vector for each token"),
        (
            {"Pooling": MEAN, "LayerNorm": {}, "engine": {"worker_extension_cls": "a.B"}},
            "worker_extension_cls",
        ),
    ],
    ids=str,
)
def test_what_vllm_cannot_follow_is_named(read, files, reason):
    assert reason in pipelines.obstacle(*read(**files))


@pytest.mark.parametrize("engine", [{"convert": "auto"}, {"model_impl": "auto"}, {"chat_template": None}])
def test_an_argument_at_its_default_leaves_an_encoder_its_mean_pooling(read, engine):
    pipeline, _ = read(engine=engine)
    pipelines.add_arguments(pipeline, table := {})
    assert table["pooler_config"]["seq_pooling_type"] == "MEAN"


def test_the_operators_own_pooling_wins(read):
    engine = {"pooler_config": '{"pooling_type": "CLS", "use_activation": true}'}
    pipeline, model = read(Pooling={"pooling_mode_max_tokens": True}, engine=engine)
    pipelines.add_arguments(pipeline, table := dict(model.engine))
    assert table["pooler_config"] == {"pooling_type": "CLS", "use_activation": True}
    assert pipelines.extra_steps(pipeline, model) is None


@pytest.mark.vllm
def test_every_architecture_in_vllms_registry_is_found_without_importing_it():
    from vllm.model_executor.models.registry import _VLLM_MODELS

    assert [name for name in _VLLM_MODELS if not pipelines.has_code_for(name)] == []
