"""The part of the SQL store that decides who works on which run.

A run's `owner` is at work on it. Its `keeper` is its latest owner, or the one that started or resumed it.
"""

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from greenroom.core import clock
from greenroom.core.codec import pack
from greenroom.schema.errors import StoreError
from greenroom.schema.events import RunStatus
from greenroom.stores.database import OLDEST_FIRST, Batch, Row, among, among_keys, oldest_with
from greenroom.stores.entities import Claimant, RootInfo, RunRow, VersionSummary, WorkerSummary
from greenroom.stores.job_records import WORKERS
from greenroom.stores.queries import IS_UNFINISHED, OWNER_IS_ALIVE, RUN_COLUMNS, SqlQueries, in_lineage, run_row
from greenroom.stores.rows import add_checksum, read_checked
from greenroom.stores.tables import IN_READY_RUNS, IN_TENANT_TIMERS, IN_UNFINISHED_RUNS

NEXT_TURN = "(SELECT COALESCE(MAX(turn), 0) + 1 FROM runs s WHERE s.tenant = {tenant} AND s.session = {session})"
# Each of these is worded as its index is, so that its cost does not grow with the session. For an EXISTS, PostgreSQL
# may read every session's runs into a hash table.
IS_HELD = """(SELECT 1 FROM runs s WHERE s.tenant = {tenant} AND s.session = {session} AND s.session IS NOT NULL
    AND (s.status IN ('running', 'paused', 'waiting') OR s.stuck = 1) LIMIT 1) IS NOT NULL"""
FIRST_QUEUED = f"""(SELECT s.id FROM runs s WHERE s.tenant = {{tenant}} AND s.session IS NOT NULL
    AND s.status = 'queued' AND {oldest_with("s.session", "{session}")} LIMIT 1)"""
LOCK_RUN = f"SELECT id FROM runs WHERE {in_lineage('?')} ORDER BY id {{lock}}"
_NEXT_TURN, _IS_HELD, _FIRST_QUEUED = (
    each.format(tenant="runs.tenant", session="runs.session") for each in (NEXT_TURN, IS_HELD, FIRST_QUEUED)
)
_HAS_TURN = f"""(runs.status <> 'queued' OR runs.session IS NULL
    OR (NOT {_IS_HELD} AND {_FIRST_QUEUED} = runs.id))"""
# A stuck run has kept its session. Any other failed run has given it up to whatever came next.
_SESSION_MOVED_ON = f"""(runs.stuck = 0 AND ({_IS_HELD} OR {_FIRST_QUEUED} IS NOT NULL
    OR EXISTS (SELECT 1 FROM runs s
        WHERE s.tenant = runs.tenant AND s.session = runs.session AND s.turn > runs.turn)))"""
_OWNER_IS_ALIVE = OWNER_IS_ALIVE.format(runs="runs")
_REQUIRE_CLAIMABLE = f"""SELECT {{refuse}} WHERE NOT EXISTS (SELECT 1 FROM runs
    WHERE id = ? AND ? LIKE '% ' || status || ' %' AND (owner = ? OR NOT {_OWNER_IS_ALIVE})
    AND (status <> 'failed' OR NOT {_SESSION_MOVED_ON}))"""
# These three take a run's key and the claimant, then the epoch that the claimant saw.
_TAKE = "UPDATE runs SET owner = ?2, keeper = ?2, epoch = epoch + 1, retry_at = NULL WHERE id = "
_TAKE_IF_FREE = f"""{_TAKE} (SELECT id FROM runs WHERE id = ?1 AND epoch = ?3
    AND (owner = ?2 OR NOT {_OWNER_IS_ALIVE})
    AND status IN ('queued', 'running', 'paused', 'waiting') {{lock_or_skip}})"""
_IS_TAKEN = "id = ?1 AND owner = ?2 AND epoch = CAST(?3 AS BIGINT) + 1"
# A job's row counts as created when it leaves the job's queue, which is priority 2.
_BEGIN_TURN = f"""UPDATE runs SET status = 'running', stuck = 0, wake_at = NULL, turn = COALESCE(turn, {_NEXT_TURN}),
    version = CASE WHEN status = 'queued' THEN COALESCE({{version}}, version) ELSE version END,
    created_at = CASE WHEN priority = 2 THEN CAST({{at}} AS DOUBLE PRECISION) ELSE created_at END,
    priority = CASE WHEN priority = 2 THEN 1 ELSE priority END
    WHERE {{chosen}} AND {_HAS_TURN}"""

