"""Sleeping, and sending messages to runs."""

import asyncio
import runpy
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from greenroom import (
    Agent,
    Approve,
    Chain,
    Conflict,
    Context,
    InvalidInput,
    Operations,
    Redact,
    Runner,
    RunNotFound,
    tool,
)
from greenroom.testing import Clock, ScriptedModel, call, check_crashes

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/await_payment.py"))


def root(function):
    return Chain(name=function.__name__).then(function).compile()


@pytest.fixture
def clock():
    with Clock() as clock:
        yield clock


def nap(days: int, ctx: Context) -> str:
    ctx.sleep_sync(timedelta(days=days))
    return "awake"


async def gather(count: int, ctx: Context) -> list[int]:
    return [await ctx.receive("n", int) for _ in range(count)]


async def tell(run_id: str, ctx: Context) -> str:
    await ctx.send(run_id, "n", 7)
    await ctx.sleep(0)
    return "told"


async def test_a_sleeper_is_in_no_inbox_and_another_worker_wakes_it(location, clock):
    told = []
    async with Runner(root(nap), store=location, host="local", on_interrupt=told.append) as first:
        run = first.run(3, run_id="r", session="s")
        await clock.until_waiting(first, "r")
        assert [each.run_id for each in await first.runs(status="waiting")] == ["r"]
        assert (await first.interrupts(), await first.interrupts("r"), await first.count("interrupts")) == ([], [], 0)
        with pytest.raises(Conflict):
            await first.run(1, session="s")
        clock.advance(timedelta(days=2))
        await clock.until_waiting(first, "r")
        assert not run.task.done()
    async with Runner(root(nap), store=location, host="local") as second, second.working():
        clock.advance(timedelta(days=1))
        assert (await second.attach("r")).output == "awake"
        kinds = [each.type async for each in second.attach("r")]
    assert (kinds.count("waiting"), kinds.count("end"), kinds.count("interrupt"), told) == (1, 1, 0, [])


async def test_messages_come_in_order_and_once(location, clock):
    async with Runner(root(gather), store=location, host="local") as runner, Operations(location) as client:
        run = runner.run(3, run_id="r")
        await run.recorded()
        await client.send("r", "other", 0)
        sent = [await client.send("r", "n", value, id=str(value)) for value in (1, 1, "two", 2)]
        assert sent == [True, False, True, True]
        await clock.until_waiting(runner, "r")
        with pytest.raises(RunNotFound):
            await client.send("r", "n", 9, tenant="other")
        await client.send("r", "n", 3)
        assert (await run).output == [1, 2, 3]
        assert len([each async for each in run if each.type == "waiting" and each.set_aside]) == 1
        assert await client.send("r", "n", 1, id="1") is False
        with pytest.raises(Conflict, match="ended"):
            await client.send("r", "n", 4)


async def test_a_run_sends_once_and_only_within_its_tenant(runner_for, clock):
    async with runner_for([root(gather), root(tell)]) as runner:
        run = runner.run(2, run_id="r")
        await run.recorded()
        assert (await runner.run("r", root="tell", tenant="other")).error.code == "not_found"
        assert (await runner.run("r", root="tell")).output == "told"
        await runner.send("r", "n", 8)
        assert (await run).output == [7, 8]
        assert (await runner.run("r", root="tell")).error.code == "conflict"


async def test_a_waiting_run_can_be_paused_and_cancelled(store, clock):
    async with Runner(root(nap), store=store, host="local") as runner:
        runner.run(3, run_id="r")
        await clock.until_waiting(runner, "r")
        (hold,) = (await runner.pause("r")).interrupts
        run = runner.resume("r", {hold.id: Approve()})
        await run.recorded()
        await clock.until_waiting(runner, "r")
        assert (await runner.cancel("r")).status == (await run).status == "cancelled"


async def test_a_sleep_beside_a_question_is_a_pause_and_then_a_wait(store, clock):
    async def check(_: int, ctx: Context) -> str:
        return await ctx.ask("Go on?")

    both = Chain(name="both").parallel({"nap": nap, "check": check}).compile()
    async with Runner(both, store=store, host="local") as runner:
        (question,) = (await runner.run(1, run_id="r")).interrupts
        run = runner.resume("r", {question.id: "yes"})
        await run.recorded()
        await clock.until_waiting(runner, "r")
        clock.advance(timedelta(days=1))
        assert (await run).output == {"nap": "awake", "check": "yes"}


