"""Messages, as ordered content blocks, and the chunks in which they are streamed.

A `provider` field holds whatever a model server wants back on the next turn. Greenroom stores it whole.
"""

import secrets
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, Generic, Literal, Self, TypeVar, cast

from pydantic import BaseModel, Discriminator

from greenroom.schema.errors import InvalidInput, ModelError
from greenroom.schema.usage import Usage

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    provider: dict[str, Any] | None = None
    type: Literal["text"] = field(default="text", repr=False)


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str
    provider: dict[str, Any] | None = None
    type: Literal["reasoning"] = field(default="reasoning", repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Media:
    """Content given by `url`, or inline as `data` with its `media_type`."""

    url: str | None = None
    data: bytes | None = field(default=None, repr=False)
    media_type: str | None = None
    provider: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Image(Media):
    type: Literal["image"] = field(default="image", repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class Audio(Media):
    type: Literal["audio"] = field(default="audio", repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class File(Media):
    name: str | None = None
    type: Literal["file"] = field(default="file", repr=False)


Content = Text | Image | Audio | File


@dataclass(frozen=True, slots=True)
class ToolCall:
    """`arguments` is the JSON text as the model wrote it, which may be malformed."""

    id: str
    name: str
    arguments: str
    provider: dict[str, Any] | None = None
    type: Literal["tool_call"] = field(default="tool_call", repr=False)


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The answer to a call. If a person edited the call, `approval` says so, and the last block tells the model."""

    call_id: str
    name: str
    content: tuple[Annotated[Content, Discriminator("type")], ...]
    is_error: bool = False
    type: Literal["tool_result"] = field(default="tool_result", repr=False)
    approval: Literal["approved", "edited"] | None = field(default=None, repr=False, compare=False, kw_only=True)

    @classmethod
    def error(cls, call: ToolCall, text: str) -> Self:
        return cls(call.id, call.name, (Text(text),), is_error=True)

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, Text))


@dataclass(frozen=True, slots=True)
class ProviderBlock:
    """An item that only its provider understands, such as a tool call made on the server."""

    kind: str
    provider: dict[str, Any]
    type: Literal["provider"] = field(default="provider", repr=False)


Block = Content | Reasoning | ToolCall | ToolResult | ProviderBlock


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Message:
    role: Role
    content: tuple[Annotated[Block, Discriminator("type")], ...]
    _: KW_ONLY
    name: str | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    provider: dict[str, Any] | None = None

    @classmethod
    def system(cls, text: str) -> Self:
        return cls("system", (Text(text),))

    @classmethod
    def user(cls, *content: str | Content) -> Self:
        return cls("user", tuple(Text(part) if isinstance(part, str) else part for part in content))

    @classmethod
    def assistant(cls, *content: str | Block) -> Self:
        return cls("assistant", tuple(Text(part) if isinstance(part, str) else part for part in content))

    @classmethod
    def tool(cls, *results: ToolResult) -> Self:
        """The results of one assistant message's calls, in call order."""
        return cls("tool", results)

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, Text))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResult]:
        return [block for block in self.content if isinstance(block, ToolResult)]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class ToolSpec:
    """What a model is told about a tool. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


Argument = TypeVar("Argument", Message, ToolSpec)
Value = TypeVar("Value")


class IdentityCache(Generic[Argument, Value]):
    """A function that works once for each message or tool, which is slow to hash. No value may refer to its key."""

    def __init__(self, function: Callable[[Argument], Value]) -> None:
        self._function: Callable[[Argument], Value] = function
        self._entries: dict[int, tuple[Value, weakref.ref[Argument]]] = {}

    def __call__(self, argument: Argument) -> Value:
        entries, key = self._entries, id(argument)
        if (entry := entries.get(key)) is None:
            entry = entries[key] = self._function(argument), weakref.ref(argument, lambda _: entries.pop(key, None))
        return entry[0]

    def map(self, arguments: Iterable[Argument]) -> list[Value]:
        """For a history, nearly all of which is known, at less than a call each."""
        find = self._entries.get
        return [entry[0] if (entry := find(id(each))) else self(each) for each in arguments]


def as_messages(input: object) -> list[Message]:
    if isinstance(input, str):
        return [Message.user(input)]
    if isinstance(input, Message):
        return [input]
    if isinstance(input, BaseModel):
        return [Message.user(input.model_dump_json())]
    if isinstance(input, Sequence) and input and all(isinstance(each, Message) for each in input):
        return list(input)
    if isinstance(input, list) and input and isinstance(input[0], dict):
        raise InvalidInput('Write Message.user("...") and Message.assistant("...") in place of role dicts.')
    raise InvalidInput(
        f"Give text, a Message, a list of Messages or a pydantic model, not this {type(input).__name__}."
    )


def estimate_tokens(messages: Iterable[Message]) -> int:
    """A rough count, at four characters a token."""
    characters = 0
    for message in messages:
        for block in message.content:
            if isinstance(block, ToolCall):
                characters += len(block.name) + len(block.arguments)
            elif isinstance(block, Text | Reasoning | ToolResult):
                characters += len(block.text)
    return characters // 4 + 1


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
