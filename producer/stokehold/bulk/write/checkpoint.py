"""What an output was made from. Which rows it holds is never recorded: the output itself says."""

import threading
from typing import Any

import orjson
from pydantic import BaseModel, Field, ValidationError

from stokehold.bulk.places import Place
from stokehold_core.jobs.errors import InvalidRequest

OUTPUT_VERSION = 1  # of checkpoints and outputs

_ADVICE = "write to another output, or overwrite this one"
_TRUNCATION = "params.truncate_prompt_tokens"
# With the parameters, these decide what a given prompt's answer is. The rest decide what the prompts are.
_OF_ANSWERS = ("model", "model's source", "task", "pool_task", "dtype", "schema", "labels", "ask's names")


class OtherRevision(InvalidRequest):
    """A model now answers with another revision than the one that the output began with."""

    model: str
    known: str  # the revision that the output holds


class Origin(BaseModel):
    version: int = OUTPUT_VERSION
    settings: dict[str, Any]
    files: dict[str, str]  # fingerprints
    chunks: list[int] = Field(default_factory=list)  # checksums, for data that has no files
    revisions: dict[str, str] = Field(default_factory=dict)  # by model
    adapted: list[str] = Field(default_factory=list)  # the models whose adapters some row has used
    reader_version: int = 1  # of the rules that turned the files into rows; release 0.1 stored none
    read_by: dict[str, str] = Field(default_factory=dict)  # the versions of Stokehold and its readers
    misreading: str | None = Field(None, exclude=True)  # where the earlier run's rules gave other rows

    @property
    def can_update(self) -> bool:
        return self.settings["task"] != "batch lines"

    def difference(self, new: "Origin") -> str | None:
        for name in sorted(self.settings.keys() | new.settings.keys()):
            if (was := self.settings.get(name)) != (now := new.settings.get(name)):
                return f"{name} was {was!r:.100} and is now {now!r:.100}"
        if new.misreading:
            return new.misreading
        for name in sorted(self.files.keys() | new.files.keys()):
            if self.files.get(name) != new.files.get(name):
                change = (
                    "is new" if name not in self.files else "has changed" if name in new.files else "is gone"
                )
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

    def _of_answers(self) -> "Origin":
        names = [name for name in self.settings if name in _OF_ANSWERS or name.startswith("params.")]
        settings = {name: self.settings[name] for name in names}
        return Origin(settings=settings, files={}, revisions=self.revisions, adapted=self.adapted)

    def _settings_but(self, left_out: str) -> dict[str, Any]:
        return {
            name: value for name, value in self.settings.items() if name != left_out and value is not None
        }


class Checkpoint:
    """Both of the run's threads use it."""

    def __init__(self, state: Place, output: Place) -> None:
        self._state, self._file, self._output = state, state / "checkpoint", output
        self._guard = threading.Lock()
        self._origin = Origin(settings={}, files={})

    def load(self) -> Origin | None:
        if (stored := self._file.read()) is None:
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
