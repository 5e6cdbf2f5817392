"""The Gemini API, as the scripted server speaks it: how a request reads, what is refused, and how a reply is sent."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from greenroom.schema.errors import ModelError
from greenroom.schema.messages import (
    Audio,
    Block,
    Content,
    File,
    Image,
    Media,
    Message,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from greenroom.testing.replies import HttpError
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.script import Performance

Json = dict[str, Any]

_SKIP_SIGNATURE = "skip_thought_signature_validator"
_FUNCTION_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.:-]{0,127}")
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\b")
_MEDIA_TYPE = re.compile(
    r"image/(png|jpeg|webp|heic|heif)|audio/(wav|mp3|mpeg|aiff|aac|ogg|flac)|video/.+|text/.+|application/pdf"
)
_RESULT_MEDIA_TYPE = re.compile(r"image/(png|jpeg|webp)|application/pdf|text/plain")
_PART_KINDS = {
    *("text", "inlineData", "fileData", "functionCall", "functionResponse"),
    *("executableCode", "codeExecutionResult", "toolCall", "toolResponse"),
}
_FINISH_REASONS = {
    "stop": "STOP",
    "tool_calls": "STOP",
    "length": "MAX_TOKENS",
    "content_filter": "SAFETY",
    "refusal": "SAFETY",
}
_STATUSES = {
    400: "INVALID_ARGUMENT",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


@dataclass(frozen=True)
class GeminiRequest(ReceivedRequest):
    """A request to streamGenerateContent. `model` is the name in its URL."""

    model: str

    @property
    def tool_names(self) -> list[str]:
        return [function["name"] for function in _declarations(self.body)]

    @property
    def history(self) -> list[Json]:
        return list(self.body["contents"])

    @cached_property
    def messages(self) -> list[Message]:
        """Gemini pairs results with calls by position, so calls get the ids that a script would give them."""
        instructions = self.body.get("systemInstruction", {}).get("parts", ())
        messages = [Message.system(part["text"]) for part in instructions]
        turn = 0
        for content in self.history:
            if content["role"] == "model":
                messages.append(Message.assistant(*_said(content["parts"], turn)))
                turn += 1
            elif responses := _parts_of("functionResponse", content):
                results = [_result(response, f"call_{turn - 1}_{n}") for n, response in enumerate(responses)]
                messages.append(Message.tool(*results))
            else:
                messages.append(Message.user(*map(_content, content["parts"])))
        return messages


def _declarations(body: Json) -> list[Json]:
    return [function for tool in body.get("tools", ()) for function in tool.get("functionDeclarations", ())]


def _said(parts: list[Json], turn: int) -> Iterator[Block]:
    calls = 0
    for part in parts:
        if call := part.get("functionCall"):
            yield ToolCall(f"call_{turn}_{calls}", call["name"], json.dumps(call.get("args", {})))
            calls += 1
        elif part.get("text"):
            yield Reasoning(part["text"]) if part.get("thought") else Text(part["text"])


def _result(response: Json, call_id: str) -> ToolResult:
    fields = response["response"]
    text = fields.get("error", fields.get("output", fields))
    content = Text(text if isinstance(text, str) else json.dumps(text)), *map(_content, response.get("parts", ()))
    return ToolResult(call_id, response["name"], content, is_error="error" in fields)


def _content(part: Json) -> Content:
    if "text" in part:
        return Text(part["text"])
    media = part.get("inlineData") or part["fileData"]
    media_type = media.get("mimeType", "")
    kind = Image if media_type.startswith("image/") else Audio if media_type.startswith("audio/") else File
    data = base64.b64decode(media["data"]) if "data" in media else None
    return kind(url=media.get("fileUri"), data=data, media_type=media_type or None)


def _parts_of(kind: str, content: Json) -> list[Json]:
    return [part[kind] for part in content["parts"] if kind in part]


def check_request(request: GeminiRequest) -> None:
    """Raise ModelError for what Gemini refuses. A model is held to Gemini 3's rules unless its name says 1 or 2."""
    body, model = request.body, request.model
    old = bool(_BEFORE_GEMINI_3.search(model))
    for content in body["contents"]:
        _require(content["role"] in ("user", "model"), "A role must be user or model.")
        _require(content["parts"], "A turn must have parts.")
        for part in content["parts"]:
            _check_part(part, model, old)
    _check_order(body["contents"])
    if not old:
        _check_calls_are_signed(body["contents"])
    _check_tools(body, old)


