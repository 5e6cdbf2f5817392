"""A format 1 store is upgraded whole, atomically and once."""

import asyncio
import sqlite3
import subprocess
import sys
import time
import tracemalloc
from contextlib import asynccontextmanager
from datetime import timedelta
from urllib.parse import urlsplit
from uuid import uuid4

import asyncpg
import pytest
from stored_formats import FORMAT_1, load, query
from stored_shop import diary

from greenroom import Runner, StoreError
from greenroom.stores import open_store, postgres, upgrade
from greenroom.stores.urls import is_url

RUNS = 13
# Says when it is halfway through the runs, and goes on once it is given a line.
UPGRADER = """
import asyncio, sys
from greenroom.stores import open_store, upgrade

convert, seen = upgrade.convert, []

def halting(run):
    seen.append(run)
    if len(seen) == 7:
        print(flush=True)
        input()
    return convert(run)

async def main():
    upgrade.convert = halting
    await (await open_store(sys.argv[1])).close()

asyncio.run(main())
"""


@pytest.fixture
async def old(location):
    await load(FORMAT_1, location)
    return location


@pytest.fixture
def converted(monkeypatch):
    runs, convert = [], upgrade.convert
    monkeypatch.setattr(upgrade, "convert", lambda run: runs.append(run) or convert(run))
    return runs


async def reopen(location, **options):
    await (await open_store(location, **options)).close()


async def contents(location):
    tables = "greenroom", "runs", "journal", "snapshots", "large_values", "interrupts", "notes"
    return [
        await query(location, f"SELECT * FROM {table} ORDER BY {'1' if table == 'greenroom' else '1, 2'}")
        for table in tables
    ]


@asynccontextmanager
async def halfway(location):
    command = [sys.executable, "-c", UPGRADER, location]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert await asyncio.to_thread(process.stdout.readline)
            yield process
        finally:
            process.kill()


async def test_the_tables_are_those_of_a_new_store(old, tmp_path):
    async def layout(location):
        if not is_url(location):
            statements = [
                """SELECT m.name, c.* FROM sqlite_master m, pragma_table_info(m.name) c""",
                """SELECT m.name, c.* FROM sqlite_master m, pragma_index_info(m.name) c""",
            ]
        else:
            statements = [
                """SELECT table_name, column_name, ordinal_position, data_type, is_nullable, column_default
                FROM information_schema.columns WHERE table_schema = 'greenroom'""",
                *(
                    f"SELECT * FROM pg_{view} WHERE schemaname = 'greenroom'"
                    for view in ("indexes", "policies", "tables")
                ),
            ]
        await reopen(location)
        return [sorted(await query(location, statement), key=repr) for statement in statements]

    upgraded = await layout(old)
    if is_url(old):
        await query(old, "DROP SCHEMA greenroom CASCADE")
    assert upgraded == await layout(old if is_url(old) else str(tmp_path / "new.db"))


async def test_openers_that_race_convert_each_run_once(old, converted):
    await asyncio.gather(*(reopen(old) for _ in range(3)))
    assert len(converted) == RUNS


async def test_an_opener_waits_beyond_its_patience_for_another_process(old, converted):
    async with halfway(old) as process:
        opening = asyncio.create_task(reopen(old, patience=0.05))
        assert not (await asyncio.wait([opening], timeout=0.5))[0]
        process.stdin.write(b"\n")
        process.stdin.flush()
        await opening
        assert await asyncio.to_thread(process.wait) == 0
    assert converted == []


async def test_a_killed_upgrade_changes_nothing_and_the_next_does_it_all(old, converted):
    before = await contents(old)
    async with halfway(old):
        pass
    assert await contents(old) == before
    await reopen(old)
    assert len(converted) == RUNS


async def test_a_cancelled_upgrade_changes_nothing(old, monkeypatch):
    before, opening = await contents(old), asyncio.create_task(reopen(old))
    monkeypatch.setattr(upgrade, "convert", lambda run: opening.cancel() and run)
    await asyncio.wait([opening])
    assert opening.cancelled() and await contents(old) == before


