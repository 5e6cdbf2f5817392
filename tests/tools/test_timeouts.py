"""Async tools with a timeout. Those that only a kill can stop are in faults/test_containment.py."""

import asyncio

import pytest

from greenroom import Agent, Context, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


def calling(function):
    return Agent("lead", ScriptedModel(call_then_report(call(function.name))), tools=[function])


async def test_any_number_of_calls_run_at_once(runner_for):
    everyone = asyncio.Barrier(100)

    @tool(timeout=60)
    async def meet() -> str:
        await everyone.wait()
        return "Met."

    async with runner_for(calling(meet)) as runner:
        results = await asyncio.gather(*(runner.run("Go") for _ in range(everyone.parties)))

    assert {result.output for result in results} == {"Met."}


@pytest.mark.parametrize("reaction", ["passes it on", "raises an error", "returns"])
async def test_a_call_that_was_cut_off_is_put_to_a_person_whatever_it_made_of_that(runner_for, reaction):
    @tool(timeout=0.05)
    async def charge() -> str:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if reaction == "passes it on":
                raise
            if reaction == "raises an error":
                raise ConnectionError("Try again.") from None
        return "It failed, so try again."

    async with runner_for(calling(charge)) as runner:
        assert [each.kind for each in (await runner.run("Go")).interrupts] == ["unknown_outcome"]


async def test_a_retry_asks_before_it_repeats_a_step_that_the_timeout_cut_off(runner_for, effects):
    async def pay():
        effects.add("paid")
        await asyncio.Event().wait()

    @tool(timeout=0.3, idempotent=True)
    async def order(ctx: Context) -> str:
        await ctx.step("pay", pay)

    async with runner_for(calling(order)) as runner:
        await runner.run("Go")

    assert effects.count("paid") <= 1