async def test_a_message_reaches_one_branch_while_another_works(store):
    heard = asyncio.Event()

    async def listen(_: int, ctx: Context) -> int:
        number = await ctx.receive("n", int)
        heard.set()
        return number

    async def work(_: int, ctx: Context) -> None:
        await ctx.send(ctx.run_id, "n", 5)
        await heard.wait()

    both = Chain(name="both").parallel({"listen": listen, "work": work}).compile()
    async with Runner(both, store=store, host="local") as runner:
        assert (await runner.run(1)).output == {"listen": 5, "work": None}


async def test_a_fork_keeps_a_message_that_kept_work_rests_on(store):
    async def note(count: int, ctx: Context) -> list[int]:
        return [await ctx.step("note", abs, await ctx.receive("n", int)) for _ in range(count)]

    async with Runner(root(note), store=store, host="local") as runner:
        run = runner.run(2, run_id="r")
        await run.recorded()
        await runner.send("r", "n", 1)
        await runner.send("r", "n", 2)
        _, second = [each.cursor async for each in run if each.type == "waiting"]
        await (fork := runner.fork("r", at=second - 1)).recorded()
        await runner.send(fork.id, "n", 9)
        assert ((await run).output, (await fork).output) == ([1, 2], [1, 9])


async def test_a_job_waits_for_its_sleeping_rows(store):
    async def doze(row: int, ctx: Context) -> int:
        await ctx.sleep(0.3)
        return row

    async with Runner(root(doze), store=store, host="local") as runner:
        assert sorted([each.result.output async for each in runner.map([1, 2], job_id="j")]) == [1, 2]


async def test_messages_are_redacted(store, clock):
    @tool
    async def listen(ctx: Context) -> str:
        """Wait for a note."""
        return await ctx.receive("note", str)

    agent = Agent(
        "ear", ScriptedModel(call("listen"), "Heard."), tools=[listen], middleware=[Redact(r"\w+@example\.com")]
    )
    async with Runner(agent, store=store, host="local") as runner, Operations(store) as client:
        run = runner.run("Listen.", run_id="r")
        await clock.until_waiting(runner, "r")
        with pytest.raises(InvalidInput, match="redacted"):
            await client.send("r", "note", "ann@example.com")
        await runner.send("r", "note", "ann@example.com")
        assert (await run).output == "Heard."
    assert not any(b"ann@example" in path.read_bytes() for path in Path(store).parent.glob("runs.db*"))


async def test_limits_and_bad_input(store, clock):
    async def naive(_: int, ctx: Context) -> None:
        await ctx.sleep(datetime(2030, 1, 1))

    async with Runner([root(nap), root(naive)], store=store, host="local") as runner:
        assert "time zone" in (await runner.run(1, root="naive")).error.message
        runner.run(1, run_id="r")
        await clock.until_waiting(runner, "r")
    async with Operations(store) as client:
        for name, value in ("", 1), ("n", object()), ("n", "x" * 300_000):
            with pytest.raises(InvalidInput):
                await client.send("r", name, value)
        await asyncio.gather(*(client.send("r", "n", number) for number in range(1000)))
        with pytest.raises(Conflict, match="1000 unread"):
            await client.send("r", "n", 0)


async def test_the_order_is_reminded_and_a_bad_message_does_not_put_that_off(store, clock):
    EXAMPLE["OUTBOX"].clear()
    async with Runner(EXAMPLE["order"], store=store, host="local") as runner:
        run = runner.run("A-1")
        await clock.until_waiting(runner, run.id)
        clock.advance(timedelta(days=2))
        await runner.send(run.id, "payment", {"amount": "much"})
        await clock.until_waiting(runner, run.id)
        clock.advance(timedelta(days=1))
        await clock.until_waiting(runner, run.id)
        await runner.send(run.id, "payment", {"amount": "19.90"})
        assert (await run).output == "paid"
    assert list(EXAMPLE["OUTBOX"].values()) == ["Please pay for A-1.", "Thank you for 19.90."]


@pytest.mark.parametrize(("messages", "output"), [([], "cancelled"), ([("payment", {"amount": "5"})], "paid")])
@pytest.mark.slow
async def test_the_order_survives_any_crash(messages, output):
    report = await check_crashes(EXAMPLE["order"], "A-1", effects=EXAMPLE["OUTBOX"], messages=messages)
    assert report.ok and report.crashes and report.undisturbed.output == output, report
    assert all(crash.outcome.output == output and not crash.unknown_outcomes for crash in report.crashes), report
    assert {"started", "interrupt", "done", "ended"} <= {crash.point.action for crash in report.crashes}
