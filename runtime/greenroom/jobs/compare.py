"""Two jobs side by side: each row's scores in both, and the paired difference with its interval."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from greenroom.jobs.report import row_key, runs_of
from greenroom.schema.errors import InvalidInput
from greenroom.stores.protocol import Store

CONFIDENCE = 0.95


@dataclass(frozen=True, slots=True)
class ScoreDifference:
    """One score in two jobs, over the `rows` that have it in both. `difference` is b's mean less a's.

    `interval` is its 95% confidence interval, by the paired t test. That and `stderr` are None for a single row.
    `higher` and `lower` count the rows that b scores above and below a, and `unpaired` those that only one has scored.
    """

    mean_a: float
    mean_b: float
    difference: float
    stderr: float | None
    interval: tuple[float, float] | None
    rows: int
    higher: int
    lower: int
    unpaired: int

    @classmethod
    def of(cls, pairs: Sequence[tuple[float, float]], unpaired: int = 0) -> "ScoreDifference":
        changes = [change(a, b) for a, b in pairs]
        mean, rows, stderr, interval = statistics.fmean(changes), len(pairs), None, None
        if rows > 1:
            stderr = statistics.stdev(changes) / math.sqrt(rows)
            margin = critical_t(rows - 1) * stderr
            interval = mean - margin, mean + margin
        mean_a, mean_b = map(statistics.fmean, zip(*pairs, strict=True))
        higher, lower = sum(each > 0 for each in changes), sum(each < 0 for each in changes)
        return cls(mean_a, mean_b, mean, stderr, interval, rows, higher, lower, unpaired)


@dataclass(frozen=True, slots=True)
class ComparedRow:
    """One row's mean of each score over its scored samples, in each job. It is empty where a job has none."""

    key: str
    a: dict[str, float]
    b: dict[str, float]


@dataclass(frozen=True, slots=True)
class Comparison:
    """Jobs `a` and `b`, matched by their rows' keys. `rows` has every row that either has run."""

    a: str
    b: str
    scores: dict[str, ScoreDifference]
    rows: list[ComparedRow]


def change(a: float, b: float) -> float:
    """The means of equal scores may differ by rounding, if one job has more samples."""
    return 0.0 if math.isclose(a, b, rel_tol=1e-14) else b - a


async def comparison_of(store: Store, tenant: str, a: str, b: str) -> Comparison:
    first, second = await _row_means(store, tenant, a), await _row_means(store, tenant, b)
    rows = [ComparedRow(key, first.get(key, {}), second.get(key, {})) for key in first | second]
    scores = {}
    for name in sorted({name for row in rows for name in row.a if name in row.b}):
        pairs = [(row.a[name], row.b[name]) for row in rows if name in row.a and name in row.b]
        scores[name] = ScoreDifference.of(pairs, sum((name in row.a) != (name in row.b) for row in rows))
    if not scores:
        raise InvalidInput(
            f"No row has a score of the same name in both {a} and {b}. Score both jobs, on rows with the same keys."
        )
    return Comparison(a, b, scores, rows)


async def _row_means(store: Store, tenant: str, job_id: str) -> dict[str, dict[str, float]]:
    values: dict[str, dict[str, list[float]]] = {}
    for run in await runs_of(store, tenant, job_id):
        row = values.setdefault(row_key(job_id, run.row.run_id), {})
        for name, value in run.scores.items():
            row.setdefault(name, []).append(value)
    return {key: {name: statistics.fmean(each) for name, each in row.items()} for key, row in values.items()}


def critical_t(freedom: int) -> float:
    """The bound within which Student's t falls with the chance CONFIDENCE. The standard library has only the normal.

    With t = sqrt(freedom) * tan(angle), the density of the angle is a power of its cosine, whose integral has a
    recurrence. That is concave, so Newton's method climbs to the answer from the normal's bound, which is lower.
    """
    angle = math.atan(statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2) / math.sqrt(freedom))
    for _ in range(50):
        sine, cosine = math.sin(angle), math.cos(angle)
        # The integrals of the cosine to some power: up to the angle, and up to a right angle.
        part, whole = (angle, math.pi / 2) if freedom % 2 else (sine, 1.0)
        for power in range(3 - freedom % 2, freedom, 2):
            part = (cosine ** (power - 1) * sine + (power - 1) * part) / power
            whole *= (power - 1) / power
        step = (CONFIDENCE * whole - part) / cosine ** (freedom - 1)
        angle += step
        if abs(step) < 1e-10 * angle:
            break
    return math.sqrt(freedom) * math.tan(angle)
