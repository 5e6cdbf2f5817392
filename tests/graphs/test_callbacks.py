import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from greenroom import END, START, Agent, Approve, Callback, DefinitionError, Graph, StepFailed, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until

local = pytest.mark.parametrize("host", ["local"], indirect=True)


def line(*components, **options):
    """Nodes n0, n1, ... in a row. The last gets the options."""
    graph, before = Graph(object, object), START
    for number, component in enumerate(components):
        graph.add_node(f"n{number}", component, **(options if number == len(components) - 1 else {}))
        graph.add_edge(before, before := f"n{number}")
    graph.add_edge(before, END)
    return graph.compile()


async def same(value):
    return value


async def letters(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter


class Log(Callback):
    def __init__(self):
        self.seen = []

    async def on_start(self, info, input):
        self.seen.append(("start", info.kind, info.name, input))
        return info.address

    def on_end(self, info, output, started):
        self.seen.append(("end", info.kind, info.name, output, started == info.address))

    async def on_error(self, info, error, started):
        self.seen.append(("error", info.kind, error.code))

    async def on_pause(self, info, interrupts, started):
        self.seen.append(("pause", info.kind, [each.kind for each in interrupts]))

    async def on_suspend(self, info, started):
        self.seen.append(("suspend", info.kind, started == info.address))


async def test_each_start_is_closed_and_a_node_keeps_its_handlers_to_itself():
    everywhere, below = Log(), Log()
    flow = line(same, line(same), callbacks=[below])
    assert await flow.invoke(1, callbacks=[everywhere]) == 1
    assert below.seen == [
        ("start", "graph", flow.name, 1),
        ("start", "node", "n0", 1),
        ("end", "node", "n0", 1, True),
        ("end", "graph", flow.name, 1, True),
    ]
    assert len(everywhere.seen) == 8 and everywhere.seen[3:7] == below.seen


async def test_an_error_is_seen_at_each_level():
    with pytest.raises(StepFailed):
        await line(lambda value: 1 / value).invoke(0, callbacks=[log := Log()])
    assert log.seen[2:] == [("error", "node", StepFailed.code), ("error", "graph", StepFailed.code)]


async def test_a_handler_cannot_fail_change_or_stall_a_run(caplog):
    class Unruly(Callback):
        timeout = 0.01

        async def on_start(self, info, input):
            input.clear()
            raise SystemExit

        async def on_end(self, info, output, started):
            output.clear()
            await asyncio.Event().wait()

    before = asyncio.all_tasks()
    assert await line(same).invoke([1], callbacks=[Unruly()]) == [1]
    assert "Unruly.on_start failed" in caplog.text and "Unruly.on_end failed" in caplog.text
    assert asyncio.all_tasks() == before


async def test_streams_are_copied_and_no_producer_waits_for_a_handler():
    text, heard, finished = "ab" * 200, {}, asyncio.Event()

    async def shout(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for chunk in chunks:
            yield chunk.upper()
        finished.set()

    class Late(Callback):
        async def on_stream_out(self, info, chunks):
            await finished.wait()
            heard["out", info.name] = [chunk async for chunk in chunks]

        def on_stream_in(self, info, chunks):
            heard["in", info.name] = list(chunks)

    flow = line(letters, shout)
    assert await flow.stream(text, callbacks=[Late()]).join() == text.upper()
    small, large = list(text), list(text.upper())
    assert heard == {("out", "n0"): small, ("in", "n1"): small, ("out", "n1"): large, ("out", flow.name): large}


async def test_a_cancel_ends_the_copy_and_leaves_no_task():
    heard = []

    async def endless(_: str) -> AsyncIterator[str]:
        yield "a"
        await asyncio.Event().wait()

    class Reader(Log):
        async def on_stream_out(self, info, chunks):
            heard.append([chunk async for chunk in chunks])

    before = asyncio.all_tasks()
    async with line(endless, callbacks=[reader := Reader()]).stream("") as stream:
        assert await anext(stream) == "a"
    assert heard == [["a"]] and reader.seen[-1] == ("error", "node", "cancelled")
    assert asyncio.all_tasks() == before


@local
async def test_a_pause_is_no_error_and_a_replay_is_silent(runner_for):
    @tool(approval=True)
    def pay(amount: int) -> str:
        return "paid"

    first, second, unrelated = Log(), Log(), Log()
    agent = Agent("clerk", ScriptedModel(call_then_report(call("pay", amount=3))), tools=[pay])
    async with runner_for(agent) as runner:
        paused = await runner.run("go", callbacks=[first])
        await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()}, callbacks=[second])
        await runner.run("go", callbacks=[unrelated])
    assert [each[:2] for each in first.seen[:3]] == [("start", "agent"), ("start", "model"), ("end", "model")]
    assert first.seen[3:] == [("pause", "agent", ["approval"]), ("suspend", "agent", True)]
    assert sorted(each[1] for each in second.seen if each[0] == "start") == ["agent", "model", "tool"]
    assert ("start", "tool", "pay", {"amount": 3}) in second.seen


