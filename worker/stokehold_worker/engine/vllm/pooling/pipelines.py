"""Whether vLLM can follow a model's pipeline, and what it must be told to do so. This imports no vLLM."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.pooling.pipeline import TASK_OF_SUFFIX, Module, Pipeline
from stokehold_worker.engine.pooling.prompts import ROLES, Prompts

_POOLING_TYPES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}
_POOLING_KEYS = ("pooling_type", "seq_pooling_type")
_ACTIVATION_KEYS = {"problem_type", "id2label", "num_labels"}  # by which transformers chooses one
_PROBLEM_TYPES = {
    "Identity": "regression",
    "Sigmoid": "multi_label_classification",
    "Softmax": "single_label_classification",
}
_VECTOR_MODULES = ("Dense", "Dropout", "LayerNorm", "Normalize")  # which need only the pooled vector
_PLAIN_TRANSFORMER = (
    "max_seq_length",
    "transformer_task",
    "module_output_name",
    "modality_config",
    "unpad_inputs",
)
_OLD_PACKAGE = "sentence_transformers.models."
_PLAIN_ENCODER = re.compile(r"(Bert|Roberta|XLMRoberta|ModernBert)(Model|ForMaskedLM)")
_MEAN = {"pooling_mode": "mean"}


def with_default_pooling(pipeline: Pipeline, model: ModelSettings) -> Pipeline:
    """sentence-transformers gives an encoder with no modules the mean. vLLM would take its first token."""
    if pipeline.modules or is_set_up_by_hand(model) or not _PLAIN_ENCODER.fullmatch(pipeline.architecture):
        return pipeline
    modules = [Module(f"{_OLD_PACKAGE}Transformer", "", {}), Module(f"{_OLD_PACKAGE}Pooling", "", _MEAN)]
    return replace(pipeline, modules=modules)


def obstacle(pipeline: Pipeline, model: ModelSettings) -> str | None:
    """Why vLLM would not give the answers of the model's own library."""
    if pipeline.task is None:
        return None
    if pipeline.architecture and not has_code_for(pipeline.architecture):
        return f"vLLM has no code for {pipeline.architecture}"
    if pipeline.task == "token_embed":
        if "Col" in pipeline.architecture:
            return None
        return "it has a vector for each token, and hf_overrides names no ColBERT architecture"
    if pipeline.task == "classify" and pipeline.activation not in _PROBLEM_TYPES:
        return f"vLLM lacks its activation, {pipeline.activation}"
    if not pipeline.modules:
        return None
    names = [module.name for module in pipeline.modules if (module.name, module.path) != ("Transformer", "")]
    after_pooling = names[1:] if names[:1] == ["Pooling"] else [*names, "Pooling"]
    fits = all(name in _VECTOR_MODULES for name in after_pooling) if pipeline.task == "embed" else not names
    reads = {module.config.get("module_input_name", "sentence_embedding") for module in pipeline.modules}
    if not fits or reads != {"sentence_embedding"}:
        return f"vLLM cannot run its modules: {', '.join(module.name for module in pipeline.modules)}"
    if pipeline.architecture.endswith("Classification") != (pipeline.task == "classify"):
        return f"vLLM would take {pipeline.architecture} for another kind of model"
    transformer = pipeline.config_of("Transformer")
    if "message" in transformer.get("modality_config", ()):
        return "it writes its inputs into a chat template"
    vllm_lowers = pipeline.task == "embed" and "max_seq_length" in transformer
    for key, value in transformer.items():
        if value and key not in _PLAIN_TRANSFORMER and not (key == "do_lower_case" and vllm_lowers):
            return f"vLLM ignores its {key}"
    has_prompts = any((pipeline.settings.get("prompts") or {}).values())
    if has_prompts and not pipeline.config_of("Pooling").get("include_prompt", True):
        return "it leaves its prompt out of the pooling"
    if "worker_extension_cls" in model.engine and extra_steps(pipeline, model):
        return "your worker_extension_cls leaves no way to add its modules to vLLM"
    return None


def is_set_up_by_hand(model: ModelSettings) -> bool:
    """Whether the operator has told vLLM what the model is."""
    tables = (model.engine, model.engine.get("hf_overrides", {}), model.engine.get("pooler_config", {}))
    given = {key for table in tables for key, value in table.items() if value not in (None, "auto")}
    telling = {"architectures", "chat_template", "convert", "model_impl", *_POOLING_KEYS}
    return bool(given & telling) or model.engine.get("runner") == "generate"


