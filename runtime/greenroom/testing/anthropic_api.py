"""Anthropic's Messages API, as the scripted server speaks it: what it reads, what it refuses and what it writes."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from jsonschema import Draft202012Validator

from greenroom.schema.errors import ModelError
from greenroom.schema.messages import Block, ProviderBlock, Reasoning, Text, ToolCall
from greenroom.testing.replies import HttpError
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.script import Performance

Json = dict[str, Any]

_ID = re.compile(r"[A-Za-z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")
_MEDIA_TYPES = {
    ("image", "base64"): ("image/jpeg", "image/png", "image/gif", "image/webp"),
    ("document", "base64"): ("application/pdf",),
    ("document", "text"): ("text/plain",),
}
_UNSUPPORTED_IN_OUTPUT = {"minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems", "oneOf"}
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
    "pause": "pause_turn",
}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class AnthropicRequest(ReceivedRequest):
    """A request to the Messages API."""

    @property
    def history(self) -> list[Json]:
        system = _blocks(self.body.get("system"))
        messages = [{"role": "system", "content": _as_parts(system)}] if system else []
        for role, blocks in _turns(self.body):
            for result in _of_type("tool_result", blocks):
                content = _as_parts(_blocks(result.get("content")))
                messages.append({"role": "tool", "tool_call_id": result["tool_use_id"], "content": content})
            if role == "assistant" or _as_parts(blocks):
                calls = [
                    {"id": call["id"], "function": {"name": call["name"], "arguments": json.dumps(call["input"])}}
                    for call in _of_type("tool_use", blocks)
                ]
                thought = "".join(block["thinking"] for block in _of_type("thinking", blocks))
                messages.append({"role": role, "content": _as_parts(blocks), "tool_calls": calls, "reasoning": thought})
        return messages


def _blocks(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _of_type(kind: str, blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]


def _turns(body: Json) -> list[tuple[str, list[Json]]]:
    """The API merges neighbouring messages of one role."""
    return [
        (role, [block for message in messages for block in _blocks(message["content"])])
        for role, messages in groupby(body["messages"], lambda message: message["role"])
    ]


def _as_parts(blocks: list[Json]) -> list[Json]:
    parts: list[Json] = []
    for block in blocks:
        source = block.get("source") or {}
        url = source.get("url") or f"data:{source.get('media_type')};{source.get('type')},{source.get('data')}"
        if block["type"] == "text":
            parts.append(block)
        elif block["type"] == "image":
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif block["type"] == "document":
            parts.append({"type": "file", "file": {"file_data": url, "filename": block.get("title")}})
    return parts


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ModelError(complaint)


def check_request(request: ReceivedRequest) -> None:
    """Raise ModelError for what the API refuses. Tool names and pairing are checked as for every API."""
    body, turns = request.body, _turns(request.body)
    _require("anthropic-version" in request.headers, "The anthropic-version header is required.")
    _require(type(body.get("max_tokens")) is int, "max_tokens is required.")
    _require(not body.keys() & {"temperature", "top_p", "top_k"}, "temperature, top_p and top_k are not supported.")
    _require(turns and turns[0][0] == "user", "The first message must be the user's.")
    _require(all(message["content"] for message in body["messages"]), "Messages must not be empty.")
    last_role, last = turns[-1]
    is_paused = any(block["type"].endswith(("_tool_use", "_tool_result", "compaction")) for block in last)
    _require(last_role == "user" or is_paused, "The conversation must end with a user message.")
    every = [*_blocks(body.get("system")), *(block for _, blocks in turns for block in blocks)]
    every += [inner for result in _of_type("tool_result", every) for inner in _blocks(result.get("content"))]
    for block in every:
        _check_block(block)
    ids = [call["id"] for call in _of_type("tool_use", every)]
    _require(len(ids) == len(set(ids)), "tool_use ids must be unique.")
    served = {block["id"] for block in every if block["type"].endswith("_tool_use")}
    answered = {block["tool_use_id"] for block in every if block["type"].endswith("_tool_result")}
    may_wait = last_role == "assistant" or last == _of_type("tool_result", last)
    waiting = {block.get("id") for _, blocks in turns[-2:] for block in blocks if may_wait}
    _require(answered <= served <= answered | waiting, "Each call of a server tool needs its result.")
    marks = [each for each in (body, *body.get("tools", ()), *every) if each.get("cache_control")]
    _require(len(marks) <= 4, "At most 4 blocks may have cache_control.")
    for role, blocks in turns:
        _check_turn(role, [block["type"] for block in blocks])
    _check_tools(body)
    _check_thinking(body, turns)
    if output := body.get("output_config", {}).get("format"):
        _check_output_schema(output["schema"])


def _check_turn(role: str, kinds: list[str]) -> None:
    _require(role in ("user", "assistant"), f"Unexpected role {role!r}.")
    refused = {"tool_use", *_THINKING} if role == "user" else {"tool_result", "image", "document"}
    _require(refused.isdisjoint(kinds), f"A message from the {role} cannot hold {sorted(refused & set(kinds))}.")
    leading = list(takewhile("tool_result".__eq__, kinds))
    _require(len(leading) == kinds.count("tool_result"), "tool_result blocks must come first in their message.")
    _require(kinds[-1] != "thinking", "The last block of a message cannot be thinking.")


def _check_block(block: Json) -> None:
    match block["type"]:
        case "text":
            _require(block["text"].strip(), "Text blocks must hold more than whitespace.")
        case "tool_use":
            _require(_ID.fullmatch(block["id"]), f"tool_use.id must match {_ID.pattern}.")
            _require(isinstance(block["input"], dict), "tool_use.input must be an object.")
        case "tool_result":
            _require(block.get("content") != [], "tool_result.content must not be an empty list.")
            _require(block.get("content") or not block.get("is_error"), "An error result must have content.")
        case "image" | "document" as kind if allowed := _MEDIA_TYPES.get((kind, block["source"]["type"])):
            _require(block["source"]["media_type"] in allowed, f"The {kind}'s media_type must be one of {allowed}.")
            _require(block["source"]["data"], f"The {kind} must not be empty.")
        case "image" | "document" if block["source"]["type"] == "url":
            _require(block["source"]["url"].startswith(("https://", "http://")), "Only HTTP URLs are supported.")
        case "thinking" | "redacted_thinking":
            _require("cache_control" not in block, "Thinking blocks cannot have cache_control.")


def _check_tools(body: Json) -> None:
    tools = body.get("tools", ())
    names = [tool["name"] for tool in tools if "name" in tool]
    _require(len(names) == len(set(names)), "Tool names must be unique.")
    _require(tools or "tool_choice" not in body, "tool_choice needs tools.")
    for schema in (tool["input_schema"] for tool in tools if tool.get("type", "custom") == "custom"):
        _require(schema.get("type") == "object", 'input_schema.type must be "object".')
        _require(not schema.keys() & {"oneOf", "anyOf", "allOf"}, "input_schema cannot combine schemas at its top.")
        _require(Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema), "input_schema is invalid.")


def _check_output_schema(schema: Json) -> None:
    _require(not schema.keys() & _UNSUPPORTED_IN_OUTPUT, f"The output schema cannot use {_UNSUPPORTED_IN_OUTPUT}.")
    is_open = schema.get("type") == "object" and schema.get("additionalProperties") is not False
    _require(not is_open, "Objects in the output schema must set additionalProperties to false.")
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for inner in filter(None, [*named, *schema.get("anyOf", ()), schema.get("items")]):
        _check_output_schema(inner)


def _check_thinking(body: Json, turns: list[tuple[str, list[Json]]]) -> None:
    _Signer(body)  # It checks each signature that it reads.
    thinking = body.get("thinking") or {}
    if thinking.get("type") == "enabled":
        _require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "budget_tokens is 1024 up to max_tokens.")
        loop = list(takewhile(lambda turn: turn[0] != "user" or _of_type("tool_result", turn[1]), reversed(turns)))
        _require(not loop or loop[-1][1][0]["type"] in _THINKING, "The turn in progress must start with thinking.")


class _Signer:
    """The signatures of one conversation. Each covers the system prompt, the tools and all that was said before."""

    def __init__(self, body: Json) -> None:
        self._hash = hashlib.sha256()
        for role, blocks in [("system", _blocks(body.get("system"))), ("tools", body.get("tools", [])), *_turns(body)]:
            for block in blocks:
                if block.get("type") == "thinking":
                    is_valid = block.get("signature") == self.sign(block["thinking"])
                    _require(is_valid, "Invalid `signature` in `thinking` block.")
                self.add(role, block)

    def add(self, role: str, block: Json) -> None:
        if block.get("type") != "text" or block["text"].strip():
            self._hash.update(json.dumps([role, block | {"cache_control": None}], sort_keys=True).encode())

    def sign(self, thought: str) -> str:
        return hashlib.sha256(self._hash.digest() + json.dumps(thought).encode()).hexdigest()


class AnthropicReply:
    """A writer of one reply's events. A ProviderBlock in the script is sent as a block of its kind."""

    def __init__(self, body: Json, performance: Performance) -> None:
        self._body, self._performance, self._signer = body, performance, _Signer(body)
        self._index = -1
        self._open: Json | None = None

    def write(self, index: int, block: Block) -> bytes:
        return b"".join(self._events(index, block))

    def end(self) -> bytes:
        reason, usage = self._performance.finish_reason, self._performance.usage
        counts = {
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
        delta = _event("message_delta", delta={"stop_reason": _STOP_REASONS.get(reason, reason)}, usage=counts)
        return b"".join([*self._close(), delta, _event("message_stop")])

    def error(self, error: HttpError) -> bytes:
        return _event("error", error=error_body(error)["error"])

    def _close(self) -> Iterator[bytes]:
        if self._index < 0:
            yield self._start()
        if (block := self._open) is not None:
            if block["type"] == "thinking":
                block["signature"] = self._signer.sign(block["thinking"])
                yield self._delta("signature_delta", signature=block["signature"])
            self._signer.add("assistant", block)
            yield _event("content_block_stop", index=self._index)

    def _start(self) -> bytes:
        usage = self._performance.usage
        counts = {
            "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": 0,
        }
        head = {"id": "msg_scripted", "type": "message", "role": "assistant", "model": self._body.get("model")}
        return _event("message_start", message=head | {"content": [], "stop_reason": None, "usage": counts})

    def _events(self, index: int, block: Block) -> Iterator[bytes]:
        if self._open is None or index != self._index:
            yield from self._close()
            self._index, self._open = index, _opening(block)
            yield _event("content_block_start", index=index, content_block=self._open)
        if isinstance(block, Text | Reasoning):
            field = self._open["type"]
            self._open[field] += block.text
            yield self._delta(f"{field}_delta", **{field: block.text})
        elif isinstance(block, ToolCall):
            middle = len(block.arguments) // 2
            for half in (block.arguments[:middle], block.arguments[middle:]):
                yield self._delta("input_json_delta", partial_json=half)
            with suppress(ValueError):
                self._open["input"] = json.loads(block.arguments)

    def _delta(self, kind: str, **fields: Any) -> bytes:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _opening(block: Block) -> Json:
    match block:
        case Text():
            return {"type": "text", "text": ""}
        case Reasoning():
            return {"type": "thinking", "thinking": "", "signature": ""}
        case ToolCall():
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": {}}
        case ProviderBlock():
            return {"type": block.kind, **block.provider}
    raise ModelError(f"Claude does not reply with {block.type} blocks.")


def _event(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def error_body(error: HttpError) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": error.message}}
