import json

import pytest

from greenroom import Agent, Approve, AuditLog, InvalidAnswer, tool
from greenroom.testing import ScriptedModel, call, check_crashes
from support import last_results


@tool(approval=True, idempotent=True)
def pay(amount: int, to: str = "ana") -> str:
    return f"paid {amount}"


def script(messages):
    return last_results(messages) if messages[-1].role == "tool" else call("pay", **json.loads(messages[-1].text))


async def test_it_covers_the_same_call_in_the_same_session_and_nothing_else(runner_for, tmp_path):
    agent = Agent("a", ScriptedModel(script), tools=[pay], middleware=[AuditLog(tmp_path / "log")])
    async with runner_for(agent) as runner:
        first = await runner.run('{"amount": 5, "to": "bo"}', session="s")
        (asked,) = first.interrupts
        with pytest.raises(InvalidAnswer, match="True or False"):
            await runner.answer(first.run_id, {asked.id: Approve(always="no")})
        await runner.resume(first.run_id, {asked.id: Approve(by="cy", always=True)})
    async with runner_for(agent) as runner:
        again = await runner.run('{"to": "bo", "amount": 5}', session="s")
        assert again.output == "paid 5"
        for where in {"session": "t"}, {"session": "s", "tenant": "other"}, {}:
            assert (await runner.run('{"amount": 5, "to": "bo"}', **where)).status == "paused"
        assert (await runner.fork(again.run_id, at=1)).status == "paused"
        assert (await runner.run('{"amount": 6, "to": "bo"}', session="s")).status == "paused"
    entries = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(each["by"], each["standing"]) for each in entries if each["event"] == "approval"] == [
        ("cy", None),
        ("cy", {"run_id": first.run_id, "interrupt_id": asked.id, "by": "cy"}),
    ]


@pytest.mark.parametrize("host", ["local"], indirect=True)
async def test_an_edit_stands_for_the_edited_call_and_a_plain_approval_for_none(runner_for):
    model = ScriptedModel(*(call("pay", amount=amount) for amount in (9, 5, 9, 9)), "done")
    async with runner_for(Agent("a", model, tools=[pay])) as runner:
        result, asked = await runner.run("go"), []
        for answer in Approve({"amount": 5}, always=True), Approve(), Approve():
            asked.append(result.interrupts[0].info["arguments"]["amount"])
            result = await runner.resume(result.run_id, {result.interrupts[0].id: answer})
        assert (asked, result.output) == ([9, 9, 9], "done")


@pytest.mark.slow
async def test_no_crash_loses_it():
    def answer(interrupt):
        assert "tools#1" in interrupt.address
        return Approve(always=True)

    model = ScriptedModel(call("pay", amount=5), call("pay", amount=5), "done")
    assert await check_crashes(Agent("a", model, tools=[pay]), "go", answer=answer)
