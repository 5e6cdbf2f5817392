"""Replies that a model step received before one of its hooks paused."""

from greenroom.core.addresses import segment
from greenroom.core.codec import MESSAGE
from greenroom.core.frame import Frame
from greenroom.core.steps import Step
from greenroom.schema.messages import Message


class HeldReplies:
    """A person's answer is about the reply they saw, so the restarted hooks must get that one, not a new one.

    Replies are known by their order, since a hook may word its request differently on a restart.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._taken = 0
        self._fresh: list[Message] = []

    def take(self) -> Message | None:
        record = self._frame.scope.latest.get(self._place(self._taken + 1).address)
        if record is None or record.phase != "done":
            return None
        self._taken += 1
        return MESSAGE.load(record.read()["value"])

    def add(self, reply: Message) -> None:
        self._fresh.append(reply)

    async def record(self) -> None:
        for number, reply in enumerate(self._fresh, self._taken + 1):

            async def work(_: Frame, reply: Message = reply) -> Message:
                return reply

            await Step(self._place(number), "decision", MESSAGE, work).perform()

    def _place(self, number: int) -> Frame:
        # After a failure the model is asked afresh.
        return self._frame.at(segment(f"reply:{self._frame.scope.generation}", number))
