"""A model behind any OpenAI-compatible Chat Completions endpoint, and the requests that it sends."""

import base64
import importlib
import json
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, get_args

from greenroom.components.models.base import ChatModel, ChatRequest
from greenroom.components.models.history import adapt_history, legal_name
from greenroom.components.models.openai.chat_stream import DeltaReader
from greenroom.components.models.openai.providers import OPENAI, Dialect, EchoReasoning, chat_dialect, dialect_named
from greenroom.components.models.request_json import (
    Schema,
    adapt_tools,
    check_options,
    dump,
    media_url,
    request_body,
    strict_schema,
)
from greenroom.components.models.transport.endpoint import ApiKey, Endpoint, show_urls
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import (
    Audio,
    Block,
    Chunk,
    Content,
    File,
    IdentityCache,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolSpec,
)
from greenroom.schema.usage import Price

# The keys under which a block keeps its settings for another API.
_OTHER_APIS = ("responses", "anthropic", "gemini")


class _Encoded(NamedTuple):
    """One message as the JSON that a request carries."""

    json: bytes
    has_reasoning_content: bool = False


def _history(request: ChatRequest, dialect: Dialect, echo: EchoReasoning) -> list[bytes]:
    encoded = _encoder(dialect, echo != "never").map(request.messages)
    if request.tools and (echo == "always" or any(item.has_reasoning_content for item in encoded)):
        # DeepSeek wants the field on every assistant turn, even one that had no reasoning.
        return [
            item.json[:-1] + b',"reasoning_content":""}'
            if message.role == "assistant" and not item.has_reasoning_content
            else item.json
            for message, item in zip(request.messages, encoded, strict=True)
        ]
    return [item.json for item in encoded]


@lru_cache(maxsize=64)
def _encoder(dialect: Dialect, reasoning: bool) -> IdentityCache[Message, _Encoded]:
    return IdentityCache(partial(_message, dialect=dialect, reasoning=reasoning))


def _message(message: Message, dialect: Dialect, reasoning: bool) -> _Encoded:
    if message.role == "tool":
        results = [
            {"role": "tool", "tool_call_id": each.call_id, "content": each.text} for each in message.tool_results
        ]
        return _Encoded(b",".join(map(dump, results)))
    if message.role == "assistant":
        sent = _assistant(message, reasoning)
        if dialect.missing_signature and "tool_calls" in sent:
            unsigned = {"google": {"thought_signature": dialect.missing_signature}}
            sent["tool_calls"][0].setdefault("extra_content", unsigned)
    else:
        sent = {"role": message.role, "content": _content(message.content, dialect)}
        if message.name and dialect.optional_fields:
            sent["name"] = legal_name(message.name, dialect)
    return _Encoded(dump(sent), "reasoning_content" in sent)


def _assistant(message: Message, reasoning: bool) -> dict[str, Any]:
    provider = message.provider or {}
    sent: dict[str, Any] = {"role": "assistant", "content": message.text}
    if "extra_content" in provider:
        sent["extra_content"] = provider["extra_content"]
    if reasoning:
        if "reasoning_details" in provider:
            sent["reasoning_details"] = provider["reasoning_details"]
        for block in message.content:
            if isinstance(block, Reasoning):
                field = (block.provider or {}).get("field")
                if field == "think":
                    sent["content"] = f"<think>{block.text}</think>{sent['content']}"
                elif field in ("reasoning", "reasoning_content"):
                    sent[field] = sent.get(field, "") + block.text
    if calls := message.tool_calls:
        sent["tool_calls"] = [_call(call) for call in calls]
        if not sent["content"].strip():
            sent["content"] = None
    return sent


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return (call.provider or {}) | {"id": call.id, "type": "function", "function": function}


def _content(blocks: Sequence[Block], dialect: Dialect) -> str | list[dict[str, Any]]:
    if not dialect.media or (len(blocks) == 1 and isinstance(blocks[0], Text) and not blocks[0].provider):
        return "\n".join(block.text for block in blocks if isinstance(block, Text))
    return [_part(block, dialect) for block in blocks if isinstance(block, Content)]


def _part(block: Content, dialect: Dialect) -> dict[str, Any]:
    fields = {
        key: value for key, value in (block.provider or {}).items() if dialect.part_fields and key not in _OTHER_APIS
    }
    match block:
        case Text():
            return {"type": "text", "text": block.text} | fields
        case Image():
            kind, value = "image_url", {"url": media_url(block)}
        case Audio():
            encoding = "wav" if "wav" in (block.media_type or "") else "mp3"
            kind, value = "input_audio", {"data": base64.b64encode(block.data or b"").decode(), "format": encoding}
        case File():
            kind, value = "file", {"filename": block.name or "file", "file_data": media_url(block)}
    return {"type": kind, kind: value | fields}


@IdentityCache
def _tool(spec: ToolSpec) -> bytes:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return dump({"type": "function", "function": function})


