"""Samples, scores and reports, and the refusal to mix two programs."""

import random
from collections import deque
from contextlib import nullcontext
from datetime import date, timedelta
from enum import Enum
from functools import cache
from itertools import combinations
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from uuid import UUID

import numpy
import pandas
import polars
import pyarrow
import pytest

from greenroom import Agent, Chain, ChatTemplate, Conflict, Context, InvalidInput, JobHalted, Limits, Runner, tool
from greenroom.jobs.report import ScoreSummary
from greenroom.testing import ScriptedModel, call
from support import call_then_report

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)
# The outcome of each of a task's four samples.
TASKS = [
    {"id": "a", "topic": "sums", "input": "yyyy"},
    {"id": "b", "topic": "sums", "input": "ynyn"},
    {"id": "c", "topic": "proofs", "input": "nnny"},
    {"id": "d", "topic": "proofs", "input": "nnnn"},
]
BY_ID = {"key": lambda row: row["id"], "to_input": lambda row: row["input"]}


def solver(effects):
    def solve(task: str, ctx: Context) -> str:
        effects.add("solved")
        if task[ctx.sample] == "!":
            raise ValueError("No idea.")
        return task[ctx.sample]

    return Chain(str, str).then(solve).compile()


def passed(row, result):
    return {"y": True, "n": False}[result.output]


async def items(job):
    return [item async for item in job]


async def test_a_report_worked_out_by_hand(runner_for, effects):
    async with runner_for(solver(effects)) as runner:
        found = await items(runner.map(TASKS, job_id="j", samples=4, score=passed, **BY_ID))
        report = await runner.report("j", by="topic")
        with pytest.raises(InvalidInput, match="topic"):
            await runner.report("j", by="subject")

    assert sorted((item.sample, item.scores["score"]) for item in found if item.key == "b") == [*enumerate([1, 0] * 2)]
    score = report.scores["score"]
    # The rows' means are 1, 1/2, 1/4 and 0, whose squared deviations from 7/16 add up to 35/64.
    assert (score.mean, score.stderr) == pytest.approx((7 / 16, (35 / 64 / 3 / 4) ** 0.5))
    assert score.pass_at == pytest.approx({1: 7 / 16, 2: (1 + 5 / 6 + 1 / 2) / 4, 3: (2 + 3 / 4) / 4, 4: 3 / 4})
    assert score.pass_all == pytest.approx({1: 7 / 16, 2: (1 + 1 / 6) / 4, 3: 1 / 4, 4: 1 / 4})
    assert {name: group.scores["score"].mean for name, group in report.groups.items()} == {
        "sums": 3 / 4,
        "proofs": 1 / 8,
    }


@pytest.mark.parametrize("seed", range(10))
def test_statistics_equal_enumeration_and_the_sandwich_estimator(seed, host):
    chance = random.Random(seed)
    ragged = [[chance.randint(0, 1) for _ in range(chance.randint(1, 6))] for _ in range(8)]
    found = ScoreSummary.of(ragged)
    for k in range(1, max(map(len, ragged)) + 1):
        for rule, figures in (any, found.pass_at), (all, found.pass_all):
            shares = [numpy.mean([*map(rule, combinations(row, k))]) for row in ragged if len(row) >= k]
            assert figures[k] == pytest.approx(numpy.mean(shares))
    even = numpy.random.default_rng(seed).normal(size=(7, 3))
    variance = ((even - even.mean()).sum(axis=1) ** 2).sum() / even.size**2 * 7 / 6
    found = ScoreSummary.of(even.tolist())
    assert (found.stderr, found.pass_at) == (pytest.approx(variance**0.5), {})


async def test_failed_refused_and_unscored_samples_are_counted_apart(runner_for, effects):
    rows = [{"id": "a", "input": "y!"}, {"id": "b", "input": "?y"}, {"id": "c"}]
    async with runner_for(solver(effects)) as runner:
        found = await items(runner.map(rows, job_id="j", samples=2, score=passed, **BY_ID))
        report = await runner.report("j")
        for bad in float("nan"), "yes", None, {}:
            job = runner.map(["y"], job_id="k", score=lambda row, result, given=(bad,): given[0])
            assert "Return a" in (await items(job))[0].score_error.message

    assert (len(found), report.scored, report.unscored, report.failed) == (6, 2, 1, 3)
    assert report.scores["score"].mean == 1
    assert [(item.key, item.sample) for item in found if item.score_error] == [("b", 0)]


