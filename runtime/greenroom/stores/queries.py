"""The reading half of the SQL store."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from greenroom.core.addresses import ROOT_SCOPE, SESSION_SNAPSHOT_SCOPES
from greenroom.core.journal.inbox import STEERING, UNTAKEN, InterruptRecord, Signal, unpack_note
from greenroom.core.journal.records import Created, Past, Record, Snapshot
from greenroom.schema.errors import StoreError
from greenroom.schema.events import RunStatus
from greenroom.schema.usage import Usage
from greenroom.stores.batching import Batcher
from greenroom.stores.database import Batch, Database, Reader, Row, Unavailable, among, among_keys, marks
from greenroom.stores.entities import (
    UNDER_WAY,
    UNFINISHED,
    Inbox,
    Listing,
    Reach,
    RunFilter,
    RunRow,
    SessionSummary,
    StoredRun,
)
from greenroom.stores.protocol import Store
from greenroom.stores.rows import (
    RECORD_COLUMNS,
    Damaged,
    check_checksum,
    damaged,
    expand,
    read_blobs,
    read_checked,
    read_records,
    usage_in,
    well_formed,
)
from greenroom.stores.tables import IN_UNFINISHED_RUNS

T = TypeVar("T")
# The last is whether it has children. For a plain EXISTS, PostgreSQL may read the whole table once for each query.
RUN_COLUMNS = """id, tenant, run_id, root, session, job_id, status, owner, epoch, inbox_count, cursor,
    created_at, updated_at, wake_at, stuck, usage, version, readers,
    (SELECT p.run_id FROM runs p WHERE p.id = runs.parent),
    COALESCE((SELECT 1 FROM runs c WHERE c.parent BETWEEN runs.id AND runs.id ORDER BY c.parent LIMIT 1), 0)"""
OWNER_IS_ALIVE = "EXISTS (SELECT 1 FROM owners o WHERE o.owner = {runs}.owner AND o.expires_at > {{now}})"
IS_UNFINISHED = "({runs}.status IN ('queued', 'running', 'paused', 'waiting') OR {runs}.stuck = 1)"
# The runs of the tenant ?1 whose ids are in the JSON array ?2.
IS_NAMED = "id " + among("SELECT (SELECT id FROM runs WHERE tenant = ?1 AND run_id = value) FROM {each}(?2)")
# The `notified` of an interrupt that is a wait.
HIDDEN = -2
_NEEDS_ANSWER = f"i.answer IS NULL AND i.notified <> {HIDDEN}"
_IS_DECIDED = f"i.answer IS NOT NULL AND i.notified <> {HIDDEN}"
_INTERRUPTS = f"""SELECT {RECORD_COLUMNS}, i.id, i.answer, i.number, runs.run_id FROM interrupts i
    CROSS JOIN runs CROSS JOIN journal j WHERE runs.id = i.run AND j.run = i.run AND j.seq = i.seq"""
_IN_REACH = {"all": "", "live": f"AND i.number >= {UNTAKEN}", "untaken": f"AND i.number = {UNTAKEN}"}
_RUN_KEY = "(SELECT r.id FROM runs r WHERE r.tenant = ? AND r.run_id = ?)"
_INTERRUPT_SEQ = f"COALESCE((SELECT e.seq FROM interrupts e WHERE e.run = {_RUN_KEY} AND e.id = ?), 0)"
# Most inputs are one user message of one text. Looking only between these marks, which are packed around that text,
# keeps a search for a word such as "user" from finding every run. `kind` is the first field of a run's first record.
_KIND = b"\xa4kind"
_BEFORE_TEXT = _KIND + b"\xa5agent\xa5input\x91\x82\xa4role\xa4user\xa7content\x91\x82\xa4text"
_AFTER_TEXT = b"\xa4type\xa4text\xa4salt"
_AT = "{position}(j.record, CAST(? AS {bytes}))"
_TEXT_BYTES = f"""CASE WHEN {_AT} = {_AT} AND {_AT} > {_AT}
    THEN substr(substr(j.record, 1, {_AT} - 1), {_AT} + {len(_BEFORE_TEXT)}) ELSE j.record END"""
_TEXT_MARKS = _KIND, _BEFORE_TEXT, _AFTER_TEXT, _BEFORE_TEXT, _AFTER_TEXT, _BEFORE_TEXT
_MAY_HOLD_TEXT = f"""({{position}}(run_id, CAST(? AS TEXT)) > 0 OR {{position}}(session, CAST(? AS TEXT)) > 0
    OR EXISTS (SELECT 1 FROM journal j WHERE j.run = runs.id AND j.seq = 1 AND (
        ({_AT} > 0 AND {{position}}({_TEXT_BYTES}, CAST(? AS {{bytes}})) > 0)
        OR EXISTS (SELECT 1 FROM large_values v WHERE v.run = j.run
            AND CASE WHEN {{position}}(j.record, v.hash) > 0
                THEN {{position}}(v.body, CAST(? AS {{bytes}})) END > 0))))"""
_USAGE_ROWS, _RUNS_PER_LOOKUP = 2000, 500
# The records whose usage is not yet in their run's row.
_SINCE_ENDING = f"""FROM runs CROSS JOIN journal j WHERE {IN_UNFINISHED_RUNS}
    AND status = 'running' AND j.run = runs.id AND j.seq > runs.cursor"""


def in_lineage(run: str) -> str:
    """The condition for the run whose key is `run`, and for the runs above it."""
    above = "SELECT (SELECT r.parent FROM runs r WHERE r.id = up.run) FROM up WHERE up.run IS NOT NULL"
    keys = f"WITH RECURSIVE up (run) AS (SELECT CAST({run} AS BIGINT) UNION ALL {above}) SELECT run FROM up"
    return f"id {among(keys)}"


def run_row(row: Row) -> RunRow:
    *columns, stuck, usage, version, readers, parent, has_children = row
    rest = version, readers, parent, bool(has_children)
    return RunRow(*columns, bool(stuck), read_checked(usage), *rest)  # type: ignore[call-arg]


async def with_retries(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Wait out a database that is busy or restarting."""
    clock = asyncio.get_running_loop().time
    give_up_at, delay = clock() + seconds, 0.01
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            if clock() >= give_up_at:
                raise StoreError(str(error)) from None
        await asyncio.sleep(delay)
        delay = min(delay * 2, 0.5)


