"""A model behind the Responses API, and the requests that it sends."""

import base64
import importlib
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from greenroom.components.models.base import ChatModel
from greenroom.components.models.openai.request_json import (
    cached_by_identity,
    check_settings,
    dump,
    media_url,
    request_body,
    valid_arguments,
    valid_name,
)
from greenroom.components.models.openai.responses_items import is_approval, is_approval_request, item_of
from greenroom.components.models.openai.responses_stream import EventReader
from greenroom.components.models.step import calls_set_off
from greenroom.components.models.transport.balancing import Endpoints
from greenroom.components.models.transport.endpoint import Endpoint, secrets_in_url
from greenroom.components.models.transport.retries import RetryPolicy
from greenroom.components.models.transport.route import Route
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.chunks import Chunk
from greenroom.schema.errors import DefinitionError, ModelError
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


_RESERVED_OPTIONS = {
    "tools": "Use hosted_tools, or the agent's tools.",
    **dict.fromkeys(("input", "previous_response_id", "conversation"), "Each request carries the whole history."),
}


class OpenAIResponses(ChatModel):
    """A model behind an OpenAI-compatible Responses endpoint. Other arguments are as for OpenAIChat.

    Args:
        hosted_tools: Tools that the provider runs, as the API writes them, such as `{"type": "web_search"}`.
        store: Let the provider keep each response.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        hosted_tools: Sequence[Mapping[str, Any]] = (),
        store: bool = False,
        max_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        rate_limit: RateLimit | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
    ) -> None:
        if not all(isinstance(tool, Mapping) and tool.get("type") not in (None, "function") for tool in hosted_tools):
            raise DefinitionError(
                'hosted_tools is a list such as [{"type": "web_search"}]. Functions go in the agent\'s tools.'
            )
        check_settings(model, max_tokens, dict(options or {}), _RESERVED_OPTIONS)
        self.name = model
        self._endpoints = Endpoints(base_url, api_key, headers, rate_limit)
        self._hosted_tools = [dump(dict(tool)) for tool in hosted_tools]
        self._secrets = tuple(secret for tool in hosted_tools for secret in _credentials(tool))
        defaults = {"model": model, "stream": True, "store": store, "max_output_tokens": max_tokens}
        self._options = defaults | dict(options or {})
        self.max_tokens = max_tokens
        self._policy = RetryPolicy(max_retries, idle_timeout)

    def __repr__(self) -> str:
        return f"OpenAIResponses({self.name!r}, base_url={self._endpoints})"

    def prepare(self) -> None:
        importlib.import_module("greenroom.components.models.transport.streaming")

    def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        from greenroom.components.models.transport.streaming import stream_reply

        return stream_reply(
            lambda: Route(self.name, self._endpoints, self._policy, messages, self.max_tokens),
            "/responses",
            lambda host: encode_request(self._options, messages, self.tools, self._hosted_tools, host),
            lambda host: EventReader(host, Endpoint(secrets=self._secrets).redact),
            secrets=self._secrets,
            accept_unterminated=False,
            once=bool(calls_set_off(messages)),
        )


def _credentials(tool: Mapping[str, Any]) -> Iterator[str]:
    yield str(tool.get("authorization") or "")
    yield from map(str, (tool.get("headers") or {}).values())
    yield from secrets_in_url(str(tool.get("server_url") or ""))
