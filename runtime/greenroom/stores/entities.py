"""What goes into a store and comes out of it: runs, writes, filters, owners and leases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from greenroom.core.addresses import name_of
from greenroom.core.journal.inbox import InterruptRecord, Note
from greenroom.core.journal.records import Record, Snapshot
from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus, StepKind
from greenroom.schema.usage import Usage
from greenroom.stores.job_records import Grade, SampleInfo

LEASE_SECONDS = 12.0
WORKING: tuple[RunStatus, ...] = ("queued", "running")
# A run with one of these has no result yet, and needs no person to get on.
UNDER_WAY: tuple[RunStatus, ...] = (*WORKING, "waiting")
UNFINISHED: tuple[RunStatus, ...] = (*UNDER_WAY, "paused")
MAX_UNREAD_SIGNALS = 1000
UsageByAgent = dict[str, list[int]]
Listing = Literal["runs", "interrupts", "decisions", "sessions", "jobs"]
# Of a run's interrupts: those that a replay can still reach, or those whose answer, if any, no owner has taken.
Reach = Literal["all", "live", "untaken"]
_UNBOUNDED = 2**63 - 1


@dataclass(slots=True)
class NewRun:
    """A run to be recorded. `created` is its first record, which holds its input and settings.

    A fork starts with `inherited` records after it, and with the `answers` to the interrupts among them.
    With `queue`, it waits its turn in a busy session. One that is `submitted` waits for a worker.
    A child is refused, with all beside it, unless its `parent` has that epoch. That is 0 for one made along with it.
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
    version: str | None = None
    deadline: float | None = None
    submitted: bool = False
    parent: str | None = None
    parent_epoch: int = 0


@dataclass(slots=True)
class RunRow:
    """A run's row in the store.

    `inbox_count` counts the answers and notes sent to the run. `cursor` and `usage` are as of its last ending.
    A `stuck` run has failed because the code changed. It keeps its session, so that it stays resumable.
    `version` is that of the code that started it. A child's `root` is a path, which starts at the root of its tree.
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
    version: str | None = None
    readers: int = 0
    parent: str | None = None
    has_children: bool = False

    @property
    def top_root(self) -> str:
        """The root whose code the run needs."""
        return self.root if self.parent is None else name_of(self.root.partition("/")[0])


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
class TakenAnswer:
    """The number that a run's owner gives an answer. For a wait it gives the answer too, which may use up a signal."""

    interrupt: str
    number: int
    answer: bytes | None = None
    signal: str | None = None


@dataclass(slots=True)
class Write:
    """One run's share of a group commit. `withdrawn` names interrupts that need no answer any more."""

    run: int
    epoch: int
    records: list[Record] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)
    settlement: Settlement | None = None
    taken: list[TakenAnswer] = field(default_factory=list)
    # The numbers of records that `scope` is to leave out from now on.
    superseded: list[int] = field(default_factory=list)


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
class NewSamples:
    """Samples that a job has read: those with no run yet, those with one, and those that cannot have one.

    The failed runs that are `retried` are queued again, with the `note`. If `to_score`, workers score the samples.
    """

    new: list[tuple[SampleInfo, NewRun]] = field(default_factory=list)
    known: list[tuple[SampleInfo, RunRow]] = field(default_factory=list)
    refused: list[tuple[SampleInfo, Failure]] = field(default_factory=list)
    retried: list[RunRow] = field(default_factory=list)
    note: Note | None = None
    to_score: bool = False


@dataclass(frozen=True, slots=True)
class JobLane:
    """How many of a job's rows are at work anywhere, and those at its front, each with the bytes of its input."""

    at_work: int
    payer: str | None
    ready: list[tuple[RunRow, int]]


@dataclass(frozen=True, slots=True)
class StoredSample:
    """One of a job's runs, with the bytes of its input."""

    row: RunRow
    size: int
    info: SampleInfo
    grade: Grade


@dataclass(frozen=True, slots=True)
class ScoredRun:
    """One of a job's runs, with its scores and its row's short columns, if it has any."""

    row: RunRow
    scores: dict[str, float]
    labels: dict[str, str]


