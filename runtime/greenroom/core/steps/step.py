"""The one place where work becomes durable: running, replaying and recovering are all `Step.run`."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from greenroom.core.addresses import is_within
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.callbacks.step_callbacks import StepCallbacks
from greenroom.core.codec import TOOL_RESULT, Coder, IllTyped, pack
from greenroom.core.frame import Frame, OutcomeDraft, Work
from greenroom.core.journal import records
from greenroom.core.journal.inbox import Answer, Confirmed, InterruptRecord, LateOutcome
from greenroom.core.journal.protocol import Workers
from greenroom.core.journal.records import Asked, Done, Failed, Record, Spending, Started, Stopped, Suspended
from greenroom.core.placement import Call
from greenroom.core.signals import Halt, OutcomeLost, Paused, most_urgent
from greenroom.core.steps.interrupts import ask, asked, load_answer, require_right_round
from greenroom.core.streams import Pipe, StreamRestarted, join
from greenroom.schema.errors import Failure, HostError, InvalidAnswer, LimitReached, Misfit, StepFailed, UnstorableValue
from greenroom.schema.events import StepKind
from greenroom.schema.interrupts import Reject
from greenroom.schema.messages import Chunk, Text, ToolResult

T = TypeVar("T")
# "none": built-in work that only reads, or only holds other steps. "once": must not silently repeat.
Effect = Literal["none", "idempotent", "once"]
_WOULD_RESTART = (
    "An agent or graph that this function called has paused or failed. To go on, the function must run again from its "
    "top, which repeats whatever it did before that call. Retry() does so. To need no answer, either mark the function "
    "idempotent=True, or put its effects in ctx.step."
)
_UNWATCHED = nullcontext()
# How often in a row an attempt may be lost. Long-lived steps that hold others meet more crashes.
MAX_LOSSES = {"none": 10, "idempotent": 4}


async def attempt(
    frame: Frame, intent: Record, codec: Coder[T], work: Work[T], describe: Callable[[], StepInfo] | None
) -> Record:
    """Return the attempt's outcome. A cancel ends it as `stopped`, and the caller passes that on."""
    journal, recorder, scope, draft = frame.env.journal, frame.env.recorder, frame.scope, frame.scope.outcome
    answers_seen, entered, scope.intent = journal.interrupts.latest_answer(frame.address), False, intent
    callbacks = StepCallbacks(frame, describe) if frame.callbacks and describe else None
    trace = None if intent.kind == "decision" else frame.env.run.trace
    try:
        if intent.attempt > 1:
            await scope.load(journal)
            scope.failed_at = intent.read(Started).after or ""
        entered = True
        with callbacks or _UNWATCHED, trace.inside(intent.address, intent.attempt) if trace else _UNWATCHED:
            try:
                # A decision holds names, and data that has been redacted already.
                draft.done.value = recorder.dump(codec, await run_inside(frame, work), redact=intent.kind != "decision")
            except BaseException:
                await scope.tracker.abandon()
                raise
            if callbacks:
                callbacks.output = recorder.load(codec, draft.done.value)
        return draft.record(intent, draft.done)
    except Paused:
        return draft.record(intent, Suspended(answers_seen, draft.returned, draft.cannot_restart))
    except OutcomeLost as lost:
        stopped = Stopped(True, replace(recorder.failure(lost.failure), address=frame.address), lost=True)
    except Halt as halt:
        # A misfit stops a replay before it gets to anything new.
        stopped = Stopped(draft.cannot_restart or halt.failure.code != Misfit.code, recorder.failure(halt.failure))
    except asyncio.CancelledError:
        stopped = Stopped(entered)
    except Exception as error:
        return failure_record(frame, intent, recorder.failure(error, frame.address), draft)
    stopped.speaker, stopped.partial = draft.done.speaker, draft.partial
    return replace(draft.record(intent, stopped), losses=intent.losses if stopped.lost else 0)


