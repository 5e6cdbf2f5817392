"""What the Runner needs from a store."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from greenroom.core.addresses import ROOT_SCOPE
from greenroom.core.journal.inbox import Answer, InterruptRecord, Note, Signal
from greenroom.core.journal.records import Past, Record, Snapshot
from greenroom.schema.errors import Conflict, Failure
from greenroom.schema.events import RunStatus
from greenroom.schema.usage import Usage
from greenroom.stores import entities, job_records
from greenroom.stores.entities import Claimant, Notice, RunFilter, RunRow, StoredSample
from greenroom.stores.job_records import Charge, SampleInfo, StoredJob


class JobStore(Protocol):
    """The part of a Store that holds jobs."""

    async def job(self, tenant: str, job: str) -> StoredJob | None: ...

    async def open_job(self, job: StoredJob, at: float, limit: int | None = None) -> None:
        """Begin a submission, which replaces any earlier one.

        It empties the queue, lifts a halt, and drops another scorer's scores and the refusals up to row `limit`.
        """

    async def add_samples(self, job: StoredJob, samples: entities.NewSamples) -> bool:
        """False, with nothing written, if the submission has been replaced or stopped."""

    async def finish_submission(
        self, job: StoredJob, at: float, total: int | None, reached: job_records.Reached
    ) -> None:
        """Record that every sample is in the store, and give the job its `keeper`."""

    async def stop_job(self, job: StoredJob, halt: Failure | None = None) -> None:
        """Empty the queue and take the keeper away. Without a `halt`, only if the submission is still this one."""

    async def halt_job(self, tenant: str, job: str, halt: Failure, *, unless_any_completed: bool = False) -> None:
        """Let no more rows be claimed until the next submission. The first reason stands."""

    async def job_lanes(self, claimant: Claimant, limit: int) -> list[entities.JobLane]:
        """For each job that the claimant serves, up to `limit` new, answered, due or orphaned rows that have room."""

    async def take_rows(self, claimant: Claimant, runs: Sequence[RunRow]) -> list[RunRow]:
        """As `take`, but it takes none if one of their jobs has stopped or would exceed its concurrency."""

    async def statuses(self, tenant: str, job: str, run_ids: Collection[str]) -> dict[str, RunStatus]:
        """Of those of these runs that are in the job. One that is due to wake counts as running."""

    async def job_activity(self, tenant: str, job: str) -> job_records.JobActivity: ...

    async def job_usage(self, tenant: str, job: str) -> list[int]:
        """The sum of its runs' counts, each as of its latest ending."""

    async def samples(self, tenant: str, job: str, status: RunStatus, after: int, limit: int) -> list[StoredSample]:
        """A page of a job's runs, in the order of their keys."""

    async def sample_marks(self, tenant: str, job: str) -> list[job_records.SampleMark]:
        """All of a job's runs as of one moment, in the order of its input."""

    async def samples_among(self, runs: Collection[int]) -> list[StoredSample]:
        """Those of these runs that exist, in the order of their keys."""

    async def refusals(
        self, tenant: str, job: str, after: SampleInfo | None, limit: int
    ) -> list[tuple[SampleInfo, Failure]]:
        """A page of the samples that could not become runs."""

    async def scored_runs(self, tenant: str, job: str) -> list[entities.ScoredRun]:
        """All of a job's runs, oldest first."""

    async def take_unscored(self, owner: str, root: str, scorer: str, limit: int) -> list[StoredSample]:
        """Claim completed samples that wait for this scorer. They are the owner's while its lease is alive."""

    async def release_unscored(self, owner: str, runs: Collection[int]) -> None: ...

    async def save_grade(self, job: StoredJob, run_id: str, grade: job_records.Grade, epoch: int | None = None) -> None:
        """Replace a run's grade, if the job's scorer is still the same and a claimed sample still in this `epoch`."""

    async def budget_use(self, tenant: str, job: str, holder: str) -> job_records.BudgetUse: ...

    async def spend(self, tenant: str, job: str, holder: str, own: Charge, busy: bool, most: Charge | None) -> bool:
        """Replace a holder's total, which is `busy` for one lease. False if the others' has passed `most`."""


class Store(JobStore, Protocol):
    """Where runs are kept. Every write is atomic, is safe to repeat, and raises StoreError if the store fails."""

    async def create(self, owner: str | None, runs: Sequence[entities.NewRun]) -> list[RunRow | Conflict | None]:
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

    async def commit(self, writes: Sequence[entities.Write]) -> list[entities.Verdict]: ...

    async def renew(self, owner: str) -> None: ...

    async def release(self, owner: str, runs: Sequence[int] | None = None, retry_at: float | None = None) -> None:
        """Let others claim some of this owner's runs, or all of them, without waiting out the lease.

        They are not ready until `retry_at`.
        """

    async def owned(self, owner: str) -> dict[int, tuple[int, int, int]]:
        """The epoch, inbox count and count of readers of each run that this owner holds."""

    async def register(self, claimant: Claimant) -> None:
        """Record a claimant, or its new state. It counts while its lease is alive."""

    async def workers(self) -> list[entities.WorkerSummary]: ...

    async def versions(self) -> list[entities.VersionSummary]: ...

    async def save_roots(self, roots: Sequence[entities.RootInfo]) -> None: ...

    async def roots(self) -> dict[str, entities.RootInfo]: ...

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

    async def inbox(self, run: int, reach: entities.Reach = "all") -> entities.Inbox: ...

    async def find(self, tenant: str, run_id: str) -> RunRow | None: ...

    async def stored(self, tenant: str, run_ids: Sequence[str]) -> dict[str, entities.StoredRun]:
        """Those of these runs that exist, by id."""

    async def jobs(self, where: RunFilter, before: str | None = None) -> list[str]:
        """The jobs with a chosen run, newest first."""

    async def sessions(
        self, where: RunFilter, before: tuple[float, str] | None = None
    ) -> list[entities.SessionSummary]:
        """Those with a chosen run, the most recently updated first, without their titles."""

    async def count(self, listing: entities.Listing, where: RunFilter) -> int:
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

    async def turn(self, run: int) -> Past:
        """The root's scope in this run alone."""

    async def memory(self, tenant: str, scope: str) -> entities.StoredNotes: ...

    async def write_note(self, run: RunRow, write: entities.NoteWrite) -> bool:
        """False, with nothing written, if the scope's revision or the run's epoch has moved."""

    async def clear_memory(self, tenant: str, scope: str) -> None: ...

    async def prune(self, tenant: str, older_than: float, job: str | None = None) -> int:
        """Delete finished runs, a whole tree, session or job at a time, and return how many.

        A job that has not reached the end of its rows stays, unless it is `job`: then only that one goes.
        """

    async def next_tick(self, schedule: entities.StoredSchedule, upcoming: float, passed: float | None = None) -> float:
        """A schedule's next tick. It becomes `upcoming` if the schedule is new, or if it is still `passed`."""

    async def limit_use(self, name: str, holder: str) -> entities.LimitUse: ...

    async def lease(self, lease: entities.Lease) -> bool:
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
