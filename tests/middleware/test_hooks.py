from dataclasses import replace

import pytest

from greenroom import Agent, InvalidInput, Message, Middleware, ModelError, Text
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


class Shout(Middleware):
    def __init__(self, is_due):
        self.is_due = is_due

    def would_edit_history(self, messages):
        return self.is_due()

    async def before_model(self, messages, ctx):
        return [*messages, Message.user("LOUDER")]


class AlwaysShout(Shout):
    async def before_model(self, messages, ctx):
        return await super().before_model(messages, ctx)


def shouts(messages):
    return str(sum(each.text == "LOUDER" for each in messages))


@pytest.mark.parametrize(
    ("kind", "is_due", "expected"), [(Shout, True, "1"), (Shout, False, "0"), (AlwaysShout, False, "1")]
)
async def test_before_model_is_skipped_only_on_the_word_of_the_class_that_defines_it(
    runner_for, kind, is_due, expected
):
    async with runner_for(Agent("clerk", ScriptedModel(shouts), middleware=[kind(lambda: is_due)])) as runner:
        assert (await runner.run("go")).output == expected


async def test_a_hook_that_is_added_after_a_failed_model_call_edits_the_next_try(runner_for):
    model = ScriptedModel(lambda messages: "Heard." if shouts(messages) == "1" else ModelError("Speak up."))
    async with runner_for(Agent("clerk", model)) as runner:
        assert (await runner.run("go", run_id="r")).status == "failed"
    async with runner_for(Agent("clerk", model, middleware=[Shout(lambda: True)])) as runner:
        assert (await runner.resume("r")).output == "Heard."


@pytest.mark.parametrize("at_first", [True, False])
async def test_a_resume_keeps_the_first_choice_of_whether_to_edit(runner_for, at_first):
    is_due = at_first

    class Confirm(Middleware):
        async def after_model(self, reply, ctx):
            await ctx.ask("Send it?", str)

    middleware = [Shout(lambda: is_due), Confirm()]
    async with runner_for(Agent("clerk", ScriptedModel(shouts), middleware=middleware)) as runner:
        paused, is_due = await runner.run("go", session="s"), not at_first
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})
        assert result.output == shouts(await runner.history("s")) == str(int(at_first))
