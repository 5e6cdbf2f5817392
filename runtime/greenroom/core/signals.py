"""Control flow that unwinds through user code.

No signal is an Exception, so `except Exception` lets it by.
"""

from collections.abc import Iterable

from greenroom.schema.errors import Failure, ReplyLost
from greenroom.schema.interrupts import CompositeInterrupt, Interrupt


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
    # A traceback would keep the frames that hold its pause, and so a whole conversation, until a collection.
    pauses = [each.with_traceback(None) for each in raised if isinstance(each, Paused)]
    return Paused(address, (interrupt for pause in pauses for interrupt in pause.composite.interrupts))
