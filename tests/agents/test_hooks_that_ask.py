"""Hooks and approval predicates that ask, take steps or call models of their own."""

import pytest
from scenes import answer_each, caller, first, local_only

from greenroom import Agent, Chain, Context, Message, Middleware, tool
from greenroom.testing import ScriptedModel, call


def echo(text: str | None) -> str:
    return repr(text)


class Confirm(Middleware):
    def __init__(self, effects):
        self.effects = effects

    async def before_tool(self, call, ctx):
        if call.name == "echo":
            await ctx.step("log", lambda: self.effects.add(call.arguments["text"]))
            return {"text": await ctx.ask("Which text?", answer=str | None)}
        return None


@pytest.mark.parametrize("together", [False, True])
async def test_each_call_has_its_own_steps_and_questions(runner_for, effects, together):
    calls = [call("echo", text="a"), call("echo", text="b")]

    def reply(messages):
        results = [result.text for message in messages for result in message.tool_results]
        return " ".join(results) if len(results) == 2 else calls if together else calls[len(results)]

    async with runner_for(Agent("clerk", ScriptedModel(reply), tools=[echo], middleware=[Confirm(effects)])) as runner:
        _, result = await answer_each(runner, runner.run("go"), *[] if together else [None])
        result = await runner.resume(result.run_id, dict.fromkeys(each.id for each in result.interrupts))
    assert (result.output, sorted(effects.all())) == ("None None", ["a", "b"])


@local_only
async def test_a_hook_is_answered_while_another_call_works(runner_for, effects):
    async def slow() -> str:
        await effects.wait_for("echoed")
        return "slow"

    @tool(name="echo")
    def noted(text: str) -> str:
        effects.add("echoed")
        return text

    agent = caller([slow, noted], call("slow"), call("echo", text="a"), middleware=[Confirm(effects)])
    async with runner_for(agent) as runner:
        run = runner.run("go")
        await runner.answer(run.id, {(await first(run, "interrupt")).interrupt.id: "b"})
        assert (await run).output == "slow | b"


@local_only
@pytest.mark.parametrize("as_agent", [False, True])
async def test_what_a_judge_says_stays_out_of_the_session(runner_for, as_agent):
    model = ScriptedModel(lambda messages: "Fine.")

    async def judge(**_) -> bool:
        await (Agent("judge", model).invoke if as_agent else model.generate)([Message.user("Is it safe?")])
        return False

    class Review(Middleware):
        async def after_agent(self, output, ctx):
            await judge()

    calls = call("echo", text="a"), call("echo", text="b")
    async with runner_for(caller([tool(echo, approval=judge)], *calls, middleware=[Review()])) as runner:
        assert (await runner.run("go", session="s")).output == "'a' | 'b'"
        history = await runner.history("s")
    assert [each.role for each in history] == ["user", "assistant", "tool", "assistant"]
    assert not any(result.is_error for result in history[2].tool_results)


class AskAfter(Middleware):
    async def after_tool(self, call, result, ctx):
        await ctx.step("note", lambda: None)
        await ctx.ask(await ctx.files.list())


class AskAround(Middleware):
    async def wrap_tool(self, call, call_next, ctx):
        try:
            return await call_next()
        finally:
            await ctx.ask(await ctx.files.list())


@pytest.mark.parametrize(("hooks", "outcome"), [(AskAfter, "paid"), (AskAround, "paid"), (AskAfter, "declined")])
async def test_a_hook_that_asks_after_a_call_does_not_repeat_it(runner_for, effects, hooks, outcome):
    async def pay(ctx: Context) -> str:
        await ctx.files.write("receipt.txt", "5")
        effects.add("paid")
        if outcome == "declined":
            raise OSError(outcome)
        return outcome

    async with runner_for(caller([pay], call("pay"), middleware=[hooks()])) as runner:
        asked, result = await answer_each(runner, runner.run("go"), "yes")
    assert (asked, effects.all()) == ([["receipt.txt"]], ["paid"])
    assert result.output.endswith(outcome)


@local_only
async def test_a_hook_may_take_steps_and_ask_after_a_graph(runner_for):
    graph = Chain(str, str).then(echo).compile().as_tool(name="graph")
    async with runner_for(caller([graph], call("graph", input="a"), middleware=[AskAfter()])) as runner:
        assert (await answer_each(runner, runner.run("go"), "yes"))[1].output == "'a'"


@local_only
async def test_closing_hooks_work_on_the_output_that_follows_steering(runner_for):
    class Shout(Middleware):
        async def after_agent(self, output, ctx):
            loud = await ctx.step("shout", lambda: output.upper())
            await ctx.ask("Send it?")
            return loud

    async with runner_for(Agent("clerk", ScriptedModel(lambda said: said[-1].text), middleware=[Shout()])) as runner:
        await runner.run("one", session="s")
        paused = await (await runner.steer("s", "two"))
        assert (await runner.resume(paused.run_id, {each.id: "yes" for each in paused.interrupts})).output == "TWO"


@local_only
async def test_history_says_that_a_call_succeeded_if_the_run_ends_while_its_result_is_reviewed(runner_for):
    class Review(Middleware):
        async def after_tool(self, call, result, ctx):
            await ctx.ask("May the model see this?")

    agent = Agent("clerk", ScriptedModel(call("echo", text="secret")), tools=[echo], middleware=[Review()])
    async with runner_for(agent) as runner:
        await runner.cancel((await runner.run("go", session="s")).run_id)
        (result,) = (await runner.history("s"))[-1].tool_results
    assert "succeeded, so do not repeat it" in result.text and "secret" not in result.text
