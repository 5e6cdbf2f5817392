"""What a job came to: its counts, its usage and the statistics of its scores."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from greenroom.jobs.scoring import scores_job
from greenroom.schema.errors import InvalidInput, RunNotFound
from greenroom.schema.usage import Usage
from greenroom.stores.entities import ScoredRun
from greenroom.stores.protocol import Store


@dataclass(frozen=True, slots=True)
class ScoreSummary:
    """The statistics of one score, over the `samples` that have it. Each of their `rows` weighs the same.

    `stderr` is clustered by row, and None for a single row. If every value is 0 or 1, `pass_at[k]` is the chance that
    any of k samples of a row passes and `pass_all[k]` that all do, each over the rows with at least k scored samples.
    """

    mean: float
    stderr: float | None
    rows: int
    samples: int
    pass_at: dict[int, float]
    pass_all: dict[int, float]

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> "ScoreSummary":
        means = [statistics.fmean(row) for row in rows]
        stderr = statistics.stdev(means) / math.sqrt(len(means)) if len(means) > 1 else None
        pass_at, pass_all = {}, {}
        if all(value in (0, 1) for row in rows for value in row):
            tallies = Counter((len(row), int(sum(row))) for row in rows)
            for k in range(1, max(map(len, rows)) + 1):
                enough = [(n, passed, count) for (n, passed), count in tallies.items() if n >= k]
                weights = [count for _, _, count in enough]
                pass_at[k] = statistics.fmean([1 - _all_from(n - passed, n, k) for n, passed, _ in enough], weights)
                pass_all[k] = statistics.fmean([_all_from(passed, n, k) for n, passed, _ in enough], weights)
        return cls(statistics.fmean(means), stderr, len(rows), sum(map(len, rows)), pass_at, pass_all)


def _all_from(some: int, n: int, k: int) -> float:
    """The chance that k of n samples, drawn without replacement, are all among `some` of them."""
    return math.comb(some, k) / math.comb(n, k)


@dataclass(frozen=True, slots=True)
class JobReport:
    """A job's results. Every sample is in exactly one of `scored`, `unscored`, `failed` and `unfinished`.

    An `unscored` sample completed and has no score. `failed` includes those cancelled, and those whose row was refused.
    `groups` has a report for each value of the column `by`. `scoring_usage` is that of every scorer the job has had.
    """

    job_id: str
    scored: int
    unscored: int
    failed: int
    unfinished: int
    usage: Usage
    scores: dict[str, ScoreSummary]
    scoring_usage: Usage = field(default_factory=Usage)
    groups: dict[str, "JobReport"] = field(default_factory=dict)


def sample_run_id(job_id: str, key: str, sample: int) -> str:
    """The first sample's id has no number, so a job that is given more samples keeps it."""
    return f"{job_id}#{sample}:{key}" if sample else f"{job_id}:{key}"


def row_key(job_id: str, run_id: str) -> str:
    return run_id.removeprefix(job_id).partition(":")[2]


async def runs_of(store: Store, tenant: str, job_id: str) -> list[ScoredRun]:
    if not (runs := await store.scored_runs(tenant, job_id)) and await store.job(tenant, job_id) is None:
        raise RunNotFound(f"There is no job {job_id!r}. Check the id, the store and the tenant.")
    return runs


async def report_of(store: Store, tenant: str, job_id: str, by: str | None) -> JobReport:
    if (job := await store.job(tenant, job_id)) is None:
        raise RunNotFound(f"There is no job {job_id!r}. Check the id, the store and the tenant.")
    runs, groups = await store.scored_runs(tenant, job_id), defaultdict[str, list[ScoredRun]](list)
    if by is not None:
        if by not in (columns := sorted({name for run in runs for name in run.labels})):
            known = f"It has {', '.join(columns)}." if columns else "Columns are kept when a job is scored."
            raise InvalidInput(f"Job {job_id} has no column {by!r} to group by. {known}")
        for run in runs:
            groups[run.labels.get(by, "")].append(run)
    whole = _report(job_id, runs)
    return replace(
        whole,
        failed=whole.failed + job.refused,
        scoring_usage=_usage(await store.scored_runs(tenant, scores_job(job_id))),
        groups={label: _report(job_id, groups[label]) for label in sorted(groups)},
    )


def _report(job_id: str, runs: Sequence[ScoredRun]) -> JobReport:
    values = defaultdict[str, dict[str, list[float]]](dict)
    for run in runs:
        key = row_key(job_id, run.row.run_id)
        for name, value in run.scores.items():
            values[name].setdefault(key, []).append(value)
    counts, scored = Counter(run.row.status for run in runs), sum(bool(run.scores) for run in runs)
    completed, failed = counts["completed"], counts["failed"] + counts["cancelled"]
    scores = {name: ScoreSummary.of(list(values[name].values())) for name in sorted(values)}
    return JobReport(job_id, scored, completed - scored, failed, len(runs) - completed - failed, _usage(runs), scores)


def _usage(runs: Sequence[ScoredRun]) -> Usage:
    return Usage.of(*(counts for run in runs for counts in run.row.usage.values()))
