"""Calls that user code makes: `ctx.step`, `invoke`, `generate` and changes to files. All go through here."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from greenroom.core.addresses import is_within
from greenroom.core.frame import Frame
from greenroom.core.journal.recorder import own_copy
from greenroom.core.journal.records import CallId, Started
from greenroom.core.steps.interrupts import asked, raise_interrupt
from greenroom.core.steps.matching import RecordedCall
from greenroom.core.steps.step import Outcome, Step, unknown_outcome_key

T = TypeVar("T")

# How long a branch waits for the branches beside it to claim their records, before it asks a person.
CLAIM_SECONDS, _POLL_SECONDS = 1.0, 0.01
_MAX_SHOWN = 5

_MAY_REPEAT = (
    "The function has restarted, and makes this call while a recorded one has not been made again. "
    "It may be new work, or the same work with a changed argument, such as a timestamp. "
    "If it is new, answer Retry(), which runs it. If it is the same, answer Completed with the recorded result. "
    "To tell calls apart without asking, give each a key=, such as its item's id."
)
_CHANGED_AGAIN = (
    "This call's arguments have changed again since the last answer. If it is new work, answer Retry(). "
    "Completed with the recorded result now says that these arguments never matter, and holds whatever they become. "
    "If they do matter, give each call a key=, such as its item's id."
)
_WENT_ON = (
    "This call failed, and the function went on to other work, which may have taken its place. "
    "Retry() makes the call again. Reject(reason) lets it fail as before."
)


class DurableCall:
    """One call from user code, at the address of its record if an earlier entry made it too.

    It takes that address when it is made, and not when some task comes to await it. `label` names the address.
    """

    def __init__(self, caller: Frame, call: CallId, label: str | None = None) -> None:
        self._caller, self._call = caller, call
        self.frame = caller.at(caller.scope.calls.claim(caller.address, call, label or call.name))
        self.intent = Started(call)

    async def perform(self, step: Step[T], *, has_effects: bool = True) -> T:
        work = partial(self.run, step, has_effects=has_effects)
        return (await self._caller.scope.tracker.track(work)).value

    async def run(self, step: Step[T], *, has_effects: bool) -> Outcome[T]:
        """Run the step, unless it may repeat recorded work. Then a person decides, as for a lost outcome."""
        if has_effects and step.frame.scope.is_restart:
            await self._doubt(step)
        outcome = await step.run()
        if not step.frame.env.journal.durable:
            # The record holds the value itself, and a retry must not see what the function then did to it.
            with suppress(RecursionError):
                return Outcome(own_copy(outcome.value), outcome.done)
        return outcome

    async def _doubt(self, step: Step[Any]) -> None:
        frame, scope, last = step.frame, step.frame.scope, step.frame.latest
        if last is None and (asked(frame, unknown_outcome_key(0)) or self._ask_about(step, await self._rivals())):
            # The call has not been made, so this comes before its first attempt.
            scope.records.note(replace(frame.record(step.kind, step.intent), attempt=0))
        elif last and last.generation != scope.generation and not is_within(scope.failed_at, frame.address):
            if not scope.calls.went_on_from(frame.address):
                return
            if frame.env.journal.durable:
                self._ask(step, last.attempt, {"reason": _WENT_ON})
            else:
                scope.records.note(replace(last, generation=scope.generation))

    def _ask_about(self, step: Step[Any], rivals: list[RecordedCall]) -> bool:
        if rivals:
            details = {"recorded": [each.shown() for each in rivals[:_MAX_SHOWN]], "reason": _MAY_REPEAT}
            if renamed := [each.call.name for each in rivals if each.call.name != self._call.name]:
                details["may_be_renamed"] = renamed
            again = self._caller.scope.calls.was_confirmed(self._caller.address, self._call)
            self._ask(step, 0, details | {"again": True, "reason": _CHANGED_AGAIN} if again else details)
        return bool(rivals)

    def _ask(self, step: Step[Any], attempt: int, details: dict[str, Any]) -> None:
        if step.kind == "decision":
            # It is a change to a file, and the function that made it has restarted already.
            step.frame.scope.outcome.cannot_restart = False
        question = step.recovery.question(step.frame, step.kind, step.codec, step.intent, attempt, details)
        raise_interrupt(step.frame, replace(question, call=self._call))

    async def _rivals(self) -> list[RecordedCall]:
        scope = self._caller.scope
        find = partial(scope.calls.rivals, self._caller.address, self._call)
        rivals, waited = find(), 0.0
        while rivals and waited < CLAIM_SECONDS and asyncio.current_task() is not scope.tracker.own_task:
            await asyncio.sleep(_POLL_SECONDS)
            before, rivals = len(rivals), find()
            waited = 0 if len(rivals) < before else waited + _POLL_SECONDS
        return rivals
