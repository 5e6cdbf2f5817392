"""The one place where work becomes durable: running, replaying and recovering are all `Step.perform`."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar, cast

from pydantic import ValidationError

from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.callbacks.step_callbacks import StepCallbacks
from greenroom.core.codec import Coder, explain, pack
from greenroom.core.frame import Frame
from greenroom.core.journal.protocol import Journal
from greenroom.core.journal.records import NOTHING, Record, failure_in
from greenroom.core.placement import Call
from greenroom.core.signals import Halt, Paused
from greenroom.core.steps.attempts import (
    Work,
    attempt,
    error_result,
    failure_record,
    is_being_cancelled,
    is_lost,
    run_inside,
    run_watched,
)
from greenroom.core.steps.interrupts import answer_to, asked, raise_interrupt, unknown_outcome_key
from greenroom.core.streams.pipes import Pipe
from greenroom.schema.errors import Failure, GreenroomError, HostError, StepFailed
from greenroom.schema.events import StepKind

T = TypeVar("T")

# "none": built-in work that only reads, or only holds other steps. "once": must not silently repeat.
Effect = Literal["none", "idempotent", "once"]
# How often in a row an attempt may be lost. Long-lived steps that hold others meet more crashes.
MAX_LOSSES = {"none": 10, "idempotent": 4}


@dataclass(slots=True)
class Step(Generic[T]):
    """A piece of work at `frame.address`. It runs `work` here, unless `call` sends it to another worker."""

    frame: Frame
    kind: StepKind
    codec: Coder[T]
    work: Work[T]
    effect: Effect = "none"
    about: dict[str, Any] | None = None
    call: Callable[[], Call] | None = None
    usage: list[Any] | None = None
    outlet: Pipe | None = None
    # Callbacks see the steps that have one.
    describe: Callable[[], StepInfo] | None = None
    # Gives the notes for a result that a person supplies, under the key of that question. It may pause.
    completion_notes: Callable[[str], Mapping[str, Any]] | None = None
    # After `perform`, what the outcome holds besides its value.
    notes: Mapping[str, Any] = field(default_factory=dict)
    # After `perform` with no journal: whether doing it again would repeat an effect of a step inside it.
    would_repeat: bool = False

    async def perform(self, *, retry: bool = False) -> T:
        """Return the recorded result, producing it first if there is none. `retry` overrides a failure."""
        journal = self.frame.env.journal
        if journal is None:
            return await self._perform_unrecorded()
        record = self.frame.scope.latest.get(self.frame.address)
        if record is not None and record.phase == "started" and self.call:
            record = self._note(await journal.join(record) or record)
        if record is None or not self._still_stands(journal, record, retry):
            record = await self._advance(journal, record)
        return self._conclude(journal, record)

    def doubt(self, why: dict[str, Any]) -> None:
        """Though it has no record, this work may have been done. Treat it as lost, so that a person decides."""
        self.effect, self.about = "once", (self.about or {}) | why
        self._note(replace(self.frame.record(self.kind, "started", NOTHING), attempt=0))

    def from_answer(self, result: Any) -> T:
        """The step's value when a person says `Completed(result)`."""
        return self.codec.load(result)

    async def reviewed(self, ruling: Record) -> Record:
        """What to record of an outcome that no attempt gave. It may pause."""
        return ruling

    def answer_schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = getattr(self.codec, "schema", {})
        return schema

    def _still_stands(self, journal: Journal, record: Record, retry: bool) -> bool:
        match record.phase:
            case "done":
                return True
            case "failed":
                return not retry and record.generation == self.frame.scope.generation
            case "paused":
                nothing_new = journal.answered_within(record.address) == record.read()["answers_seen"]
                return nothing_new and bool(journal.open_within(record.address))
        return False

    async def _advance(self, journal: Journal, last: Record | None) -> Record:
        """Make attempts until one has an outcome."""
        while True:
            intent = self.frame.record(self.kind, "started", pack(self.about) if self.about else NOTHING)
            if last is None:
                intent.usage = self.usage
                if self.usage and journal.limited:
                    await journal.reserve(intent.address, self.usage[1:])
            else:
                intent.attempt, intent.failures = last.attempt, last.failures
                if ruling := await self._rule_on_loss(last, intent):
                    journal.append(ruling)
                    return self._note(ruling)
                losses = last.losses + 1 if is_lost(last) else 0
                intent = replace(intent, attempt=last.attempt + 1, losses=losses)
            last = self._note(await self._attempt(journal, self._note(intent)) or intent)
            if not is_lost(last):
                return last

    async def _attempt(self, journal: Journal, intent: Record) -> Record | None:
        journal.raise_if_cancelled()
        if self.call:
            call = self.call()
            call.agent, call.is_effect = self.frame.agent, self.effect != "none"
            if self.frame.callbacks:
                call.callbacks = self.frame.env.dispatcher.pack(self.frame.callbacks)
            if self.frame.outputs:
                call.outputs = pack(self.frame.outputs, limit=None)
            return await journal.dispatch(intent, call)
        journal.append(intent)
        try:
            await (journal.keep_pace() if self.effect == "none" else journal.commit())
        except asyncio.CancelledError:
            journal.append(intent.then("stopped", {"entered": False}))
            raise
        with nullcontext() if self.effect == "none" else journal.effect_under_way():
            inside = self._enter(intent.failures)
            watch = StepCallbacks(inside, self.describe) if inside.callbacks and self.describe else None
            outcome = await attempt(inside, intent, self.codec, self.work, watch)
            journal.append(outcome)
        # A thread outlasts a cancel. Its outcome is recorded, but the code after it must not go on.
        if is_being_cancelled():
            journal.raise_if_cancelled()
        return outcome

    def _enter(self, failures: int) -> Frame:
        inside = self.frame.enter(failures)
        inside.scope.outlet = self.outlet
        return inside

    def _note(self, record: Record) -> Record:
        self.frame.scope.note(record)
        return record

    async def _rule_on_loss(self, last: Record, intent: Record) -> Record | None:
        """The outcome of an attempt that left none, or None if the step may be tried again."""
        lost = is_lost(last)
        if self.effect != "once":
            if lost and last.losses + 1 >= MAX_LOSSES[self.effect]:
                reason = f"Gave up after {last.losses + 1} tries: each one crashed, timed out or was cut off."
                return await self.reviewed(failure_record(intent, Failure(HostError.code, reason, intent.address)))
            return None
        key = unknown_outcome_key(last.attempt)
        # A person's Reject fails the step, and resuming the failed run must not run it after all.
        if not (lost or asked(self.frame, key) or last.read().get("entered")):
            return None
        info = {"step": self.kind, "idempotency_key": idempotency_key(self.frame), **(self.about or {})}
        raised = raise_interrupt(self.frame, key, "unknown_outcome", info, self.answer_schema())
        answer = answer_to(self.frame, raised)
        match answer["kind"]:
            case "retry":
                return None
            case "late":
                return intent.then("done", answer["body"])
            case "completed":
                notes = self.completion_notes(key) if self.completion_notes else {}
                try:
                    value = self.codec.dump(self.from_answer(answer["value"]))
                except ValidationError as error:
                    # A failure could be tried again, and this step is known to have taken effect.
                    raise self.frame.misfit(f"the result given does not fit ({explain(error)})") from None
                return await self.reviewed(intent.then("done", {"value": value, **notes}))
        reason = f"Its outcome is unknown, and it was not tried again. {answer['reason']}".strip()
        return await self.reviewed(failure_record(intent, Failure(StepFailed.code, reason, intent.address)))

    def _conclude(self, journal: Journal, record: Record) -> T:
        body = record.read()
        if record.phase == "done":
            self.frame.scope.forget(record.address)
            self.notes = body
            return self.frame.rebuild(self.codec, body["value"])
        if record.phase == "paused":
            run_id = self.frame.env.run.run_id
            raise Paused(record.address, (each.interrupt(run_id) for each in journal.open_within(record.address)))
        if record.phase == "stopped" and is_being_cancelled():
            raise asyncio.CancelledError
        failure = failure_in(body) or Failure.cancelled("The run was cancelled.")
        raise failure.exception() if record.phase == "failed" else Halt(failure)

    async def _perform_unrecorded(self) -> T:
        """It fails as a recorded step would, but with the original error as the cause."""
        inside = self._enter(0)
        self.notes = inside.scope.notes
        try:
            if inside.callbacks and self.describe:
                return await run_watched(inside, self.work, StepCallbacks(inside, self.describe))
            return await run_inside(inside, self.work)
        except BaseException as error:
            await inside.scope.abandon()
            if not isinstance(error, Exception):
                raise
            failure = Failure.of(error, self.frame.address)
            if self.kind == "tool" and self.about:
                return cast(T, error_result(self.about, failure, inside.scope.returned))
            if isinstance(error, GreenroomError):
                raise
            raise replace(failure, traceback="").exception() from error
        finally:
            self.would_repeat = inside.scope.has_unrecorded_effect
            if self.would_repeat or self.effect == "once":
                self.frame.scope.has_unrecorded_effect = True


def idempotency_key(frame: Frame) -> str:
    return frame.env.run.key(frame.address, "idempotency", 16)
