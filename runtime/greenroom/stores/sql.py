"""The Store, on any SQL database. Every write is one batch, which checks for itself whatever it relies on."""

import json
from collections.abc import Mapping, Sequence
from uuid import uuid4

from greenroom.core.codec import pack
from greenroom.core.journal.inbox import SPENT, Answer, DeadlineNote, Note, Signal, pack_entry, unpack_answer, unsigned
from greenroom.core.journal.records import SHARED_STRING_BYTES, Asked
from greenroom.schema.errors import Conflict, InvalidAnswer
from greenroom.schema.events import RunStatus
from greenroom.stores.children import SqlChildren, adoption, is_below
from greenroom.stores.claims import FIRST_QUEUED, IS_HELD, LOCK_RUN, NEXT_TURN
from greenroom.stores.database import Batch, Row, among, among_keys
from greenroom.stores.entities import (
    LEASE_SECONDS,
    MAX_UNREAD_SIGNALS,
    UNFINISHED,
    WORKING,
    NewRun,
    NoteWrite,
    RunRow,
    StoredNotes,
    StoredSchedule,
    Verdict,
    Write,
)
from greenroom.stores.jobs import IS_UNSCORED, SqlJobs
from greenroom.stores.leases import SqlLeases
from greenroom.stores.queries import HIDDEN, IS_UNFINISHED, in_lineage
from greenroom.stores.rows import (
    IS_OWN_VALUE,
    NO_USAGE,
    RowWriter,
    add_checksum,
    check_checksum,
    read_checked,
    well_formed,
)
from greenroom.stores.tables import JOB_TABLES

_NEXT_TURN, _IS_HELD, _FIRST_QUEUED = (
    each.format(tenant="?1", session="?4") for each in (NEXT_TURN, IS_HELD, FIRST_QUEUED)
)
_SESSION_ROOT = "(SELECT root FROM runs s WHERE s.tenant = ?1 AND s.session = ?4 ORDER BY turn DESC LIMIT 1)"
# Epoch 0 marks a row as this batch's own, and not an earlier run with the same id, until the batch's last statement.
_INSERT_RUN = f"""INSERT INTO runs (tenant, run_id, root, session, job_id, status, owner, keeper, created_at,
        updated_at, usage, epoch, inbox_count, cursor, stuck, turn, wake_at, version, priority)
    SELECT ?1, ?2, ?3, ?4, ?5, CASE WHEN waits THEN 'queued' ELSE 'running' END, CASE WHEN NOT waits THEN ?7 END, ?7,
        ?8, ?8, ?9, 0, 0, 0, 0, CASE WHEN NOT waits THEN {_NEXT_TURN} END,
        CASE WHEN waits THEN CAST(?11 AS DOUBLE PRECISION) END, ?12, ?13
    FROM (SELECT busy, busy OR ?6 = 1 AS waits FROM (
        SELECT CAST(?4 AS TEXT) IS NOT NULL AND ({_IS_HELD} OR {_FIRST_QUEUED} IS NOT NULL) AS busy) b) w
    WHERE (?10 = 1 OR NOT busy) AND COALESCE({_SESSION_ROOT}, ?3) = ?3 ON CONFLICT DO NOTHING"""
_IS_NEW = "tenant = ? AND run_id = ? AND epoch = 0"
_REPORT_NEW = f"SELECT {{result}}(tenant, run_id, id, status) FROM runs WHERE {_IS_NEW}"
_REPORT_OTHER_ROOT = f"""SELECT {{result}}(CAST(?1 AS TEXT), CAST(?2 AS TEXT), CAST(NULL AS BIGINT), {_SESSION_ROOT})
    WHERE {_SESSION_ROOT} <> ?3 AND NOT EXISTS (SELECT 1 FROM runs WHERE tenant = ?1 AND run_id = ?2)"""
_REQUIRE_OWNED = """SELECT {refuse} WHERE NOT EXISTS (SELECT 1 FROM runs
    WHERE id = ?1 AND epoch = ?2 AND (?3 = 0 OR (cursor <> ?3 AND inbox_count = ?4)) {lock})"""
_SAVE_SNAPSHOT = """INSERT INTO snapshots VALUES (?, ?, ?, ?)
    ON CONFLICT (run, scope) DO UPDATE SET round = excluded.round, body = excluded.body"""
_SETTLE = """UPDATE runs SET status = ?, owner = NULL, cursor = ?, updated_at = ?, usage = ?, wake_at = ?, stuck = ?
    WHERE id = ?"""