@dataclass(frozen=True, slots=True)
class SessionSummary:
    """A session in a listing: how many runs it has, and their usage, each as of its latest pause or end.

    `title` is the first words of its first run's input.
    """

    session: str
    runs: int
    updated_at: float
    usage: Usage
    root: str
    first_run_id: str
    title: str = ""

    @property
    def cursor(self) -> str:
        """Its place in the listing, which stays put when the session has another turn."""
        return f"{self.updated_at!r}:{self.session}"


@dataclass(frozen=True, slots=True)
class RunFilter:
    """A choice of runs to list. A tenant of None is for the Runner's own upkeep, which covers all of them.

    `text` is looked for in the names of jobs. For runs and sessions it only narrows the choice, to those whose
    id, session or stored input may hold it. `after_interrupt` is a run's id and an interrupt's.
    """

    tenant: str | None
    status: Sequence[RunStatus] = ()
    session: str | None = None
    root: str | None = None
    job: str | None = None
    unowned: bool = False
    unfinished: bool = False
    before: int | None = None
    limit: int = 100
    created_since: float | None = None
    created_before: float | None = None
    text: str | None = None
    after_interrupt: tuple[str, str] | None = None


@dataclass(slots=True)
class Claimant:
    """A coordinator, as the store knows it.

    One that is "open" claims the runs that it keeps, and one that is "working" any run of its roots.
    The other two states are what these become when their Runner stops.
    It claims the rows of the jobs whose `submissions` its Runner follows and, as a worker, of those whose program
    is among its `definitions`, which are digests by root. Its Runner's `shards` share a job's concurrency evenly.
    """

    owner: str
    name: str = ""
    roots: Sequence[str] = ()
    version: str | None = None
    max_runs: int = 0
    state: Literal["open", "working", "closing", "draining"] = "open"
    definitions: dict[str, str] = field(default_factory=dict)
    submissions: Sequence[str] = ()
    shards: int = 1


@dataclass(frozen=True, slots=True)
class RootInfo:
    """What workers have registered of a root. `schema` is the JSON Schema of a graph's input."""

    name: str
    kind: StepKind
    schema: dict[str, Any]
    redacts: bool
    version: str | None = None


@dataclass(frozen=True, slots=True)
class WorkerSummary:
    """A live worker in a listing. `running` counts its runs at work, in all tenants."""

    name: str
    roots: tuple[str, ...]
    version: str | None
    running: int
    max_runs: int
    draining: bool


@dataclass(frozen=True, slots=True)
class VersionSummary:
    """How many unfinished runs of a root, in all tenants, one version of its code started."""

    root: str
    version: str | None
    runs: int


@dataclass(slots=True)
class LimitUse:
    """How a rate limit stands at the store's time `now`.

    `requests` and `tokens` are the last minute's. `others` has, for each other holder, how many requests it has in
    flight and how many it would like to have.
    """

    now: float
    requests: int
    tokens: int
    blocked_until: float
    others: list[tuple[int, int]]


@dataclass(slots=True)
class Lease:
    """A holder's claim on a rate limit. It is refused if the LimitUse has gone past one of the `most_` fields.

    `requests` and `tokens` are charged to `second`, and `refunds` are tokens given back to earlier seconds.
    """

    name: str
    holder: str
    second: int
    requests: int = 0
    tokens: int = 0
    refunds: dict[int, int] = field(default_factory=dict)
    blocked_until: float = 0
    held: int = 0
    wanted: int = 0
    most_requests: int = _UNBOUNDED
    most_tokens: int = _UNBOUNDED
    most_held: int = _UNBOUNDED


@dataclass(slots=True)
class Notice:
    """An interrupt that `on_interrupt` is to be told of. `run` is its run's key."""

    run: int
    tenant: str
    run_id: str
    interrupt: InterruptRecord


@dataclass(slots=True)
class StoredNotes:
    """The memory of one tenant and scope. Each change to any of its notes raises `revision`."""

    revision: int
    notes: dict[str, str]


@dataclass(slots=True)
class NoteWrite:
    """A note's new text, worked out from its scope at `revision`. Empty text deletes the note.

    The writer's run gets an empty snapshot of the scope `receipt` with it, by which a later attempt knows it is done.
    """

    scope: str
    revision: int
    name: str
    text: str
    receipt: int


@dataclass(frozen=True, slots=True)
class StoredSchedule:
    """A schedule, as the store knows it. Its input stays with the workers' code."""

    tenant: str
    root: str
    id: str
    cron: str
    zone: str
