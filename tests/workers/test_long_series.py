"""A run's later messages and approvals cost what its first ones do."""

import asyncio
from contextlib import suppress
from random import Random

import pytest

from greenroom import END, START, Agent, Approve, Chain, Context, Expired, Graph, Operations, Runner, tool
from greenroom.core.addresses import ROOT_SCOPE
from greenroom.testing import Clock, ScriptedModel, call, check_crashes
from support import until


def root(function):
    return Chain(name="r").then(function).compile()


async def with_backlog(graph, location, count):
    """Leave a run that waits, with all its messages unread."""
    async with Runner(graph, store=location, host="local") as runner:
        await runner.run(count, run_id="r").recorded()
        await Clock().until_waiting(runner, "r")
    async with Operations(location) as client:
        for number in range(count):
            await client.send("r", "n", number)


async def at_hand(runner, run_id):
    """How many interrupts, and records of its root's steps, the run's next owner has to read."""
    key = (await runner.store.find("default", run_id)).key
    return len((await runner.store.inbox(key, "live")).interrupts), len((await runner.store.scope(key, ROOT_SCOPE))[1])


async def test_a_backlog_is_received_in_one_entry(location):
    entries = []

    async def gather(count: int, ctx: Context) -> list[int]:
        entries.append(count)
        return [await ctx.receive("n", int) for _ in range(count)]

    await with_backlog(root(gather), location, 70)
    entries.clear()
    async with Runner(root(gather), store=location, host="local") as runner:
        assert (await runner.resume("r")).output == list(range(70))
    assert len(entries) == 1


@pytest.mark.parametrize("stop", ["pause", "drain"])
async def test_a_function_that_is_stopped_amid_its_backlog_loses_nothing(store, effects, stop):
    async def note(number: int) -> int:
        effects.add(number)
        await effects.wait_for("go")
        return number

    async def gather(count: int, ctx: Context) -> list[int]:
        return [await ctx.step("note", note, await ctx.receive("n", int)) for _ in range(count)]

    await with_backlog(root(gather), store, 20)
    async with Runner(root(gather), store=store, host="local") as runner:
        runner.resume("r")
        await effects.wait_for("0")
        key = (await runner.store.find("default", "r")).key
        stopping = asyncio.ensure_future(runner.pause("r") if stop == "pause" else runner.drain())

        async def is_told():
            return runner.draining or (await runner.store.inbox(key)).notes

        await until(is_told)
        effects.add("go")
        await stopping
    async with Runner(root(gather), store=store, host="local") as runner:
        holds = await runner.interrupts("r")
        assert {each.kind for each in holds} <= {"breakpoint"}
        assert (await runner.resume("r", {each.id: Approve() for each in holds})).output == list(range(20))
    assert effects.all() == ["0", "go", *map(str, range(1, 20))]


async def test_a_function_cannot_walk_away_from_a_wait(store):
    async def impatient(_: int, ctx: Context) -> list[int]:
        late = asyncio.ensure_future(ctx.receive("late", int))
        await asyncio.sleep(0)
        late.cancel()
        return [each for each in await asyncio.gather(late, return_exceptions=True) if isinstance(each, int)]

    async with Runner(root(impatient), store=store, host="local") as runner:
        run = runner.run(0)
        await Clock().until_waiting(runner, run.id)
        await runner.send(run.id, "late", 7)
        assert (await run).output == [7]


async def test_a_loop_keeps_only_its_latest_wait_at_hand(store):
    async def take(left: int, ctx: Context) -> int:
        return left - await ctx.receive("n", int)

    graph = Graph(int, int, name="loop")
    graph.add_node("take", take).add_edge(START, "take")
    graph.add_branch("take", lambda left: "take" if left else END, ["take", END])
    async with Runner(graph.compile(), store=store, host="local") as runner:
        run = runner.run(11)
        await run.recorded()
        for _ in range(10):
            await runner.send(run.id, "n", 1)
        await Clock().until_waiting(runner, run.id)
        assert (await at_hand(runner, run.id))[0] == 1
        await runner.send(run.id, "n", 1)
        assert (await run).output == 0


