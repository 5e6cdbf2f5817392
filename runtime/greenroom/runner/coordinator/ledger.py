"""Writing journals: each claimed run has a ledger, and what all of them have queued commits in one transaction.

Readers are sent only what has committed.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from greenroom.core.addresses import scope_key
from greenroom.core.journal.inbox import HANDED, SPENT, InterruptRecord, Interrupts
from greenroom.core.journal.records import Asked, Ended, Record, Snapshot
from greenroom.limits.budget import Budget
from greenroom.runner.wire import Delta, Mailbox, ToCaller, resolve, resolved
from greenroom.schema.errors import Conflict, Misfit
from greenroom.schema.usage import Limits, add_counts
from greenroom.stores.entities import NewRun, RunRow, Settlement, TakenAnswer, UsageByAgent, Verdict, Write
from greenroom.stores.protocol import Store

# How long a record that nobody waits for may wait for company.
LINGER_SECONDS = 0.003
MAX_RUNS_PER_COMMIT = 1000
RunName = tuple[str, str]
# How long records may wait for company. Each message wakes the caller, which slows a run of quick steps.
GATHER_SECONDS = 0.003


@dataclass(slots=True, eq=False)
class Batch:
    """One run's queued work. `items` is what its readers get once that is durable."""

    write: Write
    ledger: "Ledger"
    items: list[Record | Delta] = field(default_factory=list)
    waiters: list["asyncio.Future[None]"] = field(default_factory=list)


class Writer:
    """The group commit: whatever all runs have queued goes to the store in one transaction."""

    def __init__(self, store: Store, owner: str) -> None:
        self._store, self._owner = store, owner
        self._loop = asyncio.get_running_loop()
        self._batches: list[Batch] = []
        self._new: list[tuple[NewRun, asyncio.Future[RunRow | None]]] = []
        self._due = asyncio.Event()
        self._linger: asyncio.TimerHandle | None = None

    def add(self, batch: Batch) -> None:
        self._batches.append(batch)
        self._linger = self._linger or self._loop.call_later(LINGER_SECONDS, self.hurry)

    def hurry(self) -> None:
        self._due.set()

    def create(self, run: NewRun) -> "asyncio.Future[RunRow | None]":
        created: asyncio.Future[RunRow | None] = self._loop.create_future()
        self._new.append((run, created))
        self.hurry()
        return created

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            if self._linger:
                self._linger.cancel()
                self._linger = None
            if self._batches:
                await self._commit()
            if self._new:
                await self._create()

    async def _commit(self) -> None:
        batches = self._batches[:MAX_RUNS_PER_COMMIT]
        del self._batches[:MAX_RUNS_PER_COMMIT]
        if self._batches:
            self.hurry()
        for batch in batches:
            batch.ledger.seal()
        verdicts: Sequence[Verdict | Exception]
        try:
            verdicts = await self._store.commit([batch.write for batch in batches])
        except Exception as error:
            verdicts = [error] * len(batches)
        for batch, verdict in zip(batches, verdicts, strict=True):
            batch.ledger.committed(batch, verdict)

    def discard(self, batch: Batch) -> None:
        """A run's records must not land after a gap."""
        if batch in self._batches:
            self._batches.remove(batch)

    async def _create(self) -> None:
        new, self._new = self._new, []
        rows: Sequence[RunRow | Exception | None]
        try:
            rows = await self._store.create(self._owner, [run for run, _ in new])
        except Exception as error:
            rows = [error] * len(new)
        for (_, created), row in zip(new, rows, strict=True):
            resolve(created, row)


class Superseded(Conflict):
    """Another owner has claimed the run, so nothing more from this one counts."""

    def __init__(self) -> None:
        super().__init__("Another Runner has taken this run over.")


