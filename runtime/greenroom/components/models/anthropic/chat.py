"""Claude, as a chat model."""

import importlib
import re
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

from greenroom.components.models.anthropic.request import cites, request_fields
from greenroom.components.models.anthropic.service import QUIRKS, SERVICE
from greenroom.components.models.base import ChatModel, ChatRequest
from greenroom.components.models.request_json import Schema, check_no_hosted_mcp, check_options, dump, strict_schema
from greenroom.components.models.transport.endpoint import ApiKey, Service, show_urls
from greenroom.components.models.transport.failures import RequestFailed
from greenroom.core.extras import needing_extra
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Chunk
from greenroom.schema.usage import Price

_RESERVED_OPTIONS = {
    "tools": "Use hosted_tools, or the agent's tools.",
    "system": "Use the agent's instruction.",
    "messages": "Each request carries the whole history.",
    "max_tokens": "Pass max_tokens itself.",
    "stream": "Replies are always streamed.",
}
# Claude 4.5 and later, under any cloud's name for it.
_SCHEMA_MODELS = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])(?!\d)")
_MOST_UNIONS = 16
_REFUSED_THINKING = re.compile(r"`(redacted_)?thinking`.* block")


class AnthropicChat(ChatModel):
    """Claude, through Anthropic's Messages API. It needs the `anthropic` extra. Other arguments are as for OpenAIChat.

    Args:
        base_url: Defaults to ANTHROPIC_BASE_URL, else Anthropic's.
        api_key: Defaults to ANTHROPIC_API_KEY, but only for the server that `base_url` defaults to.
        client: In place of those two, a function that makes an async client of the SDK, such as AsyncAnthropicBedrock.
        hosted_tools: Tools that Anthropic runs, as the API writes them.
        cache: How long Anthropic keeps a prompt for the next request to reuse. None turns caching off.
        max_tokens: The longest reply, thinking included.
        options: Other fields of the request body, such as `thinking`.
    """

    quirks = QUIRKS

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: ApiKey | None = None,
        client: Callable[[], Any] | None = None,
        headers: Mapping[str, str] | None = None,
        hosted_tools: Sequence[Mapping[str, Any]] = (),
        cache: Literal["5m", "1h"] | None = "5m",
        max_tokens: int = 16_000,
        options: Mapping[str, Any] | None = None,
        rate_limit: RateLimit | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
        price: Price | None = None,
    ) -> None:
        self._options = dict(options or {})
        check_options(self._options, _RESERVED_OPTIONS)
        if not all(isinstance(tool, Mapping) and tool.get("type") not in (None, "custom") for tool in hosted_tools):
            raise DefinitionError(
                'hosted_tools is a list such as [{"type": "web_search_20250305", "name": "web_search"}]. '
                "Functions go in the agent's tools."
            )
        check_no_hosted_mcp(self._options, *hosted_tools)
        if cache not in ("5m", "1h", None):
            raise DefinitionError('cache is "5m", "1h" or None.')
        if max_tokens is None:
            raise DefinitionError("Claude needs max_tokens. Leave it out for the default.")
        if client is not None and (not callable(client) or base_url is not None or api_key is not None):
            raise DefinitionError(
                "client is a function that makes the client, such as lambda: AsyncAnthropicBedrock(). "
                "Give the URL and the key to that client, not to AnthropicChat."
            )
        endpoints = (Service() if client else SERVICE).endpoints(base_url, api_key, headers)
        if any("?" in endpoint.url for endpoint in endpoints):
            raise DefinitionError("base_url cannot have a query. Pass a client that has default_query.")
        self.configure(
            model,
            endpoints,
            max_tokens=max_tokens,
            rate_limit=rate_limit,
            max_retries=max_retries,
            idle_timeout=idle_timeout,
            price=price,
        )
        self._client, self._cache, self._hosted_tools = client, cache, [dict(tool) for tool in hosted_tools]

    def __repr__(self) -> str:
        place = "client=..." if self._client else f"base_url={show_urls(self.endpoints)}"
        return f"AnthropicChat({self.name!r}, {place})"

    def request_settings(self) -> Mapping[str, Any]:
        return {"max_tokens": self.max_tokens, "hosted_tools": self._hosted_tools or None} | self._options

    def prepare(self) -> None:
        with needing_extra("anthropic"):
            importlib.import_module("greenroom.components.models.anthropic.client")

    def native_schema(self, schema: Schema, request: ChatRequest) -> Schema | None:
        is_taken = "tool_choice" in self._options or "format" in (self._options.get("output_config") or {})
        # Cited text cannot be held to a schema.
        may_cite = self._hosted_tools or any(map(cites, request.messages))
        if is_taken or may_cite or not _SCHEMA_MODELS.search(self.name):
            return None
        strict = strict_schema(schema)
        if strict is None or _is_recursive(strict) or dump(strict).count(b'"anyOf"') > _MOST_UNIONS:
            return None
        self.prepare()
        from anthropic import transform_schema

        # Bounds that Claude cannot enforce move to the descriptions. The answer is still checked against them.
        return transform_schema(strict)

    async def attempt(self, request: ChatRequest) -> AsyncGenerator[Chunk, None]:
        self.prepare()
        from greenroom.components.models.anthropic.client import Events, post, post_with, stream_reply

        options = {"model": self.name, "stream": True, "max_tokens": self.max_tokens} | self._options

        async def send(signed: bool) -> Events:
            body = dump(request_fields(request, options, self._hosted_tools, self._cache, signed=signed))
            endpoint = request.endpoint
            return await (post_with(self._client, endpoint.headers, body) if self._client else post(endpoint, body))

        try:
            events = await send(signed=True)
        except RequestFailed as failure:
            if failure.status != 400 or not _REFUSED_THINKING.search(failure.detail):
                raise
            # A signature also covers what the history cannot show to have changed, such as the hosted tools, or the
            # thinking before it was redacted. That must not end the session.
            events = await send(signed=False)
        async with aclosing(stream_reply(events)) as chunks:
            async for chunk in chunks:
                yield chunk


def _is_recursive(schema: Schema) -> bool:
    uses = {
        name: re.findall(r'"#/\$defs/([^"]+)"', dump(definition).decode())
        for name, definition in schema.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False
