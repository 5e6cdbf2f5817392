"""Upgrading a store from format 1. No other module knows that format."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from greenroom.core.codec import pack, unpack
from greenroom.core.journal.records import Record
from greenroom.schema.errors import StoreError
from greenroom.stores.database import Transaction
from greenroom.stores.rows import Damaged, RowWriter, add_checksum, check_checksum, damaged, expand, read_checked
from greenroom.stores.tables import FORMAT, INDEXES, TABLES, is_current

_OLD_TABLES = ("greenroom", "owners", "runs", "journal", "snapshots", "large_values", "interrupts", "notes")
_NEW_TABLES = [table for table in TABLES if table not in _OLD_TABLES]
# A format 1 process may still have the store open. Whenever it starts, claims, commits to, answers or prunes a run,
# or renews its lease, it names one of the renamed columns, and so fails.
_ALTERATIONS = (
    "runs RENAME COLUMN mail TO inbox_count",
    "runs RENAME COLUMN job TO job_id",
    "notes RENAME COLUMN mail TO inbox_count",
    "owners RENAME COLUMN id TO owner",
    "runs ADD COLUMN version TEXT",
    "runs ADD COLUMN parent BIGINT",
    "runs ADD COLUMN priority BIGINT NOT NULL DEFAULT 0",
    "runs ADD COLUMN job_row TEXT",
    "runs ADD COLUMN job_position BIGINT",
    "runs ADD COLUMN sample BIGINT NOT NULL DEFAULT 0",
    "interrupts ADD COLUMN notified BIGINT NOT NULL DEFAULT 0",
)
# Format 1 did not say whether a job had reached the end of its rows. To assume so could make it repeat them.
_ADD_JOBS = """INSERT INTO jobs (tenant, job_id, state, updated_at)
    SELECT tenant, job_id, 'open', MAX(updated_at) FROM runs WHERE job_id IS NOT NULL GROUP BY tenant, job_id"""
_RUNS_PER_READ = 500


@dataclass(slots=True)
class RecordData:
    """A row of the journal, with its body decoded and its long strings in place."""

    seq: int
    scope: int
    round: int
    address: str
    kind: Any
    phase: Any
    attempt: int
    losses: int
    failures: int
    generation: int
    usage: list[Any] | None
    at: float
    body: Any


@dataclass(slots=True)
class RunData:
    """All that one run has stored, decoded.

    `snapshots` has a round and a body for each scope. `answers` is by interrupt id, and `notes` by note id.
    """

    version: str | None
    usage: dict[str, list[Any]]
    records: list[RecordData]
    snapshots: dict[int, tuple[int, Any]]
    answers: dict[str, Any]
    notes: dict[str, Any]


def convert(run: RunData) -> RunData:
    """A format 1 run as format 2 stores it. Cursors and interrupts refer to records by seq, so each keeps its own."""
    version = run.records[0].body["version"]
    run.version = None if version is None else str(version)
    return run


async def upgrade(
    transaction: Transaction, name: str, protect: Callable[[str], Iterable[str]] = lambda table: ()
) -> None:
    """Upgrade the whole store, if it still needs that. `protect` gives the statements that secure a new table."""
    if is_current(await transaction.rows("SELECT format FROM greenroom {lock}"), name):
        return
    for statement in (
        *(f"ALTER TABLE {alteration}" for alteration in _ALTERATIONS),
        *(f"CREATE TABLE {table} ({TABLES[table]})" for table in _NEW_TABLES),
        *(statement for table in _NEW_TABLES for statement in protect(table)),
        *INDEXES,
        _ADD_JOBS,
        f"UPDATE greenroom SET format = {FORMAT}",
    ):
        await transaction.rows(statement)
    page = f"SELECT id, tenant, run_id, job_id, usage FROM runs WHERE id > ? ORDER BY id LIMIT {_RUNS_PER_READ}"
    key = 0
    while runs := await transaction.rows(page, key):
        for key, tenant, run_id, job_id, usage in runs:
            try:
                run = await _read(transaction, key, usage)
            except Damaged as error:
                raise StoreError(
                    f"The store {name} was not upgraded, because of run {run_id!r} of tenant {tenant!r}. {error}"
                ) from None
            await _write(transaction, key, job_id and run_id.removeprefix(f"{job_id}:"), convert(run))


async def _read(transaction: Transaction, key: int, usage: bytes) -> RunData:
    async def select(columns: str, table: str, rest: str = "") -> list[Any]:
        return list(await transaction.rows(f"SELECT {columns} FROM {table} WHERE run = ? {rest}", key))

    async def decode(body: bytes) -> Any:
        return unpack((await expand(transaction, [(key, body)]))[0])

    run = RunData(None, read_checked(usage), [], {}, {}, {})
    for *place, record in await select("seq, scope, round, record", "journal", "ORDER BY seq"):
        *fields, _, body = read_checked(record)
        run.records.append(RecordData(*place, *fields, await decode(body)))  # type: ignore[call-arg]
    if not run.records or run.records[0].seq != 1:
        raise damaged("a record is missing")
    for scope, round_number, body in await select("scope, round, body", "snapshots"):
        run.snapshots[scope] = round_number, await decode(check_checksum(body))
    for interrupt, answer in await select("id, answer", "interrupts", "AND answer IS NOT NULL ORDER BY seq"):
        run.answers[interrupt] = read_checked(answer)
    for note, body in await select("id, body", "notes", "ORDER BY inbox_count"):
        run.notes[note] = read_checked(body)
    return run


async def _write(transaction: Transaction, key: int, job_row: str | None, run: RunData) -> None:
    writer = RowWriter()
    for old in run.records:
        place = old.scope, old.round, old.address, old.kind, old.phase
        counters = old.attempt, old.losses, old.failures, old.generation
        writer.add(key, Record(*place, pack(old.body, limit=None), *counters, old.usage, old.seq, old.at))
    snapshots = [
        (key, scope, round_number, add_checksum(writer.shrink(key, pack(body, limit=None))[0]))
        for scope, (round_number, body) in run.snapshots.items()
    ]
    for table in "journal", "snapshots", "large_values":
        await transaction.rows(f"DELETE FROM {table} WHERE run = ?", key)
    await transaction.each("INSERT INTO journal VALUES (?, ?, ?, ?, ?)", writer.journal)
    await transaction.each("INSERT INTO snapshots VALUES (?, ?, ?, ?)", snapshots)
    await transaction.each("INSERT INTO large_values VALUES (?, ?, ?)", writer.large_values())
    for table, column, values in ("interrupts", "answer", run.answers), ("notes", "body", run.notes):
        await transaction.each(
            f"UPDATE {table} SET {column} = ? WHERE run = ? AND id = ?",
            [(add_checksum(pack(value, limit=None)), key, name) for name, value in values.items()],
        )
    await transaction.rows(
        "UPDATE runs SET version = ?, job_row = ?, usage = ? WHERE id = ?",
        *(run.version, job_row, add_checksum(pack(run.usage)), key),
    )
