"""What a script is written in. A reply is one step, or a list of steps that are played in order."""

import asyncio
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from greenroom.schema.messages import Block, Message, ToolCall


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A tool call. It gets its id, `call_<turn>_<position>`, when it is played."""
    return ToolCall("", tool, to_json(arguments).decode())


@dataclass(frozen=True)
class Wait:
    """Send nothing for so many seconds, or until the event is set. An event cannot be sent to an actor."""

    until: float | threading.Event

    async def elapse(self) -> None:
        if not isinstance(self.until, threading.Event):
            await asyncio.sleep(self.until)
            return
        # A thread blocked on the event could not be cancelled.
        while not self.until.is_set():
            await asyncio.sleep(0.002)


@dataclass(frozen=True)
class Finish:
    """End the reply with this finish reason, such as "length"."""

    reason: str


@dataclass(frozen=True)
class Drop:
    """Break the connection."""


@dataclass(frozen=True)
class Truncate:
    """End the response in good order, but with neither a finish reason nor an end marker."""


@dataclass(frozen=True)
class KeepAlive:
    """Send only comments, `every` so many seconds, until the client leaves."""

    every: float = 0.01


@dataclass(frozen=True)
class HttpError:
    """Answer with this status. After other steps, it is an error event inside the stream."""

    status: int
    message: str = "Scripted failure."
    retry_after: float | str | None = None


@dataclass(frozen=True)
class Raw:
    """Send these bytes as they are. If they come last, the server adds no ending of its own."""

    data: bytes


Fault = Drop | Truncate | KeepAlive | HttpError | Raw | Exception
Step = str | Block | Wait | Finish | Fault
Attempt = Step | Message | Sequence[Step]


class Attempts:
    """One turn's reply to the first request, to its first retry, and so on. The last one repeats."""

    def __init__(self, first: Attempt, *later: Attempt) -> None:
        self.replies = (first, *later)

    def __repr__(self) -> str:
        return f"Attempts{self.replies!r}"


Reply = Attempt | Attempts
