"""What a model's files say about the way from a text to its answer, as its own library reads them.

sentence-transformers has saved its folders in two formats, which name modules and settings differently.
"""

import json
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.vllm.source import Source, hub_access

_TASK_OF_FOLDER = {"SentenceTransformer": "embed", "SparseEncoder": "embed", "CrossEncoder": "classify"}
TASK_OF_SUFFIX = {
    "LMHeadModel": None,
    "Model": "embed",
    "ForMaskedLM": "embed",
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "token_classify",
}
_OLD_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class Module(NamedTuple):
    type: str  # its class, with its package
    path: str
    config: dict[str, Any]

    @property
    def name(self) -> str:
        """The same in both formats. A class from elsewhere keeps its package."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


@dataclass(frozen=True, slots=True)
class Pipeline:
    config: dict[str, Any] = field(default_factory=dict)  # config.json, under the operator's hf_overrides
    settings: dict[str, Any] = field(default_factory=dict)  # config_sentence_transformers.json
    modules: list[Module] = field(default_factory=list)
    max_length: int | None = None  # in tokens

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def library_class(self) -> str:
        return str(self.settings.get("model_type", "SentenceTransformer"))

    @property
    def task(self) -> str | None:
        """None for a model that is no embedder, reranker or classifier."""
        if self.modules:
            return _TASK_OF_FOLDER.get(self.library_class, "token_embed")
        return next((task for end, task in TASK_OF_SUFFIX.items() if self.architecture.endswith(end)), None)

    def config_of(self, name: str) -> dict[str, Any]:
        return next((module.config for module in self.modules if module.name == name), {})

    @property
    def pooling_mode(self) -> str:
        """Several modes, whose vectors are laid end to end, are joined by +."""
        config = self.config_of("Pooling")
        flagged = [mode for flag, mode in _OLD_POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or "mean"
        return modes if isinstance(modes, str) else "+".join(modes)

    @property
    def normalizes(self) -> bool:
        """Whether its last step is to scale a vector to unit length. A request can turn that step off."""
        is_last = bool(self.modules) and self.modules[-1].name == "Normalize"
        return is_last and not self.settings.get("truncate_dim")

    @property
    def similarity(self) -> str:
        return self.settings.get("similarity_fn_name") or "cosine"

    @property
    def label_count(self) -> int:
        return len(self.config.get("id2label") or ()) or int(self.config.get("num_labels", 2))

    @property
    def activation(self) -> str:
        """What follows a classifier's logits, as a class of torch.nn: its own, or by transformers' rule."""
        declared = (
            self.settings.get("activation_fn")
            or self.config.get("sentence_transformers", {}).get("activation_fn")
            or self.config.get("sbert_ce_default_activation_function")
        )
        if declared:
            return str(declared).rpartition(".")[2]
        problem = self.config.get("problem_type")
        if problem == "regression":
            return "Identity"
        return "Sigmoid" if problem == "multi_label_classification" or self.label_count == 1 else "Softmax"


def read_pipeline(model: ModelSettings, source: Source) -> Pipeline:
    read = partial(_read, model)
    config = (source.config or read("config.json")) | model.engine.get("hf_overrides", {})
    listed = read("modules.json")
    if not listed:
        return Pipeline(config)
    modules = []
    for entry in listed:
        name = "sentence_bert_config.json" if entry["type"].endswith(".Transformer") else "config.json"
        modules.append(Module(entry["type"], entry["path"], read(str(Path(entry["path"], name)))))
    max_length = modules[0].config.get("max_seq_length") or read("tokenizer_config.json").get(
        "model_max_length"
    )
    return Pipeline(config, read("config_sentence_transformers.json"), modules, max_length)


def _read(model: ModelSettings, name: str) -> Any:
    """One of the model's JSON files. It is empty if the model lacks it."""
    path = Path(model.model, name) if Path(model.model).exists() else _download(model, name)
    try:
        return json.loads(path.read_bytes()) if path and path.is_file() else {}
    except ValueError as error:
        raise StartFailure(f"{path} is not JSON: {error}", fatal=True) from error


def _download(model: ModelSettings, name: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    if ":" in model.model:  # a bucket's URL or a GGUF variant, which only vLLM can resolve
        return None
    access = hub_access(model)
    try:
        return Path(hf_hub_download(model.model, name, **access))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        reply = getattr(error.__cause__, "response", None)
        if reply is not None and reply.status_code == HTTPStatus.NOT_FOUND:  # a mirror may not say why
            return None
        # With the hub out of reach, a model that has been loaded here before has all the files that it needs.
        config = try_to_load_from_cache(model.model, "config.json", revision=access["revision"])
        files = Path(config).parent.iterdir() if isinstance(config, str) else ()
        if constants.HF_HUB_OFFLINE or any(file.suffix in (".safetensors", ".bin") for file in files):
            return None
        raise StartFailure(f"the hub cannot be reached for {name} of {model.model}", fatal=False) from error
