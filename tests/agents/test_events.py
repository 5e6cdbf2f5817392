"""What readers see, whenever they come and however slowly they read."""

import threading
from datetime import timedelta
from random import Random

import pytest
from scenes import answer_each, caller, events_of, first, local_only, namesakes, shown

from greenroom import Agent, Approve, Context, OpenAIChat, Operations, RunNotFound
from greenroom.testing import ScriptedModel, ScriptedServer, Wait, call


async def test_parallel_calls_of_one_sub_agent_stream_live_under_their_own_paths(runner_for):
    both_heard = threading.Event()

    def reply(messages):
        if messages[0].text != "go":
            return [f"{messages[0].text} begins", Wait(both_heard), " and ends"]
        return "Done." if len(messages) > 1 else [call("writer", request=topic) for topic in "AB"]

    with ScriptedServer(reply) as server:
        model = OpenAIChat("m", base_url=server.url)
        async with runner_for(Agent("lead", model, tools=[Agent("writer", model).as_tool()])) as runner:
            events = []
            async for event in runner.run("go"):
                events.append(event)
                if sorted(shown(events).values()) == ["A begins", "B begins"]:
                    both_heard.set()
    assert shown(events) == {
        "lead/tools#1/writer#1/model#1": "A begins and ends",
        "lead/tools#1/writer#2/model#1": "B begins and ends",
        "lead/model#2": "Done.",
    }
    assert {event.agent for event in events if event.type == "text"} == {"lead", "writer"}
    assert [message.text for message in server.requests[-1].messages] == ["go", "", ""]
    assert (events[-1].type, events[-1].status) == ("end", "completed")


@local_only
async def test_rejoining_at_any_cursor_loses_and_repeats_nothing(runner_for, effects):
    def lasting(events):
        return [event for event in events if event.type not in ("text", "retracted")]

    async with runner_for(namesakes(effects)) as runner:
        run = runner.run("go")
        live = await events_of(run)
        live += await events_of(runner.resume(run.id, {each.id: Approve() for each in (await run).interrupts}))
        assert [event.status for event in live if event.type == "end"] == ["paused", "completed"]
        assert {event.address.count("desk") for event in live if event.type == "text"} == {1, 2, 3}
        for seen, event in enumerate(live, 1):
            rejoined = live[:seen] + await events_of(runner.attach(run.id, after=event.cursor))
            assert lasting(rejoined) == lasting(live)
            assert shown(rejoined) == shown(live)


@local_only
async def test_a_reader_who_comes_in_mid_reply_gets_the_text_so_far(runner_for):
    heard = threading.Event()
    async with runner_for(Agent("writer", ScriptedModel(["one two", Wait(heard), " three"]))) as runner:
        run = runner.run("go")
        await first(run, "text")
        events = []
        async for event in runner.attach(run.id):
            events.append(event)
            if shown(events) == {"writer/model#1": "one two"}:
                heard.set()
    assert shown(events) == {"writer/model#1": "one two three"}


@local_only
@pytest.mark.parametrize("seed", range(4))
async def test_a_reader_gets_the_text_so_far_however_much_it_has_to_catch_up(runner_for, seed):
    heard, emitted = threading.Event(), Random(seed).randrange(2500)

    async def count(ctx: Context) -> None:
        for number in range(emitted):
            ctx.emit(number)

    model = ScriptedModel(call("count"), ["one two", Wait(heard), " three"])
    async with runner_for(Agent("writer", model, tools=[count])) as runner:
        run = runner.run("go")
        await first(run, "text")
        events = []
        async for batch in runner.attach(run.id).event_batches():
            events += batch
            if shown(events) == {"writer/model#2": "one two"}:
                heard.set()
    assert shown(events) == {"writer/model#2": "one two three"}


@local_only
async def test_a_reader_is_told_when_its_run_is_pruned_under_it(runner_for):
    async with runner_for(Agent("writer", ScriptedModel("one two"))) as runner:
        run = runner.run("go")
        await run
        await runner.prune(timedelta())
        with pytest.raises(RunNotFound, match="pruned"):
            await events_of(run)


async def test_a_stalled_reader_holds_nobody_back_and_misses_nothing(runner_for):
    async def count(ctx: Context) -> str:
        for number in range(3000):
            ctx.emit(number)
        return "word " * 500

    async with runner_for(caller([count], call("count"))) as runner:
        run = runner.run("go")
        reader = aiter(run)
        await anext(reader)
        result = await run
        events = await events_of(reader)
    assert [event.data for event in events if event.type == "custom"] == list(range(3000))
    assert shown(events) == {"clerk/model#2": result.output}


@local_only
async def test_a_run_can_be_read_without_its_code(runner_for, store):
    async def ask(ctx: Context) -> str:
        return await ctx.ask("Well?")

    async with runner_for(caller([ask], call("ask"))) as runner:
        _, result = await answer_each(runner, runner.run("go"), "Yes.")
    async with Operations(store) as operations:
        events = await events_of(operations.attach(result.run_id))
    assert [event.type for event in events if event.type not in ("started", "finished")] == [
        *("message", "tool_call", "interrupt", "end"),
        *("tool_call", "tool_result", "text", "message", "end"),
    ]
