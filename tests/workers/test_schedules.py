"""Runs that start by the calendar."""

import asyncio
from datetime import datetime, timedelta
from itertools import accumulate

import pytest

from greenroom import Chain, Context, DefinitionError, InvalidInput, Runner, Schedule, UnstorableValue
from greenroom.testing import Clock

DAY = timedelta(days=1)


async def report(wait: bool, ctx: Context) -> str:
    return await ctx.receive("go", str) if wait else "done"


ROOT = Chain(name="report").then(report).compile()


@pytest.fixture
def clock():
    with Clock() as clock:
        clock.advance(datetime.fromisoformat("2100-01-01T00:00Z").timestamp() - clock.now())
        yield clock


def worker(store, wait=False):
    return Runner(ROOT, store=store, host="local", schedules=[Schedule("0 9 * * *", wait, tz="Asia/Kolkata")])


def run_of(day):
    return f"report@2100-01-{day:02}T03:30:00Z"


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.01)


async def ends(runner, run_id):
    await until(lambda: runner.runs(text=run_id, status="completed"))


async def test_two_workers_start_one_run_a_tick_and_missed_ticks_become_one(location, clock):
    async with worker(location) as a, a.working(), worker(location) as b, b.working():
        clock.advance(DAY)
        await ends(a, run_of(1))
        clock.advance(DAY)
        await ends(a, run_of(2))
    clock.advance(5 * DAY)
    async with worker(location) as c, c.working():
        await ends(c, run_of(3))
        clock.advance(DAY)
        await ends(c, run_of(8))
        assert [each.run_id for each in await c.runs()] == [run_of(day) for day in (8, 3, 2, 1)]


async def test_a_tick_is_skipped_while_the_last_run_is_unfinished(store, clock, caplog):
    async def skipped():
        return f"{run_of(2)} is skipped" in caplog.text

    async with worker(store, wait=True) as runner, runner.working():
        clock.advance(DAY)
        await clock.until_waiting(runner, run_of(1))
        clock.advance(DAY)
        await until(skipped)
        await runner.send(run_of(1), "go", "now")
        await ends(runner, run_of(1))
        clock.advance(DAY)
        await clock.until_waiting(runner, run_of(3))
        assert await runner.count() == 2


@pytest.mark.parametrize("start", ["2030-03-29T12:00Z", "2030-10-25T12:00Z"])
def test_a_daily_tick_comes_once_a_day_when_the_clocks_change(start):
    schedule, first = Schedule("30 2 * * *", None, tz="Europe/Paris"), datetime.fromisoformat(start).timestamp()
    _, *ticks = accumulate(range(3), lambda moment, _: schedule.tick_after(moment), initial=first)
    assert [(tick - first) // DAY.total_seconds() for tick in ticks] == [0, 1, 2]
    assert schedule.tick_after(ticks[1] + 2400) == ticks[2]


def test_mistakes_are_refused_at_once():
    for cron, tz in ("daily", "UTC"), ("0 9 31 2 *", "UTC"), ("0 9 * * *", "Mars/Base"), (9, "UTC"):
        with pytest.raises(DefinitionError):
            Schedule(cron, None, tz=tz)
    good = Schedule("0 9 * * *", False)
    for schedules in (
        [good, good],
        ["0 9 * * *"],
        good,
        [Schedule(good.cron, object())],
        [Schedule(good.cron, True, root="x")],
    ):
        with pytest.raises((DefinitionError, InvalidInput, UnstorableValue)):
            Runner(ROOT, schedules=schedules)