class Ledger:
    """The journal of one claimed run. It numbers records, tallies usage, and shows readers only what is durable.

    Once a write is refused, `broken` holds the reason and `refused` the records that did not land.
    """

    def __init__(self, row: RunRow, writer: Writer, publish: Callable[[Sequence[Record | Delta]], None]) -> None:
        self.row, self._writer, self._publish = row, writer, publish
        self.seq = row.cursor
        self.usage: UsageByAgent = dict(row.usage)
        self.budget: Budget | None = None
        # For a child: the ledgers of the runs above it, the top one first, and how those know its addresses.
        self.above: Sequence[Ledger] = ()
        self.in_tree: Callable[[str], str] = str
        self.children_usage: UsageByAgent = {}
        self.interrupts, self.latest_answer = Interrupts(), 0
        self.broken: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.refused: list[Record] = []
        self.listeners: list[Callable[[Sequence[Record | Delta]], None]] = []
        self._open: Batch | None = None
        self._committing: Batch | None = None

    @property
    def top(self) -> "Ledger":
        return self.above[0] if self.above else self

    def count_child(self, usage: UsageByAgent, counted: UsageByAgent) -> None:
        """Put a child's usage in place of what was counted for it, here and in every run above."""
        for agent in {*usage, *counted}:
            more = add_counts(usage.get(agent, ()), [-each for each in counted.get(agent, ())])
            for ledger in (*self.above, self):
                for totals in ledger.usage, ledger.children_usage:
                    totals[agent] = add_counts(totals.get(agent, ()), more)

    def limit(self, limits: Limits) -> None:
        self.budget = self.budget or Budget(limits, self.usage)
        self.budget.limits = limits

    def recall(self, records: Sequence[Record]) -> None:
        """Take in what was stored from the run's last ending on. Its children's usage is left to be counted anew."""
        for record in records:
            if record.seq > self.row.cursor:
                self.seq = record.seq
                self._tally(record)
            elif self.row.has_children:
                for agent, counts in (record.read(Ended).children_usage or {}).items():
                    self.usage[agent] = add_counts(self.usage[agent], [-each for each in counts])

    def append(self, record: Record) -> None:
        if self.broken.done():
            return
        batch = self._batch()
        self.seq += 1
        record.seq, record.at = self.seq, time.time()
        batch.write.records.append(record)
        batch.items.append(record)
        self._tally(record)
        if record.phase == "interrupt":
            raised = InterruptRecord(record.read(Asked).id, record)
            self.interrupts[raised.id] = raised
        elif record.phase == "done" and self.interrupts:
            self.withdraw(record.address)
            self._spend(self.interrupts.within(scope_key(record.address)))

    def take(
        self, raised: InterruptRecord, answer: bytes, signal: str | None = None, *, is_news: bool = True
    ) -> InterruptRecord:
        """Number an answer and record it. It is not news if a function is waiting for it in memory."""
        if is_news:
            # Starting from `seq` puts it above any number that an earlier owner has shown a step.
            self.latest_answer = max(self.latest_answer + 1, self.seq << 20)
        number = self.latest_answer if is_news else HANDED
        taken = self.interrupts[raised.id] = InterruptRecord(raised.id, raised.record, answer, number)
        self._batch().write.taken.append(TakenAnswer(raised.id, number, answer, signal))
        return taken

    def _spend(self, passed: Iterable[InterruptRecord]) -> None:
        """An answer is kept at hand only as long as a replay can reach the record that asked for it."""
        for raised in passed:
            if not raised.is_open:
                del self.interrupts[raised.id]
                self._batch().write.taken.append(TakenAnswer(raised.id, SPENT))

    def withdraw(self, address: str) -> None:
        """Nothing will come back for the open interrupts inside work that has ended."""
        for raised in self.interrupts.within(address):
            if raised.is_open:
                del self.interrupts[raised.id]
                self._batch().write.withdrawn.append(raised.id)

    def open_interrupts(self) -> list[InterruptRecord]:
        return list(self.interrupts.open.values())

    def save(self, snapshot: Snapshot) -> None:
        self._batch().write.snapshots.append(snapshot)
        self._spend(each for each in self.interrupts.within(snapshot.scope) if 0 < each.record.round < snapshot.round)

    def fold(self, snapshot: Snapshot, interrupts: Iterable[str]) -> None:
        """Store a snapshot in the place of these answered interrupts."""
        self.save(snapshot)
        self._spend(folded := [self.interrupts[each] for each in interrupts if each in self.interrupts])
        self.pass_over(each.record for each in folded)

    def pass_over(self, records: Iterable[Record]) -> None:
        """Have later loads of their scope leave these records out."""
        if seqs := [record.seq for record in records]:
            self._batch().write.superseded += seqs

    def show(self, delta: Delta) -> None:
        delta.cursor = self.seq
        if batch := self._open or self._committing:
            batch.items.append(delta)
            self._writer.hurry()
        else:
            self._publish([delta])

    def durable(self, *, hurry: bool = True) -> "asyncio.Future[None]":
        """Resolves once everything appended so far is in the store."""
        if self.broken.done():
            return resolved(self.broken.result())
        if not (batch := self._open or self._committing):
            return resolved(None)
        batch.waiters.append(waiter := asyncio.get_running_loop().create_future())
        if hurry and self._open:
            self._writer.hurry()
        return waiter

    async def settle(self, ending: Record, inbox_count: int, wake_at: float | None) -> bool:
        """Let go of the run. False if its `inbox_count` has moved, in which case it is still ours."""
        ending.seq, ending.at = self.seq + 1, time.time()
        body = ending.read(Ended)
        stuck = body.error is not None and body.error.code == Misfit.code
        self._batch().write.settlement = Settlement(body.status, ending, self.usage, inbox_count, wake_at, stuck)
        await self.durable()
        return self.seq == ending.seq

    def fail(self, error: Exception) -> None:
        if self.broken.done():
            return
        self.broken.set_result(error)
        for batch in filter(None, (self._committing, self._open)):
            self._writer.discard(batch)
            self.refused += batch.write.records
            for waiter in batch.waiters:
                resolve(waiter, error)
        self._open = self._committing = None

    def _tally(self, record: Record) -> None:
        if budget := self.top.budget:
            budget.settle(replace(record, address=self.in_tree(record.address)) if self.above else record)
        if spent := record.usage:
            self.usage[spent.agent] = add_counts(self.usage.get(spent.agent, ()), spent.counts)
            if self.above:
                self.above[-1].count_child({spent.agent: list(spent.counts)}, {})

    def _batch(self) -> Batch:
        """Once a write has been refused, nothing more reaches the store."""
        if self.broken.done():
            return Batch(Write(self.row.key, self.row.epoch), self)
        if self._open is None:
            self._open = Batch(Write(self.row.key, self.row.epoch), self)
            self._writer.add(self._open)
        return self._open

    def seal(self) -> None:
        self._committing, self._open = self._open, None

    def committed(self, batch: Batch, verdict: Verdict | Exception) -> None:
        if isinstance(verdict, Exception) or verdict == "stale":
            self.fail(verdict if isinstance(verdict, Exception) else Superseded())
            return
        self._committing = None
        if batch.write.settlement and verdict == "written":
            self.seq += 1
            batch.items.append(batch.write.settlement.ending)
        self._publish(batch.items)
        for listener in self.listeners:
            listener(batch.items)
        for waiter in batch.waiters:
            resolve(waiter, None)


