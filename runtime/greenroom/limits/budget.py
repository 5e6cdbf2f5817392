"""One budget for a run's whole tree."""

from collections.abc import Mapping, Sequence

from greenroom.core.journal.records import OUTCOMES, Record
from greenroom.limits.job_budget import JobBudget, require_price
from greenroom.schema.errors import LimitReached
from greenroom.schema.usage import Counts, Limits, Usage, add_counts, in_dollars


class Budget:
    """A run's limits, and what its calls have reserved, so that parallel calls cannot overspend together.

    `spent` is the run's live usage, by agent. The calls of a job's row must fit the budget of its `job` too.
    """

    def __init__(self, limits: Limits, spent: Mapping[str, Sequence[int]]) -> None:
        self.limits, self._spent = limits, spent
        self._reserved: dict[str, Counts] = {}
        self.job: JobBudget | None = None

    async def calls_left(self, reserves: Sequence[int], uses: Sequence[int], most: int) -> int:
        """How many more model calls the budget allows, up to `most`.

        Each `reserves` room for its longest reply, but leaves only what it `uses` to the next.
        """
        used = Counts(*add_counts(reserves, *self._spent.values(), *self._reserved.values()))
        each, limits, left = Counts(*uses), self.limits, [most]
        for limit, taken, by_each in (
            (limits.model_calls, used.model_calls, 1),
            (limits.tokens, Usage.of(used).tokens, Usage.of(each).tokens),
            (limits.cost, in_dollars(used.picodollars), in_dollars(each.picodollars)),
        ):
            if limit is not None and by_each:
                left.append(1 + int((float(limit) - float(taken)) // float(by_each)))
        if self.limits.tool_calls is not None:
            # Every reply but the last makes a tool call.
            left.append(self.limits.tool_calls - used.tool_calls + 1)
        return min(left)

    async def reserve(self, address: str, counts: Sequence[int]) -> None:
        """This replaces the step's earlier reservation, which an attempt that died may have left."""
        self._reserved.pop(address, None)
        wanted = Counts(*counts)
        total = Counts(*add_counts(wanted, *self._spent.values(), *self._reserved.values()))
        for name in "model_calls", "tool_calls", "tokens":
            limit = getattr(self.limits, name)
            if limit is not None and getattr(Usage.of(wanted), name) and getattr(Usage.of(total), name) > limit:
                raise _reached(name, f"{limit} {name.replace('_', ' ')}")
        if self.limits.cost is not None and wanted.model_calls:
            require_price("run", address, wanted)
            if in_dollars(total.picodollars) > self.limits.cost:
                raise _reached("cost", f"${self.limits.cost:f}")
        self._reserved[address] = wanted
        if self.job:
            await self.job.reserve(self, address, counts)

    def settle(self, record: Record) -> None:
        """The record says what was really used."""
        if self.job:
            self.job.settle(self, record)
        if record.usage or record.phase in OUTCOMES:
            self._reserved.pop(record.address, None)


def _reached(name: str, limit: str) -> LimitReached:
    return LimitReached(f"The run reached its limit of {limit}. To go on, resume it with limits=Limits({name}=...).")
