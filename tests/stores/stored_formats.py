"""Loading a fixture, which is a dump of a SQLite store, into either database; and looking inside a store."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg

from greenroom.stores.tables import TENANT_ROLES, row_security
from greenroom.stores.urls import is_url

FIXTURES = sorted(Path(__file__).parent.glob("format_*.sql"))
FORMAT_1 = Path(__file__).with_name("format_1.sql")
FOR_POSTGRES = {
    "INTEGER PRIMARY KEY AUTOINCREMENT": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    r"\bBLOB\b": "BYTEA",
    r"X'(\w*)'": r"'\\x\1'",
    '"runs" VALUES': "runs OVERRIDING SYSTEM VALUE VALUES",
    'DELETE FROM "sqlite_sequence";': "",
    r"""INSERT INTO "sqlite_sequence" VALUES\('runs',""": "SELECT setval('runs_id_seq',",
}


async def load(fixture, location):
    script = fixture.read_text()
    if not is_url(location):
        with closing(sqlite3.connect(location)) as database:
            database.executescript(script)
        return
    for pattern, replacement in FOR_POSTGRES.items():
        script = re.sub(pattern, replacement, script)
    tables = [*re.findall(r"CREATE TABLE (\w+)", script), "tenant_roles"]
    security = [*TENANT_ROLES, *(statement for table in tables for statement in row_security(table))]
    connection = await asyncpg.connect(location)
    try:
        await connection.execute(f"CREATE SCHEMA greenroom; SET search_path = greenroom; {script} {';'.join(security)}")
    finally:
        await connection.close()


async def query(location, statement):
    if not is_url(location):
        with closing(sqlite3.connect(location)) as database, database:
            return database.execute(statement).fetchall()
    connection = await asyncpg.connect(location, server_settings={"search_path": "greenroom"})
    try:
        return [tuple(row) for row in await connection.fetch(statement)]
    finally:
        await connection.close()