async def test_only_what_changed_is_paid_for_again(runner_for, effects):
    def judged(instruction):
        model = ScriptedModel(lambda seen: effects.add("judged") or str(int(seen[0].text == "Be kind.")))
        judge = Agent("judge", model, instruction=instruction)

        async def score(row, result):
            return {"grade": int(await judge.invoke(result.output))}

        return score

    async with runner_for(solver(effects)) as runner:

        async def grade(instruction, rows=TASKS, **options):
            await items(runner.map(rows, job_id="j", score=judged(instruction), **BY_ID, **options))
            mean = (await runner.report("j")).scores["grade"].mean
            return mean, effects.count("solved"), effects.count("judged")

        assert await grade("Be kind.", limit=1) == (1, 1, 1)
        assert await grade("Be kind.", samples=2) == (1, 8, 8)
        assert await grade("Be kind.", samples=2) == (1, 8, 8)
        assert await grade("Be harsh.", limit=1) == (0, 8, 9)
        assert await grade("Be harsh.", samples=2) == (0, 8, 16)
        assert await grade("Be kind.", samples=2) == (1, 8, 16)
        assert await grade("Be kind.", [TASKS[0] | {"topic": "other"}, *TASKS[1:]], samples=2) == (1, 8, 18)
        assert (await runner.report("j")).scoring_usage.model_calls == 18


async def test_a_changed_answer_key_scores_again(runner_for, effects):
    async with runner_for(solver(effects)) as runner:
        for expected, score in ("y", 1), ("n", 0):
            job = runner.map(
                ["y"], job_id="j", score=lambda row, result, key={"y": expected}: result.output == key[row]
            )
            assert (await items(job))[0].scores == {"score": score}


Level = Enum("Level", ["LOW", "HIGH"])
# Each makes different data from 1 and from 2.
HOLDERS = {
    "date": lambda n: date(2030, 1, n),
    "duration": timedelta,
    "enum": Level,
    "uuid": lambda n: UUID(int=n),
    "path": lambda n: Path(f"key{n}.json"),
    "range": range,
    "gap": lambda n: [None, "x"] if n == 1 else ["x", None],
    "pairs": lambda n: {("a", n), ("b", 0)},
    "deque": lambda n: deque([n]),
    "namespace": lambda n: SimpleNamespace(least=n),
    "proxy": lambda n: MappingProxyType({"a": n}),
    "cached helper": lambda n: cache(lambda: n),
    "array": lambda n: numpy.array([n]),
    "objects": lambda n: numpy.array([[n], None], dtype=object),
    "series": lambda n: pandas.Series(["x"], index=[n]),
    "pandas": lambda n: pandas.DataFrame({"answer": [n]}),
    "polars": lambda n: polars.DataFrame({"answer": [n]}),
    "arrow": lambda n: pyarrow.table({"answer": [n]}),
}


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
async def test_a_score_lasts_as_long_as_the_data_that_its_function_names(runner_for, effects, holder):
    async with runner_for(solver(effects)) as runner:
        for number, scored in (1, 1), (1, 1), (2, 2):
            data = holder(number)
            await items(runner.map(["y"], job_id="j", score=lambda row, result, data=data: effects.add("scored") or 1))
            assert effects.count("scored") == scored


async def test_a_scorer_cannot_change_what_another_sample_or_the_output_holds(runner_for):
    def rows():
        row = {"id": "", "cases": [{"left": []}]}
        for row["id"] in "ab":
            row["cases"][0]["left"][:] = [row["id"]]
            yield row

    def score(row, result):
        return row["cases"][0]["left"].pop() == result.output["said"].pop()

    def echo(text: str) -> dict:
        return {"said": [text]}

    async with runner_for(Chain(str, dict).then(echo).compile()) as runner:
        found = await items(runner.map(rows(), job_id="j", samples=2, score=score, template="{id}"))
    assert [item.scores for item in found] == [{"score": 1}] * 4
    assert sorted(item.result.output["said"] for item in found) == [["a"], ["a"], ["b"], ["b"]]


async def test_an_old_scorers_errors_go_with_its_scores(runner_for, effects):
    async with runner_for(solver(effects)) as runner:
        await items(runner.map(["y", "n"], job_id="j", score=lambda row, result: 1 / 0))
        await items(runner.map(["y", "n"], job_id="j", score=passed, limit=1))
        assert [item.score_error for item in await items(runner.job_items("j"))] == [None, None]


