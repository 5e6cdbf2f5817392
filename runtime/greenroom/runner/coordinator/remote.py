"""Runs and readers in different processes: waiting for the runs of others, and showing ours."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple

from greenroom.core.codec import pack
from greenroom.core.futures import wait_for_event
from greenroom.core.journal.records import Record
from greenroom.runner.coordinator.claims import POLL_SECONDS
from greenroom.runner.coordinator.ledger import RunName
from greenroom.runner.wire import Delta, resolve
from greenroom.schema.errors import StoreError
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store

logger = logging.getLogger("greenroom")
# Text for other processes is saved this often at most, for all runs at once.
SAVE_SECONDS = 0.03


class Followers:
    """Those who wait here for runs that are queued, or at work elsewhere. One query looks after all of them."""

    def __init__(self, store: Store, moved: Callable[[RunName], None]) -> None:
        self._store, self._moved = store, moved
        self._waiting: dict[int, tuple[RunName, set[asyncio.Future[None]]]] = {}
        self._announced: set[int] = set()
        self._progress: dict[int, int] = {}
        self._due = asyncio.Event()

    async def wait(self, name: RunName, key: int) -> None:
        """Until the run has paused or ended, or is at work here."""
        _, waiters = self._waiting.setdefault(key, (name, set()))
        waiters.add(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiting[key]
                self._progress.pop(key, None)

    def settle(self, key: int, error: StoreError | None = None) -> None:
        for waiter in self._waiting[key][1] if key in self._waiting else ():
            resolve(waiter, error)

    def hear(self, keys: Sequence[int]) -> None:
        for key in self._waiting.keys() & keys:
            self._announced.add(key)
            self._due.set()

    async def run(self) -> None:
        clock, poll_at = asyncio.get_running_loop().time, 0.0
        while True:
            await wait_for_event(self._due, poll_at - clock())
            self._due.clear()
            keys, self._announced = self._announced, set()
            if clock() >= poll_at:
                # The more there are, the less often, so that a long queue does not keep the store busy.
                keys, poll_at = set(self._waiting), clock() + POLL_SECONDS * (1 + len(self._waiting) // 1000)
            try:
                for key, progress in (await self._store.progress(keys)).items() if keys else ():
                    self._note(key, progress)
            except StoreError as error:
                for key in keys:
                    self.settle(key, error)

    def _note(self, key: int, progress: int | None) -> None:
        if progress is None:
            self.settle(key)
        elif key in self._waiting and self._progress.get(key) != progress:
            self._progress[key] = progress
            self._moved(self._waiting[key][0])


class Broadcast:
    """What other processes learn of this coordinator's runs: their text as it comes, and that they have moved."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._text: dict[int, list[Delta]] = {}
        self._moved: set[int] = set()
        self._over: set[int] = set()
        self._due = asyncio.Event()

    def publish(self, key: int, items: Sequence[Record | Delta]) -> None:
        if deltas := [each for each in items if isinstance(each, Delta)]:
            self._text.setdefault(key, []).extend(deltas)
        self._moved.add(key)
        self._due.set()

    def left(self, row: RunRow) -> None:
        self._text.pop(row.key, None)
        if row.readers:
            self._over.add(row.key)
        self.publish(row.key, ())

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            try:
                await self.flush()
            except StoreError as error:
                # Readers get the text with its reply's record.
                logger.warning("Live text could not be saved: %s", error)
            await asyncio.sleep(SAVE_SECONDS)

    async def flush(self) -> None:
        text, over, moved = self._text, list(self._over), list(self._moved)
        self._text, self._over, self._moved = {}, set(), set()
        if text or over:
            packed = [(key, pack([[*astuple(each)] for each in deltas], limit=None)) for key, deltas in text.items()]
            await self._store.save_text(packed, over)
        if moved:
            await self._store.announce(moved)
