"""A mistake in a hook is named, and never makes an effect look undone."""

import pytest

from greenroom import Agent, DefinitionError, Message, Middleware
from greenroom.testing import ScriptedModel, call
from support import call_then_report


def clerk(effects, **hooks):
    def refund() -> str:
        effects.add("refunded")
        return "Refunded."

    middleware = type("Mine", (Middleware,), hooks)()
    return Agent("clerk", ScriptedModel(call_then_report(call("refund"))), tools=[refund], middleware=[middleware])


async def raises(self, *given):
    raise ValueError("oops")


async def gives_text(self, *given):
    return "text"


async def forgets_return(self, request, call_next, ctx):
    await call_next()


@pytest.mark.parametrize("host", ["local"], indirect=True)
@pytest.mark.parametrize("hook", [{"after_tool": raises}, {"after_tool": gives_text}, {"wrap_tool": forgets_return}])
async def test_a_hook_that_fails_after_the_tool_says_that_the_tool_ran(runner_for, effects, hook):
    agent = clerk(effects, **hook)
    async with runner_for(agent) as runner:
        for told in (await runner.run("go")).output, await agent.invoke("go"):
            assert "The call succeeded, so do not repeat it." in told


@pytest.mark.parametrize("hook", [{"wrap_tool": raises}, {"before_tool": gives_text}])
async def test_a_hook_that_fails_before_the_tool_does_not(effects, hook):
    told = await clerk(effects, **hook).invoke("go")
    assert told.startswith("Error") and "succeeded" not in told and effects.all() == []


@pytest.mark.parametrize("hook", ["before_agent", "wrap_model", "after_model"])
async def test_a_hook_that_returns_the_wrong_thing_is_named(effects, hook):
    with pytest.raises(DefinitionError, match=f"Mine.{hook} returned str. Return"):
        await clerk(effects, **{hook: gives_text}).invoke("go")


async def test_before_agent_cannot_put_history_out_of_step_with_the_session(effects):
    async def trims(self, setup, ctx):
        setup.messages = setup.messages[-1:]

    with pytest.raises(DefinitionError, match="before_model"):
        await clerk(effects, before_agent=trims).invoke([Message.user("Earlier."), Message.user("go")])
