from dataclasses import replace

import pytest

from greenroom import Agent, InvalidInput, Middleware, ModelError, Text
from greenroom.testing import ScriptedModel, call

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


class Guard(Middleware):
    def screen(self, text):
        if "forbidden" in text:
            raise InvalidInput("Not here.")
        return text

    async def after_tool(self, call, result, ctx):
        return replace(result, content=(Text(f"{call.name} failed: {result.is_error}"),))

    async def on_error(self, error, ctx):
        return f"Sorry: {error}"


async def test_blocked_input_is_never_recorded(runner_for):
    async with runner_for(Agent("clerk", ScriptedModel("hi"), middleware=[Guard()])) as runner:
        with pytest.raises(InvalidInput, match="Not here"):
            runner.run("forbidden")
        assert await runner.runs() == []


async def test_after_tool_rewrites_a_refusal_and_on_error_gives_an_output(runner_for):
    model = ScriptedModel(call("absent"), ModelError("down"), ModelError("down"))
    async with runner_for(Agent("clerk", model, middleware=[Guard()])) as runner:
        assert (await runner.run("go", run_id="r", session="s")).output == "Sorry: down"
        assert (await runner.messages("r"))[2].tool_results[0].text == "absent failed: True"
        assert (await runner.history("s"))[-1].text == "Sorry: down"
        assert (await runner.run("again", session="s")).output == "Sorry: down"
