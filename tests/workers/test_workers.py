"""Who takes which run, and when. Each Runner here stands for a process of its own."""

import asyncio
import threading
from collections import Counter
from datetime import timedelta
from random import Random

import pytest
from pydantic import BaseModel

from greenroom import (
    Agent,
    Approve,
    Chain,
    Conflict,
    DefinitionError,
    InvalidInput,
    Operations,
    Redact,
    Runner,
    SessionBusy,
    tool,
)
from greenroom.testing import ScriptedModel, Wait, call
from support import call_then_report, until


def runner_of(root, location, **options):
    return Runner(root, store=location, host="local", **{"drain": 0, **options})


def noting(effects, label="", *, held=()):
    """A graph that notes its input. With one of `held`, it then waits until the test says "release"."""

    async def note(text: str) -> str:
        effects.add(text)
        if text.startswith(tuple(held)):
            await effects.wait_for("release")
        return label + text

    return Chain(str, str, name="notes").then(note, idempotent=True).compile()


def asking(label):
    @tool(approval=True)
    async def sign() -> str:
        return label

    return Agent("clerk", ScriptedModel(call_then_report(call("sign"))), tools=[sign])


async def approve(operations, paused):
    await operations.answer(paused.run_id, {each.id: Approve() for each in paused.interrupts})
    return await operations.attach(paused.run_id)


async def register(root, location):
    async with runner_of(root, location) as runner, runner.working():
        pass


async def statuses(operations, **where):
    return Counter(each.status for each in await operations.runs(**where))


class Order(BaseModel):
    count: int


async def double(order: Order) -> Order:
    return Order(count=2 * order.count)


DOUBLER = Chain(Order, Order, name="doubler").then(double).compile()


async def test_several_roots_share_a_runner_but_not_their_types_rules_or_sessions(runner_for):
    def echo(messages):
        return messages[-1].text

    discreet = Agent("discreet", ScriptedModel(echo), middleware=[Redact("secret")])
    async with runner_for([Agent("open", ScriptedModel(echo)), discreet, DOUBLER]) as runner:
        assert (await runner.run("secret", session="s")).output == "secret"
        assert "secret" not in (await runner.run("secret", root="discreet")).output
        assert (await runner.run(Order(count=2), root="doubler", run_id="r")).output == Order(count=4)
        assert (await runner.attach("r")).output == Order(count=4)
        with pytest.raises(Conflict, match="belongs to 'open'"):
            await runner.run("hi", root="discreet", session="s")
        with pytest.raises(InvalidInput, match="open, discreet, doubler"):
            runner.run("hi", root="other")


