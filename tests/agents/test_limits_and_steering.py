"""A budget over the whole tree, and messages sent to a run in progress."""

import asyncio

import pytest
from scenes import local_only

from greenroom import (
    Agent,
    Approve,
    BaseAgent,
    Conflict,
    Context,
    LimitReached,
    Limits,
    Message,
    Middleware,
    ModelError,
    OpenAIChat,
    OpenAIResponses,
    tool,
)
from greenroom.testing import ScriptedModel, ScriptedServer, call
from support import call_then_report, until


async def test_parallel_children_share_one_budget_and_a_higher_one_finishes_the_work(runner_for, effects):
    async def study(messages):
        effects.add(messages[0].text)
        return f"Read {messages[0].text}."

    reader = Agent("reader", ScriptedModel(study))
    model = ScriptedModel(call_then_report(*(call("reader", request=str(number)) for number in range(8))))
    async with runner_for(Agent("lead", model, tools=[reader.as_tool()])) as runner:
        stopped = await runner.run("Go", limits=Limits(model_calls=4))
        assert (stopped.usage.model_calls, len(effects.all())) == (4, 3)
        with pytest.raises(LimitReached, match="4 model calls"):
            _ = stopped.output
        so_far = (await runner.messages(stopped.run_id))[-1].tool_results
        assert sum(not result.is_error for result in so_far) == 3

        assert (await runner.resume(stopped.run_id)).usage == stopped.usage
        finished = await runner.resume(stopped.run_id, limits=Limits(model_calls=10))

    assert finished.output == " | ".join(f"Read {number}." for number in range(8))
    assert sorted(effects.all()) == [str(number) for number in range(8)]
    assert {name: usage.model_calls for name, usage in finished.usage_by_agent.items()} == {"lead": 2, "reader": 8}


@local_only
async def test_a_call_that_the_budget_refuses_is_not_entered_and_is_no_unknown_outcome(runner_for, effects):
    def pay(order: int) -> str:
        effects.add(order)
        return "Paid."

    model = ScriptedModel(call_then_report(*(call("pay", order=order) for order in range(5))))
    async with runner_for(Agent("lead", model, tools=[pay])) as runner:
        stopped = await runner.run("Go", limits=Limits(tool_calls=2))
        assert (stopped.error.code, len(effects.all())) == ("limit", 2)
        assert (await runner.resume(stopped.run_id, limits=Limits())).status == "completed"

    assert sorted(effects.all()) == list("01234")


@local_only
async def test_a_step_beside_the_call_that_meets_a_limit_gets_to_finish(runner_for, effects):
    adviser = ScriptedModel(lambda _: "Advised.")

    class Buyer(BaseAgent):
        async def run(self, messages, ctx):
            async def pay() -> str:
                effects.add("paying")
                await effects.wait_for("asked")
                return "Paid."

            async def consult() -> str:
                await effects.wait_for("paying")
                try:
                    return (await adviser.generate(messages)).text
                finally:
                    effects.add("asked")

            return " ".join(await asyncio.gather(ctx.step("pay", pay), consult()))

    async with runner_for(Buyer("buyer")) as runner:
        stopped = await runner.run("Go", limits=Limits(model_calls=0))
        assert stopped.error.code == "limit"
        assert (await runner.resume(stopped.run_id, limits=Limits())).output == "Paid. Advised."
    assert effects.count("paying") == 1


@local_only
async def test_tokens_are_reserved_before_a_call_and_a_tools_own_calls_count(runner_for, effects):
    summariser = ScriptedModel(lambda messages: effects.add("summarised") or "Short.")

    @tool(idempotent=True)
    async def summarise(ctx: Context) -> str:
        summary = await summariser.generate([Message.user("word " * 4000)])
        return f"{summary.text} {await ctx.ask('Good?')}"

    async with runner_for(
        Agent("lead", ScriptedModel(call_then_report(call("summarise"))), tools=[summarise])
    ) as runner:
        stopped = await runner.run("Go", limits=Limits(tokens=1000))
        assert (stopped.error.code, effects.all()) == ("limit", [])
        paused = await runner.resume(stopped.run_id, limits=Limits(tokens=10_000))
        finished = await runner.resume(paused.run_id, {paused.interrupts[0].id: "Yes."})

    assert (finished.output, finished.usage.model_calls, effects.all()) == ("Short. Yes.", 3, ["summarised"])


def heard(messages):
    return " / ".join(message.text for message in messages if message.role == "user")


async def test_steering_is_read_at_the_next_model_call_even_if_the_agent_was_about_to_finish(runner_for, effects):
    async def reply(messages):
        effects.add(heard(messages))
        if heard(messages) == "Plan a trip":
            await effects.wait_for("steered")
        return heard(messages)

    async with runner_for(Agent("lead", ScriptedModel(reply))) as runner:
        run = runner.run("Plan a trip", session="s")
        await effects.wait_for("Plan a trip")
        steered = await runner.steer("s", "By train")
        effects.add("steered")

        assert [each.output for each in await asyncio.gather(run, steered)] == ["Plan a trip / By train"] * 2
        assert [each.role for each in await runner.history("s")] == ["user", "assistant"] * 2
        with pytest.raises(Conflict, match="no run in progress"):
            await runner.steer("s", "Too late")

    assert effects.count("Plan a trip") == 1


