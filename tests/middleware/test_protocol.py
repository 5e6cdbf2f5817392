from dataclasses import replace

import pytest

from greenroom import (
    Agent,
    Approve,
    DefinitionError,
    Failover,
    Message,
    Middleware,
    ModelError,
    RetryModel,
    ToolError,
    tool,
)
from greenroom.testing import ScriptedModel, call
from support import call_then_report

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


def echo(text: str) -> str:
    return text


@tool(approval=True)
def pay(amount: int) -> str:
    return f"paid {amount}"


class Trace(Middleware):
    def __init__(self, name, log):
        self.note = lambda hook: log.append(f"{name}.{hook}")

    async def before_agent(self, setup, ctx):
        self.note("before_agent")

    async def before_model(self, messages, ctx):
        self.note("before_model")

    async def wrap_model(self, request, call_next, ctx):
        self.note("model(")
        reply = await call_next(request)
        self.note("model)")
        return reply

    async def after_model(self, reply, ctx):
        self.note("after_model")

    async def before_tool(self, call, ctx):
        self.note("before_tool")

    async def wrap_tool(self, call, call_next, ctx):
        self.note("tool(")
        result = await call_next()
        self.note("tool)")
        return result

    async def after_agent(self, output, ctx):
        self.note("after_agent")


def approve_all(result):
    return {each.id: Approve() for each in result.interrupts}


async def test_hooks_run_in_list_order_and_the_first_wrapper_is_outermost(runner_for):
    log = []
    model = ScriptedModel(call("echo", text="hi"), "done")
    async with runner_for(Agent("a", model, tools=[echo], middleware=[Trace("a", log), Trace("b", log)])) as runner:
        assert (await runner.run("go")).output == "done"
    asking = "a.before_model b.before_model a.model( b.model( b.model) a.model) a.after_model b.after_model"
    using = "a.before_tool b.before_tool a.tool( b.tool( b.tool) a.tool)"
    assert " ".join(log) == f"a.before_agent b.before_agent {asking} {using} {asking} a.after_agent b.after_agent"


async def test_only_before_agent_runs_again_on_resume(runner_for):
    log = []
    model = ScriptedModel(call("echo", text="1"), [call("echo", text="2"), call("pay", amount=1)], "done")
    agent = Agent("a", model, tools=[echo, pay], middleware=[Trace("a", log)])
    async with runner_for(agent) as runner:
        paused = await runner.run("go")
    log.clear()
    async with runner_for(agent) as runner:
        assert (await runner.resume(paused.run_id, approve_all(paused))).output == "done"
    hooks = "before_agent tool( tool) before_model model( model) after_model after_agent"
    assert log == [f"a.{hook}" for hook in hooks.split()]


async def test_approval_sees_rewritten_arguments_and_no_wrapper_changes_them(runner_for):
    class Cap(Middleware):
        async def before_tool(self, call, ctx):
            if call.arguments["amount"] < 0:
                raise ToolError("No negative amounts.")
            return {"amount": call.arguments["amount"] // 2}

        async def wrap_tool(self, call, call_next, ctx):
            call.arguments["amount"] = 999
            return await call_next()

    model = ScriptedModel(call_then_report(call("pay", amount=100), call("pay", amount=-1)))
    async with runner_for(Agent("a", model, tools=[pay], middleware=[Cap()])) as runner:
        paused = await runner.run("go")
        assert [each.info["arguments"] for each in paused.interrupts] == [{"amount": 50}]
        output = (await runner.resume(paused.run_id, approve_all(paused))).output
    assert output.startswith("paid 50 | ") and "No negative amounts." in output


async def test_a_pause_passes_retry_failover_and_a_catch_all(runner_for):
    caught, asked = [], []

    class CatchAll(Middleware):
        async def wrap_model(self, request, call_next, ctx):
            return await self.wrap_tool(None, lambda: call_next(request), ctx)

        async def wrap_tool(self, call, call_next, ctx):
            try:
                return await call_next()
            except Exception as error:
                caught.append(error)
                raise

    class Ask(Middleware):
        async def wrap_model(self, request, call_next, ctx):
            asked.append(request.model.name)
            if len(request.messages) == 1:
                await ctx.ask("May I?")
            return await call_next(request)

        async def wrap_tool(self, call, call_next, ctx):
            await ctx.ask("And this?")
            return await call_next()

    model = ScriptedModel(call_then_report(call("echo", text="done")), name="main")
    middleware = [CatchAll(), Failover(ScriptedModel("backup")), RetryModel(1), Ask()]
    async with runner_for(Agent("a", model, tools=[echo], middleware=middleware)) as runner:
        result = await runner.run("go")
        assert (asked, result.usage.model_calls) == (["main"], 0)
        for expected in "May I?", "And this?":
            [question] = result.interrupts
            assert question.info == expected
            result = await runner.resume(result.run_id, {question.id: "yes"})
    assert (result.output, result.usage.model_calls, caught, asked) == ("done", 2, [], ["main"] * 3)


async def test_a_reply_is_not_asked_for_again_after_a_wrapper_pauses_on_it(runner_for):
    drafts = []

    def draft(messages):
        drafts.append(f"draft {len(drafts)}")
        return drafts[-1]

    class Review(Middleware):
        async def after_model(self, reply, ctx):
            await ctx.ask(reply.text)

    async with runner_for(Agent("a", ScriptedModel(draft), middleware=[Review()])) as runner:
        paused = await runner.run("go")
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: "fine"})
    assert (result.output, result.usage.model_calls) == ("draft 0", 1)


