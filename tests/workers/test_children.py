"""Spawning child runs, and directing them."""

import asyncio
from datetime import timedelta

import pytest

from greenroom import (
    Agent,
    Approve,
    Chain,
    Context,
    DefinitionError,
    InvalidAnswer,
    InvalidInput,
    Limits,
    NeedsRunner,
    Operations,
    Redact,
    RunCancelled,
    Runner,
    RunNotFound,
    StepFailed,
    tool,
)
from greenroom.cli.commands.show import show
from greenroom.testing import Clock, ScriptedModel, call, check_crashes
from support import call_then_report, until


def graph(function, **options):
    return Chain(name=function.__name__).then(function, **options).compile()


def fan_out(child):
    async def parent(items: list, ctx: Context) -> list:
        children = [await ctx.spawn(child, item) for item in items]
        return [await each.result() for each in children]

    return graph(parent)


async def double(number: int) -> int:
    return 2 * number


async def listen(name: str, ctx: Context) -> str:
    return await ctx.receive(name, str)


async def inquire(question: str, ctx: Context) -> int:
    return await ctx.ask(question, int)


DOUBLE, LISTEN, INQUIRE = graph(double), graph(listen), graph(inquire)


def add_up(numbers: list[int], ctx: Context) -> int:
    return sum(child.result_sync() for child in [ctx.spawn_sync(DOUBLE, each) for each in numbers])


@pytest.fixture
def clock():
    with Clock() as clock:
        yield clock


@pytest.fixture
def local(store):
    return lambda root, **options: Runner(root, **{"host": "local", "store": store, **options})


async def statuses(runner, run_id="r"):
    return [each.status for each in await runner.children(run_id)]


async def test_a_child_is_a_run_of_its_own(runner_for):
    async with runner_for(graph(add_up)) as runner:
        assert (await runner.run([1, 1, 5], run_id="r", tenant="t")).output == 14
        children = await runner.children("r", tenant="t")
        assert [(each.root, each.parent) for each in children] == [("add_up/double", "r")] * 3
        assert [(await runner.attach(each.run_id, tenant="t")).output for each in children] == [2, 2, 10]
        news = [(each.run_id, each.status) async for each in runner.attach("r", tenant="t") if each.type == "child"]
        assert sorted(news) == sorted((each.run_id, now) for each in children for now in ("running", "completed"))
        with pytest.raises(RunNotFound):
            await runner.summary(children[0].run_id)


async def test_a_waiting_tree_is_only_rows_and_another_worker_wakes_it(location, clock):
    root = fan_out(fan_out(LISTEN))
    async with Runner(root, store=location, host="local") as first:
        first.run([["a"], ["b"]], run_id="r").task.add_done_callback(lambda _: None)
        await clock.until_waiting(first, "r")
        leaves = [(await first.children(each.run_id))[0].run_id for each in await first.children("r")]
    async with Operations(location) as outside:
        await outside.send(leaves[1], "b", "two")
        await outside.send(leaves[0], "a", "one")
    async with (
        Runner(root, store=location, host="local") as one,
        Runner(root, store=location, host="local") as two,
        one.working(),
        two.working(),
    ):
        assert (await one.attach("r")).output == [["one"], ["two"]]
        assert await two.count() == 5
        assert await two.prune(timedelta()) == 5


async def test_a_sleeping_child_wakes_its_tree(local, clock):
    async def nap(days: int, ctx: Context) -> int:
        await ctx.sleep(timedelta(days=days))
        return days

    async with local(fan_out(graph(nap))) as runner:
        run = runner.run([2, 1], run_id="r")
        for expected in ["waiting", "waiting"], ["waiting", "completed"]:
            await clock.until_waiting(runner, "r")
            assert await statuses(runner) == expected
            assert await runner.prune(timedelta()) == 0
            clock.advance(timedelta(days=1))
        assert (await run).output == [2, 1]


async def test_a_childs_questions_are_its_parents_and_are_answered_all_or_none(location):
    async with Runner(fan_out(INQUIRE), store=location, host="local") as runner:
        paused = await runner.run(["a", "b", "c"], run_id="r", session="s")
        a, b, c = paused.interrupts
        assert [each.address for each in paused.interrupt_tree.children[0].children] == [
            f"parent/parent#1/inquire#{number}/inquire#1" for number in (1, 2, 3)
        ]
        assert {each.id for each in await runner.interrupts(session="s")} == {a.id, b.id, c.id}
        assert [await runner.count("interrupts", root=root) for root in ("parent", "other")] == [3, 0]
        assert len(await runner.store.due_notices(["parent"], 9)) == 3
        with pytest.raises(InvalidAnswer):
            await runner.resume("r", {a.id: 1, b.id: "many"})
        assert await runner.interrupts("r") == [a, b, c]
        child = (await runner.children("r"))[1]
        assert (await runner.resume(child.run_id, {b.id: 2})).output == 2
        assert (await runner.resume("r", {a.id: 1, c.id: 3})).output == [1, 2, 3]


