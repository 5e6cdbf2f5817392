"""One tree of every kind of flow, with an approval at the bottom in each round of a loop."""

import os
from contextlib import suppress

import pytest
from cast import says, times_heard

from faults.test_every_commit import Power, let_leases_run_out
from greenroom import (
    Approve,
    Context,
    LoopAgent,
    ParallelAgent,
    Runner,
    SequentialAgent,
    StoreError,
    Supervisor,
    break_loop,
    tool,
)
from greenroom.testing import ScriptedModel, call
from greenroom.testing.api_rules import check_pairing
from support import Effects, call_then_report


def signer(effects):
    @tool(approval=True, idempotent=True)
    async def sign(ctx: Context) -> str:
        effects.add(f"{ctx.address} {os.getpid()}")
        return f"signed {ctx.outputs['draft']}"

    return says("signer", call_then_report(call("sign")), tools=[sign], output_key="signature")


def firm(effects):
    def review(messages):
        return call("break_loop", answer=messages[0].text) if times_heard(messages, "critic") else "again"

    writer = says("writer", lambda messages: f"v{times_heard(messages, 'writer')}", output_key="draft")
    critic = says("critic", review, instruction=lambda ctx: ctx.outputs["signature"], tools=[break_loop])
    loop = LoopAgent(
        "loop", [writer, ParallelAgent("desks", [signer(effects), says("filer", "filed")]), critic], max_rounds=5
    )
    script = lambda messages: messages[-1].text if times_heard(messages, "critic") else call("transfer_to_loop")  # noqa: E731
    return Supervisor("boss", ScriptedModel(script), [loop])


async def see_through(store, effects):
    async with Runner(firm(effects), store=store, host="local") as runner:
        result = await runner.run("go", run_id="r", session="s")
        while result.status == "paused":
            result = await runner.resume("r", {each.id: Approve() for each in result.interrupts})
        return result.output, await runner.history("s")


@pytest.mark.slow
async def test_a_crash_after_any_outcome_changes_nothing(tmp_path, store, effects, monkeypatch):
    power = Power(monkeypatch)
    output, history = expected = await see_through(store, effects)
    assert output == "[critic] said:\n> signed v1" and len(effects.all()) == 2
    check_pairing(history)

    # Intents are left to the test of every commit, which they would only repeat.
    for number, write in enumerate([each for each in power.writes if "started" not in each]):
        store, effects = tmp_path / f"{number}.db", Effects(tmp_path / f"{number}.txt")
        power.restore(fail_at=("after", write))
        with suppress(StoreError):
            await see_through(store, effects)
        assert power.off, f"{write} was never reached"
        power.restore()
        let_leases_run_out(store)
        assert await see_through(store, effects) == expected, write
        assert len(effects.all()) == 2, write


@pytest.mark.parametrize("host", ["ray"], indirect=True)
async def test_outputs_cross_actors_and_a_pause(runner_for, effects):
    writer = says("writer", lambda _: f"by {os.getpid()}", output_key="draft")
    async with runner_for(SequentialAgent("line", [writer, signer(effects)])) as runner:
        paused = await runner.run("go")
        assert paused.status == "paused", paused.error
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
    words, (signed,) = result.output.split(), effects.all()
    assert words[:2] == ["signed", "by"] and len({words[2], signed.split()[1], str(os.getpid())}) == 3
