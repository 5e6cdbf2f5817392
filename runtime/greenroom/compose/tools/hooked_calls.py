"""A tool's calls inside one step, whose hooks may pause after the tool has had its effect."""

from collections.abc import Awaitable, Callable
from itertools import count

from greenroom.core.addresses import segment
from greenroom.core.codec import TOOL_RESULT
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Done
from greenroom.schema.messages import ToolResult


class HookedCalls:
    """The calls that hooks make to a tool. Their outcomes are stored only if a hook pauses.

    When it restarts, it gets them without a second call.
    """

    def __init__(self, call: Callable[[], Awaitable[ToolResult]], frame: Frame) -> None:
        self._call, self._frame, self._numbers = call, frame, count(1)
        self._made: list[tuple[Frame, ToolResult | Exception, list[str]]] = []
        self._unfinished = 0

    async def make(self) -> ToolResult:
        scope, place = self._frame.scope, self._frame.at(segment("call:outcome", next(self._numbers)))
        if record := place.latest:
            held = record.read(Done)
            scope.calls.skip(held.calls or ())
            if held.error:
                raise held.error.exception()
            scope.outcome.returned = True
            return place.rebuild(TOOL_RESULT, held.value)
        self._unfinished += 1
        outcome: ToolResult | Exception
        try:
            outcome = await self._call()
        except Exception as error:
            outcome = error
        # A tool that has paused restarts from its top, even if it caught the pause.
        if not scope.tracker.pauses:
            self._unfinished -= 1
            self._made.append((place, outcome, list(scope.calls.made)))
            scope.outcome.cannot_restart = False
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def keep_if_paused(self) -> None:
        if self._frame.scope.tracker.pauses and not self._unfinished:
            for place, outcome, calls in self._made:
                self._frame.env.journal.append(place.record("decision", self._held(outcome, calls)))

    def _held(self, outcome: ToolResult | Exception, calls: list[str]) -> Done:
        recorder = self._frame.env.recorder
        if isinstance(outcome, ToolResult):
            try:
                return Done(recorder.dump(TOOL_RESULT, outcome), calls=calls)
            except Exception as error:
                # A result that may not be stored is still no reason to call again.
                outcome = error
        return Done(error=recorder.failure(outcome, self._frame.address), calls=calls)
