"""Writing a history, already fitted to Gemini's quirks, as the turns of a request."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from greenroom.schema.messages import Block, Media, Message, ProviderBlock, Reasoning, Text, ToolCall, ToolResult

Json = dict[str, Any]

# What Google says to send in place of a signature, for a call that another model made.
_SKIP_SIGNATURE = "skip_thought_signature_validator"


def conversation(messages: Sequence[Message], *, signs_calls: bool) -> Json:
    """The body's system instruction and contents. No turn depends on a later one, so Gemini's cache holds."""
    body: Json = {"contents": []}
    calls: list[ToolCall] = []
    for message in messages:
        if message.role == "system":
            body["systemInstruction"] = {"parts": [{"text": message.text}]}
            continue
        if message.role == "tool":
            # Most calls have no id, so a result is known by its position.
            results: dict[str, list[ToolResult]] = {}
            for result in message.tool_results:
                results.setdefault(result.call_id, []).append(result)
            parts = [_response(call, results[call.id].pop(0)) for call in calls if results.get(call.id)]
        else:
            calls, parts = message.tool_calls, [_part(block) for block in message.content]
        if signs_calls and (first_call := next((part for part in parts if "functionCall" in part), None)):
            first_call.setdefault("thoughtSignature", _SKIP_SIGNATURE)
        body["contents"].append({"role": "model" if message.role == "assistant" else "user", "parts": parts})
    return body


def _part(block: Block) -> Json:
    signature = _kept(block, "thoughtSignature")
    match block:
        case Text():
            return {"text": block.text} | signature
        case Reasoning():
            return {"text": block.text, "thought": True} | signature
        case ToolCall():
            call = {"name": block.name, "args": json.loads(block.arguments)} | _kept(block, "id")
            return {"functionCall": call} | signature
        case Media():
            return _media(block) | signature
    assert isinstance(block, ProviderBlock)
    return dict(block.provider["gemini"])


def _response(call: ToolCall, result: ToolResult) -> Json:
    media = [block for block in result.content if isinstance(block, Media)]
    # Media in a result must be inline.
    text = result.text + "".join(f"\n[{block.media_type} at {block.url}]" for block in media if block.url)
    response = {"name": call.name, "response": {"error" if result.is_error else "output": text}} | _kept(call, "id")
    parts = [_media(block) for block in media if block.data]
    return {"functionResponse": response | ({"parts": parts} if parts else {})}


def _media(block: Media) -> Json:
    media_type = "audio/wav" if block.media_type == "audio/x-wav" else block.media_type
    if block.data:
        return {"inlineData": {"mimeType": media_type, "data": base64.b64encode(block.data).decode()}}
    return {"fileData": {"mimeType": media_type, "fileUri": block.url}}


def _kept(block: Block, field: str) -> Json:
    """The field as it came with this block, if it did."""
    fields = (getattr(block, "provider", None) or {}).get("gemini", {})
    return {field: fields[field]} if field in fields else {}