class Subscriptions:
    """The runs that have readers, and the records and text that wait to be sent to them."""

    def __init__(self, caller: Mailbox) -> None:
        self._caller = caller
        self._numbers: dict[RunName, int] = {}
        self._next_number = count(1)
        self._gathered: dict[RunName, list[Record | Delta]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def number(self, name: RunName) -> int:
        """0 while nobody reads. It changes whenever a reader joins."""
        return self._numbers.get(name, 0)

    def watch(self, name: RunName, watching: bool) -> None:
        self._numbers.pop(name, None)
        if watching:
            self._numbers[name] = next(self._next_number)

    def publish(self, name: RunName, items: Sequence[Record | Delta]) -> None:
        """Text, and a run's start and ending, go at once."""
        if not items or name not in self._numbers:
            return
        self._gathered.setdefault(name, []).extend(items)
        if any(isinstance(each, Delta) or each.kind == "run" for each in items):
            self._send(name)
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(GATHER_SECONDS, self._send_all)

    def _send_all(self) -> None:
        self._timer = None
        for name in list(self._gathered):
            self._send(name)

    def _send(self, name: RunName) -> None:
        items = self._gathered.pop(name)
        # A reader notices a gap, and fills it from the store.
        if not self._caller.congested:
            self._caller.tell(ToCaller.publish, *name, items)
