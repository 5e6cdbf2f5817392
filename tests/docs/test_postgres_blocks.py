"""The blocks that need PostgreSQL, on a throwaway server."""

from uuid import uuid4

import asyncpg
from pages import runs
from python_blocks import execute

from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel

LEAD = Agent("lead", ScriptedModel("Done."))


@runs("docs/stores.md", block="@db.internal")
def test_a_runner_opens_a_store_by_its_url(block, postgres_url, monkeypatch):
    monkeypatch.setitem(Runner.__init__.__kwdefaults__, "host", "local")
    block = block.using("postgresql://app@db.internal/runs?sslmode=require", postgres_url)
    names = {"Runner": Runner, "lead": LEAD, "asyncpg": asyncpg, "url": postgres_url}
    look = "db = await asyncpg.connect(url); made = await db.fetchval(\"SELECT to_regnamespace('greenroom')\")"
    execute([block, look, "await db.close()"], names)
    assert names["made"]


@runs("docs/tenants.md", block="GRANT")
async def test_the_granted_role_reads_one_tenant(block, postgres_url):
    async with Runner(LEAD, host="local", store=postgres_url) as runner:
        for tenant in ("books", "bikes"):
            await runner.run("Hello", tenant=tenant)

    # Roles belong to the whole server, so this one has a name of its own and is never committed.
    role = f"reports_{uuid4().hex}"
    database = await asyncpg.connect(postgres_url)
    try:
        await database.execute(f"BEGIN; CREATE ROLE {role}; GRANT {role} TO CURRENT_USER")
        await database.execute(block.using("books_reports", role).text)
        await database.execute(f"SET ROLE {role}")
        assert [row["tenant"] for row in await database.fetch("SELECT tenant FROM greenroom.runs")] == ["books"]
    finally:
        await database.close()
