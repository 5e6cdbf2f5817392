"""What the Runner needs from a store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from greenroom.core.addresses import ROOT_SCOPE
from greenroom.core.journal.inbox import Answer, InterruptRecord, Note
from greenroom.core.journal.records import Past, Record, Snapshot
from greenroom.schema.errors import Conflict
from greenroom.schema.events import RunStatus
from greenroom.schema.usage import Usage

LEASE_SECONDS = 12.0
WORKING: tuple[RunStatus, ...] = ("queued", "running")
UNFINISHED: tuple[RunStatus, ...] = (*WORKING, "paused")
UsageByAgent = dict[str, list[int]]
Listing = Literal["runs", "interrupts", "sessions", "jobs"]


@dataclass(slots=True)
class NewRun:
    """A run to be recorded. `created` is its first record, which holds its input and settings.

    A fork starts with `inherited` records after it, and with the `answers` to the interrupts among them.
    """

    tenant: str
    run_id: str
    root: str
    created: Record
    session: str | None = None
    job: str | None = None
    queue: bool = False
    inherited: list[Record] = field(default_factory=list)
    answers: dict[str, bytes] = field(default_factory=dict)


@dataclass(slots=True)
class RunRow:
    """A run's row in the store.

    `inbox_count` counts the answers and notes sent to the run. `cursor` and `usage` are as of its last ending.
    A `stuck` run has failed because the code changed. It keeps its session, so that it stays resumable.
    """

    key: int
    tenant: str
    run_id: str
    root: str
    session: str | None
    job: str | None
    status: RunStatus
    owner: str | None
    epoch: int
    inbox_count: int
    cursor: int
    created_at: float
    updated_at: float
    wake_at: float | None
    stuck: bool
    usage: UsageByAgent


@dataclass(slots=True)
class Settlement:
    """The end of an owner's turn at a run. It is refused if the run's `inbox_count` is no longer this one."""

    status: RunStatus
    ending: Record
    usage: UsageByAgent
    inbox_count: int = 0
    wake_at: float | None = None
    stuck: bool = False


@dataclass(slots=True)
class Write:
    """One run's share of a group commit. `withdrawn` names interrupts that need no answer any more."""

    run: int
    epoch: int
    records: list[Record] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)
    settlement: Settlement | None = None


# "inbox_count": everything but the settlement was written. "stale": nothing was.
Verdict = Literal["written", "inbox_count", "stale"]


@dataclass(slots=True)
class Inbox:
    """A run's interrupts, with any answers, and the notes sent to it."""

    inbox_count: int
    interrupts: list[InterruptRecord]
    notes: list[Note]


@dataclass(slots=True)
class StoredRun:
    """A run's row, first record and latest ending. `ending` is None while the run has work to do."""

    row: RunRow
    created: Record
    ending: Record | None
    open_interrupts: list[InterruptRecord]


@dataclass(frozen=True, slots=True)
class SessionSummary:
    """A session in a listing: how many runs it has, and their usage, each as of its latest pause or end."""

    session: str
    runs: int
    updated_at: float
    usage: Usage

    @property
    def cursor(self) -> str:
        """Its place in the listing, which stays put when the session has another turn."""
        return f"{self.updated_at!r}:{self.session}"


@dataclass(frozen=True, slots=True)
class RunFilter:
    """A choice of runs to list. A tenant of None is for the Runner's own upkeep, which covers all of them.

    `text` is looked for in the names of sessions and jobs. For runs it only narrows the choice, to those whose
    id, session or stored input may hold it. `after_interrupt` is a run's id and an interrupt's.
    """

    tenant: str | None
    status: Sequence[RunStatus] = ()
    session: str | None = None
    root: str | None = None
    job: str | None = None
    due_by: float | None = None
    updated_since: float | None = None
    unowned: bool = False
    unfinished: bool = False
    before: int | None = None
    limit: int = 100
    created_since: float | None = None
    created_before: float | None = None
    text: str | None = None
    after_interrupt: tuple[str, str] | None = None


class Store(Protocol):
    """Where runs are kept. Every write is atomic, is safe to repeat, and raises StoreError if the store fails."""

    async def create(self, owner: str | None, runs: Sequence[NewRun]) -> list[RunRow | Conflict | None]:
        """Record new runs.

        None stands for a run whose id is taken or whose session is busy, a Conflict for one in another root's session.
        """

    async def claim(self, run: int, owner: str, statuses: Sequence[RunStatus]) -> RunRow | None:
        """Take a run in a new epoch, unless another owner's lease is alive or its session is busy."""

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]: ...

    async def renew(self, owner: str) -> None: ...

    async def release(self, owner: str, run: int | None = None) -> None:
        """Let others claim one of this owner's runs, or all of them, without waiting out the lease."""

    async def owned(self, owner: str) -> dict[int, tuple[int, int]]:
        """The epoch and inbox count of each run that this owner holds."""

    async def answer(self, run: int, answers: Mapping[str, Answer]) -> None:
        """Record all the answers or none. Raises Conflict if one differs from an earlier answer."""

    async def send(self, run: int, note: Note) -> bool:
        """Leave a note, such as a cancel, for the run's present or next owner. False if it had already ended."""

    async def inbox(self, run: int) -> Inbox: ...

    async def find(self, tenant: str, run_id: str) -> RunRow | None: ...

    async def stored(self, tenant: str, run_ids: Sequence[str]) -> dict[str, StoredRun]:
        """Those of these runs that exist, by id."""

    async def jobs(self, where: RunFilter, before: str | None = None) -> dict[str, dict[RunStatus, int]]:
        """For each job with a chosen run, newest first, how many of all its runs have each status."""

    async def sessions(self, where: RunFilter, before: tuple[float, str] | None = None) -> list[SessionSummary]:
        """Those with a chosen run, the most recently updated first."""

    async def count(self, listing: Listing, where: RunFilter) -> int:
        """How long a listing is, over all its pages."""

    async def usage(self, tenant: str, session: str | None) -> Usage:
        """The sum over a tenant's runs, or over those of one session."""

    async def runs(self, where: RunFilter) -> list[RunRow]:
        """Newest first; with `due_by`, soonest due first."""

    async def open_interrupts(self, where: RunFilter) -> list[tuple[str, InterruptRecord]]:
        """Unanswered interrupts with their run ids, oldest first."""

    async def records(self, run: int, after: int = 0, limit: int | None = None) -> list[Record]: ...

    async def blobs(self, tenant: str, run: int, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
        """Blobs that were written with this run's records. Each is kept until the last run that wrote it is pruned."""

    async def scope(self, run: int, scope: int) -> tuple[Snapshot | None, list[Record]]:
        """An invocation's snapshot, its records from that round on, and those outside any round."""

    async def past(self, tenant: str, session: str, before: int | None = None, scope: int = ROOT_SCOPE) -> Past:
        """One scope of a session's runs, from their latest snapshot up to but not including the run `before`."""

    async def save_job(self, tenant: str, job: str, at: float, total: int | None = None) -> None:
        """Record that a job is going through its rows or, with their `total`, that it has reached their end."""

    async def prune(self, tenant: str, older_than: float, job: str | None = None) -> int:
        """Delete finished runs, a whole session or job at a time, and return how many.

        A job that has not reached the end of its rows stays, unless it is `job`: then only that one goes.
        """

    async def close(self) -> None: ...
