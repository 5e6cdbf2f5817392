"""Reading what a model meant as JSON but wrote slightly wrong. Only a text with one possible meaning is repaired."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

_FENCED = re.compile(r"(?:[^`]|`(?!``))*+```(?:json[c5]?)?(.*)```(?:[^`]|`(?!``))*+", re.DOTALL | re.IGNORECASE)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
_TYPE_NAMES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_BRANCHES = "anyOf", "oneOf", "allOf"


def json_in(text: str) -> str:
    """The JSON that the text is, or that its one code block holds, with control characters escaped.

    If there is none, the text comes back for its reader to refuse.
    """
    bare = text.strip().removeprefix("\ufeff")
    candidates = [bare, bare.removeprefix("```json").strip("`")]
    if fenced := _FENCED.fullmatch(bare):
        candidates.append(fenced[1])
    for candidate in candidates:
        escaped = _STRING.sub(lambda string: string[0].translate(_ESCAPES), candidate)
        with suppress(ValueError):
            from_json(escaped.encode())
            return escaped
    return text


def unquoted(value: Any, schema: Mapping[str, Any]) -> Any:
    """The value, with each string read as JSON where the schema takes no string, and does take what it holds."""
    return _unquoted(value, [schema], schema)


def _unquoted(value: Any, schemas: list[Any], root: Mapping[str, Any]) -> Any:
    options = [option for schema in schemas for option in _options(schema, root, ())]
    if isinstance(value, str) and not any(_takes(option, "string") for option in options):
        with suppress(ValueError):
            inner = from_json(json_in(value).encode(), allow_inf_nan=False)
            if any(_takes(option, _TYPE_NAMES.get(type(inner), "string")) for option in options):
                value = inner
    if isinstance(value, dict):
        objects = [option for option in options if _takes(option, "object")]
        return {key: _unquoted(item, [_property(each, key) for each in objects], root) for key, item in value.items()}
    if isinstance(value, list):
        arrays = [option for option in options if _takes(option, "array")]
        return [_unquoted(item, [_item(each, index) for each in arrays], root) for index, item in enumerate(value)]
    return value


def _options(schema: Any, root: Mapping[str, Any], followed: tuple[str, ...]) -> Iterator[Mapping[str, Any]]:
    """The plain schemas that a value may fit. One that cannot be understood takes anything, so nothing is changed."""
    if not isinstance(schema, Mapping):
        yield from [{}] if schema is not False else []
    elif "type" in schema:
        yield schema
    elif isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        target: Any = root if reference.startswith("#") else None
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, Mapping) else None
        yield from _options(target, root, (*followed, reference))
    elif branches := next((schema[key] for key in _BRANCHES if isinstance(schema.get(key), list)), None):
        for branch in branches:
            yield from _options(branch, root, followed)
    else:
        yield schema


def _takes(schema: Mapping[str, Any], kind: str) -> bool:
    declared = schema.get("type", kind)
    kinds = declared if isinstance(declared, list) else [declared]
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _property(schema: Mapping[str, Any], key: str) -> Any:
    if isinstance(properties := schema.get("properties"), Mapping) and key in properties:
        return properties[key]
    return "patternProperties" in schema or schema.get("additionalProperties")


def _item(schema: Mapping[str, Any], index: int) -> Any:
    first = schema.get("prefixItems")
    return first[index] if isinstance(first, list) and index < len(first) else schema.get("items")
