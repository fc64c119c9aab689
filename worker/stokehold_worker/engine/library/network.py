"""A model as its library loads, tokenises and runs it. Only the padding of a batch is ours."""

from typing import Any, NamedTuple

import numpy as np
import sentence_transformers
import torch
import transformers
from numpy.typing import NDArray
from sentence_transformers.base import modality
from sentence_transformers.util import batch_to_device, get_device_name
from tokenizers import Tokenizer

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_worker.engine.interface import EngineDead
from stokehold_worker.engine.pooling.pipeline import Pipeline
from stokehold_worker.engine.pooling.pooler import Array

Tokens = NDArray[np.int64]  # of one input: a row for each of a form's `per_token` features

EXAMPLE = "Bees make honey."
_OUTPUTS = {"embed": "sentence_embedding", "token_embed": "token_embeddings"}

# The library would open a text that looks like the URL or path of a picture or recording. Here it stays text.
for _medium in ("image", "video", "audio"):
    setattr(modality, f"is_{_medium}_url_or_path", lambda text: False)
transformers.logging.disable_progress_bar()


class Form(NamedTuple):
    """What the inputs of one batch have in common."""

    task: str
    are_pairs: bool = False
    prompt: str = ""
    role: str | None = None

    @property
    def route(self) -> dict[str, str]:
        return {"task": self.role} if self.role else {}


