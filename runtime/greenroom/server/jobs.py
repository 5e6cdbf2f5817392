"""The routes that look inside one job: its progress and scores, why samples failed, and its rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from greenroom.core import clock
from greenroom.core.journal.records import Ended
from greenroom.core.options import check_names
from greenroom.jobs.compare import critical_t
from greenroom.jobs.report import JobReport, ScoreSummary, row_key
from greenroom.jobs.scoring import Scores
from greenroom.runner.client.job_results import ROWS_PER_LOOKUP, JobSummary, required_job, summary_of
from greenroom.schema.errors import Failure
from greenroom.schema.events import RunStatus
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.encoding import Json, shown
from greenroom.server.intake import PathName
from greenroom.server.queries import Limit, page_headers, require_known_query
from greenroom.stores.entities import UNDER_WAY
from greenroom.stores.job_records import Grade, SampleMark
from greenroom.stores.protocol import Store

router = APIRouter(prefix="/api", tags=["Jobs"], dependencies=[Depends(require_known_query)])
RATE_SECONDS = 300
_PAGE = 2000
_ENDED_BADLY = "failed", "cancelled"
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
    marks = await runner.store.sample_marks(tenant, job_id)
    running = summary.state == "running"
    rate = _rate([mark for mark in marks if mark.status not in UNDER_WAY], running)
    settled = sum(count for status, count in summary.counts.items() if status not in UNDER_WAY)
    left = (summary.total - settled) / rate if running and rate and summary.total is not None else None
    intervals = {name: found for name, score in report.scores.items() if (found := _interval(score))}
    return Json(JobDetail(summary, report, intervals, rate, left))


@router.get("/jobs/{job_id}/failures", response_model=list[Cause])
async def list_failures(job_id: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    """The commonest cause first."""
    marks, refused = await _listed(runner.store, tenant, job_id)
    causes: dict[str, Cause] = {}
    for sample in [*await _samples(runner.store, tenant, job_id, _troubled(marks)), *refused]:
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
    store, end, wanted = runner.store, after + limit, text.casefold()
    marks, refused = await _listed(store, tenant, job_id)
    # A mark is enough to choose by, except for a cause, which takes the sample's error.
    by_mark, by_error = (marks, []) if cause is None else ([], _troubled(marks))
    found = [(each.number, row_key(job_id, each.run_id)) for each in by_mark if status in (None, each.status)]
    read = [*await _samples(store, tenant, job_id, by_error), *refused]
    found += [
        (each.number, each.key) for each in read if status in (None, each.status) and cause in (None, _cause(each))
    ]
    names = dict.fromkeys(name for _, name in sorted(found, key=itemgetter(0)))
    chosen = [name for name in names if key in (None, name) and wanted in name.casefold()]

    rows = {name: JobRow(name, []) for name in chosen[after:end]}
    samples = await _samples(store, tenant, job_id, [each for each in marks if row_key(job_id, each.run_id) in rows])
    for sample in sorted([*samples, *refused], key=attrgetter("number", "sample")):
        if sample.key in rows:
            rows[sample.key].samples.append(sample)
    headers = page_headers(request, len(chosen), after=end if end < len(chosen) else None)
    return Json(list(rows.values()), headers=headers)


async def _listed(store: Store, tenant: str, job_id: str) -> tuple[list[SampleMark], list[Sample]]:
    """A mark for each of a job's runs, and its refused samples."""
    check_names(tenant=tenant, job_id=job_id)
    await required_job(store, tenant, job_id)
    marks, refused, last = await store.sample_marks(tenant, job_id), list[Sample](), None
    # The rows that a killed job left at work are not running, and its summary counts them as queued.
    if "running" not in (await store.job_activity(tenant, job_id)).counts:
        marks = [each._replace(status="queued") if each.status == "running" else each for each in marks]
    while refusals := await store.refusals(tenant, job_id, last, _PAGE):
        last = refusals[-1][0]
        refused += [Sample(info.key, info.number, info.sample, None, "failed", error=why) for info, why in refusals]
    return marks, refused


def _troubled(marks: Sequence[SampleMark]) -> list[SampleMark]:
    return [each for each in marks if each.status in _ENDED_BADLY or each.scorer_failed]


async def _samples(store: Store, tenant: str, job_id: str, marks: Sequence[SampleMark]) -> list[Sample]:
    """These samples in full, with their scores and errors."""
    samples = []
    for start in range(0, len(marks), ROWS_PER_LOOKUP):
        part = marks[start : start + ROWS_PER_LOOKUP]
        grades = {each.row.key: each.grade for each in await store.samples_among([mark.run for mark in part])}
        failed = await store.stored(tenant, [mark.run_id for mark in part if mark.status in _ENDED_BADLY])
        for mark in part:
            grade, run = grades.get(mark.run, Grade()), failed.get(mark.run_id)
            error = (
                grade.error
                if mark.status == "completed"
                else run.ending.read(Ended).error
                if run and run.ending
                else None
            )
            place = row_key(job_id, mark.run_id), mark.number, mark.sample
            scores = dict(sorted(grade.scores.items()))
            samples.append(Sample(*place, mark.run_id, mark.status, scores, shown(error, tracebacks=False)))
    return samples


def _cause(sample: Sample) -> str | None:
    if sample.error is None:
        return None
    pattern = _PARTICULARS.sub("…", sample.error.message.partition("\n")[0][:300]) or sample.error.code
    return f"Scorer: {pattern}" if sample.status == "completed" else pattern


def _rate(finished: list[SampleMark], running: bool) -> float | None:
    """Over the last few minutes of work, so that an earlier stop does not count. A stall now does."""
    last = max((mark.updated_at for mark in finished), default=0)
    recent = [mark for mark in finished if mark.updated_at >= last - RATE_SECONDS]
    # Samples that run side by side end together, so the time counts from when they began.
    began = min((mark.created_at for mark in recent), default=last)
    seconds = (clock.now() if running else last) - (max(began, last - RATE_SECONDS) if len(recent) > 1 else began)
    return len(recent) / seconds if recent and seconds > 0 else None


def _interval(score: ScoreSummary) -> tuple[float, float] | None:
    if score.stderr is None:
        return None
    margin = critical_t(score.rows - 1) * score.stderr
    low, high = score.mean - margin, score.mean + margin
    # A rate of passing lies between 0 and 1.
    return (max(low, 0), min(high, 1)) if score.pass_at else (low, high)