async def test_scoring_runs_are_pruned_with_their_job_and_never_join_another(runner_for, effects):
    async with runner_for(solver(effects)) as runner:
        await items(runner.map(["y"], job_id="a", score=passed))
        await items(runner.map(["y"], job_id="b.scores"))
        await items(runner.map(["y"], job_id="b"))
        for job_id in "a.scores", "b":
            with pytest.raises(Conflict, match="scoring runs"):
                await items(runner.map(["y"], job_id=job_id, score=passed))
        assert [await runner.prune(timedelta(), job=job_id) for job_id in "ab"] == [2, 1]
        assert [job.job_id for job in await runner.jobs()] == ["b.scores"]


async def test_scores_are_kept_replaced_and_pruned_on_postgres(postgres_url, effects, host):
    async with Runner(solver(effects), store=postgres_url, host=host) as runner:
        for score, mean in (passed, 3 / 4), (lambda row, result: 0.25, 1 / 4):
            await items(runner.map(TASKS, job_id="j", samples=4, score=score, **BY_ID))
            assert (await runner.report("j", by="topic")).groups["sums"].scores["score"].mean == mean
        assert await runner.prune(timedelta()) == 3 * 16


def clerk(instruction="Sort.", name="small", description="Look.", output_type=str, called=False):
    model = ScriptedModel(lambda _: "Done.")
    model.name = name
    look = tool(lambda: "Seen.", name="look", description=description)
    agent = Agent("clerk", model, instruction=instruction, tools=[look], output_type=output_type)

    async def ask(text: str) -> str:
        return str(await agent.invoke(text))

    return Chain(str, str).then(ask).compile() if called else agent


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize(
    "change",
    [{"instruction": "File."}, {"instruction": lambda ctx: "Sort."}, {"name": "large"}, {"description": "See."}],
)
async def test_a_changed_program_is_refused(runner_for, change, called):
    async def reused(root, **options):
        async with runner_for(root) as runner:
            await items(job := runner.map(["Go"], job_id="j", **options))
            return job.progress.reused

    assert [await reused(clerk(called=called)) for _ in range(2)] == [0, 1]
    with pytest.raises(Conflict, match="--continue-changed"):
        await reused(clerk(called=called, **change))
    assert await reused(clerk(called=called, **change), continue_changed=True) == 1
    assert await reused(clerk(called=called, **change)) == 1


@pytest.mark.parametrize("calls", [0, 1])
async def test_a_changed_program_is_refused_once_any_row_has_a_reply(runner_for, calls):
    def agent(instruction):
        look = tool(lambda: "Seen.", name="look")
        return Agent("clerk", ScriptedModel(call_then_report(call("look"))), instruction=instruction, tools=[look])

    async with runner_for(agent("Sort.")) as runner:
        with pytest.raises(JobHalted):
            await items(runner.map(["Go"], job_id="j", budget=Limits(model_calls=calls)))
    async with runner_for(agent("File.")) as runner:
        with pytest.raises(Conflict, match="mix two programs") if calls else nullcontext():
            await items(runner.map(["Go"], job_id="j"))


async def test_a_changed_prompt_is_refused_once_a_row_has_been_given_the_old_one(runner_for):
    def chain(prompt):
        return Chain(dict).then(ChatTemplate(("user", prompt))).then(ScriptedModel("Done.")).compile()

    async with runner_for(chain("Sort {{ thing }}.")) as runner:
        with pytest.raises(JobHalted):
            await items(runner.map([{"thing": "mail"}], job_id="j", budget=Limits(model_calls=0)))
    async with runner_for(chain("File {{ thing }}.")) as runner:
        with pytest.raises(Conflict, match="mix two programs"):
            await items(runner.map([{"thing": "mail"}], job_id="j"))


async def test_long_values_that_begin_alike_are_different_groups(runner_for, effects):
    tasks = [task | {"topic": "x" * 200 + task["topic"]} for task in TASKS]
    async with runner_for(solver(effects)) as runner:
        await items(runner.map(tasks, job_id="j", samples=4, score=passed, **BY_ID))
        groups = (await runner.report("j", by="topic")).groups
    assert sorted(group.scores["score"].mean for group in groups.values()) == [1 / 8, 3 / 4]