# A paused run with something in its inbox has work to do, so it is found even if the sender dies now.
# So have the runs above it.
_DELIVER = f"""UPDATE runs SET inbox_count = inbox_count + 1, retry_at = NULL,
    owner = CASE WHEN status IN ('paused', 'waiting') AND parent IS NULL THEN ?1 ELSE owner END,
    status = CASE WHEN status IN ('paused', 'waiting') THEN 'running' ELSE status END
    WHERE id {among(f"SELECT id FROM runs WHERE {in_lineage('?2')} ORDER BY id {{lock}}")}"""
_REQUIRE_OPEN = """SELECT {refuse}
    WHERE NOT EXISTS (SELECT 1 FROM interrupts WHERE run = ? AND id = ? AND answer IS NULL)"""
_SAME_SIGNAL = "SELECT 1 FROM signals WHERE run = ?1 AND id = ?2"
_REQUIRE_MAILBOX = f"""SELECT {{refuse}} WHERE EXISTS ({_SAME_SIGNAL})
    OR NOT EXISTS (SELECT 1 FROM runs WHERE id = ?1 AND status IN ('queued', 'running', 'paused', 'waiting'))
    OR (SELECT COUNT(*) FROM signals WHERE run = ?1 AND consumed_by IS NULL) >= {MAX_UNREAD_SIGNALS}"""
_ADD_SIGNAL = "INSERT INTO signals (run, id, name, inbox_count, body) SELECT id, ?, ?, inbox_count, ? FROM runs"
_TAKE_ANSWER = f"""UPDATE interrupts SET number = ?, answer = COALESCE(answer, ?)
    WHERE run = ? AND id = ? AND number <> {SPENT}"""
_CONSUME = """UPDATE signals SET consumed_by = (SELECT i.seq FROM interrupts i WHERE i.run = ?1 AND i.id = ?3)
    WHERE run = ?1 AND id = ?2"""
_IN_MEMORY = "tenant = ? AND scope = ?"
# This comes first in a batch, so it also keeps other writers from the scope.
_RAISE_REVISION = """INSERT INTO memory_files VALUES (?, ?, '', ?, 1, {now}) ON CONFLICT (tenant, scope, path)
    DO UPDATE SET revision = memory_files.revision + 1, updated_at = excluded.updated_at"""
_REQUIRE_REVISION = f"""SELECT {{refuse}}
    WHERE NOT EXISTS (SELECT 1 FROM memory_files WHERE {_IN_MEMORY} AND path = '' AND revision = ?)"""
_NO_TEXT = add_checksum(pack(""))
_IS_KEPT = f"({IS_UNFINISHED.format(runs='runs')} OR {IS_UNSCORED} OR runs.updated_at >= ?3)"
# A session is pruned whole, so its first run holds the blobs of all, and a long history is not listed at each turn.
_USE_BLOB = """INSERT INTO blob_uses SELECT COALESCE((SELECT s.id FROM runs s
        WHERE s.tenant = runs.tenant AND s.session = runs.session AND s.turn IS NOT NULL ORDER BY s.turn LIMIT 1), id),
    ?1 FROM runs WHERE {run} ON CONFLICT DO NOTHING"""
_SAVE_BLOB = f"""INSERT INTO blobs SELECT tenant, ?1, ?2 FROM runs WHERE {{run}}
    AND CASE WHEN ?3 = 0 THEN TRUE ELSE NOT EXISTS (SELECT 1 FROM large_values v WHERE v.hash = ?1 AND {IS_OWN_VALUE})
    END ON CONFLICT DO NOTHING"""
_IS_UNUSED = "NOT EXISTS (SELECT 1 FROM blob_uses u WHERE u.hash = blobs.hash)"
_PRUNED_PER_BATCH = 200


