"""A SQLite store that is full, locked, damaged or slow, and values at the limits."""

import asyncio
import gc
import resource
import sqlite3
import sys
import weakref
from collections import Counter
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial, reduce
from pathlib import Path

import msgpack
import pytest
from stored_formats import FORMAT_1
from stored_shop import shop

from greenroom import Agent, Approve, Context, Limits, Misfit, Operations, StoreError, UnstorableValue, tool
from greenroom.core.codec import MAX_VALUE_BYTES, MAX_VALUE_DEPTH, pack, unpack
from greenroom.runner.client import operations
from greenroom.stores import open_store
from greenroom.stores.rows import add_checksum, check_checksum
from greenroom.stores.sql import SqlStore
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


def using(function):
    return Agent("clerk", ScriptedModel(call_then_report(call(function.__name__))), tools=[function])


def execute(store, statement, *parameters):
    with closing(sqlite3.connect(store)) as database, database:
        return database.execute(statement, parameters).fetchall()


def contents(store):
    """Its rows if it has any, since a lease that came and went leaves bytes in free space."""
    try:
        with closing(sqlite3.connect(store)) as database:
            return list(database.iterdump())
    except sqlite3.DatabaseError:
        return Path(store).read_bytes()


def overwrite(store, old, new):
    Path(store).write_bytes(Path(store).read_bytes().replace(old, new))


