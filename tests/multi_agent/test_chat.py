"""Several turns with one agent inside a run."""

import asyncio

import pytest

from greenroom import Agent, Approve, BaseAgent, DefinitionError, Middleware, Redact, Sandbox, SequentialAgent, tool
from greenroom.testing import ScriptedModel, call, check_crashes

local = pytest.mark.parametrize("host", ["local"], indirect=True)


def heard(messages):
    return " ".join(each.text or "".join(result.text for result in each.tool_results) or "call" for each in messages)


def clerk_with(effects, **options):
    @tool(approval=True)
    def book(city: str) -> str:
        """Book a room."""
        effects(city)
        return f"booked:{city}"

    def decide(messages):
        return f"ok{len(messages)}" if messages[-1].role == "tool" else call("book", city=messages[-1].text)

    return Agent("clerk", ScriptedModel(decide), tools=[book], **options)


class Script(BaseAgent):
    """Runs a function of its agents."""

    def __init__(self, function, *agents):
        super().__init__("script", subagents=agents)
        self.function = function

    async def run(self, messages, ctx):
        return await self.function(ctx, *self.subagents)


async def two_cities(ctx, clerk):
    chat = clerk.chat()
    replies = [await chat.send("Oslo"), await chat.send("Rome")]
    return f"{' '.join(replies)} | {heard(chat.messages)}"


async def approved(runner, result):
    while result.status == "paused":
        result = await runner.resume(result.run_id, {each.id: Approve() for each in result.interrupts})
    return result


async def test_a_turn_reads_the_earlier_ones_with_their_tool_calls(runner_for, effects):
    async with runner_for(Script(two_cities, clerk_with(effects.add))) as runner:
        result = await approved(runner, await runner.run("Go"))
        (conversation,) = await runner.trajectory(result.run_id)
    assert result.output == "ok3 ok7 | Oslo call booked:Oslo ok3 Rome call booked:Rome ok7"
    assert effects.all() == ["Oslo", "Rome"] and len(conversation["messages"]) == 8


@pytest.mark.slow
async def test_it_survives_a_crash_at_every_write():
    booked = []
    report = await check_crashes(Script(two_cities, clerk_with(booked.append)), "Go", effects=booked)
    assert report.ok, report


@local
async def test_each_message_is_stored_with_its_own_turn_only_and_redacted(runner_for, effects, tmp_path):
    async def talk(ctx, clerk):
        chat = clerk.chat()
        for number in range(6):
            await chat.send("ann@example.com" if number == 3 else "Oslo")
        return heard(chat.messages)

    async with runner_for(Script(talk, clerk_with(len, middleware=[Redact(r"\w+@example\.com")]))) as runner:
        result = await approved(runner, await runner.run("Go"))
        records = await runner.store.records((await runner.store.find("default", result.run_id)).key)
    sizes = [len(each.packed) for each in records if (each.kind, each.phase) == ("agent", "done")]
    assert len(sizes) == 6 and sizes[-1] < 1.1 * sizes[1]
    assert not any(b"ann@" in file.read_bytes() for file in tmp_path.glob("runs.db*"))


class Apologise(Middleware):
    async def on_error(self, error, ctx):
        return "Sorry."


@local
async def test_a_fallback_a_failure_and_an_agent_with_no_history_of_its_own(runner_for):
    def decide(messages):
        if messages[-1].text != "Hi":
            raise ValueError("No.")
        return "Hello"

    async def talk(ctx, *agents):
        chats = [agent.chat() for agent in agents]
        for chat in chats:
            for text in "Hi", "Bad", "Hi":
                await asyncio.gather(chat.send(text), return_exceptions=True)
        return " | ".join(heard(chat.messages) for chat in chats)

    plain, sorry = (
        Agent("plain", ScriptedModel(decide)),
        Agent("sorry", ScriptedModel(decide), middleware=[Apologise()]),
    )
    async with runner_for(Script(talk, plain, sorry, SequentialAgent("flow", [plain]))) as runner:
        result = await runner.run("Go")
    assert result.output == "Hi Hello Hi Hello | Hi Hello Bad Sorry. Hi Hello | Hi Hello Hi Hello"


@local
async def test_a_chat_keeps_one_shell(runner_for):
    def decide(messages):
        last = messages[-1]
        return last.tool_results[0].text if last.role == "tool" else call("shell", command=last.text)

    async def talk(ctx, coder):
        chat, other = coder.chat(), coder.chat()
        await chat.send("export CITY=Oslo")
        return await chat.send("echo [$CITY]") + await other.send("echo [$CITY]")

    async with runner_for(Script(talk, Agent("coder", ScriptedModel(decide), tools=Sandbox().tools))) as runner:
        assert "".join((await runner.run("Go")).output.split()) == "[Oslo][]"


async def in_a_step(ctx, agent):
    chat = agent.chat()
    return await ctx.step("turn", lambda: chat.send("Hi"))


async def at_once(ctx, agent):
    chat = agent.chat()
    return str(await asyncio.gather(chat.send("Hi"), chat.send("Hi")))


@pytest.mark.parametrize(("misuse", "complaint"), [(in_a_step, "outside the step"), (at_once, "one turn at a time")])
async def test_what_would_lose_turns_is_refused(misuse, complaint):
    agent = Agent("clerk", ScriptedModel("Hello"))
    with pytest.raises(DefinitionError, match=complaint):
        await Script(misuse, agent).invoke("Go")
    with pytest.raises(DefinitionError, match="session="):
        agent.chat()
