"""Encoding a Responses request. Each turn resends the history, so each message is encoded once."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from greenroom.components.models.identity_cache import cached_by_identity
from greenroom.components.models.request_json import dump, media_url, request_body, valid_arguments, valid_name
from greenroom.components.models.responses.items import calls_set_off, is_approval, is_approval_request, item_of
from greenroom.schema.errors import ModelError
from greenroom.schema.messages import (
    Block,
    File,
    Image,
    Message,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)

Item = dict[str, Any]

_UNKNOWN = "Error: a person approved this call, but its outcome is not known. It may or may not have taken effect."


def encode_request(
    options: Mapping[str, Any],
    messages: Sequence[Message],
    tools: Sequence[ToolSpec],
    hosted_tools: Sequence[bytes],
    host: str,
) -> bytes:
    history = filter(None, _history(messages, host))
    return request_body(options, b"input", history, [*map(_tool, tools), *hosted_tools])


def _history(messages: Sequence[Message], host: str) -> Iterator[bytes]:
    requests: set[str] = set()
    for position, message in enumerate(messages):
        # Ids and encrypted content mean something only to the server that wrote them.
        own = item_of(message).get("host") == host
        if own and any(map(is_approval_request, message.content)):
            requests = _sendable_requests(messages, position)
            yield _encode(message, own, requests)
        elif requests and message.role == "tool":
            yield _encode(message, own, requests)
            requests = set()
        else:
            yield (_own if own else _foreign)(message)


def _sendable_requests(messages: Sequence[Message], position: int) -> set[str]:
    """The approval requests of this message that go back as such.

    The provider acts on any approval that no call follows. One left over from a run that ended early may have been
    acted on already, so it goes back as an ordinary call, with a result that says so.
    """
    following = messages[position + 1 :]
    safe = {call.id for call in calls_set_off(messages)}
    safe |= {item_of(block).get("approval_request_id", "") for later in following for block in later.content}
    safe |= {result.call_id for later in following for result in later.tool_results if not is_approval(result)}
    return {call.id for call in messages[position].tool_calls if is_approval_request(call) and call.id in safe}


def _encode(message: Message, own: bool, requests: set[str]) -> bytes:
    if message.role == "assistant":
        items = _assistant(message, own, requests)
    elif message.role == "tool":
        items = [_result(result, result.call_id in requests) for result in message.tool_results]
    else:
        items = [{"role": message.role, "content": _content(message.content)}]
    return b",".join(map(dump, items))


_own = cached_by_identity(partial(_encode, own=True, requests=set()))
_foreign = cached_by_identity(partial(_encode, own=False, requests=set()))


def _assistant(message: Message, own: bool, requests: set[str]) -> list[Item]:
    items = [_output_item(block, item_of(block) if own else {}, requests) for block in message.content]
    # The server refuses reasoning that leads to nothing, and an item's id without the reasoning that led to it.
    if not all(items) or any(is_approval_request(call) and call.id not in requests for call in message.tool_calls):
        items = [_without_id(item) for item in items if item and item["type"] != "reasoning"]
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    return items


def _output_item(block: Block, kept: Item, requests: set[str]) -> Item:
    """The item that a block was read from, or {} if it cannot go back."""
    match block:
        case Text() if kept:
            part = {"type": "output_text", "text": block.text, "annotations": kept.get("annotations", [])}
            return {key: value for key, value in kept.items() if key != "annotations"} | {"content": [part]}
        case Text() if block.text:
            phase = {"phase": phase_name} if (phase_name := item_of(block).get("phase")) else {}
            return {"type": "message", "role": "assistant", "content": block.text} | phase
        case Reasoning() if kept.get("encrypted_content") or kept.get("content"):
            return {key: value for key, value in kept.items() if key != "status"}
        case ToolCall() if block.id in requests:
            return kept | {"arguments": block.arguments}
        case ToolCall():
            call = {"call_id": block.id, "name": valid_name(block.name), "arguments": valid_arguments(block)}
            return ({} if is_approval_request(block) else kept) | {"type": "function_call"} | call
        case Image(data=bytes(data)) if kept:
            image = {key: kept[key] for key in ("type", "id", "status") if key in kept}
            return image | {"result": base64.b64encode(data).decode()}
        case ProviderBlock():
            return kept
    return {}


def _without_id(item: Item) -> Item:
    optional = item["type"] in ("message", "function_call")
    return {key: value for key, value in item.items() if key != "id"} if optional else item


def _result(result: ToolResult, answers_request: bool) -> Item:
    approved = is_approval(result)
    if answers_request:
        answer = {"type": "mcp_approval_response", "approval_request_id": result.call_id, "approve": approved}
        return answer if approved else answer | {"reason": result.text}
    if approved:
        result = replace(result, content=(Text(_UNKNOWN),))
    output = result.text if all(isinstance(block, Text) for block in result.content) else _content(result.content)
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def _content(blocks: Sequence[Block]) -> str | list[Item]:
    if len(blocks) == 1 and isinstance(blocks[0], Text):
        return blocks[0].text
    return [_part(block) for block in blocks] or ""


def _part(block: Block) -> Item:
    match block:
        case Text():
            return {"type": "input_text", "text": block.text}
        case Image():
            detail = (block.provider or {}).get("detail", "auto")
            return {"type": "input_image", "image_url": media_url(block, "image/png"), "detail": detail}
        case File(url=str(url)) if not url.startswith("data:"):
            return {"type": "input_file", "file_url": url}
        case File():
            data = media_url(block, "application/pdf")
            return {"type": "input_file", "filename": block.name or "file", "file_data": data}
    raise ModelError(f"The Responses API takes text, images and files, not {block.type} blocks. Try OpenAIChat.")


@cached_by_identity
def _tool(spec: ToolSpec) -> bytes:
    # Left unset, `strict` makes every optional parameter required.
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters, "strict": False}
    return dump({"type": "function"} | function)
