"""The scripted model and the scripted server play a script alike."""

import pickle
from contextlib import ExitStack

import pytest

from greenroom import OpenAIChat
from greenroom.schema.errors import ModelError
from greenroom.schema.messages import Message, ToolCall, ToolResult, ToolSpec
from greenroom.testing import Attempts, Drop, ScriptedModel, ScriptedServer, call

HI = [Message.user("hi")]


@pytest.fixture(params=["model", "server"])
def scripted(request):
    with ExitStack() as servers:

        def over_http(*replies):
            return OpenAIChat("m", base_url=servers.enter_context(ScriptedServer(*replies)).url)

        yield over_http if request.param == "server" else ScriptedModel


async def test_the_history_picks_the_reply(scripted):
    model = pickle.loads(pickle.dumps(scripted(["On it.", call("f", tool=1), call("g")], "All done.")))
    first = await model.generate(HI)
    assert first == await model.generate(HI)
    assert first.tool_calls == [ToolCall("call_0_0", "f", '{"tool":1}'), ToolCall("call_0_1", "g", "{}")]
    history = [*HI, first, Message.tool(*(ToolResult.error(c, "no") for c in first.tool_calls))]
    second = await model.generate(history)
    assert (second.text, second.finish_reason, second.usage.output_tokens) == ("All done.", "stop", 2)
    with pytest.raises(ModelError, match="ran out"):
        await model.generate([*history, second, *HI])


async def test_a_function_decides_from_the_messages(scripted):
    async def shout(messages):
        return Message.assistant(messages[-1].text.upper())

    assert (await scripted(shout).generate(HI)).text == "HI"


async def test_attempts_and_exceptions(scripted):
    reply = await scripted(Attempts(["lost", Drop()], "kept")).generate(HI)
    assert (reply.text, reply.usage.model_calls) == ("kept", 2)
    with pytest.raises(ModelError, match="boom"):
        await scripted(ModelError("boom")).generate(HI)


async def test_calls_and_results_that_do_not_pair_are_refused():
    model, asked = ScriptedModel(lambda _: "ok"), ToolCall("a", "f", "{}")
    result = ToolResult.error(asked, "no")
    with pytest.raises(ModelError, match="not followed by a result"):
        await model.generate([*HI, Message.assistant(asked), *HI])
    with pytest.raises(ModelError, match="no open tool call"):
        await model.generate([*HI, Message.assistant(asked), Message.tool(result, result)])


async def test_an_illegal_tool_name_is_refused(scripted):
    with pytest.raises(ModelError, match="Invalid tool name"):
        await scripted("ok").bind_tools([ToolSpec("kb.search", "", {})]).generate(HI)


async def test_words_requests_and_unused_replies_can_be_seen():
    model = ScriptedModel("a b c", "spare")
    assert [chunk.text async for chunk in model.stream(HI)] == ["a", " b", " c", ""]
    assert model.unused([*HI, await model.generate(HI)]) == ["spare"]
    with ScriptedServer("a", "spare") as server:
        await OpenAIChat("m", base_url=server.url).generate(HI)
    assert (server.unused, server.requests[0].messages) == (["spare"], HI)
