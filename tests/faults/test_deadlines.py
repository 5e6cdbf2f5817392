"""Deadlines on runs, and expiry of approvals and questions."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest
from fault_scenes import calling, held, refunder

from greenroom import Approve, Context, DeadlinePassed, Expired, InvalidAnswer
from greenroom.testing import call
from support import until

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)
SOON = 0.5


async def ending_of(runner, run_id):
    async def ended():
        return (await runner.summary(run_id)).status not in ("paused", "running")

    await until(ended, seconds=20)
    return await runner.attach(run_id)


async def test_a_deadline_ends_running_queued_and_overdue_runs(runner_for, effects):
    async with runner_for(calling([held(effects)], call("work"))) as runner:
        running = runner.run("go", session="s", deadline=timedelta(seconds=2 * SOON))
        await effects.wait_for("work began")
        queued = runner.run("go", session="s", on_busy="queue", deadline=timedelta(seconds=0.05))
        overdue = runner.run("go", deadline=datetime(2020, 1, 1, tzinfo=UTC))
        for result in await asyncio.gather(running, queued, overdue):
            assert result.status == "cancelled"
            with pytest.raises(DeadlinePassed):
                _ = result.output
    assert effects.all() == ["work began"]


async def test_a_deadline_ends_a_paused_run_and_frees_its_session(runner_for, effects):
    async with runner_for(refunder(effects)) as runner:
        paused = await runner.run("go", session="s", deadline=timedelta(seconds=SOON))
        assert paused.status == "paused"
        assert (await ending_of(runner, paused.run_id)).error.code == DeadlinePassed.code
        assert await runner.interrupts() == []
        assert (await runner.run("again", session="s")).status == "paused"


async def test_an_approval_after_the_deadline_has_no_effect(runner_for, effects):
    deadline = datetime.now(UTC) + timedelta(seconds=2 * SOON)
    async with runner_for(refunder(effects)) as runner:
        (approval,) = (await runner.run("go", run_id="r", deadline=deadline)).interrupts
    await until(lambda: datetime.now(UTC) > deadline)
    async with runner_for(refunder(effects)) as runner:
        assert (await runner.resume("r", {approval.id: Approve()})).error.code == DeadlinePassed.code
    assert effects.all() == []


async def test_approvals_that_expire_while_no_runner_is_open_are_refusals(runner_for, effects):
    agent = refunder(effects, approval_expires_in=SOON)
    async with runner_for(agent) as runner:
        in_time, late, _ = await asyncio.gather(*(runner.run("go", run_id=name) for name in ("a", "b", "c")))
        await runner.answer("a", {in_time.interrupts[0].id: Approve()})
    await until(lambda: time.time() > late.interrupts[0].expires_at + 0.05)
    async with runner_for(agent) as runner:
        with pytest.raises(InvalidAnswer, match="expired"):
            await runner.resume("b", {late.interrupts[0].id: Approve()})
        assert "in time" in (await runner.resume("b")).output
        await runner.recover()
        assert "in time" in (await ending_of(runner, "c")).output
        assert (await ending_of(runner, "a")).output == "refunded"
    assert effects.all() == ["refund a"]


@pytest.mark.parametrize("sibling", [[], [call("work")]], ids=["paused", "running"])
async def test_a_question_expires_inside_its_tool(runner_for, effects, sibling):
    async def choose(ctx: Context) -> str:
        try:
            return await ctx.ask("Which colour?", expires_in=0.1)
        except Expired:
            effects.add("release")
            return "grey"

    clerk = calling([choose, held(effects)], call("choose"), *sibling)
    async with runner_for(calling([clerk.as_tool()], call("clerk", request="go"), name="lead")) as runner:
        await runner.run("go", run_id="r")
        assert (await ending_of(runner, "r")).output.startswith("grey")
