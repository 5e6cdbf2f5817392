import asyncio
import os
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import pytest
from shapes import adds, approve, both_modes, line, local_only, read, shout, wired

from greenroom import END, Agent, Chunk, Context, Message, ModelError, OpenAIChat, ToolsNode, register_joiner, tool
from greenroom.testing import Attempts, Drop, ScriptedModel, ScriptedServer, Wait, call
from support import call_then_report, last_results

ray_only = pytest.mark.parametrize("host", ["ray"], indirect=True)


async def asking(text: str, ctx: Context) -> str:
    return text + await ctx.ask(text)


@local_only
async def test_an_agent_node_pauses_its_graph(runner_for):
    @tool(approval=True)
    def pay() -> str:
        return "paid"

    clerk = Agent("clerk", ScriptedModel(call_then_report(call("pay"))), tools=[pay])
    async with runner_for(line(clerk=clerk, sign=adds("!")).compile()) as runner:
        paused = await runner.run("go")
        assert [each.kind for each in paused.interrupts] == ["approval"]
        assert (await approve(runner, paused)).output == "paid!"


@local_only
async def test_a_graph_tool_pauses_its_agent(runner_for):
    flow = line(name="form", ask=asking, sign=adds("!")).compile(interrupt_before=["sign"])
    lead = Agent("lead", ScriptedModel(call_then_report(call("form", input="a"))), tools=[flow.as_tool()])
    async with runner_for(lead) as runner:
        paused = await runner.run("go")
        paused = await runner.resume(paused.run_id, {paused.interrupts[0].id: "b"})
        assert (await approve(runner, paused)).output == "ab!"


@local_only
async def test_a_tools_node_in_a_loop_keeps_finished_calls_and_asks_afresh(runner_for, effects):
    async def work(n: int, ctx: Context) -> str:
        answer = await ctx.ask(n) if n < 4 else "free"
        effects.add(n)
        return answer

    def model(messages):
        effects.add("model")
        if messages[-1].role == "user":
            return [call("work", n=n) for n in (4, 5, 1, 2)]
        effects.add(last_results(messages))
        return call("work", n=3) if len(messages[-1].tool_results) > 1 else "done"

    @dataclass
    class History:
        messages: list[Message] = field(default_factory=list)

    def remember(message, state):
        state.messages.append(Message.user(message) if isinstance(message, str) else message)
        return state.messages

    def keep(reply, state):
        state.messages.append(reply)
        return reply

    nodes = {"model": (ScriptedModel(model), {"pre": remember, "post": keep}), "tools": ToolsNode([work])}
    graph = wired(nodes, "START model", "tools model", output_type=Message, state=History)
    graph.add_branch("model", lambda reply: "tools" if reply.tool_calls else END, ["tools", END])
    async with runner_for(graph.compile()) as runner:
        result = await runner.run("go")
        for waiting in [1, 2], [2], [3]:
            ids = {each.info: each.id for each in result.interrupts}
            assert sorted(ids) == waiting
            result = await runner.resume(result.run_id, {ids[waiting[0]]: f"a{waiting[0]}"})
    assert result.output.text == "done"
    assert sorted(effects.all()) == ["1", "2", "3", "4", "5", "a3", "free | free | a1 | a2", *["model"] * 3]


@local_only
async def test_nested_agents_are_shown_but_stay_out_of_the_history(runner_for):
    agent = Agent("inner2", ScriptedModel("deep"))
    for name in "inner", "outer":
        agent = Agent(name, ScriptedModel(call(agent.name, request="go"), name), tools=[agent.as_tool()])
    async with runner_for(agent) as runner:
        texts = [event async for event in runner.run("go", session="s") if event.type == "text"]
        assert "deep" not in repr(await runner.history("s"))
    assert [event.text for event in texts] == ["deep", "inner", "outer"]
    assert all(name in texts[0].address for name in ("outer/", "/inner", "/inner2"))