def chat_json(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> tuple[list[Any], list[Any]]:
    """Messages and tools as they are sent to a compatible server with no quirks of its own."""
    dialect = chat_dialect(None, "")
    # The server that wrote the replies gets back their reasoning.
    origins = ((message.provider or {}).get(dialect.name) or {} for message in reversed(messages))
    host = next((origin["host"] for origin in origins if "host" in origin), "")
    offered = adapt_tools(tools, dialect)
    request = ChatRequest(Endpoint(), adapt_history(messages, offered, dialect, host).messages, offered)
    history = b",".join(_history(request, dialect, dialect.echo_reasoning))
    return json.loads(b"[%b]" % history), [json.loads(_tool(spec)) for spec in offered]


_RESERVED_OPTIONS = {"tools": "Use the agent's tools.", "messages": "Each request carries the whole history."}


class OpenAIChat(ChatModel):
    """A model behind any OpenAI-compatible Chat Completions endpoint.

    Args:
        model: The server's name for the model.
        base_url: Defaults to OPENAI_BASE_URL, else OpenAI's. With a list of replicas, each run keeps to one.
        api_key: Defaults to OPENAI_API_KEY, but only for the server that `base_url` defaults to.
            A function, which may be async, is asked for the key before each attempt.
        provider: Whose rules the server follows, if its host does not tell. That provider's URL and variables become
            the defaults.
        headers: Added to each request.
        max_tokens: The longest reply, sent under the name that the server obeys.
        options: Other fields of the request body, such as `temperature`. None removes a field.
        rate_limit: Bounds on each endpoint, across all of a Runner's actors.
        max_retries: Further attempts after a failure that may pass.
        idle_timeout: Seconds to wait for the reply's next content. Keep-alives are not content.
        price: The rates to use if the server reports no cost and genai-prices does not list the model.
        accept_unterminated: For a server that ends replies with neither a finish reason nor `[DONE]`.
        echo_reasoning: "auto" sends reasoning back in the field it came in, "always" also sends an empty
            `reasoning_content` for turns that had none, and "never" sends none.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: ApiKey | None = None,
        provider: str | None = None,
        headers: Mapping[str, str] | None = None,
        max_tokens: int | None = None,
        options: Mapping[str, Any] | None = None,
        rate_limit: RateLimit | None = None,
        max_retries: int = 3,
        idle_timeout: float = 300.0,
        price: Price | None = None,
        accept_unterminated: bool = False,
        echo_reasoning: EchoReasoning = "auto",
    ) -> None:
        self._options = dict(options or {})
        check_options(self._options, _RESERVED_OPTIONS)
        if echo_reasoning not in get_args(EchoReasoning):
            raise DefinitionError('echo_reasoning is "auto", "always" or "never".')
        endpoints = (dialect_named(provider).service if provider else OPENAI).endpoints(base_url, api_key, headers)
        self.configure(
            model,
            endpoints,
            max_tokens=max_tokens,
            rate_limit=rate_limit,
            max_retries=max_retries,
            idle_timeout=idle_timeout,
            price=price,
        )
        self._provider = provider
        self._accept_unterminated = accept_unterminated
        self._echo_reasoning = echo_reasoning

    def __repr__(self) -> str:
        return f"OpenAIChat({self.name!r}, base_url={show_urls(self.endpoints)})"

    def prepare(self) -> None:
        importlib.import_module("greenroom.components.models.openai.client")

    def request_settings(self) -> Mapping[str, Any]:
        return {"max_tokens": self.max_tokens} | self._options

    def quirks_at(self, endpoint: Endpoint) -> Dialect:
        return chat_dialect(self._provider, endpoint.host)

    def native_schema(self, schema: Schema, request: ChatRequest) -> Schema | None:
        able = re.fullmatch(self.quirks_at(request.endpoint).schema_models, self.name)
        return strict_schema(schema) if able and not self._options.keys() & {"response_format", "tool_choice"} else None

    def attempt(self, request: ChatRequest) -> AsyncGenerator[Chunk, None]:
        from greenroom.components.models.openai.client import stream_reply

        return stream_reply(
            request.endpoint,
            "chat/completions",
            self._body(request),
            DeltaReader(),
            idle_timeout=self.idle_timeout,
            accept_unterminated=self._accept_unterminated,
        )

    def _body(self, request: ChatRequest) -> bytes:
        dialect = self.quirks_at(request.endpoint)
        options: dict[str, Any] = {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True} if dialect.optional_fields else None,
            dialect.max_tokens_field: self.max_tokens,
        }
        if request.output_schema:
            schema = {"name": "answer", "schema": request.output_schema, "strict": True}
            options["response_format"] = {"type": "json_schema", "json_schema": schema}
        echo = dialect.echo_reasoning if self._echo_reasoning == "auto" else self._echo_reasoning
        history = _history(request, dialect, echo)
        return request_body(options | self._options, b"messages", history, _tool.map(request.tools))
