"""Turning JSON Schemas, of tools and of typed output, into what a provider accepts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from greenroom.components.models.history import cached_by_identity, legal_name
from greenroom.components.models.quirks import Quirks
from greenroom.components.models.transport.failures import RequestFailed
from greenroom.schema.messages import ToolSpec

Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf", "allOf")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = (*_UNIONS, "items", "prefixItems", "additionalProperties", "not")
_STRICT_WORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "anyOf", "enum", "const", "$ref", "$defs"),
    *("title", "description", "pattern", "format", "minItems", "maxItems", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
_STRICT_FORMATS = (None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


def adapt_tools(tools: Sequence[ToolSpec], quirks: Quirks) -> list[ToolSpec]:
    """The tools as this provider takes them, in the same order. Calls are still checked against the real schemas."""
    if quirks.max_tools and len(tools) > quirks.max_tools:
        mend = "Give the agent fewer, or add the ToolSearch middleware."
        raise RequestFailed(f"takes at most {quirks.max_tools} tools, not {len(tools)}", mend, unavailable=True)
    repaired = [_repaired(tool) or tool for tool in tools]
    if quirks.names_start_with_letter:
        return [
            tool if tool.name[:1].isalpha() else replace(tool, name=legal_name(tool.name, quirks)) for tool in repaired
        ]
    return repaired


def strict_schema(schema: Schema) -> Schema | None:
    """The schema with every object closed and every property required, or None if that would change its meaning."""
    expressible = True

    def close(node: Schema) -> Schema:
        nonlocal expressible
        node = {word: value for word, value in node.items() if word not in ("default", "examples")}
        if "$ref" in node:
            return {"$ref": node["$ref"]}
        expressible &= node.keys() <= _STRICT_WORDS and node.get("format") in _STRICT_FORMATS
        expressible &= "type" in node or "anyOf" in node
        if node.get("type") != "object":
            return node
        expressible &= bool(node["properties"]) and not node.get("additionalProperties")
        return node | {"required": list(node["properties"]), "additionalProperties": False}

    closed = _rewrite(_rewrite(_one_object(schema), _complete), close)
    return closed if expressible else None


@cached_by_identity
def _repaired(tool: ToolSpec) -> ToolSpec | None:
    parameters = _rewrite(_one_object(tool.parameters), _complete)
    return None if parameters == tool.parameters else replace(tool, parameters=parameters)


def _one_object(schema: Schema) -> Schema:
    """Providers want a plain object at the top, so a reference is followed and alternatives are merged."""
    top = _followed(schema, schema)
    merged = {word: value for word, value in top.items() if word not in (*_UNIONS, "not", "enum", "const")}
    for word in _UNIONS:
        for branch in (_followed(each, schema) for each in top.get(word) or () if isinstance(each, dict)):
            properties = merged["properties"] = dict(merged.get("properties") or {})
            for name, given in (branch.get("properties") or {}).items():
                differs = word != "allOf" and properties.get(name, given) != given
                properties[name] = {"anyOf": [properties[name], given]} if differs else given
            if word == "allOf" and branch.get("required"):
                merged["required"] = list(dict.fromkeys([*(merged.get("required") or ()), *branch["required"]]))
    return merged | {"type": "object"}


def _followed(node: Schema, root: Schema) -> Schema:
    section, _, name = str(node.get("$ref", "")).removeprefix("#/").partition("/")
    target = (root.get(section) or {}).get(name)
    return (
        target | {word: value for word, value in node.items() if word != "$ref"} if isinstance(target, dict) else node
    )


def _complete(node: Schema) -> Schema:
    kind = node.get("type")
    kinds = kind if isinstance(kind, list) else [kind]
    if "object" in kinds and not isinstance(node.get("properties"), dict):
        node = node | {"properties": {}}
    if "array" in kinds and not isinstance(node.get("items"), dict):
        node = node | {"items": {}}
    if not isinstance(node.get("required", []), list):
        node = {word: value for word, value in node.items() if word != "required"}
    return node


def _rewrite(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    """Apply `change` to the schema and to each one within it, innermost first."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        return _rewrite(value, change) if isinstance(value, dict) else value

    node = dict(schema)
    for word, value in schema.items():
        if word in _SCHEMA_MAPS and isinstance(value, dict):
            node[word] = {name: visit(item) for name, item in value.items()}
        elif word in _SUBSCHEMAS:
            node[word] = visit(value)
    return change(node)