@local
async def test_an_agent_tool_is_seen_as_both_and_a_slow_handler_holds_no_result_back(runner_for):
    heard, released = [], asyncio.Event()

    class Slow(Log):
        async def on_start(self, info, input):
            await released.wait()
            heard.append((info.kind, info.name, info.type))

    clerk = Agent("clerk", ScriptedModel("Hi."))
    lead = Agent("lead", ScriptedModel(call_then_report(call("clerk", request="?"))), tools=[clerk.as_tool()])
    async with runner_for(lead, callbacks=[Slow()]) as runner:
        assert (await runner.run("go")).output == "Hi."
        released.set()
    assert {("tool", "clerk", "AgentTool"), ("agent", "clerk", "Agent")} < set(heard)
    assert heard.count(("model", "scripted", "ScriptedModel")) == 3


@pytest.mark.parametrize("callbacks", [Log(), [Log], [print], [type("Typo", (Callback,), {"on_finish": print})()]])
def test_what_is_no_list_of_handlers_is_refused(callbacks):
    with pytest.raises(DefinitionError, match=r"callbacks=\[|on_finish would never"):
        line(same, callbacks=callbacks)


@pytest.mark.parametrize("host", ["ray"], indirect=True)
async def test_every_scope_fires_in_actors_and_outlives_the_runner_actor(runner_for, effects, store):
    import ray

    class Note(Callback):
        def __init__(self, scope):
            self.scope = scope

        def on_start(self, info, input):
            effects.add(f"{self.scope} {info.kind} {info.tenant} {os.getpid() != caller}")

    async def gate(text):
        effects.add("waiting")
        await effects.wait_for("open")
        return text

    caller, scope = os.getpid(), "secret-of-the-run"
    graph = Graph(str, str)
    graph.add_node("gate", gate, idempotent=True)
    graph.add_node("clerk", Agent("clerk", ScriptedModel("Hi.")), callbacks=[Note("node")])
    for edge in (START, "gate"), ("gate", "clerk"), ("clerk", END):
        graph.add_edge(*edge)
    async with runner_for(graph.compile(), callbacks=[Note("global")]) as runner:
        with pytest.raises(DefinitionError, match="cannot be sent"):
            runner.run("go", callbacks=[Note(threading.Lock())])
        run = runner.run("go", tenant="acme", callbacks=[Note(scope)])
        await effects.wait_for("waiting")
        actors = ray._private.state.actors().values()
        (pid,) = [each["Pid"] for each in actors if (each["ActorClassName"], each["State"]) == ("RunnerActor", "ALIVE")]
        os.kill(pid, signal.SIGKILL)
        await until(lambda: effects.count("waiting") == 2)
        effects.add("open")
        assert (await run).output == "Hi."
    for kind in "agent", "model":
        assert [effects.count(f"{each} {kind} acme True") for each in ("global", scope, "node")] == [1, 1, 1]
    assert effects.count(f"{scope} node acme True") == 2 and not effects.count("node node acme True")
    assert not any(scope.encode() in file.read_bytes() for file in Path(store).parent.glob("runs.db*"))