async def test_a_parent_sends_steers_and_cancels(local):
    @tool
    async def hold(ctx: Context) -> str:
        """Wait."""
        return await ctx.receive("go", str)

    model = ScriptedModel(lambda messages: messages[-1].text if len(messages) > 1 else call("hold"))
    agent = Agent("agent", model, tools=[hold])

    async def parent(text: str, ctx: Context) -> list[str]:
        steered, dropped = await ctx.spawn(agent, "Start."), await ctx.spawn(LISTEN, "never")
        await ctx.receive("held", None)
        await steered.steer(text)
        await steered.send("go", "on")
        with pytest.raises(InvalidInput, match="Only an Agent"):
            await dropped.steer(text)
        await dropped.cancel("Not needed.")
        with pytest.raises(RunCancelled, match="Not needed"):
            await dropped.result()
        return [await ctx.child(steered.id, str).result(), await dropped.status()]

    with Clock() as clock:
        async with local(graph(parent)) as runner:
            run = runner.run("Turn left.", run_id="r")
            await clock.until_waiting(runner, "r")
            await runner.send("r", "held")
            assert (await run).output == ["Turn left.", "cancelled"]
            assert (await run).cancelled_children == ()


async def test_a_parent_that_ends_cancels_its_children_and_says_so(local):
    middle = fan_out(LISTEN)

    async def parent(_: str, ctx: Context) -> str:
        return (await ctx.spawn(middle, ["never"])).id

    async with local(graph(parent)) as runner:
        result = await runner.run("")
        assert result.cancelled_children == (result.output,)
        assert {each.status for each in await runner.runs() if each.parent} == {"cancelled"}


async def test_a_tree_is_cancelled_from_a_process_without_its_code(local, store):
    async with local(fan_out(fan_out(INQUIRE))) as runner:
        await runner.run([["a"], ["b"]], run_id="r")
        first, _ = await runner.interrupts()
    async with Operations(store) as outside:
        assert (await outside.cancel(first.run_id)).status == "cancelled"
        assert len((await outside.cancel("r")).cancelled_children) == 2
        assert ([each.status for each in await outside.runs()], await outside.interrupts()) == (["cancelled"] * 5, [])


async def test_one_pause_holds_the_whole_tree(local):
    began, enough = asyncio.Event(), asyncio.Event()

    def script(messages):
        began.set()
        return "Done." if enough.is_set() else call("tick")

    @tool
    async def tick() -> None:
        """Let time pass."""
        await asyncio.sleep(0.01)

    async with local(fan_out(Agent("busy", ScriptedModel(script), tools=[tick], max_iterations=10**6))) as runner:
        run = runner.run(["a", "b"], run_id="r")
        await until(began.is_set)
        (hold,) = (await run.pause()).interrupts
        assert await runner.interrupts() == [hold]
        enough.set()
        assert (await runner.resume("r", {hold.id: Approve()})).output == ["Done."] * 2


async def test_resuming_a_failed_parent_takes_up_its_children_again(local):
    broken = [True]

    async def fragile(name: str, ctx: Context) -> str:
        if name == "first" and broken[0]:
            raise ValueError("down")
        return name if name == "first" else await ctx.receive("go", str)

    async with local(fan_out(graph(fragile))) as runner:
        failed = await runner.run(["first", "second"], run_id="r")
        with pytest.raises(StepFailed, match="down"):
            _ = failed.output
        assert await statuses(runner) == ["failed", "cancelled"]
        with pytest.raises(InvalidInput, match="top of its tree"):
            await runner.resume((await runner.children("r"))[0].run_id)
        broken[0] = False
        run = runner.resume("r")
        await until(lambda: _is(runner, ["completed", "waiting"]))
        await runner.send(failed.cancelled_children[0], "go", "on")
        assert (await run).output == ["first", "on"]


async def _is(runner, expected):
    return await statuses(runner) == expected