async def created_of(store: Store, row: RunRow) -> Created:
    """A run's input and settings, which are its first record."""
    (first,) = await store.records(row.key, limit=1)
    return first.read(Created)


async def past_of(store: Store, row: RunRow, scope: int, since: str | None = None) -> Past:
    return Past(scope) if row.session is None else await store.past(row.tenant, row.session, row.key, scope, since)


class SqlQueries:
    """The methods of a Store that only read, and the base of the rest. It waits `patience` seconds for the database."""

    def __init__(self, database: Database, patience: float) -> None:
        self._database, self._patience = database, patience
        self._lookups = Batcher(self._look_up)

    async def find(self, tenant: str, run_id: str) -> RunRow | None:
        rows = await self._rows(f"SELECT {RUN_COLUMNS} FROM runs WHERE tenant = ? AND run_id = ?", tenant, run_id)
        return run_row(rows[0]) if rows else None

    async def stored(self, tenant: str, run_ids: Sequence[str]) -> dict[str, StoredRun]:
        return await self._retried(partial(self._lookups, (tenant, run_ids))) if run_ids else {}

    async def _look_up(self, asked: Sequence[tuple[str, Sequence[str]]]) -> list[dict[str, StoredRun]]:
        found: dict[str, dict[str, StoredRun]] = {tenant: {} for tenant, _ in asked}
        for tenant in found:
            wanted = list({run_id for owner, run_ids in asked if owner == tenant for run_id in run_ids})
            for start in range(0, len(wanted), _RUNS_PER_LOOKUP):
                page = wanted[start : start + _RUNS_PER_LOOKUP]
                found[tenant] |= await self._database.read(partial(_stored, tenant, page))
        return [{each: found[tenant][each] for each in ids if each in found[tenant]} for tenant, ids in asked]

    async def jobs(self, where: RunFilter, before: str | None = None) -> list[str]:
        groups, parameters = _groups("job_id", where)
        if where.text is not None:
            groups += " AND {position}(job_id, CAST(? AS TEXT)) > 0"
            parameters.append(where.text)
        if before is not None:
            # A job's place is that of its first run, so it does not move while the job works.
            # Adding zero keeps the planner from walking the primary key in search of that run.
            groups += " AND MIN(id) < (SELECT MIN(id + 0) FROM runs WHERE tenant = ? AND job_id = ?)"
            parameters += where.tenant, before
        rows = await self._rows(f"SELECT job_id {groups} ORDER BY MIN(id) DESC LIMIT ?", *parameters, where.limit)
        return [job for (job,) in rows]

    async def count_unfinished(self) -> dict[RunStatus, int]:
        statement = f"""SELECT CASE WHEN status = 'running' AND parent IS NULL
            AND NOT {OWNER_IS_ALIVE.format(runs="runs")}
            THEN 'queued' ELSE status END, COUNT(*) FROM runs WHERE {IN_UNFINISHED_RUNS} GROUP BY 1"""
        return dict(map(tuple, await self._rows(statement)))

    async def sessions(self, where: RunFilter, before: tuple[float, str] | None = None) -> list[SessionSummary]:
        groups, parameters = _groups("session", where)
        if where.text is not None:
            groups += f" AND {_for_any(_MAY_HOLD_TEXT)}"
            parameters += _text_parameters(where.text)
        older = "" if before is None else "AND (MAX(updated_at) < ? OR (MAX(updated_at) = ? AND session > ?))"
        statement = f"""WITH latest AS (
                SELECT session, COUNT(*) AS turns, MAX(updated_at) AS updated, MIN(id) AS began
                {groups} {older} ORDER BY updated DESC, session LIMIT ?)
            SELECT l.session, l.turns, l.updated, f.root, f.run_id, r.usage
            FROM latest l CROSS JOIN runs f CROSS JOIN runs r
            WHERE f.id = l.began AND r.tenant = ? AND r.session = l.session ORDER BY l.updated DESC, l.session"""
        parameters += () if before is None else (before[0], *before)
        grouped = groupby(await self._rows(statement, *parameters, where.limit, where.tenant), lambda row: (*row[:5],))
        return [
            SessionSummary(name, turns, updated, _spent(rows), root, first)
            for (name, turns, updated, root, first), rows in grouped
        ]

    async def count(self, listing: Listing, where: RunFilter) -> int:
        condition, parameters = (_asked_in if listing in ("interrupts", "decisions") else _condition)(where)
        counted = {
            "runs": "COUNT(*) FROM runs WHERE",
            "interrupts": f"COUNT(*) FROM interrupts i CROSS JOIN runs WHERE runs.id = i.run AND {_NEEDS_ANSWER} AND",
            "decisions": f"COUNT(*) FROM interrupts i CROSS JOIN runs WHERE runs.id = i.run AND {_IS_DECIDED} AND",
            "sessions": "COUNT(DISTINCT session) FROM runs WHERE session IS NOT NULL AND",
            "jobs": "COUNT(DISTINCT job_id) FROM runs WHERE job_id IS NOT NULL AND",
        }
        return int((await self._rows(f"SELECT {counted[listing]} {condition}", *parameters))[0][0])

    async def usage_so_far(self, runs: Sequence[int]) -> dict[int, Usage]:
        found = {}
        for run in runs:
            if rows := await self._rows(f"SELECT runs.usage, j.record {_SINCE_ENDING} AND runs.id = ?", run):
                found[run] = _spent([rows[0][:1]]) + _spent_in_records(rows)
        return found

    async def usage(self, tenant: str, session: str | None) -> Usage:
        # In this order, a run that ends between the two reads is counted short for a moment, and never twice.
        ended = await self._usage_at_endings(tenant, session)
        condition, parameters = _condition(RunFilter(tenant, session=session))
        return ended + _spent_in_records(
            await self._rows(f"SELECT j.record {_SINCE_ENDING} AND {condition}", *parameters)
        )

    async def _usage_at_endings(self, tenant: str, session: str | None) -> Usage:
        if session is not None:
            return _spent(await self._rows("SELECT usage FROM runs WHERE tenant = ? AND session = ?", tenant, session))
        # Usage is packed, so it is added up here, in pages that leave the store and the loop free between them.
        statement = """SELECT run_id, usage FROM runs
            WHERE tenant = ? AND run_id > ? AND parent IS NULL ORDER BY run_id LIMIT ?"""
        total, after = Usage(), ""
        while rows := await self._rows(statement, tenant, after, _USAGE_ROWS):
            total, after = total + _spent(rows), rows[-1][0]
        return total

    async def runs(self, where: RunFilter) -> list[RunRow]:
        condition, parameters = _condition(where)
        if where.tenant is not None and where.session is None and where.job is None:
            condition += " AND id > 0"
        if where.text is not None:
            condition += f" AND {_MAY_HOLD_TEXT}"
            parameters += _text_parameters(where.text)
        statement = f"SELECT {RUN_COLUMNS} FROM runs WHERE {condition} ORDER BY id DESC LIMIT ?"
        return [run_row(row) for row in await self._rows(statement, *parameters, where.limit)]

    async def owned(self, owner: str) -> dict[int, tuple[int, int, int]]:
        rows = await self._rows("SELECT id, epoch, inbox_count, readers FROM runs WHERE owner = ?", owner)
        return {run: (epoch, inbox_count, readers) for run, epoch, inbox_count, readers in rows}

    async def signals(self, run: int, name: str, after: int, limit: int) -> dict[int, Signal]:
        statement = """SELECT inbox_count, id, body FROM signals
            WHERE run = ? AND name = ? AND consumed_by IS NULL AND inbox_count > ? ORDER BY inbox_count LIMIT ?"""
        rows = await self._rows(statement, run, name, after, limit)
        return {position: Signal(id, name, check_checksum(body)) for position, id, body in rows}

    async def inbox(self, run: int, reach: Reach = "all") -> Inbox:
        async def work(reader: Reader) -> Inbox:
            # The count comes first: whatever arrives meanwhile is then seen again, rather than missed.
            inbox_count = await reader.rows("SELECT inbox_count FROM runs WHERE id = ?", run)
            interrupts = await _interrupts(reader, f"i.run = ? {_IN_REACH[reach]} ORDER BY i.seq", run)
            notes = await reader.rows("SELECT body FROM notes WHERE run = ? ORDER BY inbox_count", run)
            return Inbox(
                inbox_count[0][0] if inbox_count else 0,
                [each for _, each in interrupts],
                [well_formed(unpack_note, check_checksum(row[0])) for row in notes],
            )

        return await self._read(work)

    async def open_interrupts(self, where: RunFilter) -> list[tuple[str, InterruptRecord]]:
        return await self._page_of_interrupts(where, _NEEDS_ANSWER, ">", "i.run, i.seq")

    async def answered_interrupts(self, where: RunFilter) -> list[tuple[str, InterruptRecord]]:
        return await self._page_of_interrupts(where, _IS_DECIDED, "<", "i.run DESC, i.seq DESC")

    async def _page_of_interrupts(
        self, where: RunFilter, state: str, beyond: str, order: str
    ) -> list[tuple[str, InterruptRecord]]:
        condition, parameters = _asked_in(where)
        if where.after_interrupt is not None:
            run_id, interrupt = where.after_interrupt
            condition += f" AND (i.run, i.seq) {beyond} ({_RUN_KEY}, {_INTERRUPT_SEQ})"
            parameters += [where.tenant, run_id, where.tenant, run_id, interrupt]
        rest = f"{state} AND {condition} ORDER BY {order} LIMIT ?"
        return await self._read(lambda reader: _interrupts(reader, rest, *parameters, where.limit))

    async def records(self, run: int, after: int = 0, limit: int | None = None) -> list[Record]:
        statement = f"SELECT {RECORD_COLUMNS} FROM journal j WHERE run = ? AND seq > ? ORDER BY seq LIMIT ?"

        async def work(reader: Reader) -> list[Record]:
            return await read_records(reader, await reader.rows(statement, run, after, limit or 1 << 62))

        return await self._read(work)

    async def latest_records(self, runs: Sequence[RunRow]) -> dict[int, list[Record]]:
        found: dict[int, list[Record]] = {}
        for start in range(0, len(runs), _RUNS_PER_LOOKUP):
            places = [(row.key, row.cursor) for row in runs[start : start + _RUNS_PER_LOOKUP]]
            for (run, _), record in sorted((await self._read(partial(_records_at, ">=", places))).items()):
                found.setdefault(run, []).append(record)
        return found

    async def blobs(self, tenant: str, run: int, hashes: Sequence[bytes]) -> dict[bytes, bytes]:
        return await self._read(lambda reader: read_blobs(reader, tenant, run, hashes))

    async def scope(self, run: int, scope: int, since: int = 0) -> tuple[Snapshot | None, list[Record]]:
        async def work(reader: Reader) -> tuple[Snapshot | None, list[Record]]:
            snapshot = None
            for round_number, body in await reader.rows(
                "SELECT round, body FROM snapshots WHERE run = ? AND scope = ? AND round > ?", run, scope, since or -1
            ):
                snapshot = Snapshot(scope, round_number, *await expand(reader, [(run, check_checksum(body))]))
            select = f"SELECT {RECORD_COLUMNS} FROM journal j WHERE run = ? AND scope = ?"
            rows = await reader.rows(
                f"{select} AND round = 0 UNION ALL {select} AND round >= ?",
                *(run, scope, run, scope, snapshot.round if snapshot else since or 1),
            )
            return snapshot, await read_records(reader, sorted(rows, key=lambda row: row[1]))

        return await self._read(work)

    async def past(
        self, tenant: str, session: str, before: int | None = None, scope: int = ROOT_SCOPE, since: str | None = None
    ) -> Past:
        until = f"COALESCE((SELECT turn FROM runs WHERE id = ?), {1 << 62})"
        latest_snapshot = f"""SELECT r.id, r.turn, s.body FROM runs r
            JOIN snapshots s ON s.run = r.id AND s.scope = {SESSION_SNAPSHOT_SCOPES[scope]:d}
            WHERE r.tenant = ? AND r.session = ? AND r.turn <= {until} AND r.turn > ? ORDER BY r.turn DESC LIMIT 1"""
        turn_of = "SELECT COALESCE(turn, 0) FROM runs WHERE tenant = ? AND run_id = ? AND session = ?"
        chosen = f"r.tenant = ? AND r.session = ? AND r.turn < {until} AND r.turn >= ?"

        async def work(reader: Reader) -> Past:
            known = await reader.rows(turn_of, tenant, since, session) if since else ()
            session_snapshot, first = None, known[0][0] if known else 0
            if found := await reader.rows(latest_snapshot, tenant, session, before, first):
                ((run, first, body),) = found
                (session_snapshot,) = await expand(reader, [(run, check_checksum(body))])
            turns = await _turns(reader, scope, chosen, tenant, session, before, first)
            return replace(turns, session_snapshot=session_snapshot)

        return await self._read(work)

    async def turn(self, run: int) -> Past:
        return await self._read(lambda reader: _turns(reader, ROOT_SCOPE, "r.id = ?", run))

    async def _read(self, work: Callable[[Reader], Awaitable[T]]) -> T:
        return await self._retried(partial(self._database.read, work))

    async def _retried(self, read: Callable[[], Awaitable[T]]) -> T:
        """A read takes no locks, so a run that is pruned between two of its statements looks damaged, once."""
        try:
            return await with_retries(read, self._patience)
        except Damaged:
            return await with_retries(read, self._patience)

    async def _write(self, batch: Batch, sessions: Sequence[tuple[str, str | None]] = ()) -> list[Row] | None:
        return await with_retries(lambda: self._database.write(batch, sessions), self._patience)

    async def _rows(self, statement: str, *parameters: Any) -> list[Row]:
        return list(await self._read(lambda reader: reader.rows(statement, *parameters)))


