"""A tool's calls inside one step, whose hooks may pause after the tool has had its effect."""

from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any

from greenroom.core.addresses import segment
from greenroom.core.codec import TOOL_RESULT, pack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import failure_data, failure_in
from greenroom.schema.errors import Failure
from greenroom.schema.messages import ToolResult


class HookedCalls:
    """Their outcomes are stored only if a hook pauses. When it restarts, it gets them without a second call."""

    def __init__(self, call: Callable[[], Awaitable[ToolResult]], frame: Frame) -> None:
        self._call, self._frame, self._numbers = call, frame, count(1)
        self._made: list[tuple[Frame, ToolResult | Exception, Any]] = []
        self._unfinished = 0

    async def make(self) -> ToolResult:
        scope, place = self._frame.scope, self._frame.at(segment("call:outcome", next(self._numbers)))
        if record := scope.latest.get(place.address):
            body = record.read()
            scope.skip_to(body["position"])
            if failure := failure_in(body):
                raise failure.exception()
            scope.returned = True
            return TOOL_RESULT.load(body["value"])
        self._unfinished += 1
        outcome: ToolResult | Exception
        try:
            outcome = await self._call()
        except Exception as error:
            outcome = error
        # A tool that has paused restarts from its top, even if it caught the pause.
        if not scope.pauses:
            self._unfinished -= 1
            self._made.append((place, outcome, scope.position()))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def keep_if_paused(self) -> None:
        journal = self._frame.env.journal
        if journal and self._frame.scope.pauses and not self._unfinished:
            for place, outcome, position in self._made:
                journal.append(place.record("decision", "done", self._body(outcome, position)))

    def _body(self, outcome: ToolResult | Exception, position: Any) -> bytes:
        redactor = self._frame.env.redactor
        if isinstance(outcome, ToolResult):
            try:
                return pack({"position": position, "value": TOOL_RESULT.dump(redactor.value(TOOL_RESULT, outcome))})
            except Exception as error:
                # A result that may not be stored is still no reason to call again.
                outcome = error
        failure = redactor.failure(Failure.of(outcome, self._frame.address))
        return pack({"position": position, "error": failure_data(failure)})