async def test_a_tree_has_one_budget_and_its_usage_is_counted_once(local):
    @tool(approval=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    clerk = Agent("clerk", ScriptedModel(call_then_report(call("pay"))), tools=[pay])
    async with local(fan_out(fan_out(clerk))) as runner:
        result = await runner.run([["a", "b"], ["c"]], run_id="r", limits=Limits(model_calls=4))
        assert (result.status, result.usage.model_calls) == ("paused", 3)
        result = await runner.resume("r", {each.id: Approve() for each in result.interrupts})
        assert (result.error.code, result.usage.model_calls) == ("limit", 4)
        result = await runner.resume("r", limits=Limits(model_calls=6))
        assert result.output == [["paid", "paid"], ["paid"]]
        assert result.usage == result.usage_by_agent["clerk"] == await runner.usage()
        assert [each.usage.model_calls for each in await runner.children("r")] == [4, 2]


async def sign(name: str, ctx: Context) -> str:
    await ctx.files.edit("list", "END", "x END")
    await ctx.files.write(name, await ctx.ask(name))
    return name


@pytest.mark.slow
async def test_children_share_the_workspace_and_each_spawn_happens_once_wherever_it_crashes():
    effects = []

    async def note(name: str, ctx: Context) -> str:
        await ctx.files.edit("list", "END", "x END")
        await ctx.sleep(60)
        await ctx.step("note", effects.append, name)
        return name

    report = await check_crashes(fan_out(graph(note, idempotent=True)), ["a"], effects=effects, files={"list": "END"})
    assert report, report
    assert report.undisturbed.files == {"list": "x END"}


@pytest.mark.slow
async def test_a_fork_has_its_own_copy_of_the_tree_at_every_cursor(local):
    async with local(fan_out(graph(sign, idempotent=True))) as runner:

        async def finish(run):
            result = await run
            while result.status == "paused":
                result = await runner.resume(run.id, {each.id: "yes" for each in result.interrupts})
            return result

        original = await finish(runner.run(["a", "b"], run_id="r", files={"list": "END"}))
        for cursor in range(1, original.cursor + 1):
            fork = await finish(runner.fork("r", at=cursor))
            assert (fork.output, await statuses(runner, fork.run_id)) == (["a", "b"], ["completed"] * 2)
            assert await runner.files(fork.run_id) == {"a": "yes", "b": "yes", "list": "x x END"}
        with pytest.raises(InvalidInput, match="forked whole"):
            await runner.fork((await runner.children("r"))[0].run_id, at=1)


async def test_the_command_line_shows_children_and_waits(local, store, clock, capsys):
    async with local(fan_out(LISTEN)) as runner:
        run = runner.run(["go"], run_id="r")
        await clock.until_waiting(runner, "r")
        (child,) = await runner.children("r")
        await show("r", store=store)
        await show(child.run_id, store=store)
        shown = " ".join(capsys.readouterr().out.split())
        await run.cancel()
    assert f"Child {child.run_id} waiting parent/listen" in shown
    for part in f"still waits for run {child.run_id}", "child of r", "still waits for the message go":
        assert part in shown


async def test_a_closing_runner_leaves_a_tree_at_work_for_the_next(local):
    began, ready = asyncio.Event(), asyncio.Event()

    async def script(messages):
        began.set()
        await until(ready.is_set)
        return "Done."

    root = fan_out(Agent("slow", ScriptedModel(script)))
    async with local(root) as first:
        first.run(["a"], run_id="r").task.add_done_callback(lambda _: None)
        await until(began.is_set)
    ready.set()
    async with local(root) as second:
        assert (await second.resume("r")).output == ["Done."]
        assert await statuses(second) == ["completed"]


async def descend(depth: int, ctx: Context) -> int:
    return await (await ctx.spawn(DESCEND, depth + 1)).result()


DESCEND = graph(descend)


async def test_a_tree_is_only_so_deep(local):
    async with local(DESCEND) as runner:
        assert "8 levels" in (await runner.run(0)).error.message
        assert await runner.count() == 9


async def test_what_cannot_be_spawned_is_refused_with_the_fix(local):
    async def improvise(_: str, ctx: Context) -> None:
        await ctx.spawn(graph(double), 1)

    secretive = Agent("secretive", ScriptedModel("Hi."), middleware=[Redact(r"\d+")])
    for root, fix in (graph(improvise), "Build it before"), (fan_out(secretive), "Move them there"):
        async with local(root) as runner:
            with pytest.raises(DefinitionError, match=fix):
                _ = (await runner.run("" if root.name == "improvise" else ["Hello."])).output
    with pytest.raises(NeedsRunner):
        await fan_out(DOUBLE).invoke([1])
