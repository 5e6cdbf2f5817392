"""Messages, as ordered content blocks.

A `provider` field holds whatever a model server wants back on the next turn. Greenroom stores it whole.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Discriminator

from greenroom.schema.errors import InvalidInput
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


def cached_by_identity(function: Callable[[Argument], Value]) -> Callable[[Argument], Value]:
    """Do the work once for each message or tool, which is slow to hash. A value must not refer to its argument."""
    entries: dict[int, tuple[Value, weakref.ref[Argument]]] = {}

    def lookup(argument: Argument) -> Value:
        key = id(argument)
        if (entry := entries.get(key)) is None:
            entry = entries[key] = function(argument), weakref.ref(argument, lambda _: entries.pop(key, None))
        return entry[0]

    return lookup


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