class SqlStore(SqlJobs, SqlChildren, SqlLeases):
    """A Store in SQL. See greenroom.stores.protocol.Store for what each method promises."""

    async def create(self, owner: str | None, runs: Sequence[NewRun]) -> list[RunRow | Conflict | None]:
        firsts: dict[tuple[str, str], NewRun] = {}
        for run in runs:
            firsts.setdefault((run.tenant, run.run_id), run)
        batch = _creation(owner, list(firsts.values()))
        reports = await self._write(batch, [(run.tenant, run.session) for run in runs]) or ()
        outcomes: dict[tuple[str, str], RunRow | Conflict] = {}
        # A run that was recorded reports its status, and one that was not reports its session's root.
        for tenant, run_id, key, detail in reports:
            run = firsts[tenant, run_id]
            outcomes[tenant, run_id] = _other_root(run, detail) if key is None else _new_row(key, run, detail, owner)
        if any(run.submitted for run in runs):
            await self.announce()
        return [outcomes.pop((run.tenant, run.run_id), None) for run in runs]

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        # Nearly every write is accepted, so the rows are read only after a batch that assumed so has refused.
        verdicts: list[Verdict | None] = ["written"] * len(writes)
        while await self._write(_changes(writes, verdicts)) is None:
            statement = f"SELECT id, epoch, inbox_count, cursor FROM runs WHERE id {among_keys()}"
            found = {run: rest for run, *rest in await self._rows(statement, json.dumps([each.run for each in writes]))}
            verdicts = [_verdict(write, *found.get(write.run, (None, None, None))) for write in writes]
        return [verdict or "written" for verdict in verdicts]

    async def renew(self, owner: str) -> None:
        statement = """INSERT INTO owners VALUES (?, {now} + ?)
            ON CONFLICT (owner) DO UPDATE SET expires_at = excluded.expires_at"""
        await self._write([(statement, [(owner, LEASE_SECONDS)])])

    async def answer(self, run: int, answers: Mapping[str, Answer], owner: str | None = None) -> None:
        await self.answer_tree({run: answers}, owner)

    async def answer_tree(
        self,
        answers: Mapping[int, Mapping[str, Answer]],
        owner: str | None = None,
        notes: Sequence[tuple[int, Note]] = (),
    ) -> None:
        while True:
            new = [(run, each) for run in sorted(answers) for each in await self._unanswered(run, answers[run])]
            if not (runs := sorted({run for run, _ in (*new, *notes)})):
                break
            given = [(add_checksum(pack_entry(answers[run][interrupt])), run, interrupt) for run, interrupt in new]
            batch: Batch = [
                (LOCK_RUN, [(run,) for run in runs]),
                (_REQUIRE_OPEN, new),
                ("UPDATE interrupts SET answer = ? WHERE run = ? AND id = ?", given),
                (_DELIVER, [(owner, run) for run in runs]),
                *_note_writes(notes),
            ]
            if await self._write(batch) is not None:
                break
        if owner is None:
            await self.announce()

    async def _unanswered(self, run: int, answers: Mapping[str, Answer]) -> list[str]:
        """Those of the answered interrupts that are still open. The others must have the same answer already."""
        statement = "SELECT i.id, i.answer FROM interrupts i JOIN runs ON runs.id = i.run WHERE i.run = ?"
        earlier = dict(map(tuple, await self._rows(statement, run)))
        for interrupt, answer in answers.items():
            if interrupt not in earlier:
                raise InvalidAnswer(f"Interrupt {interrupt} no longer needs an answer.")
            if earlier[interrupt] is None:
                continue
            if unsigned(first := well_formed(unpack_answer, check_checksum(earlier[interrupt]))) != unsigned(answer):
                raise Conflict(f"Interrupt {interrupt} already has another answer ({first.kind}), which stands.")
        return [interrupt for interrupt in answers if earlier[interrupt] is None]

    async def send(self, run: int, note: Note, owner: str | None = None) -> bool:
        batch: Batch = [
            (_DELIVER, [(owner, run)]),
            *_note_writes([(run, note)]),
            ("SELECT {result}(status) FROM runs WHERE id = ?", [(run,)]),
        ]
        delivered = any(status in WORKING for (status,) in await self._write(batch) or ())
        if owner is None:
            await self.announce()
        return delivered

    async def signal(self, run: int, signal: Signal, owner: str | None = None) -> bool:
        batch: Batch = [
            # This takes the run's lock, so the check sees whatever a rival has just committed.
            (_DELIVER, [(owner, run)]),
            (_REQUIRE_MAILBOX, [(run, signal.id)]),
            (f"{_ADD_SIGNAL} WHERE id = ?", [(signal.id, signal.name, add_checksum(signal.answer), run)]),
            ("SELECT {result}(id) FROM runs WHERE id = ? AND owner IS NULL", [(run,)]),
        ]
        if (unowned := await self._write(batch)) is not None:
            if unowned:
                await self.announce()
            return True
        if await self._rows(_SAME_SIGNAL, run, signal.id):
            return False
        if any(status in UNFINISHED for (status,) in await self._rows("SELECT status FROM runs WHERE id = ?", run)):
            raise Conflict(f"The run has {MAX_UNREAD_SIGNALS} unread messages. Send more once it has received some.")
        raise Conflict("The run has ended, and takes no more messages.")

    async def next_tick(self, schedule: StoredSchedule, upcoming: float, passed: float | None = None) -> float:
        name, chosen = (schedule.tenant, schedule.root, schedule.id), "tenant = ? AND root = ? AND id = ?"
        new = *name, schedule.cron, schedule.zone, _NO_TEXT, upcoming
        batch: Batch = [
            ("INSERT INTO schedules VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", [new]),
            (f"UPDATE schedules SET next_at = ? WHERE {chosen} AND next_at = ?", [(upcoming, *name, passed)]),
        ]
        await self._write(batch)
        return float((await self._rows(f"SELECT next_at FROM schedules WHERE {chosen}", *name))[0][0])

    async def memory(self, tenant: str, scope: str) -> StoredNotes:
        rows = await self._rows(f"SELECT path, body, revision FROM memory_files WHERE {_IN_MEMORY}", tenant, scope)
        notes = dict(sorted((name, read_checked(body)) for name, body, _ in rows if name))
        return StoredNotes(max((revision for *_, revision in rows), default=0), notes)

    async def write_note(self, run: RunRow, write: NoteWrite) -> bool:
        scope, revision = (run.tenant, write.scope), write.revision + 1
        note = (*scope, write.name, add_checksum(pack(write.text)), revision)
        batch: Batch = [
            (_RAISE_REVISION, [(*scope, _NO_TEXT)]),
            (_REQUIRE_REVISION, [(*scope, revision)]),
            (_REQUIRE_OWNED, [(run.key, run.epoch, 0, 0)]),
            (f"DELETE FROM memory_files WHERE {_IN_MEMORY} AND path = ?", [note[:3]]),
            ("INSERT INTO memory_files VALUES (?, ?, ?, ?, ?, {now})", [note] if write.text else []),
            (_SAVE_SNAPSHOT, [(run.key, write.receipt, 0, _NO_TEXT)]),
        ]
        return await self._write(batch) is not None

    async def clear_memory(self, tenant: str, scope: str) -> None:
        delete = f"DELETE FROM memory_files WHERE {_IN_MEMORY} AND path <> ''"
        await self._write([(_RAISE_REVISION, [(tenant, scope, _NO_TEXT)]), (delete, [(tenant, scope)])])

    async def prune(self, tenant: str, older_than: float, job: str | None = None) -> int:
        if job is not None:
            await self._withdraw_if_idle(tenant, job, older_than)
            total = await self._count(_job_removal([(tenant, job, older_than)], ended_only=False))
        else:
            total = sum([await self._prune_by(column, tenant, older_than) for column in ("run_id", "session")])
            ended = "SELECT job_id FROM jobs WHERE tenant = ? AND state = 'ended' AND updated_at < ?"
            for (name,) in await self._rows(ended, tenant, older_than):
                total += await self._count(_job_removal([(tenant, name, older_than)], ended_only=True))
        # This also finishes for a killed pruner.
        await self._purge()
        await self._prune_blobs(tenant)
        return total

    async def _prune_blobs(self, tenant: str) -> None:
        choose = f"SELECT tenant, hash FROM blobs WHERE tenant = ? AND hash > ? AND {_IS_UNUSED} ORDER BY hash LIMIT ?"
        delete, after = f"DELETE FROM blobs WHERE tenant = ? AND hash = ? AND {_IS_UNUSED}", b""
        while unused := await self._rows(choose, tenant, after, _PRUNED_PER_BATCH):
            # A writer may have found one of these in place, and not yet have committed its use of it.
            await self._write([("{lock_blob_uses}", [()]), (delete, unused)])
            after = unused[-1][1]

    async def _prune_by(self, column: str, tenant: str, older_than: float) -> int:
        """Remove the sessions, or the runs that stand alone, that have nothing to keep."""
        alone = "AND session IS NULL AND job_id IS NULL AND parent IS NULL" if column == "run_id" else ""
        choose = f"""SELECT {column} FROM runs WHERE tenant = ?1 AND {column} > ?2 {alone} GROUP BY {column}
            HAVING COUNT(CASE WHEN {_IS_KEPT} THEN 1 END) = 0 ORDER BY {column} LIMIT {_PRUNED_PER_BATCH}"""
        total, after = 0, ""
        while names := [name for (name,) in await self._rows(choose, tenant, after, older_than)]:
            groups = [(tenant, name, older_than) for name in names]
            sessions = [] if alone else [(tenant, name) for name in names]
            total += await self._count(_removal(f"tenant = ?1 AND {column} = ?2 {alone}", groups), sessions)
            after = names[-1]
        return total

    async def _count(self, batch: Batch, sessions: Sequence[tuple[str, str]] = ()) -> int:
        return sum(count for (count,) in await self._write(batch, sessions) or ())

    async def close(self) -> None:
        await self._database.close()


