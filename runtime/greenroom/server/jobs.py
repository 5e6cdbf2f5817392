"""The routes that look inside one job: its progress and scores, why samples failed, and its rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from greenroom.core import clock
from greenroom.core.journal.records import Ended
from greenroom.jobs.compare import critical_t
from greenroom.jobs.report import JobReport, ScoreSummary, row_key
from greenroom.jobs.scoring import Scores
from greenroom.runner.client.job_results import ROWS_PER_LOOKUP, JobSummary, required_job, summary_of
from greenroom.runner.client.operations import check_names
from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.encoding import Json, shown
from greenroom.server.intake import PathName
from greenroom.server.queries import Limit, page_headers, require_known_query
from greenroom.stores.protocol import UNDER_WAY, Store

router = APIRouter(prefix="/api", tags=["Jobs"], dependencies=[Depends(require_known_query)])
RATE_SECONDS = 300
_PAGE = 2000
# In the order in which a run goes through them, so that one which moves on meanwhile is still seen.
_STATUSES: tuple[RunStatus, ...] = ("queued", "running", "waiting", "paused", "failed", "cancelled", "completed")
# What differs between two errors of one cause: quoted values, and words with a digit, such as ids and amounts.
# The status that a model server answered with is kept, since it is the cause.
_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\b(?!(?<=answered )\d{3}\b)[\w.-]*\d[\w-]*""")


@dataclass
class JobDetail:
    """`intervals` has the 95% confidence interval of each score's mean, if it has more than one row.

    `per_second` is how many samples have lately finished a second. Only a running job has `seconds_left`.
    """

    summary: JobSummary
    report: JobReport
    intervals: dict[str, tuple[float, float]]
    per_second: float | None
    seconds_left: float | None


@dataclass
class Sample:
    """One sample of a row. A refused one has failed, and has no run. A completed one's `error` is its scorer's."""

    key: str
    number: int
    sample: int
    run_id: str | None
    status: RunStatus
    scores: Scores = field(default_factory=dict)
    error: Failure | None = None


@dataclass
class JobRow:
    key: str
    samples: list[Sample]


@dataclass
class Cause:
    """Samples whose errors differ only in their particulars. With `in_scorer`, they completed and have no score."""

    cause: str
    samples: int
    example: str
    in_scorer: bool


