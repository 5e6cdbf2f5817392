"""The journal of one claimed run, as its owner writes it."""

import asyncio
import operator
import time
from collections.abc import Callable, Sequence

from greenroom.core.records import Inquiry, Record, Snapshot, within
from greenroom.core.store import RunRow, Settlement, UsageByAgent, Verdict, Write
from greenroom.runner.coordinator.budget import Budget
from greenroom.runner.coordinator.writer import Batch, Writer
from greenroom.runner.wire.protocol import Delta
from greenroom.schema.errors import Conflict, Misfit
from greenroom.schema.events import RunStatus


class Superseded(Conflict):
    """Another owner has claimed the run, so nothing more from this one counts."""

    def __init__(self) -> None:
        super().__init__("Another Runner has taken this run over.")


class Ledger:
    """Numbers records, tallies usage, and shows readers only what is durable.

    Once a write is refused, `broken` holds the reason and `refused` the records that did not land.
    """

    def __init__(self, row: RunRow, writer: Writer, publish: Callable[[Sequence[Record | Delta]], None]) -> None:
        self.row, self._writer, self._publish = row, writer, publish
        self.seq = row.cursor
        self.usage: UsageByAgent = dict(row.usage)
        self.budget = Budget()
        self.inquiries: dict[str, Inquiry] = {}
        self.broken: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.refused: list[Record] = []
        self._open: Batch | None = None
        self._committing: Batch | None = None

    def recall(self, records: Sequence[Record]) -> None:
        """Take in what was stored since the run's last ending."""
        for record in records:
            self.seq = record.seq
            self._tally(record)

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
            inquiry = Inquiry(record.read()["id"], record)
            self.inquiries[inquiry.id] = inquiry
        elif record.phase == "done" and self.inquiries:
            self.withdraw(record.address)

    def withdraw(self, address: str) -> None:
        """Nothing will come back for the open interrupts inside work that has ended."""
        for inquiry in within(self.inquiries, address):
            if inquiry.answer is None:
                del self.inquiries[inquiry.id]
                self._batch().write.withdrawn.append(inquiry.id)

    def open_inquiries(self) -> list[Inquiry]:
        return [inquiry for inquiry in self.inquiries.values() if inquiry.answer is None]

    def save(self, snapshot: Snapshot) -> None:
        if not self.broken.done():
            self._batch().write.snapshots.append(snapshot)

    def show(self, delta: Delta) -> None:
        delta.cursor = self.seq
        if batch := self._open or self._committing:
            batch.items.append(delta)
            self._writer.hurry()
        else:
            self._publish([delta])

    def durable(self, *, hurry: bool = True) -> "asyncio.Future[None]":
        """Resolves once everything appended so far is in the store."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self.broken.done():
            waiter.set_exception(self.broken.result())
        elif batch := self._open or self._committing:
            batch.waiters.append(waiter)
            if hurry and self._open:
                self._writer.hurry()
        else:
            waiter.set_result(None)
        return waiter

    async def settle(self, status: RunStatus, ending: Record, mail: int, wake_at: float | None) -> bool:
        """Let go of the run. False if more than `mail` has come, in which case it is still ours."""
        if self.broken.done():
            raise self.broken.result()
        ending.seq, ending.at = self.seq + 1, time.time()
        stuck = status == "failed" and ending.read()["error"][0] == Misfit.code
        self._batch().write.settlement = Settlement(status, ending, self.usage, mail, wake_at, stuck)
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
                if not waiter.done():
                    waiter.set_exception(error)
        self._open = self._committing = None

    def _tally(self, record: Record) -> None:
        self.budget.settle(record)
        if record.usage:
            agent, *counts = record.usage
            self.usage[agent] = list(map(operator.add, self.usage[agent], counts)) if agent in self.usage else counts

    def _batch(self) -> Batch:
        if self._open is None:
            self._open = Batch(Write(self.row.key, self.row.epoch), self._seal, self._committed)
            self._writer.add(self._open)
        return self._open

    def _seal(self) -> None:
        self._committing, self._open = self._open, None

    def _committed(self, batch: Batch, verdict: Verdict | Exception) -> None:
        if isinstance(verdict, Exception) or verdict == "stale":
            self.fail(verdict if isinstance(verdict, Exception) else Superseded())
            return
        self._committing = None
        if batch.write.settlement and verdict == "written":
            self.seq += 1
            batch.items.append(batch.write.settlement.ending)
        self._publish(batch.items)
        for waiter in batch.waiters:
            if not waiter.done():
                waiter.set_result(None)