@pytest.mark.parametrize("seed", range(3))
async def test_a_function_that_is_put_away_again_and_again_gets_each_message_once(store, seed):
    random, clock, broken = Random(seed), Clock(), [True]
    sent = [random.choice(["", "", "." * 600]) + str(number) for number in range(90)]

    async def gather(count: int, ctx: Context) -> list[str]:
        received = []
        for _ in range(count):
            received += await asyncio.gather(ctx.receive("a", str), ctx.receive("b", str))
            with suppress(Expired):
                received.append(await ctx.receive("never", str, timeout=0))
        await ctx.receive("end", str)
        if broken and broken.pop():
            raise RuntimeError("Not yet.")
        return await ctx.step("copy", list, received)

    graph = Chain(name="r").then(gather, idempotent=True).compile()
    async with Runner(graph, store=store, host="local") as one, Runner(graph, store=store, host="local") as other:
        await (run := one.run(len(sent) // 2, run_id="r")).recorded()
        for number, text in enumerate(sent):
            runner = random.choice([one, other])
            if random.random() < 0.1:
                await runner.send("r", "ab"[number % 2], ["not text"])
            await runner.send("r", "ab"[number % 2], text)
            if random.random() < 0.06:
                await clock.until_waiting(runner, "r")
        await clock.until_waiting(one, "r")
        waits_at_hand, _ = await at_hand(one, "r")
        await one.send("r", "end", "")
        assert (await run).status == "failed"
        result = await other.resume("r")
        assert result.output == (await one.fork("r", at=result.cursor - 2)).output == sent
    assert waits_at_hand < 80


async def test_folded_waits_survive_a_crash_at_any_write(monkeypatch):
    monkeypatch.setattr("greenroom.core.steps.waits.FOLD_AFTER", 1)

    async def gather(count: int, ctx: Context) -> list[int]:
        received = []
        for _ in range(count):
            received.append(await ctx.receive("n", int))
            await ctx.sleep(60)
        return received

    report = await check_crashes(root(gather), 3, messages=[("n", number) for number in range(3)])
    assert report.ok and report.crashes and report.undisturbed.output == [0, 1, 2], report


def clerk(effects, calls, padding=""):
    @tool(approval=True)
    async def refund(number: int) -> str:
        """Pay money back."""
        effects.add(number)
        return f"{number}{padding}"

    model = ScriptedModel(*(call("refund", number=number) for number in range(calls)), "Done.")
    return Agent("clerk", model, description="Refunds.", tools=[refund], max_iterations=100)


@pytest.mark.parametrize("nested", [False, True])
async def test_answered_approvals_are_not_read_again_and_can_still_be_repeated(store, effects, nested):
    agent = clerk(effects, 13)
    if nested:
        agent = Agent("lead", ScriptedModel(call("clerk", request="Go."), "Done."), tools=[agent.as_tool()])
    async with Runner(agent, store=store, host="local") as runner:
        result, given, sizes = await runner.run("Go."), [], []
        while result.interrupts:
            sizes.append(await at_hand(runner, result.run_id))
            given.append({result.interrupts[0].id: Approve()})
            result = await runner.resume(result.run_id, given[-1])
        await runner.answer(result.run_id, given[0])
    assert sizes[-1] == sizes[4] and effects.all() == [*map(str, range(13))]


@pytest.mark.parametrize("seed", range(3))
async def test_a_long_conversation_is_right_whichever_worker_kept_it(store, effects, seed):
    agent, random = clerk(effects, 14, "." * 3000), Random(seed)
    async with Runner(agent, store=store, host="local") as a, Runner(agent, store=store, host="local") as b:
        result = await a.run("Go.", session="s")
        while result.interrupts:
            result = await random.choice([a, a, b]).resume(result.run_id, {result.interrupts[0].id: Approve()})
        history, requests = await a.history("s"), await a.requests(result.run_id)
    assert (result.output, len(history), effects.all()) == ("Done.", 30, [*map(str, range(14))])
    sent = [[(each.text, each.tool_calls, each.tool_results) for each in request.messages] for request in requests]
    said = [(each.text, each.tool_calls, each.tool_results) for each in history]
    assert sent == [said[:count] for count in range(1, 30, 2)]
