"""One budget for a run's whole tree."""

from collections.abc import Mapping, Sequence

from greenroom.core.journal.protocol import Reservation
from greenroom.core.journal.records import OUTCOMES, Record
from greenroom.schema.errors import LimitReached
from greenroom.schema.usage import Limits, Usage


class Budget:
    """A run's limits, and what its calls have reserved, so that parallel calls cannot overspend together.

    `spent` is the run's live usage, by agent.
    """

    def __init__(self, limits: Limits, spent: Mapping[str, Sequence[int]]) -> None:
        self.limits, self._spent = limits, spent
        self._reserved: dict[str, Usage] = {}

    async def serve(self, request: Reservation) -> None:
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
