"""A model behind any OpenAI-compatible Chat Completions endpoint."""

import importlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, get_args

from greenroom.components.models.base import ChatModel
from greenroom.components.models.chat.deltas import DeltaReader
from greenroom.components.models.chat.request import EchoReasoning, encode_request
from greenroom.components.models.limits.rate_limit import RateLimit
from greenroom.components.models.settings import check_settings
from greenroom.components.models.transport.balancing import Endpoints
from greenroom.components.models.transport.retries import RetryPolicy
from greenroom.components.models.transport.route import Route
from greenroom.schema.chunks import Chunk
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

_RESERVED_OPTIONS = {"tools": "Use the agent's tools.", "messages": "Each request carries the whole history."}


class OpenAIChat(ChatModel):
    """A model behind any OpenAI-compatible Chat Completions endpoint.

    Args:
        model: The server's name for the model.
        base_url: Defaults to OPENAI_BASE_URL, else OpenAI's. With a list of replicas, each run keeps to one.
        api_key: Defaults to OPENAI_API_KEY, but only for the server that `base_url` defaults to.
        headers: Added to each request.
        max_tokens: The longest reply, sent under the name that the server obeys.
        options: Other fields of the request body, such as `temperature`. None removes a field.
        rate_limit: Bounds on each endpoint, across all of a Runner's actors.
        max_retries: Further attempts after a failure that may pass.
        idle_timeout: Seconds to wait for the reply's next content. Keep-alives are not content.
        accept_unterminated: For a server that ends replies with neither a finish reason nor `[DONE]`.
        echo_reasoning: "auto" sends reasoning back in the field it came in, "always" also sends an empty
            `reasoning_content` for turns that had none, and "never" sends none.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        max_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        rate_limit: RateLimit | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
        accept_unterminated: bool = False,
        echo_reasoning: EchoReasoning = "auto",
    ) -> None:
        self._options = dict(options or {})
        check_settings(model, max_tokens, self._options, _RESERVED_OPTIONS)
        if echo_reasoning not in get_args(EchoReasoning):
            raise DefinitionError('echo_reasoning is "auto", "always" or "never".')
        self.name = model
        self._endpoints = Endpoints(base_url, api_key, headers, rate_limit)
        self.max_tokens = max_tokens
        self._policy = RetryPolicy(max_retries, idle_timeout)
        self._accept_unterminated = accept_unterminated
        self._echo_reasoning = echo_reasoning

    def __repr__(self) -> str:
        return f"OpenAIChat({self.name!r}, base_url={self._endpoints})"

    def prepare(self) -> None:
        importlib.import_module("greenroom.components.models.transport.streaming")

    def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        from greenroom.components.models.transport.streaming import stream_reply

        return stream_reply(
            lambda: Route(self.name, self._endpoints, self._policy, messages, self.max_tokens),
            "/chat/completions",
            lambda host: self._body(host, messages),
            lambda _: DeltaReader(),
            accept_unterminated=self._accept_unterminated,
        )

    def _body(self, host: str, messages: Sequence[Message]) -> bytes:
        # OpenAI's reasoning models refuse the old name, and other servers ignore the new one.
        is_openai = host.endswith(("api.openai.com", ".openai.azure.com"))
        options = {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_completion_tokens" if is_openai else "max_tokens": self.max_tokens,
            **self._options,
        }
        echo = self._echo_reasoning
        if echo == "auto" and host == "api.deepseek.com":
            echo = "always"
        return encode_request(options, messages, self.tools, echo)
