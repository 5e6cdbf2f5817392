"""Trajectories, against what a server received."""

import pytest

from greenroom import Agent, Message, Middleware, OpenAIChat, tool
from greenroom.testing import ScriptedServer, call

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


@tool
def look(order: str) -> str:
    """Find an order."""
    return f"{order} is late."


class Forget(Middleware):
    def screen(self, text):
        return text.replace("A-1", "[order]")


def reply(messages):
    if messages[0].text == "Help.":
        return "Helped."
    return [call("look", order="B"), call("helper", request="Why?"), "Done."][sum(m.role == "tool" for m in messages)]


async def test_each_reply_follows_exactly_what_the_server_received(runner_for):
    with ScriptedServer(reply) as server:
        model = OpenAIChat("any", base_url=server.url)
        helper = Agent("helper", model, instruction="Help.")
        lead = Agent("lead", model, instruction="Lead.", tools=[look, helper.as_tool()], middleware=[Forget()])
        async with runner_for(lead) as runner:
            found = await runner.trajectory((await runner.run("Where is A-1?")).run_id)

    exported = [
        (each["messages"][:position], each.get("tools"))
        for each in found
        for position, message in enumerate(each["messages"])
        if message["role"] == "assistant"
    ]
    received = [(request.body["messages"], request.body.get("tools")) for request in server.requests]
    assert exported == [received[position] for position in (0, 1, 3, 2)] and "A-1" not in str(found)
    assert [(each["agent"], each["messages"][-1]["content"]) for each in found] == [
        ("lead", "Done."),
        ("helper", "Helped."),
    ]


class Shorten(Middleware):
    async def before_model(self, messages, ctx):
        return [Message.user("It is late.")] if len(messages) > 1 else None


async def test_a_rewritten_history_starts_another_conversation(runner_for):
    with ScriptedServer(call("look", order="B"), "Done.") as server:
        lead = Agent("lead", OpenAIChat("any", base_url=server.url), tools=[look], middleware=[Shorten()])
        async with runner_for(lead) as runner:
            found = await runner.trajectory((await runner.run("Where?")).run_id)

    assert [each["messages"][:-1] for each in found] == [request.body["messages"] for request in server.requests]
    assert found[0]["messages"][-1]["tool_calls"][0]["function"]["name"] == "look"
