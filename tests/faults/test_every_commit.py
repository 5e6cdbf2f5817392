"""A crash just before and just after each write to the store changes no result and repeats no effect."""

import sqlite3
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from greenroom import Agent, Approve, Completed, Context, Retry, Runner, StoreError, tool
from greenroom.stores.sql import SqlStore
from greenroom.stores.sqlite import Sqlite
from greenroom.testing import ScriptedModel, call
from support import Effects, call_then_report, last_results

ONCE = ["refund A", "refund B", "notify", "reserve", "book 2"]
OUTPUT = "found A | refund A | found B | refund B | notify | reserve, book 2"


class Power:
    """Fails at one write, after which nothing more reaches the store.

    Which records share a commit depends on timing, so each record counts as a write and a commit is cut at it.
    """

    def __init__(self, monkeypatch):
        self.restore()
        for name in ("create", "claim", "answer"):
            monkeypatch.setattr(SqlStore, name, self._whole(name, getattr(SqlStore, name)))
        monkeypatch.setattr(SqlStore, "commit", self._by_record(SqlStore.commit))
        write = Sqlite.write

        async def while_on(*arguments):
            if self.off:
                self._fail()
            return await write(*arguments)

        monkeypatch.setattr(Sqlite, "write", while_on)

    def restore(self, fail_at=None):
        self.fail_at, self.off, self.writes = fail_at, False, []

    def _fail(self):
        self.off = True
        raise StoreError("The power failed.")

    def _side(self, *what):
        """Note a write, and say on which side of it the power fails, if on any."""
        self.writes.append(write := (*what, sum(each[:-1] == what for each in self.writes)))
        return self.fail_at[0] if self.fail_at and self.fail_at[1] == write else None

    def _whole(self, name, real):
        async def write(*arguments):
            side = self._side(name)
            result = None if side == "before" else await real(*arguments)
            return self._fail() if side else result

        return write

    def _by_record(self, real):
        async def commit(store, writes):
            (write,) = writes
            records = [*write.records, *([write.settlement.ending] if write.settlement else [])]
            for position, record in enumerate(records):
                if side := self._side(record.address, record.phase):
                    kept = position + (side == "after")
                    cut = replace(write, records=records[:kept], snapshots=[], withdrawn=[], settlement=None)
                    await real(store, [write if kept == len(records) else cut])
                    self._fail()
            return await real(store, writes)

        return commit


def office(effects):
    """Each effect is noted with its idempotency key, as an outside service would."""

    def act(what, ctx):
        effects.add(f"{what}|{ctx.idempotency_key}|{ctx.address}")
        return what

    @tool(idempotent=True)
    async def lookup(order: str, ctx: Context) -> str:
        return act(f"found {order}", ctx)

    @tool(approval=True)
    async def refund(order: str, ctx: Context) -> str:
        return act(f"refund {order}", ctx)

    async def notify(ctx: Context) -> str:
        return act("notify", ctx)

    async def courier(ctx: Context) -> str:
        async def reserve(step: Context) -> str:
            return act("reserve", step)

        async def book(step: Context) -> str:
            return act(f"book {boxes}", step)

        reserved = await ctx.step("reserve", reserve)
        boxes = await ctx.ask("How many boxes?", int)
        return f"{reserved}, {await ctx.step('book', book)}"

    def handle(messages):
        if messages[-1].role == "tool":
            return last_results(messages)
        return [call(name, order=messages[0].text) for name in ("lookup", "refund")]

    clerk = Agent("clerk", ScriptedModel(handle), tools=[lookup, refund])
    calls = call("clerk", request="A"), call("clerk", request="B"), call("notify"), call("courier")
    return Agent("lead", ScriptedModel(call_then_report(*calls)), tools=[clerk.as_tool(), notify, courier])


def entries(effects):
    return [line.split("|") for line in effects.all()]


def answer(interrupt, effects):
    if interrupt.kind != "unknown_outcome":
        return Approve() if interrupt.kind == "approval" else 2
    happened = [what for what, key, _ in entries(effects) if key == interrupt.info["idempotency_key"]]
    return Completed(happened[0]) if happened else Retry()


async def see_through(store, effects):
    """Answers come in two rounds, so that some branches stay paused while others run."""
    async with Runner(office(effects), store=store, host="local") as runner:
        result = await runner.run("go", run_id="r", session="s")
        while result.status == "paused":
            first = sorted(result.interrupts, key=lambda each: each.address)[:2]
            result = await runner.resume("r", {each.id: answer(each, effects) for each in first})
        return result.output, await runner.history("s")


def let_leases_run_out(store):
    with closing(sqlite3.connect(store)) as database, database:
        database.execute("UPDATE owners SET expires_at = 0")


@pytest.mark.parametrize("side", ["before", "after"])
async def test_a_crash_at_any_write_changes_nothing(side, tmp_path, store, effects, monkeypatch):
    power = Power(monkeypatch)
    expected = await see_through(store, effects)
    writes = power.writes
    assert expected[0] == OUTPUT and {"create", "claim", "answer"} < {write[0] for write in writes}

    for number, write in enumerate(writes):
        store, effects = tmp_path / f"{number}.db", Effects(tmp_path / f"{number}.txt")
        power.restore(fail_at=(side, write))
        with suppress(StoreError):
            await see_through(store, effects)
        assert power.off, f"{write} was never reached"
        stored = power.writes[: power.writes.index(write) + (side == "after")]
        before_crash = len(entries(effects))

        power.restore()
        let_leases_run_out(store)
        assert await see_through(store, effects) == expected, write
        done = entries(effects)
        assert sorted(what for what, _, _ in done if what in ONCE) == sorted(ONCE), write
        assert len({(what, key) for what, key, _ in done}) == len(ONCE) + 2, f"a key changed at {write}"
        assert not [address for _, _, address in done[before_crash:] if (address, "done", 0) in stored], write
