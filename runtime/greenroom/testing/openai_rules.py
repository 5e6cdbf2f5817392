"""What servers that speak OpenAI's APIs refuse. It is written apart from the models' quirks, which it tests."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pydantic_core import from_json

from greenroom.schema.errors import DefinitionError, ModelError

Json = dict[str, Any]

SEAL = "sealed-by-the-script"
_MEDIA = {
    "image_url": r"https?://.+|data:image/(png|jpeg|gif|webp);base64,.+",
    "file_data": r"data:application/pdf;base64,.+",
    "file_url": r"https?://.+",
    "format": r"wav|mp3",
}
_MEDIA_FIELDS = {"url", "detail", "filename", "file_data", "file_id", "data", "format"}
_EVERY_PART = ("text", "image_url", "file", "input_audio")


@dataclass(frozen=True)
class Rules:
    """One provider's rules, beyond those that all share."""

    call_ids: str = r"(?s).+"
    most_tools: int = 100_000
    parts: tuple[str, ...] = _EVERY_PART
    refused_fields: tuple[str, ...] = ()
    # Neighbouring roles that are refused. "" is the start and the end of the conversation.
    refused_pairs: tuple[tuple[str, str], ...] = ()
    wants_reasoning: bool = False
    checks_seals: bool = False


_PRIVATE = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_RULES = {
    None: Rules(),
    "openai": Rules(r".{1,40}", 128, refused_fields=("max_tokens", "extra_content"), checks_seals=True),
    "groq": Rules(most_tools=128, parts=("text", "image_url"), refused_fields=_PRIVATE),
    "mistral": Rules(
        r"[A-Za-z0-9]{9}",
        128,
        parts=("text", "image_url"),
        refused_fields=(*_PRIVATE, "stream_options", "max_completion_tokens"),
        refused_pairs=(("tool", "user"), ("tool", "system"), ("assistant", "system"), ("assistant", "")),
    ),
    "deepseek": Rules(
        most_tools=128,
        parts=("text",),
        refused_pairs=(("", "assistant"), ("user", "user"), ("assistant", "assistant"), ("assistant", "")),
        wants_reasoning=True,
    ),
}


def rules_of(provider: str | None) -> Rules:
    if provider not in _RULES:
        raise DefinitionError(f"provider is one of {', '.join(filter(None, _RULES))}, not {provider!r}.")
    return _RULES[provider]


def check_chat(body: Json, rules: Rules) -> None:
    messages = body["messages"]
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    _require(body.get("stream"), 'The scripted server only streams; send "stream": true.')
    _check_tools([tool["function"] for tool in body.get("tools", ())], rules)
    if output := body.get("response_format", {}).get("json_schema"):
        _check_schema(output["schema"], strict=output.get("strict", False))
    for field in rules.refused_fields:
        _require(all(field not in holder for holder in (body, *messages, *calls)), f"Unknown field {field!r}.")
    roles = [message["role"] for message in messages if message is not messages[0] or message["role"] != "system"]
    for pair in pairwise(["", *roles, ""]):
        _require(pair not in rules.refused_pairs, f"The role {pair[1]!r} cannot follow {pair[0]!r}.")
    for message in messages:
        content = message.get("content")
        if message["role"] == "assistant":
            _require(content or message.get("tool_calls"), "An assistant message needs content or tool calls.")
            lacks = rules.wants_reasoning and body.get("tools") and "reasoning_content" not in message
            _require(not lacks, "With tools, each assistant message needs reasoning_content.")
        for part in content if isinstance(content, list) else ():
            accepted = rules.parts if message["role"] == "user" else ("text",)
            _require(part["type"] in accepted, f"A {message['role']} message cannot hold {part['type']}.")
            if part["type"] != "text":
                given = part[part["type"]]
                _require(given.keys() <= _MEDIA_FIELDS, f"Unknown field among {', '.join(given)}.")
                _check_media({"image_url": given["url"]} if part["type"] == "image_url" else given)
    for call in calls:
        _check_call(call["id"], call["function"], rules.call_ids)


def check_responses(body: Json, rules: Rules) -> None:
    items = body["input"]
    _require(body.get("stream"), 'The scripted server only streams; send "stream": true.')
    _check_tools([tool for tool in body.get("tools", ()) if tool["type"] == "function"], rules)
    if output := body.get("text", {}).get("format"):
        _check_schema(output.get("schema", {}), strict=output.get("strict", False))
    ids = [item["call_id"] for item in items if item.get("type") == "function_call"]
    _require(len(ids) == len(set(ids)), "Each call needs a call_id of its own.")
    for item, following in pairwise([*items, {"role": "user"}]):
        if item.get("type") == "function_call":
            _check_call(item["call_id"], item, r".{1,64}")
        elif item.get("type") == "reasoning":
            _require(following.get("role", "assistant") == "assistant", "Reasoning needs the item that followed it.")
            is_own = item.get("encrypted_content") == SEAL or not rules.checks_seals
            _require(is_own, "The encrypted content could not be verified.")
        elif item.get("type") == "function_call_output" or item.get("role") == "user":
            content = item.get("content") or item.get("output")
            for part in content if isinstance(content, list) else ():
                _require(part["type"] in ("input_text", "input_image", "input_file"), f"Unknown part {part['type']}.")
                _check_media(part)


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ModelError(complaint)


def _check_call(call_id: str, function: Json, ids: str) -> None:
    _require(re.fullmatch(ids, call_id), f"The call id {call_id!r} must match {ids}.")
    _require(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", function["name"]), f"Invalid name {function['name']!r} in a call.")
    _require(isinstance(from_json(function["arguments"]), dict), "A call's arguments must be a JSON object.")


def _check_media(fields: Json) -> None:
    for name in fields.keys() & _MEDIA.keys():
        _require(re.fullmatch(_MEDIA[name], fields[name]), f"Unsupported media in {name}: {fields[name][:40]}")


def _check_tools(functions: list[Json], rules: Rules) -> None:
    _require(len(functions) <= rules.most_tools, f"At most {rules.most_tools} tools are allowed.")
    for function in functions:
        _check_schema(function["parameters"], strict=bool(function.get("strict")))


def _check_schema(schema: Json, *, strict: bool) -> None:
    is_plain = schema.get("type") == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}
    _require(is_plain or not schema, "A schema must be a plain object at its top.")
    for node in _nodes(schema):
        _require(node.get("type") != "array" or "items" in node, "An array schema needs items.")
        _require(node.get("type") != "object" or "properties" in node, "An object schema needs properties.")
        if strict:
            _require(not node.keys() & {"default", "oneOf", "allOf"}, "A strict schema has no default, oneOf or allOf.")
            _require("$ref" not in node or len(node) == 1, "In a strict schema, $ref stands alone.")
        if strict and node.get("type") == "object":
            _require(node.get("additionalProperties") is False, "A strict schema needs additionalProperties: false.")
            _require(set(node.get("required", ())) == node["properties"].keys(), "Every property must be required.")


def _nodes(schema: Any) -> Iterator[Json]:
    if isinstance(schema, dict):
        yield schema
        named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
        for inner in [*named, *schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")]:
            yield from _nodes(inner)
