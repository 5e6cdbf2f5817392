"""Choosing a reply from the history alone, so that any copy of a script in any process agrees."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from greenroom.schema.errors import DefinitionError, ModelError
from greenroom.schema.messages import Block, Message, Reasoning, Text, ToolCall, ToolResult
from greenroom.schema.usage import Usage
from greenroom.testing.replies import Attempt, Attempts, Fault, Finish, Reply, Step, Wait

Decide = Callable[[list[Message]], Reply | Awaitable[Reply]]

_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True)
class Performance:
    """One attempt, ready to play: `steps` pairs each fragment with the index of its block."""

    steps: list[tuple[int, Block | Wait | Fault]]
    finish_reason: str
    usage: Usage


class Script:
    def __init__(self, replies: Sequence[Reply | Decide]) -> None:
        functions = [reply for reply in replies if callable(reply)]
        if functions and len(replies) > 1:
            raise DefinitionError("A script is either replies or one function of the messages, not a mix.")
        self._decide = functions[0] if functions else None
        self.replies = () if functions else cast(tuple[Reply, ...], tuple(replies))

    async def attempts(self, messages: Sequence[Message]) -> list[Performance]:
        reply = await self._choose(messages)
        attempts = reply.replies if isinstance(reply, Attempts) else (reply,)
        return [_rehearse(attempt, messages) for attempt in attempts]

    async def _choose(self, messages: Sequence[Message]) -> Reply:
        if self._decide:
            reply = self._decide(list(messages))
            return await reply if inspect.isawaitable(reply) else reply
        turn = turn_of(messages)
        if turn >= len(self.replies):
            raise ModelError(f"The script ran out: reply {turn + 1} was asked for, and it has {len(self.replies)}.")
        return self.replies[turn]


def turn_of(messages: Sequence[Message]) -> int:
    return sum(message.role == "assistant" for message in messages)


def _rehearse(attempt: Attempt, history: Sequence[Message]) -> Performance:
    given = attempt if isinstance(attempt, Message) else Message.assistant()
    finish_reason, calls = given.finish_reason, 0
    steps: list[tuple[int, Block | Wait | Fault]] = []
    index, previous = -1, ""
    for step in _steps(attempt):
        if isinstance(step, Finish):
            finish_reason = step.reason
            break
        if isinstance(step, str):
            step = Text(step)
        if isinstance(step, ToolCall):
            step = replace(step, id=step.id or f"call_{turn_of(history)}_{calls}")
            calls += 1
        if isinstance(step, Text | Reasoning):
            # Text on both sides of a Wait is one block, as it would be from a server.
            index += step.type != previous
            previous = step.type
            steps += [(index, word) for word in _words(step)]
        else:
            if isinstance(step, Block):
                index, previous = index + 1, step.type
            steps.append((index, step))
    usage = given.usage or Usage(
        input_tokens=sum(4 + sum(map(_length, message.content)) // 4 for message in history),
        output_tokens=sum(isinstance(step, Block) for _, step in steps),
    )
    return Performance(steps, finish_reason or ("tool_calls" if calls else "stop"), usage)


def _steps(attempt: Attempt) -> Iterator[Step]:
    if isinstance(attempt, Message):
        yield from attempt.content
    elif isinstance(attempt, Step):
        yield attempt
    elif isinstance(attempt, list | tuple):
        for step in attempt:
            yield from _steps(step)
    else:
        raise ModelError(f"The script gave {attempt!r}; a reply is a str, a call(...), or a list of them.")


def _words(block: Text | Reasoning) -> list[Text | Reasoning]:
    first, *rest = _WORD.findall(block.text) or [""]
    return [replace(block, text=first), *(type(block)(word) for word in rest)]


def _length(block: Block) -> int:
    if isinstance(block, Text | Reasoning | ToolResult):
        return len(block.text)
    return len(block.arguments) if isinstance(block, ToolCall) else 0
