"""What a run costs to keep, and what happens when the code changes under it."""

import asyncio
import gc
import sqlite3
import weakref
from contextlib import closing

import pytest
from pydantic import BaseModel, SecretStr
from scenes import answer_each, approve_all, caller, local_only, refund_tool

from greenroom import Agent, Approve, Context, Misfit, UnstorableValue, tool
from greenroom.testing import ScriptedModel, call
from support import last_results, until

pytestmark = local_only


def size_of(path):
    with closing(sqlite3.connect(path)) as database:
        return len(database.serialize())


@pytest.fixture
def cost(runner_for, tmp_path):
    """The bytes that some turns of one session add to an empty store, with every pause approved."""

    async def measure(agent, turns=1):
        path = tmp_path / f"{agent.uid}-{turns}.db"
        async with runner_for(agent, store=path) as runner:
            empty = size_of(path)
            for _ in range(turns):
                result = await runner.run("go", session="s")
                while result.interrupts:
                    result = await runner.resume(result.run_id, approve_all(result))
                assert result.status == "completed"
        return size_of(path) - empty

    return measure


def reader(pages, gate=False, size=1000):
    @tool(approval=gate)
    def read(page: int) -> str:
        return f"page {page} ".ljust(size, "x")

    model = ScriptedModel(*(call("read", page=page) for page in range(pages)), "Done.")
    return Agent("reader", model, tools=[read], max_iterations=pages + 1)


def nested(agent, depth):
    for _ in range(depth):
        agent = caller([agent.as_tool(name="below")], call("below", request="go"))
    return agent


async def test_storage_is_linear_in_steps_and_pauses(cost):
    short, long = [await cost(reader(pages, lambda page: page % 5 == 0)) for pages in (30, 150)]
    assert long < 6.5 * short


async def test_storage_is_linear_in_turns(cost):
    talker = Agent("talker", ScriptedModel(lambda said: str(len(said)).ljust(1000, "x")))
    assert await cost(talker, 100) < 6.5 * await cost(talker, 20)


async def test_parents_do_not_copy_what_their_children_said(cost):
    agent = reader(40, lambda page: page == 39, size=400)
    assert await cost(nested(agent, 4)) < 1.5 * await cost(agent)


async def test_a_large_result_is_stored_once(cost):
    def fetch() -> str:
        return "x" * 2_000_000

    model = ScriptedModel(call("fetch"), *[call("check")] * 3, "Done.")
    assert await cost(Agent("clerk", model, tools=[fetch, tool(lambda: 1, name="check", approval=True)])) < 2_200_000


async def test_a_resume_starts_from_the_snapshot(runner_for, store):
    async with runner_for(reader(60, lambda page: page == 58, size=0)) as runner:
        paused = await runner.run("go")
        with closing(sqlite3.connect(store)) as database, database:
            deleted = database.execute("DELETE FROM journal WHERE round BETWEEN 1 AND 110").rowcount
        result = await runner.resume(paused.run_id, approve_all(paused))
    assert deleted > 200
    assert (result.output, result.usage.model_calls, result.usage.tool_calls) == ("Done.", 61, 60)


async def test_a_paused_run_holds_no_task_and_no_memory(runner_for):
    class Held: ...

    held = weakref.WeakSet()

    async def ask(ctx: Context) -> str:
        held.add(local := Held())
        return f"{await ctx.ask('Well?')} {local}"

    async with runner_for(nested(caller([ask], call("ask"), call("ask")), 2)) as runner:
        await runner.run("warm up")
        tasks = len(asyncio.all_tasks())
        results = await asyncio.gather(*(runner.run("go") for _ in range(20)))
        assert {len(each.interrupts) for each in results} == {2}
        await until(lambda: len(asyncio.all_tasks()) <= tasks, 5)
        await until(lambda: gc.collect() >= 0 and not held, 5)


async def test_a_secret_is_refused_rather_than_stored(runner_for):
    async with runner_for(caller([])) as runner:
        with pytest.raises(UnstorableValue, match="deps"):
            runner.run("go", values={"token": SecretStr("hush")})


def quoting(effects, **fields):
    Quote = type("Quote", (BaseModel,), {"__annotations__": fields})

    async def quote(ctx: Context) -> str:
        def price() -> Quote:
            effects.add("priced")
            return Quote(**dict.fromkeys(fields, 1))

        return f"{await ctx.step('price', price)} {await ctx.ask('Accept?')}"

    return nested(caller([quote], call("quote")), 1)


@pytest.mark.parametrize(("fields", "named"), [({"net": int, "tax": int}, "tax"), ({}, "net")])
async def test_a_changed_type_is_named_and_the_old_code_still_resumes(runner_for, effects, fields, named):
    async with runner_for(quoting(effects, net=int), version="v1") as runner:
        paused = await runner.run("go")
    async with runner_for(quoting(effects, **fields)) as runner:
        with pytest.raises(Misfit, match=rf"{named}.*version v1"):
            _ = (await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})).output
    async with runner_for(quoting(effects, net=int)) as runner:
        assert (await runner.resume(paused.run_id)).output == "net=1 yes"
    assert effects.all() == ["priced"]


async def test_a_migration_hook_mends_a_changed_type(runner_for, effects):
    async with runner_for(quoting(effects, net=int), version="v1") as runner:
        paused = await runner.run("go")
    changed = quoting(effects, net=int, since=str)
    async with runner_for(changed, migrate=lambda old: old.data | {"since": old.version}) as runner:
        _, result = await answer_each(runner, runner.attach(paused.run_id), "yes")
    assert result.output == "net=1 since='v1' yes"


@pytest.mark.parametrize("tools", [[], [tool(lambda order, reason: "", name="refund")]], ids=["removed", "changed"])
@pytest.mark.parametrize("answer", [Approve(), "yes"], ids=["gated", "asking"])
async def test_a_changed_tool_is_named_and_the_old_code_still_resumes(runner_for, effects, tools, answer):
    async def refund(order: str, ctx: Context) -> str:
        await ctx.ask("Sure?")
        return f"refunded {order}"

    model = ScriptedModel(lambda said: last_results(said) or call("refund", order="A"))
    old = Agent("clerk", model, tools=[refund if answer == "yes" else refund_tool(effects)])
    async with runner_for(old) as runner:
        paused = await runner.run("go")
    async with runner_for(Agent("clerk", model, tools=tools)) as runner:
        with pytest.raises(Misfit, match="'refund'"):
            _ = (await runner.resume(paused.run_id, {paused.interrupts[0].id: answer})).output
    async with runner_for(old) as runner:
        assert (await runner.resume(paused.run_id)).output == "refunded A"


async def test_another_root_cannot_take_a_run(runner_for, effects):
    async with runner_for(caller([refund_tool(effects)], call("refund", order="A"))) as runner:
        paused = await runner.run("go")
    async with runner_for(caller([], name="stranger")) as runner:
        with pytest.raises(Misfit, match="belongs to 'clerk'"):
            await runner.resume(paused.run_id, approve_all(paused))
        assert await runner.interrupts() == list(paused.interrupts)
