"""A model behind any OpenAI-compatible Chat Completions endpoint, and the requests that it sends."""

import base64
import importlib
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from greenroom.components.models.base import ChatModel
from greenroom.components.models.openai.chat_stream import DeltaReader
from greenroom.components.models.openai.request_json import (
    cached_by_identity,
    check_settings,
    dump,
    media_url,
    request_body,
    valid_arguments,
    valid_name,
)
from greenroom.components.models.openai.responses_items import RESPONSES
from greenroom.components.models.transport.balancing import Endpoints
from greenroom.components.models.transport.retries import RetryPolicy
from greenroom.components.models.transport.route import Route
from greenroom.limits.rate_limit import RateLimit
from greenroom.schema.chunks import Chunk
from greenroom.schema.errors import DefinitionError, ModelError
from greenroom.schema.messages import (
    Audio,
    Block,
    Content,
    File,
    Image,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolSpec,
)

EchoReasoning = Literal["auto", "always", "never"]


class _Encoded(NamedTuple):
    """One message as the JSON that a request carries."""

    json: bytes
    has_reasoning_content: bool = False


def encode_request(
    options: Mapping[str, Any], messages: Sequence[Message], tools: Sequence[ToolSpec], echo: EchoReasoning
) -> bytes:
    """`options` are the body's other fields; one that is None is left out."""
    return request_body(options, b"messages", _history(messages, bool(tools), echo), [*map(_tool, tools)])


def _history(messages: Sequence[Message], has_tools: bool, echo: EchoReasoning) -> list[bytes]:
    encode = _without_reasoning if echo == "never" else _with_reasoning
    # Many chat templates accept one system message only, and only first.
    system = [message for message in messages if message.role == "system"]
    turns = [message for message in messages if message.role != "system"]
    if len(system) > 1:
        system = [Message.system("\n\n".join(message.text for message in system))]
    ordered = system + turns
    encoded = [encode(message) for message in ordered]
    if has_tools and (echo == "always" or any(item.has_reasoning_content for item in encoded)):
        # DeepSeek wants the field on every assistant turn, even one that had no reasoning.
        return [
            item.json[:-1] + b',"reasoning_content":""}'
            if message.role == "assistant" and not item.has_reasoning_content
            else item.json
            for message, item in zip(ordered, encoded, strict=True)
        ]
    return [item.json for item in encoded if item.json]


def _message(message: Message, reasoning: bool) -> _Encoded:
    if message.role == "tool":
        return _Encoded(b",".join(map(dump, _results(message))))
    if message.role == "assistant":
        sent = _assistant(message, reasoning)
    else:
        sent = {"role": message.role, "content": _content(message.content)}
        if message.name:
            sent["name"] = valid_name(message.name)
    return _Encoded(dump(sent), "reasoning_content" in sent)


_with_reasoning = cached_by_identity(partial(_message, reasoning=True))
_without_reasoning = cached_by_identity(partial(_message, reasoning=False))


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
    function = {"name": valid_name(call.name), "arguments": valid_arguments(call)}
    extras = {key: value for key, value in (call.provider or {}).items() if key != RESPONSES}
    return extras | {"id": call.id, "type": "function", "function": function}


def _results(message: Message) -> list[dict[str, Any]]:
    sent: list[dict[str, Any]] = []
    attached: list[Content] = []
    for result in message.tool_results:
        text = result.text
        # A tool message can hold only text, so media follows in a user message.
        if media := [block for block in result.content if not isinstance(block, Text)]:
            attached += Text(f"From the tool call {result.call_id}:"), *media
            text = text or "See the next message."
        sent.append({"role": "tool", "tool_call_id": result.call_id, "content": text})
    return [*sent, {"role": "user", "content": _content(attached)}] if attached else sent


def _content(blocks: Sequence[Block]) -> str | list[dict[str, Any]]:
    if len(blocks) == 1 and isinstance(blocks[0], Text) and not blocks[0].provider:
        return blocks[0].text
    return [_part(block) for block in blocks] or ""


def _part(block: Block) -> dict[str, Any]:
    match block:
        case Text():
            return {"type": "text", "text": block.text} | (block.provider or {})
        case Image():
            kind, value = "image_url", {"url": media_url(block, "image/png")}
        case Audio(data=bytes(data)):
            encoding = "mp3" if block.media_type == "audio/mpeg" else (block.media_type or "wav").split("/")[-1]
            kind, value = "input_audio", {"data": base64.b64encode(data).decode(), "format": encoding}
        case File():
            kind, value = (
                "file",
                {"filename": block.name or "file", "file_data": media_url(block, "application/pdf")},
            )
        case Audio():
            raise ModelError("Chat Completions takes audio only inline: give the Audio block its data.")
        case _:
            raise ModelError(f"Chat Completions cannot send a {block.type} block in a user or system message.")
    return {"type": kind, kind: value | (block.provider or {})}


@cached_by_identity
def _tool(spec: ToolSpec) -> bytes:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return dump({"type": "function", "function": function})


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
