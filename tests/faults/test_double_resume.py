"""However a run is resumed, and by however many, its effects happen once."""

import asyncio
import time

import pytest
from fault_scenes import LEASE_HOLDERS, calling, held, program, refunder

from greenroom import Approve, Context, Runner, SessionBusy
from greenroom.testing import call

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


async def test_a_step_before_a_pause_and_its_sibling_run_once(runner_for, effects):
    async def careful(ctx: Context) -> str:
        await ctx.step("bump", lambda: effects.add("step"))
        return await ctx.ask("Go on?")

    def sibling() -> str:
        effects.add("sibling")
        return "bumped"

    clerk = calling([careful, sibling], call("careful"), call("sibling"))
    lead = calling([clerk.as_tool()], call("clerk", request="go"), name="lead")
    async with runner_for(lead) as runner:
        (question,) = (await runner.run("go", run_id="r")).interrupts
    async with runner_for(lead) as runner:
        assert (await runner.resume("r", {question.id: "yes"})).output == "yes | bumped"
    assert sorted(effects.all()) == ["sibling", "step"]


@pytest.mark.slow
async def test_two_processes_resume_one_pause_100_times(runner_for, store, effects):
    async def order(process, result, way):
        process.stdin.write(f"{result.run_id} {result.interrupts[0].id} {way}\n".encode())
        return (await process.stdout.readline()).decode().strip()

    async with program("resume_on_request", store, effects) as a, program("resume_on_request", store, effects) as b:
        async with runner_for(refunder(effects)) as runner:
            paused = await asyncio.gather(*(runner.run("go") for _ in range(100)))
        assert [await each.stdout.readline() for each in (a, b)] == [b"ready\n"] * 2
        for number, result in enumerate(paused):
            rival = "reject" if number % 2 else "approve"
            first, second = await asyncio.gather(order(a, result, "approve"), order(b, result, rival))
            if rival == "approve":
                assert first == second == "refunded"
            else:
                assert (first, second) == ("refunded", "conflict") or (first == "conflict" and "rejected" in second)
            assert effects.count(f"refund {result.run_id}") == (first == "refunded")


@pytest.mark.parametrize("on_busy", ["reject", "queue"])
async def test_two_turns_at_once_never_overlap(runner_for, effects, on_busy):
    agent = calling([held(effects)], call("work"))
    async with runner_for(agent) as a, runner_for(agent) as b:
        runs = [runner.run(text, session="s", on_busy=on_busy) for runner, text in [(a, "one"), (b, "two")]]
        await asyncio.gather(*(run.recorded() for run in runs), return_exceptions=True)
        await effects.wait_for("work began")
        effects.add("release")
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        history = await a.history("s")
    turns = 2 if on_busy == "queue" else 1
    assert sum(isinstance(each, SessionBusy) for each in outcomes) == 2 - turns
    assert [each for each in effects.all() if each != "release"] == ["work began", "work ended"] * turns
    assert [each.role for each in history] == ["user", "assistant", "tool", "assistant"] * turns


async def test_blocking_tools_outlast_the_lease_and_keep_their_run(runner_for, store, effects, monkeypatch):
    lease = 1.0
    for module in LEASE_HOLDERS:
        monkeypatch.setattr(f"{module}.LEASE_SECONDS", lease)

    def in_a_thread() -> str:
        effects.add("thread")
        effects.block_until("release")
        return "one"

    async def on_the_loop() -> str:
        effects.add("loop")
        effects.block_until("rival")
        time.sleep(3 * lease)
        effects.add("release")
        return "two"

    agent = calling([in_a_thread, on_the_loop], call("in_a_thread"), call("on_the_loop"))

    async def rival():
        await effects.wait_for("loop")
        async with Runner(agent, store=store, host="local") as runner:
            run = runner.resume("r")
            effects.add("rival")
            return await run, [event async for event in runner.attach("r")]

    async with runner_for(agent) as runner:
        rivalry = asyncio.get_running_loop().run_in_executor(None, asyncio.run, rival())
        assert (await runner.run("go", run_id="r")).output == "one | two"
        seen, events = await rivalry
    assert seen.output == "one | two" and effects.count("thread") == effects.count("loop") == 1
    assert [event.attempt for event in events if getattr(event, "attempt", 1) > 1] == []


async def test_a_run_survives_a_kill_right_after_it_is_submitted(runner_for, store, effects):
    async with program("submit_and_die", store, effects) as process:
        run_id = (await process.stdout.read()).decode().strip()
    async with runner_for(refunder(effects)) as runner:
        (approval,) = (await runner.resume(run_id)).interrupts
        assert (await runner.resume(run_id, {approval.id: Approve()})).output == "refunded"
        assert (await runner.history("s"))[0].text == "the only copy"
    assert effects.all() == [f"refund {run_id}"]
