"""Two jobs side by side, against figures from textbooks and from numerical integration."""

import math

import numpy
import pytest

from greenroom import Chain, Context, InvalidInput, Operations, Runner, RunNotFound
from greenroom.jobs.compare import ScoreDifference

# Student's paired measurements of sleep under two drugs (Biometrika, 1908).
SLEEP = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0], [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


def test_students_own_example():
    found = ScoreDifference.of(list(zip(*SLEEP, strict=True)))
    assert (found.mean_a, found.mean_b, found.difference) == pytest.approx((0.75, 2.33, 1.58))
    assert (found.difference / found.stderr, *found.interval) == pytest.approx((4.0621, 0.7001, 2.4599), abs=1e-4)
    assert (found.rows, found.higher, found.lower) == (10, 9, 0)


@pytest.mark.parametrize("rows", [2, 3, 4, 5, 20, 121, 1000, 25_000])
def test_the_interval_holds_95_percent_of_students_density(rows):
    found, freedom = ScoreDifference.of(numpy.random.default_rng(rows).random((rows, 2)).tolist()), rows - 1
    bound = (found.interval[1] - found.difference) / found.stderr
    scale = math.exp(math.lgamma(rows / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    t = numpy.linspace(-bound, bound, 20_001)
    assert numpy.trapezoid(scale * (1 + t**2 / freedom) ** (-rows / 2), t) == pytest.approx(0.95, abs=1e-7)


def test_one_row_has_no_interval_and_rounding_is_no_change():
    assert ScoreDifference.of([(0.1, math.fsum([0.1] * 3) / 3)]) == ScoreDifference(
        0.1, pytest.approx(0.1), 0, None, None, 1, 0, 0, 0
    )


def solve(task: str, ctx: Context) -> int:
    return int(task[ctx.sample])


async def test_rows_are_paired_by_key_and_those_that_cannot_be_are_counted(store):
    before = {"a": "11", "b": "10", "c": "00", "d": "11", "gone": "11", "broken": "11"}
    after = {"new": "0000", "broken": "!!!!", "d": "111!", "c": "1101", "b": "1111", "a": "1110"}
    async with Runner(Chain(str, int).then(solve).compile(), host="local", store=store) as runner:
        for job_id, rows, samples in ("old:1", before, 2), ("new#2", after, 4):
            options = {"key": str, "to_input": rows.get, "samples": samples, "score": lambda row, result: result.output}
            [item async for item in runner.map(list(rows), job_id=job_id, **options)]
        [item async for item in runner.map(["1"], job_id="unscored")]

    async with Operations(store) as operations:
        found = await operations.compare("old:1", "new#2")
        with pytest.raises(InvalidInput, match="Score both jobs"):
            await operations.compare("old:1", "unscored")
        with pytest.raises(RunNotFound, match="no job 'old:1'"):
            await operations.compare("old:1", "new#2", tenant="other")

    assert {row.key: (row.a.get("score"), row.b.get("score")) for row in found.rows} == {
        "a": (1, 0.75),
        "b": (0.5, 1),
        "c": (0, 0.75),
        "d": (1, 1),
        "gone": (1, None),
        "broken": (1, None),
        "new": (None, 0),
    }
    # The rows change by -1/4, 1/2, 3/4 and 0, whose squared deviations from 1/4 add up to 5/8.
    score, stderr = found.scores["score"], (5 / 8 / 3 / 4) ** 0.5
    assert (score.mean_a, score.mean_b, score.difference, score.stderr) == pytest.approx((5 / 8, 7 / 8, 1 / 4, stderr))
    assert score.interval == pytest.approx((1 / 4 - 3.182446 * stderr, 1 / 4 + 3.182446 * stderr))
    assert (score.rows, score.higher, score.lower, score.unpaired) == (4, 2, 1, 3)