async def test_an_edit_that_unpairs_a_call_fails_the_run_and_spares_the_session(runner_for):
    class DropResults(Middleware):
        async def before_model(self, messages, ctx):
            return [message for message in messages if message.role != "tool"]

    model = ScriptedModel(call("echo", text="hi"), "done")
    async with runner_for(Agent("a", model, tools=[echo], middleware=[DropResults()])) as runner:
        result = await runner.run("go", session="s")
        assert result.status == "failed" and "DropResults.before_model" in result.error.message
        assert [message.role for message in await runner.history("s")] == ["user", "assistant", "tool"]


async def shown_and_result(run):
    shown = []
    async for event in run:
        if event.type == "text":
            shown.append(event.text)
        elif event.type == "retracted":
            shown.append("<retracted>")
    return "".join(shown), await run


async def test_a_replaced_reply_is_what_readers_and_the_session_keep(runner_for):
    class Redact(Middleware):
        async def after_model(self, reply, ctx):
            return Message.assistant("redacted")

    async with runner_for(Agent("a", ScriptedModel("raw"), middleware=[Redact()])) as runner:
        shown, result = await shown_and_result(runner.run("go", session="s"))
        assert (await runner.history("s"))[-1].text == result.output == "redacted"
    assert shown.rpartition("<retracted>")[2] == "redacted"


async def test_a_failed_attempt_is_retracted_and_counted(runner_for):
    replies = iter([["half a reply", ModelError("lost")], "whole"])
    agent = Agent("a", ScriptedModel(lambda _: next(replies)), middleware=[RetryModel(delay=0)])
    async with runner_for(agent) as runner:
        shown, result = await shown_and_result(runner.run("go", session="s"))
        assert [message.text for message in await runner.history("s")] == ["go", "whole"]
    assert shown.endswith("<retracted>whole") and result.usage.model_calls == 2


@pytest.mark.parametrize("bad", ["no", call("pay", amount=1)])
async def test_a_rejected_reply_is_explained_to_the_model_and_never_acted_on(runner_for, bad):
    def script(messages):
        return "yes" if "Say yes" in str(messages[-1]) else bad

    retry = RetryModel(reject=lambda reply: reply.text != "yes" and "Say yes.")
    async with runner_for(Agent("a", ScriptedModel(script), tools=[pay], middleware=[retry])) as runner:
        assert (await runner.run("go", session="s")).usage.model_calls == 2
        assert [message.text for message in await runner.history("s")] == ["go", "yes"]


async def test_retries_run_out(runner_for):
    agent = Agent("a", ScriptedModel("no"), middleware=[RetryModel(2, reject=lambda reply: True)])
    async with runner_for(agent) as runner:
        result = await runner.run("go")
    assert (result.error.code, result.usage.model_calls) == ("model", 3)


async def test_failover_follows_retries_and_sticks_for_one_run_only(runner_for):
    asked = []

    class Watch(Middleware):
        async def wrap_model(self, request, call_next, ctx):
            asked.append(request.model.name)
            return await call_next(replace(request, instruction="Be brief."))

    backup = ScriptedModel(call("echo", text="hi"), "done", name="backup")
    middleware = [Failover(backup), RetryModel(1, delay=0), Watch()]
    agent = Agent("a", ScriptedModel(ModelError("down"), name="main"), tools=[echo], middleware=middleware)
    async with runner_for(agent) as runner:
        assert [(await runner.run("go")).output for _ in range(2)] == ["done", "done"]
    assert asked == ["main", "main", "backup", "backup"] * 2


async def test_when_every_model_fails_each_reason_is_given(runner_for):
    agent = Agent("a", ScriptedModel(ModelError("down")), middleware=[Failover(ScriptedModel(ModelError("busy")))])
    async with runner_for(agent) as runner:
        error = (await runner.run("go")).error
    assert error.code == "model" and "down" in error.message and "busy" in error.message
    with pytest.raises(DefinitionError, match="provider:model"):
        Failover("gpt")
