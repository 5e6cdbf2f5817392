"""A cancel stops everything that it can, says what it could not, and leaves a true history."""

import asyncio
import threading
import time

import pytest
from fault_scenes import calling, held, program, refunder, results_in

from greenroom import (
    Agent,
    Approve,
    BaseAgent,
    Context,
    InvalidAnswer,
    InvalidInput,
    OpenAIChat,
    Operations,
    RunCancelled,
    tool,
)
from greenroom.testing import KeepAlive, ScriptedModel, ScriptedServer, Wait, call
from support import until

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)


async def text_of(run):
    return await anext(event.text async for event in run if event.type == "text")


async def cancelling(runner, run, mode, **options):
    """Begin a cancel, and return once the run's workers have heard of it."""
    sent = (await runner.store.find(run.tenant, run.id)).inbox_count
    cancel = asyncio.create_task(run.cancel(mode, **options))

    async def delivered():
        return (await runner.store.find(run.tenant, run.id)).inbox_count > sent

    await until(delivered)
    # Nothing shows that a gentle cancel has arrived, until it takes effect.
    await asyncio.sleep(0.3)
    return cancel


async def test_each_call_has_one_true_result_and_the_next_turn_is_accepted(runner_for, effects):
    async def quick() -> str:
        return "quickly done"

    def blocking() -> str:
        effects.add("blocking began")
        effects.block_until("release")
        return "too late"

    async def streaming():
        effects.add("streaming began")
        yield "part"
        await effects.wait_for("release")

    tools = [quick, held(effects), streaming, blocking, held(effects, "gated", approval=True)]
    calls = [call(name) for name in ("quick", "work", "streaming", "blocking", "gated")]
    with ScriptedServer(calls, "Next turn.") as server:
        async with runner_for(Agent("clerk", OpenAIChat("any", base_url=server.url), tools=tools)) as runner:
            run = runner.run("go", session="s")
            await anext(event async for event in run if getattr(event, "result", None))
            await until(lambda: len(effects.all()) == 3)
            result = await run.cancel(reason="Enough.")
            effects.add("release")
            assert (await runner.run("again", session="s")).output == "Next turn."
            assert await runner.interrupts() == []
    assert (result.status, result.unstopped) == ("cancelled", ("clerk/tools#1/blocking#4",))
    with pytest.raises(RunCancelled, match="Enough"):
        _ = result.output
    finished, *cut_off, never_made = results_in(server.requests[-1].messages)
    assert finished == "quickly done" and "before this call was made" in never_made
    assert ["may or may not" in each for each in cut_off] == [True] * 3
    assert not {"work ended", "gated began"} & set(effects.all())


async def test_a_cancel_from_another_process_closes_grandchildrens_connections(runner_for, store, effects):
    with ScriptedServer(["Thinking", KeepAlive()]) as server:
        bottom = Agent("bottom", OpenAIChat("any", base_url=server.url))
        middle = calling([bottom.as_tool()], *[call("bottom", request="go")] * 2, name="middle")
        async with runner_for(calling([middle.as_tool()], *[call("middle", request="go")] * 2)) as runner:
            run = runner.run("go", run_id="r")
            await until(lambda: server.open_streams == 4)
            async with program("cancel_from_afar", store, effects) as process:
                assert await process.stdout.read() == b"cancelled\n"
            result = await run
            await until(lambda: server.open_streams == 0, seconds=10)
            assert (await runner.resume("r")).status == "cancelled"
    assert (result.error.message, result.unstopped, len(server.requests)) == ("From afar.", (), 4)


@local_only
async def test_text_already_shown_is_kept(runner_for):
    async with runner_for(Agent("clerk", ScriptedModel(["Well", Wait(60), " then"]))) as runner:
        run = runner.run("go", session="s")
        assert await text_of(run) == "Well"
        await run.cancel()
        _, said = await runner.history("s")
        assert (said.text, said.finish_reason) == ("Well\n\n[This reply was cut off.]", "cut")
        assert await text_of(runner.attach(run.id)) == "Well"