async def _stored(tenant: str, run_ids: list[str], reader: Reader) -> dict[str, StoredRun]:
    statement = f"SELECT {RUN_COLUMNS} FROM runs WHERE {IS_NAMED}"
    rows = [run_row(row) for row in await reader.rows(statement, tenant, json.dumps(run_ids))]
    wanted = [(row.key, 1) for row in rows] + [(row.key, row.cursor) for row in rows if row.status not in UNDER_WAY]
    if len(records := await _records_at("=", wanted, reader)) < len(set(wanted)):
        raise damaged("a record is missing")
    stored = {row.run_id: StoredRun(row, records[row.key, 1], records.get((row.key, row.cursor)), []) for row in rows}
    if waiting := [row.key for row in rows if row.status in ("paused", "failed")]:
        rest = f"i.run {among_keys()} AND i.answer IS NULL ORDER BY i.seq"
        for run_id, raised in await _interrupts(reader, rest, json.dumps(waiting)):
            stored[run_id].open_interrupts.append(raised)
    return stored


async def _records_at(relation: str, places: list[tuple[int, int]], reader: Reader) -> dict[tuple[int, int], Record]:
    """By run and seq, the records whose seq has this relation to that of one of these places in their run."""
    if not places:
        return {}
    pairs = ", ".join(["(CAST(? AS BIGINT), CAST(? AS BIGINT))"] * len(places))
    statement = f"""WITH wanted (run, seq) AS (VALUES {pairs})
        SELECT {RECORD_COLUMNS} FROM wanted w CROSS JOIN journal j WHERE j.run = w.run AND j.seq {relation} w.seq"""
    rows = await reader.rows(statement, *(part for place in places for part in place))
    return {(row[0], row[1]): record for row, record in zip(rows, await read_records(reader, rows), strict=True)}


