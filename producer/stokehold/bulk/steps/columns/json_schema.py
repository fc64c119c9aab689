"""A JSON schema or pydantic model: the Arrow type of each property, and whether an answer fits."""

import os
from collections import ChainMap
from itertools import chain, repeat
from typing import Any

import jsonschema
import pyarrow as pa
import pydantic
import pydantic_core
import referencing
import referencing.exceptions
from referencing.jsonschema import DRAFT202012

from stokehold.bulk.column_types import JSON, MAX_DEPTH
from stokehold.bulk.places import Location
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import check_json, describe

_MAX_PARTS = 10_000  # of a schema whose references are written out

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_FORMATS = {"date": pa.date32(), "date-time": pa.timestamp("us", "UTC")}
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}

Parts = list[dict[str, Any]]  # of a schema, which all apply to one value


class AnswerSchema:
    def __init__(self, given: Any) -> None:
        is_model = isinstance(given, type) and issubclass(given, pydantic.BaseModel)
        self._model: type[pydantic.BaseModel] | None = given if is_model else None
        self.json: dict[str, Any] = given.model_json_schema() if is_model else _load(given)
        check_json(self.json, "schema")
        validator = jsonschema.validators.validator_for(self.json, jsonschema.Draft202012Validator)
        try:
            validator.check_schema(self.json)
        except jsonschema.SchemaError as error:
            raise InvalidRequest(f"schema: {error.json_path}: {error.message:.200}") from None
        # An empty registry, so that a reference is never fetched.
        registry: referencing.Registry[Any] = referencing.Registry()
        self._validator = validator(self.json, registry=registry)
        # A model's columns are those that it writes out, which may not be those that it reads.
        written = given.model_json_schema(mode="serialization") if is_model else self.json
        if not ("properties" in written or "$ref" in written):  # its serializer does not say what it writes
            written = self.json
        self._resolver = registry.resolver_with_root(DRAFT202012.create_resource(written))
        self._visits = 0
        self.fields = [pa.field(*item) for item in self._property_types(self._parts(written), ()).items()]
        if not self.fields:
            raise InvalidRequest('schema: it must describe an object with "properties", which become columns')
        self._has_defaults = "'default':" in repr(self.json)

    def parse(self, text: str) -> dict[str, Any]:
        """Raises ValueError, with the reason."""
        answer = pydantic_core.from_json(text, allow_inf_nan=False)
        try:
            if self._model:
                instance = self._model.model_validate_json(text)
                answer = instance.model_dump(mode="json", by_alias=True, warnings=False)
            elif error := jsonschema.exceptions.best_match(self._validator.iter_errors(answer)):
                raise ValueError(f"{error.json_path}: {error.message:.200}")
            elif self._has_defaults:
                answer = self._with_defaults(answer, self.json, ())
        except pydantic.ValidationError as error:
            raise ValueError(describe(error)) from None
        except referencing.exceptions.Unresolvable as error:
            raise _bad_reference(error.ref) from None
        if not isinstance(answer, dict):
            raise ValueError("it is not an object")
        return answer

    def _with_defaults(self, value: Any, schema: Any, within: tuple[int, ...]) -> Any:
        """`within` holds the defaults that the value lies in, since a recursive one would never end."""
        if not isinstance(value, list | dict):
            return value
        parts = self._parts(schema)
        for part in parts:  # which grows, since a branch may have branches
            for branch in self._branches_taken(part, value):
                parts += [inner for inner in self._parts(branch) if inner not in parts]
        keywords = ChainMap(*parts)
        if isinstance(value, list):
            schemas = chain(keywords.get("prefixItems", ()), repeat(keywords.get("items")))
            return list(map(self._with_defaults, value, schemas, repeat(within)))
        properties, others = _properties(parts), keywords.get("additionalProperties")
        filled = {key: self._with_defaults(value[key], properties.get(key, others), within) for key in value}
        for key in [key for key in properties if key not in value]:
            for part in self._parts(properties[key]):
                if "default" in part and key not in filled and id(part) not in within:
                    filled[key] = self._with_defaults(part["default"], properties[key], (*within, id(part)))
        return filled

    def _branches_taken(self, part: dict[str, Any], value: Any) -> list[Any]:
        def fits(schema: Any) -> bool:
            return bool(self._validator.evolve(schema=schema).is_valid(value))

        taken = [next(filter(fits, part[name]), None) for name in ("anyOf", "oneOf") if name in part]
        return [*taken, part.get("then" if fits(part["if"]) else "else")] if "if" in part else taken

    def _type_of(self, schema: Any, parents: tuple[object, ...]) -> pa.DataType:
        """JSON for a part that has no one type, and for whatever holds such a part."""
        parts = self._parts(schema)
        part = dict(ChainMap(*parts))
        shape = [id(each) for each in parts if "properties" in each or "items" in each]
        if (shape and shape in parents) or len(parents) >= MAX_DEPTH:
            return JSON
        parents = (*parents, shape)
        match _json_type(part):
            case "string":
                return _FORMATS.get(part.get("format", ""), pa.string())
            case "array" if "prefixItems" not in part:
                item = self._type_of(part.get("items"), parents)
                return JSON if item == JSON else pa.list_(item)
            case "object" if part.get("properties") and not _has_open_keys(part):
                types = self._property_types(parts, parents)
                return JSON if JSON in types.values() else pa.struct(types)
            case name:
                return _SCALARS.get(name or "", JSON)

    def _property_types(self, parts: Parts, parents: tuple[object, ...]) -> dict[str, pa.DataType]:
        """With the properties that only some answers have. Those are JSON where the branches disagree."""
        certain = _properties(parts)
        self._visits += 1 + len(certain)
        if self._visits > _MAX_PARTS:
            raise InvalidRequest(f"schema: it has over {_MAX_PARTS} parts, counting each use of a reference")
        types = {name: self._type_of(schema, parents) for name, schema in certain.items()}
        for branch in chain.from_iterable(map(_branches, parts)) if len(parents) < MAX_DEPTH else ():
            for name, type in self._property_types(self._parts(branch), (*parents, None)).items():
                if name not in certain:
                    types[name] = type if types.get(name, type) == type else JSON
        return types

    def _parts(self, schema: Any) -> Parts:
        """The schema, and those that `$ref` and `allOf` add to it. `X or null` is taken as X."""
        parts = [schema] if isinstance(schema, dict) else []
        for part in parts:  # which grows
            options = _options(part)
            added = [*part.get("allOf", ()), *(options if len(options) == 1 else ())]
            if "$ref" in part:
                try:
                    added.append(self._resolver.lookup(part["$ref"]).contents)
                except referencing.exceptions.Unresolvable:
                    raise _bad_reference(part["$ref"]) from None
            parts += [each for each in added if isinstance(each, dict) and id(each) not in map(id, parts)]
        return parts


