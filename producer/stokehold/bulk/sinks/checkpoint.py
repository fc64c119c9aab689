"""What an output was made from. Which rows it holds is never recorded: the output itself says."""

import math
import secrets
from typing import Any, Self

import orjson
from pydantic import BaseModel, Field

from stokehold.bulk.migrations.outputs import ANSWERS_VERSION, fault_of_every_row, upgraded
from stokehold.bulk.places import Location
from stokehold_core.jobs.errors import InvalidRequest

OUTPUT_VERSION = 1  # of checkpoints and outputs

_TRUNCATION, _MAX_TOKENS = "params.truncate_prompt_tokens", "params.max_tokens"
# With the parameters and a function's version, these decide a given prompt's answer.
_OF_ANSWERS = ("model", "model's source", "task", "pool_task", "dtype", "schema", "labels", "ask's names")


class OtherRevision(InvalidRequest):
    """A model now answers with another revision than the one that the output began with."""

    model: str
    known: str  # the revision that the output holds


def refusal(output: Location, reason: str, *, can_update: bool = False) -> str:
    advice = f"{'add --update, ' if can_update else ''}write to another output, or overwrite this one"
    return f"cannot go on with {output}: {reason}; {advice}"


class Origin(BaseModel):
    """The only step of a plain run is called "", and has its settings among the run's own."""

    version: int = OUTPUT_VERSION
    answers_version: int = ANSWERS_VERSION
    id: str = Field(default_factory=lambda: secrets.token_hex(8))  # ties a checkpoint to its output's parts
    settings: dict[str, Any]
    steps: dict[str, dict[str, Any]] = {}  # the settings of each named step
    samples: dict[str, int] = {}  # the columns that number an input row's samples, and how many there are
    files: dict[str, str] = {}  # fingerprints, which the parts' footers leave out
    chunks: list[int] = []  # a checksum of each batch, for data that has no files
    revisions: dict[str, str] = {}  # by model
    is_adapted: bool = False  # some row has used an adapter
    reader_version: int = 1  # of the rules that turned the files into rows; release 0.1 stored none
    read_by: dict[str, str] = {}  # the versions of Stokehold and its readers
    misreading: str | None = Field(None, exclude=True)  # where the earlier run's rules gave other rows
    has_validators: bool = Field(False, exclude=True)  # its schema for answers is a pydantic model

    @classmethod
    def parse(cls, stored: bytes | None, output: Location) -> Self | None:
        if stored is None:
            return None
        try:
            given = orjson.loads(stored)
            if given["version"] == OUTPUT_VERSION:
                return cls.model_validate(upgraded(given))
            reason = f"it has format version {given['version']}, and this release writes {OUTPUT_VERSION}"
        except (ValueError, KeyError, TypeError, AttributeError):
            reason = "its checkpoint is damaged"
        raise InvalidRequest(refusal(output, reason))

    def save(self, folder: Location) -> None:
        with (folder / "checkpoint").replacing(folder) as file:
            file.write(self.model_dump_json().encode())

    @property
    def step_names(self) -> list[str]:
        return list(self.steps) or [""]

    def settings_of(self, step: str) -> dict[str, Any]:
        return self.steps.get(step, {}) if step else self.settings

    def has_lower_limit(self, new: "Origin", step: str) -> bool:
        """A larger `max_tokens` changes only the answers that were cut short."""
        was, now = (origin.settings_of(step).get(_MAX_TOKENS) or math.inf for origin in (self, new))
        return bool(was < now)

    @property
    def tasks(self) -> dict[str, str | None]:
        """By step."""
        return {step: self.settings_of(step).get("task") for step in self.step_names}

    def difference(self, new: "Origin", *, is_retry: bool = False) -> str | None:
        """Why the new run cannot go on with this one's rows."""
        for step in dict.fromkeys(["", *self.steps, *new.steps]):
            for change in self._changes(new, step, is_retry).values():
                return f"step {step}: {change}" if step else change
        if fault := new.misreading or fault_of_every_row(self, new):
            return fault
        files = self.files if "files" in self.model_fields_set else new.files  # a footer has none
        for name in sorted(files.keys() | new.files.keys()):
            if files.get(name) != new.files.get(name):
                change = "is new" if name not in files else "has changed" if name in new.files else "is gone"
                return f"the input {name} {change}"
        return next(filter(None, map(self.changed_revision, new.revisions, new.revisions.values())), None)

    def answers_difference(self, new: "Origin", step: str, *, is_retry: bool) -> str | None:
        """Why this step's answers are not those that the new run would give to the same prompts."""
        if step not in self.step_names:
            return "the output had other steps"
        for name, change in self._changes(new, step, is_retry).items():
            is_longer = name == _MAX_TOKENS and self.has_lower_limit(new, step)
            if name in (*_OF_ANSWERS, "version") or (name.startswith("params.") and not is_longer):
                return change
        model = new.settings_of(step).get("model", "")
        return fault_of_every_row(self, new) or self.changed_revision(model, new.revisions.get(model))

    def changed_revision(self, model: str, now: str | None) -> str | None:
        """After a "+" come the model's adapters, which mean nothing to a run that uses none."""
        was = self.revisions.get(model)
        if was and now and (was != now if self.is_adapted else was.split("+")[0] != now.split("+")[0]):
            return f"model {model} had revision {was} and now has {now}"
        return None

    def _changes(self, new: "Origin", step: str, is_retry: bool) -> dict[str, str]:
        """By setting. The task comes first, since other changes follow from it."""
        was, now = dict(self.settings_of(step)), new.settings_of(step)
        if is_retry and now.get(_TRUNCATION) == -1:  # which changes no row that had succeeded
            was.setdefault(_TRUNCATION, -1)
        if is_retry and self.has_lower_limit(new, step):
            was[_MAX_TOKENS] = now.get(_MAX_TOKENS)
        changed = [key for key in ("task", *sorted(was | now)) if was.get(key) != now.get(key)]
        return {key: f"{key} was {was.get(key)!r:.100} and is now {now.get(key)!r:.100}" for key in changed}
