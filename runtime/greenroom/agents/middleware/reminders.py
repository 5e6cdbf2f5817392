"""Telling a model what it cannot see for itself: that it is going in circles, or is about to be stopped.

A reminder ends one request and is not kept, so the history stays what was really said.
"""

from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

from greenroom.agents.middleware.base import AgentSetup, Middleware, ModelRequest
from greenroom.components.models.metering import expected_usage
from greenroom.components.models.step import calls_set_off
from greenroom.context import Context
from greenroom.core import clock
from greenroom.core.options import require_whole
from greenroom.limits.budget import Budget
from greenroom.schema.messages import Message

_LONGEST_CYCLE = 3
_LOOPING = (
    "[You have made the same calls to {tools} {times} times in a row, with the same results. Unless you are waiting "
    "for something to change, try another way, or stop and say what is in the way.]"
)
_WRAP_UP = (
    "[This run is about to reach a limit. Start no more work. Give your best answer now, from what you have, "
    "and say plainly what is unfinished or unchecked.]"
)


class NoticeLoops(Middleware):
    """Middleware that tells the model when the same calls have had the same results `repeats` times in a row."""

    def __init__(self, *, repeats: int = 3) -> None:
        require_whole("repeats of NoticeLoops", repeats, 2)
        self._repeats = repeats

    async def wrap_model(
        self, request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]], ctx: Context
    ) -> Message:
        for length in range(1, _LONGEST_CYCLE + 1):
            if _ends_in_cycles(request.messages, length, self._repeats):
                calls = (call for message in request.messages[-2 * length :] for call in message.tool_calls)
                tools = ", ".join(sorted({call.name for call in calls}))
                return await call_next(_reminded(request, _LOOPING.format(tools=tools, times=self._repeats)))
        return await call_next(request)


class WrapUp(Middleware):
    """Middleware that asks for the model's best answer once the limits leave room for only `calls` model calls."""

    # When an invocation last came to its model, and the longest that it has taken from one such time to the next.
    _asked_at: float | None = None
    _longest_round = 0.0

    def __init__(self, *, calls: int = 2) -> None:
        require_whole("calls of WrapUp", calls, 0)
        self._calls = calls

    def for_invocation(self, setup: AgentSetup) -> Self:
        return copy(self)

    async def wrap_model(
        self, request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]], ctx: Context
    ) -> Message:
        # Before any tool has run, there is nothing to answer from.
        is_working = any(each.role == "tool" for each in request.messages[-2:])
        is_late = self._is_late(ctx.frame.env.journal.deadline)
        if is_working and self._calls and (is_late or await _calls_left(request, ctx) <= self._calls):
            ctx.emit({"wrap_up": ctx.frame.agent})
            request = _reminded(request, _WRAP_UP)
        return await call_next(request)

    def _is_late(self, deadline: float | None) -> bool:
        now = clock.now()
        self._longest_round, self._asked_at = max(self._longest_round, now - (self._asked_at or now)), now
        return deadline is not None and deadline - now <= self._calls * self._longest_round


async def _calls_left(request: ModelRequest, ctx: Context) -> int:
    if not (journal := ctx.frame.env.journal).limited:
        return request.iterations_left
    most = expected_usage(request.model, [Message.system(request.instruction), *request.messages])
    latest = next((each.usage for each in reversed(request.messages) if each.usage), most)
    return await journal.request(Budget.calls_left, most.counts(), latest.counts(), request.iterations_left)


def _ends_in_cycles(messages: Sequence[Message], length: int, times: int) -> bool:
    """Whether the history ends in so many like cycles of `length` rounds. A round is a reply and its results."""
    cycle = 2 * length
    if len(messages) < cycle * times:
        return False
    return all(
        messages[at].role == ("tool" if at % 2 else "assistant") and _gist(messages[at]) == _gist(messages[at - cycle])
        for at in range(-1, -1 - cycle * (times - 1), -1)
    )


def _gist(message: Message) -> list[object]:
    """What was called, or what came of it, without the ids that differ each time."""
    if message.role == "tool":
        return [result.content for result in message.tool_results]
    return [(call.name, call.arguments) for call in message.tool_calls]


def _reminded(request: ModelRequest, text: str) -> ModelRequest:
    # A provider acts on an approval only while that ends the history.
    if calls_set_off(request.messages):
        return request
    return replace(request, messages=(*request.messages, Message.user(text)))
