"""What a coordinator reports to its caller, whether or not anyone is reading a run's events."""

from collections.abc import Sequence
from dataclasses import dataclass

from greenroom.core.journal.records import Record
from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus
from greenroom.stores.entities import RunRow, UsageByAgent


@dataclass(slots=True)
class Progressed:
    """The run that was claimed as `row`, with `known` records, now has `cursor`. If it has `left`, no more follow."""

    row: RunRow
    known: int
    cursor: int
    left: bool


@dataclass(slots=True)
class Raised:
    """An interrupt is in the store."""

    row: RunRow
    record: Record


@dataclass(slots=True)
class Settled:
    """A run has paused or ended."""

    row: RunRow
    status: RunStatus
    error: Failure | None
    usage: UsageByAgent


@dataclass(slots=True)
class TakenOver:
    """A run goes on here, after its last owner crashed or stopped in the middle of it, at `cursor`."""

    row: RunRow
    cursor: int


@dataclass(slots=True)
class Crashed:
    """An actor has died. `runs` has the tenant and id of each run that it was working on, where that is known."""

    role: str
    name: str
    runs: Sequence[Sequence[str]] = ()


Report = Progressed | Raised | Settled | TakenOver | Crashed
