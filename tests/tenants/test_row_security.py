import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit
from uuid import uuid4

import asyncpg
import pytest

from greenroom import Agent, Approve, Operations, Runner, StoreError, tool
from greenroom.testing import ScriptedModel, call

OF_NO_TENANT = {"greenroom", "owners", "workers", "roots", "pruned", "tenant_roles"}
FILLERS = {"text": "'x'", "bytea": "''", "bigint": "1", "double precision": "1"}


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "Paid."


AGENT = Agent("clerk", ScriptedModel(call("pay"), "Done."), tools=[pay])


@pytest.fixture
async def database(postgres_url):
    """Paused runs of tenants a and b, and plain roles: the `owner`, one `bound` to a, and one `unbound`."""
    server, suffix = urlsplit(postgres_url), uuid4().hex
    roles = {name: f"{name}_{suffix}" for name in ("owner", "bound", "unbound")}
    place = server.netloc.rpartition("@")[2]
    urls = {name: server._replace(netloc=f"{role}:{suffix}@{place}").geturl() for name, role in roles.items()}
    async with AsyncExitStack() as cleanup:

        async def connect(url):
            connection = await asyncpg.connect(url, server_settings={"search_path": "greenroom"})
            cleanup.push_async_callback(connection.close)
            return connection

        admin, everyone = await connect(postgres_url), ", ".join(roles.values())
        for role in roles.values():
            await admin.execute(f"CREATE ROLE {role} LOGIN NOSUPERUSER NOBYPASSRLS PASSWORD '{suffix}'")
        cleanup.push_async_callback(admin.execute, f"DROP OWNED BY {everyone} CASCADE; DROP ROLE {everyone}")
        await admin.execute(f"CREATE SCHEMA greenroom AUTHORIZATION {roles['owner']}")
        async with Runner(AGENT, host="local", store=urls["owner"]) as runner:
            runs = await asyncio.gather(*(runner.run(each * 600, run_id=each, tenant=each) for each in "ab"))
        owner = await connect(urls["owner"])
        await owner.execute(
            f"""GRANT USAGE ON SCHEMA greenroom TO {everyone};
            GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA greenroom TO {everyone};
            INSERT INTO tenant_roles VALUES ('{roles["bound"]}', 'a')"""
        )
        columns = {}
        for table, column, kind in await owner.fetch(
            """SELECT table_name, column_name, data_type FROM information_schema.columns
            WHERE table_schema = 'greenroom' AND is_identity = 'NO' ORDER BY ordinal_position"""
        ):
            columns.setdefault(table, {})[column] = FILLERS.get(kind)
        tables = {name: "run" if "run" in columns[name] else "tenant" for name in columns.keys() - OF_NO_TENANT}
        for table in tables:
            if not await owner.fetch(f"SELECT FROM {table}"):
                row = columns[table] | {tables[table]: "id" if tables[table] == "run" else "tenant"}
                await owner.execute(
                    f"INSERT INTO {table} ({', '.join(row)}) SELECT {', '.join(row.values())} FROM runs"
                )
        keys = dict(await owner.fetch("SELECT tenant, id FROM runs"))
        yield SimpleNamespace(
            admin=admin, owner=owner, connect=connect, roles=roles, urls=urls, runs=runs, tables=tables, keys=keys
        )


async def test_a_role_reaches_only_its_tenant_in_every_table(database):
    owner, keys = database.owner, database.keys
    bound, unbound = [await database.connect(database.urls[name]) for name in ("bound", "unbound")]
    marks = {"run": keys, "tenant": {"a": "a", "b": "b"}}
    await database.admin.execute(f"SET ROLE {database.roles['bound']}")
    try:
        assert [row[0] for row in await database.admin.fetch("SELECT tenant FROM runs")] == ["a"]
    finally:
        await database.admin.execute("RESET ROLE")

    async def runs_in(connection, table):
        return {row[0] for row in await connection.fetch(f"SELECT {database.tables[table]} FROM {table}")}

    assert await owner.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'greenroom' AND NOT rowsecurity") == []
    for table, column in database.tables.items():
        seen = [await runs_in(each, table) for each in (owner, bound, unbound)]
        assert seen == [set(marks[column].values()), {marks[column]["a"]}, set()], table
    refused = [
        "INSERT INTO runs OVERRIDING SYSTEM VALUE SELECT * FROM runs",
        f"INSERT INTO notes VALUES ({keys['b']}, 'another', 2, '')",
        f"INSERT INTO tenant_roles VALUES ('{database.roles['unbound']}', 'b')",
        "INSERT INTO owners VALUES ('someone', 0)",
        *(f"UPDATE {table} SET {column} = {marks[column]['b']!r}" for table, column in database.tables.items()),
    ]
    for statement in refused:
        with pytest.raises(asyncpg.InsufficientPrivilegeError, match="row-level security"):
            await bound.execute(statement)
    assert await bound.execute("UPDATE tenant_roles SET tenant = 'b'") == "UPDATE 0"
    for table in sorted(database.tables, key=lambda name: name == "runs"):
        assert await unbound.execute(f"DELETE FROM {table}") == "DELETE 0"
        await bound.execute(f"DELETE FROM {table}")
        assert await runs_in(owner, table) == {marks[database.tables[table]]["b"]}, table


async def test_the_owner_carries_on_every_tenant_and_other_roles_are_told_why_not(database):
    await database.owner.execute("DELETE FROM notes")
    for role in "bound", "unbound":
        with pytest.raises(StoreError, match="Row-level security"):
            await Operations(database.urls[role]).__aenter__()
    async with Runner(AGENT, host="local", store=database.urls["owner"]) as runner:
        answers = {each.run_id: {each.interrupts[0].id: Approve()} for each in database.runs}
        results = await asyncio.gather(*(runner.resume(each, answers[each], tenant=each) for each in "ab"))
        assert [each.output for each in results] == ["Done.", "Done."]
