"""Fragments of a streamed message, and how they join."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from greenroom.schema.errors import ModelError
from greenroom.schema.messages import Audio, Block, Message, Reasoning, Text, ToolCall
from greenroom.schema.usage import Usage


@dataclass(frozen=True, slots=True)
class ReplyDetails:
    """What a provider says about a whole reply. It is recorded with the request, and is no part of the message."""

    served_model: str | None = None
    logprobs: list[float] | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """A fragment of an assistant message.

    `parts` pairs each block fragment with the index of the block that it extends, or with None for a
    block that stands alone. `restart` voids the content of all earlier chunks: the call is being retried.
    """

    parts: tuple[tuple[int | None, Block], ...] = ()
    finish_reason: str | None = None
    usage: Usage | None = None
    provider: dict[str, Any] | None = None
    restart: bool = False
    details: ReplyDetails | None = None

    @property
    def text(self) -> str:
        return "".join(block.text for _, block in self.parts if isinstance(block, Text))


def join_chunks(chunks: Iterable[Chunk]) -> Message:
    """Join a reply, or as much of one as arrived. Blocks that stand alone come first, then the rest by index.

    Content is that of the last attempt, while usage covers them all. Fragments that contradict each other
    raise ModelError.
    """
    spent: list[Usage] = []
    attempt: list[Chunk] = []
    for chunk in chunks:
        if chunk.restart:
            spent.append(attempt_usage(attempt))
            attempt = []
        if not chunk.restart or chunk != _RESTART:
            attempt.append(chunk)
    return Message(
        "assistant",
        tuple(_with_usable_calls(_join_blocks(attempt))),
        finish_reason=next((chunk.finish_reason for chunk in reversed(attempt) if chunk.finish_reason), None),
        usage=sum(spent, attempt_usage(attempt)),
        provider=_merge_providers(attempt),
    )


def last_attempt(chunks: Sequence[Chunk]) -> list[Chunk]:
    start = next((position for position in reversed(range(len(chunks))) if chunks[position].restart), 0)
    return [chunk for chunk in chunks[start:] if not chunk.restart or chunk != _RESTART]


def attempt_usage(attempt: Sequence[Chunk]) -> Usage:
    if not attempt:
        return Usage()
    return Usage.highest([_ONE_CALL, *(chunk.usage for chunk in attempt if chunk.usage)])


_ONE_CALL, _RESTART = Usage(model_calls=1), Chunk(restart=True)


def _join_blocks(attempt: list[Chunk]) -> list[Block]:
    alone: list[Block] = []
    indexed: defaultdict[int, list[Block]] = defaultdict(list)
    for chunk in attempt:
        for index, block in chunk.parts:
            (alone if index is None else indexed[index]).append(block)
    return alone + [_fuse(indexed[index]) for index in sorted(indexed)]


def _fuse(fragments: list[Block]) -> Block:
    first = fragments[0]
    if len(fragments) == 1:
        return first
    _agreed("type", (fragment.type for fragment in fragments))
    match first:
        case Text() | Reasoning():
            texts = cast(list[Text | Reasoning], fragments)
            return type(first)("".join([part.text for part in texts]), _merge_providers(texts))
        case ToolCall():
            calls = cast(list[ToolCall], fragments)
            return ToolCall(
                _agreed("id", (part.id for part in calls)),
                _agreed("name", (part.name for part in calls)),
                "".join([part.arguments for part in calls]),
                _merge_providers(calls),
            )
        case Audio(url=None):
            clips = cast(list[Audio], fragments)
            return Audio(
                data=b"".join([part.data or b"" for part in clips]),
                media_type=_agreed("media type", (part.media_type for part in clips)) or None,
                provider=_merge_providers(clips),
            )
    raise ModelError(f"Several {first.type} blocks share one index; give each its own, or None.")


def _agreed(what: str, values: Iterable[str | None]) -> str:
    distinct = {value for value in values if value}
    if len(distinct) > 1:
        raise ModelError(f"Fragments of one block disagree on its {what}: {', '.join(sorted(distinct))}.")
    return distinct.pop() if distinct else ""


def _merge_providers(sources: Iterable[Chunk | Text | Reasoning | ToolCall | Audio]) -> dict[str, Any] | None:
    merged: dict[str, Any] = {}
    for source in sources:
        if source.provider:
            _merge_into(merged, source.provider)
    return merged or None


def _merge_into(merged: dict[str, Any], later: dict[str, Any]) -> None:
    """Maps recurse and lists grow. Anything else, such as a signature, is whole, so the last one wins."""
    for key, value in later.items():
        if isinstance(value, dict):
            if not isinstance(merged.get(key), dict):
                merged[key] = {}
            _merge_into(merged[key], value)
        elif isinstance(value, list):
            if not isinstance(merged.get(key), list):
                merged[key] = []
            merged[key] += value
        elif value is not None or key not in merged:
            merged[key] = value


def _with_usable_calls(blocks: list[Block]) -> Iterator[Block]:
    """Results pair with calls by id, and some servers leave ids out or repeat them."""
    taken = {""}
    for block in blocks:
        if isinstance(block, ToolCall):
            if block.id in taken:
                block = replace(block, id=f"call_{secrets.token_hex(12)}")
            if not block.arguments.strip():
                block = replace(block, arguments="{}")
            taken.add(block.id)
        yield block
