"""Shows observers the records of each segment of a run, from its start or resume to its next ending."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from greenroom.core.journal.records import Record
from greenroom.stores.protocol import RunRow, Store

logger = logging.getLogger("greenroom")
CLOSE_SECONDS = 10


@dataclass(frozen=True)
class RunSegment:
    """A run's records from a start or resume to the next ending. `row` is the run as it was before."""

    row: RunRow
    created: Record
    records: Sequence[Record]


Observer = Callable[[RunSegment], None]


class Backlog:
    """The segments that observers have yet to see. They run on a thread, so that a slow one holds up no run."""

    def __init__(self, store: Store, observers: Callable[[], Sequence[Observer]]) -> None:
        self._store, self._observers = store, observers
        self._waiting: deque[tuple[RunRow, int]] = deque()
        self._worker: asyncio.Task[None] | None = None

    def add(self, row: RunRow, until: int) -> None:
        self._waiting.append((row, until))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def close(self) -> None:
        try:
            if self._worker:
                await asyncio.wait_for(self._worker, CLOSE_SECONDS)
        except TimeoutError:
            logger.warning("The Runner closed with %d runs not yet traced or counted.", len(self._waiting) + 1)

    async def _work(self) -> None:
        while self._waiting:
            row, until = self._waiting.popleft()
            try:
                records = await self._store.records(row.key, row.cursor, until - row.cursor)
                first = await self._store.records(row.key, limit=1) if row.cursor else records
                if records and first:
                    await asyncio.to_thread(self._show, RunSegment(row, first[0], records))
            except Exception:
                logger.exception("Run %r could not be read for its observers.", row.run_id)

    def _show(self, run_segment: RunSegment) -> None:
        for observer in self._observers():
            try:
                observer(run_segment)
            except Exception:
                logger.exception("An observer of run %r failed.", run_segment.row.run_id)
