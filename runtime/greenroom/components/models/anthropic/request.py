"""Writing a request to the Messages API, from a history that already fits its quirks."""

import base64
from collections.abc import Iterator, Sequence
from itertools import takewhile

from pydantic_core import from_json

from greenroom.components.models.anthropic.stream import ANTHROPIC, Json
from greenroom.components.models.base import ChatRequest
from greenroom.schema.messages import (
    Block,
    File,
    IdentityCache,
    Image,
    Media,
    Message,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)

_THINKING = ("thinking", "redacted_thinking")


def request_fields(
    request: ChatRequest, options: Json, hosted_tools: Sequence[Json], cache: str | None, *, signed: bool
) -> Json:
    """The request's body. `options` are its other fields. Earlier thinking is sent only if `signed`."""
    said = [message for message in request.messages if message.role != "system"]
    system = [block for message in request.messages if message.role == "system" for block in _content(message)]
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters} for tool in request.tools
    ]
    tools += hosted_tools
    turns = _turns(said, signed)
    if cache:
        mark = {"type": "ephemeral", "ttl": cache}
        # This mark serves the agent's other conversations too.
        tools, system = (tools, _marked(system, mark)) if system else (_marked(tools, mark), system)
        _mark_turns(turns, mark)
    fields = {"container": _container(said)} | options
    fields |= {"tools": tools or None, "system": system or None, "messages": turns}
    if not tools:
        fields["tool_choice"] = None
    if request.output_schema:
        output = {"type": "json_schema", "schema": request.output_schema}
        fields["output_config"] = (options.get("output_config") or {}) | {"format": output}
    if (options.get("thinking") or {}).get("type") == "enabled" and _began_without_thinking(turns):
        fields["thinking"] = None
    return {name: value for name, value in fields.items() if value is not None}


def _turns(said: Sequence[Message], signed: bool) -> list[Json]:
    unpaired = _unpaired(said)
    turns: list[Json] = []
    for message in said:
        role, blocks = "assistant" if message.role == "assistant" else "user", _content(message)
        if role == "assistant":
            blocks = [
                b for b in blocks if _server_call_id(b) not in unpaired and (signed or b["type"] not in _THINKING)
            ]
            while blocks and blocks[-1]["type"] == "thinking":  # The API refuses thinking that leads to nothing.
                blocks.pop()
        if turns and turns[-1]["role"] == role:
            blocks = turns.pop()["content"] + blocks
        if blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _mark_turns(turns: list[Json], mark: Json) -> None:
    """A mark finds earlier ones only 20 blocks back, so the end of the last request is marked as well as this one's."""
    for turn in [turn for turn in turns[-4:] if turn["role"] == "user"]:
        turn["content"] = _marked(turn["content"], mark)


def _marked(blocks: list[Json], mark: Json) -> list[Json]:
    return [*blocks[:-1], *({"cache_control": mark} | block for block in blocks[-1:])]


def _began_without_thinking(turns: list[Json]) -> bool:
    """With a thinking budget, the API refuses to go on with a tool loop whose first reply has no thinking."""
    first = None
    for turn in turns:
        kind = turn["content"][0]["type"]
        if turn["role"] == "assistant":
            first = first or kind
        elif kind != "tool_result":
            first = None
    return first not in (None, *_THINKING)


def _container(said: Sequence[Message]) -> str | None:
    """Where the server's code is running. Containers expire, so one from before the user last spoke is not used."""
    recent = takewhile(lambda message: message.role != "user", reversed(said))
    return next(filter(None, (_kept(message).get("container") for message in recent)), None)


def _server_call_id(block: Json) -> str | None:
    return block.get("id") if block["type"].endswith("_tool_use") else block.get("tool_use_id")


def _unpaired(said: Sequence[Message]) -> set[str]:
    """The server's own calls that have no result, and results that have no call. The API refuses both.

    A call in the last reply is still to run, unless the user has spoken since.
    """
    blocks = [block for message in said if message.role == "assistant" for block in _content(message)]
    calls = {block["id"] for block in blocks if block["type"].endswith("_tool_use")}
    results = {block["tool_use_id"] for block in blocks if "tool_use_id" in block}
    last = next(message for message in reversed(said) if message.role != "tool")
    return (calls ^ results) - {block.get("id") for block in _content(last)}


@IdentityCache
def _content(message: Message) -> list[Json]:
    return list(_blocks(message.content))


def _blocks(blocks: Sequence[Block]) -> Iterator[Json]:
    for block in blocks:
        match block:
            case Text() if block.text.strip():
                yield {"type": "text", "text": block.text} | _kept(block)
            case Reasoning() if _kept(block).get("signature"):
                yield _kept(block) | {"thinking": block.text}
            case Reasoning() if _kept(block).get("data"):
                yield _kept(block)
            case ProviderBlock() if _kept(block):
                yield _kept(block)
            case ToolCall():
                call = {"type": "tool_use", "id": block.id, "name": block.name, "input": from_json(block.arguments)}
                yield _kept(block) | call
            case ToolResult():
                result = {"tool_use_id": block.call_id, "content": list(_blocks(block.content))}
                yield {"type": "tool_result", **result, "is_error": block.is_error}
            case Image():
                yield {"type": "image", "source": _source(block)} | _kept(block)
            case File():
                title = {"title": block.name} if block.name else {}
                yield {"type": "document", "source": _source(block)} | title | _kept(block)


def _source(media: Media) -> Json:
    if media.data is None:
        return {"type": "url", "url": media.url}
    if media.media_type == "text/plain":
        return {"type": "text", "media_type": media.media_type, "data": media.data.decode(errors="replace")}
    return {"type": "base64", "media_type": media.media_type, "data": base64.b64encode(media.data).decode()}


def cites(message: Message) -> bool:
    """Whether the message has a document that asks for citations."""
    results = (block for result in message.tool_results for block in result.content)
    return any(isinstance(block, File) and "citations" in _kept(block) for block in (*message.content, *results))


def _kept(holder: Message | Text | Reasoning | ToolCall | Media | ProviderBlock) -> Json:
    kept: Json = (holder.provider or {}).get(ANTHROPIC) or {}
    return kept
