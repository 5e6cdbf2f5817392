"""Pruning, cancelling a failed run, and whose a session is, on both databases."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest
from stored_formats import query

from greenroom import Agent, Approve, Chain, Conflict, ModelUnavailable, RunCancelled, Runner, StoreError, tool
from greenroom.stores import jobs, sql
from greenroom.testing import ScriptedModel, call


def payer(paid):
    async def pay(row: str) -> str:
        paid.append(row)
        return row

    return Chain(str, str).then(pay).compile()


async def stop_halfway(runner, job_id):
    def rows():
        yield from "abc"
        raise EOFError

    with suppress(EOFError):
        _ = [item async for item in runner.map(list("abc"), job_id=job_id)]
        _ = [item async for item in runner.map(rows(), job_id=job_id)]


async def test_a_stopped_job_is_pruned_only_at_its_end_or_by_name(location):
    paid = []
    async with Runner(payer(paid), store=location, host="local") as runner:
        _ = [item async for item in runner.map(["a"], job_id="payroll")]
        await stop_halfway(runner, "payroll")
        assert await runner.prune(timedelta()) == 0
        _ = [item async for item in runner.map(list("abcdef"), job_id="payroll")]
        assert sorted(paid) == list("abcdef")
        assert await runner.prune(timedelta()) == 6
        await stop_halfway(runner, "abandoned")
        alone = await runner.run("alone")
        assert await runner.prune(timedelta(days=1), job="abandoned") == 0
        assert await runner.prune(timedelta(), job="abandoned") == 3
        assert [run.run_id for run in await runner.runs()] == [alone.run_id]


async def test_a_pruner_that_dies_at_any_write_leaves_no_halves(location, monkeypatch):
    for module in sql, jobs:
        monkeypatch.setattr(module, "_PRUNED_PER_BATCH", 2)
    async with Runner(payer([]), store=location, host="local") as runner:
        write = runner.store._write
        for allowed in count():
            for name in "abc" * 3:
                await runner.run("turn", session=name)
            for name in "jk":
                _ = [item async for item in runner.map(list("xyz"), job_id=name)]
            writes = count()

            async def dying(*arguments, writes=writes, allowed=allowed):
                if next(writes) == allowed:
                    raise StoreError("Killed.")
                return await write(*arguments)

            with monkeypatch.context() as patch, suppress(StoreError):
                patch.setattr(runner.store, "_write", dying)
                assert await runner.prune(timedelta()) == 15
                break
            assert {session.runs for session in await runner.sessions()} <= {3}
            assert all(job.counts == {"completed": 3} for job in await runner.jobs())
            assert {(await runner.attach(run.run_id)).status for run in await runner.runs()} <= {"completed"}
            await runner.prune(timedelta())
            for table in "runs", "journal", "jobs", "pruned":
                assert await query(location, f"SELECT COUNT(*) FROM {table}") == [(0,)]
    assert allowed > 5


def flaky(paid, outage):
    def reply(said):
        if said[-1].text == "pay":
            return ModelUnavailable("503") if outage else call("pay")
        return call("confirm") if said[-1].text == "ask" else "Done."

    tools = [tool(lambda: paid.append(1), name="pay"), tool(lambda: "yes", name="confirm", approval=True)]
    return Agent("clerk", ScriptedModel(reply), tools=tools)


async def test_a_failed_row_that_is_cancelled_stays_cancelled(location):
    paid, outage = [], [True]
    async with Runner(flaky(paid, outage), store=location, host="local") as runner:
        _ = [item async for item in runner.map(["pay"], job_id="j")]
        first, second = await asyncio.gather(*(runner.cancel("j:1", reason="Not wanted.") for _ in range(2)))
        assert first.status == second.status == "cancelled"
        outage.clear()
        assert [item.result.status async for item in runner.map(["pay"], job_id="j", retry_failed=True)] == [
            "cancelled"
        ]
        with pytest.raises(RunCancelled, match="Not wanted"):
            _ = (await runner.resume("j:1")).output
        assert [event.status async for event in runner.attach("j:1") if event.type == "end"][-1] == "cancelled"
    assert paid == []


async def test_cancelling_a_failed_turn_leaves_its_session_as_it_is(location):
    started, release = asyncio.Event(), asyncio.Event()

    async def wait() -> str:
        started.set()
        await release.wait()
        return "waited"

    model = ScriptedModel(lambda said: call("wait") if len(said) == 1 else "Done.")
    async with Runner(Agent("clerk", model, tools=[wait], max_iterations=1), store=location, host="local") as runner:
        failed = runner.run("go", session="s")
        await started.wait()
        await runner.steer("s", "Unheard.")
        release.set()
        assert (await failed).status == "failed"
    async with Runner(flaky([], []), store=location, host="local") as runner:
        holder = await runner.run("ask", session="s")
        before = await runner.history("s"), await runner.usage()
        assert "Unheard." in [message.text for message in before[0]]
        assert (await runner.cancel(failed.id)).status == "cancelled"
        assert (await runner.history("s"), await runner.usage()) == before
        assert (await runner.resume(holder.run_id, {holder.interrupts[0].id: Approve()})).output == "Done."


async def test_a_cancel_and_a_retry_of_a_failed_run_agree_on_its_end(location):
    outage = []
    async with Runner(flaky([], outage), store=location, host="local") as runner:
        for _ in range(10):
            outage.append(True)
            failed = await runner.run("pay")
            outage.clear()
            cancelled, retried = await asyncio.gather(runner.cancel(failed.run_id), runner.resume(failed.run_id))
            assert cancelled.status == retried.status == (await runner.summary(failed.run_id)).status != "failed"


@pytest.mark.parametrize("on_busy", ["reject", "queue", "supersede"])
async def test_another_root_cannot_use_a_session(location, on_busy):
    sales = Agent("sales", ScriptedModel("Hello."))
    async with (
        Runner(flaky([], []), store=location, host="local") as one,
        Runner(sales, store=location, host="local") as two,
    ):
        for text in "hello", "ask":
            turn = await one.run(text, session="s")
            with pytest.raises(Conflict, match="'s' belongs to 'clerk'"):
                await two.run("hello", session="s", on_busy=on_busy)
            assert (await one.summary(turn.run_id)).status == turn.status
        assert (await two.run("hello", session="s", tenant="other")).output == "Hello."