async def _turns(reader: Reader, scope: int, chosen: str, *parameters: Any) -> Past:
    records = f"""SELECT {RECORD_COLUMNS}, r.inbox_count FROM runs r
        JOIN journal j ON j.run = r.id AND j.scope = {scope:d} WHERE {chosen} ORDER BY r.turn, j.seq"""
    signals = f"""SELECT s.run, s.body FROM runs r
        JOIN signals s ON s.run = r.id AND s.name = ? WHERE {chosen} ORDER BY s.inbox_count"""
    rows = await reader.rows(records, *parameters)
    paired = zip(rows, await read_records(reader, rows), strict=True)
    turns = {run: [record for _, record in turn] for run, turn in groupby(paired, lambda pair: pair[0][0])}
    steering: dict[int, list[bytes]] = {}
    if scope == ROOT_SCOPE and any(inbox_count for *_, inbox_count in rows):
        for run, body in await reader.rows(signals, STEERING, *parameters):
            steering.setdefault(run, []).append(check_checksum(body))
    return Past(scope, None, list(turns.values()), [steering.get(run, ()) for run in turns])


async def _interrupts(reader: Reader, rest: str, *parameters: Any) -> list[tuple[str, InterruptRecord]]:
    rows = await reader.rows(f"{_INTERRUPTS} AND {rest}", *parameters)
    records = await read_records(reader, rows)
    return [
        (run_id, InterruptRecord(interrupt, record, None if answer is None else check_checksum(answer), number))
        for (*_, interrupt, answer, number, run_id), record in zip(rows, records, strict=True)
    ]