async def call_function(frame: Frame, effect: Effect, call: Callable[[], Awaitable[T]]) -> T:
    """Enter the user's own function, which is the part of a step that can have effects."""
    draft = frame.scope.outcome
    draft.cannot_restart = effect == "once"
    value = await call()
    draft.returned = True
    return value


async def run_watched(frame: Frame, work: Work[T], describe: Callable[[], StepInfo]) -> T:
    """Run work that callbacks see as a step, though it shares the record of the step around it."""
    if not frame.callbacks:
        return await work(frame)
    with (callbacks := StepCallbacks(frame, describe)):
        callbacks.output = value = await run_inside(frame, work)
    return value


async def run_inside(frame: Frame, work: Work[T]) -> T:
    """However user code gathers or catches pauses, they come out as one Paused."""
    tracker = frame.scope.tracker
    try:
        value = await frame.run(work)
    except (Exception, Paused, Halt, BaseExceptionGroup) as error:
        signals = [each for each in _leaves(error) if isinstance(each, Paused | Halt)]
        await tracker.settled()
        if signals or tracker.pauses:
            raise most_urgent(frame.address, [*signals, *tracker.pauses]) from None
        await _commit_waits(frame)
        raise
    except (asyncio.CancelledError, SystemExit) as error:
        if is_stopping(frame):
            raise
        raise RuntimeError(f"the step ended itself with {type(error).__name__}") from error
    if tracker.unawaited:
        # It may have been given to a task that has yet to start, or to notice its cancel.
        await asyncio.sleep(0)
        await tracker.settled()
    if tracker.pauses:
        await tracker.settled()
        raise most_urgent(frame.address, tracker.pauses)
    if tracker.unawaited:
        raise tracker.unawaited[0].forgotten()
    if frame.scope.is_restart:
        require_right_round(frame)
    await _commit_waits(frame)
    return value


async def _commit_waits(frame: Frame) -> None:
    """An outcome can outlive its coordinator. A message that it rests on must not then be received again."""
    if frame.scope.outcome.waited:
        await frame.env.journal.commit()


def failure_record(frame: Frame, intent: Record, failure: Failure, draft: OutcomeDraft | None = None) -> Record:
    """A tool's failure is its result, and so is final. Any other step's can be tried again."""
    draft = draft or OutcomeDraft(Done())
    if tool := intent.read(Started).tool:
        result = frame.env.recorder.dump(TOOL_RESULT, error_result(tool, failure, draft.returned), redact=False)
        return draft.record(intent, Done(result, failure))
    in_call = draft.cannot_restart and (draft.callee_failed or failure.code == StreamRestarted.code)
    return draft.record(intent, Failed(failure, draft.returned, in_call, bool(frame.scope.calls.made)))


def error_result(call: records.ToolRequest, failure: Failure, returned: bool) -> ToolResult:
    """If the tool had `returned`, a bare error would invite the model to repeat its effect."""
    lead = "Error: The call succeeded, so do not repeat it. Its result is withheld:" if returned else "Error:"
    return ToolResult(call.call_id, call.name, (Text(f"{lead} {failure.message}"),), is_error=True)


def is_stopping(frame: Frame) -> bool:
    """Whether a CancelledError here comes from outside. An order to stop reaches the journal before each task."""
    task = asyncio.current_task()
    return frame.env.journal.cancel_mode == "now" or (task is not None and task.cancelling() > 0)


def _leaves(error: BaseException) -> list[BaseException]:
    return [*chain.from_iterable(map(_leaves, error.exceptions))] if isinstance(error, BaseExceptionGroup) else [error]


def unknown_outcome_key(attempt: int) -> str:
    return f"unknown_outcome#{attempt}"


def _may_have_acted(last: Record) -> bool:
    """Whether another attempt after this record could repeat an effect."""
    match last.body:
        case Started() | Stopped(entered=True) | Failed(returned=True) | Failed(in_call=True) | Suspended(in_call=True):
            return True
    return False