def _check_part(part: Json, model: str, old: bool) -> None:
    data = part.keys() - {"thought", "thoughtSignature"}
    _require(len(data) == 1 and data <= _PART_KINDS, f"A part must hold one known kind of data, not {sorted(data)}.")
    signature = part.get("thoughtSignature")
    _require(part.get("text") != "" or signature, "A text part must not be empty.")
    _require(signature in (None, _SKIP_SIGNATURE, _signature(part, model)), "Corrupted thought signature.")
    if "inlineData" in part:
        _check_media(part["inlineData"], _MEDIA_TYPE)
    if "fileData" in part:
        _require(not part["fileData"]["fileUri"].startswith("data:"), "A fileUri cannot be a data URL.")
    if call := part.get("functionCall"):
        _check_name(call["name"])
        _require(isinstance(call.get("args", {}), dict), "A function call's args must be an object.")
    if response := part.get("functionResponse"):
        _require(isinstance(response["response"], dict), "A function's response must be an object.")
        for media in response.get("parts", ()):
            _require(not old, "This model takes no media in a function response.")
            _check_media(media["inlineData"], _RESULT_MEDIA_TYPE)


def _check_media(media: Json, allowed: re.Pattern[str]) -> None:
    _require(allowed.fullmatch(media["mimeType"]), f"Unsupported MIME type: {media['mimeType']}.")
    _require(base64.b64decode(media["data"], validate=True), "Inline data must not be empty.")


def _check_order(contents: list[Json]) -> None:
    _require(contents and contents[-1]["role"] == "user", "A request must end with a user turn.")
    previous: Json = {"role": None, "parts": []}
    for content in contents:
        responses = _parts_of("functionResponse", content)
        if _parts_of("functionCall", content):
            in_order = (previous["role"], content["role"]) == ("user", "model")
            _require(in_order, "A model turn with function calls must come straight after a user turn.")
        if responses:
            alone = content["role"] == "user" and len(responses) == len(content["parts"])
            _require(alone, "Function responses must have a user turn to themselves.")
        asked = [(call["name"], call.get("id")) for call in _parts_of("functionCall", previous)]
        answered = [(response["name"], response.get("id")) for response in responses]
        _require(asked == answered, "Each function call must have one response, in order, in the next turn.")
        previous = content


def _check_calls_are_signed(contents: list[Json]) -> None:
    """Only the steps since the user last spoke are checked."""
    for content in reversed(contents):
        if content["role"] == "user" and not _parts_of("functionResponse", content):
            return
        calls = [part for part in content["parts"] if "functionCall" in part]
        _require(not calls or "thoughtSignature" in calls[0], "A function call is missing a thought signature.")


def _check_tools(body: Json, old: bool) -> None:
    functions = _declarations(body)
    _require(len({function["name"] for function in functions}) == len(functions), "Duplicate function declaration.")
    for function in functions:
        _check_name(function["name"])
        _require("parameters" not in function, "Give a JSON Schema as parametersJsonSchema.")
        schema = function.get("parametersJsonSchema", {"type": "object"})
        _require(schema.get("type") == "object", "A function's parameters must be an object.")
        _check_schema(schema)
    generation, config = body.get("generationConfig", {}), body.get("toolConfig", {})
    if typed := generation.get("responseJsonSchema"):
        _require(generation.get("responseMimeType") == "application/json", "A response schema needs its MIME type.")
        _require(not (old and body.get("tools")), "This model cannot use tools with a JSON response.")
        _check_schema(typed)
    _require(functions or "functionCallingConfig" not in config, "Function calling is configured with no functions.")
    if functions and any("functionDeclarations" not in tool for tool in body["tools"]):
        _require(not old, "This model cannot use built-in tools with functions.")
        together = config.get("includeServerSideToolInvocations")
        _require(together, "Set includeServerSideToolInvocations to use built-in tools with functions.")


