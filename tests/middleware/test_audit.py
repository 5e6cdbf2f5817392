import json

import pytest

from greenroom import (
    Agent,
    Approve,
    AuditLog,
    Completed,
    Context,
    Middleware,
    ModelError,
    OutcomeLost,
    Redact,
    Reject,
    ToolError,
    tool,
)
from greenroom.testing import ScriptedModel, call
from support import call_then_report


@tool(approval=True)
async def pay(payee: str, ctx: Context) -> str:
    return await ctx.ask("Which account?")


async def test_who_decided_what_is_logged_once_across_resumes(runner_for, tmp_path):
    path = tmp_path / "audit.jsonl"
    model = ScriptedModel([call("pay", payee="private one"), call("pay", payee="private two")], "private reply")
    async with runner_for(Agent("clerk", model, tools=[pay], middleware=[AuditLog(path)])) as runner:
        first, second = sorted((await runner.run("private", run_id="r")).interrupts, key=lambda each: each.address)
        paused = await runner.resume("r", {first.id: Approve(by="owner"), second.id: Reject("private", by="auditor")})
        assert (await runner.resume("r", {paused.interrupts[0].id: "private"})).output == "private reply"
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    assert sorted(each["event"] for each in entries) == sorted(["start", "end", *["model", "approval", "tool"] * 2])
    decisions = {(each["call_id"], each["decision"], each["by"]) for each in entries if each["event"] == "approval"}
    assert decisions == {("call_0_0", "approve", "owner"), ("call_0_1", "reject", "auditor")}
    assert "private" not in path.read_text()


@pytest.mark.parametrize("host", ["local"], indirect=True)
async def test_a_sink_gets_redacted_content_and_each_failure(runner_for):
    entries = []
    middleware = [AuditLog(entries.append, content=True), Redact("hunter2")]
    async with runner_for(Agent("clerk", ScriptedModel(ModelError("no hunter2")), middleware=middleware)) as runner:
        await runner.run("try hunter2", run_id="r")
        await runner.resume("r")
    assert [each["event"] for each in entries] == ["start", "error", "error"]
    assert (entries[0]["input"], entries[1]["message"]) == ("try [redacted]", "no [redacted]")


class Vet(Middleware):
    async def after_tool(self, call, result, ctx):
        if not await ctx.ask("Release it?", answer=bool):
            raise ToolError("Not for the model.")


@pytest.mark.parametrize(
    ("ruling", "released", "told"),
    [
        (Completed("Paid."), True, "Paid."),
        (Completed("Paid."), False, "do not repeat it. Its result is withheld: Not for the model."),
        (Reject("No trace."), False, "Its outcome is unknown"),
    ],
)
async def test_a_call_that_a_person_settles_is_logged_and_reviewed(
    runner_for, effects, tmp_path, ruling, released, told
):
    async def wire() -> str:
        effects.add("wired")
        raise OutcomeLost("The bank hung up.")

    path = tmp_path / "audit.jsonl"
    model = ScriptedModel(call_then_report(call("wire")))
    async with runner_for(Agent("clerk", model, tools=[wire], middleware=[AuditLog(path), Vet()])) as runner:
        (doubt,) = (await runner.run("go", run_id="r")).interrupts
        (question,) = (await runner.resume("r", {doubt.id: ruling})).interrupts
        assert told in (await runner.resume("r", {question.id: released})).output
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    assert [each["is_error"] for each in entries if each["event"] == "tool"] == [isinstance(ruling, Reject)]
    assert effects.all() == ["wired"]