@local_only
async def test_a_sync_step_that_ends_in_time_is_recorded_and_its_tool_stops_there(runner_for, effects):
    def pay() -> str:
        effects.add("pay")
        effects.block_until("release")
        return "paid"

    async def checkout(ctx: Context) -> str:
        await ctx.step("pay", pay)
        effects.add("carried on")
        return "done"

    async with runner_for(calling([pay, checkout], call("pay"), call("checkout"))) as runner:
        run = runner.run("go", session="s")
        await effects.wait_for("pay", times=2)
        cancel = await cancelling(runner, run, "now")
        effects.add("release")
        assert (await cancel).unstopped == ()
        assert results_in(await runner.history("s"))[0] == "paid"
    assert "carried on" not in effects.all()


@local_only
@pytest.mark.parametrize(
    ("mode", "during", "roles", "worked"),
    [
        ("after_model", "model", ["assistant", "tool"], False),
        ("safe_point", "model", ["assistant", "tool"], False),
        ("after_tools", "model", ["assistant", "tool"], True),
        ("safe_point", "tools", ["assistant", "tool"], True),
        ("after_model", "tools", ["assistant", "tool", "assistant", "tool"], True),
    ],
)
async def test_a_gentle_cancel_stops_at_its_point(runner_for, effects, mode, during, roles, worked):
    spoken = threading.Event()
    model = ScriptedModel(["On it.", Wait(spoken), call("work")], call("work"), "Never said.")
    async with runner_for(Agent("clerk", model, tools=[held(effects)])) as runner:
        run = runner.run("go", session="s")
        await text_of(run)
        if during == "tools":
            spoken.set()
            await effects.wait_for("work began")
        cancel = await cancelling(runner, run, mode, timeout=None)
        spoken.set()
        effects.add("release")
        assert (await cancel).status == "cancelled"
        history = await runner.history("s")
    assert [each.role for each in history[1:]] == roles
    assert effects.count("work began") == results_in(history).count("worked") == worked


@local_only
async def test_a_gentle_cancel_reaches_a_sub_agent(runner_for, effects):
    clerk = Agent("clerk", ScriptedModel(call("work"), call("work"), "Done."), tools=[held(effects)])
    async with runner_for(calling([clerk.as_tool()], call("clerk", request="go"), name="lead")) as runner:
        run = runner.run("go")
        await effects.wait_for("work began")
        cancel = await cancelling(runner, run, "safe_point")
        effects.add("release")
        assert (await cancel).status == "cancelled"
    assert effects.all() == ["work began", "release", "work ended"]


@local_only
async def test_a_gentle_cancel_escalates_and_a_later_one_cannot_put_that_off(runner_for, effects):
    async with runner_for(calling([held(effects)], call("work"))) as runner:
        run = runner.run("go")
        await effects.wait_for("work began")
        cancel = await cancelling(runner, run, "after_tools", timeout=0.7)
        result = await asyncio.wait_for(run.cancel("after_tools", timeout=None), 10)
        assert result.status == (await cancel).status == "cancelled"
    assert effects.all() == ["work began"]


@local_only
async def test_paused_and_queued_runs_are_cancelled_without_their_code(runner_for, store, effects):
    async with runner_for(refunder(effects)) as runner, Operations(store) as operations:
        (approval,) = (await runner.run("one", run_id="paused", session="s")).interrupts
        queued = runner.run("two", session="s", on_busy="queue")
        await queued.recorded()
        assert (await operations.cancel(queued.id)).status == (await queued).status == "cancelled"
        assert (await operations.cancel("paused", mode="after_tools")).status == "cancelled"
        with pytest.raises(InvalidAnswer):
            await runner.resume("paused", {approval.id: Approve()})
        assert (await runner.run("three", session="s")).status == "paused"
        assert [each.text for each in await runner.history("s") if each.role == "user"] == ["one", "three"]
    assert effects.all() == []