def _options(part: dict[str, Any]) -> list[Any]:
    return [option for option in part.get("anyOf") or part.get("oneOf") or () if option != {"type": "null"}]


def _branches(part: dict[str, Any]) -> list[Any]:
    """The schemas that apply to only some of the part's values."""
    options = _options(part)
    return [
        *(options if len(options) > 1 else ()),
        *(part[name] for name in ("then", "else") if name in part),
    ]


def _properties(parts: Parts) -> dict[str, Any]:
    """Each property's schema, which is all that the parts say of it."""
    properties: dict[str, Any] = {}
    for part in parts:
        for name, schema in part.get("properties", {}).items():
            properties.setdefault(name, {"allOf": []})["allOf"].append(schema)
    return properties


def _load(given: Any) -> dict[str, Any]:
    if isinstance(given, str | os.PathLike):
        try:
            with Location.at(given).open() as file:
                given = pydantic_core.from_json(file.read().decode("utf-8-sig"), allow_inf_nan=False)
        except OSError as error:
            raise InvalidRequest(f"the schema {given} cannot be read: {error.strerror or error}") from None
        except ValueError as error:
            raise InvalidRequest(f"the schema {given} is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise InvalidRequest("schema: give a JSON schema as an object or a file, or a pydantic model's class")
    return given


def _json_type(part: dict[str, Any]) -> str | None:
    """The one type, beside null, that the part allows."""
    if "type" in part:
        names = {part["type"]} if isinstance(part["type"], str) else set(part["type"])
    elif "enum" in part or "const" in part:
        names = {_JSON_TYPES.get(type(value)) for value in part.get("enum") or [part.get("const")]}
    else:
        names = {"object"} if "properties" in part else set()
    names.discard("null")
    if names == {"integer", "number"}:
        return "number"
    return str(names.pop()) if len(names) == 1 else None


def _has_open_keys(part: dict[str, Any]) -> bool:
    return bool(part.get("additionalProperties") or part.get("patternProperties"))


def _bad_reference(reference: str) -> InvalidRequest:
    return InvalidRequest(f"schema: the reference {reference!r:.100} names no part of this schema")