def _text_parameters(text: str) -> list[Any]:
    """Those of _MAY_HOLD_TEXT."""
    packed = text.encode()
    return [text, text, packed, *_TEXT_MARKS, packed, packed]


def _spent(rows: Iterable[Row]) -> Usage:
    """The sum of rows that end with a run's usage."""
    by_agent = (counts for row in rows for counts in read_checked(row[-1]).values())
    return Usage.of(*by_agent)


def _spent_in_records(rows: Iterable[Row]) -> Usage:
    """The sum of rows that end with a record."""
    return sum((Usage.of(counts) for row in rows if (counts := usage_in(row[-1]))), Usage())


def _for_any(condition: str) -> str:
    """Whether a condition holds for any of some rows. Unlike a subquery, this leaves a planner nothing to get wrong."""
    return f"COUNT(CASE WHEN {condition} THEN 1 END) > 0"


def _groups(column: str, where: RunFilter) -> tuple[str, list[Any]]:
    """A query from its FROM to its HAVING, for the sessions or jobs that have a chosen run."""
    condition, parameters = _condition(replace(where, tenant=None))
    groups = f"FROM runs WHERE tenant = ? AND {column} IS NOT NULL GROUP BY {column} HAVING {_for_any(condition)}"
    return groups, [where.tenant, *parameters]


