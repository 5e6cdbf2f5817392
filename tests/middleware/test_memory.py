import asyncio
import json
from datetime import timedelta

import pytest

from greenroom import Agent, Approve, Memory, NeedsRunner, Runner, tool
from greenroom.testing import ScriptedModel, call, check_crashes
from support import last_results


def script(messages):
    if messages[-1].role == "tool":
        return last_results(messages)
    calls = json.loads(messages[-1].text)
    return [call(name, **arguments) for name, arguments in calls] or messages[0].text


def adding(*texts, name="likes"):
    return json.dumps([["add_memory", {"name": name, "text": text}] for text in texts])


def agent(**options):
    return Agent("a", ScriptedModel(script), middleware=[Memory(**options)])


async def test_notes_outlast_sessions_and_stay_with_their_tenant_and_scope(runner_for):
    async with runner_for(agent(scope=lambda ctx: ctx.values.get("user"))) as runner:
        await runner.run(adding("Green tea"), session="s", values={"user": "ana"})
        await runner.prune(timedelta())
        assert "Green tea" in (await runner.run("[]", values={"user": "ana"})).output
        assert "no notes" in (await runner.run("[]", values={"user": "bo"})).output
        assert "no notes" in (await runner.run("[]", values={"user": "ana"}, tenant="other")).output
        assert "The scope of Memory" in (await runner.run("[]")).error.message
        assert await runner.memory("ana") == {"likes": "Green tea"}
        await runner.clear_memory("ana")
        assert await runner.memory("ana") == {}


async def test_runs_of_two_runners_lose_no_change_and_keep_to_the_limits(location):
    async with Runner(agent(), host="local", store=location) as a, Runner(agent(), host="local", store=location) as b:
        await asyncio.gather(*((a, b)[n % 2].run(adding(f"{n}x", f"{n}y")) for n in range(6)))
        assert sorted((await a.memory("a"))["likes"].split()) == [f"{n}{end}" for n in range(6) for end in "xy"]
        racing = await asyncio.gather(*(each.run(adding("z" * 5000, name="long")) for each in (a, b)))
        assert sorted("at most 8,000" in each.output for each in racing) == [False, True]
        await a.run(json.dumps([["edit_memory", {"name": "long", "old": "z" * 5000, "new": ""}]]))
        assert list(await a.memory("a")) == ["likes"]


async def test_a_resumed_run_keeps_the_notes_that_it_began_with(store):
    @tool(approval=True)
    def wait() -> str:
        return ""

    model = ScriptedModel(lambda messages: messages[0].text if messages[-1].role == "tool" else script(messages))
    async with Runner(Agent("a", model, tools=[wait], middleware=[Memory()]), host="local", store=store) as runner:
        paused = await runner.run('[["wait", {}]]')
        await runner.run(adding("Green tea"))
        assert "no notes" in (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output


@pytest.mark.slow
async def test_no_crash_makes_a_change_twice():
    steps = [call("add_memory", name="n", text="a"), call("read_memory", name="n")]
    model = ScriptedModel(lambda said: last_results(said) if len(said) > 4 else steps[len(said) // 2 - 1])
    assert await check_crashes(Agent("a", model, middleware=[Memory()]), "go")


async def test_it_needs_a_store():
    with pytest.raises(NeedsRunner):
        await agent().invoke("[]")