@dataclass(frozen=True)
class Recovery:
    """The way in which a step takes a person's ruling. Kinds of step whose results are special override parts of it.

    `subject` names the definition whose type a result must fit.
    """

    subject: str = ""

    def schema(self, codec: Coder[Any]) -> dict[str, Any]:
        """That of the result in `Completed(result)`."""
        schema: dict[str, Any] = getattr(codec, "schema", {})
        return schema

    def value(self, frame: Frame, codec: Coder[Any], result: Any, same_schema: bool) -> Any:
        """The step's value for that result. Raises InvalidAnswer."""
        return load_answer(frame, codec, result, same_schema=same_schema)

    def state_edit(self, frame: Frame, key: str) -> records.StateEdit | None:
        """What the lost attempt did to its graph's state. It may pause."""
        return None

    async def reviewed(self, frame: Frame, ruling: Record) -> Record:
        """What to record of an outcome that no attempt gave. It may pause."""
        return ruling

    def question(
        self, frame: Frame, kind: StepKind, codec: Coder[Any], intent: Started, attempt: int, details: dict[str, Any]
    ) -> Asked:
        info: dict[str, Any] = {"step": kind, "idempotency_key": frame.env.run.idempotency_key(frame.address)}
        if tool := intent.tool:
            info |= {"call_id": tool.call_id, "name": tool.name, "arguments": tool.arguments}
        if intent.call:
            info |= {"name": intent.call.name, "input": intent.call.input}
        if intent.hosted_calls:
            info |= {"agent": intent.speaker, "model": intent.model, "calls": intent.hosted_calls}
        return Asked(unknown_outcome_key(attempt), "unknown_outcome", info | details, self.schema(codec), self.subject)

    async def rule(self, frame: Frame, codec: Coder[Any], intent: Record, last: Record) -> Record | None:
        """The outcome that a person gives the attempt `last`, or None if it is to be tried again."""
        body = last.body
        if not frame.env.journal.durable:
            # Nobody can be asked, so the call ends with what left the outcome unknown.
            cut = f"{frame.address} was cut off by a timeout, and is not tried again as it may have taken effect."
            raise Halt(records.error_in(body) or Failure(LimitReached.code, cut, frame.address))
        details = {"reason": _WOULD_RESTART} if isinstance(body, Suspended | Failed) and body.in_call else {}
        question = self.question(frame, intent.kind, codec, intent.read(Started), last.attempt, details)
        if first := asked(frame, question.key):
            question = replace(question, info=first.asked.info)

        def accept(answer: Answer, raised: InterruptRecord) -> Record | None:
            match answer:
                case LateOutcome(outcome):
                    return intent.then(outcome)
                case Confirmed(result):
                    value = self.value(frame, codec, result, raised.asked.schema == question.schema)
                    try:
                        stored = frame.env.recorder.dump(codec, value)
                    except UnstorableValue as error:
                        raise InvalidAnswer(str(error)) from None
                    return intent.then(Done(stored, state=self.state_edit(frame, raised.asked.key)))
                case Reject(reason):
                    reason = f"Its outcome is unknown, and it was not tried again. {reason}".strip()
                    return failure_record(frame, intent, Failure(StepFailed.code, reason, intent.address))
            return None

        ruling = ask(frame, question, accept)
        is_own = first is not None and isinstance(first.answer, LateOutcome)
        return ruling if ruling is None or is_own else await self.reviewed(frame, ruling)


recovery_for = lru_cache(maxsize=1024)(Recovery)


class Outcome(NamedTuple, Generic[T]):
    """A step's value, and the body of the record that it came from."""

    value: T
    done: Done


class Remote(NamedTuple):
    """How a step gets to another worker. The call is made only when it is to be sent."""

    workers: Workers
    call: Callable[[], Call]