async def test_a_damaged_run_is_named_and_nothing_changes(old):
    await query(old, "DELETE FROM large_values")
    before = await contents(old)
    with pytest.raises(StoreError, match=r"not upgraded.*run 'paused' of tenant 'default'.*backup"):
        await reopen(old)
    assert await contents(old) == before


@pytest.mark.parametrize(
    "statement",
    [
        "INSERT INTO runs (tenant, run_id, mail) VALUES ('t', 'r', 0)",
        "SELECT id, epoch, mail, cursor FROM runs",
        "UPDATE runs SET mail = mail + 1",
        "SELECT DISTINCT tenant, job FROM runs",
        "INSERT INTO owners VALUES ('o', 0) ON CONFLICT (id) DO NOTHING",
    ],
    ids=["start", "commit", "answer", "prune", "renew"],
)
async def test_what_format_1_code_needs_in_order_to_write_fails(old, statement):
    await reopen(old)
    with pytest.raises((sqlite3.OperationalError, asyncpg.UndefinedColumnError), match="column"):
        await query(old, statement)


async def test_an_old_job_is_pruned_only_once_it_is_known_to_have_ended(old):
    async with Runner(diary(), store=old, host="local") as runner:
        await runner.prune(timedelta(), tenant="diary")
        assert [run.run_id for run in await runner.runs(tenant="diary")] == ["job:1"]
        assert len([item async for item in runner.map(["row"], job_id="job", tenant="diary")]) == 1
        assert await runner.prune(timedelta(), tenant="diary") == 1


@pytest.mark.slow
async def test_memory_does_not_follow_the_size_of_the_store(old):
    copies = "WITH RECURSIVE copies (n) AS (SELECT 101 UNION ALL SELECT n + 1 FROM copies WHERE n < 700)"
    columns = "tenant, root, status, epoch, mail, cursor, created_at, updated_at, usage, stuck"
    override = "OVERRIDING SYSTEM VALUE" if is_url(old) else ""
    runs = f"SELECT n, n, {columns} FROM runs, copies WHERE id = 1"
    await query(old, f"INSERT INTO runs (id, run_id, {columns}) {override} {copies} {runs}")
    await query(
        old, f"INSERT INTO journal {copies} SELECT n, seq, scope, round, record FROM journal, copies WHERE run = 1"
    )
    tracemalloc.start()
    try:
        await reopen(old)
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()
    assert await query(old, "SELECT COUNT(*) FROM journal WHERE run > 100") == [(600 * 5,)]


async def test_no_timeout_of_the_server_or_the_driver_cuts_an_upgrade_short(postgres_url, monkeypatch):
    await load(FORMAT_1, postgres_url)
    await query(postgres_url, f"ALTER DATABASE {urlsplit(postgres_url).path[1:]} SET statement_timeout = 400")
    monkeypatch.setattr(postgres, "FROZEN_SECONDS", 0.4)
    monkeypatch.setattr(postgres, "_STATEMENT_SECONDS", 0.4)
    monkeypatch.setattr(upgrade, "INDEXES", [*upgrade.INDEXES, "SELECT pg_sleep(0.5)"])
    runs = []

    def slow_at_first(run):
        time.sleep(0 if runs else 0.5)
        runs.append(run)
        return run

    monkeypatch.setattr(upgrade, "convert", slow_at_first)
    await asyncio.wait_for(reopen(postgres_url), 30)
    assert len(runs) == RUNS


async def test_new_tables_belong_to_the_owner_whoever_upgrades(postgres_url):
    await load(FORMAT_1, postgres_url)
    owner, tables = f"owner_{uuid4().hex}", "FROM pg_tables WHERE schemaname = 'greenroom'"
    await query(postgres_url, f"CREATE ROLE {owner}")
    try:
        await query(postgres_url, f"ALTER SCHEMA greenroom OWNER TO {owner}")
        for (table,) in await query(postgres_url, f"SELECT tablename {tables}"):
            await query(postgres_url, f"ALTER TABLE {table} OWNER TO {owner}")
        await reopen(postgres_url)
        assert await query(postgres_url, f"SELECT DISTINCT tableowner {tables}") == [(owner,)]
    finally:
        await query(postgres_url, f"DROP OWNED BY {owner} CASCADE")
        await query(postgres_url, f"DROP ROLE {owner}")
