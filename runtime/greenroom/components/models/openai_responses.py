"""A model behind an OpenAI-compatible Responses endpoint."""

import importlib
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Any

from greenroom.components.models.base import ChatModel
from greenroom.components.models.limits.rate_limit import RateLimit
from greenroom.components.models.request_json import dump
from greenroom.components.models.responses.events import EventReader
from greenroom.components.models.responses.items import calls_set_off
from greenroom.components.models.responses.request import encode_request
from greenroom.components.models.settings import check_settings
from greenroom.components.models.transport.balancing import Endpoints
from greenroom.components.models.transport.endpoint import Endpoint, secrets_in_url
from greenroom.components.models.transport.retries import RetryPolicy
from greenroom.components.models.transport.route import Route
from greenroom.schema.chunks import Chunk
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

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
