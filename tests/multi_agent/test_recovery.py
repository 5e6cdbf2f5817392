"""One tree of every kind of flow, with an approval at the bottom in each round of a loop."""

import pytest
from cast import says, times_heard

from greenroom import Context, LoopAgent, ParallelAgent, Supervisor, break_loop, tool
from greenroom.testing import ScriptedModel, call, check_crashes
from support import call_then_report


def signer(effects):
    @tool(approval=True, idempotent=True)
    async def sign(ctx: Context) -> str:
        effects[ctx.idempotency_key] = ctx.address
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


@pytest.mark.slow
async def test_a_crash_at_any_write_changes_nothing():
    signed = {}
    report = await check_crashes(lambda: firm(signed), "go", effects=signed)
    assert report.ok, report
    assert report.undisturbed.output == "[critic] said:\n> signed v1" and len(signed) == 2