# What follows takes the claimant as ?1, the time as ?2, and then a worker's roots and version.
_ALIVE = "workers w JOIN owners o ON o.owner = w.owner AND o.expires_at > {now}"
_IS_WAITING = "runs.owner IS NULL AND runs.status IN ('queued', 'running')"
_HAS_WORK = f"(runs.status IN ('queued', 'running') AND {_HAS_TURN} OR runs.wake_at <= ?2)"
_IS_DUE = "runs.wake_at <= ?2 AND runs.owner IS NULL"
IS_RESTED = "(runs.retry_at IS NULL OR runs.retry_at <= ?2)"
# Whether the rows of the job `j` are being claimed.
IS_ACTIVE = f"""(j.keeper IS NOT NULL AND j.halt IS NULL AND (j.keeper = '{WORKERS}'
    OR EXISTS (SELECT 1 FROM owners o WHERE o.owner = j.keeper AND o.expires_at > {{now}})))"""
# The rows of such a job are claimed through its own lane, within its concurrency.
_IS_FOR_ITS_JOB = f"""(runs.job_id IS NOT NULL AND EXISTS (SELECT 1 FROM jobs j
    WHERE j.tenant = runs.tenant AND j.job_id = runs.job_id AND {IS_ACTIVE}))"""
# Once nobody runs its job, a row still waits for the program that the job's other results came from.
_IS_FOR_OTHER_PROGRAM = """(runs.job_id IS NOT NULL AND EXISTS (SELECT 1 FROM jobs j, workers w
    WHERE j.tenant = runs.tenant AND j.job_id = runs.job_id AND w.owner = ?1 AND w.root = j.root
    AND w.definition <> j.definition))"""
_IS_KEPT = f"EXISTS (SELECT 1 FROM {_ALIVE} WHERE w.owner = runs.keeper AND w.state = 'open' AND w.owner <> ?1)"
_FITS_VERSION = f"""(runs.version IS NULL OR runs.version = ?4 OR NOT EXISTS (SELECT 1 FROM {_ALIVE}
    WHERE w.root = runs.root AND w.version = runs.version AND w.state = 'working'))"""
_MAY_TAKE = f"""{IS_RESTED} AND {_FITS_VERSION} AND NOT {_IS_KEPT}
    AND NOT {_IS_FOR_ITS_JOB} AND NOT {_IS_FOR_OTHER_PROGRAM}"""
_MAY_KEEP = f"keeper = ?1 AND {IS_RESTED} AND NOT {_IS_FOR_ITS_JOB}"
_MAY_SERVE = f"root IN (SELECT value FROM {{each}}(?3)) AND {_MAY_TAKE}"
_ORPHANS = f"FROM runs WHERE owner > '' AND owner <> ?1 AND NOT {_OWNER_IS_ALIVE} AND {_HAS_WORK} AND {_MAY_SERVE}"
# Due runs are read in their index's order, so that a claim's cost does not grow with their number.
_OWN_KEYS = f"""SELECT id FROM (SELECT id FROM runs WHERE {_IS_WAITING} AND {_HAS_TURN} AND {_MAY_KEEP}
        UNION SELECT id FROM (SELECT id FROM runs WHERE {_IS_DUE} AND {_MAY_KEEP} ORDER BY wake_at LIMIT ?3) due) own
    {OLDEST_FIRST} LIMIT ?3"""
_ORPHANED_OR_DUE_KEYS = f"""SELECT id FROM (SELECT id {_ORPHANS} {OLDEST_FIRST} LIMIT ?5) orphans
    UNION ALL SELECT id FROM (SELECT id FROM runs WHERE {_IS_DUE} AND {_MAY_SERVE} ORDER BY wake_at LIMIT ?5) due"""
