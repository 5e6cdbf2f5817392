"""The JSON that requests carry: bodies, the settings that may go in them, and schemas as providers accept them."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from greenroom.components.models.history import legal_name
from greenroom.components.models.quirks import Quirks
from greenroom.components.models.transport.failures import RequestFailed
from greenroom.schema.errors import DefinitionError, ModelError
from greenroom.schema.messages import IdentityCache, Media, ToolSpec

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
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def request_body(options: Mapping[str, Any], field: bytes, history: Iterable[bytes], tools: Sequence[bytes]) -> bytes:
    """`history` goes under `field`. `options` are the other fields; one that is None is left out."""
    fields = {k: v for k, v in options.items() if v is not None and (tools or k not in _TOOL_OPTIONS)}
    body = [dump(fields)[:-1], b',"', field, b'":[', b",".join(history), b"]"]
    if tools:
        body += b',"tools":[', b",".join(tools), b"]"
    return b"".join([*body, b"}"])


def media_url(media: Media) -> str:
    return media.url or f"data:{media.media_type};base64,{base64.b64encode(media.data or b'').decode()}"


def dump(value: Any) -> bytes:
    try:
        return _to_json(value).encode(errors="replace")  # Servers refuse lone surrogates.
    except (TypeError, ValueError) as error:
        raise ModelError(f"The model's options, tools and messages must be JSON: {error}.") from None


def check_options(options: Mapping[str, Any], reserved: Mapping[str, str]) -> None:
    """`reserved` says, for each field that the model writes itself, what to do instead."""
    for name, instead in reserved.items():
        if name in options:
            raise DefinitionError(f"options cannot set {name!r}. {instead}")
    try:
        dump(options)
    except ModelError as error:
        raise DefinitionError(str(error)) from None


def check_no_hosted_mcp(*settings: Mapping[str, Any]) -> None:
    """For an API that calls MCP servers with no approval, so that nothing could record a call before it is made."""
    if any(each.keys() & {"mcp_servers", "mcpServers"} or each.get("type") == "mcp_toolset" for each in settings):
        raise DefinitionError(
            "This provider calls MCP servers without approval, so a retry or a resume could repeat their effects. "
            "Put an MCPServer in the agent's tools instead."
        )


def adapt_tools(tools: Sequence[ToolSpec], quirks: Quirks) -> list[ToolSpec]:
    """The tools as this provider takes them, in the same order. Calls are still checked against the real schemas."""
    if quirks.max_tools and len(tools) > quirks.max_tools:
        mend = "Give the agent fewer, or add the ToolSearch middleware."
        raise RequestFailed(f"takes at most {quirks.max_tools} tools, not {len(tools)}", mend, unavailable=True)
    repaired = [fixed or tool for tool, fixed in zip(tools, _repaired.map(tools), strict=True)]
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


@IdentityCache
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
