"""The part of the SQL store that holds jobs: their queues of rows, their scores and their budgets.

A batch that fills or empties a job's queue locks the job's row first. `COALESCE(job_id, '')` keeps a statement off
the index of a job's runs, where it has a far narrower one.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, get_args
from uuid import uuid4

from greenroom.core import clock
from greenroom.core.codec import pack
from greenroom.core.journal.inbox import pack_entry
from greenroom.core.journal.records import from_data, to_data
from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus
from greenroom.schema.usage import add_counts
from greenroom.stores.batching import Batcher
from greenroom.stores.claims import IS_ACTIVE, IS_RESTED, SqlClaims, claiming
from greenroom.stores.database import OLDEST_FIRST, Batch, Database, Reader, Row, among, among_keys, oldest_with
from greenroom.stores.entities import LEASE_SECONDS, Claimant, JobLane, NewSamples, RunRow, ScoredRun, StoredSample
from greenroom.stores.job_records import (
    BudgetUse,
    Charge,
    Grade,
    JobActivity,
    JobSettings,
    Reached,
    SampleInfo,
    SampleMark,
    StoredJob,
)
from greenroom.stores.queries import IS_NAMED, OWNER_IS_ALIVE, RUN_COLUMNS, run_row, with_retries
from greenroom.stores.rows import NO_USAGE, RowWriter, add_checksum, read_checked
from greenroom.stores.tables import RUN_TABLES

_ROWS_PER_PAGE = 2000
_OWNER_IS_ALIVE = OWNER_IS_ALIVE.format(runs="runs")
_IS_ALIVE = "EXISTS (SELECT 1 FROM owners o WHERE o.owner = {} AND o.expires_at > {{now}})"
# Unless it says otherwise, a statement here takes a tenant as ?1 and a job as ?2.
_JOB = "tenant = ?1 AND job_id = ?2"
_LOCK_JOB = f"SELECT 1 FROM jobs WHERE {_JOB} {{lock}}"
_REQUIRE_SUBMISSION = f"""SELECT {{refuse}} WHERE NOT EXISTS (SELECT 1 FROM jobs
    WHERE {_JOB} AND submission = ?3 AND keeper IS NOT NULL {{lock}})"""
_DESCRIPTION = "submission", "keeper", "root", "definition", "scorer", "concurrency", "payer", "total", "state"
_DESCRIBE = f"""INSERT INTO jobs (tenant, job_id, {", ".join(_DESCRIPTION)}, settings, updated_at)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, job_id) DO UPDATE SET halt = NULL,
    {", ".join(f"{name} = excluded.{name}" for name in (*_DESCRIPTION, "settings", "updated_at"))}"""
_OF_OTHER_SCORER = f"""run {among(f"SELECT id FROM runs WHERE {_JOB}")}
    AND NOT EXISTS (SELECT 1 FROM jobs WHERE {_JOB} AND scorer = ?3)"""
# A row that has not begun leaves no trace. One that was to be tried again goes back to being failed.
_WITHDRAW = (
    f"""INSERT INTO pruned SELECT id FROM runs
        WHERE {_JOB} AND status = 'queued' AND cursor = 0 AND inbox_count = 0 {{lock}}""",
    f"DELETE FROM runs WHERE {_JOB} AND status = 'queued' AND EXISTS (SELECT 1 FROM pruned WHERE run = runs.id)",
    f"UPDATE runs SET status = 'failed', epoch = epoch + 1 WHERE {_JOB} AND status = 'queued' AND cursor > 0",
    f"UPDATE runs SET scored_by = NULL WHERE {_JOB} AND scored_by IS NOT NULL",
)
_PRUNED_PER_BATCH = 200

# These take a run's id as ?3. Priority 2 is in no lane but the job's own.
_RUN = "FROM runs WHERE tenant = ?1 AND run_id = ?3 AND COALESCE(job_id, '') = ?2"
_QUEUE = """INSERT INTO runs (tenant, job_id, run_id, root, version, created_at, updated_at, usage, job_row,
        job_position, sample, scored_by, input_bytes, status, priority, epoch, inbox_count, cursor, stuck)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7, ?8, ?9, ?10, ?11, ?12, 'queued', 2, 1, 0, 0, 0) ON CONFLICT DO NOTHING"""
# The new epoch keeps out a score that a worker is still working out from the row as it was.
_RENUMBER = """UPDATE runs SET job_row = ?2, job_position = ?3, sample = ?4, scored_by = ?5,
    epoch = epoch + CASE WHEN status = 'completed' THEN 1 ELSE 0 END WHERE id = ?1"""
_STILL_FAILED = "id = ?1 AND epoch = ?2 AND status = 'failed'"
_REFUSE = """INSERT INTO refused_rows VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (tenant, job_id, job_position, sample) DO UPDATE SET body = excluded.body"""

_AT_WORK = f"""(SELECT COUNT(*) FROM runs
    WHERE runs.tenant = j.tenant AND runs.job_id = j.job_id AND runs.status = 'running' AND {_OWNER_IS_ALIVE})"""
_HAS_PROGRAM = "workers w WHERE w.root = j.root AND w.definition = j.definition AND w.state = 'working'"
_IN_JOB = "runs.tenant = j.tenant AND runs.job_id = j.job_id"
# It takes a claimant as ?1, the submissions that its own Runner is following as ?2, and the time as ?3.
_LANES = f"""SELECT tenant, job_id, concurrency, payer, {_AT_WORK},
        (SELECT COUNT(*) FROM runs WHERE owner = ?1 AND tenant || '' = j.tenant AND COALESCE(job_id, '') = j.job_id)
    FROM jobs j WHERE j.root IS NOT NULL AND {IS_ACTIVE}
    AND (j.submission IN (SELECT value FROM {{each}}(?2)) OR EXISTS (SELECT 1 FROM {_HAS_PROGRAM} AND w.owner = ?1))
    AND (EXISTS (SELECT 1 FROM runs WHERE {_IN_JOB} AND status IN ('queued', 'running'))
        OR EXISTS (SELECT 1 FROM runs WHERE wake_at <= ?3 AND COALESCE(job_id, '') = j.job_id))"""
_IN_LANE = "SELECT id FROM runs WHERE tenant = ?1 AND job_id = ?3"
_READY = f"""SELECT id FROM ({_IN_LANE} AND {IS_RESTED} AND {oldest_with("status", "'queued'")} LIMIT ?4) queued
    UNION ALL SELECT id FROM ({_IN_LANE} AND {IS_RESTED} AND NOT {_OWNER_IS_ALIVE}
        AND {oldest_with("status", "'running'")} LIMIT ?4) unowned
    UNION ALL SELECT id FROM (SELECT id FROM runs WHERE wake_at <= ?2 AND owner IS NULL AND {IS_RESTED}
        AND tenant || '' = ?1 AND COALESCE(job_id, '') = ?3 ORDER BY wake_at LIMIT ?4) due"""
_FRONT = f"SELECT {RUN_COLUMNS}, input_bytes FROM runs WHERE id {among(_READY)} {OLDEST_FIRST} LIMIT ?4"
_LOCK_IF_BOUNDED = f"SELECT 1 FROM jobs WHERE {_JOB} AND concurrency IS NOT NULL {{lock}}"
_REQUIRE_ROOM = f"""SELECT {{refuse}} WHERE NOT EXISTS (SELECT 1 FROM jobs j
    WHERE {_JOB} AND {IS_ACTIVE} AND (concurrency IS NULL OR {_AT_WORK} <= concurrency))"""

IS_UNSCORED = "runs.status = 'completed' AND runs.scored_by IS NOT NULL"
_REQUIRE_SCORER = f"SELECT {{refuse}} WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE {_JOB} AND scorer = ?3)"
_SCORER_IS_GONE = f"NOT {_IS_ALIVE.format('runs.scored_by')}"
_SAMPLES = f"""SELECT {RUN_COLUMNS}, input_bytes, job_row, job_position, sample,
    (SELECT d.body FROM job_rows d WHERE d.run = runs.id), (SELECT l.error FROM labels l WHERE l.run = runs.id)
    FROM runs"""
_SUMS = ", ".join(f"CAST(COALESCE(SUM({name}), 0) AS BIGINT)" for name in Charge._fields)
_OTHERS = f"FROM job_spending WHERE {_JOB} AND holder <> ?3"
_REQUIRE_BUDGET = f"""SELECT {{refuse}} FROM (
    SELECT {", ".join(f"COALESCE(SUM({name}), 0) AS {name}" for name in Charge._fields)} {_OTHERS}) others
    WHERE {" OR ".join(f"{name} > CAST(?{n} AS BIGINT)" for n, name in enumerate(Charge._fields, 4))}"""
_SPEND = f"""INSERT INTO job_spending VALUES (?, ?, ?, ?, ?, ?, ?, {{now}} + ?) ON CONFLICT (tenant, job_id, holder)
    DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in (*Charge._fields, "busy_until"))}"""


class _Graded(NamedTuple):
    """A grade to save. A worker's has the `epoch` in which it claimed the sample."""

    job: StoredJob
    run_id: str
    grade: Grade
    epoch: int | None

    @property
    def name(self) -> tuple[str, str]:
        return self.job.tenant, self.run_id