@local_only
async def test_a_bad_or_late_cancel_changes_nothing(runner_for):
    async with runner_for(Agent("clerk", ScriptedModel("Done."))) as runner:
        await (run := runner.run("go"))
        for options in [{"mode": "soon"}, {"timeout": "5"}, {"timeout": float("nan")}, {"reason": 5}]:
            with pytest.raises(InvalidInput, match=next(iter(options))):
                await run.cancel(**options)
        assert (await run.cancel()).output == "Done."


@local_only
async def test_children_that_raise_or_cancel_themselves_fail_alone(runner_for):
    def reply(messages):
        if error := {"raise": ValueError("broken"), "cancel": asyncio.CancelledError()}.get(messages[0].text):
            raise error
        return "fine"

    calls = [call("child", request=request) for request in ("raise", "a", "cancel", "b")]
    async with runner_for(calling([Agent("child", ScriptedModel(reply)).as_tool()], *calls)) as runner:
        results = (await runner.run("go")).output.split(" | ")
    assert [each.partition(":")[0] for each in results] == ["Error", "fine", "Error", "fine"]


async def test_closing_lets_effects_finish_and_leaves_the_run_resumable(runner_for, effects):
    clerk = calling([held(effects)], call("work"))
    lead = calling([clerk.as_tool()], call("clerk", request="go"), name="lead")
    async with runner_for(lead) as runner:
        runner.run("go", run_id="r")
        await effects.wait_for("work began")
        asyncio.get_running_loop().call_later(0.3, effects.add, "release")
    async with runner_for(lead, host="local") as runner:
        (run,) = await runner.recover()
        assert (await run).output == "worked"
    assert effects.all() == ["work began", "release", "work ended"]


@local_only
async def test_closing_lets_a_custom_agents_step_finish_and_starts_no_other(runner_for, effects):
    class Clerk(BaseAgent):
        async def run(self, messages, ctx):
            async def work() -> str:
                effects.add("began")
                await effects.wait_for("release")
                return "worked"

            return f"{await ctx.step('first', work)} {await ctx.step('second', work)}"

    async with runner_for(Clerk("clerk")) as runner:
        runner.run("go", run_id="r")
        await effects.wait_for("began")
        asyncio.get_running_loop().call_later(0.3, effects.add, "release")
    assert effects.count("began") == 1
    async with runner_for(Clerk("clerk")) as runner:
        assert (await runner.resume("r")).output == "worked worked"
    assert effects.count("began") == 2


@local_only
async def test_a_call_that_crosses_the_order_to_close_is_not_begun(runner_for, effects):
    closing = asyncio.Event()

    async def dawdle() -> bool:
        """Block the loop while the order goes out, and again once the call has."""
        effects.add("deciding")
        await closing.wait()
        await asyncio.sleep(0)
        time.sleep(0.1)
        asyncio.get_running_loop().call_later(0, time.sleep, 0.2)
        return False

    agent = calling([held(effects, approval=dawdle)], call("work"))
    async with runner_for(agent) as runner:
        runner.run("go", run_id="r")
        await effects.wait_for("deciding")
        closing.set()
    assert effects.all() == ["deciding"]
    effects.add("release")
    async with runner_for(agent) as runner:
        assert (await runner.resume("r")).output == "worked"


@local_only
async def test_closing_amid_many_calls_leaves_no_outcome_unknown(runner_for, effects):
    @tool
    async def pay(ctx: Context) -> str:
        effects.add(f"{ctx.run_id} {ctx.address}")
        await asyncio.sleep(0.02)
        return "paid"

    agent = Agent("clerk", ScriptedModel(*[call("pay")] * 4, "Done."), tools=[pay])
    for closing in range(4):
        async with runner_for(agent) as runner:
            await runner.recover()
            await asyncio.gather(*(runner.run("go").recorded() for _ in range(10)))
            await until(lambda seen=closing * 25: len(effects.all()) > seen)
    async with runner_for(agent) as runner:
        await asyncio.gather(*await runner.recover())
        assert {each.status for each in await runner.runs()} == {"completed"}
    assert len(effects.all()) == len(set(effects.all())) == 160
