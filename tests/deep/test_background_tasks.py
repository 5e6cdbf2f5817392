"""A DeepAgent's tasks that go on in the background."""

import asyncio

from pydantic import BaseModel

from greenroom import Agent, Approve, Context, DeepAgent, Runner, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until


def start(request, agent="helper"):
    return call("task", agent=agent, request=request, background=True)


def heard(messages):
    """The endings that the lead has been told, in order."""
    return [part for each in messages[1:] if each.role == "user" for part in each.text.split("\n\n")[1:]]


def lead_of(helper, *replies, **options):
    """After its replies, it answers with all that it has heard."""

    def script(messages):
        turn = sum(each.role == "assistant" for each in messages)
        return replies[turn] if turn < len(replies) else " | ".join(sorted(heard(messages)))

    return DeepAgent("lead", ScriptedModel(script), subagents=[helper], **options)


@tool(approval=True)
def buy() -> str:
    """Buy."""
    return "bought"


@tool
async def hold(ctx: Context) -> str:
    """Wait."""
    return await ctx.receive("go", str)


BUYER = Agent("helper", ScriptedModel(call_then_report(call("buy"))), tools=[buy])
ECHO = Agent("helper", ScriptedModel(lambda messages: "+".join(each.text for each in messages)))


async def test_a_lead_cannot_finish_before_it_has_heard_of_each_task_once(runner_for):
    async with runner_for(lead_of(BUYER, [start("a"), start("b")], "Too early.")) as runner:
        first, second = (await runner.run("Go.", run_id="r", session="s")).interrupts
        assert (await runner.resume("r", {second.id: Approve()})).interrupts == (first,)
        result = await runner.resume("r", {first.id: Approve()})
        assert result.output == "Task helper-1.1 completed:\nbought | Task helper-1.2 completed:\nbought"
        assert len(heard(await runner.history("s"))) == 2
        assert result.usage_by_agent["helper"].model_calls == 4


async def test_a_typed_answer_is_held_back_too(store):
    class Verdict(BaseModel):
        told: int

    def script(messages):
        return call("final_answer", told=len(heard(messages))) if len(messages) > 2 else start("a")

    lead = DeepAgent("lead", ScriptedModel(script), subagents=[BUYER], output_type=Verdict)
    async with Runner(lead, store=store, host="local") as runner:
        (asked,) = (await runner.run("Go.", run_id="r")).interrupts
        assert (await runner.resume("r", {asked.id: Approve()})).output == Verdict(told=1)


async def test_an_approval_is_in_the_inbox_and_is_answered_while_the_lead_works(store):
    release, told = asyncio.Event(), []

    @tool
    async def think() -> str:
        """Think."""
        await release.wait()
        return "thought"

    lead = lead_of(BUYER, start("a"), call("think"), call("task_list"), tools=[think])
    async with Runner(lead, store=store, host="local", on_interrupt=told.append) as runner:
        run = runner.run("Go.", run_id="r")
        (asked,) = await until(runner.interrupts)
        await until(lambda: told)
        await runner.answer("r", {asked.id: Approve()})
        async for event in runner.attach("r"):
            if event.type == "child" and event.status == "completed":
                break
        summary = await runner.summary("r")
        assert (summary.status, summary.usage.model_calls >= 3) == ("running", True)
        release.set()
        await run
        *earlier, _, listing, _ = await runner.messages("r")
        assert heard(earlier) == ["Task helper-1.1 completed:\nbought"]
        assert (listing.tool_results[0].text, [each.id for each in told]) == ("helper-1.1: completed", [asked.id])


async def test_a_task_is_continued_with_what_it_knew(store):
    replies = [
        start("a"),
        call("task_wait", tasks=["helper-1.1"], first=True),
        [call("task_message", task="helper-1.1", message="late"), call("task_cancel", task="nobody")],
        call("task_continue", task="helper-1.1", request="b"),
    ]
    async with Runner(lead_of(ECHO, *replies), store=store, host="local") as runner:
        result = await runner.run("Go.", run_id="r")
        assert result.output == "Task helper-1.1 completed:\na | Task helper-4.1 completed:\na+a+b"
        errors = [each.text for m in await runner.messages("r") for each in m.tool_results if each.is_error]
        assert ["task_continue" in errors[0], "helper-1.1" in errors[1]] == [True, True]


async def test_a_cancelled_or_failed_task_is_accounted_for(store):
    model = ScriptedModel(lambda messages: call("hold") if messages[0].text == "slow" else 1 / 0)
    lead = lead_of(
        Agent("helper", model, tools=[hold]), [start("slow"), start("bad")], call("task_cancel", task="helper-1.1")
    )
    async with Runner(lead, store=store, host="local") as runner:
        result = await runner.run("Go.")
    assert result.output.startswith("Task helper-1.1 cancelled:\nYou cancelled it. | Task helper-1.2 failed:")
    assert result.cancelled_children == ()


async def test_without_a_runner_the_model_is_told_that_it_needs_one():
    lead = DeepAgent("lead", ScriptedModel(call_then_report(start("a"))), subagents=[ECHO])
    assert "Runner" in await lead.invoke("Go.")