def _creation(owner: str | None, runs: Sequence[NewRun]) -> Batch:
    rows: list[Row] = []
    journal: list[Row] = []
    large: list[Row] = []
    blobs: list[Row] = []
    interrupts: list[Row] = []
    for run in runs:
        name, writer = (run.tenant, run.run_id), RowWriter()
        start = int(run.submitted), None if run.submitted else owner, run.created.at, NO_USAGE
        order = int(run.queue), run.deadline, run.version, int(run.job is not None)
        rows.append((*name, run.root, run.session, run.job, *start, *order))
        for record in (run.created, *run.inherited):
            # The run has no key yet: the statements find it by name.
            writer.add(0, record)
            if record.phase == "interrupt":
                answer = run.answers.get(interrupt := record.read(Asked).id)
                interrupts.append((interrupt, record.seq, answer and add_checksum(answer), *name))
        journal += [(*row[1:], *name) for row in writer.journal]
        large += [(*row[1:], *name) for row in writer.large_values()]
        blobs += [(*row[:2], *name) for row in writer.blobs()]
    names = [row[:2] for row in rows]
    return [
        (_INSERT_RUN, rows),
        (_REPORT_OTHER_ROOT, [row[:4] for row in rows if row[3] is not None]),
        *(adoption(runs) if any(run.parent for run in runs) else ()),
        (_REPORT_NEW, names),
        (f"INSERT INTO journal SELECT id, ?, ?, ?, ? FROM runs WHERE {_IS_NEW}", journal),
        (f"INSERT INTO large_values SELECT id, ?, ? FROM runs WHERE {_IS_NEW}", large),
        *_blob_writes("tenant = ?{0} AND run_id = ?{1} AND epoch = 0", blobs),
        (f"INSERT INTO interrupts (run, id, seq, answer) SELECT id, ?, ?, ? FROM runs WHERE {_IS_NEW}", interrupts),
        (f"UPDATE runs SET epoch = 1 WHERE {_IS_NEW}", names),
    ]


