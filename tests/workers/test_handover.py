"""What must hold when a run passes from one process to another. Each Runner here stands for a process."""

import asyncio
from datetime import timedelta

import pytest

from greenroom import Agent, Approve, Chain, Conflict, Context, Limits, Operations, Reject, Runner, tool
from greenroom.testing import Clock, ScriptedModel, call
from greenroom.testing.crashing import Process
from support import call_then_report, until


def runner_of(root, location, **options):
    return Runner(root, store=location, host="local", **{"drain": 0, **options})


def calling(effects, caller, callee, held):
    """A function that charges and then calls an agent. It is `held` in that call, or before it."""

    async def hold(place):
        if place == held:
            effects.add("held")
            await effects.wait_for("release")

    async def look(text: str) -> str:
        await hold("inside")
        return text

    async def think(messages):
        return await look("advice")

    script = think if callee == "model" else call_then_report(call("look", text="advice"))
    inner = Agent("inner", ScriptedModel(script), tools=[look])

    async def charge(text: str) -> str:
        effects.add("charged")
        await hold("before")
        return await inner.invoke(text)

    async def in_step(ctx: Context, text: str) -> str:
        return await ctx.step("charge", charge, text)

    async def after_step(ctx: Context, text: str) -> str:
        await ctx.step("charge", lambda: effects.add("charged"))
        await hold("before")
        return await inner.invoke(text)

    async def bystander(text: str) -> str:
        """Its model call is dropped by the drain, which shows that the drain has begun."""
        effects.add("standing by")
        try:
            return await asyncio.Future()
        finally:
            effects.add("dropped")

    if caller == "tool":
        root = Agent("outer", ScriptedModel(call_then_report(call("charge", text="advice"))), tools=[charge])
    else:
        root = (
            Chain(str, str).then({"node": charge, "in a step": in_step, "after a step": after_step}[caller]).compile()
        )
    return [root, inner, Agent("bystander", ScriptedModel(bystander))]


async def drain_when_held(runner, effects):
    await runner.run("advice", run_id="r").recorded()
    await effects.wait_for("held")
    await runner.run("Wait.", root="bystander").recorded()
    await effects.wait_for("standing by")
    draining = asyncio.create_task(runner.drain())
    await effects.wait_for("dropped")
    return draining


@pytest.mark.parametrize("caller", ["tool", "node", "in a step", "after a step"])
@pytest.mark.parametrize(("callee", "held"), [("model", "inside"), ("tool", "inside"), ("tool", "before")])
async def test_draining_lets_a_function_finish_its_call_to_an_agent(store, effects, caller, callee, held):
    roots = calling(effects, caller, callee, held)
    async with runner_of(roots, store, drain=60) as old:
        draining = await drain_when_held(old, effects)
        effects.add("release")
        await draining
    async with runner_of(roots, store) as new:
        assert (await new.resume("r")).output == "advice"
    assert effects.count("charged") == 1


@pytest.mark.parametrize("caller", ["tool", "node"])
async def test_a_call_to_an_agent_is_cut_off_with_its_function(store, effects, caller):
    roots = calling(effects, caller, "model", "inside")
    async with runner_of(roots, store, drain=0.05) as old:
        await (await drain_when_held(old, effects))
    async with runner_of(roots, store) as new:
        assert [each.kind for each in (await new.resume("r")).interrupts] == ["unknown_outcome"]


def signing():
    @tool(approval=True)
    async def sign() -> str:
        return "signed"

    return Agent("clerk", ScriptedModel(call_then_report(call("sign"))), tools=[sign])


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    "change", [{"limits": Limits(model_calls=1)}, {"deadline": timedelta()}], ids=["limits", "deadline"]
)
def test_a_resume_that_crashes_leaves_its_answers_and_its_limits_or_neither(tmp_path, side, change):
    root, store = signing(), tmp_path / "runs.db"

    async def resume(runner):
        async with runner.working():
            paused = await runner.run("Sign.", run_id="r")
            await runner.resume("r", {paused.interrupts[0].id: Approve()}, **change)

    async def carry_on(runner):
        return (await runner.resume("r")).status

    Process(store, lambda point: side if point.action == "answer_tree" else None).run(root, resume)
    stopped = "failed" if "limits" in change else "cancelled"
    assert Process(store).run(root, carry_on) == {"before": "paused", "after": stopped}[side]


async def test_a_refused_answer_changes_no_limits(location):
    async with runner_of(signing(), location) as runner:
        (asked,) = (await runner.run("Sign.", run_id="r")).interrupts
        async with runner.elsewhere(worker=False) as web, runner_of(signing(), location) as next_runner:
            await runner.drain()
            await web.answer("r", {asked.id: Approve()})
            with pytest.raises(Conflict):
                await web.resume("r", {asked.id: Reject()}, limits=Limits(model_calls=1))
            assert (await next_runner.resume("r")).output == "signed"


async def test_a_queued_run_keeps_the_deadline_that_it_was_given_later(location):
    async with runner_of(signing(), location) as runner, runner.working():
        await runner.run("Sign.", session="s")
        await runner.run("Sign.", run_id="r", session="s", on_busy="queue").recorded()
        async with asyncio.timeout(60):
            assert (await runner.resume("r", deadline=timedelta())).error.code == "deadline"


def labelling(label):
    async def answer(text: str) -> str:
        return label

    return Chain(str, str, name="labels").then(answer).compile()


async def test_a_new_run_goes_to_the_version_that_checked_its_input(location):
    old, new = (runner_of(labelling(each), location, version=each, max_runs=1) for each in ("v1", "v2"))
    async with old, old.working(), old.elsewhere(worker=False) as old_web, Operations(location) as operations:
        async with new, new.working(), new.elsewhere(worker=False) as new_web:
            runs = [
                (version, start("text"))
                for _ in range(5)
                for version, start in [
                    ("v1", old_web.run),
                    ("v2", new_web.run),
                    ("v2", lambda text: operations.submit("labels", text)),
                ]
            ]
            assert [(await run).output for _, run in runs] == [version for version, _ in runs]
        assert (await operations.submit("labels", "text")).output == "v1"


async def test_a_run_belongs_to_the_version_that_began_it(location):
    worker = runner_of(signing(), location, version="v2")
    async with worker, worker.working(), worker.elsewhere(worker=False, version="v1") as web:
        await web.run("Sign.")
        assert [each.version for each in await web.versions()] == ["v2"]


async def test_one_tenants_due_runs_do_not_keep_another_from_its_room(location, effects):
    async def wake_up(ctx: Context, text: str) -> str:
        await ctx.sleep(timedelta(days=1))
        if ctx.tenant == "large":
            await effects.wait_for("release")
        return text

    root, tenants = Chain(str, str).then(wake_up, idempotent=True).compile(), ["large"] * 20 + ["small"]
    with Clock() as clock:
        async with runner_of(root, location) as first:
            for number, tenant in enumerate(tenants):
                await first.run("awake", run_id=str(number), tenant=tenant).recorded()

            async def all_wait():
                return sum([await first.count(tenant=each, status="waiting") for each in set(tenants)]) == len(tenants)

            await until(all_wait)
        clock.advance(timedelta(days=2))
        async with runner_of(root, location, max_runs=10) as worker, worker.working(), asyncio.timeout(60):
            assert (await worker.attach("20", tenant="small")).output == "awake"
