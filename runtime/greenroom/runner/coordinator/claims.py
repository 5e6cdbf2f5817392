"""The claim loop: the one way in which a coordinator finds runs that have work."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import count
from weakref import WeakValueDictionary

from greenroom.core.futures import wait_for_event
from greenroom.core.journal.records import Record
from greenroom.runner.coordinator.jobs import JobRows
from greenroom.runner.coordinator.ledger import RunName
from greenroom.schema.errors import StoreError
from greenroom.stores.entities import Claimant, NewRun, RunRow
from greenroom.stores.protocol import Store

logger = logging.getLogger("greenroom")
# How often the store is asked unprompted. Nothing announces a time that has come, and SQLite announces nothing.
POLL_SECONDS = 0.1
# Taking a backlog in small parts lets other workers have their share of it.
RUNS_PER_CLAIM = 32
OWN_ROWS_PER_CLAIM = 128
# A tenant, and whether the runs are rows of jobs.
Lane = tuple[str, bool]


class Shares:
    """A coordinator's runs at work, and whose turn it is for the room that is left."""

    def __init__(self, max_runs: int) -> None:
        self._max_runs = max_runs
        self._at_work: dict[RunName, Lane] = {}
        self._load: Counter[Lane] = Counter()
        self._served: dict[Lane, int] = {}
        self._turns = count(1)

    @property
    def room(self) -> int:
        return max(0, self._max_runs - len(self._at_work))

    def admits(self, run: RunRow | NewRun) -> bool:
        """The last tenth is for lanes with nothing at work, so that they need not wait for a long run to end."""
        return self.room > (self._max_runs // 10 if self._load[_lane(run)] else 0)

    def add(self, run: RunRow | NewRun) -> None:
        if (name := (run.tenant, run.run_id)) not in self._at_work:
            self._at_work[name] = lane = _lane(run)
            self._load[lane] += 1

    def remove(self, name: RunName) -> None:
        if lane := self._at_work.pop(name, None):
            self._load[lane] -= 1
            if not self._load[lane]:
                del self._load[lane]

    def choose(self, ready: Iterable[RunRow], limit: int) -> list[RunRow]:
        """Add runs while there is room: by tenant, then by lane, whichever has the least at work or waited longest.

        Within a lane, they are taken in the order given.
        """
        lanes: dict[Lane, deque[RunRow]] = {}
        for row in ready:
            lanes.setdefault(_lane(row), deque()).append(row)
        if tenants := {tenant for tenant, _ in lanes}:
            self._served = {lane: turn for lane, turn in self._served.items() if lane[0] in tenants}
        chosen: list[RunRow] = []
        while lanes and self.room and len(chosen) < limit:
            queue = lanes[lane := min(lanes, key=self._rank)]
            if self.admits(row := queue.popleft()):
                self.add(row)
                self._served[lane] = next(self._turns)
                chosen.append(row)
            if not queue:
                del lanes[lane]
        return chosen

    def _rank(self, lane: Lane) -> tuple[int, ...]:
        other = lane[0], not lane[1]
        load, served = self._load[lane], self._served.get(lane, 0)
        return load + self._load[other], max(served, self._served.get(other, 0)), load, served, lane[1]


def _lane(run: RunRow | NewRun) -> Lane:
    return run.tenant, run.job is not None


class ClaimLoop:
    """The loop that claims new, answered, due and orphaned runs, and hands each to `begin`.

    Runs that are `wanted` have been asked for by name, and are claimed whatever their version and the room left.
    Unless this is a worker, the rows of its own Runner's jobs need no room either.
    """

    def __init__(
        self,
        claimant: Claimant,
        store: Store,
        jobs: JobRows,
        is_here: Callable[[RunName], bool],
        begin: Callable[[RunRow, Sequence[Record]], Awaitable[None]],
    ) -> None:
        self._claimant, self._store, self._is_here, self._begin = claimant, store, is_here, begin
        self._jobs = jobs
        self.shares = Shares(claimant.max_runs)
        self.wanted: Counter[int] = Counter()
        # Held in the store but not at work: left by the coordinator before this one, or set aside and then forgotten.
        self.unattended: set[int] = set()
        self._locks: WeakValueDictionary[RunName, asyncio.Lock] = WeakValueDictionary()
        self._due = asyncio.Event()
        self._has_backlog = False

    def lock(self, name: RunName) -> asyncio.Lock:
        """Held from before a run is claimed until it is at work."""
        return self._locks.setdefault(name, asyncio.Lock())

    def wake(self) -> None:
        self._due.set()

    def unwant(self, key: int) -> None:
        self.wanted[key] -= 1
        if not self.wanted[key]:
            del self.wanted[key]

    def left(self, row: RunRow) -> None:
        """A run has made room, and perhaps way for its session's next turn."""
        self.shares.remove((row.tenant, row.run_id))
        if self._has_backlog or row.job or (row.session and (self.wanted or self._claimant.state == "working")):
            self.wake()

    async def run(self) -> None:
        while True:
            await wait_for_event(self._due, POLL_SECONDS)
            self._due.clear()
            try:
                await self._claim()
            except StoreError as error:
                logger.warning("Runs could not be claimed, and will be tried again: %s", error)
                await asyncio.sleep(1)

    async def _claim(self) -> None:
        claimant, store, shares = self._claimant, self._store, self.shares
        limit = min(shares.room, RUNS_PER_CLAIM) if claimant.roots else 0
        keys = self.wanted.keys() | self.unattended
        wanted = await store.ready_among(claimant, keys) if keys else []
        ready = sorted(await store.ready(claimant, limit), key=lambda row: row.key) if limit else []
        self._has_backlog = bool(ready) or not shares.room
        is_worker = claimant.state == "working"
        rows = await self._jobs.ready(limit if is_worker else OWN_ROWS_PER_CLAIM)
        if claimant.state not in ("open", "working"):
            return
        for row in (wanted := self._free({row.key: row for row in wanted + ([] if is_worker else rows)}.values())):
            shares.add(row)
        taken = {row.key for row in wanted}
        others = (row for row in self._free(ready + rows) if row.key not in taken)
        if chosen := wanted + shares.choose(others, limit):
            await self._take(chosen, {row.key for row in rows} - keys)

    def _free(self, rows: Iterable[RunRow]) -> list[RunRow]:
        named = ((row, (row.tenant, row.run_id)) for row in rows)
        return [row for row, name in named if not (self._is_here(name) or self.lock(name).locked())]

    async def _take(self, rows: Sequence[RunRow], from_jobs: set[int]) -> None:
        names = [(row.tenant, row.run_id) for row in rows]
        async with AsyncExitStack() as locks:
            for name in names:
                await locks.enter_async_context(self.lock(name))
            try:
                # Whoever was already in line for a lock has had it first.
                absent = [row for row, name in zip(rows, names, strict=True) if not self._is_here(name)]
                taken = []
                for take, is_row in (self._store.take, False), (self._store.take_rows, True):
                    if part := [row for row in absent if (row.key in from_jobs) == is_row]:
                        taken += await take(self._claimant, part)
                self.unattended -= {row.key for row in rows}
                latest = {}
                # If one of them is damaged, each is read by itself, and only that one is set aside.
                with suppress(StoreError):
                    latest = await self._store.latest_records(taken)
                beginning = (self._begin(row, latest.get(row.key, ())) for row in taken)
                for outcome in await asyncio.gather(*beginning, return_exceptions=True):
                    if outcome is not None:
                        logger.error("A run could not be read, and will be tried again: %s", outcome)
            finally:
                for name in names:
                    if not self._is_here(name):
                        self.shares.remove(name)
        # A rival may have won them all, with more behind. That rival will look again, so this one need not spin.
        # It may have no room for more of a job's rows, though.
        if taken or any(row.key in from_jobs for row in rows):
            self.wake()
