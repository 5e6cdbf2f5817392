"""One budget for a run's whole tree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from greenroom.core.journal.protocol import Request, Reservation
from greenroom.core.journal.records import OUTCOMES, Record
from greenroom.schema.errors import LimitReached
from greenroom.schema.usage import Limits, Usage


@dataclass(slots=True)
class CallsLeft(Request[int]):
    """A request for how many more model calls that use `counts` each the budget allows, up to `most`."""

    service = "budget"
    counts: Sequence[int]
    most: int


class Budget:
    """A run's limits, and what its calls have reserved, so that parallel calls cannot overspend together.

    `spent` is the run's live usage, by agent.
    """

    def __init__(self, limits: Limits, spent: Mapping[str, Sequence[int]]) -> None:
        self.limits, self._spent = limits, spent
        self._reserved: dict[str, Usage] = {}

    async def serve(self, request: Reservation | CallsLeft) -> int | None:
        if isinstance(request, CallsLeft):
            return self._calls_left(request)
        self._reserve(request)
        return None

    def _calls_left(self, request: CallsLeft) -> int:
        used = Usage(*map(sum, zip(*self._spent.values(), *self._reserved.values(), strict=True)))
        each, left = Usage(*request.counts), [request.most]
        for name in "model_calls", "tokens":
            if (limit := getattr(self.limits, name)) is not None and getattr(each, name):
                left.append(int((limit - (getattr(used, name) or 0)) // getattr(each, name)))
        if self.limits.tool_calls is not None:
            # Every reply but the last makes a tool call.
            left.append(self.limits.tool_calls - used.tool_calls + 1)
        return min(left)

    def _reserve(self, request: Reservation) -> None:
        """This replaces the step's earlier reservation, which an attempt that died may have left."""
        self._reserved.pop(request.address, None)
        wanted = Usage(*request.counts)
        total = sum([*(Usage(*each) for each in self._spent.values()), *self._reserved.values()], wanted)
        for name in "model_calls", "tool_calls", "tokens":
            limit = getattr(self.limits, name)
            if limit is not None and getattr(wanted, name) and getattr(total, name) > limit:
                raise LimitReached(
                    f"The run reached its limit of {limit} {name.replace('_', ' ')}. "
                    f"To go on, resume it with limits=Limits({name}=...)."
                )
        self._reserved[request.address] = wanted

    def settle(self, record: Record) -> None:
        """The record says what was really used."""
        if record.usage or record.phase in OUTCOMES:
            self._reserved.pop(record.address, None)
