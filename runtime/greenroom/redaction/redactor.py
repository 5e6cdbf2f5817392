"""Passing the text inside any value through a tree's `screen` hooks, and leaving its structure alone."""

import json
import re
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any, TypeVar
from uuid import UUID

from pydantic_core import to_jsonable_python

from greenroom.schema.errors import DefinitionError, Failure
from greenroom.schema.messages import (
    Block,
    Chunk,
    File,
    IdentityCache,
    Media,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    join_chunks,
)

Part = TypeVar("Part", bound=Message | Block)
Rule = Callable[[str], str]
# A provider refuses these unless they come back as it sent them.
_OPAQUE = frozenset({"id", "call_id", "type", "signature", "thought_signature", "encrypted_content", "data"})
_TEXT_MEDIA = re.compile(r"text/|application/([^;]*[-+])?(json|jsonl|ndjson|xml|yaml|toml|csv|sql)\b", re.IGNORECASE)
# Text that could be the inside of a JSON string, and how many times over it may have been quoted.
_QUOTED = re.compile(r'(?:[^"\\\n]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+')
_MAX_QUOTING = 3


@dataclass(frozen=True, slots=True)
class Redactor:
    """False when it has no rules. A message that needs no change stays the same object."""

    rules: tuple[Rule, ...] = ()
    # A memo of `_changed`.
    _known: IdentityCache[Message, Message | None] | None = field(default=None, compare=False)

    def __bool__(self) -> bool:
        return bool(self.rules)

    def plus(self, rules: Sequence[Rule]) -> "Redactor":
        return Redactor((*self.rules, *(rule for rule in rules if rule not in self.rules)))

    def for_invocation(self, rules: Sequence[Rule]) -> "Redactor":
        """One with an agent's own rules too. It reads each message once, however often the model is sent that."""
        every = self.plus(rules)
        return Redactor(every.rules, IdentityCache(every._changed))

    def text(self, text: str) -> str:
        if not self.rules:
            return text
        # JSON's escapes would hide a match.
        if "\\" in text:
            text = self._inside_json(text) or text
        return self._redacted(text, _MAX_QUOTING)

    def _redacted(self, text: str, quotings: int) -> str:
        for rule in self.rules:
            if not isinstance(text := rule(text), str):
                raise DefinitionError(f"A screen hook must return text, not {type(text).__name__}.")

        def behind_escapes(match: re.Match[str]) -> str:
            if "\\" not in match[0]:
                return match[0]
            plain = json.loads(f'"{match[0]}"', strict=False)
            redacted = self._redacted(plain, quotings - 1)
            return match[0] if redacted == plain else json.dumps(redacted, ensure_ascii=False)[1:-1]

        return _QUOTED.sub(behind_escapes, text) if quotings and "\\" in text else text

    def data(self, data: Any) -> Any:
        """Plain data. A number, a time or a UUID whose text is changed becomes text."""
        if not self.rules:
            return data
        match data:
            case str():
                return self.text(data)
            case int() | float() if not isinstance(data, bool) and data % 1 == 0:
                digits = str(int(data))
                return data if (redacted := self.text(digits)) == digits else redacted
            case Decimal() | UUID() | date() | time() | timedelta():
                text = to_jsonable_python(data)
                return data if (redacted := self.text(text)) == text else redacted
            case PurePath():
                return type(data)(self.text(str(data)))
            case dict():
                # A copy keeps the kind of dict.
                (twin := copy(data)).clear()
                dict.update(twin, zip(self._keys(data), map(self.data, data.values()), strict=True))
                return twin
            case list():
                return [self.data(each) for each in data]
            case tuple():
                return tuple(map(self.data, data))
            case set() | frozenset():
                return type(data)(map(self.data, data))
        return data

    def messages(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not self.rules:
            return messages
        changes = self._known.map(messages) if self._known else map(self._changed, messages)
        return [changed or message for message, changed in zip(messages, changes, strict=True)]

    def message(self, message: Message) -> Message:
        return (self._known or self._changed)(message) or message

    def _changed(self, message: Message) -> Message | None:
        content, provider = tuple(map(self.block, message.content)), self._provider(message.provider)
        changed = _with(message, content=content, name=message.name and self.text(message.name), provider=provider)
        return None if changed is message else changed

    def failure(self, failure: Failure) -> Failure:
        try:
            return replace(failure, message=self.text(failure.message), traceback=self.text(failure.traceback))
        except Exception:
            return replace(failure, message="A screen hook refused the text of this error.", traceback="")

    async def reply(self, stream: AsyncGenerator[Chunk, None]) -> AsyncGenerator[Chunk, None]:
        """Content is held until the reply is whole, since no prefix is known to be outside every match."""
        held = []
        async with aclosing(stream):
            async for chunk in stream:
                held.append(chunk)
                yield Chunk((), chunk.finish_reason, chunk.usage, None, chunk.restart, chunk.details)
        whole = self.message(join_chunks(held))
        yield Chunk(tuple(enumerate(whole.content)), provider=whole.provider)

    def block(self, block: Block) -> Block:
        changes: dict[str, Any]
        match block:
            case ToolResult():
                return _with(block, content=tuple(map(self.block, block.content)))
            case Text() | Reasoning():
                changes = {"text": self.text(block.text)}
            case ToolCall():
                changes = {"arguments": self._inside_json(block.arguments) or self.text(block.arguments)}
            case Media():
                changes = self._media(block)
            case _:
                changes = {}
        return _with(block, **changes, provider=self._provider(block.provider))

    def _media(self, block: Media) -> dict[str, Any]:
        changes = {"name": self.data(block.name)} if isinstance(block, File) else {}
        if block.url and not block.url.startswith("data:"):
            changes["url"] = self.text(block.url)
        if block.data and _TEXT_MEDIA.match(block.media_type or ""):
            # Bytes that are not UTF-8 pass through unchanged.
            changes["data"] = self.text(block.data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return changes

    def _keys(self, data: dict[Any, Any]) -> list[Any]:
        """Keys that become alike are numbered, so that no entry is lost."""
        keys, taken, uses = [], set(data), Counter[str]()
        for original in data:
            key = redacted = self.data(original)
            while key != original and key in taken:
                uses[redacted] += 1
                key = f"{redacted} ({uses[redacted] + 1})"
            taken.add(key)
            keys.append(key)
        return keys

    def _inside_json(self, text: str) -> str | None:
        """None unless this is JSON that holds something to change."""
        data = None
        with suppress(ValueError, RecursionError):
            data = json.loads(text)
        return None if (redacted := self.data(data)) == data else json.dumps(redacted, ensure_ascii=False)

    def _provider(self, data: Any) -> Any:
        if data is None:
            return None
        if isinstance(data, dict):
            return {key: value if key in _OPAQUE else self._provider(value) for key, value in data.items()}
        if type(data) in (list, tuple):
            return type(data)(map(self._provider, data))
        return data if isinstance(data, int | float) else self.data(data)


def _with(old: Part, **changes: Any) -> Part:
    """Most text needs no change, and a copy is slow to make."""
    for name, value in changes.items():
        if getattr(old, name) != value:
            return replace(old, **changes)
    return old
