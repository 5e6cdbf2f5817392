"""One attempt at a step: running its work, and turning whatever happens into a record."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from greenroom.core.callbacks.step_callbacks import StepCallbacks
from greenroom.core.codec import TOOL_RESULT, Coder
from greenroom.core.frame import Frame, current_frame
from greenroom.core.journal.records import Record, failure_data
from greenroom.core.signals import Halt, OutcomeLost, Paused, most_urgent
from greenroom.schema.errors import Failure, Misfit
from greenroom.schema.messages import Text, ToolResult

T = TypeVar("T")
Work = Callable[[Frame], Awaitable[T]]


async def run_inside(frame: Frame, work: Work[T]) -> T:
    """Run a step's work. However user code gathers or catches pauses, they come out as one Paused."""
    scope = frame.scope
    outer = current_frame.set(frame)
    try:
        value = await work(frame)
    except (Exception, Paused, Halt, BaseExceptionGroup) as error:
        signals = [each for each in _leaves(error) if isinstance(each, Paused | Halt)]
        await scope.settled()
        if signals or scope.pauses:
            raise most_urgent(frame.address, [*signals, *scope.pauses]) from None
        raise
    except (asyncio.CancelledError, SystemExit) as error:
        if is_being_cancelled():
            raise
        raise RuntimeError(f"the step ended itself with {type(error).__name__}") from error
    finally:
        current_frame.reset(outer)
    if scope.unawaited:
        # It may have been given to a task that has yet to start, or to notice its cancel.
        await asyncio.sleep(0)
        await scope.settled()
    if scope.pauses:
        await scope.settled()
        raise most_urgent(frame.address, scope.pauses)
    if scope.unawaited:
        raise scope.unawaited[0].forgotten()
    return value


async def run_watched(frame: Frame, work: Work[T], watch: StepCallbacks) -> T:
    with watch:
        watch.output = value = await run_inside(frame, work)
    return value


async def attempt(frame: Frame, intent: Record, codec: Coder[T], work: Work[T], watch: StepCallbacks | None) -> Record:
    """Return the attempt's outcome. A cancel ends it as `stopped`, and the caller passes that on."""
    journal, scope, redactor = frame.env.journal, frame.scope, frame.env.redactor
    assert journal is not None
    answers_seen = journal.answered_within(frame.address)
    entered = False
    body: dict[str, Any]
    try:
        if intent.attempt > 1:
            await scope.load(journal)
        entered = True
        with watch or nullcontext():
            try:
                value = await run_inside(frame, work)
                if intent.kind != "decision":
                    value = redactor.value(codec, value)
                stored = codec.dump(value)
            except BaseException:
                await scope.abandon()
                raise
            if watch:
                watch.output = value
        return intent.then("done", {"value": stored, **scope.notes}, scope.usage, scope.outcome_limit)
    except Paused:
        body = {"answers_seen": answers_seen} | ({"returned": True} if scope.returned else {})
        return intent.then("paused", body, scope.usage)
    except OutcomeLost as lost:
        body = {
            "error": failure_data(replace(redactor.failure(lost.failure), address=frame.address)),
            "entered": True,
            "lost": True,
        }
        return replace(intent.then("stopped", body | scope.notes, scope.usage), losses=intent.losses)
    except Halt as halt:
        # A misfit stops a replay before it gets to anything new.
        body = {"error": failure_data(redactor.failure(halt.failure)), "entered": halt.failure.code != Misfit.code}
    except asyncio.CancelledError:
        body = {"entered": entered}
    except Exception as error:
        return failure_record(intent, redactor.failure(Failure.of(error, frame.address)), scope.usage, scope.returned)
    return intent.then("stopped", body | scope.notes, scope.usage)


def failure_record(intent: Record, failure: Failure, usage: list[Any] | None = None, returned: bool = False) -> Record:
    """A tool's failure is its result, and so is final. Any other step's can be tried again."""
    body: dict[str, Any] = {"error": failure_data(failure)}
    if intent.kind != "tool":
        return intent.then("failed", body | ({"entered": True} if returned else {}), usage)
    return intent.then(
        "done", body | {"value": TOOL_RESULT.dump(error_result(intent.read(), failure, returned))}, usage
    )


def is_lost(record: Record) -> bool:
    """Whether an attempt left no outcome, or said itself that its outcome is lost."""
    return record.phase == "started" or (record.phase == "stopped" and "lost" in record.read())


def error_result(call: dict[str, Any], failure: Failure, returned: bool) -> ToolResult:
    """If the tool had `returned`, a bare error would invite the model to repeat its effect."""
    lead = "Error: The call succeeded, so do not repeat it. Its result is withheld:" if returned else "Error:"
    return ToolResult(call["call_id"], call["name"], (Text(f"{lead} {failure.message}"),), is_error=True)


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _leaves(member)
    else:
        yield error
