"""One budget for a run's whole tree."""

from collections.abc import Sequence

from greenroom.core.journal.records import Record
from greenroom.schema.errors import LimitReached
from greenroom.schema.usage import Limits, Usage
from greenroom.stores.protocol import UsageByAgent


class Budget:
    """A call reserves what it expects to use, so that parallel calls cannot overspend together."""

    def __init__(self) -> None:
        self.limits: Limits | None = None
        self._reserved: dict[str, Usage] = {}

    def reserve(self, address: str, counts: Sequence[int], spent: UsageByAgent) -> None:
        """This replaces the step's earlier reservation, which an attempt that died may have left."""
        self._reserved.pop(address, None)
        wanted = Usage(*counts)
        total = sum([*(Usage(*each) for each in spent.values()), *self._reserved.values()], wanted)
        for name in "model_calls", "tool_calls", "tokens":
            limit = getattr(self.limits, name)
            if limit is not None and getattr(wanted, name) and getattr(total, name) > limit:
                raise LimitReached(
                    f"The run reached its limit of {limit} {name.replace('_', ' ')}. "
                    f"To go on, resume it with limits=Limits({name}=...)."
                )
        self._reserved[address] = wanted

    def settle(self, record: Record) -> None:
        """The record says what was really used."""
        if self._reserved and (record.usage or record.phase in ("done", "failed", "stopped", "paused")):
            self._reserved.pop(record.address, None)
