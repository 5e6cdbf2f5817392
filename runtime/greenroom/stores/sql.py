"""The Store, on any SQL database."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from uuid import uuid4

from greenroom.core.codec import pack, unpack
from greenroom.core.journal.records import NOTHING
from greenroom.schema.errors import Conflict, InvalidAnswer
from greenroom.schema.events import RunStatus
from greenroom.stores.database import Row, Transaction, marks
from greenroom.stores.protocol import LEASE_SECONDS, NewRun, RunRow, Verdict, Write
from greenroom.stores.queries import IS_UNFINISHED, OWNER_IS_ALIVE, RUN_COLUMNS, SqlQueries, run_row
from greenroom.stores.rows import RowWriter, add_checksum, read_checked
from greenroom.stores.tables import RUN_TABLES

_NEXT_TURN = "(SELECT COALESCE(MAX(turn), 0) + 1 FROM runs s WHERE s.tenant = {tenant} AND s.session = {session})"
_NEW_RUN = f"(?, ?, ?, ?, ?, ?, ?, 1, 0, 0, ?, ?, NULL, 0, ?, {_NEXT_TURN.format(tenant='?', session='?')} + ?)"
# Another run holds the session, has taken a later turn, or is ahead in the queue and still wanted.
_SESSION_IS_TAKEN = f"""EXISTS (SELECT 1 FROM runs s
    WHERE s.tenant = runs.tenant AND s.session = runs.session AND s.id <> runs.id
    AND (s.status IN ('running', 'paused') OR s.stuck = 1 OR s.turn > runs.turn
        OR (runs.status = 'queued' AND s.status = 'queued' AND s.id < runs.id
            AND {OWNER_IS_ALIVE.format(runs="s")})))"""
# A paused run with mail has work to do, so recovery finds it even if its sender dies now.
_DELIVER = """UPDATE runs SET mail = mail + 1, status = CASE WHEN status = 'paused' THEN 'running' ELSE status END
    WHERE id = ? RETURNING mail, status"""
_ROWS_PER_STATEMENT = 500


class SqlStore(SqlQueries):
    """See greenroom.stores.protocol.Store for what each method promises."""

    async def create(self, owner: str | None, runs: Sequence[NewRun]) -> list[RunRow | None]:
        async def work(transaction: Transaction) -> list[RunRow | None]:
            await transaction.lock_sessions((run.tenant, run.session) for run in runs)
            created: dict[tuple[str, str], RunRow] = {}
            for start in range(0, len(runs), _ROWS_PER_STATEMENT):
                batch = runs[start : start + _ROWS_PER_STATEMENT]
                statement = f"""INSERT INTO runs ({RUN_COLUMNS.removeprefix("id, ")}, turn)
                    VALUES {", ".join([_NEW_RUN] * len(batch))} ON CONFLICT DO NOTHING RETURNING {RUN_COLUMNS}"""
                rows = await transaction.rows(statement, *(value for run in batch for value in _values(run, owner)))
                created |= {(row.tenant, row.run_id): row for row in map(run_row, rows)}
            results = [created.pop((run.tenant, run.run_id), None) for run in runs]
            writer, interrupts = RowWriter(), []
            for run, row in zip(runs, results, strict=True):
                if row is None:
                    continue
                for record in (run.created, *run.inherited):
                    writer.add(row.key, record)
                    if record.phase == "interrupt":
                        interrupt = record.read()["id"]
                        answer = run.answers.get(interrupt)
                        interrupts.append((row.key, interrupt, record.seq, answer and add_checksum(answer)))
            await writer.write(transaction)
            await transaction.insert("interrupts", interrupts)
            return results

        return await self._database.write(work)

    async def claim(self, run: int, owner: str, statuses: Sequence[RunStatus]) -> RunRow | None:
        take = f"""UPDATE runs SET owner = ?, epoch = epoch + 1, wake_at = NULL
            WHERE id = ? AND status IN {marks(len(statuses))}
            AND (owner = ? OR NOT {OWNER_IS_ALIVE.format(runs="runs")})
            AND (status <> 'failed' OR NOT {_SESSION_IS_TAKEN}) RETURNING {RUN_COLUMNS}"""
        begin = f"""UPDATE runs SET status = 'running', stuck = 0,
            turn = COALESCE(turn, {_NEXT_TURN.format(tenant="runs.tenant", session="runs.session")})
            WHERE id = ? AND (status <> 'queued' OR NOT {_SESSION_IS_TAKEN}) RETURNING {RUN_COLUMNS}"""

        async def work(transaction: Transaction) -> RunRow | None:
            # With the locks held first, the updates below see whatever a rival has just committed.
            sessions = await transaction.rows("SELECT tenant, session FROM runs WHERE id = ?", run)
            await transaction.lock_sessions((tenant, session) for tenant, session in sessions)
            await transaction.rows("SELECT id FROM runs WHERE id = ? {lock}", run)
            taken = await transaction.rows(take, owner, run, *statuses, owner)
            return run_row((await transaction.rows(begin, run) or taken)[0]) if taken else None

        return await self._database.write(work)

    async def commit(self, writes: Sequence[Write]) -> list[Verdict]:
        if not writes:
            return []

        async def work(transaction: Transaction) -> list[Verdict]:
            statement = (
                f"SELECT id, epoch, mail, cursor FROM runs WHERE id IN {marks(len(writes))} ORDER BY id {{lock}}"
            )
            found = {run: rest for run, *rest in await transaction.rows(statement, *(each.run for each in writes))}
            verdicts = [_verdict(write, *found.get(write.run, (None, None, None))) for write in writes]
            judged = list(zip(writes, verdicts, strict=True))
            accepted = [write for write, verdict in judged if verdict in ("written", "mail")]
            await _apply(transaction, accepted, [write for write, verdict in judged if verdict == "written"])
            return [verdict or "written" for verdict in verdicts]

        return await self._database.write(work, alone=len(writes) == 1)

    async def renew(self, owner: str) -> None:
        statement = f"""INSERT INTO owners VALUES (?, {{now}} + {LEASE_SECONDS})
            ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at"""
        await self._database.write(lambda transaction: transaction.rows(statement, owner))

    async def release(self, owner: str, run: int | None = None) -> None:
        async def work(transaction: Transaction) -> None:
            let_go = "UPDATE runs SET owner = NULL, epoch = epoch + 1 WHERE owner = ?"
            if run is not None:
                await transaction.rows(f"{let_go} AND id = ?", owner, run)
                return
            await transaction.rows("SELECT id FROM runs WHERE owner = ? ORDER BY id {lock}", owner)
            await transaction.rows(let_go, owner)
            await transaction.rows("DELETE FROM owners WHERE id = ? OR expires_at < {now} - 3600", owner)

        await self._database.write(work)

    async def answer(self, run: int, answers: dict[str, bytes]) -> None:
        async def work(transaction: Transaction) -> None:
            await transaction.rows("SELECT id FROM runs WHERE id = ? {lock}", run)
            earlier = dict(map(tuple, await transaction.rows("SELECT id, answer FROM interrupts WHERE run = ?", run)))
            new = []
            for interrupt, answer in answers.items():
                if interrupt not in earlier:
                    raise InvalidAnswer(f"Interrupt {interrupt} no longer needs an answer.")
                if earlier[interrupt] is None:
                    new.append((add_checksum(answer), run, interrupt))
                elif _decision(first := read_checked(earlier[interrupt])) != _decision(unpack(answer)):
                    raise Conflict(f"Interrupt {interrupt} already has another answer ({first['kind']}), which stands.")
            if new:
                await transaction.each("UPDATE interrupts SET answer = ? WHERE run = ? AND id = ?", new)
                await transaction.rows(_DELIVER, run)

        await self._database.write(work)

    async def send(self, run: int, note: dict[str, Any]) -> bool:
        note = {"id": uuid4().hex, **note}

        async def work(transaction: Transaction) -> bool:
            delivered = await transaction.rows(_DELIVER, run)
            await transaction.insert(
                "notes", [(run, note["id"], mail, add_checksum(pack(note))) for mail, _ in delivered]
            )
            return any(status in ("queued", "running") for _, status in delivered)

        return await self._database.write(work)

    async def prune(self, tenant: str | None, older_than: float) -> int:
        kept = f"({IS_UNFINISHED} OR {{runs}}.updated_at >= ?)"
        prunable = f"""NOT {kept.format(runs="runs")} AND NOT EXISTS (SELECT 1 FROM runs s
            WHERE s.tenant = runs.tenant AND s.session = runs.session AND {kept.format(runs="s")})"""
        choose = f"""SELECT id, tenant, session, job FROM runs WHERE tenant = COALESCE(?, tenant) AND id < ?
            AND {prunable} ORDER BY id DESC LIMIT {_ROWS_PER_STATEMENT}"""
        # A job that goes on would run its pruned rows again. Jobs are large, so this is asked only once.
        jobs = f"""SELECT DISTINCT tenant, job FROM runs
            WHERE tenant = COALESCE(?, tenant) AND job IS NOT NULL AND {kept.format(runs="runs")}"""
        kept_jobs = {tuple(row) for row in await self._rows(jobs, tenant, older_than)}

        async def work(chosen: Sequence[Row], transaction: Transaction) -> int:
            await transaction.lock_sessions((tenant, session) for _, tenant, session, _ in chosen)
            keys = [row[0] for row in chosen]
            await transaction.rows(f"SELECT id FROM runs WHERE id IN {marks(len(keys))} ORDER BY id {{lock}}", *keys)
            # A run may have been resumed, or its session continued, since it was chosen.
            delete = f"DELETE FROM runs WHERE id IN {marks(len(keys))} AND {prunable} RETURNING id"
            deleted = await transaction.rows(delete, *keys, older_than, older_than)
            for table in RUN_TABLES:
                await transaction.each(f"DELETE FROM {table} WHERE run = ?", deleted)
            return len(deleted)

        total, before = 0, 1 << 62
        while chosen := await self._rows(choose, tenant, before, older_than, older_than):
            if free := [row for row in chosen if (row[1], row[3]) not in kept_jobs]:
                total += await self._database.write(partial(work, free))
            before = chosen[-1][0]
        return total

    async def close(self) -> None:
        await self._database.close()


def _values(run: NewRun, owner: str | None) -> tuple[Any, ...]:
    status, turn_offset = ("queued", None) if run.queue else ("running", 0)
    identity = run.tenant, run.run_id, run.root, run.session, run.job
    return (
        *identity,
        status,
        owner,
        run.created.at,
        run.created.at,
        add_checksum(NOTHING),
        run.tenant,
        run.session,
        turn_offset,
    )


def _verdict(write: Write, epoch: int | None, mail: int | None, cursor: int | None) -> Verdict | None:
    """None for a settlement that is already there: its commit went through, but the reply was lost."""
    if write.settlement and (epoch, cursor) == (write.epoch, write.settlement.ending.seq):
        return None
    if epoch != write.epoch:
        return "stale"
    return "mail" if write.settlement and write.settlement.mail != mail else "written"


def _decision(answer: dict[str, Any]) -> dict[str, Any]:
    """Two people who decide alike have given the same answer."""
    return {key: value for key, value in answer.items() if key != "by"}


async def _apply(transaction: Transaction, accepted: Sequence[Write], settled: Sequence[Write]) -> None:
    writer = RowWriter()
    interrupts, snapshots, endings = [], {}, []
    for write in accepted:
        for record in write.records:
            writer.add(write.run, record)
            if record.phase == "interrupt":
                interrupts.append((write.run, record.read()["id"], record.seq, None))
        for snapshot in write.snapshots:
            snapshots[write.run, snapshot.scope] = (
                snapshot.round,
                add_checksum(writer.shrink(write.run, snapshot.body)[0]),
            )
    for write in settled:
        if end := write.settlement:
            writer.add(write.run, end.ending)
            usage = add_checksum(pack(end.usage))
            endings.append((end.status, end.ending.seq, end.ending.at, usage, end.wake_at, int(end.stuck), write.run))
    await writer.write(transaction)
    await transaction.insert("interrupts", interrupts)
    await transaction.insert(
        "snapshots",
        [(*key, *rest) for key, rest in snapshots.items()],
        "(run, scope) DO UPDATE SET round = excluded.round, body = excluded.body",
    )
    await transaction.each(
        "DELETE FROM interrupts WHERE run = ? AND id = ? AND answer IS NULL",
        [(write.run, interrupt) for write in accepted for interrupt in write.withdrawn],
    )
    await transaction.each(
        "UPDATE runs SET status = ?, owner = NULL, cursor = ?, updated_at = ?, usage = ?, wake_at = ?, "
        "stuck = ? WHERE id = ?",
        endings,
    )
