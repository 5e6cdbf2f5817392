"""What the Runner needs from a store."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from greenroom.core.addresses import ROOT_SCOPE, name_of
from greenroom.core.journal.inbox import Answer, InterruptRecord, Note, Signal
from greenroom.core.journal.records import Past, Record, Snapshot
from greenroom.schema.errors import Conflict, Failure
from greenroom.schema.events import RunStatus, StepKind
from greenroom.schema.usage import Usage
from greenroom.stores.job_records import BudgetUse, Charge, Grade, JobActivity, Reached, SampleInfo, StoredJob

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


class JobStore(Protocol):
    """The part of a Store that holds jobs."""

    async def job(self, tenant: str, job: str) -> StoredJob | None: ...

    async def open_job(self, job: StoredJob, at: float, limit: int | None = None) -> None:
        """Begin a submission, which replaces any earlier one.

        It empties the queue, lifts a halt, and drops another scorer's scores and the refusals up to row `limit`.
        """

    async def add_samples(self, job: StoredJob, samples: NewSamples) -> bool:
        """False, with nothing written, if the submission has been replaced or stopped."""

    async def finish_submission(self, job: StoredJob, at: float, total: int | None, reached: Reached) -> None:
        """Record that every sample is in the store, and give the job its `keeper`."""

    async def stop_job(self, job: StoredJob, halt: Failure | None = None) -> None:
        """Empty the queue and take the keeper away. Without a `halt`, only if the submission is still this one."""

    async def halt_job(self, tenant: str, job: str, halt: Failure, *, unless_any_completed: bool = False) -> None:
        """Let no more rows be claimed until the next submission. The first reason stands."""

    async def job_lanes(self, claimant: Claimant, limit: int) -> list[JobLane]:
        """For each job that the claimant serves, up to `limit` new, answered, due or orphaned rows that have room."""

    async def take_rows(self, claimant: Claimant, runs: Sequence[RunRow]) -> list[RunRow]:
        """As `take`, but it takes none if one of their jobs has stopped or would exceed its concurrency."""

    async def statuses(self, tenant: str, job: str, run_ids: Collection[str]) -> dict[str, RunStatus]:
        """Of those of these runs that are in the job. One that is due to wake counts as running."""

    async def job_activity(self, tenant: str, job: str) -> JobActivity: ...

    async def job_usage(self, tenant: str, job: str) -> list[int]:
        """The sum of its runs' counts, each as of its latest ending."""

    async def samples(self, tenant: str, job: str, status: RunStatus, after: int, limit: int) -> list[StoredSample]:
        """A page of a job's runs, in the order of their keys."""

    async def refusals(
        self, tenant: str, job: str, after: SampleInfo | None, limit: int
    ) -> list[tuple[SampleInfo, Failure]]:
        """A page of the samples that could not become runs."""

    async def scored_runs(self, tenant: str, job: str) -> list[ScoredRun]:
        """All of a job's runs, oldest first."""

    async def take_unscored(self, owner: str, root: str, scorer: str, limit: int) -> list[StoredSample]:
        """Claim completed samples that wait for this scorer. They are the owner's while its lease is alive."""

    async def release_unscored(self, owner: str, runs: Collection[int]) -> None: ...

    async def save_grade(self, job: StoredJob, run_id: str, grade: Grade, epoch: int | None = None) -> None:
        """Replace a run's grade, if the job's scorer is still the same and a claimed sample still in this `epoch`."""

    async def budget_use(self, tenant: str, job: str, holder: str) -> BudgetUse: ...

    async def spend(self, tenant: str, job: str, holder: str, own: Charge, busy: bool, most: Charge | None) -> bool:
        """Replace a holder's total, which is `busy` for one lease. False if the others' has passed `most`."""