# Grouping by the bare column would have SQLite walk an index of all runs.
_FIRST_KEYS = f"""WITH RECURSIVE tenants (tenant) AS (SELECT CAST('' AS TEXT) UNION ALL
        SELECT (SELECT tenant FROM runs WHERE {IN_TENANT_TIMERS} AND runs.tenant > t.tenant ORDER BY tenant LIMIT 1)
        FROM tenants t WHERE t.tenant IS NOT NULL)
    SELECT MIN(id) {_ORPHANS} GROUP BY tenant || ''
    UNION ALL SELECT (SELECT id FROM runs WHERE {IN_TENANT_TIMERS}
        AND runs.tenant = t.tenant AND {_IS_DUE} AND {_MAY_SERVE} ORDER BY wake_at LIMIT 1) FROM tenants t"""
_ITS_OWN, _ORPHANED_OR_DUE, _FIRST_OF_EACH_TENANT = (
    f"SELECT {RUN_COLUMNS} FROM runs WHERE id {among(keys)} {OLDEST_FIRST}"
    for keys in (_OWN_KEYS, _ORPHANED_OR_DUE_KEYS, _FIRST_KEYS)
)
# A lane is one tenant's waiting runs of one root and priority. Hopping along the index finds each in one step.
_NEXT_TENANT = f"""(SELECT tenant FROM runs WHERE {IN_READY_RUNS}
    AND runs.root = l.root AND runs.priority = l.priority AND runs.tenant > l.tenant ORDER BY tenant LIMIT 1)"""
_LANE = f"""FROM runs WHERE {IN_READY_RUNS} AND runs.root = {{root}} AND runs.priority = {{priority}} AND {_HAS_TURN}"""
_HEADS_OF_LANES = f"""WITH RECURSIVE lanes (root, priority, tenant) AS (
        SELECT value, p.priority, CAST('' AS TEXT) FROM {{each}}(?3), (SELECT 0 AS priority UNION ALL SELECT 1) p
        UNION ALL SELECT root, priority, {_NEXT_TENANT} FROM lanes l WHERE l.tenant IS NOT NULL)
    SELECT root, priority, tenant, (SELECT id {_LANE.format(root="l.root", priority="l.priority")}
        AND {_MAY_TAKE} AND {oldest_with("runs.tenant", "l.tenant")} LIMIT 1) FROM lanes l WHERE l.tenant > ''"""
_FRONT_OF_LANE = f"""SELECT {RUN_COLUMNS} {_LANE.format(root="?3", priority="?5")}
    AND {_MAY_TAKE} AND {oldest_with("runs.tenant", "?6")} LIMIT ?7"""
# The turns that are queued ahead of a wanted one must run first, even if whoever queued them has gone.
_FIRST_TURNS = f"SELECT {_FIRST_QUEUED} FROM runs WHERE id {among_keys('?3')} AND status = 'queued'"
_WANTED = f"""SELECT {RUN_COLUMNS} FROM runs WHERE id {among_keys("?3")}
        AND {_HAS_WORK} AND {IS_RESTED} AND (owner = ?1 OR NOT {_OWNER_IS_ALIVE})
    UNION SELECT {RUN_COLUMNS} FROM runs WHERE id {among(_FIRST_TURNS)}
        AND {_HAS_TURN} AND {_MAY_TAKE} AND NOT {_OWNER_IS_ALIVE}"""
_REGISTER = """INSERT INTO workers VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (owner, root) DO UPDATE SET state = excluded.state, definition = excluded.definition"""
_SAVE_ROOT = """INSERT INTO roots VALUES (?, ?, ?, ?, ?, {now}) ON CONFLICT (root) DO UPDATE SET
    version = excluded.version, kind = excluded.kind, input_schema = excluded.input_schema,
    redacts = excluded.redacts, updated_at = excluded.updated_at"""
# A notification holds 8,000 bytes.
_KEYS_PER_NOTIFICATION = 300


