"""Writing a history as the Messages API takes it.

Claude signs its thinking together with everything before it, and refuses the signature after any of that has
changed. So each reply stores a digest of the prompt that it answered, and its thinking goes back only while the digest
still holds. An edit costs the thinking after it, once. From there on the prompt only grows again, so it stays cached.
"""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from operator import itemgetter
from typing import NamedTuple

from greenroom.components.models.anthropic.stream import ANTHROPIC, Json
from greenroom.components.models.openai.request_json import cached_by_identity, dump, valid_arguments, valid_name
from greenroom.schema.messages import (
    Block,
    File,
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


class _Content(NamedTuple):
    """The blocks of one message, and their digest."""

    blocks: list[Json]
    digest: bytes

    @classmethod
    def of(cls, blocks: list[Json]) -> "_Content":
        while blocks and blocks[-1]["type"] == "thinking":  # The API refuses thinking that leads to nothing.
            blocks.pop()
        return cls(blocks, hashlib.sha256(dump(blocks)).digest())


class Prompt:
    """The tools, system prompt and messages of a request. `fixed` is whatever else its signatures depend on."""

    def __init__(self, messages: Sequence[Message], tools: list[Json], fixed: object) -> None:
        self._tools = tools
        self._system = [block for message in messages if message.role == "system" for block in _content(message).blocks]
        self._turns: list[Json] = []
        self._hash = hashlib.sha256(dump([fixed, tools, self._system]))
        said = [message for message in messages if message.role != "system"]
        # The replies since the user last spoke.
        self._in_progress = [*takewhile(lambda message: message.role != "user", reversed(said))][::-1]
        unpaired = _unpaired(said)
        for message in said:
            content = _content(message)
            if message.role == "assistant":
                content = self._sendable(message, content, unpaired)
            if content.blocks:
                role = "assistant" if message.role == "assistant" else "user"
                self._turns.append({"role": role, "content": content.blocks})
                self._hash.update(content.digest)

    def digest_with(self, reply: Message) -> str:
        """What a reply to this prompt stores."""
        return hashlib.sha256(self._hash.digest() + _content(reply).digest).hexdigest()[:32]

    def fields(self, options: Json, cache: str | None, paused: Message | None) -> Json:
        """The request's body. `paused` is as much of the reply as there is."""
        tools, system, turns = self._tools, self._system, list(self._turns)
        if cache:
            mark = {"type": "ephemeral", "ttl": cache}
            # The first mark serves other conversations too. A mark finds earlier ones only 20 blocks back, so the
            # end of the last request is marked as well as the end of this one.
            tools, system = (tools, _marked(system, mark)) if system else (_marked(tools, mark), system)
            replies = [position for position, turn in enumerate(turns) if turn["role"] == "assistant"]
            for position in {len(turns) - 1, *(reply - 1 for reply in replies[-1:])}:
                if position >= 0 and turns[position]["role"] == "user":
                    turns[position] = {"role": "user", "content": _marked(turns[position]["content"], mark)}
        if paused:
            turns.append({"role": "assistant", "content": _content(paused).blocks})
        replies_so_far = [*self._in_progress, *([paused] if paused else [])]
        containers = [kept["container"] for reply in replies_so_far if "container" in (kept := _kept(reply))]
        body = {"container": containers[-1] if containers else None} | options
        body |= {"tools": tools or None, "system": system or None, "messages": turns}
        if not tools:
            body["tool_choice"] = None
        if (options.get("thinking") or {}).get("type") == "enabled" and _began_without_thinking(turns):
            body["thinking"] = None
        return {name: value for name, value in body.items() if value is not None}

    def _sendable(self, reply: Message, content: _Content, unpaired: set[str]) -> _Content:
        blocks = [block for block in content.blocks if _server_call_id(block) not in unpaired]
        if len(blocks) < len(content.blocks) or _kept(reply).get("digest") != self.digest_with(reply):
            blocks = [block for block in blocks if block["type"] not in _THINKING]
        return content if len(blocks) == len(content.blocks) else _Content.of(blocks)


def _marked(blocks: list[Json], mark: Json) -> list[Json]:
    return [*blocks[:-1], *({"cache_control": mark} | block for block in blocks[-1:])]


def _began_without_thinking(turns: list[Json]) -> bool:
    """With a thinking budget, the API refuses to go on with a tool loop whose first reply has no thinking."""
    first = None
    for role, neighbours in groupby(turns, itemgetter("role")):
        kind = next(neighbours)["content"][0]["type"]
        if role == "assistant":
            first = first or kind
        elif kind != "tool_result":
            first = None
    return first not in (None, *_THINKING)


def _server_call_id(block: Json) -> str | None:
    return block.get("id") if block["type"].endswith("_tool_use") else block.get("tool_use_id")


def _unpaired(said: Sequence[Message]) -> set[str]:
    """The server's own calls that have no result, and results that have no call. The API refuses both.

    A call that was made beside the agent's tools is still to run, if only their results follow it.
    """
    blocks = [block for message in said if message.role == "assistant" for block in _content(message).blocks]
    calls = {block["id"] for block in blocks if block["type"].endswith("_tool_use")}
    results = {block["tool_use_id"] for block in blocks if "tool_use_id" in block}
    waiting = _content(said[-2]).blocks if len(said) > 1 and said[-1].role == "tool" else []
    return (calls ^ results) - {block.get("id") for block in waiting}


@cached_by_identity
def _content(message: Message) -> _Content:
    return _Content.of(list(_blocks(message.content)))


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
                call = {"id": block.id, "name": valid_name(block.name), "input": json.loads(valid_arguments(block))}
                yield _kept(block) | {"type": "tool_use"} | call
            case ToolResult():
                content = list(_blocks(block.content)) or "(no output)"
                yield {"type": "tool_result", "tool_use_id": block.call_id, "content": content, "is_error": block.is_error}
            case Image():
                yield {"type": "image", "source": _source(block, "image/png")} | _kept(block)
            case File():
                title = {"title": block.name} if block.name else {}
                yield {"type": "document", "source": _source(block, "application/pdf")} | title | _kept(block)


def _source(media: Media, default_type: str) -> Json:
    if media.url and media.url.startswith("data:"):
        head, _, data = media.url.removeprefix("data:").partition(",")
        return {"type": "base64", "media_type": head.partition(";")[0], "data": data}
    if media.url:
        return {"type": "url", "url": media.url}
    data = base64.b64encode(media.data or b"").decode()
    return {"type": "base64", "media_type": media.media_type or default_type, "data": data}


def _kept(holder: Message | Text | Reasoning | ToolCall | Media | ProviderBlock) -> Json:
    kept: Json = (holder.provider or {}).get(ANTHROPIC) or {}
    return kept
