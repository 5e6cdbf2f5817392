"""Runs that start by the calendar."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime
from math import inf
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from greenroom.core import clock
from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import Conflict, DefinitionError
from greenroom.stores.entities import RunFilter, StoredSchedule
from greenroom.stores.protocol import Store

logger = logging.getLogger("greenroom")
POLL_SECONDS = 0.2
RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Schedule:
    """A run of `root` with this input at each tick of a cron expression, in the time zone `tz`.

    Its runs have the ids NAME@TIME. `name` is the root's unless it is given.
    """

    cron: str
    input: Any
    _: KW_ONLY
    root: str | None = None
    tz: str = "UTC"
    name: str | None = None
    tenant: str = DEFAULT_TENANT

    def __post_init__(self) -> None:
        if not isinstance(self.cron, str):
            raise DefinitionError('A schedule begins with a cron expression, such as "0 9 * * MON".')
        try:
            ZoneInfo(self.tz)
        except (ZoneInfoNotFoundError, OSError, TypeError, ValueError):
            raise DefinitionError(f'There is no time zone {self.tz!r}. Name one such as "Europe/Paris".') from None
        try:
            first = self.tick_after(clock.now())
        except CronSimError as error:
            raise DefinitionError(f'{self.cron!r} is not a cron expression such as "0 9 * * MON": {error}.') from None
        if first == inf:
            raise DefinitionError(f"The cron expression {self.cron!r} names no day that will come.")

    def tick_after(self, moment: float) -> float:
        """Both are Unix times."""
        ticks = (each.timestamp() for each in CronSim(self.cron, datetime.fromtimestamp(moment, ZoneInfo(self.tz))))
        # In an hour that a change of the clocks repeats, the next tick on the wall may have passed.
        return next((each for each in ticks if each > moment), inf)

    def run_id(self, tick: float) -> str:
        return f"{self.name}@{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}"


class Ticker:
    """One worker's part in a schedule whose root and name are filled in. `start` records a run with an id.

    The store holds the next tick, and a run's id follows from its tick, so any number of workers start that run once.
    """

    def __init__(self, schedule: Schedule, store: Store, start: Callable[[Schedule, str], Awaitable[object]]) -> None:
        self._schedule, self._store, self._start = schedule, store, start
        # Another expression or zone makes another schedule, so old and new workers do not move each other's ticks.
        id = f"{schedule.name} {schedule.cron} {schedule.tz}"
        self._stored = StoredSchedule(schedule.tenant, str(schedule.root), id, schedule.cron, schedule.tz)
        self._due = inf

    async def advance(self, passed: float | None = None) -> None:
        """Learn the next tick, after moving it on if it is still the one that has `passed`."""
        self._due = await self._store.next_tick(self._stored, self._schedule.tick_after(clock.now()), passed)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                if self._due <= clock.now():
                    await self._tick()
            except Exception as error:
                logger.warning("Schedule %r could not start a run, and will try again: %s", self._schedule.name, error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _tick(self) -> None:
        await self.advance()
        if (tick := self._due) > clock.now():
            return
        schedule, prefix, run_id = self._schedule, f"{self._schedule.name}@", self._schedule.run_id(tick)
        rows = await self._store.runs(RunFilter(schedule.tenant, root=schedule.root, unfinished=True, text=prefix))
        if earlier := [row.run_id for row in rows if row.run_id.startswith(prefix) and row.run_id != run_id]:
            logger.warning("Run %s is skipped, since %s has not ended.", run_id, earlier[0])
        else:
            # A worker whose code gives another input may have started it.
            with suppress(Conflict):
                await self._start(schedule, run_id)
        await self.advance(tick)
