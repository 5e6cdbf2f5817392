"""What comes to a run with time: messages from outside, the ends of its sleeps, and the ticks of a schedule."""

import asyncio
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.simulation.world import World, digest, mix
from greenroom import Conflict, Runner, Schedule
from greenroom.testing import Clock

# Sleeps are far shorter than a year, so skipping them brings no tick.
YEARLY = Schedule("0 0 1 1 *", mix("tick", mix("yearly")), name="tick")
_FIRST_YEAR = 2100
_POLL_SECONDS = 0.01


def tick_at(number: int) -> float:
    return datetime(_FIRST_YEAR + number, 1, 1, tzinfo=UTC).timestamp()


def move_to(clock: Clock, moment: float) -> None:
    clock.advance(max(moment - clock.now(), 0))


async def until_tick_is_past(store: Path, number: int) -> None:
    """Until the workers have moved the schedule on, after which none may start a run for that tick."""
    with closing(sqlite3.connect(store)) as database:
        while database.execute("SELECT next_at FROM schedules").fetchall() != [(tick_at(number + 1),)]:
            await asyncio.sleep(_POLL_SECONDS)


async def bring_what_is_awaited(runner: Runner, world: World, clock: Clock) -> None:
    """Like a webhook, it sends each message twice, and again to each new Runner. Some come once the run is put away.

    A run that has ended refuses them. If it is resumed and waits, they are sent again.
    """
    tried: set[tuple[str, str]] = set()
    sent: set[tuple[str, str]] = set()
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        waiting = {each.run_id for each in await runner.runs(status="waiting")} if world.awaited else set()
        for (run_id, name), letters in list(world.awaited.items()):
            comes_early = (run_id, name) not in tried and int(digest(name), 16) % 2
            if (run_id, name) not in sent and (run_id in waiting or comes_early):
                tried.add((run_id, name))
                with suppress(Conflict):
                    for letter in letters:
                        await asyncio.gather(*(runner.send(run_id, name, letter, id=letter) for _ in range(2)))
                    sent.add((run_id, name))
        for run_id in waiting:
            if (row := await runner.store.find("default", run_id)) and row.status == "waiting" and row.wake_at:
                move_to(clock, row.wake_at)