def _note_writes(notes: Sequence[tuple[int, Note]]) -> Batch:
    insert = "INSERT INTO notes SELECT id, ?, inbox_count, ? FROM runs WHERE id = ? ON CONFLICT DO NOTHING"
    # No owner reads the notes of a queued run, so its row must say when its deadline is.
    deadlines = [(note.at, run) for run, note in notes if isinstance(note, DeadlineNote)]
    return [
        (insert, [(uuid4().hex, add_checksum(pack_entry(note)), run) for run, note in notes]),
        ("UPDATE runs SET wake_at = ? WHERE id = ? AND status = 'queued'", deadlines),
    ]


def _blob_writes(run: str, rows: Sequence[Row]) -> Batch:
    """A row has a hash, a body, and the parameters of the condition `run`. Uses go first: pruning locks them."""
    uses = [(row[0], *row[2:]) for row in rows]
    blobs = [(*row[:2], int(len(row[1]) >= SHARED_STRING_BYTES), *row[2:]) for row in rows]
    return [(_USE_BLOB.format(run=run.format(2, 3)), uses), (_SAVE_BLOB.format(run=run.format(4, 5)), blobs)]


def _new_row(key: int, run: NewRun, status: RunStatus, owner: str | None) -> RunRow:
    identity, at = (run.tenant, run.run_id, run.root, run.session, run.job), run.created.at
    owner, wake_at = (None, run.deadline) if status == "queued" else (owner, None)
    return RunRow(key, *identity, status, owner, 1, 0, 0, at, at, wake_at, False, {}, run.version)


def _other_root(run: NewRun, root: str) -> Conflict:
    return Conflict(f"Session {run.session!r} belongs to {root!r}, so {run.root!r} cannot use it. Choose another id.")


def _verdict(write: Write, epoch: int | None, inbox_count: int | None, cursor: int | None) -> Verdict | None:
    """None for a settlement that is already there: its commit went through, but the reply was lost."""
    if write.settlement and (epoch, cursor) == (write.epoch, write.settlement.ending.seq):
        return None
    if epoch != write.epoch:
        return "stale"
    return "inbox_count" if write.settlement and write.settlement.inbox_count != inbox_count else "written"


