"""Control flow that unwinds through user code, and ending tasks cleanly.

No signal is an Exception, so `except Exception` lets it by.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from greenroom.schema.errors import Failure, ReplyLost
from greenroom.schema.interrupts import CompositeInterrupt, Interrupt

T = TypeVar("T")


class Paused(BaseException):
    """The work at an address waits for answers."""

    def __init__(self, address: str, interrupts: Iterable[Interrupt]) -> None:
        super().__init__(address)
        self.composite = CompositeInterrupt(address, tuple({each.id: each for each in interrupts}.values()))


class Halt(BaseException):
    """The whole run must stop. Unlike an error, this never becomes a tool's result."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class OutcomeLost(Halt):
    """Raised by a step's work that may or may not have taken effect. The step is then treated as after a crash."""

    def __init__(self, reason: str) -> None:
        super().__init__(Failure(ReplyLost.code, reason))


def most_urgent(address: str, raised: Iterable[BaseException]) -> BaseException:
    """What parallel work raises as a whole: a halt, else an error, else all of its pauses as one."""
    raised = list(raised)
    if others := [each for each in raised if not isinstance(each, Paused)]:
        return min(others, key=lambda each: isinstance(each, Exception))
    pauses = [each for each in raised if isinstance(each, Paused)]
    return Paused(address, (interrupt for pause in pauses for interrupt in pause.composite.interrupts))


def error_of(task: "asyncio.Future[T]") -> BaseException | None:
    return asyncio.CancelledError() if task.cancelled() else task.exception()


async def cancel_and_wait(tasks: "Sequence[asyncio.Future[T]]") -> None:
    """Leave no task behind: each gets to record how far it came."""
    if unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.gather(*unfinished, return_exceptions=True)


def call_in_thread(call: Callable[[], T]) -> T:
    """What an executor runs."""
    try:
        return call()
    except StopIteration as error:
        # A future cannot carry this one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error
