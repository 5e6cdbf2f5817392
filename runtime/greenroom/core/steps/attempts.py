"""One attempt at a step: running its work, and turning whatever happens into a record."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal, TypeVar

from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.callbacks.step_callbacks import StepCallbacks
from greenroom.core.codec import TOOL_RESULT, Coder
from greenroom.core.frame import Frame, Work
from greenroom.core.journal.records import Done, Failed, Record, Started, Stopped, Suspended, ToolRequest
from greenroom.core.scope import OutcomeDraft
from greenroom.core.signals import Halt, OutcomeLost, Paused, most_urgent
from greenroom.core.streams.pipes import StreamRestarted
from greenroom.schema.errors import Failure, Misfit
from greenroom.schema.messages import Text, ToolResult

T = TypeVar("T")
# "none": built-in work that only reads, or only holds other steps. "once": must not silently repeat.
Effect = Literal["none", "idempotent", "once"]


async def attempt(
    frame: Frame, intent: Record, codec: Coder[T], work: Work[T], describe: Callable[[], StepInfo] | None
) -> Record:
    """Return the attempt's outcome. A cancel ends it as `stopped`, and the caller passes that on."""
    journal, recorder, scope, draft = frame.env.journal, frame.env.recorder, frame.scope, frame.scope.outcome
    answers_seen, entered = journal.answered_within(frame.address), False
    callbacks = StepCallbacks(frame, describe) if frame.callbacks and describe else None
    try:
        if intent.attempt > 1:
            await scope.load(journal)
        entered = True
        with callbacks or nullcontext():
            try:
                # A decision holds names, and data that has been redacted already.
                draft.done.value = recorder.dump(codec, await run_inside(frame, work), redact=intent.kind != "decision")
            except BaseException:
                await scope.tracker.abandon()
                raise
            if callbacks:
                callbacks.output = recorder.load(codec, draft.done.value)
        return intent.then(draft.done, draft.usage)
    except Paused:
        return intent.then(Suspended(answers_seen, draft.returned, draft.cannot_restart), draft.usage)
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
    return replace(intent.then(stopped, draft.usage), losses=intent.losses if stopped.lost else 0)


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
    return value


def failure_record(frame: Frame, intent: Record, failure: Failure, draft: OutcomeDraft | None = None) -> Record:
    """A tool's failure is its result, and so is final. Any other step's can be tried again."""
    draft = draft or OutcomeDraft()
    if tool := intent.read(Started).tool:
        result = frame.env.recorder.dump(TOOL_RESULT, error_result(tool, failure, draft.returned), redact=False)
        return intent.then(Done(result, failure), draft.usage)
    in_call = draft.cannot_restart and (draft.callee_failed or failure.code == StreamRestarted.code)
    return intent.then(Failed(failure, draft.returned, in_call), draft.usage)


def error_result(call: ToolRequest, failure: Failure, returned: bool) -> ToolResult:
    """If the tool had `returned`, a bare error would invite the model to repeat its effect."""
    lead = "Error: The call succeeded, so do not repeat it. Its result is withheld:" if returned else "Error:"
    return ToolResult(call.call_id, call.name, (Text(f"{lead} {failure.message}"),), is_error=True)


def is_stopping(frame: Frame) -> bool:
    """Whether a CancelledError here comes from outside. An order to stop reaches the journal before each task."""
    task = asyncio.current_task()
    return frame.env.journal.cancel_mode == "now" or (task is not None and task.cancelling() > 0)


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error
