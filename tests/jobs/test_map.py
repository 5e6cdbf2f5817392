"""One run for each row."""

import asyncio
import gc
import os
import signal
from datetime import timedelta

import pytest

from greenroom import Agent, Approve, Conflict, JobHalted, Limits, ModelUnavailable, Operations, Runner, tool
from greenroom.testing import Clock, ScriptedModel, call
from support import last_results, until

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)


def shouter(effects):
    def reply(messages):
        effects.add(text := messages[0].text)
        if text.startswith("bad") and "mended" not in effects.all():
            return ValueError(f"cannot shout {text}")
        return text.upper()

    return Agent("shouter", ScriptedModel(reply))


async def outcomes(job):
    items = [item async for item in job]
    return {item.number: item.result.error.message if item.result.error else item.result.output for item in items}


async def test_rows_are_read_lazily_and_a_second_map_pays_only_for_what_is_left(runner_for, effects):
    read = []

    def rows():
        for number in range(200):
            read.append(number)
            yield f"row {number}"

    async with runner_for(shouter(effects)) as runner:
        async for _ in runner.map(rows(), job_id="j", concurrency=10):
            break
        assert len(read) <= 20
        job = runner.map(rows(), job_id="j", concurrency=10)
        assert await outcomes(job) == {number + 1: f"ROW {number}" for number in range(200)}
        assert [(each.job_id, each.counts) for each in await runner.jobs()] == [("j", {"completed": 200})]

    assert sorted(effects.all()) == sorted(f"row {number}" for number in range(200))
    assert job.progress.completed == 200 and job.progress.reused >= 1


@local_only
async def test_a_bad_row_fails_alone_and_is_tried_again_only_on_request(runner_for, effects):
    rows = [{"id": "a", "text": "fine"}, {"id": "b", "text": "bad"}, {"id": "a", "text": "twin"}, {"id": "c"}]
    options = {"job_id": "j", "key": lambda row: row["id"], "to_input": lambda row: row["text"]}
    async with runner_for(shouter(effects)) as runner:
        first = await outcomes(runner.map(rows, **options))
        effects.add("mended")
        assert await outcomes(runner.map(rows, **options)) == first
        retried = await outcomes(runner.map(rows, retry_failed=True, **options))
        with pytest.raises(Conflict, match=r"Row 1 .* has changed"):
            await outcomes(runner.map([{"id": "a", "text": "other"}], **options))

    assert first[1] == "FINE" and "cannot shout" in first[2] and "repeats the key" in first[3] and "text" in first[4]
    assert retried == first | {2: "BAD"}
    assert effects.count("fine") == 1


@local_only
async def test_an_outage_halts_the_job_early_and_costs_no_row(runner_for, effects):
    model = ScriptedModel(
        lambda _: effects.add("asked") or ("Up." if effects.count("mended") else ModelUnavailable("Down."))
    )
    async with runner_for(Agent("lead", model)) as runner:
        with pytest.raises(JobHalted, match="Down"):
            await outcomes(runner.map(["Go"] * 100, job_id="j", concurrency=1))
        assert 20 <= effects.count("asked") <= 21
        effects.add("mended")
        assert list((await outcomes(runner.map(["Go"] * 100, job_id="j"))).values()) == ["Up."] * 100


@local_only
async def test_rows_that_hit_their_limit_go_on_under_a_higher_one(runner_for, effects):
    async with runner_for(shouter(effects)) as runner:
        assert "limit" in (await outcomes(runner.map(["a"], job_id="j", limits=Limits(model_calls=0))))[1]
        assert await outcomes(runner.map(["a"], job_id="j", limits=Limits(), retry_failed=True)) == {1: "A"}


def payer(effects):
    @tool(approval=True)
    async def pay(order: str) -> str:
        effects.add(order)
        return f"Paid {order}."

    async def reply(messages):
        if messages[0].text == "slow":
            await effects.wait_for("a")
            return "Slow."
        return last_results(messages) or call("pay", order=messages[0].text)

    return Agent("payer", ScriptedModel(reply), tools=[pay])


