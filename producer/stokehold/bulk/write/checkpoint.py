"""What an output was made from. Which rows it holds is never recorded: the output itself says."""

import math
import secrets
import threading
from collections.abc import Callable
from typing import Any, Self

import orjson
from pydantic import BaseModel, Field, ValidationError, model_validator

from stokehold.bulk.places import Place
from stokehold_core.jobs.errors import InvalidRequest

OUTPUT_VERSION = 1  # of checkpoints and outputs
ANSWERS_VERSION = 2  # raised by a release that corrects answers, which migrations.py lists

_ADVICE = "write to another output, or overwrite this one"
_TRUNCATION = "params.truncate_prompt_tokens"
_MAX_TOKENS = "params.max_tokens"
# With the parameters, these decide what a given prompt's answer is. The rest decide what the prompts are.
_OF_ANSWERS = ("model", "model's source", "task", "pool_task", "dtype", "schema", "labels", "ask's names")


class OtherRevision(InvalidRequest):
    """A model now answers with another revision than the one that the output began with."""

    model: str
    known: str  # the revision that the output holds


class Origin(BaseModel):
    version: int = OUTPUT_VERSION
    answers_version: int = ANSWERS_VERSION
    id: str = Field(default_factory=lambda: secrets.token_hex(8))  # ties a checkpoint to its output's parts
    settings: dict[str, Any]
    files: dict[str, str] = Field(default_factory=dict)  # fingerprints, which the parts' footers leave out
    chunks: list[int] = Field(default_factory=list)  # checksums, for data that has no files
    revisions: dict[str, str] = Field(default_factory=dict)  # by model
    adapted: list[str] = Field(default_factory=list)  # the models whose adapters some row has used
    reader_version: int = 1  # of the rules that turned the files into rows; release 0.1 stored none
    read_by: dict[str, str] = Field(default_factory=dict)  # the versions of Stokehold and its readers
    misreading: str | None = Field(None, exclude=True)  # where the earlier run's rules gave other rows

    @model_validator(mode="wrap")
    @classmethod
    def _from_an_earlier_release(cls, given: Any, build: Callable[[Any], Self]) -> Self:
        origin = build(given)
        if isinstance(given, dict) and "version" in given and "answers_version" not in given:
            origin.answers_version = 1
            for library in ("inscriptis", "mammoth", "pypdfium2", "w3lib"):  # now in `read_by`
                origin.settings.pop(library, None)
            if not origin.can_update:
                origin.adapted = list(origin.revisions)
            elif not origin.revisions:  # a model at a bucket's URL had none
                origin.revisions = {origin.settings["model"]: "unknown"}
        return origin

    @property
    def can_update(self) -> bool:
        return self.settings.get("task") != "batch lines"

    def difference(self, new: "Origin") -> str | None:
        for name in ("task", *sorted(self.settings.keys() | new.settings.keys())):  # others follow from it
            if (was := self.settings.get(name)) != (now := new.settings.get(name)):
                return f"{name} was {was!r:.100} and is now {now!r:.100}"
        if new.misreading:
            return new.misreading
        files = self.files if "files" in self.model_fields_set else new.files  # a footer has none
        for name in sorted(files.keys() | new.files.keys()):
            if files.get(name) != new.files.get(name):
                change = "is new" if name not in files else "has changed" if name in new.files else "is gone"
                return f"the input {name} {change}"
        for model in self.revisions.keys() & new.revisions.keys():
            if self.answers_differ(model, new.revisions[model]):
                return _other_revision(model, self.revisions[model], new.revisions[model])
        return None

    def answers_differ(self, model: str, revision: str) -> bool:
        """After a "+" come the model's adapters, which mean nothing to a run that uses none."""
        if model in self.adapted or self.settings.get("params.lora"):
            return self.revisions[model] != revision
        return self.revisions[model].partition("+")[0] != revision.partition("+")[0]

    def answers_difference(self, new: "Origin") -> str | None:
        """Why this run's answers are not those that the new one would give to the same prompts."""
        return self._of_answers().difference(new._of_answers())

    def files_read_alike(self, new: "Origin") -> list[str]:
        """The files whose rows have the same prompts in the same places for both runs."""
        if new.misreading or self._settings_but("keep") != new._settings_but("keep"):
            return []
        return [name for name, fingerprint in self.files.items() if new.files.get(name) == fingerprint]

    def allow_truncation(self, new: "Origin") -> None:
        """A retry may cut long rows to fit, since that changes no row that had succeeded."""
        if new.settings.get(_TRUNCATION) == -1:
            self.settings.setdefault(_TRUNCATION, -1)

    def has_lower_limit_than(self, max_tokens: int | None) -> bool:
        return bool((self.settings.get(_MAX_TOKENS) or math.inf) < (max_tokens or math.inf))

    def allow_more_tokens(self, new: "Origin") -> bool:
        """Whether the new run has a larger limit, which changes only the answers that were cut."""
        if is_larger := self.has_lower_limit_than(new.settings.get(_MAX_TOKENS)):
            self.settings[_MAX_TOKENS] = new.settings.get(_MAX_TOKENS)
        return is_larger

    def _of_answers(self) -> "Origin":
        names = [name for name in self.settings if name in _OF_ANSWERS or name.startswith("params.")]
        settings = {name: self.settings[name] for name in names}
        return Origin(settings=settings, revisions=self.revisions, adapted=self.adapted)

    def _settings_but(self, left_out: str) -> dict[str, Any]:
        return {
            name: value for name, value in self.settings.items() if name != left_out and value is not None
        }


