"""What keeps a DeepAgent going when it is left alone."""

import re
from datetime import timedelta
from itertools import count, pairwise

import pytest

from greenroom import Agent, ClearResults, DeepAgent, DefinitionError, Limits, Price, Summarize
from greenroom.testing import Clock, ScriptedModel, call
from support import last_results

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


def fetch(page: int) -> str:
    return f"page {page} " + "x" * 2000


def is_summary(messages):
    return messages[0].text.startswith("You write the notes")


async def test_old_results_are_cleared_in_batches_and_can_be_read_back(runner_for):
    requests = []

    def script(messages):
        assert not is_summary(messages)
        requests.append([(each.text, [result.text for result in each.tool_results]) for each in messages])
        if len(requests) <= 40:
            return call("fetch", page=len(requests))
        if len(requests) == 41:
            return call("read_file", path=re.search(r"results/\w+\.txt", messages[3].tool_results[0].text)[0])
        return last_results(messages)

    async with runner_for(DeepAgent("lead", ScriptedModel(script), tools=[fetch], context_tokens=16_000)) as runner:
        result = await runner.run("go", session="s")
        assert result.output == f"1\t{fetch(1)}"
        assert "Cleared" in (await runner.messages(result.run_id))[2].tool_results[0].text
    assert 1 <= sum(later[: len(earlier)] != earlier for earlier, later in pairwise(requests)) <= 5


async def test_the_latest_plan_outlasts_every_summary(runner_for):
    turns, summaries = count(), []

    def script(messages):
        if is_summary(messages):
            summaries.append(messages)
            return "Notes."
        if (turn := next(turns)) < 3:
            return call("write_todos", todos=[{"text": ("draft", "PLAN", "")[turn]}])
        assert "PLAN" in str(messages)
        return ["y" * 2000, call("fetch", page=turn)] if turn < 20 else "done"

    async with runner_for(DeepAgent("lead", ScriptedModel(script), tools=[fetch], context_tokens=6000)) as runner:
        assert (await runner.run("go")).output == "done"
    assert len(summaries) > 1


@pytest.mark.parametrize(("pages", "told_after"), [([1], 3), ([1, 2], 6), ([1, 1, 2], 9), (range(12), 12)])
async def test_a_loop_is_pointed_out(host, pages, told_after):
    def script(messages):
        made = sum(each.role == "tool" for each in messages)
        if "same calls to fetch" in messages[-1].text or made == 12:
            return str(made)
        return call("fetch", page=pages[made % len(pages)])

    assert await DeepAgent("lead", ScriptedModel(script), tools=[fetch]).invoke("go") == str(told_after)


@pytest.mark.parametrize(
    "limits", [None, Limits(model_calls=5), Limits(tool_calls=3), Limits(tokens=20_000), Limits(cost=0.05)]
)
async def test_near_a_limit_it_gives_its_best_answer(runner_for, limits):
    def script(messages):
        return "so far" if "best answer" in messages[-1].text else call("fetch", page=len(messages))

    model = ScriptedModel(script, price=Price(input=3, output=15))
    lead = DeepAgent("lead", model, tools=[fetch], max_iterations=1000 if limits else 5)
    async with runner_for(lead) as runner:
        run = runner.run("go", limits=limits)
        assert [event.data async for event in run if event.type == "custom"] == [{"wrap_up": "lead"}]
        assert ((await run).output, (await run).usage.tool_calls >= 2) == ("so far", True)
        assert [each.text for each in await runner.messages(run.id) if each.role == "user"] == ["go"]


@pytest.mark.parametrize(("hours", "told_after"), [([1] * 12, 9), ([3, *[1] * 9], 3)])
async def test_near_its_deadline_it_gives_its_best_answer(runner_for, hours, told_after):
    def script(messages):
        made = sum(each.role == "tool" for each in messages)
        return str(made) if "best answer" in messages[-1].text else call("work", hours=hours[made])

    def work(hours: int) -> None:
        clock.advance(timedelta(hours=hours))

    with Clock() as clock:
        async with runner_for(DeepAgent("lead", ScriptedModel(script), tools=[work])) as runner:
            assert (await runner.run("go", deadline=timedelta(hours=10.5))).output == str(told_after)


def test_results_that_could_not_be_read_back_are_refused(host):
    with pytest.raises(DefinitionError, match="ClearResults leaves files"):
        Agent("a", ScriptedModel("ok"), middleware=[ClearResults(), Summarize()])
