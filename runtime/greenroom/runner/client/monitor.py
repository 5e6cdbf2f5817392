"""What a caller does with its coordinators' reports: it logs them, feeds observers, and calls `on_interrupt`."""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from greenroom.core.futures import cancel_and_wait
from greenroom.core.journal.inbox import InterruptRecord
from greenroom.core.journal.records import Asked, Record
from greenroom.runner.client.notifier import Notifier, OnInterrupt
from greenroom.runner.reports import Crashed, Progressed, Raised, Report, Settled, TakenOver
from greenroom.schema.errors import StoreError
from greenroom.schema.events import RunStatus
from greenroom.schema.usage import Usage
from greenroom.stores.entities import Notice, RunRow
from greenroom.stores.protocol import Store

CLOSE_SECONDS = 10
COUNT_SECONDS = 2.0
logger = logging.getLogger("greenroom")
# A script has its run's Result, so these lines appear only where logging has been set up.
run_log = logging.getLogger("greenroom.runs")
run_log.addHandler(logging.NullHandler())


@dataclass(frozen=True)
class NewRecords:
    """A run's next records. `row` is the run as it was at its last start or resume, where the first of these begin.

    Those up to `known` were committed under another owner, whose observers have seen them.
    """

    row: RunRow
    created: Record
    records: Sequence[Record]
    known: int
    is_first: bool
    is_last: bool


class Observer:
    """Something that follows all the runs that a Runner works on."""

    makes_spans: ClassVar[bool] = False
    wants_counts: ClassVar[bool] = False

    def see(self, new: NewRecords) -> None:
        """It is called on a thread, so that a slow observer holds up no run."""

    def count(self, unfinished: Mapping[RunStatus, int]) -> None:
        """How many runs the whole store holds that are queued, running, waiting and paused."""


class Monitor:
    """The receiver of reports. Until it is opened on a store, it only logs."""

    def __init__(self, observers: Sequence[Observer] = (), on_interrupt: OnInterrupt | None = None) -> None:
        self.observers, self._on_interrupt = tuple(observers), on_interrupt
        self._notifier: Notifier | None = None
        self._backlog: deque[Progressed] = deque()
        self._feeding: asyncio.Task[None] | None = None
        # By run: the latest that observers were given, and the cursor that this reached.
        self._shown: dict[int, tuple[NewRecords, int]] = {}

    def copy(self) -> "Monitor":
        return Monitor(self.observers, self._on_interrupt)

    @asynccontextmanager
    async def opened(self, store: Store, roots: Sequence[str]) -> AsyncIterator[None]:
        """`roots` are those whose runs this Runner works on."""
        self._store = store
        self._notifier = Notifier(store, roots, self._on_interrupt) if self._on_interrupt and roots else None
        counting = asyncio.create_task(self._keep_counting())
        try:
            yield
        finally:
            await cancel_and_wait([counting])
            await asyncio.gather(self._finish_feeding(), *([self._notifier.close()] if self._notifier else []))

    def receive(self, report: Report) -> None:
        match report:
            case Progressed():
                self._backlog.append(report)
                if self._feeding is None or self._feeding.done():
                    self._feeding = asyncio.create_task(self._feed())
            case Raised(row, record) if self._notifier:
                raised = InterruptRecord(record.read(Asked).id, record)
                self._notifier.add(Notice(row.key, row.tenant, row.run_id, raised))
            case Settled(row, status, error, usage):
                if run_log.isEnabledFor(level := logging.ERROR if status == "failed" else logging.INFO):
                    fields = _named(row)
                    if error:
                        fields |= {"error": error.code, "address": error.address or None, "reason": error.message}
                    age = round(time.time() - row.created_at, 3)
                    _log(level, f"run_{status}", **fields, seconds=age, tokens=Usage.of(*usage.values()).tokens)
            case TakenOver(row, cursor):
                _log(logging.INFO, "run_taken_over", **_named(row), cursor=cursor)
            case Crashed(role, name, runs):
                cut_short = [{"tenant": tenant, "run_id": run_id} for tenant, run_id in runs]
                _log(logging.ERROR, "actor_crashed", role=role, name=name, runs=cut_short or None)

    async def count(self) -> None:
        """Bring the observers' counts of unfinished runs up to date."""
        if counting := [each for each in self.observers if each.wants_counts]:
            unfinished = await self._store.count_unfinished()
            for observer in counting:
                observer.count(unfinished)

    async def _keep_counting(self) -> None:
        while True:
            with suppress(StoreError):
                await self.count()
            await asyncio.sleep(COUNT_SECONDS)

    async def _finish_feeding(self) -> None:
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                if self._feeding:
                    await self._feeding
                with suppress(StoreError):
                    await self.count()
        except TimeoutError:
            logger.warning("The Runner closed with some steps not yet traced or counted.")

    async def _feed(self) -> None:
        while self._backlog:
            progress = self._backlog.popleft()
            try:
                if new := await self._read(progress):
                    await asyncio.to_thread(self._show, new)
            except Exception:
                logger.exception("Run %r could not be read for its observers.", progress.row.run_id)

    async def _read(self, progress: Progressed) -> NewRecords | None:
        """None if the run has been pruned."""
        row, (last, cursor) = progress.row, self._shown.pop(progress.row.key, (None, 0))
        if last is None or last.row.cursor != row.cursor:
            last, cursor = None, row.cursor
        missing = progress.cursor - cursor
        records = await self._store.records(row.key, cursor, missing) if missing > 0 else []
        first = [last.created] if last else await self._store.records(row.key, limit=1) if cursor else records
        if not first:
            return None
        new = NewRecords(row, first[0], records, last.known if last else progress.known, not last, progress.left)
        if not progress.left:
            self._shown[row.key] = replace(new, records=()), max(cursor, progress.cursor)
        return new

    def _show(self, new: NewRecords) -> None:
        for observer in self.observers:
            try:
                observer.see(new)
            except Exception:
                logger.exception("An observer of run %r failed.", new.row.run_id)


def _named(row: RunRow) -> dict[str, str | None]:
    return {"run_id": row.run_id, "tenant": row.tenant, "root": row.root, "session": row.session}


def _log(level: int, event: str, **fields: Any) -> None:
    """The message is JSON. A handler that makes its own finds the same data in the record's `fields`."""
    data = {"event": event, **{name: value for name, value in fields.items() if value is not None}}
    run_log.log(level, "%s", json.dumps(data), extra={"fields": data})