@local_only
async def test_steering_sent_to_a_paused_run_follows_its_tool_results_once(runner_for):
    @tool(approval=True)
    def book() -> str:
        return "Booked."

    def reply(messages):
        return heard(messages) if sum(each.role == "tool" for each in messages) == 2 else call("book")

    async with runner_for(Agent("lead", ScriptedModel(reply), tools=[book])) as runner:
        result = await runner.run("Book two", session="s")
        assert (await (await runner.steer("s", "Window seats"))).interrupts == result.interrupts
        while result.interrupts:
            result = await runner.resume(result.run_id, {result.interrupts[0].id: Approve()})

        assert result.output == "Book two / Window seats"
        assert [each.role for each in await runner.history("s")][:4] == ["user", "assistant", "tool", "user"]


@local_only
async def test_steering_that_was_read_leaves_the_mailbox_and_shows_as_no_wait(runner_for):
    @tool(approval=True)
    def book() -> str:
        return "Booked."

    def reply(messages):
        return heard(messages) if sum(each.role == "tool" for each in messages) == 2 else call("book")

    notes = [f"Note {number}" for number in range(1001)]
    async with runner_for(Agent("lead", ScriptedModel(reply), tools=[book])) as runner:
        result = await runner.run("Book", session="s")
        for batch in notes[:1000], notes[1000:]:
            for note in batch:
                await runner.steer("s", note)
            result = await runner.resume(result.run_id, {result.interrupts[0].id: Approve()})

        assert result.output == " / ".join(["Book", *notes])
        assert "waiting" not in {event.type async for event in runner.attach(result.run_id)}


@local_only
async def test_unread_steering_does_not_bring_a_cancel_forward(runner_for, effects):
    async def work() -> str:
        effects.add("began")
        await effects.wait_for("cancelled")
        return "Worked."

    async with runner_for(Agent("lead", ScriptedModel(call("work"), "Summary."), tools=[work])) as runner:
        run = runner.run("Go", session="s")
        await effects.wait_for("began")
        await runner.steer("s", "Wrap up")
        cancelling = asyncio.ensure_future(run.cancel("after_model"))
        key = (await runner.store.find("default", run.id)).key

        async def is_told():
            return (await runner.store.inbox(key)).notes

        await until(is_told)
        effects.add("cancelled")
        await cancelling
        assert [each.text for each in await runner.history("s")][-2:] == ["Wrap up", "Summary."]


async def test_steering_that_a_superseded_run_never_read_reaches_the_next_turn(runner_for):
    @tool(approval=True)
    def book() -> str:
        return "Booked."

    model = ScriptedModel(lambda messages: heard(messages) if messages[-1].text == "Well?" else call("book"))
    async with runner_for(Agent("lead", model, tools=[book])) as runner:
        await runner.run("Book two", session="s")
        paused = await (await runner.steer("s", "Window seats"))
        await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
        await (await runner.steer("s", "And a table"))
        turn = await runner.run("Well?", session="s", on_busy="supersede")

    assert turn.output == "Book two / Window seats / And a table / Well?"


@local_only
async def test_steering_outlasts_a_failure_and_is_read_once_on_resume(runner_for, effects):
    async def reply(messages):
        effects.add("asked")
        await effects.wait_for("steered")
        assert effects.count("asked") > 1
        return heard(messages)

    async with runner_for(Agent("lead", ScriptedModel(reply))) as runner:
        run = runner.run("Plan a trip", session="s")
        await effects.wait_for("asked")
        await runner.steer("s", "By train")
        effects.add("steered")
        assert (await run).status == "failed"
        assert heard(await runner.history("s")) == "Plan a trip / By train"
        assert (await runner.resume(run.id)).output == heard(await runner.history("s")) == "Plan a trip / By train"


@local_only
@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
async def test_the_longest_reply_that_a_model_may_give_is_reserved_too(runner_for, kind):
    with ScriptedServer("Hello.") as server:
        async with runner_for(Agent("lead", kind("m", base_url=server.url, max_tokens=500))) as runner:
            stopped = await runner.run("Hi", limits=Limits(tokens=100))

    assert not server.requests
    assert stopped.error.code == "limit"


@pytest.mark.parametrize("host", ["local"], indirect=True)
@pytest.mark.parametrize("ending", ["reply", "failure", "fallback", "fallback after a reply", "cancel"])
async def test_steering_is_read_once_however_the_run_ends(runner_for, effects, ending):
    class Apologise(Middleware):
        async def after_agent(self, output, ctx):
            if output == "Booked." and ending == "fallback after a reply":
                raise ModelError("Too late.")

        async def on_error(self, error, ctx):
            return "Sorry." if "fallback" in ending else None

    async def reply(messages):
        if len(messages) > 1:
            return "Fine."
        effects.add("asked")
        await effects.wait_for("steered")
        return "Booked." if "reply" in ending else ModelError("Overloaded.")

    async with runner_for(Agent("a", ScriptedModel(reply), middleware=[Apologise()])) as runner:
        run = runner.run("Book it", session="s")
        await effects.wait_for("asked")
        await runner.steer("s", "Not on my work card!")
        await run.cancel() if ending == "cancel" else effects.add("steered")
        await run
        await runner.run("Again", session="s")
        assert [each.text for each in await runner.history("s")].count("Not on my work card!") == 1
