"""How a job stands and what its samples came to, from the store alone."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal

from greenroom.core.codec import Coder
from greenroom.jobs.report import sample_run_id
from greenroom.jobs.scoring import Scores, scores_job
from greenroom.runner.client.run import Client, Out, Result
from greenroom.runner.client.trees import interrupts_below
from greenroom.runner.coordinator.jobs import BYTES_AT_WORK, OUTAGES
from greenroom.runner.wire import Ending
from greenroom.schema.errors import BudgetSpent, Failure, RunCancelled, RunNotFound
from greenroom.schema.events import RunStatus
from greenroom.stores.entities import UNDER_WAY, UNFINISHED, RunFilter, StoredRun, StoredSample
from greenroom.stores.job_records import WORKERS, Grade, JobActivity, SampleInfo, StoredJob
from greenroom.stores.protocol import Store

ROWS_PER_LOOKUP = 200
JobState = Literal["queued", "running", "paused", "finished", "stopped", "halted", "cancelled"]


@dataclass(frozen=True, slots=True)
class JobItem(Generic[Out]):
    """The result of one sample of a row. `number` is the row's position, from 1, and `place` its line in a file.

    `columns` has the fields that `keep` names. `score_error` says why a completed sample has no `scores`.
    """

    key: str
    number: int
    result: Result[Out]
    sample: int = 0
    scores: Scores = field(default_factory=dict)
    score_error: Failure | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    place: str = ""


@dataclass(frozen=True, slots=True)
class JobSummary:
    """How a job stands. `counts` has how many samples have each status, and counts refused ones as failed.

    `total` is None until the number of rows is known. `to_score` samples wait for a worker's scorer.
    `reason` says why a job has halted.
    """

    job_id: str
    counts: dict[RunStatus, int]
    total: int | None = None
    state: JobState = "stopped"
    to_score: int = 0
    reason: str | None = None


def item_of(info: SampleInfo, result: Result[Out], grade: Grade | None = None) -> JobItem[Out]:
    scores, error = (grade.scores, grade.error) if grade else ({}, None)
    details = info.details.get("columns", {}), info.details.get("place", "")
    return JobItem(info.key, info.number, result, info.sample, scores, error, *details)


def result_of(stored: StoredRun, codec: Coder[Any]) -> Result[Any] | None:
    """None while the run is under way."""
    if stored.ending is None:
        return None
    return Result.of(stored.row.run_id, Ending(stored.ending, stored.row.usage, stored.open_interrupts), codec)


async def whole_result(store: Store, stored: StoredRun, codec: Coder[Any]) -> Result[Any] | None:
    """With the interrupts of the run's children too."""
    result = result_of(stored, codec)
    if result and result.status == "paused" and stored.row.has_children:
        return replace(result, interrupts=(*result.interrupts, *await interrupts_below(store, stored.row)))
    return result


def is_retried(result: Result[Any], retry_failed: bool) -> bool:
    """A failure that says nothing about the row is tried again unasked."""
    blameless = bool(result.error and result.error.code in (*OUTAGES, BudgetSpent.code))
    return result.status == "failed" and (retry_failed or blameless)


async def required_job(store: Store, tenant: str, job_id: str) -> StoredJob:
    if job := await store.job(tenant, job_id):
        return job
    raise RunNotFound(f"There is no job {job_id!r}. Check the id, the store and the tenant.")


async def has_results(store: Store, job: StoredJob) -> bool:
    """Whether its program has left anything in the output, or may yet. Rows that finished no step have not."""
    counts = (await store.job_activity(job.tenant, job.job_id)).counts
    if counts.keys() & {"completed", "paused", "waiting", "running"}:
        return True
    # These go on from their records.
    for status in "running", "failed", "queued":
        after = 0
        while page := await store.samples(job.tenant, job.job_id, status, after, ROWS_PER_LOOKUP):
            after = page[-1].row.key
            for row in (sample.row for sample in page if sample.row.cursor):
                if any(each.phase == "done" and each.kind != "decision" for each in await store.records(row.key)):
                    return True
    return False


async def summary_of(store: Store, tenant: str, job_id: str) -> JobSummary:
    while True:
        job, activity = await store.job(tenant, job_id), await store.job_activity(tenant, job_id)
        # A job that changed hands between the two reads could pass for one that nobody has.
        if job == await store.job(tenant, job_id):
            break
    job, counts = job or StoredJob(tenant, job_id), dict(activity.counts)
    if job.refused:
        counts["failed"] = counts.get("failed", 0) + job.refused
    total = None if job.total is None else max(job.total, sum(counts.values()))
    state = _state(job, activity)
    reason = job.halt.message if job.halt and state == "halted" else None
    return JobSummary(job_id, counts, total, state, activity.to_score, reason)


def _state(job: StoredJob, activity: JobActivity) -> JobState:
    counts = activity.counts
    if job.halt and job.halt.code == RunCancelled.code:
        return "cancelled"
    if "running" in counts or activity.attended:
        return "running"
    if job.halt:
        return "halted"
    has_work = bool(activity.to_score or counts.keys() & UNDER_WAY)
    if job.keeper == WORKERS and has_work:
        return "running" if activity.served else "queued"
    if has_work or job.reached == "open":
        return "stopped"
    return "paused" if "paused" in counts else "finished"


async def items_of(client: Client, job: StoredJob) -> AsyncGenerator[JobItem[Any], None]:
    """Statuses are read from the most final, so a run that finishes meanwhile does not come twice."""
    store, last = client.store, None
    while refusals := await store.refusals(job.tenant, job.job_id, last, ROWS_PER_LOOKUP):
        for last, failure in refusals:
            yield item_of(last, Result.refused(sample_run_id(job.job_id, last.key, last.sample), failure))
    for status in "completed", "cancelled", "failed", "paused":
        after = 0
        while page := await store.samples(job.tenant, job.job_id, status, after, ROWS_PER_LOOKUP):
            after = page[-1].row.key
            for part in _small_parts(page):
                stored = await store.stored(job.tenant, [sample.row.run_id for sample in part])
                for sample in part:
                    found = stored.pop(sample.row.run_id, None)
                    if found and (result := await whole_result(store, found, client.output_codec(found.row.root))):
                        yield item_of(sample.info, result, sample.grade)


async def cancel_rows(client: Client, job: StoredJob) -> None:
    await client.store.stop_job(job, Failure.cancelled("It was cancelled."))
    for job_id in job.job_id, scores_job(job.job_id):
        while rows := await client.store.runs(RunFilter(job.tenant, UNFINISHED, job=job_id, limit=ROWS_PER_LOOKUP)):
            await asyncio.gather(
                *(client.cancel(row.run_id, tenant=job.tenant, mode="now", timeout=None, reason="") for row in rows)
            )


def _small_parts(samples: Sequence[StoredSample]) -> Iterator[list[StoredSample]]:
    part, size = list[StoredSample](), 0
    for sample in samples:
        part.append(sample)
        if (size := size + sample.size) >= BYTES_AT_WORK // 4:
            yield part
            part, size = [], 0
    yield part