@local_only
async def test_a_paused_row_frees_its_slot_and_goes_on_when_it_is_answered(runner_for, effects, store):
    async with runner_for(payer(effects)) as runner, Operations(store) as desk:
        rows = ["a", "b", "slow"]

        async def statuses():
            return [
                (item.key, item.result.status) async for item in runner.map(rows, job_id="j", key=str, concurrency=2)
            ]

        first = asyncio.create_task(statuses())
        await until(lambda: desk.runs(job="j", status="running"))

        async def both_wait():
            return len(waiting := await desk.interrupts(job="j")) == 2 and waiting

        one, other = await until(both_wait)
        await desk.answer(one.run_id, {one.id: Approve()})
        assert sorted(await first) == [("a", "completed"), ("b", "paused"), ("slow", "completed")]
        await desk.answer(other.run_id, {other.id: Approve()})
        assert {status for _, status in await statuses()} == {"completed"}

    assert effects.all() == ["a", "b"]


async def test_a_paused_row_whose_time_has_come_goes_on_when_the_job_is_run_again(store, effects):
    async def statuses():
        async with Runner(payer(effects), store=store, host="local") as runner:
            return [item.result.status async for item in runner.map(["a"], job_id="j", deadline=timedelta(hours=1))]

    with Clock() as clock:
        assert await statuses() == ["paused"]
        clock.advance(timedelta(hours=2))
        assert await statuses() == ["cancelled"]


@pytest.mark.slow
async def test_paused_rows_leave_nothing_behind_in_the_coordinator_or_the_workers(store, effects):
    async with Runner(payer(effects), store=store, host="local") as runner:

        async def objects_after_pausing(job_id, count):
            async for item in runner.map((f"o{n}" for n in range(count)), job_id=job_id):
                assert item.result.status == "paused"
            gc.collect()
            return len(gc.get_objects())

        warm = await objects_after_pausing("warm", 400)
        assert await objects_after_pausing("many", 1000) - warm < 1000
        assert len(await runner.interrupts(job="many", limit=2000)) == 1000


@pytest.mark.parametrize("host", ["ray"], indirect=True)
async def test_a_batch_outlives_a_killed_actor_and_a_runner_that_leaves(runner_for, effects):
    agent = Agent("lead", ScriptedModel(lambda messages: effects.add(messages[0].text) or str(os.getpid())))
    rows = [str(number) for number in range(1000)]
    async with runner_for(agent) as runner:
        finished = []
        async for item in runner.map(rows, job_id="j", concurrency=20):
            finished.append(item)
            if len(finished) == 200:
                os.kill(int(item.result.output), signal.SIGKILL)
            if len(finished) == 600:
                break
    calls_before = len(effects.all())
    async with runner_for(agent, host="local") as runner:
        items = [item async for item in runner.map(rows, job_id="j")]

    assert sorted((item.number, item.result.status) for item in items) == [(n, "completed") for n in range(1, 1001)]
    assert not {rows[item.number - 1] for item in finished} & set(effects.all()[calls_before:])
    assert len(effects.all()) <= 1000 + 2 * 20


@local_only
async def test_pruning_does_not_make_a_waiting_job_repeat_its_finished_rows(runner_for, effects):
    @tool(approval=lambda amount: amount > 20)
    def refund(amount: int) -> str:
        """Pay money back."""
        effects.add(str(amount))
        return "Refunded."

    model = ScriptedModel(lambda seen: "Done." if len(seen) > 1 else call("refund", amount=int(seen[0].text)))
    async with runner_for(Agent("clerk", model, tools=[refund])) as runner:
        assert len([item async for item in runner.map(["10", "30"], job_id="j")]) == 2
        await runner.prune(timedelta())
        (approval,) = await runner.interrupts()
        await runner.answer(approval.run_id, {approval.id: Approve()})
        assert await outcomes(runner.map(["10", "30"], job_id="j")) == {1: "Done.", 2: "Done."}
        assert effects.all() == ["10", "30"]
        assert await runner.prune(timedelta()) == 2