def _changes(writes: Sequence[Write], verdicts: Sequence[Verdict | None]) -> Batch:
    """A batch that carries out these verdicts, and refuses if one of them does not hold."""
    writer = RowWriter()
    owned, interrupts, snapshots, endings = [], [], {}, []
    withdrawn: list[Row] = []
    taken: list[Row] = []
    consumed: list[Row] = []
    superseded: list[Row] = []
    for write, verdict in zip(writes, verdicts, strict=True):
        if verdict in ("stale", None):
            continue
        for record in write.records:
            writer.add(write.run, record)
            if record.phase == "interrupt":
                asked = record.read(Asked)
                interrupts.append((write.run, asked.id, record.seq, HIDDEN if asked.wait else 0))
        for snapshot in write.snapshots:
            body = add_checksum(writer.shrink(write.run, snapshot.body)[0])
            snapshots[write.run, snapshot.scope] = write.run, snapshot.scope, snapshot.round, body
        for each in write.taken:
            taken.append((each.number, each.answer and add_checksum(each.answer), write.run, each.interrupt))
            consumed += [(write.run, each.signal, each.interrupt)] if each.signal else []
        superseded += [(write.run, seq) for seq in write.superseded]
        withdrawn += [(write.run, interrupt) for interrupt in write.withdrawn]
        if verdict == "written" and (end := write.settlement):
            writer.add(write.run, end.ending)
            usage = add_checksum(pack(end.usage))
            endings.append((end.status, end.ending.seq, end.ending.at, usage, end.wake_at, int(end.stuck), write.run))
            owned.append((write.run, write.epoch, end.ending.seq, end.inbox_count))
        else:
            owned.append((write.run, write.epoch, 0, 0))
    return [
        # In the order of their keys, so that two groups cannot deadlock.
        (_REQUIRE_OWNED, sorted(owned)),
        ("INSERT INTO journal VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", writer.journal),
        ("INSERT INTO large_values VALUES (?, ?, ?) ON CONFLICT DO NOTHING", writer.large_values()),
        *_blob_writes("id = ?{0}", writer.blobs()),
        ("INSERT INTO interrupts (run, id, seq, notified) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", interrupts),
        (_TAKE_ANSWER, taken),
        (_CONSUME, consumed),
        ("UPDATE journal SET round = -1 - round WHERE run = ? AND seq = ? AND round >= 0", superseded),
        (_SAVE_SNAPSHOT, list(snapshots.values())),
        ("DELETE FROM interrupts WHERE run = ? AND id = ? AND answer IS NULL", withdrawn),
        (_SETTLE, endings),
    ]


def _removal(members: str, groups: Sequence[Row]) -> Batch:
    """Move each group of runs to `pruned`, whole and with their children, unless one of them is to be kept.

    A group is a tenant, a name and a time, which `members` knows as ?1, ?2 and ?3.
    """
    names = [group[:2] for group in groups]
    chosen = f"{members} AND EXISTS (SELECT 1 FROM pruned WHERE run = runs.id)"
    choose = f"""INSERT INTO pruned SELECT id FROM runs
        WHERE {members} AND (SELECT COUNT(*) FROM runs WHERE {members} AND {_IS_KEPT}) = 0"""
    below = is_below(chosen)
    return [
        (f"SELECT id FROM runs WHERE {members} ORDER BY id {{lock}}", names),
        (choose, groups),
        (f"INSERT INTO pruned SELECT id FROM runs WHERE {below}", names),
        (f"SELECT {{result}}(COUNT(*)) FROM runs WHERE {below}", names),
        (f"DELETE FROM runs WHERE {below}", names),
        (f"SELECT {{result}}(COUNT(*)) FROM runs WHERE {chosen}", names),
        (f"DELETE FROM runs WHERE {chosen}", names),
    ]


def _job_removal(jobs: Sequence[Row], *, ended_only: bool) -> Batch:
    is_job, names = "tenant = ?1 AND job_id = ?2", [job[:2] for job in jobs]
    is_old = "updated_at < ?3" + (" AND state = 'ended'" if ended_only else "")
    return [
        (f"SELECT {{refuse}} WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE {is_job} AND {is_old} {{lock}})", jobs),
        *_removal(is_job, jobs),
        (f"SELECT {{refuse}} WHERE EXISTS (SELECT 1 FROM runs WHERE {is_job})", names),
        *((f"DELETE FROM {table} WHERE {is_job}", names) for table in JOB_TABLES),
    ]