def _asked_in(where: RunFilter) -> tuple[str, list[Any]]:
    """The condition for the interrupts `i` of the chosen runs, and of the unfinished runs below those."""
    condition, parameters = _condition(where)
    above = f"SELECT {_for_any(condition)} FROM runs WHERE {in_lineage('i.run')}"
    below = f"runs.parent IS NOT NULL AND {IS_UNFINISHED.format(runs='runs')} AND ({above})"
    return f"({condition} OR {below})", parameters * 2


def _condition(where: RunFilter) -> tuple[str, list[Any]]:
    tests = {
        "tenant = ?": where.tenant,
        "session = ?": where.session,
        "root = ?": where.root,
        "job_id = ?": where.job,
        "created_at >= ?": where.created_since,
        "created_at < ?": where.created_before,
        "runs.id < ?": where.before,
    }
    clauses = [clause for clause, value in tests.items() if value is not None]
    parameters = [value for value in tests.values() if value is not None]
    if where.status:
        clauses.append(f"status IN {marks(len(where.status))}")
    if where.status and set(where.status) <= set(UNFINISHED) and where.session is None and where.job is None:
        clauses.append(IN_UNFINISHED_RUNS)
    if where.unfinished:
        clauses.append(IS_UNFINISHED.format(runs="runs"))
    if where.unowned:
        clauses.append("NOT " + OWNER_IS_ALIVE.format(runs="runs"))
    return " AND ".join(clauses) or "1 = 1", [*parameters, *where.status]
