"""The one place where work becomes durable: running, replaying and recovering are all `Step.run`."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import Coder, pack
from greenroom.core.frame import Frame, Work
from greenroom.core.journal.protocol import Workers
from greenroom.core.journal.records import Done, Failed, Record, Spending, Started, Stopped, Suspended, error_in
from greenroom.core.placement import Call
from greenroom.core.signals import Halt, Paused
from greenroom.core.steps.attempts import Effect, attempt, failure_record, is_stopping
from greenroom.core.steps.recovery import Recovery, may_have_acted
from greenroom.core.streams.pipes import Pipe
from greenroom.schema.errors import Failure, HostError
from greenroom.schema.events import StepKind

T = TypeVar("T")

# How often in a row an attempt may be lost. Long-lived steps that hold others meet more crashes.
MAX_LOSSES = {"none": 10, "idempotent": 4}
_ORDINARY = Recovery()


class Outcome(NamedTuple, Generic[T]):
    """A step's value, and the body of the record that it came from."""

    value: T
    done: Done


class Remote(NamedTuple):
    """How a step gets to another worker. The call is made only when it is to be sent."""

    workers: Workers
    call: Callable[[], Call]


@dataclass(frozen=True, slots=True)
class Step(Generic[T]):
    """A piece of work at `frame.address`, which is done once. It runs `work` here, unless it is `remote`."""

    frame: Frame
    kind: StepKind
    codec: Coder[T]
    work: Work[T]
    effect: Effect = "none"
    intent: Started = field(default_factory=Started)
    remote: Remote | None = None
    # What starting it counts for in the run's usage.
    usage: Spending | None = None
    outlet: Pipe | None = None
    # Callbacks see the steps that have this.
    describe: Callable[[], StepInfo] | None = None
    recovery: Recovery = _ORDINARY

    async def perform(self) -> T:
        return (await self.run()).value

    async def run(self, *, retry: bool = False) -> Outcome[T]:
        """Return the recorded result, producing it first if there is none. `retry` overrides a failure."""
        record = self.frame.latest
        if record is not None and record.phase == "started" and record.attempt and self.remote:
            record = self._note(await self.remote.workers.join(record) or record)
        if record is None or not self._still_stands(record, retry):
            record = await self._advance(record)
        return self._conclude(record)

    def _still_stands(self, record: Record, retry: bool) -> bool:
        journal = self.frame.env.journal
        if record.phase == "paused":
            nothing_new = journal.answered_within(record.address) == record.read(Suspended).answers_seen
            return nothing_new and bool(journal.open_within(record.address))
        is_replayed = not retry and record.generation == self.frame.scope.generation
        return record.phase == "done" or (record.phase == "failed" and is_replayed)

    async def _advance(self, last: Record | None) -> Record:
        """Make attempts until one has an outcome."""
        while True:
            intent = self.frame.record(self.kind, self.intent)
            if last is None:
                intent.usage = self.usage
                if self.usage:
                    await self.frame.env.journal.reserve(intent.address, self.usage.counts)
            else:
                intent.attempt, intent.failures = last.attempt, last.failures
                if ruling := await self._rule_on(last, intent):
                    self.frame.env.journal.append(ruling)
                    return self._note(ruling)
                losses = last.losses + 1 if last.attempt and _is_lost(last) else 0
                intent = replace(intent, attempt=last.attempt + 1, losses=losses)
            last = self._note(await self._attempt(self._note(intent)) or intent)
            if not _is_lost(last):
                return last

    async def _rule_on(self, last: Record, intent: Record) -> Record | None:
        """The outcome of an attempt that left none, or None if the step may be tried again."""
        # Attempt 0 stands for a call of the same work under another identity.
        if last.attempt == 0 or (self.effect == "once" and may_have_acted(self.frame, last)):
            return await self.recovery.rule(self.frame, self.codec, intent, last)
        if _is_lost(last) and last.losses + 1 >= MAX_LOSSES[self.effect]:
            reason = f"Gave up after {last.losses + 1} tries: each one crashed, timed out or was cut off."
            ruling = failure_record(self.frame, intent, Failure(HostError.code, reason, intent.address))
            return await self.recovery.reviewed(self.frame, ruling)
        return None

    async def _attempt(self, intent: Record) -> Record | None:
        frame, journal = self.frame, self.frame.env.journal
        journal.raise_if_cancelled()
        if self.remote:
            call = self.remote.call()
            call.agent, call.is_effect, call.must_finish = frame.agent, self.effect != "none", frame.must_finish
            call.callbacks = frame.env.dispatcher.pack(frame.callbacks) if frame.callbacks else None
            call.outputs = pack(frame.outputs, limit=None) if frame.outputs else None
            return await self.remote.workers.dispatch(intent, call)
        journal.append(intent)
        try:
            await (journal.keep_pace() if self.effect == "none" else journal.commit())
        except asyncio.CancelledError:
            journal.append(intent.then(Stopped()))
            raise
        with nullcontext() if self.effect == "none" else journal.effect_under_way():
            inside = frame.enter(intent.failures, self.outlet)
            journal.append(outcome := await attempt(inside, intent, self.codec, self.work, self.describe))
        # A thread outlasts a cancel. Its outcome is recorded, but the code after it must not go on.
        journal.raise_if_cancelled()
        return outcome

    def _note(self, record: Record) -> Record:
        self.frame.scope.records.note(record)
        return record

    def _conclude(self, record: Record) -> Outcome[T]:
        frame, body = self.frame, record.body
        if isinstance(body, Done):
            frame.scope.records.forget(record.address)
            return Outcome(frame.rebuild(self.codec, body.value), body)
        if isinstance(body, Suspended):
            waiting = frame.env.journal.open_within(record.address)
            raise Paused(record.address, (each.interrupt(frame.env.run.run_id) for each in waiting))
        if isinstance(body, Failed):
            raise body.error.exception()
        if is_stopping(frame):
            raise asyncio.CancelledError
        raise Halt(error_in(body) or Failure.cancelled("The run was cancelled."))


def _is_lost(record: Record) -> bool:
    """Whether an attempt left no outcome, or said itself that its outcome is lost."""
    return record.phase == "started" or (record.phase == "stopped" and record.read(Stopped).lost)
