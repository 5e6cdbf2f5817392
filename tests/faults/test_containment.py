"""Tools that crash, hang or need a node of their own."""

import asyncio
import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from greenroom import Agent, Reject, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results, until

pytestmark = pytest.mark.slow

on_ray = pytest.mark.parametrize("host", ["ray"], indirect=True)


def call_what_is_asked(messages):
    return last_results(messages) if messages[-1].role == "tool" else call(messages[-1].text)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@on_ray
async def test_a_tool_that_segfaults_fails_alone_after_a_few_tries(runner_for, effects):
    @tool(idempotent=True)
    def segfault() -> str:
        effects.add("crash")
        effects.block_until("bystander")
        ctypes.string_at(0)

    @tool(idempotent=True)
    def bystander() -> str:
        effects.add("bystander")
        if effects.count("bystander") == 1:
            effects.block_until("never")
        return "Unharmed."

    model = ScriptedModel(call_then_report(call("segfault"), call("bystander")))
    async with runner_for(Agent("lead", model, tools=[segfault, bystander])) as runner:
        crashed, unharmed = (await runner.run("Go")).output.split(" | ")

    assert "Gave up after 4 tries" in crashed and unharmed == "Unharmed."
    assert (effects.count("crash"), effects.count("bystander")) == (4, 2)


@on_ray
async def test_a_tool_that_keeps_crashing_is_moved_away_from_the_others(runner_for, effects):
    def crash() -> str:
        os._exit(1)

    def where() -> int:
        return os.getpid()

    async with runner_for(Agent("lead", ScriptedModel(call_what_is_asked), tools=[crash, where])) as runner:
        for _ in range(2):
            assert (await runner.run("crash")).status == "paused"
        shared = (await runner.run("where")).output
        assert (await runner.run("crash")).status == "paused"
        assert (await runner.run("where")).output == shared


@on_ray
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
async def test_a_killed_worker_leaves_no_descendant(runner_for, effects, ending):
    @tool(isolated=True, timeout=1 if ending == "timeout" else None)
    def hang() -> str:
        sleeper = [sys.executable, "-c", "import time; time.sleep(300)"]
        effects.add(os.getpid())
        effects.add(subprocess.Popen(sleeper, env={}).pid)
        effects.add(subprocess.Popen(sleeper, start_new_session=True).pid)
        effects.add(
            subprocess.check_output("setsid sleep 300 >/dev/null 2>&1 & echo $!", shell=True, text=True).strip()
        )
        time.sleep(300)

    async with runner_for(Agent("lead", ScriptedModel(call_what_is_asked), tools=[hang])) as runner:
        run = runner.run("hang")
        await until(lambda: len(effects.all()) == 4)
        result = await (run.cancel() if ending == "cancel" else run)
        await until(lambda: all(is_gone(int(pid)) for pid in effects.all()), seconds=30)

    assert [each.kind for each in result.interrupts] == (["unknown_outcome"] if ending == "timeout" else [])
    assert result.unstopped == ()


async def test_a_timeout_retries_an_idempotent_call_and_asks_about_any_other(runner_for, effects):
    async def slow_the_first_time(name):
        effects.add(name)
        if effects.count(name) == 1:
            await asyncio.Event().wait()
        return "Done."

    @tool(idempotent=True, timeout=0.5)
    async def read() -> str:
        return await slow_the_first_time("read")

    @tool(timeout=0.5)
    async def write() -> str:
        return await slow_the_first_time("write")

    model = ScriptedModel(call_then_report(call("read"), call("write")))
    async with runner_for(Agent("lead", model, tools=[read, write])) as runner:
        paused = await runner.run("Go")
        (interrupt,) = paused.interrupts
        output = (await runner.resume(paused.run_id, {interrupt.id: Reject()})).output

    assert (interrupt.kind, interrupt.info["name"]) == ("unknown_outcome", "write")
    assert output.startswith("Done. | Error")
    assert (effects.count("read"), effects.count("write")) == (2, 1)


@on_ray
async def test_an_async_call_that_times_out_is_cancelled_and_its_actor_lives(runner_for, effects):
    @tool(timeout=0.5)
    async def hang() -> str:
        try:
            await asyncio.Event().wait()
        finally:
            effects.add(os.getpid())

    async with runner_for(Agent("lead", ScriptedModel(call_what_is_asked), tools=[hang])) as runner:
        for _ in range(2):
            assert [each.kind for each in (await runner.run("hang")).interrupts] == ["unknown_outcome"]

    first, second = effects.all()
    assert first == second


@on_ray
@pytest.mark.parametrize("ending", ["timeout", "cancel"])
@pytest.mark.parametrize("fault", ["blocks", "ignores the cancel", "leaves a process"])
async def test_an_async_call_that_does_not_stop_is_killed_and_harms_no_other_tool(runner_for, effects, fault, ending):
    @tool(timeout=1 if ending == "timeout" else 300)
    async def hang() -> str:
        effects.add(subprocess.Popen(["sleep", "300"]).pid if fault == "leaves a process" else os.getpid())
        while fault == "ignores the cancel":
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        if fault == "blocks":
            time.sleep(300)
        await asyncio.Event().wait()

    async def bystander() -> str:
        effects.add("began")
        await effects.wait_for("killed")
        return "Unharmed."

    async with runner_for(Agent("lead", ScriptedModel(call_what_is_asked), tools=[hang, bystander])) as runner:
        other = runner.run("bystander")
        await effects.wait_for("began")
        run = runner.run("hang")
        (pid,) = await until(lambda: effects.all()[1:])
        result = await (run.cancel() if ending == "cancel" else run)
        await until(lambda: is_gone(int(pid)))
        effects.add("killed")
        assert (await other).output == "Unharmed."

    assert [each.kind for each in result.interrupts] == (["unknown_outcome"] if ending == "timeout" else [])
    assert result.unstopped == ()


@on_ray
async def test_tools_take_turns_at_a_resource_that_only_one_can_hold(runner_for):
    def holding():
        import ray

        return ray.get_runtime_context().get_assigned_resources()

    @tool(num_gpus=1)
    def draw() -> list:
        return [holding()["GPU"], os.environ["CUDA_VISIBLE_DEVICES"]]

    @tool(num_gpus=1, resources={"scanner": 1})
    def scan() -> float:
        return holding()["scanner"]

    model = ScriptedModel(call_then_report(call("draw"), call("scan"), call("draw")))
    async with runner_for(Agent("lead", model, tools=[draw, scan])) as runner:
        assert (await runner.run("Go")).output == '[1.0,"0"] | 1.0 | [1.0,"0"]'


@on_ray
async def test_an_agent_that_kills_its_own_actor_fails_its_run_and_no_other(runner_for, effects):
    def reply(messages):
        if messages[0].text == "die":
            effects.add("died")
            os._exit(1)
        return "Alive."

    async with runner_for(Agent("lead", ScriptedModel(reply))) as runner:
        doomed, bystander = runner.run("die"), runner.run("live")
        assert (await doomed).error.code == "host"
        assert (await bystander).output == "Alive."

    assert effects.count("died") <= 10
