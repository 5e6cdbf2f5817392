import sqlite3
from contextlib import closing

import pytest
from cast import echo, says, transcript
from pydantic import BaseModel

from greenroom import (
    Approve,
    Context,
    LimitReached,
    SequentialAgent,
    Supervisor,
    break_loop,
    exit_flow,
    tool,
    transfer_to_parent,
)
from greenroom.testing import ScriptedModel, call
from greenroom.testing.api_rules import check_pairing
from support import call_then_report, last_results

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


async def test_a_child_reads_attributed_history_and_answers_for_its_parent(runner_for):
    script = ["One moment.", call("transfer_to_billing", note="urgent")], "unused", "Goodbye."
    async with runner_for(says("desk", *script, instruction="Private.", subagents=[echo("billing")])) as runner:
        output = (await runner.run("help", session="s")).output
        assert (await runner.run("thanks", session="s")).output == "Goodbye."
        history = await runner.history("s")
    assert output.split(" / ") == [
        "user: help",
        'user: [desk] said:\n> One moment.\n[desk] called transfer_to_billing:\n> {"note":"urgent"}',
        "user: [desk] got from transfer_to_billing:\n> Transferred to billing.",
    ]
    check_pairing(history)
    assert [each.text for each in history] == ["help", "One moment.", "", output, "thanks", "Goodbye."]


async def test_the_turn_goes_back_and_on_to_a_sibling_who_sees_the_output_key(runner_for):
    first = says("first", call("transfer_to_parent", answer="Not mine."), tools=[transfer_to_parent], output_key="why")
    second = echo("second", instruction=lambda ctx: f"Why: {ctx.outputs['why']}")
    desk = says("desk", call("transfer_to_first"), call("transfer_to_second"), subagents=[first, second])
    async with runner_for(desk) as runner:
        output = (await runner.run("help")).output
    assert output.startswith("system: Why: Not mine.") and "user: [first] said:\n> Not mine." in output


@pytest.mark.parametrize("approval", [False, True])
async def test_a_supervisors_tool_sees_the_output_key_of_its_worker(runner_for, effects, approval):
    @tool(approval=approval)
    def publish(ctx: Context) -> None:
        effects.add(ctx.outputs["draft"])

    model = ScriptedModel(call("transfer_to_editor"), call("publish"), "Published.")
    boss = Supervisor("boss", model, [says("editor", "edited", output_key="draft")], tools=[publish])
    line = SequentialAgent("line", [says("writer", "rough", output_key="draft"), boss])
    async with runner_for(line) as runner:
        result = await runner.run("go")
    async with runner_for(line) as runner:
        result = await runner.resume(result.run_id, {each.id: Approve() for each in result.interrupts})
    assert result.output == "Published." and effects.all() == ["edited"]


async def test_unknown_and_simultaneous_transfers_are_refused(runner_for):
    script = call_then_report(call("transfer_to_a"), call("transfer_to_nobody"))
    async with runner_for(says("desk", script, subagents=[says("a")])) as runner:
        output = (await runner.run("go")).output
    assert "Nothing was transferred" in output and "no tool 'transfer_to_nobody'" in output


async def test_endless_transfers_hit_a_limit_and_leave_valid_history(runner_for):
    boss = Supervisor("boss", ScriptedModel(lambda _: call("transfer_to_a")), [says("a", "done")], max_iterations=3)
    async with runner_for(boss) as runner:
        result = await runner.run("go", session="s")
        history = await runner.history("s")
    with pytest.raises(LimitReached):
        _ = result.output
    check_pairing(history)
    assert [each.text for each in history].count("[a] said:\n> done") == 3


async def test_a_worker_that_exits_ends_the_supervisor(runner_for):
    worker = says("a", call("exit", answer="Over."), tools=[exit_flow])
    async with runner_for(Supervisor("boss", ScriptedModel(call("transfer_to_a")), [worker])) as runner:
        assert (await runner.run("go")).output == "Over."


@pytest.mark.parametrize("history", [False, True])
async def test_actions_stay_inside_an_agent_tool(runner_for, history):
    actions = exit_flow, break_loop, transfer_to_parent
    inner = [says(f"by_{each.name}", call(each.name, answer=each.name), tools=[each]) for each in actions]
    script = call_then_report(*(call(each.name, request="go") for each in inner))
    caller = says("caller", script, tools=[each.as_tool(history=history) for each in inner])
    async with runner_for(SequentialAgent("line", [caller, echo("after")])) as runner:
        result = await runner.run("go")
    assert result.output == "user: go / user: [caller] said:\n> exit | break_loop | transfer_to_parent"
    assert result.usage.tool_calls == 3


async def test_an_agent_tool_takes_a_typed_input(runner_for):
    class Order(BaseModel):
        boxes: int

    packer = echo("packer").as_tool(input_type=Order)
    script = call_then_report(call("packer", boxes="2"), call("packer", boxes="many"))
    async with runner_for(says("lead", script, tools=[packer])) as runner:
        good, bad = (await runner.run("go")).output.split(" | ")
    assert packer.parameters["required"] == ["boxes"]
    assert good == 'user: {"boxes":2}' and "Invalid arguments: boxes" in bad


async def test_an_agent_tool_reads_the_history_without_storing_it_again(runner_for, store):
    reader = says("reader", lambda messages: f"{transcript(messages).count('zebra')} {messages[-1].text}")
    script = lambda messages: last_results(messages) if len(messages) > 8 else call("reader", request="count")  # noqa: E731
    async with runner_for(says("lead", script, tools=[reader.as_tool(history=True)])) as runner:
        assert (await runner.run("zebra" + " and so on" * 2000)).output == "1 count"
    with closing(sqlite3.connect(store)) as database:
        assert "".join(database.iterdump()).count(b"zebra".hex().upper()) == 1