@contextmanager
def full(store):
    """No file of this process can be written beyond its first byte."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def locked(store):
    with closing(sqlite3.connect(store)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.parametrize(("fault", "message"), [(full, "Free some disk space"), (locked, "locked by another process")])
async def test_a_store_that_fails_during_a_run_loses_nothing(runner_for, store, monkeypatch, fault, message):
    monkeypatch.setattr(operations, "open_store", partial(open_store, patience=0.1))
    done, waiting, proceed = [], asyncio.Event(), asyncio.Event()

    @tool(idempotent=True)
    async def work(ctx: Context) -> str:
        await ctx.step("first", lambda: done.append("first"))
        await ctx.step("committed", lambda: None, idempotent=True)
        waiting.set()
        await proceed.wait()
        await ctx.step("second", lambda: done.append("second"))
        return "both"

    async with runner_for(Agent("clerk", ScriptedModel(call_then_report(call("work"))), tools=[work])) as runner:
        run = runner.run("go")
        await waiting.wait()
        with fault(store), pytest.raises(StoreError, match=message):
            proceed.set()
            await run
        assert done == ["first"]
        assert (await runner.resume(run.id)).output == "both"
    assert done == ["first", "second"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda store: Path(store).write_bytes(b"not a database" * 99), "corrupt or not a store"),
        (lambda store: Path(store).write_bytes(Path(store).read_bytes()[:9000]), "corrupt"),
        (lambda store: execute(store, "UPDATE journal SET record = x'c1' WHERE seq = 2"), "damaged"),
        (partial(overwrite, old=b"Which card", new=b"Which cart"), "damaged"),
        (partial(overwrite, old=b"order order", new=b"order older"), "damaged"),
        (lambda store: execute(store, "DELETE FROM large_values"), "damaged"),
        (lambda store: execute(store, "DELETE FROM greenroom"), "corrupt"),
        (lambda store: execute(store, "UPDATE greenroom SET format = 99"), "format 99.*Upgrade"),
    ],
    ids=["garbage", "cut short", "record", "changed record", "changed value", "lost value", "no format", "newer"],
)
async def test_a_damaged_or_newer_store_is_refused_and_left_alone(runner_for, store, damage, message):
    async with runner_for(shop()) as runner:
        paused = await runner.run("refund")
    damage(store)
    before = contents(store)
    with pytest.raises(StoreError, match=message):
        async with Operations(store) as operations:
            _ = [event async for event in operations.attach(paused.run_id)]
    assert contents(store) == before


@pytest.mark.parametrize(
    ("table", "column"),
    [
        ("journal", "record"),
        ("snapshots", "body"),
        ("large_values", "body"),
        ("runs", "usage"),
        ("notes", "body"),
        ("interrupts", "answer"),
    ],
)
async def test_one_changed_bit_in_any_packed_value_stops_the_run(runner_for, store, effects, table, column):
    async with runner_for(shop(effects.add)) as runner:
        paused = await runner.run("refund")
        await runner.resume(paused.run_id, limits=Limits(tool_calls=50))
        answers = {each.id: Approve(by="ann") if each.kind == "approval" else "visa" for each in paused.interrupts}
        await runner.answer(paused.run_id, answers)
    for (value,) in execute(store, f"SELECT {column} FROM {table}"):
        changed = value[:-1] + bytes([value[-1] ^ 1])
        execute(store, f"UPDATE {table} SET {column} = ? WHERE {column} = ?", changed, value)
    async with runner_for(shop(effects.add)) as runner:
        with pytest.raises(StoreError, match=r"damaged.*backup"):
            _ = (await runner.resume(paused.run_id)).output
    assert "refund" not in effects.all()


async def test_a_store_restored_from_a_dump_lets_a_reader_and_a_writer_overlap(runner_for, store):
    with closing(sqlite3.connect(store)) as reader:
        reader.executescript(FORMAT_1.read_text())
        await (await open_store(store)).close()
        reader.execute("BEGIN").execute("SELECT * FROM runs")
        async with runner_for(shop()) as runner:
            assert (await runner.run("hello")).output == "message 1"


TAGGED = {"__class__": "this.Zen", "__module__": "this", "py/object": "this.Zen", "lc": 1, "type": "constructor"}


async def test_data_that_looks_like_a_type_tag_stays_data(runner_for):
    async def fetch(ctx: Context) -> str:
        value = await ctx.step("read", lambda: TAGGED | {"padding": "x" * 600})
        await ctx.ask("Go on?")
        return f"{type(value).__name__} {value.items() >= TAGGED.items()}"

    async with runner_for(using(fetch)) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})).output == "dict True"
    assert "this" not in sys.modules


@pytest.mark.parametrize("planted", [TAGGED, msgpack.ExtType(5, b"this.Zen")], ids=["tag", "extension"])
async def test_a_class_named_by_the_store_is_refused_and_not_imported(runner_for, store, planted):
    def price() -> int:
        return 7

    async def quote(ctx: Context) -> str:
        return f"{await ctx.step('price', price)} {await ctx.ask('Accept?')}"

    async with runner_for(using(quote)) as runner:
        paused = await runner.run("go")
        for seq, record in execute(store, "SELECT seq, record FROM journal"):
            if (fields := unpack(check_checksum(record)))[1:3] == ["step", "done"]:
                tampered = pack([*fields[:-1], pack({"value": planted})])
                execute(store, "UPDATE journal SET record = ? WHERE seq = ?", add_checksum(tampered), seq)
        with pytest.raises((Misfit, StoreError), match=r"no longer fits|damaged"):
            _ = (await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})).output
    assert "this" not in sys.modules


async def test_a_20_mb_result_is_stored_once(runner_for, store):
    def fetch() -> str:
        return "x" * 20_000_000

    model = ScriptedModel(call("fetch"), call("check"), *["Done."] * 6)
    async with runner_for(Agent("clerk", model, tools=[fetch, tool(lambda: 1, name="check", approval=True)])) as runner:
        paused = await runner.run("go", session="s")
        await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
        for _ in range(5):
            assert (await runner.run("more", session="s")).output == "Done."
    assert 20_000_000 < Path(store).stat().st_size < 21_000_000


async def test_a_result_over_the_limit_fails_once(runner_for, effects):
    def fetch() -> str:
        effects.add("fetched")
        return "x" * (MAX_VALUE_BYTES + 1)

    async with runner_for(using(fetch)) as runner:
        assert "over the limit of 32 MB" in (await runner.run("go")).output
        with pytest.raises(UnstorableValue, match="over the limit"):
            runner.run("x" * (MAX_VALUE_BYTES + 1))
    assert effects.all() == ["fetched"]


async def test_nesting_is_limited(runner_for):
    def nest(depth):
        return reduce(lambda inner, _: {"in": inner}, range(depth), "x" * 600)

    cycle = {}
    cycle["in"] = cycle
    async with runner_for(shop()) as runner:
        assert (await runner.run("hello", values=nest(MAX_VALUE_DEPTH))).status == "completed"
        for values in (nest(MAX_VALUE_DEPTH + 1), nest(5000), cycle):
            with pytest.raises(UnstorableValue):
                runner.run("hello", values=values)


@pytest.mark.slow
async def test_execution_waits_for_a_slow_store(runner_for, monkeypatch):
    commit, thawed, rounds = SqlStore.commit, asyncio.Event(), []

    async def slow_commit(self, writes):
        await thawed.wait()
        await asyncio.sleep(0.05)
        return await commit(self, writes)

    def reply(_):
        rounds.append(None)
        return call("missing") if len(rounds) < 2500 else "Done."

    async def has_stalled():
        before = len(rounds)
        await asyncio.sleep(0.2)
        return 0 < before == len(rounds)

    def first_is_free(self, writes):
        return (slow_commit if rounds else commit)(self, writes)

    monkeypatch.setattr(SqlStore, "commit", first_is_free)
    monkeypatch.setattr("greenroom.agents.misses.MAX_MISSES", 2500)
    async with runner_for(Agent("clerk", ScriptedModel(reply), max_iterations=2500)) as runner:
        run = runner.run("go")
        await until(has_stalled)
        ahead = len(rounds)
        thawed.set()
        assert (await run).output == "Done."
    assert ahead < 100


@pytest.mark.slow
async def test_memory_tasks_and_rows_level_off(runner_for, store):
    async def cycle():
        await asyncio.gather(*(runner.run("hello") for _ in range(100)))
        assert await runner.prune(timedelta(hours=1)) == 0
        assert await runner.prune(timedelta(0)) == 100

    def objects():
        gc.collect()
        # Not isinstance, which wakes the openai package's lazy proxies and so imports all of it.
        return Counter(map(type, gc.get_objects()))

    async with runner_for(shop()) as runner:
        await cycle()
        tasks, before = len(asyncio.all_tasks()), objects()
        for _ in range(99):
            await cycle()
        await until(lambda: len(asyncio.all_tasks()) <= tasks)
        grown = objects() - before
    # Each of four sqlite3 connections sweeps its weak references to cursors only after 200 more.
    assert grown.pop(weakref.ref, 0) < 1000
    assert grown.total() < 300, grown.most_common(5)
    assert execute(store, "SELECT COUNT(*) FROM journal") == [(0,)]
