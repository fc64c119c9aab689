"""The fleet file as a whole, and what may stand in for one."""

import json
import os
import re
import tomllib
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import Strict, unknown, validated
from stokehold_core.settings.files import FileSettings
from stokehold_core.settings.gateway import GatewaySettings
from stokehold_core.settings.model import NAME_CHARACTERS, ModelSettings, argument_name
from stokehold_core.settings.webhooks import WebhookSettings

MAX_FILE_BYTES = 16 * 2**20

_SETTINGS_SUFFIXES = (".toml", ".json", ".yaml")
_RELATIVE = ("./", "../", "~/")


class Fleet(Strict):
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)
    webhooks: WebhookSettings = Field(default_factory=WebhookSettings)
    files: FileSettings = Field(default_factory=FileSettings)

    @field_validator("models", mode="before")
    @classmethod
    def _named_by_key(cls, tables: Any) -> Any:
        if not isinstance(tables, dict):
            raise ValueError("write one table for each model, as in [models.chat]")
        for name, table in tables.items():
            if not isinstance(table, dict | ModelSettings):
                raise ValueError(f"{name!r:.100} belongs in a model's own table, such as [models.chat]")
        return {name: {"name": name} | t if isinstance(t, dict) else t for name, t in tables.items()}

    @model_validator(mode="after")
    def _each_name_means_one_model(self) -> Self:
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            if model.name != name:
                raise ValueError(f"models.{name}.name: a model is named by its table; add others as aliases")
            for alias in model.aliases:
                if owners.setdefault(alias, name) != name:
                    raise ValueError(f"models.{name}.aliases: {alias!r} already names models.{owners[alias]}")
        return self

    def chosen(self, only: Collection[str]) -> list[ModelSettings]:
        """The models with these names. With no name, all of them."""
        for name in only:
            if name not in self.models:
                known = ", ".join(self.models)
                raise InvalidRequest(f"{unknown('model', name, self.models)} (there are: {known})")
        return [model for name, model in self.models.items() if not only or name in only]


def load_fleet(source: str | Path) -> Fleet:
    """From a fleet file (TOML or JSON), a Triton model.json, a model id or a model's folder."""
    path = Path(os.path.expanduser(source))
    try:
        return validated(Fleet, _tables(str(source), path))
    except InvalidRequest as error:
        raise InvalidRequest(f"{source}: {error}") from None


def _tables(source: str, path: Path) -> dict[str, Any]:
    if not source:
        raise InvalidRequest("name a fleet file or a model")
    if os.path.isdir(path) or path.suffix == ".gguf":
        return _fleet_of_one(path.resolve().name, model=str(path.absolute()), replicas="auto")
    if not os.path.exists(path):
        if not _is_model_id(source):
            raise InvalidRequest("no such file or folder")
        return _fleet_of_one(source, model=source, replicas="auto")
    tables, folder = _read(path), path.absolute().parent
    if path.suffix.lower() == ".json" and "model" in tables and "models" not in tables:
        # Triton keeps it in NAME/VERSION/model.json.
        name = folder.parent.name if folder.name.isdigit() else str(tables["model"])
        tables = _fleet_of_one(name if _is_model_id(name) else Path(name).name, model_json=path.name)
    models, files = tables.get("models"), tables.get("files")
    for name, table in models.items() if isinstance(models, dict) else ():
        if isinstance(table, dict):
            _anchor_model(table, folder)
            _join_model_json(name, table)
    if isinstance(files, dict) and "://" not in str(files.get("url", "://")):
        files["url"] = _path(files["url"], folder)
    return tables


def _is_model_id(text: str) -> bool:
    misspelt_file = get_close_matches(Path(text).suffix.lower(), _SETTINGS_SUFFIXES, cutoff=0.75)
    return not misspelt_file and bool(re.fullmatch(r"\w[\w.-]*(/[\w.:-]+)?|\w+://.+", text))


def _fleet_of_one(name: str, **table: str) -> dict[str, Any]:
    plain = re.sub(f"[^{NAME_CHARACTERS}]+", "-", name)
    return {"models": {plain: table | {"aliases": [name] if name != plain else []}}}


def _read(path: Path) -> dict[str, Any]:
    form, parse = ("JSON", json.loads) if path.suffix.lower() == ".json" else ("TOML", tomllib.loads)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequest(f"larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for a file of settings")
    try:
        tables = parse(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidRequest("not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"not valid {form}: {error}") from None
    if not isinstance(tables, dict):
        raise InvalidRequest("must hold one JSON object")
    return tables


def _join_model_json(name: str, table: dict[str, Any]) -> None:
    """The table's own `model` and engine arguments win over the file's."""
    file, own = table.get("model_json"), table.get("engine", {})
    if not (isinstance(file, str) and isinstance(own, dict)):
        return
    try:
        engine = {argument_name(key): value for key, value in _read(Path(file)).items()}
    except InvalidRequest as error:
        raise InvalidRequest(f"models.{name}.model_json: {file}: {error}") from None
    theirs = {"engine": engine} | ({"model": engine.pop("model")} if "model" in engine else {})
    _anchor_model(theirs, Path(file).parent)
    for key in own:
        engine.pop(argument_name(key), None)
    table.update(theirs | table | {"engine": engine | own})


def _anchor_model(table: dict[str, Any], folder: Path) -> None:
    """Make a model's paths absolute, in place. Values of the wrong type are left for the checks."""
    for key, value in table.items():
        match key, value:
            case "model", _:
                table[key] = _id_or_path(value, folder)
            case "model_json", _:
                table[key] = _path(value, folder)
            case "allow_paths", list():
                table[key] = [_path(item, folder) for item in value]
            case "loras", dict():
                value.update({name: _id_or_path(item, folder) for name, item in value.items()})
            case "engine", dict():
                value.update({name: _path(v, folder) for name, v in value.items() if _is_relative(v)})


def _is_relative(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_RELATIVE)


def _id_or_path(value: object, folder: Path) -> object:
    is_path = _is_relative(value) or (isinstance(value, str) and os.path.exists(folder / value))
    return _path(value, folder) if is_path else value


def _path(value: object, folder: Path) -> object:
    return os.path.normpath(folder / os.path.expanduser(value)) if value and isinstance(value, str) else value