class Network:
    def __init__(
        self, source: str, pipeline: Pipeline, dtype: str, overrides: dict[str, Any], **access: Any
    ) -> None:
        self.device = torch.device(get_device_name())
        precision = {"dtype": "float32" if dtype == "auto" and self.device.type == "cpu" else dtype}
        if pipeline.modules or pipeline.task == "embed":
            load = getattr(sentence_transformers, pipeline.library_class)
            self.model = load(source, model_kwargs=precision, config_kwargs=overrides, **access)
            if pipeline.normalizes:
                del self.model[-1]  # each request decides on that step
        else:
            self.model = _Classifier(source, pipeline, precision | overrides, access)
        self.model.to(self.device).eval()
        self.config = getattr(self.model.transformers_model, "config", None)
        self.tokenizer = self.model.tokenizer
        if isinstance(self.tokenizer, Tokenizer):  # of a static embedding
            self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=self.tokenizer)
        self._tokenizers: list[Any] = [getattr(module, "tokenizer", None) for module in self.model.modules()]
        tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        self._vocabulary = getattr(self.config, "vocab_size", None) or max(
            module.num_embeddings for module in self.model.modules() if isinstance(module, tables)
        )
        self._width = pipeline.settings.get("truncate_dim")
        self._examples: dict[Form, dict[str, Any]] = {}

    def preprocess(self, form: Form, inputs: list[Any], **processing: Any) -> dict[str, Any]:
        return dict(self.model.preprocess(inputs, form.prompt, processing_kwargs=processing, **form.route))

    def per_token(self, form: Form) -> list[str]:
        """The features that have a value for each token, ids first. The others are the same in any batch."""
        if form not in self._examples:
            self._examples[form] = self.preprocess(form, [(EXAMPLE, EXAMPLE) if form.are_pairs else EXAMPLE])
        example = self._examples[form]
        shapes = {name: getattr(value, "shape", None) for name, value in example.items() if name != "offsets"}
        return ["input_ids", *(n for n in shapes if n != "input_ids" and shapes[n] == shapes["input_ids"])]

    def tokenize(self, form: Form, inputs: list[Any], **options: Any) -> list[Tokens]:
        """`options` are the tokenizer's. With none, a text is cut as the library cuts it."""
        names = self.per_token(form)
        unpadded = {"text": {"padding": False} | options, "common": {"return_tensors": None}}
        features = self.preprocess(form, inputs, **unpadded)
        if "offsets" in features:  # a static embedding's ids lie end to end
            return np.split(features["input_ids"][None].numpy(), features["offsets"][1:].tolist(), axis=1)
        rows = [np.array(row, np.int64) for row in zip(*(features[name] for name in names), strict=True)]
        if torch.is_tensor(masks := features.get("attention_mask", [])):  # word embeddings pad all the same
            return [row[:, mask == 1] for row, mask in zip(rows, masks.numpy(), strict=True)]
        return rows

    def cut_at(self, side: str) -> None:
        """For the calls of `tokenize` that follow. A router has a tokenizer for each route."""
        for tokenizer in self._tokenizers:
            if hasattr(tokenizer, "truncation_side"):
                tokenizer.truncation_side = side

    def check_ids(self, ids: Any, where: str) -> None:
        """An index out of range on the GPU would end the engine."""
        if (largest := np.max(ids, initial=0)) >= self._vocabulary:
            raise InvalidRequest(
                f"{where} holds token id {largest}, and the vocabulary has {self._vocabulary}"
            )

    def from_ids(self, form: Form, ids: list[int]) -> Tokens:
        rest = [[int(name == "attention_mask")] * len(ids) for name in self.per_token(form)[1:]]
        return np.array([ids, *rest], np.int64)

    def run(self, form: Form, inputs: list[Tokens]) -> list[Array]:
        """An output for each input, before any activation."""
        names, lengths = self.per_token(form), [tokens.shape[1] for tokens in inputs]
        if "offsets" in self._examples[form]:
            starts = np.cumsum([0, *lengths[:-1]])
            return list(self.forward(form, {"input_ids": np.hstack(inputs)[0], "offsets": starts}))
        is_left = getattr(self.tokenizer, "padding_side", None) == "left"
        places = [slice(-length, None) if is_left else slice(length) for length in lengths]
        padded = np.zeros((len(names), len(inputs), max(lengths)), np.int64)
        padded[0] = getattr(self.config, "pad_token_id", None) or 0
        for index, (tokens, place) in enumerate(zip(inputs, places, strict=True)):
            padded[:, index, place] = tokens
        outputs = self.forward(form, dict(zip(names, padded, strict=True)))
        if form.task.startswith("token_"):
            return [rows[place] for rows, place in zip(outputs, places, strict=True)]
        return list(outputs)

    def forward(self, form: Form, arrays: dict[str, Any]) -> Array:
        features = self._examples[form] | {name: torch.as_tensor(array) for name, array in arrays.items()}
        try:
            with torch.inference_mode():
                found = self.model(batch_to_device(features, self.device), **form.route)
            outputs = np.asarray(found[_OUTPUTS.get(form.task, "scores")].float().cpu())
        except Exception:
            self._check_device()
            raise
        # A language model's scores come with no axis for labels.
        return (
            outputs if form.task.startswith("token_") else outputs.reshape(len(outputs), -1)[:, : self._width]
        )

    def _check_device(self) -> None:
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError as error:  # after a fault, every call fails
            raise EngineDead(f"the GPU failed: {error}") from error


class _Classifier(torch.nn.Module):  # type: ignore[misc]
    """A classifier as transformers' pipelines load it, with the methods of a SentenceTransformer."""

    def __init__(
        self, source: str, pipeline: Pipeline, options: dict[str, Any], access: dict[str, Any]
    ) -> None:
        super().__init__()
        kind = "Token" if pipeline.task == "token_classify" else "Sequence"
        load = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained
        self.transformers_model = load(source, **options, **access)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, **access)
        if positions := pipeline.config.get("max_position_embeddings"):
            self.tokenizer.model_max_length = min(self.tokenizer.model_max_length, positions)

    def preprocess(self, inputs: list[Any], prompt: str, processing_kwargs: dict[str, Any]) -> Any:
        options = {"truncation": True, "return_tensors": "pt"} | processing_kwargs.get("common", {})
        return self.tokenizer(inputs, **options | processing_kwargs.get("text", {}))

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        return {"scores": self.transformers_model(**features).logits}