def _check_name(name: str) -> None:
    _require(_FUNCTION_NAME.fullmatch(name), f"Invalid function name {name!r}: it must match {_FUNCTION_NAME.pattern}.")


def _check_schema(schema: Any) -> None:
    if not isinstance(schema, dict):
        return
    _require(schema.get("type") != "array" or {"items", "prefixItems"} & schema.keys(), "An array must have items.")
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    listed = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("prefixItems", ())]
    for inner in (*named, *listed, schema.get("items"), schema.get("additionalProperties")):
        _check_schema(inner)


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise ModelError(complaint)


def _signature(part: Json, model: str) -> str:
    """It holds only for this part and model, and any copy of the server can check it."""
    signed = json.dumps([model, {key: part[key] for key in part if key != "thoughtSignature"}], sort_keys=True)
    return base64.b64encode(b"\xfb\xff" + hashlib.sha256(signed.encode()).digest()).decode()


class GeminiReply:
    """A writer of one reply's events. It signs the first call, or else an empty part at the end, as Gemini 3 does.

    A ProviderBlock in the script is sent as a part of its kind.
    """

    def __init__(self, request: GeminiRequest, performance: Performance) -> None:
        self._model, self._performance = request.model, performance
        self._signed, self._reason = False, performance.finish_reason

    def write(self, index: int, block: Block) -> bytes:
        if (part := _part(block)) is None:
            self._reason = "MALFORMED_FUNCTION_CALL"
            return b""
        return _event({"candidates": [_candidate(self._sign(part) if isinstance(block, ToolCall) else part)]})

    def end(self) -> bytes:
        reason, usage = self._reason, self._performance.usage
        candidate = _candidate(self._sign({"text": ""})) | {"finishReason": _FINISH_REASONS.get(reason, reason)}
        counts = {
            "promptTokenCount": usage.input_tokens,
            "cachedContentTokenCount": usage.cached_tokens,
            "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
            "thoughtsTokenCount": usage.reasoning_tokens,
            "totalTokenCount": usage.tokens,
        }
        return _event({"candidates": [candidate], "usageMetadata": counts, "modelVersion": self._model})

    def error(self, error: HttpError) -> bytes:
        return _event(error_body(error))

    def _sign(self, part: Json) -> Json:
        signed, self._signed = self._signed, True
        return part if signed else part | {"thoughtSignature": _signature(part, self._model)}


def _part(block: Block) -> Json | None:
    """None for a call that Gemini could not have parsed."""
    match block:
        case Text():
            return {"text": block.text}
        case Reasoning():
            return {"text": block.text, "thought": True}
        case ToolCall():
            with suppress(ValueError, TypeError):
                return {"functionCall": {"name": block.name, "args": {**json.loads(block.arguments)}}}
            return None
        case Media(data=bytes(data)):
            return {"inlineData": {"mimeType": block.media_type, "data": base64.b64encode(data).decode()}}
        case ProviderBlock():
            return {block.kind: block.provider}
    raise ModelError(f"Gemini does not reply with such a {block.type} block.")


def _candidate(part: Json) -> Json:
    return {"content": {"role": "model", "parts": [part]}, "index": 0}


def _event(fields: Json) -> bytes:
    return f"data: {json.dumps(fields)}\r\n\r\n".encode()


def error_body(error: HttpError) -> Json:
    fields: Json = {"code": error.status, "message": error.message, "status": _STATUSES.get(error.status, "INTERNAL")}
    if error.retry_after is not None:
        fields["details"] = [
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{error.retry_after}s"}
        ]
    return {"error": fields}
