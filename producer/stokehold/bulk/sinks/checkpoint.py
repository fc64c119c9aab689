"""What an output was made from. Which rows it holds is never recorded: the output itself says."""

import math
import secrets
from typing import Any, Self

import orjson
from pydantic import BaseModel, Field, model_validator

from stokehold.bulk.migrations.corrections import ANSWERS_VERSION
from stokehold.bulk.migrations.outputs import upgraded
from stokehold.bulk.places import Place
from stokehold_core.jobs.errors import InvalidRequest

OUTPUT_VERSION = 1  # of checkpoints and outputs

_TRUNCATION, _MAX_TOKENS = "params.truncate_prompt_tokens", "params.max_tokens"
# With the parameters and a function's version, these decide a given prompt's answer.
_OF_ANSWERS = ("model", "model's source", "task", "pool_task", "dtype", "schema", "labels", "ask's names")


class OtherRevision(InvalidRequest):
    """A model now answers with another revision than the one that the output began with."""

    model: str
    known: str  # the revision that the output holds


def refusal(output: Place, reason: str, *, can_update: bool = False) -> InvalidRequest:
    advice = f"{'add --update, ' if can_update else ''}write to another output, or overwrite this one"
    return InvalidRequest(f"cannot go on with {output}: {reason}; {advice}")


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
    adapted: list[str] = []  # the models whose adapters some row has used
    reader_version: int = 1  # of the rules that turned the files into rows; release 0.1 stored none
    read_by: dict[str, str] = {}  # the versions of Stokehold and its readers
    misreading: str | None = Field(None, exclude=True)  # where the earlier run's rules gave other rows

    _upgraded = model_validator(mode="before")(upgraded)

    @classmethod
    def parse(cls, stored: bytes | None, output: Place) -> Self | None:
        if stored is None:
            return None
        try:
            given = orjson.loads(stored)
            if (version := given["version"]) == OUTPUT_VERSION:
                return cls.model_validate(given)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise refusal(output, "its checkpoint is damaged") from None
        raise refusal(output, f"it has format version {version}, and this release writes {OUTPUT_VERSION}")

    def save(self, folder: Place) -> None:
        with (folder / "checkpoint").replacing(folder) as file:
            file.write(self.model_dump_json().encode())

    def footer(self) -> str:
        return self.model_dump_json(exclude={"files", "read_by"})

    @property
    def can_update(self) -> bool:
        return self.settings.get("task") != "batch lines"

    @property
    def step_names(self) -> list[str]:
        return list(self.steps) or [""]

    def settings_of(self, step: str) -> dict[str, Any]:
        return self.steps.get(step, {}) if step else self.settings

    def has_lower_limit(self, new: "Origin", step: str) -> bool:
        """A larger `max_tokens` changes only the answers that were cut short."""
        was, now = (origin.settings_of(step).get(_MAX_TOKENS) or math.inf for origin in (self, new))
        return bool(was < now)

    def difference(self, new: "Origin", *, is_retry: bool = False, is_update: bool = False) -> str | None:
        """Why the new run cannot go on with this one's rows."""
        for step in dict.fromkeys(["", *self.steps, *new.steps]):
            for change in self._changes(new, step, is_retry, is_update).values():
                return f"step {step}: {change}" if step else change
        if new.misreading:
            return new.misreading
        files = self.files if "files" in self.model_fields_set else new.files  # a footer has none
        for name in sorted(files.keys() | new.files.keys()):
            if files.get(name) != new.files.get(name):
                change = "is new" if name not in files else "has changed" if name in new.files else "is gone"
                return f"the input {name} {change}"
        return next(filter(None, map(self.changed_revision, new.revisions, new.revisions.values())), None)

    def answers_difference(self, new: "Origin", step: str, *, is_retry: bool) -> str | None:
        """Why this step's answers are not those that the new run would give to the same prompts."""
        for name, change in self._changes(new, step, is_retry, is_update=True).items():
            if name in _OF_ANSWERS or name == "version" or name.startswith("params."):
                return change
        model = new.settings_of(step).get("model", "")
        return self.changed_revision(model, new.revisions.get(model))

    def changed_revision(self, model: str, now: str | None) -> str | None:
        """After a "+" come the model's adapters, which mean nothing to a run that uses none."""
        if not (was := self.revisions.get(model)) or not now or was == now:
            return None
        steps = map(self.settings_of, self.step_names)
        is_adapted = model in self.adapted or any(step.get("params.lora") for step in steps)
        if is_adapted or was.partition("+")[0] != now.partition("+")[0]:
            return f"model {model} had revision {was} and now has {now}"
        return None

    def _changes(self, new: "Origin", step: str, is_retry: bool, is_update: bool) -> dict[str, str]:
        """By setting. The task comes first, since other changes follow from it."""
        was, now = dict(self.settings_of(step)), new.settings_of(step)
        if is_retry and now.get(_TRUNCATION) == -1:  # which changes no row that had succeeded
            was.setdefault(_TRUNCATION, -1)
        if is_update and self.has_lower_limit(new, step):
            was[_MAX_TOKENS] = now.get(_MAX_TOKENS)
        changed = [key for key in ("task", *sorted(was | now)) if was.get(key) != now.get(key)]
        return {key: f"{key} was {was.get(key)!r:.100} and is now {now.get(key)!r:.100}" for key in changed}