class SqlClaims(SqlQueries):
    """The methods of a Store that find, claim and release runs, and that tell other processes about them."""

    async def claim(
        self, run: int, owner: str | None, statuses: Sequence[RunStatus], version: str | None = None
    ) -> RunRow | None:
        sessions = await self._rows("SELECT tenant, session FROM runs WHERE id = ?", run)
        batch: Batch = [
            # With the locks held first, the statements below see whatever a rival has just committed.
            (LOCK_RUN, [(run,)]),
            (_REQUIRE_CLAIMABLE, [(run, f" {' '.join(statuses)} ", owner)]),
            (f"{_TAKE} ?1", [(run, owner)]),
            (_BEGIN_TURN.format(chosen="id = ?1", version="?2", at="?3"), [(run, version, clock.now())]),
            (f"SELECT {{result}}({RUN_COLUMNS}) FROM runs WHERE id = ?", [(run,)]),
        ]
        claimed = await self._write(batch, [(tenant, session) for tenant, session in sessions])
        if claimed and owner is None:
            await self.announce()
        return run_row(claimed[0]) if claimed else None

    async def ready(self, claimant: Claimant, limit: int) -> list[RunRow]:
        asker = claimant.owner, clock.now()
        if claimant.state != "working":
            return [run_row(row) for row in await self._rows(_ITS_OWN, *asker, limit)]
        worker = *asker, json.dumps(list(claimant.roots)), claimant.version
        rows = await self._rows(_ORPHANED_OR_DUE, *worker, limit)
        if len(rows) >= limit:
            rows += await self._rows(_FIRST_OF_EACH_TENANT, *worker)
        lanes = [lane for lane in await self._rows(_HEADS_OF_LANES, *worker) if lane[-1] is not None]
        if len(lanes) >= limit:
            statement = f"SELECT {RUN_COLUMNS} FROM runs WHERE {_IS_WAITING} AND id {among_keys()}"
            rows += await self._rows(statement, json.dumps([lane[-1] for lane in lanes]))
        else:
            for root, priority, tenant, _ in lanes:
                share = -(-limit // len(lanes))
                rows += await self._rows(_FRONT_OF_LANE, *asker, root, claimant.version, priority, tenant, share)
        return list({row[0]: run_row(row) for row in rows}.values())

    async def ready_among(self, claimant: Claimant, runs: Collection[int]) -> list[RunRow]:
        rows = await self._rows(_WANTED, claimant.owner, clock.now(), json.dumps(list(runs)), claimant.version)
        return [run_row(row) for row in rows]

    async def take(self, claimant: Claimant, runs: Sequence[RunRow]) -> list[RunRow]:
        return [run_row(row) for row in await self._write(claiming(claimant, runs)) or ()]

    async def keep(self, owner: str, run: int | None = None) -> None:
        if run is not None:
            statement = "UPDATE runs SET keeper = ?1 WHERE id = ?2 AND status IN ('paused', 'waiting')"
            await self._write([(statement, [(owner, run)])])
            return
        unkept = f"""SELECT id FROM runs WHERE {IN_UNFINISHED_RUNS} AND status IN ('paused', 'waiting')
            AND job_id IS NULL AND root IN (SELECT root FROM workers WHERE owner = ?1) AND NOT {_IS_KEPT}
            AND NOT EXISTS (SELECT 1 FROM {_ALIVE} WHERE w.root = runs.root AND w.state = 'working') {{lock_or_skip}}"""
        await self._write([(f"UPDATE runs SET keeper = ?1 WHERE id {among(unkept)}", [(owner,)])])

    async def release(self, owner: str, runs: Sequence[int] | None = None, retry_at: float | None = None) -> None:
        let_go = "UPDATE runs SET owner = NULL, epoch = epoch + 1, retry_at = ? WHERE owner = ?"
        if runs is not None:
            await self._write([(f"{let_go} AND id = ?", [(retry_at, owner, run) for run in sorted(runs)])])
        else:
            batch: Batch = [
                ("SELECT id FROM runs WHERE owner = ? ORDER BY id {lock}", [(owner,)]),
                (let_go, [(retry_at, owner)]),
                ("DELETE FROM owners WHERE owner = ? OR expires_at < {now} - 3600", [(owner,)]),
                ("DELETE FROM workers WHERE owner = ? OR owner NOT IN (SELECT owner FROM owners)", [(owner,)]),
            ]
            await self._write(batch)
        await self.announce()

    async def register(self, claimant: Claimant) -> None:
        about = claimant.version, claimant.name, claimant.max_runs, claimant.state
        rows = [(claimant.owner, root, *about, claimant.definitions.get(root)) for root in claimant.roots]
        await self._write([(_REGISTER, rows)])

    async def workers(self) -> list[WorkerSummary]:
        statement = f"""SELECT w.name, w.owner, w.root, w.version, w.state, w.max_runs,
                (SELECT COUNT(*) FROM runs WHERE runs.owner = w.owner AND runs.root = w.root)
            FROM {_ALIVE} WHERE w.state IN ('working', 'draining') ORDER BY w.name, w.root"""
        return [_worker(list(rows)) for _, rows in groupby(await self._rows(statement), lambda row: row[0])]

    async def versions(self) -> list[VersionSummary]:
        statement = f"""SELECT root, version, COUNT(*) FROM runs WHERE {IS_UNFINISHED.format(runs="runs")}
            GROUP BY root, version ORDER BY root, MIN(id)"""
        return [VersionSummary(*row) for row in await self._rows(statement)]

    async def save_roots(self, roots: Sequence[RootInfo]) -> None:
        rows = [
            (each.name, each.version, each.kind, add_checksum(pack(each.schema)), int(each.redacts)) for each in roots
        ]
        await self._write([(_SAVE_ROOT, sorted(rows))])

    async def roots(self) -> dict[str, RootInfo]:
        rows = await self._rows("SELECT root, kind, input_schema, redacts, version FROM roots ORDER BY root")
        return {
            name: RootInfo(name, kind, read_checked(schema), bool(redacts), version)
            for name, kind, schema, redacts, version in rows
        }

    async def progress(self, runs: Collection[int]) -> dict[int, int | None]:
        statement = """SELECT CAST(value AS BIGINT), CASE WHEN runs.status IN ('running', 'waiting') THEN
                (SELECT MAX(seq) FROM journal WHERE run = runs.id)
                + COALESCE((SELECT MAX(t.id) FROM live_text t WHERE t.run = runs.id), 0) END
            FROM {each}(?) LEFT JOIN runs ON runs.id = CAST(value AS BIGINT)
            WHERE runs.id IS NULL OR runs.status <> 'queued'
                AND (runs.status NOT IN ('running', 'waiting') OR runs.readers > 0)"""
        return dict(map(tuple, await self._rows(statement, json.dumps(list(runs)))))

    async def add_reader(self, run: int) -> None:
        await self._write([("UPDATE runs SET readers = readers + 1 WHERE id = ?", [(run,)])])

    async def save_text(self, text: Sequence[tuple[int, bytes]], over: Sequence[int]) -> None:
        batch: Batch = [
            ("DELETE FROM live_text WHERE run = ?", [(run,) for run in over]),
            ("INSERT INTO live_text (run, body) VALUES (?, ?)", [(run, add_checksum(body)) for run, body in text]),
        ]
        await self._write(batch)

    async def live_text(self, run: int, after: int) -> list[tuple[int, Any]]:
        rows = await self._rows("SELECT id, body FROM live_text WHERE run = ? AND id > ? ORDER BY id", run, after)
        return [(number, read_checked(body)) for number, body in rows]

    async def announce(self, runs: Sequence[int] = ()) -> None:
        # Apart from the write that it tells of, since PostgreSQL commits transactions that notify one at a time.
        with suppress(StoreError):
            for start in range(0, len(runs) or 1, _KEYS_PER_NOTIFICATION):
                await self._database.notify(" ".join(map(str, runs[start : start + _KEYS_PER_NOTIFICATION])))

    async def listen(self, heard: Callable[[Sequence[int]], None]) -> None:
        await self._database.listen(lambda text: heard([int(key) for key in text.split() if key.isdecimal()]))


def claiming(claimant: Claimant, runs: Sequence[RunRow]) -> Batch:
    """The statements that take those of these runs that are still free, and give their rows."""
    seen, now = [(row.key, claimant.owner, row.epoch) for row in runs], clock.now()
    return [
        (_TAKE_IF_FREE, seen),
        (
            _BEGIN_TURN.format(chosen=_IS_TAKEN, version="?4", at="?5"),
            [(*each, claimant.version, now) for each in seen],
        ),
        (f"SELECT {{result}}({RUN_COLUMNS}) FROM runs WHERE {_IS_TAKEN}", seen),
    ]


def _worker(rows: Sequence[Row]) -> WorkerSummary:
    """From a row for each root of each of its shards."""
    name, _, _, version, state, _, _ = rows[0]
    roots, bounds = tuple(dict.fromkeys(row[2] for row in rows)), {row[1]: row[5] for row in rows}
    return WorkerSummary(name, roots, version, sum(row[6] for row in rows), sum(bounds.values()), state == "draining")