class Store(JobStore, Protocol):
    """Where runs are kept. Every write is atomic, is safe to repeat, and raises StoreError if the store fails."""

    async def create(self, owner: str | None, runs: Sequence[NewRun]) -> list[RunRow | Conflict | None]:
        """Record new runs.

        None stands for a run whose id is taken or whose session is busy, a Conflict for one in another root's session.
        """

    async def claim(
        self, run: int, owner: str | None, statuses: Sequence[RunStatus], version: str | None = None
    ) -> RunRow | None:
        """Take a run in a new epoch, unless another owner's lease is alive or its session has moved on.

        A queued run stays queued until its turn has come. With no `owner`, the run is left for a worker.
        """

    async def ready(self, claimant: Claimant, limit: int) -> list[RunRow]:
        """Runs that have work and that the claimant may take: new, answered, due and orphaned ones.

        A worker gets the oldest of every tenant, root and priority, which may come to more than `limit`.
        """

    async def ready_among(self, claimant: Claimant, runs: Collection[int]) -> list[RunRow]:
        """Those of these runs that have work and no other live owner, and the turns queued ahead of them."""

    async def take(self, claimant: Claimant, runs: Sequence[RunRow]) -> list[RunRow]:
        """Claim those of these ready runs that nobody has claimed since, without waiting for any rival."""

    async def take_children(self, parent: RunRow, children: Sequence[RunRow]) -> list[RunRow] | None:
        """Put to work, in a new epoch, those that are still as they were read. None if the parent's epoch has moved."""

    async def children(self, run: int, *, running: bool = False) -> list[RunRow]:
        """Oldest first. Whatever is sent to a child is also counted in the inbox of each run above it."""

    async def descendants(self, run: int) -> list[RunRow]:
        """Oldest first."""

    async def lineage(self, run: int) -> list[RunRow]:
        """From the top of a run's tree down to the run."""

    async def keep(self, owner: str, run: int | None = None) -> None:
        """Make a paused run this owner's to take up, or all those of its roots that nobody else would take."""

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]: ...

    async def renew(self, owner: str) -> None: ...

    async def release(self, owner: str, runs: Sequence[int] | None = None, retry_at: float | None = None) -> None:
        """Let others claim some of this owner's runs, or all of them, without waiting out the lease.

        They are not ready until `retry_at`.
        """

    async def owned(self, owner: str) -> dict[int, tuple[int, int, int]]:
        """The epoch, inbox count and count of readers of each run that this owner holds."""

    async def register(self, claimant: Claimant) -> None:
        """Record a claimant, or its new state. It counts while its lease is alive."""

    async def workers(self) -> list[WorkerSummary]: ...

    async def versions(self) -> list[VersionSummary]: ...

    async def save_roots(self, roots: Sequence[RootInfo]) -> None: ...

    async def roots(self) -> dict[str, RootInfo]: ...

    async def progress(self, runs: Collection[int]) -> dict[int, int | None]:
        """None for each of these runs that has paused or ended. Any other that has readers gives a number.

        That number changes with each new record or piece of live text.
        """

    async def add_reader(self, run: int) -> None:
        """Ask the run's owners to save its text as it comes."""

    async def save_text(self, text: Sequence[tuple[int, bytes]], over: Sequence[int]) -> None:
        """Delete the live text of the runs that are `over`, and add packed text to others."""

    async def live_text(self, run: int, after: int) -> list[tuple[int, Any]]:
        """What was saved, unpacked, each with the number to read on from."""

    async def announce(self, runs: Sequence[int] = ()) -> None:
        """Tell listeners that these runs have moved or, with none, that there is work. It may be lost."""

    async def listen(self, heard: Callable[[Sequence[int]], None]) -> None:
        """Pass on what is announced, until cancelled or cut off."""

    async def answer(self, run: int, answers: Mapping[str, Answer], owner: str | None = None) -> None:
        """Record all the answers or none. Raises Conflict if one differs from an earlier answer.

        A paused run is set aside for `owner`, who is about to claim it.
        """

    async def answer_tree(
        self,
        answers: Mapping[int, Mapping[str, Answer]],
        owner: str | None = None,
        notes: Sequence[tuple[int, Note]] = (),
    ) -> None:
        """The same for several runs of one tree, by their keys. The notes are sent in the same write."""

    async def send(self, run: int, note: Note, owner: str | None = None) -> bool:
        """Leave a note, such as a cancel, for the run's present or next owner. False if it had already ended."""

    async def signal(self, run: int, signal: Signal, owner: str | None = None) -> bool:
        """Put a message in a run's mailbox. False if it has had one with this id.

        Otherwise it raises Conflict if the run has ended, or has MAX_UNREAD_SIGNALS unread.
        """

    async def signals(self, run: int, name: str, after: int, limit: int) -> dict[int, Signal]:
        """The oldest unread messages of this name, in order, by the inbox count at which each came."""

    async def inbox(self, run: int, reach: Reach = "all") -> Inbox: ...

    async def find(self, tenant: str, run_id: str) -> RunRow | None: ...

    async def stored(self, tenant: str, run_ids: Sequence[str]) -> dict[str, StoredRun]:
        """Those of these runs that exist, by id."""

    async def jobs(self, where: RunFilter, before: str | None = None) -> list[str]:
        """The jobs with a chosen run, newest first."""

    async def sessions(self, where: RunFilter, before: tuple[float, str] | None = None) -> list[SessionSummary]:
        """Those with a chosen run, the most recently updated first, without their titles."""

    async def count(self, listing: Listing, where: RunFilter) -> int:
        """How long a listing is, over all its pages."""

    async def usage(self, tenant: str, session: str | None) -> Usage:
        """The sum over a tenant's runs, or over those of one session, up to their latest records."""

    async def runs(self, where: RunFilter) -> list[RunRow]:
        """Newest first."""

    async def open_interrupts(self, where: RunFilter) -> list[tuple[str, InterruptRecord]]:
        """Unanswered interrupts with their run ids, oldest first."""

    async def answered_interrupts(self, where: RunFilter) -> list[tuple[str, InterruptRecord]]:
        """Answered interrupts with their run ids, newest first. Waits are left out."""

    async def records(self, run: int, after: int = 0, limit: int | None = None) -> list[Record]: ...

    async def latest_records(self, runs: Sequence[RunRow]) -> dict[int, list[Record]]:
        """For each of these claimed runs, by key, its latest ending and all that follows it."""

    async def blobs(self, tenant: str, run: int, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
        """Blobs that were written with this run's records. Each is kept until the last run that wrote it is pruned."""

    async def scope(self, run: int, scope: int, since: int = 0) -> tuple[Snapshot | None, list[Record]]:
        """An invocation's snapshot, its records from that round on, and those outside any round.

        A caller that has a snapshot of the round `since` is given only a later one, and the records from either on.
        """

    async def past(
        self, tenant: str, session: str, before: int | None = None, scope: int = ROOT_SCOPE, since: str | None = None
    ) -> Past:
        """One scope of a session's runs, from their latest snapshot up to but not including the run `before`.

        If the session has a run with the id `since`, this starts there instead, unless a later run has a snapshot.
        """

    async def memory(self, tenant: str, scope: str) -> StoredNotes: ...

    async def write_note(self, run: RunRow, write: NoteWrite) -> bool:
        """False, with nothing written, if the scope's revision or the run's epoch has moved."""

    async def clear_memory(self, tenant: str, scope: str) -> None: ...

    async def prune(self, tenant: str, older_than: float, job: str | None = None) -> int:
        """Delete finished runs, a whole tree, session or job at a time, and return how many.

        A job that has not reached the end of its rows stays, unless it is `job`: then only that one goes.
        """

    async def next_tick(self, schedule: StoredSchedule, upcoming: float, passed: float | None = None) -> float:
        """A schedule's next tick. It becomes `upcoming` if the schedule is new, or if it is still `passed`."""

    async def limit_use(self, name: str, holder: str) -> LimitUse: ...

    async def lease(self, lease: Lease) -> bool:
        """False if it is refused. Its `held` and `wanted` replace the holder's earlier ones, and last for one lease."""

    async def due_notices(self, roots: Sequence[str], limit: int) -> list[Notice]:
        """The open interrupts of these roots that nobody has been told of, and that nobody has claimed."""

    async def claim_notices(self, notices: Sequence[Notice]) -> list[Notice]:
        """Those that were unclaimed. They are now the caller's, for one lease."""

    async def keep_notices(self, notices: Sequence[Notice], *, delivered: bool) -> None:
        """Renew the lease on claimed notices, or record that they have been delivered."""

    async def usage_so_far(self, runs: Sequence[int]) -> dict[int, Usage]:
        """For those of these runs that are at work, their usage up to their latest record."""

    async def count_unfinished(self) -> dict[RunStatus, int]:
        """Over all tenants. A run with work to do that nobody owns counts as queued."""

    async def close(self) -> None: ...