class SqlJobs(SqlClaims):
    """The methods of a Store that concern jobs."""

    def __init__(self, database: Database, patience: float) -> None:
        super().__init__(database, patience)
        self._jobs, self._grades = Batcher(self._read_jobs), Batcher(self._save_grades)

    async def job(self, tenant: str, job: str) -> StoredJob | None:
        return await self._retried(partial(self._jobs, (tenant, job)))

    async def _read_jobs(self, names: Sequence[tuple[str, str]]) -> list[StoredJob | None]:
        found = {name: await self._database.read(partial(_read_job, *name)) for name in set(names)}
        return [found[name] for name in names]

    async def open_job(self, job: StoredJob, at: float, limit: int | None = None) -> None:
        name = job.tenant, job.job_id
        about = job.submission, job.keeper, job.root, job.definition, job.scorer, job.concurrency, job.payer, job.total
        scorer = [(*name, job.scorer)] if job.scorer else []
        batch: Batch = [
            (_LOCK_JOB, [name]),
            # A report never mixes two scorers, even if this submission stops early.
            (f"DELETE FROM scores WHERE {_OF_OTHER_SCORER}", scorer),
            (f"UPDATE labels SET error = NULL WHERE error IS NOT NULL AND {_OF_OTHER_SCORER}", scorer),
            (_DESCRIBE, [(*name, *about, "open", _packed(to_data(job.settings)), at)]),
            (f"DELETE FROM refused_rows WHERE {_JOB} AND job_position <= ?3", [(*name, limit or 1 << 62)]),
        ]
        await self._withdraw(name, batch)

    async def add_samples(self, job: StoredJob, samples: NewSamples) -> bool:
        name, scored_by = (job.tenant, job.job_id), "" if samples.to_score else None
        runs: list[Row] = []
        journal: list[Row] = []
        large: list[Row] = []
        for info, run in samples.new:
            writer, size = RowWriter(), 0
            for record in run.created, *run.inherited:
                writer.add(0, record)
                size += len(record.packed)
            about = run.root, run.version, run.created.at, NO_USAGE, info.key, info.number, info.sample, scored_by, size
            runs.append((*name, run.run_id, *about))
            journal += [(*name, run.run_id, *row[1:]) for row in writer.journal]
            large += [(*name, run.run_id, *row[1:]) for row in writer.large_values()]
        known = sorted((row.key, info.key, info.number, info.sample, scored_by) for info, row in samples.known)
        described = [(info, run.run_id) for info, run in samples.new] + [(i, row.run_id) for i, row in samples.known]
        details = [(*name, run_id, _packed(info.details)) for info, run_id in described if info.details]
        labels = [(*name, run_id, _packed(info.labels)) for info, run_id in described if info.labels is not None]
        retried = [(row.key, row.epoch) for row in samples.retried]
        note = samples.note and add_checksum(pack_entry(samples.note))
        refused = [
            (*name, info.number, info.sample, _packed([info.key, info.details, to_data(failure)]))
            for info, failure in samples.refused
        ]
        batch: Batch = [
            (_REQUIRE_SUBMISSION, [(*name, job.submission)]),
            (_QUEUE, runs),
            (f"INSERT INTO journal SELECT id, ?4, ?5, ?6, ?7 {_RUN} ON CONFLICT DO NOTHING", journal),
            (f"INSERT INTO large_values SELECT id, ?4, ?5 {_RUN} ON CONFLICT DO NOTHING", large),
            (_RENUMBER, known),
            ("DELETE FROM job_rows WHERE run = ?", [row[:1] for row in known]),
            (f"INSERT INTO job_rows SELECT id, ?4 {_RUN} ON CONFLICT DO NOTHING", details),
            (f"INSERT INTO labels (run, body) SELECT id, ?4 {_RUN} ON CONFLICT (run) DO UPDATE SET body = ?4", labels),
            (
                f"INSERT INTO notes SELECT id, ?3, inbox_count + 1, ?4 FROM runs WHERE {_STILL_FAILED}",
                [(*each, uuid4().hex, note) for each in retried] if note else [],
            ),
            (
                f"""UPDATE runs SET status = 'queued', priority = 2, epoch = epoch + 1, inbox_count = inbox_count + 1
                    WHERE {_STILL_FAILED}""",
                retried,
            ),
            (_REFUSE, refused),
        ]
        if await self._write(batch) is None:
            return False
        await self.announce()
        return True

    async def finish_submission(self, job: StoredJob, at: float, total: int | None, reached: Reached) -> None:
        statement = f"""UPDATE jobs SET state = ?4, total = ?5, updated_at = ?6,
            keeper = CASE WHEN keeper IS NOT NULL THEN ?7 END WHERE {_JOB} AND submission = ?3"""
        await self._write([(statement, [(job.tenant, job.job_id, job.submission, reached, total, at, job.keeper)])])

    async def stop_job(self, job: StoredJob, halt: Failure | None = None) -> None:
        name = job.tenant, job.job_id
        batch: Batch = [
            (_REQUIRE_SUBMISSION, [] if halt else [(*name, job.submission)]),
            (f"UPDATE jobs SET keeper = NULL, halt = COALESCE(?3, halt) WHERE {_JOB}", [(*name, _of(halt))]),
        ]
        await self._withdraw(name, batch)

    async def _withdraw_if_idle(self, tenant: str, job: str, older_than: float) -> None:
        """A job that was killed or has halted still has its queue."""
        idle = f"SELECT 1 FROM jobs j WHERE {_JOB} AND updated_at < ?3 AND NOT {IS_ACTIVE} {{lock}}"
        await self._withdraw(
            (tenant, job), [(f"SELECT {{refuse}} WHERE NOT EXISTS ({idle})", [(tenant, job, older_than)])]
        )

    async def _withdraw(self, name: tuple[str, str], first: Batch) -> None:
        """Empty a job's queue, in one batch with what comes `first`."""
        await self._write([*first, *((statement, [name]) for statement in _WITHDRAW)])
        await self._purge()

    async def _purge(self) -> None:
        """Delete what pruned runs have left, in small batches so as not to hold up other writers."""
        while runs := await self._rows("SELECT run FROM pruned ORDER BY run LIMIT ?", _PRUNED_PER_BATCH):
            await self._write([(f"DELETE FROM {table} WHERE run = ?", runs) for table in (*RUN_TABLES, "pruned")])

    async def halt_job(self, tenant: str, job: str, halt: Failure, *, unless_any_completed: bool = False) -> None:
        statement = f"""UPDATE jobs SET halt = ?3 WHERE {_JOB} AND halt IS NULL
            AND (?4 = 0 OR NOT EXISTS (SELECT 1 FROM runs WHERE {_JOB} AND status = 'completed'))"""
        await self._write([(statement, [(tenant, job, _of(halt), int(unless_any_completed))])])

    async def job_lanes(self, claimant: Claimant, limit: int) -> list[JobLane]:
        lanes, now = [], clock.now()
        found = await self._rows(_LANES, claimant.owner, json.dumps(list(claimant.submissions)), now)
        for tenant, job, concurrency, payer, at_work, own in found:
            # A shard hears first of its own free places, so without a share the quickest would keep them all.
            bounds = [concurrency - at_work, -(-concurrency // claimant.shards) - own] if concurrency else []
            room = min([limit, *bounds])
            rows = await self._rows(_FRONT, tenant, now, job, room) if room > 0 else []
            lanes.append(JobLane(at_work, payer, [(run_row(row[:-1]), row[-1]) for row in rows]))
        return lanes

    async def take_rows(self, claimant: Claimant, runs: Sequence[RunRow]) -> list[RunRow]:
        jobs = sorted({(row.tenant, row.job) for row in runs})
        batch = [(_LOCK_IF_BOUNDED, jobs), *claiming(claimant, runs), (_REQUIRE_ROOM, jobs)]
        return [run_row(row) for row in await self._write(batch) or ()]

    async def statuses(self, tenant: str, job: str, run_ids: Collection[str]) -> dict[str, RunStatus]:
        statement = f"""SELECT run_id, CASE WHEN wake_at <= ?4 THEN 'running' ELSE status END
            FROM runs WHERE {IS_NAMED} AND COALESCE(job_id, '') = ?3"""
        return dict(map(tuple, await self._rows(statement, tenant, json.dumps(list(run_ids)), job, clock.now())))

    async def job_activity(self, tenant: str, job: str) -> JobActivity:
        # The keeper comes first: a job whose keeper has gone gets no more rows, so the counts are then whole.
        statement = f"""SELECT {_IS_ALIVE.format("j.keeper")},
            EXISTS (SELECT 1 FROM {_HAS_PROGRAM} AND {_IS_ALIVE.format("w.owner")}) FROM jobs j WHERE {_JOB}"""
        ((attended, served),) = await self._rows(statement, tenant, job) or [(False, False)]
        statement = f"""SELECT status, COUNT(*), 0 FROM runs WHERE {_JOB} GROUP BY status
            UNION ALL SELECT 'running', COUNT(*), 1 FROM runs
                WHERE {_JOB} AND status = 'running' AND NOT {_OWNER_IS_ALIVE}
            UNION ALL SELECT 'completed', COUNT(*), 1 FROM runs WHERE {_JOB} AND {IS_UNSCORED}"""
        rows = await self._rows(statement, tenant, job)
        counts, waiting = ({status: count for status, count, part in rows if part == each} for each in (0, 1))
        for status, sign in ("running", -1), ("queued", 1):
            counts[status] = counts.get(status, 0) + sign * waiting["running"]
        counts = {status: count for status, count in counts.items() if count}
        return JobActivity(counts, waiting["completed"], bool(attended), bool(served))

    async def job_usage(self, tenant: str, job: str) -> list[int]:
        statement = f"SELECT id, usage FROM runs WHERE {_JOB} AND status = ?3 AND id > ?4 ORDER BY id LIMIT ?5"
        total: list[int] = []
        for status in get_args(RunStatus):
            after = 0
            while rows := await self._rows(statement, tenant, job, status, after, _ROWS_PER_PAGE):
                total = add_counts(total, *(counts for _, usage in rows for counts in read_checked(usage).values()))
                after = rows[-1][0]
        return total

    async def samples(self, tenant: str, job: str, status: RunStatus, after: int, limit: int) -> list[StoredSample]:
        statement = f"{_SAMPLES} WHERE {_JOB} AND status = ?3 AND id > ?4 ORDER BY id LIMIT ?5"
        return await self._graded(await self._rows(statement, tenant, job, status, after, limit))

    async def sample_marks(self, tenant: str, job: str) -> list[SampleMark]:
        statement = f"""SELECT id, run_id, COALESCE(job_position, 0), sample, status, created_at, updated_at,
            l.error IS NOT NULL FROM runs LEFT JOIN labels l ON l.run = id WHERE {_JOB} ORDER BY 3, sample, id"""
        return list(map(SampleMark._make, await self._rows(statement, tenant, job)))

    async def samples_among(self, runs: Collection[int]) -> list[StoredSample]:
        return await self._graded(
            await self._rows(f"{_SAMPLES} WHERE id {among_keys()} ORDER BY id", json.dumps(list(runs)))
        )

    async def _graded(self, rows: Sequence[Row]) -> list[StoredSample]:
        samples = {row[0]: _sample(row) for row in rows}
        statement = f"SELECT run, name, value FROM scores WHERE run {among_keys()}"
        for run, name, value in await self._rows(statement, json.dumps(list(samples))):
            samples[run].grade.scores[name] = value
        return list(samples.values())

    async def refusals(
        self, tenant: str, job: str, after: SampleInfo | None, limit: int
    ) -> list[tuple[SampleInfo, Failure]]:
        statement = f"""SELECT job_position, sample, body FROM refused_rows
            WHERE {_JOB} AND (job_position, sample) > (?3, ?4) ORDER BY job_position, sample LIMIT ?5"""
        found = []
        position = (after.number, after.sample) if after else (0, 0)
        for number, sample, body in await self._rows(statement, tenant, job, *position, limit):
            key, details, failure = read_checked(body)
            found.append((SampleInfo(key, number, sample, details), from_data(Failure, failure)))
        return found

    async def scored_runs(self, tenant: str, job: str) -> list[ScoredRun]:
        statement = f"""SELECT {RUN_COLUMNS}, l.body, s.name, s.value FROM runs
            LEFT JOIN labels l ON l.run = id LEFT JOIN scores s ON s.run = id WHERE {_JOB} ORDER BY id"""
        found: dict[int, ScoredRun] = {}
        for *row, labels, name, value in await self._rows(statement, tenant, job):
            if row[0] not in found:
                found[row[0]] = ScoredRun(run_row(tuple(row)), {}, read_checked(labels) if labels else {})
            if name is not None:
                found[row[0]].scores[name] = value
        return list(found.values())

    async def take_unscored(self, owner: str, root: str, scorer: str, limit: int) -> list[StoredSample]:
        jobs = f"""SELECT tenant, job_id FROM jobs j WHERE j.root = ? AND j.scorer = ? AND {IS_ACTIVE}
            AND EXISTS (SELECT 1 FROM runs WHERE {_IN_JOB} AND {IS_UNSCORED})"""
        due = f"""SELECT id FROM runs WHERE {_JOB} AND scored_by IS NOT NULL AND {_SCORER_IS_GONE}
            AND {oldest_with("status", "'completed'")} LIMIT ?3"""
        queues = [await self._rows(due, *job, limit) for job in await self._rows(jobs, root, scorer)]
        if not (keys := [row[0] for turn in zip_longest(*queues) for row in turn if row][:limit]):
            return []
        is_free = f"id = ?1 AND {IS_UNSCORED} AND (scored_by = ?2 OR {_SCORER_IS_GONE})"
        wanted = [(key, owner) for key in sorted(keys)]
        take = f"UPDATE runs SET scored_by = ?2 WHERE id = (SELECT id FROM runs WHERE {is_free} {{lock_or_skip}})"
        await self._write([(take, wanted)])
        statement = f"{_SAMPLES} WHERE id {among_keys()} AND scored_by = ?"
        return [_sample(row) for row in await self._rows(statement, json.dumps(keys), owner)]

    async def release_unscored(self, owner: str, runs: Collection[int]) -> None:
        statement = "UPDATE runs SET scored_by = '' WHERE id = ? AND scored_by = ?"
        await self._write([(statement, [(run, owner) for run in sorted(runs)])])

    async def save_grade(self, job: StoredJob, run_id: str, grade: Grade, epoch: int | None = None) -> None:
        await with_retries(partial(self._grades, _Graded(job, run_id, grade, epoch)), self._patience)

    async def _save_grades(self, graded: Sequence[_Graded]) -> list[None]:
        are_distinct = len({each.name for each in graded}) == len(graded)
        if (not are_distinct or await self._database.write(_grading(graded)) is None) and len(graded) > 1:
            # One that is refused must not keep the others out.
            for each in graded:
                await self._database.write(_grading([each]))
        return [None] * len(graded)

    async def budget_use(self, tenant: str, job: str, holder: str) -> BudgetUse:
        statement = f"""SELECT (SELECT settings FROM jobs WHERE {_JOB}), own.*, others.* FROM
            (SELECT {_SUMS} FROM job_spending WHERE {_JOB} AND holder = ?3) own,
            (SELECT {_SUMS}, COALESCE(MAX(busy_until), 0) > {{now}} {_OTHERS}) others"""
        ((settings, *sums, busy),) = await self._rows(statement, tenant, job, holder)
        return BudgetUse(_settings(settings).budget, Charge(*sums[:4]), Charge(*sums[4:]), bool(busy))

    async def spend(self, tenant: str, job: str, holder: str, own: Charge, busy: bool, most: Charge | None) -> bool:
        batch: Batch = [
            (_REQUIRE_BUDGET, [(tenant, job, holder, *most)] if most else []),
            (_SPEND, [(tenant, job, holder, *own, LEASE_SECONDS if busy else -LEASE_SECONDS)]),
        ]
        # No tenant has a line break in its name, so this lock is the budget's and not a session's.
        return await self._write(batch, [(f"{tenant}\n", job)]) is not None


async def _read_job(tenant: str, job: str, reader: Reader) -> StoredJob | None:
    statement = f"""SELECT {", ".join(_DESCRIPTION)}, settings, halt,
        (SELECT COUNT(*) FROM refused_rows WHERE {_JOB}) FROM jobs WHERE {_JOB}"""
    for *description, settings, halt, refused in await reader.rows(statement, tenant, job):
        found = StoredJob(tenant, job, *description)
        return replace(found, settings=_settings(settings), halt=_failure(halt), refused=refused)
    return None


def _grading(graded: Sequence[_Graded]) -> Batch:
    run = "FROM runs WHERE tenant = ?1 AND run_id = ?2"
    claims = sorted((*each.name, each.epoch) for each in graded if each.epoch is not None)
    scores = [(*each.name, *score) for each in graded for score in each.grade.scores.items()]
    errors = [(*each.name, _of(each.grade.error)) for each in graded]
    return [
        (_REQUIRE_SCORER, list({(each.job.tenant, each.job.job_id, each.job.scorer) for each in graded})),
        (f"SELECT {{refuse}} WHERE NOT EXISTS (SELECT 1 {run} AND epoch = ?3 AND {IS_UNSCORED} {{lock}})", claims),
        ("UPDATE runs SET scored_by = NULL WHERE tenant = ? AND run_id = ?", [claim[:2] for claim in claims]),
        (f"DELETE FROM scores WHERE run = (SELECT id {run})", [each.name for each in graded]),
        (f"INSERT INTO scores SELECT id, ?3, ?4 {run}", scores),
        (f"UPDATE labels SET error = ?3 WHERE run = (SELECT id {run})", errors),
    ]


def _packed(data: object) -> bytes:
    return add_checksum(pack(data, limit=None))


def _of(failure: Failure | None) -> bytes | None:
    return None if failure is None else _packed(to_data(failure))


def _failure(column: bytes | None) -> Failure | None:
    return None if column is None else from_data(Failure, read_checked(column))


def _settings(column: bytes | None) -> JobSettings:
    return JobSettings() if column is None else from_data(JobSettings, read_checked(column))


def _sample(found: Row) -> StoredSample:
    *row, size, key, number, sample, details, error = found
    info = SampleInfo(key, number or 0, sample, read_checked(details) if details else {})
    return StoredSample(run_row(row), size, info, Grade(error=_failure(error)))