async def text_of(chunks: AsyncIterator[Chunk]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield "".join(block.text for _, block in chunk.parts)


@local_only
@pytest.mark.parametrize("branched", [False, True])
async def test_a_restarted_model_stream_leaves_no_void_text(runner_for, branched):
    async def peek(chunks: AsyncIterator[Chunk]) -> str:
        await anext(chunks)
        return "text"

    async def listen(chunks: AsyncIterator[Chunk]) -> AsyncIterator[str]:
        async for text in text_of(chunks):
            yield text
            if text:
                heard.set()

    with ScriptedServer(Attempts(["void words", Wait(heard := threading.Event()), Drop()], "true words")) as server:
        model, again = OpenAIChat("any", base_url=server.url, api_key="k"), {"idempotent": True}
        graph = wired({"model": model, "text": (listen, again), "loud": (shout, again)}, "START model", "text loud END")
        graph.add_branch("model", peek, ["text"]) if branched else graph.add_edge("model", "text")
        async with runner_for(graph.compile()) as runner:
            assert (await runner.run("go")).output == "TRUE WORDS"
        assert len(server.requests) == 2


@local_only
async def test_a_pick_made_on_void_chunks_never_starts_an_effect(runner_for, effects):
    async def first_word(chunks: AsyncIterator[Chunk]) -> str:
        word = await anext(text.split()[0] async for text in text_of(chunks) if text)
        heard.set()
        return word

    def act(reply: Message, ctx: Context) -> None:
        effects.add(ctx.address)

    with ScriptedServer(Attempts(["pay now", Wait(heard := threading.Event()), Drop()], "refuse it")) as server:
        nodes = {"model": OpenAIChat("any", base_url=server.url, api_key="k"), "pay": act, "refuse": act}
        graph = wired(nodes, "START model", "pay END", "refuse END").add_branch("model", first_word, ["pay", "refuse"])
        async with runner_for(graph.compile()) as runner:
            failed = await runner.run("go")
            assert "picks other nodes" in str(failed.error)
            assert (await runner.resume(failed.run_id)).status == "completed"
    assert effects.all() == ["graph/refuse#1"]


@local_only
@both_modes
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_only_an_idempotent_consumer_starts_on_live_chunks(runner_for, effects, mode, nested, idempotent):
    started = asyncio.Event()

    async def produce(_) -> AsyncIterator[str]:
        yield "a"
        waiting = asyncio.create_task(started.wait())
        await asyncio.wait([waiting], timeout=10 if idempotent else 0.05)
        waiting.cancel()
        effects.add("produced")
        yield "b"

    async def consume(chunks: AsyncIterator[str]) -> str:
        effects.add("started")
        started.set()
        return "".join(await read(chunks))

    consumer = consume, {"idempotent": idempotent}
    flow = line(a=produce, b=line(b=consumer).compile(mode) if nested else consumer).compile(mode)
    async with runner_for(flow) as runner:
        assert (await runner.run(0)).output == "ab"
    assert effects.all() == (["started", "produced"] if idempotent else ["produced", "started"])


@ray_only
async def test_a_graphs_agent_and_tools_node_have_their_own_actors(runner_for, effects):
    def note_process(*_):
        effects.add(os.getpid())
        return "noted"

    @tool(approval=True)
    def locate() -> str:
        return note_process()

    nodes = {"here": note_process, "agent": Agent("agent", ScriptedModel(note_process))}
    nodes |= {"model": ScriptedModel(call("locate")), "tools": ToolsNode([locate])}
    flow = wired(nodes, "START here agent model tools END", output_type=Message).compile()
    async with runner_for(flow) as runner:
        assert last_results([(await approve(runner, await runner.run("go"))).output]) == "noted"
    assert len(effects.all()) == len({*effects.all()} - {str(os.getpid())}) == 3


@ray_only
async def test_types_that_cannot_be_imported_join_and_hold_state_in_actors(runner_for):
    @dataclass
    class Sum:
        n: int

    @dataclass
    class Totals:
        sums: list[Sum] = field(default_factory=list)

    async def count(n: int) -> AsyncIterator[Sum]:
        for each in range(n):
            yield Sum(each)

    def keep(total: Sum, ctx: Context) -> None:
        ctx.state.sums.append(total)

    def last(_: None, ctx: Context) -> Sum:
        return ctx.state.sums[-1]

    register_joiner(Sum, lambda parts: Sum(sum(part.n for part in parts)))
    graph = wired({"a": count, "b": keep, "c": last}, "START a b c END", input_type=int, output_type=Sum, state=Totals)
    async with runner_for(graph.compile(interrupt_before=["c"])) as runner:
        assert (await approve(runner, await runner.run(4))).output == Sum(6)


@pytest.mark.parametrize("nested", [False, True])
async def test_without_a_runner_a_restarted_stream_repeats_no_effect(effects, nested):
    async def post(chunks: AsyncIterator[Chunk]) -> str:
        effects.add("posting")
        posted = ""
        async for text in text_of(chunks):
            if posted := posted + text:
                heard.set()
        return posted

    with ScriptedServer(Attempts(["void words", Wait(heard := threading.Event()), Drop()], "true words")) as server:
        model = OpenAIChat("any", base_url=server.url, api_key="k")
        with pytest.raises(ModelError, match="idempotent=True"):
            await line(model=model, post=line(post=post).compile() if nested else post).compile().invoke("go")
    assert effects.all() == ["posting"]