@pytest.mark.parametrize("options", [{"drain": -1}, {"drain": None}, {"max_runs": 0}, {"version": 2}], ids=str)
def test_bad_settings_are_refused(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        Runner(DOUBLER, **options)
    with pytest.raises(DefinitionError, match="a name of its own"):
        Runner([DOUBLER, DOUBLER])


async def test_a_worker_serves_what_a_process_without_the_code_submits(runner_for, store):
    discreet = Agent("discreet", ScriptedModel("ok"), middleware=[Redact("secret")])
    async with Operations(store) as operations, runner_for([DOUBLER, asking("signed"), discreet]) as runner:
        with pytest.raises(InvalidInput, match="greenroom worker"):
            await operations.submit("doubler", {"count": 1})
        working = asyncio.create_task(runner.work())
        await until(operations.workers)
        assert (await operations.submit("doubler", {"count": 1}, run_id="r")).output == {"count": 2}
        assert (await operations.submit("doubler", Order(count=1), run_id="r")).output == {"count": 2}
        assert (await approve(operations, await operations.submit("clerk", "Sign."))).output == "signed"
        with pytest.raises(InvalidInput, match="count"):
            await operations.submit("doubler", {"count": "many"})
        with pytest.raises(InvalidInput, match="redacts"):
            await operations.submit("discreet", "secret")
        assert (await runner.submit("discreet", "secret")).output == "ok"
        await runner.drain()
        await working


async def test_a_runner_that_is_no_worker_takes_up_its_own_runs_and_no_others(location):
    await register(asking(""), location)
    async with (
        Operations(location) as operations,
        runner_of(asking("first"), location) as first,
        runner_of(asking("second"), location) as second,
    ):
        await (queued := operations.submit("clerk", "Sign.")).recorded()
        assert (await approve(operations, await first.run("Sign."))).output == "first"
        paused = await first.run("Sign.")
        await second.resume(paused.run_id)
        assert (await approve(operations, paused)).output == "second"
        assert (await operations.summary(queued.id)).status == "queued"
        async with second.working():
            assert (await queued).status == "paused"
            assert (await approve(operations, await first.run("Sign."))).output == "first"


async def test_a_run_goes_to_its_version_until_none_of_that_is_left(location):
    async with (
        Operations(location) as operations,
        runner_of(asking("v1"), location, version="v1") as old,
        runner_of(asking("v2"), location, version="v2") as new,
        old.working(),
    ):
        began_on_old = [await operations.submit("clerk", "Sign.") for _ in range(6)]
        async with new.working():
            began_on_new = await new.run("Sign.")
            assert {(each.version, each.runs) for each in await operations.versions()} == {("v1", 6), ("v2", 1)}
            for paused in began_on_old[1:]:
                assert (await new.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output == "v1"
            assert (await old.resume(began_on_new.run_id, {began_on_new.interrupts[0].id: Approve()})).output == "v2"
            await old.drain()
            assert (await approve(operations, began_on_old[0])).output == "v2"
            assert [each.version for each in await operations.workers()] == ["v2"]


@pytest.mark.parametrize("seed", range(2))
async def test_rival_workers_run_each_run_once_and_each_session_in_order(location, effects, seed):
    random, root = Random(seed), noting(effects)
    await register(root, location)
    async with Operations(location) as operations:
        sent = [f"{random.choice('abcd')} {number}" for number in range(40)]
        runs = []
        for text in sent:
            runs.append(operations.submit("notes", text, session=text[0], on_busy="queue", tenant=f"t{text[0] < 'c'}"))
            await runs[-1].recorded()
        with pytest.raises(SessionBusy):
            await operations.submit("notes", "ahead", session="a", tenant="tTrue")
        rivals = [runner_of(root, location, max_runs=random.randint(1, 3)) for _ in range(3)]
        async with rivals[0], rivals[1], rivals[2], rivals[0].working(), rivals[1].working(), rivals[2].working():
            assert [each.output for each in await asyncio.gather(*runs)] == sent
    assert sorted(effects.all(), key=lambda text: text[0]) == sorted(sent, key=lambda text: text[0])


async def test_queued_turns_keep_their_order_across_a_restart(location, effects):
    root = noting(effects, held=["0"])
    async with runner_of(root, location) as runner:
        for number in "0123":
            await runner.run(number, run_id=number, session="s", on_busy="queue").recorded()
        await effects.wait_for("0")
    effects.add("release")
    async with runner_of(root, location) as runner:
        last = runner.run("4", session="s", on_busy="queue")
        await runner.resume("0")
        await last
    assert effects.all() == ["0", "release", *"01234"]


async def test_a_full_worker_leaves_runs_in_the_store_and_room_for_another_tenant(location, effects):
    async with runner_of(noting(effects, held=["large"]), location, max_runs=10) as runner, runner.working():
        large = [runner.run("large", tenant="large") for _ in range(30)]
        await asyncio.gather(*(run.recorded() for run in large))
        await effects.wait_for("large", 9)
        assert (await runner.submit("notes", "small", tenant="small")).output == "small"
        assert await statuses(runner, tenant="large") == {"running": 9, "queued": 21}
        assert [(each.running, each.max_runs) for each in await runner.workers()] == [(9, 10)]
        effects.add("release")
        assert {each.output for each in await asyncio.gather(*large)} == {"large"}


async def test_tenants_take_turns_and_so_do_a_tenants_jobs_and_other_runs(location, effects):
    root = noting(effects)
    await register(root, location)
    async with runner_of(root, location).elsewhere(worker=False) as web:

        async def job():
            return [each async for each in web.map(["row"] * 4, job_id="job", tenant="a")]

        mapping = asyncio.create_task(job())
        runs = [web.run(text, tenant=tenant) for text, tenant in [("chat", "a")] * 4 + [("other", "b")] * 8]
        await asyncio.gather(*(run.recorded() for run in runs))

        async def all_queued():
            return await statuses(web, tenant="a") == {"queued": 8}

        await until(all_queued)
        async with runner_of(root, location, max_runs=1) as worker, worker.working():
            await asyncio.gather(mapping, *runs)
    for start in range(0, 16, 4):
        assert sorted(effects.all()[start : start + 4]) == ["chat", "other", "other", "row"]


async def test_a_queued_run_can_be_cancelled_and_keeps_its_deadline(location, effects):
    async with runner_of(noting(effects, held=["holder"]), location) as runner, runner.working():
        await runner.run("holder", session="s").recorded()
        late = runner.submit("notes", "late", session="s", on_busy="queue", deadline=timedelta(seconds=0.2))
        unwanted = runner.submit("notes", "unwanted", session="s", on_busy="queue")
        assert (await unwanted.cancel()).status == "cancelled"
        assert (await late).error.code == "deadline"
    assert set(effects.all()) <= {"holder"}


async def test_a_process_that_runs_nothing_has_a_worker_retry_a_failed_run(location, effects):
    async def flaky(text: str) -> str:
        effects.add("tried")
        if effects.count("tried") == 1:
            raise ValueError("not yet")
        return text

    worker = runner_of(Chain(str, str).then(flaky).compile(), location)
    async with worker, worker.working(), worker.elsewhere(worker=False) as web:
        assert (failed := await web.run("done")).status == "failed"
        assert (await web.resume(failed.run_id)).output == "done"


async def test_a_reader_in_another_process_gets_text_before_the_reply_is_whole(location):
    model = ScriptedModel(["Early ", Wait(heard := threading.Event()), "and late."])
    async with Operations(location) as operations, runner_of(Agent("a", model), location) as runner, runner.working():
        text = ""
        async for event in operations.submit("a", "Speak."):
            if event.type == "text" and (text := text + event.text).startswith("Early"):
                heard.set()
        assert text == "Early and late."


async def test_draining_finishes_effects_starts_nothing_and_hands_each_run_over_when_it_can(location, effects):
    def program(label):
        async def first(text: str) -> str:
            effects.add(f"{label} began {text}")
            await effects.wait_for(f"release {text}")
            return text

        async def second(text: str) -> str:
            return f"{label} ended {text}"

        return Chain(str, str, name="steps").then(first).then(second).compile()

    async with runner_of(program("old"), location, drain=60) as old, old.working():
        quick, slow = old.run("quick"), old.run("slow")
        await asyncio.gather(effects.wait_for("old began quick"), effects.wait_for("old began slow"))
        draining = asyncio.create_task(old.drain())

        async def is_listed_as_draining():
            return [each.draining for each in await old.workers()] == [True]

        await until(is_listed_as_draining)
        await (later := old.run("later")).recorded()
        async with runner_of(program("new"), location) as new, new.working():
            effects.add("release quick\nrelease later")
            assert [(await run).output for run in (quick, later)] == ["new ended quick", "new ended later"]
            assert not draining.done()
            effects.add("release slow")
            assert (await slow).output == "new ended slow"
            await draining
    assert sorted(each for each in effects.all() if "began" in each) == [
        *("new began later", "old began quick", "old began slow")
    ]


async def test_an_effect_that_outlasts_the_drain_is_put_to_a_person(store, effects):
    async def endless(text: str) -> str:
        effects.add("began")
        return await asyncio.Future()

    root = Chain(str, str).then(endless).compile()
    async with runner_of(root, store, drain=0.05) as runner:
        await runner.run("x", run_id="r").recorded()
        await effects.wait_for("began")
    async with runner_of(root, store) as runner, runner.working():
        assert [each.kind for each in (await runner.attach("r")).interrupts] == ["unknown_outcome"]
