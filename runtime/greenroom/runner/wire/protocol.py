"""The messages between the caller, the coordinator and the workers, as typed methods."""

from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from greenroom.core.callbacks.handlers import PickledCallbacks
from greenroom.core.journal.inbox import CancelMode, InterruptRecord
from greenroom.core.journal.protocol import Channel, Request, Reservation, RunIdentity
from greenroom.core.journal.records import FileChange, Past, Record, Snapshot, Spending
from greenroom.core.placement import Call, Placement
from greenroom.limits.permits import Acquire, Demand, Release, Throttled
from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus
from greenroom.stores.protocol import NewRun, RunRow, UsageByAgent
from greenroom.workspace.files import ChangeFile, ReadFiles

R = TypeVar("R")

# The share of a core at which a worker has no room for more work.
SATURATED = 0.8


@dataclass(slots=True)
class Settings:
    """A coordinator's settings. `owner` names it in the store. Without a `root`, runs can be cancelled but not run."""

    store: str
    owner: str
    root: Placement | None
    can_kill: bool = False


@dataclass(slots=True)
class TaskUpdate:
    """What a running task must know about its run."""

    interrupts: list[InterruptRecord]
    cancel_mode: CancelMode | None
    subscription: int
    pausing: bool
    limited: bool
    steering: Sequence[bytes]
    # With a cancel_mode of "now": how long effects that have begun get to finish.
    grace: float = 0


@dataclass(slots=True)
class Assignment:
    """One attempt at a step, for a worker to make."""

    task: int
    run: RunIdentity
    intent: Record
    call: Call
    update: TaskUpdate


@dataclass(slots=True)
class Reply:
    """A dispatched step's outcome, or None if it was lost, and the interrupts inside it."""

    outcome: Record | None
    interrupts: list[InterruptRecord]


@dataclass(slots=True)
class Delta:
    """Text at `offset` in a reply. The coordinator sets `cursor`."""

    address: str
    agent: str
    channel: Channel
    offset: int
    text: str
    cursor: int = 0


@dataclass(slots=True)
class Ending:
    """How a run stands when work on it stops."""

    record: Record
    usage: UsageByAgent
    open_interrupts: list[InterruptRecord]


WIRE_TYPES: tuple[type, ...] = (
    *(Record, Delta, Reply, Call, Placement, Assignment, TaskUpdate, RunIdentity),
    *(InterruptRecord, Snapshot, NewRun, RunRow, Ending, Failure, Past, Spending),
    *(Reservation, ReadFiles, ChangeFile, FileChange, Acquire, Release, Throttled, Demand),
)


class Services(Protocol):
    """The one way to the workspace, the budget and permits."""

    def request(self, task: int | None, request: Request[R]) -> Awaitable[R]:
        """Permits belong to a connection, so a request for one names no task."""


class ToCoordinator(Protocol):
    """What the caller asks."""

    async def start(self, run: NewRun, callbacks: PickledCallbacks | None = None) -> RunRow | None:
        """Record a run and begin it. None if its id is taken or its session is busy."""

    async def drive(
        self, tenant: str, run_id: str, claim: Sequence[RunStatus], callbacks: PickledCallbacks | None = None
    ) -> Ending | None:
        """Claim a run whose status is in `claim`, and wait for its ending. None if it is not ours."""

    def nudge(self, tenant: str, run_id: str) -> None:
        """There is something new in this run's inbox."""

    def watch(self, tenant: str, run_id: str, watching: bool) -> None: ...

    def report_endings(self) -> None:
        """From now on, tell the caller whenever a run has `ended`."""

    def warm(self, placements: Sequence[Placement]) -> None: ...

    def rescale(self, loads: Mapping[str, float], spare_cores: int) -> None:
        """The share of a core that each worker wanted in the last second, and the room for more workers."""

    def note_throttling(self, endpoint: str) -> None:
        """This model endpoint is throttling, so calls to it need a permit."""

    def dismiss(self, worker: str) -> None:
        """This worker has died or fallen silent, though its connection may not show it."""

    async def close(self) -> None:
        """Stop all work so that it can be resumed."""


class ToCaller(Services, Protocol):
    """What a coordinator asks of the caller."""

    def publish(self, tenant: str, run_id: str, items: Sequence[Record | Delta]) -> None: ...

    def ended(self, row: RunRow, cursor: int) -> None:
        """The run that was claimed as `row` has an ending at `cursor`."""

    def wake(self, tenant: str, run_id: str) -> None:
        """This run has been answered from within, and needs a driver."""

    async def start_worker(self, name: str, placement: Placement) -> None: ...

    async def stop_worker(self, name: str) -> None: ...


class ToWorker(Protocol):
    """What a coordinator tells a worker."""

    def assign(self, assignment: Assignment) -> None: ...

    def update(self, task: int, update: TaskUpdate) -> None: ...

    def note_throttling(self, endpoint: str) -> None: ...

    async def settle(self) -> None:
        """Let callbacks finish and connections close, before the Runner closes."""


class FromWorker(Services, Protocol):
    """What a worker asks, on behalf of one of its tasks."""

    def hello(self, name: str, placement: Placement, held: Sequence[Assignment]) -> Awaitable[None]:
        """`held` are effects that the worker began for a coordinator that has since died."""

    def append(self, task: int, record: Record) -> None: ...

    def commit(self, task: int) -> Awaitable[None]: ...

    def save(self, task: int, snapshot: Snapshot) -> None: ...

    async def load(self, task: int, scope: int) -> tuple[Snapshot | None, list[Record]]: ...

    async def earlier_turns(self, task: int) -> Past: ...

    def show(self, task: int, delta: Delta) -> None: ...

    def dispatch(self, task: int, intent: Record, call: Call) -> Awaitable[Reply]: ...

    def join(self, task: int, intent: Record) -> Awaitable[Reply]: ...

    async def run_left(self, task: int) -> None:
        """Resolves once the task's run is no longer being driven."""

    def finish(self, task: int, outcome: Record | None) -> Awaitable[None]:
        """Resolves once the outcome is safe, so that the worker can forget it."""
