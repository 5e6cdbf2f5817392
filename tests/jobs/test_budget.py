"""One budget for a whole job."""

import asyncio
from contextlib import AsyncExitStack
from decimal import Decimal
from random import Random

import pytest

from greenroom import Agent, JobHalted, Limits, Price, Runner, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until


def runner_of(root, location, **options):
    return Runner(root, store=location, host="local", drain=0, **options)


def clerk(effects):
    """A row makes two model calls and one tool call."""
    script = call_then_report(call("look"))
    model = ScriptedModel(lambda messages: effects.add("model_calls") or script(messages))
    return Agent("clerk", model, tools=[tool(lambda: effects.add("tool_calls") or "Seen.", name="look")])


async def items(job):
    return [item async for item in job]


@pytest.mark.parametrize("seed", range(3))
async def test_workers_together_use_all_of_a_budget_and_no_more(location, effects, seed):
    chance, root = Random(seed), clerk(effects)
    name, bound = ["model_calls", "tool_calls"][seed % 2], chance.randint(3, 15)
    async with AsyncExitStack() as stack:
        for _ in range(3):
            runner = await stack.enter_async_context(runner_of(root, location, max_runs=chance.randint(1, 5)))
            await stack.enter_async_context(runner.working())

        async def reaches(state):
            return (job := await runner.job("j")).state == state and job

        await runner.map(["Go"] * 20, job_id="j", budget=Limits(**{name: bound})).detach()
        assert f"budget of {bound} " in (await until(lambda: reaches("halted"))).reason
        assert effects.count(name) == bound
        await runner.map(["Go"] * 20, job_id="j", budget=Limits(model_calls=40, tool_calls=20)).detach()
        assert (await until(lambda: reaches("finished"))).counts == {"completed": 20}
    assert (effects.count("model_calls"), effects.count("tool_calls")) == (40, 20)


async def test_a_call_waits_for_what_others_give_back(store):
    """Each call reserves a dollar for its reply and uses little of it, so only one fits at a time."""
    at_work = []

    async def reply(_):
        at_work.append(None)
        await asyncio.sleep(0)
        return f"{len(at_work)}{at_work.pop() or ''}"

    model = ScriptedModel(reply)
    model.price, model.max_tokens = Price(input=0, output=1000), 1000
    async with runner_of(Agent("a", model), store) as runner:
        found = await items(runner.map(["Go"] * 8, job_id="j", budget=Limits(cost=1.5)))
        assert [item.result.output for item in found] == ["1"] * 8
        assert 0 < (await runner.report("j")).usage.cost < Decimal("0.5")


async def test_earlier_work_and_scoring_count(store, effects):
    judge = Agent("judge", ScriptedModel(lambda _: effects.add("model_calls") or "1"))

    async def score(row, result):
        return int(await judge.invoke(result.output))

    async with runner_of(clerk(effects), store) as runner:
        await items(runner.map(["Go"] * 3, job_id="j"))
        with pytest.raises(JobHalted, match="budget of 8 model calls"):
            await items(runner.map(["Go"] * 3, job_id="j", score=score, budget=Limits(model_calls=8)))
        assert effects.count("model_calls") == 8
        await items(runner.map(["Go"] * 3, job_id="j", score=score, budget=Limits(model_calls=9)))
        assert ((await runner.report("j")).scored, effects.count("model_calls")) == (3, 9)


async def test_a_call_that_was_cut_off_stays_charged(store, effects):
    async def reply(_):
        effects.add("asked")
        await effects.wait_for("release")
        return "Done."

    root, budget = Agent("a", ScriptedModel(reply)), Limits(model_calls=1)
    async with runner_of(root, store) as first, first.working():
        await first.map(["Go"], job_id="j", budget=budget).detach()
        await effects.wait_for("asked")
    effects.add("release")
    async with runner_of(root, store) as second:
        with pytest.raises(JobHalted, match="budget"):
            await items(second.map(["Go"], job_id="j", budget=budget))
    assert effects.count("asked") == 1


async def test_a_model_with_no_price_is_not_called(store, effects):
    async with runner_of(clerk(effects), store) as runner:
        with pytest.raises(JobHalted, match="price="):
            await items(runner.map(["Go"] * 3, job_id="j", budget=Limits(cost=1)))
    assert effects.all() == []