class Step(NamedTuple, Generic[T]):
    """A piece of work at `frame.address`, which is done once. It runs `work` here, unless it is `remote`."""

    frame: Frame
    kind: StepKind
    codec: Coder[T]
    work: Work[T]
    effect: Effect = "none"
    intent: Started = Started()
    remote: Remote | None = None
    # What starting it counts for in the run's usage.
    usage: Spending | None = None
    outlet: Pipe | None = None
    # Callbacks see the steps that have this.
    describe: Callable[[], StepInfo] | None = None
    recovery: Recovery = Recovery()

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
            nothing_new = journal.interrupts.latest_answer(record.address) <= record.read(Suspended).answers_seen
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
                if last.phase == "failed":
                    intent.payload = replace(self.intent, after=last.read(Failed).error.address)
            last = self._note(await self._attempt(self._note(intent)) or intent)
            if not _is_lost(last):
                return last

    async def _rule_on(self, last: Record, intent: Record) -> Record | None:
        """The outcome of an attempt that left none, or None if the step may be tried again."""
        # Once a person has been asked, the ruling holds: after a Reject, resuming the failed run must not run it.
        if asked(self.frame, unknown_outcome_key(last.attempt)) or (self.effect == "once" and _may_have_acted(last)):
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
            call.is_once = self.effect == "once"
            call.within_once = any(is_within(frame.address, each) for each in journal.once)
            call.callbacks = frame.env.dispatcher.pack(frame.callbacks) if frame.callbacks else None
            call.outputs = pack(frame.outputs, limit=None) if frame.outputs else None
            return await self.remote.workers.dispatch(intent, call)
        journal.append(intent)
        try:
            await (journal.keep_pace() if self.effect == "none" else journal.commit())
            # An order to stop may have come meanwhile, and not yet have reached this task.
            journal.raise_if_cancelled()
        except asyncio.CancelledError:
            journal.append(intent.then(Stopped()))
            raise
        if has_effect := self.effect != "none":
            journal.effect_began(frame.address, is_once=self.effect == "once")
        try:
            inside = frame.enter(intent.failures, self.outlet)
            journal.append(outcome := await attempt(inside, intent, self.codec, self.work, self.describe))
        finally:
            if has_effect:
                journal.effect_ended(frame.address)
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
        raise Halt(records.error_in(body) or Failure.cancelled("The run was cancelled."))


def _is_lost(record: Record) -> bool:
    """Whether an attempt left no outcome, or said itself that its outcome is lost."""
    return record.phase == "started" or (record.phase == "stopped" and record.read(Stopped).lost)


def keeping_chunks(step: Step[T]) -> Step[T]:
    """The same step, for a reader who does not get its chunks as they come.

    They are recorded beside their joined value, which may have dropped some or run them together.
    """

    async def work(frame: Frame) -> T:
        streams, recorder = frame.scope.streams, frame.env.recorder
        streams.keeps_chunks = True
        value = await step.work(frame)
        if len(streams.chunks) < 2 or any(map(_is_from_model, streams.chunks)):
            return value
        # Chunks that do not fit the type by themselves are only fragments of the value.
        with suppress(IllTyped):
            kept = Done(chunks=recorder.checked([recorder.dump(step.codec, each) for each in streams.chunks]))
            # Apart, the chunks would give away a match that spans them.
            if not recorder.redactor or recorder.dump(step.codec, value) == recorder.dump(
                step.codec, join(kept_chunks(step, kept)), redact=False
            ):
                frame.scope.outcome.done.chunks = kept.chunks
        return value

    return step._replace(work=work)


def kept_chunks(step: Step[T], done: Done) -> Sequence[T]:
    return [step.frame.rebuild(step.codec, each) for each in done.chunks or ()]


def _is_from_model(chunk: Any) -> bool:
    """A Message holds all that its chunks did."""
    return any(map(_is_from_model, chunk.values())) if isinstance(chunk, dict) else isinstance(chunk, Chunk)
