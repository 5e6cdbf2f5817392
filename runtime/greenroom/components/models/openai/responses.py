"""A model behind the Responses API, and the requests that it sends."""

import base64
import importlib
import re
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import from_json

from greenroom.components.models.base import ChatModel, ChatRequest
from greenroom.components.models.openai.providers import OPENAI, Dialect, dialect_named, responses_dialect
from greenroom.components.models.openai.responses_items import is_approval, is_approval_request, item_of
from greenroom.components.models.openai.responses_stream import EventReader
from greenroom.components.models.request_json import Schema, check_options, dump, media_url, request_body, strict_schema
from greenroom.components.models.step import calls_set_off
from greenroom.components.models.transport.endpoint import ApiKey, Endpoint, secrets_in_url, show_urls
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import (
    Block,
    Chunk,
    File,
    IdentityCache,
    Image,
    Message,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from greenroom.schema.usage import Price

Item = dict[str, Any]

_UNKNOWN = "Error: a person approved this call, but its outcome is not known. It may or may not have taken effect."


def _history(messages: Sequence[Message]) -> Iterator[bytes]:
    hosted: set[str] = set()
    requests: set[str] = set()
    for position, message in enumerate(messages):
        if message.role == "assistant":
            hosted = {call.id for call in message.tool_calls if is_approval_request(call)}
            requests = _sendable_requests(messages, position) if hosted else set()
        yield _encode(message, requests, hosted) if hosted else _plain(message)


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


def _encode(message: Message, requests: set[str], hosted: set[str]) -> bytes:
    if message.role == "assistant":
        items = _assistant(message, requests)
    elif message.role == "tool":
        items = [_result(each, each.call_id in requests, each.call_id in hosted) for each in message.tool_results]
    else:
        items = [{"role": message.role, "content": _content(message.content)}]
    return b",".join(map(dump, items))


_plain = IdentityCache(partial(_encode, requests=set(), hosted=set()))


def _assistant(message: Message, requests: set[str]) -> list[Item]:
    items = [_output_item(block, item_of(block), requests) for block in message.content]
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
            return {"type": "message", "role": "assistant", "content": block.text}
        case Reasoning() if kept.get("encrypted_content") or kept.get("content"):
            return {key: value for key, value in kept.items() if key != "status"}
        case ToolCall() if block.id in requests:
            return kept | {"arguments": block.arguments}
        case ToolCall():
            call = {"call_id": block.id, "name": block.name, "arguments": block.arguments}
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


def _result(result: ToolResult, answers_request: bool, is_hosted: bool) -> Item:
    approved = is_hosted and is_approval(result)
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
    return [_part(block) for block in blocks if isinstance(block, Text | Image | File)]


def _part(block: Text | Image | File) -> Item:
    match block:
        case Text():
            return {"type": "input_text", "text": block.text}
        case Image():
            detail = (block.provider or {}).get("detail", "auto")
            return {"type": "input_image", "image_url": media_url(block), "detail": detail}
        case File(url=str(url)):
            return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "filename": block.name or "file", "file_data": media_url(block)}


@IdentityCache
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
        api_key: ApiKey | None = None,
        provider: str | None = None,
        headers: Mapping[str, str] | None = None,
        hosted_tools: Sequence[Mapping[str, Any]] = (),
        store: bool = False,
        max_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        rate_limit: RateLimit | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
        price: Price | None = None,
    ) -> None:
        if not all(isinstance(tool, Mapping) and tool.get("type") not in (None, "function") for tool in hosted_tools):
            raise DefinitionError(
                'hosted_tools is a list such as [{"type": "web_search"}]. Functions go in the agent\'s tools.'
            )
        check_options(dict(options or {}), _RESERVED_OPTIONS)
        self._secrets = tuple(secret for tool in hosted_tools for secret in _credentials(tool))
        endpoints = (dialect_named(provider).service if provider else OPENAI).endpoints(base_url, api_key, headers)
        self.configure(
            model,
            [replace(endpoint, secrets=endpoint.secrets + self._secrets) for endpoint in endpoints],
            max_tokens=max_tokens,
            rate_limit=rate_limit,
            max_retries=max_retries,
            idle_timeout=idle_timeout,
            price=price,
        )
        self._provider = provider
        self._hosted_tools = [dump(dict(tool)) for tool in hosted_tools]
        defaults = {"model": model, "stream": True, "store": store, "max_output_tokens": max_tokens}
        self._options: dict[str, Any] = defaults | dict(options or {})

    def __repr__(self) -> str:
        return f"OpenAIResponses({self.name!r}, base_url={show_urls(self.endpoints)})"

    def prepare(self) -> None:
        importlib.import_module("greenroom.components.models.openai.client")

    def request_settings(self) -> Mapping[str, Any]:
        return self._options | {"hosted_tools": [from_json(tool) for tool in self._hosted_tools] or None}

    def quirks_at(self, endpoint: Endpoint) -> Dialect:
        return responses_dialect(self._provider, endpoint.host)

    def native_schema(self, schema: Schema, request: ChatRequest) -> Schema | None:
        able = re.fullmatch(self.quirks_at(request.endpoint).schema_models, self.name)
        chosen = "tool_choice" in self._options or "format" in (self._options.get("text") or {})
        return strict_schema(schema) if able and not chosen else None

    def attempt(self, request: ChatRequest) -> AsyncGenerator[Chunk, None]:
        from greenroom.components.models.openai.client import stream_reply

        options = self._options
        if request.output_schema:
            schema = {"type": "json_schema", "name": "answer", "schema": request.output_schema, "strict": True}
            options = options | {"text": {**(options.get("text") or {}), "format": schema}}
        tools = [*map(_tool, request.tools), *self._hosted_tools]
        return stream_reply(
            request.endpoint,
            "responses",
            request_body(options, b"input", filter(None, _history(request.messages)), tools),
            EventReader(Endpoint(secrets=self._secrets).redact),
            idle_timeout=self.idle_timeout,
            # The reader itself refuses a reply with no terminal event.
            accept_unterminated=True,
        )


def _credentials(tool: Mapping[str, Any]) -> Iterator[str]:
    yield str(tool.get("authorization") or "")
    yield from map(str, (tool.get("headers") or {}).values())
    yield from secrets_in_url(str(tool.get("server_url") or ""))
