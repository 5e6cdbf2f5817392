"""Actors die while runs are using them, and the caller's await and events carry on."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom import Agent, Completed, Context, Limits, OpenAIChat, Operations, Reject, Retry, tool
from greenroom.runner.coordinator.pools import QUIET_SECONDS
from greenroom.testing import Attempts, KeepAlive, ScriptedModel, ScriptedServer, call
from support import call_then_report, last_results, until

pytestmark = [pytest.mark.parametrize("host", ["ray"], indirect=True), pytest.mark.slow]


def pid_of(label):
    import ray

    actors = ray._private.state.actors().values()
    (pid,) = [
        each["Pid"] for each in actors if each["State"] == "ALIVE" and each["Name"].startswith(f"greenroom:{label}")
    ]
    return pid


def payment(effects, **options):
    """Takes effect, then holds its result back until the test releases it."""

    @tool(**options)
    def pay(order: str, ctx: Context) -> str:
        effects.add(f"paid {order} {ctx.idempotency_key}")
        effects.add(f"entered {order}")
        effects.block_until(f"release {order}")
        return f"Paid {order}."

    return pay


def pay_what_is_asked(messages):
    return last_results(messages) if messages[-1].role == "tool" else call("pay", order=messages[-1].text)


async def read_all(run):
    return [event async for event in run]


def payments(effects, order):
    return [entry for entry in effects.all() if entry.startswith(f"paid {order} ")]


async def test_a_payment_in_progress_is_joined_whichever_actor_above_it_dies(runner_for, effects):
    def delegate(messages):
        effects.add(f"lead asked {messages[0].text} {len(messages)}")
        return last_results(messages) if len(messages) > 1 else call("clerk", request=messages[0].text)

    clerk = Agent("clerk", ScriptedModel(pay_what_is_asked), tools=[payment(effects)])
    async with runner_for(Agent("lead", ScriptedModel(delegate), tools=[clerk.as_tool()])) as runner:
        for victim in "agent:lead", "agent:clerk", "runner":
            run = runner.run(victim)
            reader = asyncio.create_task(read_all(run))
            await effects.wait_for(f"entered {victim}")
            os.kill(pid_of(victim), signal.SIGKILL)
            async for event in run:
                if event.type in ("started", "tool_call") and event.attempt == 2:
                    effects.add(f"release {victim}")

            assert (await run).output == f"Paid {victim}."
            assert len(payments(effects, victim)) == effects.count(f"lead asked {victim} 1") == 1
            events = await reader
            assert [event.cursor for event in events] == sorted(event.cursor for event in events)
            assert [event.result.name for event in events if event.type == "tool_result"] == ["pay", "clerk"]
            assert "".join(e.text for e in events if e.type == "text" and e.agent == "lead") == f"Paid {victim}."


async def test_a_lost_outcome_pauses_the_run_until_a_person_rules_on_it(runner_for, effects):
    rulings = {"a": Completed("Seen in the bank's books."), "b": Retry(), "c": Reject("Leave it.")}
    async with runner_for(Agent("clerk", ScriptedModel(pay_what_is_asked), tools=[payment(effects)])) as runner:
        runs = {order: runner.run(order) for order in rulings}
        for order in rulings:
            await effects.wait_for(f"entered {order}")
        os.kill(pid_of("tools:clerk"), signal.SIGKILL)

        outputs = {}
        for order, ruling in rulings.items():
            (interrupt,) = (await runs[order]).interrupts
            assert (interrupt.kind, interrupt.info["arguments"]) == ("unknown_outcome", {"order": order})
            assert payments(effects, order) == [f"paid {order} {interrupt.info['idempotency_key']}"]
            effects.add(f"release {order}")
            outputs[order] = (await runner.resume(interrupt.run_id, {interrupt.id: ruling})).output

    assert (outputs["a"], outputs["b"]) == ("Seen in the bank's books.", "Paid b.")
    assert "outcome is unknown" in outputs["c"] and "Leave it." in outputs["c"]
    assert [len(payments(effects, order)) for order in rulings] == [1, 2, 1]
    assert len(set(payments(effects, "b"))) == 1


async def test_a_frozen_actor_is_replaced_and_its_idempotent_call_keeps_its_key(runner_for, effects, monkeypatch):
    pay = payment(effects, idempotent=True)
    async with runner_for(Agent("clerk", ScriptedModel(pay_what_is_asked), tools=[pay])) as runner:
        run = runner.run("a")
        await effects.wait_for("entered a")
        os.kill(pid_of("tools:clerk"), signal.SIGSTOP)
        monkeypatch.setattr("greenroom_ray.supervisor.SILENT_PINGS", 2)
        effects.add("release a")
        assert (await run).output == "Paid a."

    first, second = payments(effects, "a")
    assert first == second


async def test_a_thawed_owner_writes_nothing_but_its_outcome_settles_the_question(runner_for, effects, store):
    agent = Agent("clerk", ScriptedModel(pay_what_is_asked), tools=[payment(effects)])
    async with runner_for(agent) as stale, runner_for(agent, host="local") as fresh:
        first = stale.run("a")
        await effects.wait_for("entered a")
        # Freeze it between two writes, and spare the test the wait for its lease.
        with sqlite3.connect(store) as database:
            database.execute("BEGIN IMMEDIATE")
            os.kill(frozen := pid_of("runner"), signal.SIGSTOP)
            database.execute("UPDATE owners SET expires_at = 0 WHERE owner IN (SELECT owner FROM runs)")
        try:
            paused = await fresh.resume(first.id)
            effects.add("release a")
        finally:
            os.kill(frozen, signal.SIGCONT)

        assert [each.kind for each in paused.interrupts] == ["unknown_outcome"]

        async def completed():
            return (await fresh.summary(first.id)).status == "completed"

        await until(completed)
        events = [event async for event in fresh.attach(first.id)]
        assert (await fresh.attach(first.id)).output == "Paid a."

    assert len(payments(effects, "a")) == 1
    assert [event.type for event in events].count("tool_result") == 1
    assert [event.type for event in events].count("message") == 2
    shown = subprocess.check_output([sys.executable, "-m", "greenroom", "show", first.id, "--store", store], text=True)
    assert "settled by its own late outcome" in shown


async def test_text_that_died_with_its_actor_is_retracted(runner_for, effects):
    with ScriptedServer(Attempts(["First thoughts", KeepAlive()], "Second thoughts")) as server:
        async with runner_for(Agent("lead", OpenAIChat("m", base_url=server.url))) as runner:
            shown, killed = "", False
            async for event in (run := runner.run("Think")):
                shown = "" if event.type == "retracted" else shown + getattr(event, "text", "")
                if shown == "First thoughts" and not killed:
                    killed = True
                    os.kill(pid_of("agent:lead"), signal.SIGKILL)

            assert killed and shown == (await run).output == "Second thoughts"


@pytest.mark.parametrize("victim", ["runner", "agent:clerk"])
async def test_calls_that_wait_for_a_worker_are_made_once_and_raise_no_doubt(runner_for, effects, victim):
    model = ScriptedModel(call_then_report(*(call("pay", order=order) for order in "abc")))
    # The cluster has one scanner, so one call runs while the others wait.
    async with runner_for(Agent("clerk", model, tools=[payment(effects, resources={"scanner": 1})])) as runner:
        run = runner.run("all", limits=Limits(tool_calls=3))
        await effects.wait_for("entered a")
        os.kill(pid_of(victim), signal.SIGKILL)
        async for event in run:
            if event.type == "started" and event.attempt == 2:
                break
        for order in "abc":
            effects.add(f"release {order}")
        assert (await run).output == "Paid a. | Paid b. | Paid c."
    assert [len(payments(effects, order)) for order in "abc"] == [1, 1, 1]
    assert (await run).usage.tool_calls == 3


async def test_a_cancel_reaches_a_call_that_outlived_its_runner_actor(runner_for, effects):
    async with runner_for(Agent("clerk", ScriptedModel(pay_what_is_asked), tools=[payment(effects)])) as runner:
        run = runner.run("a")
        await effects.wait_for("entered a")
        os.kill(pid_of("runner"), signal.SIGKILL)
        result = await run.cancel()
        effects.add("release a")
    assert (result.status, result.unstopped) == ("cancelled", ("clerk/tools#1/pay#1",))


async def test_nobody_is_asked_about_a_call_that_waited_for_a_frozen_actor(runner_for, effects):
    async with runner_for(Agent("clerk", ScriptedModel(pay_what_is_asked), tools=[payment(effects)])) as runner:
        effects.add("release A")
        effects.add("release B")
        await runner.run("A")
        os.kill(frozen := pid_of("tools"), signal.SIGSTOP)
        try:
            await asyncio.sleep(2 * QUIET_SECONDS)
            async for event in (run := runner.run("B")):
                if event.type == "message":
                    break
            # Long enough for the call to have been sent, had nothing held it back.
            await asyncio.sleep(2 * QUIET_SECONDS)
        finally:
            os.kill(frozen, signal.SIGKILL)
        assert (await run).output == "Paid B." and len(payments(effects, "B")) == 1


async def test_an_idle_worker_goes_on_trying_to_replace_its_coordinator(runner_for, store, caplog):
    path, runner = Path(store), runner_for(Agent("clerk", ScriptedModel("Hello.")))
    async with runner, runner.working(), Operations(store) as operations:
        # Open connections keep the file, but a new coordinator cannot open it.
        moved = path.rename(path.with_name("moved"))
        path.mkdir()
        os.kill(pid_of("runner"), signal.SIGKILL)
        await until(lambda: caplog.text.count("actor_crashed") > 1)
        path.rmdir()
        moved.rename(path)
        async with asyncio.timeout(60):
            assert (await operations.submit("clerk", "Hi.")).output == "Hello."