@router.get("/jobs/{job_id}", response_model=JobDetail)
async def read_job(job_id: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    report, summary = await runner.report(job_id, tenant=tenant), await summary_of(runner.store, tenant, job_id)
    runs = await runner.store.scored_runs(tenant, job_id)
    running = summary.state == "running"
    rate = _rate([run.row.updated_at for run in runs if run.row.status not in UNDER_WAY], running)
    settled = sum(count for status, count in summary.counts.items() if status not in UNDER_WAY)
    left = (summary.total - settled) / rate if running and rate and summary.total is not None else None
    intervals = {name: found for name, score in report.scores.items() if (found := _interval(score))}
    return Json(JobDetail(summary, report, intervals, rate, left))


@router.get("/jobs/{job_id}/failures", response_model=list[Cause])
async def list_failures(job_id: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    """The commonest cause first."""
    samples = await _samples(runner.store, tenant, job_id)
    await _add_errors(runner.store, tenant, samples)
    causes: dict[str, Cause] = {}
    for sample in samples:
        if (cause := _cause(sample)) and sample.error:
            causes.setdefault(cause, Cause(cause, 0, sample.error.message, sample.status == "completed")).samples += 1
    return Json(sorted(causes.values(), key=lambda each: -each.samples))


@router.get("/jobs/{job_id}/rows", response_model=list[JobRow])
async def list_rows(
    request: Request,
    job_id: PathName,
    tenant: Tenant,
    runner: OpenRunner,
    key: str | None = None,
    text: str = "",
    status: RunStatus | None = None,
    cause: str | None = None,
    limit: Limit = 100,
    after: Annotated[int, Query(ge=0, description="How many of the chosen rows to pass over.")] = 0,
) -> Response:
    """In the order of the input, the rows with a sample of this `status` and `cause`. `text` is in the key."""
    rows = defaultdict[str, list[Sample]](list)
    for sample in await _samples(runner.store, tenant, job_id):
        if key in (None, sample.key) and text.casefold() in sample.key.casefold():
            rows[sample.key].append(sample)
    if cause is not None:
        await _add_errors(runner.store, tenant, [sample for samples in rows.values() for sample in samples])
    chosen = [
        JobRow(name, samples)
        for name, samples in rows.items()
        if any(status in (None, each.status) and cause in (None, _cause(each)) for each in samples)
    ]
    found, end = chosen[after : after + limit], after + limit
    await _add_errors(runner.store, tenant, [sample for row in found for sample in row.samples])
    return Json(found, headers=page_headers(request, len(chosen), after=end if end < len(chosen) else None))


async def _samples(store: Store, tenant: str, job_id: str) -> list[Sample]:
    """Without the errors of their runs, which are dearer to read."""
    check_names(tenant=tenant, job_id=job_id)
    await required_job(store, tenant, job_id)
    # The rows that a killed job left at work are not running, and its summary counts them as queued.
    is_idle = "running" not in (await store.job_activity(tenant, job_id)).counts
    runs: dict[int, Sample] = {}
    for status in _STATUSES:
        after, told = 0, "queued" if is_idle and status == "running" else status
        while page := await store.samples(tenant, job_id, status, after, _PAGE):
            after = page[-1].row.key
            for each in page:
                place = row_key(job_id, each.row.run_id), each.info.number, each.info.sample
                error = shown(each.grade.error, tracebacks=False) if status == "completed" else None
                runs[each.row.key] = Sample(
                    *place, each.row.run_id, told, dict(sorted(each.grade.scores.items())), error
                )
    samples, last = [runs[key] for key in sorted(runs)], None
    while refusals := await store.refusals(tenant, job_id, last, _PAGE):
        last = refusals[-1][0]
        samples += [Sample(info.key, info.number, info.sample, None, "failed", error=why) for info, why in refusals]
    return sorted(samples, key=lambda sample: (sample.number, sample.sample))


async def _add_errors(store: Store, tenant: str, samples: Sequence[Sample]) -> None:
    failed = {each.run_id: each for each in samples if each.run_id and each.status in ("failed", "cancelled")}
    run_ids = [run_id for run_id, sample in failed.items() if sample.error is None]
    for start in range(0, len(run_ids), ROWS_PER_LOOKUP):
        for run_id, stored in (await store.stored(tenant, run_ids[start : start + ROWS_PER_LOOKUP])).items():
            failed[run_id].error = shown(stored.ending.read(Ended).error if stored.ending else None, tracebacks=False)


def _cause(sample: Sample) -> str | None:
    if sample.error is None:
        return None
    pattern = _PARTICULARS.sub("…", sample.error.message.partition("\n")[0][:300]) or sample.error.code
    return f"Scorer: {pattern}" if sample.status == "completed" else pattern


def _rate(finished_at: list[float], running: bool) -> float | None:
    """Over the last few minutes of work, so that an earlier stop does not count. A stall now does."""
    times = sorted(finished_at)
    recent = max([at for at in times if at >= times[-1] - RATE_SECONDS], times[-2:], key=len)
    if len(recent) < 2 or (seconds := (clock.now() if running else recent[-1]) - recent[0]) <= 0:
        return None
    return (len(recent) - 1) / seconds


def _interval(score: ScoreSummary) -> tuple[float, float] | None:
    if score.stderr is None:
        return None
    margin = critical_t(score.rows - 1) * score.stderr
    low, high = score.mean - margin, score.mean + margin
    # A rate of passing lies between 0 and 1.
    return (max(low, 0), min(high, 1)) if score.pass_at else (low, high)
