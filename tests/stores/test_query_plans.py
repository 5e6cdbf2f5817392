"""Whatever PostgreSQL believes about the tables, work reads no idle run, and a listing reads each run only so often."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

import asyncpg
import pytest

from greenroom import Agent, Approve, Context, Operations, Runner, tool
from greenroom.stores.entities import RunFilter
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until

IDLE = 30_000
AT_ONCE = 8
# So many of each kind: ended, asleep until a far day, paused, and queued for a root that nobody here serves.
ADD_IDLE_RUNS = f"""
    WITH added AS (
        INSERT INTO runs (tenant, run_id, root, session, job_id, status, wake_at, epoch, inbox_count, cursor,
            created_at, updated_at, usage, turn, stuck, keeper)
        SELECT tenant, kind || n, CASE WHEN kind = 'queued' THEN 'other' ELSE root END,
            CASE WHEN n % 2 = 0 THEN kind || n END, CASE WHEN n % 2 = 1 THEN 'old' END,
            kind, CASE WHEN kind = 'waiting' THEN 1e10 END, 1, 0, 1, 0, 0, usage, 1, 0, 'gone'
        FROM (SELECT * FROM runs LIMIT 1) model, generate_series(1, {IDLE}) n,
            unnest(ARRAY['completed', 'waiting', 'paused', 'queued']) kind RETURNING id)
    INSERT INTO journal SELECT id, 1, 0, 0, '' FROM added"""
CHILDREN = 500
ADD_PAUSED_CHILDREN = f"""
    WITH children AS (
        UPDATE runs SET parent = id - 1 WHERE id IN (SELECT id FROM runs WHERE status = 'paused' LIMIT {CHILDREN})
        RETURNING id)
    INSERT INTO interrupts (run, id, seq) SELECT id, 'asked', 1 FROM children"""
ROWS_READ = """
    SELECT relname, seq_tup_read FROM pg_stat_user_tables
    UNION ALL SELECT indexrelname, idx_tup_read FROM pg_stat_user_indexes"""
OTHERS = """SELECT COUNT(*) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


@tool(approval=True)
async def refund() -> str:
    return "paid"


async def nap(ctx: Context) -> str:
    await ctx.sleep(timedelta(milliseconds=1))
    return await (await ctx.spawn(clerk, "hello")).result()


def length(row, result):
    return len(result.output)


clerk = Agent("clerk", ScriptedModel(lambda _: "Hello. " * 100))
cashier = Agent("cashier", ScriptedModel(call_then_report(call("refund"))), tools=[refund])
sleeper = Agent("sleeper", ScriptedModel(call_then_report(call("nap"))), tools=[nap], subagents=[clerk])


async def work(runner, name):
    """Each way in which runs get done, often enough for the server to settle on a plan for each statement."""

    async def approved(_):
        paused = await runner.run("go", root="cashier")
        return await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})

    async def finished():
        return (await runner.job(f"{name}-detached")).state == "finished"

    rows = [f"row {number}" for number in range(AT_ONCE)]
    results = [item.result async for item in runner.map(rows, job_id=name, score=length, concurrency=1)]
    results += await asyncio.gather(*(runner.run(row, session=name, on_busy="queue") for row in rows))
    results += await asyncio.gather(*map(approved, rows), *(runner.run(row, root="sleeper") for row in rows))
    async with runner.working(scorers=[length]), Operations(runner.location) as client:
        results += [await client.submit("clerk", row) for row in rows]
        await runner.map(rows, job_id=f"{name}-detached", score=length, concurrency=1).detach()
        await until(finished)
    assert {result.status for result in results} == {"completed"}
    assert (await runner.report(f"{name}-detached")).scored == AT_ONCE


@asynccontextmanager
async def connected(url):
    connection = await asyncpg.connect(url, server_settings={"search_path": "greenroom"})
    try:
        yield connection
    finally:
        await connection.close()


async def rows_read(server):
    """By table and index. A connection has reported its counts by the time that it is gone."""

    async def alone():
        return not await server.fetchval(OTHERS)

    await until(alone)
    return dict(map(tuple, await server.fetch(ROWS_READ)))


@pytest.mark.slow
@pytest.mark.parametrize("analysed", ["never", "when empty", "when small", "during a backlog", "when large"])
async def test_no_statement_reads_the_idle_runs(postgres_url, analysed):
    async with connected(postgres_url) as server:

        async def analyse_if(moment):
            if moment == analysed:
                await server.execute("VACUUM ANALYZE")

        async with Runner([clerk, cashier, sleeper], store=postgres_url, host="local") as runner:
            await analyse_if("when empty")
            async with runner.working():
                pass
            async with Operations(postgres_url) as client:
                await asyncio.gather(*(client.submit("clerk", "waiting").recorded() for _ in range(AT_ONCE)))
            await analyse_if("during a backlog")
            await work(runner, "first")
            await analyse_if("when small")
            await work(runner, "second")
            await server.execute(ADD_IDLE_RUNS)
            await analyse_if("when large")
            await work(runner, "third")
        read = await rows_read(server)
    assert read["runs_pkey"] > 0
    assert {name: rows for name, rows in read.items() if rows >= IDLE // 2} == {}


@pytest.mark.slow
@pytest.mark.parametrize("is_analysed", [False, True])
async def test_a_filtered_listing_reads_each_run_a_few_times_at_most(postgres_url, is_analysed):
    filters = {"root": "none"}, {"status": ("failed",)}, {"created_since": 1e11}, {"text": "none"}
    # From the sixth time on, the server may use one plan for any parameters.
    wheres = [RunFilter("default", **each) for each in filters] * 6
    async with connected(postgres_url) as server:
        async with Runner([clerk, cashier, sleeper], store=postgres_url, host="local") as runner:
            await work(runner, "first")
            if is_analysed:
                await server.execute("VACUUM ANALYZE")
            await server.execute(ADD_IDLE_RUNS)
            await server.execute(ADD_PAUSED_CHILDREN)
            for where in wheres:
                assert await runner.store.jobs(where) == await runner.store.sessions(where) == []
                assert await runner.store.count("interrupts", where) == (0 if where.text is None else CHILDREN)
        read = await rows_read(server)
    assert sum(read.values()) < 3 * len(wheres) * 4 * IDLE