def has_code_for(architecture: str) -> bool:
    """vLLM also makes embedders and classifiers of its language models.

    Its registry is read as text, since importing vLLM takes longer than starting a small model without it.
    """
    spec = find_spec("vllm")
    registry = Path(str(spec and spec.origin)).parent / "model_executor/models/registry.py"
    if not registry.is_file():
        return True
    family = re.sub(f"({'|'.join(TASK_OF_SUFFIX)})$", "", architecture)
    names = re.findall(r'^\s+"(\w+)": \(', registry.read_text(), re.MULTILINE)
    return not {architecture, f"{family}ForCausalLM", f"{family}ForConditionalGeneration"}.isdisjoint(names)


def add_arguments(pipeline: Pipeline, table: dict[str, Any]) -> None:
    """The operator's own values stay."""
    if pipeline.task == "embed" and pipeline.modules:
        own = table.get("pooler_config", {})
        # Any other mode takes the place of MEAN, for which vLLM keeps all of an input in one step.
        kind = _POOLING_TYPES.get(pipeline.pooling_mode, "MEAN")
        mode = {} if "pooling_type" in own else {"seq_pooling_type": kind}
        table["pooler_config"] = mode | {"use_activation": pipeline.normalizes} | own
        table.setdefault("runner", "pooling")
    elif pipeline.task == "classify" and _misses_activation(pipeline):
        problem = {"problem_type": _PROBLEM_TYPES[pipeline.activation]}
        table["hf_overrides"] = problem | table.get("hf_overrides", {})


def extra_steps(pipeline: Pipeline, model: ModelSettings) -> dict[str, Any] | None:
    """The arguments of `modules.install`, if vLLM's own pooler lacks some of the pipeline."""
    if pipeline.task != "embed" or not pipeline.modules:
        return None
    is_chosen = model.engine.get("pooler_config", {}).keys() & _POOLING_KEYS
    mode = None if is_chosen or pipeline.pooling_mode in _POOLING_TYPES else pipeline.pooling_mode
    steps = [module for module in pipeline.modules if module.name in _VECTOR_MODULES]
    steps = steps[:-1] if pipeline.normalizes else steps
    width = pipeline.settings.get("truncate_dim")
    if not (mode or width) and all(map(_vllm_loads, steps)):
        return None
    return {"mode": mode, "modules": [(step.type, step.path) for step in steps], "width": width}


def was_misread(pipeline: Pipeline, model: ModelSettings) -> bool:
    """Whether vLLM 0.26 alone gives any other answer. What it gave was stored under the files' revision."""
    prompts = Prompts(pipeline.settings)
    if prompts.default or extra_steps(pipeline, model):
        return True
    if pipeline.task != "embed" or not pipeline.modules:
        return pipeline.task == "classify" and _misses_activation(pipeline)
    is_dot_of_units = pipeline.similarity == "dot" and pipeline.normalizes
    if any(map(prompts.for_use, ROLES)) or not (pipeline.similarity == "cosine" or is_dot_of_units):
        return True
    if all(module.type.startswith(_OLD_PACKAGE) for module in pipeline.modules):
        # It reads a length limit only beside `do_lower_case`, and a pooling mode only from the old flags.
        is_limit_alone = pipeline.config_of("Transformer").keys() == {"max_seq_length"}
        return is_limit_alone or "pooling_mode" in pipeline.config_of("Pooling")
    is_bert = pipeline.config.get("position_embedding_type") == "absolute"
    return not (is_bert and pipeline.pooling_mode == "cls" and pipeline.normalizes)  # vLLM's guess for BERT


def _vllm_loads(module: Module) -> bool:
    activation = module.config.get("activation_function", "").rpartition(".")[2]
    is_plain = activation in ("Identity", "Tanh", "ReLU", "GELU") and not module.config.get("use_residual")
    return module.type == f"{_OLD_PACKAGE}Dense" and is_plain


def _misses_activation(pipeline: Pipeline) -> bool:
    """vLLM reads only config.json, puts `problem_type` first, and knows Identity as the one exception."""
    usual = {key: value for key, value in pipeline.config.items() if key in _ACTIVATION_KEYS}
    if not usual.get("problem_type") and replace(pipeline, settings={}).activation == "Identity":
        return pipeline.activation != "Identity"
    return pipeline.activation != Pipeline(usual).activation