class Checkpoint:
    """Both of the run's threads use it. `stored_footer` gives the copy that the output's own parts hold."""

    def __init__(
        self, state: Place, output: Place, stored_footer: Callable[[], bytes | None] = lambda: None
    ) -> None:
        self._state, self._file, self._output = state, state / "checkpoint", output
        self._stored_footer = stored_footer
        self._guard = threading.Lock()
        self._origin = Origin(settings={})

    def exists(self) -> bool:
        return bool(self._file.fs.exists(self._file.path) or self._stored_footer())

    def load(self) -> Origin | None:
        """A folder that was moved has left its checkpoint behind, and may lie beside another's."""
        own, in_parts = self._parsed(self._file.read()), self._parsed(self._stored_footer() or None)
        return in_parts if in_parts and not (own and own.id == in_parts.id) else own

    def footer(self) -> bytes:
        return self._origin.model_dump_json(exclude={"files", "read_by"}).encode()

    def _parsed(self, stored: bytes | None) -> Origin | None:
        if stored is None:
            return None
        try:
            if (version := orjson.loads(stored)["version"]) != OUTPUT_VERSION:
                raise self.refusal(
                    f"it has format version {version}, and this release writes {OUTPUT_VERSION}"
                )
            return Origin.model_validate_json(stored)
        except (orjson.JSONDecodeError, ValidationError, KeyError, TypeError):
            raise self.refusal(f"{self._file} is damaged") from None

    def save(self, origin: Origin) -> None:
        with self._guard, self._file.replacing(self._state) as file:
            self._origin = origin
            file.write(origin.model_dump_json().encode())

    def check_revision(self, model: str, revision: str, *, is_adapted: bool) -> None:
        """`is_adapted` says whether any of the rows that it answered names an adapter."""
        origin = self._origin
        if (known := origin.revisions.get(model)) and origin.answers_differ(model, revision):
            reason = str(self.refusal(_other_revision(model, known, revision), can_update=origin.can_update))
            error = OtherRevision(reason)
            error.model, error.known = model, known
            raise error
        is_newly_adapted = is_adapted and model not in origin.adapted
        if not known or is_newly_adapted:
            origin.revisions[model] = revision
            if is_newly_adapted:
                origin.adapted.append(model)
            self.save(origin)

    def check_chunk(self, number: int, checksum: int) -> None:
        chunks = self._origin.chunks
        if number == len(chunks):
            chunks.append(checksum)
            self.save(self._origin)
        elif chunks[number] != checksum:
            raise self.refusal("the input has changed", can_update=True)

    def refusal(self, reason: str, *, can_update: bool = False) -> InvalidRequest:
        advice = f"add --update, {_ADVICE}" if can_update else _ADVICE
        return InvalidRequest(f"cannot go on with {self._output}: {reason}; {advice}")


def _other_revision(model: str, was: str, now: str) -> str:
    return f"model {model} had revision {was} and now has {now}"
