"""Group commit: whatever all runs have queued goes to the store in one transaction."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from greenroom.core.records import Record
from greenroom.core.store import NewRun, RunRow, Store, Verdict, Write
from greenroom.runner.wire.protocol import Delta

# How long a record that nobody waits for may wait for company.
LINGER_SECONDS = 0.003
MAX_RUNS_PER_COMMIT = 1000


@dataclass(slots=True, eq=False)
class Batch:
    """One run's queued work. `items` is what its readers get once that is durable."""

    write: Write
    seal: Callable[[], None]
    done: Callable[["Batch", Verdict | Exception], None]
    items: list[Record | Delta] = field(default_factory=list)
    waiters: list["asyncio.Future[None]"] = field(default_factory=list)


class Writer:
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
            batch.seal()
        verdicts: list[Verdict | Exception]
        try:
            verdicts = list(await self._store.commit([batch.write for batch in batches]))
        except Exception as error:
            verdicts = [error] * len(batches)
        for batch, verdict in zip(batches, verdicts, strict=True):
            batch.done(batch, verdict)

    def discard(self, batch: Batch) -> None:
        """A run's records must not land after a gap."""
        if batch in self._batches:
            self._batches.remove(batch)

    async def _create(self) -> None:
        new, self._new = self._new, []
        try:
            rows = await self._store.create(self._owner, [run for run, _ in new])
        except Exception as error:
            for _, created in new:
                created.set_exception(error)
        else:
            for (_, created), row in zip(new, rows, strict=True):
                created.set_result(row)
