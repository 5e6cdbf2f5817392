"""A gated tool is entered only once approved, and with what was approved."""

import asyncio
from dataclasses import dataclass
from uuid import uuid4

import pytest
from pydantic import BaseModel, Field
from scenes import answer_each, approve_all, approve_elsewhere, caller, first, local_only, namesakes, refund_tool

from greenroom import (
    Agent,
    Approve,
    Conflict,
    Context,
    Interrupt,
    InvalidAnswer,
    Operations,
    Reject,
    Retry,
    RunPaused,
    Tool,
    ToolOptions,
    tool,
)
from greenroom.testing import ScriptedModel, call

REFUND_A, REFUND_B = call("refund", order="A"), call("refund", order="B")


def assert_each_thing_happened_once(effects):
    # Ten model calls, two lookups and two refunds.
    assert len(effects.all()) == len(set(effects.all())) == 14


async def test_nested_namesakes_are_approved_one_by_one_from_other_processes(runner_for, store, effects):
    async with runner_for(namesakes(effects)) as runner:
        paused = await runner.run("go")
    assert sorted(each for each in effects.all() if "model" not in each) == ["lookup A", "lookup B"]
    a, b = sorted(paused.interrupts, key=lambda each: each.address)
    assert b.address == "desk/tools#1/desk#2/tools#1/desk#1/tools#1/refund#2"
    assert (b.kind, b.info) == ("approval", {"tool": "refund", "arguments": {"order": "B", "amount": "5"}})
    with pytest.raises(RunPaused, match=a.id):
        _ = paused.output

    assert await approve_elsewhere(store, effects, paused.run_id, b.id) == "paused"
    async with Operations(store) as operations:
        assert await operations.interrupts() == [a]
        assert await approve_elsewhere(store, effects, paused.run_id, a.id) == "completed"
        result = await operations.attach(paused.run_id)
    assert result.output == "found A | refunded A | found B | refunded B"
    assert result.usage.model_calls == 10
    assert_each_thing_happened_once(effects)


@local_only
async def test_an_unanswered_branch_is_not_entered_again(runner_for, effects):
    async with runner_for(namesakes(effects)) as runner:
        paused = await runner.run("go")
        a, b = sorted(paused.interrupts, key=lambda each: each.address)
        run = runner.resume(paused.run_id, {b.id: Approve()})
        branches = {event.address.split("/")[2] async for event in run if "desk/tools#1/" in event.address}
        assert (branches, (await run).interrupts) == ({"desk#2"}, (a,))


@local_only
async def test_two_runners_that_resume_one_pause_repeat_nothing(runner_for, effects):
    async with runner_for(namesakes(effects)) as one, runner_for(namesakes(effects)) as other:
        paused = await one.run("go")
        results = await asyncio.gather(*(each.resume(paused.run_id, approve_all(paused)) for each in (one, other)))
    assert [each.status for each in results] == ["completed"] * 2
    assert_each_thing_happened_once(effects)


@local_only
async def test_interrupts_form_a_tree(runner_for, effects):
    clerk = caller([refund_tool(effects)], REFUND_A, REFUND_B)
    lead = caller([clerk.as_tool(), refund_tool(effects)], call("clerk", request="go"), REFUND_A, name="lead")
    async with runner_for(lead) as runner:
        tree = (await runner.run("go")).interrupt_tree
    (turn,) = tree.children
    delegated, own = turn.children
    assert (tree.address, len(tree.interrupts), type(own)) == ("lead", 3, Interrupt)
    assert delegated.address == "lead/tools#1/clerk#1/tools#1"
    assert [each.info["arguments"]["order"] for each in delegated.children] == ["A", "B"]


@local_only
async def test_a_rejected_custom_tool_is_never_entered(runner_for, effects):
    class Append(Tool):
        name, options = "append", ToolOptions(approval=True)

        async def run(self, arguments, ctx):
            effects.add("entered")

    async with runner_for(caller([Append()], call("append"))) as runner:
        _, result = await answer_each(runner, runner.run("go"), Reject("Not today."))
    assert "rejected" in result.output and "Not today." in result.output
    assert (effects.all(), result.usage.tool_calls) == ([], 0)


@local_only
async def test_edited_arguments_are_used_and_the_model_is_told(runner_for, effects):
    async with runner_for(caller([refund_tool(effects)], REFUND_A)) as runner:
        _, result = await answer_each(runner, runner.run("go"), Approve({"order": "A", "amount": "1.10"}))
    assert effects.all() == ["refund A Decimal('1.10')"]
    assert "1.10" in result.output


@local_only
async def test_the_note_about_an_edit_is_no_part_of_a_direct_output(runner_for, effects):
    async with runner_for(caller([refund_tool(effects, return_direct=True)], REFUND_A)) as runner:
        _, result = await answer_each(runner, runner.run("go"), Approve({"order": "B"}))
    assert result.output == "refunded B"


@local_only
async def test_generated_defaults_run_as_they_were_shown(runner_for):
    class Line(BaseModel):
        item: str
        serial: str = Field(default_factory=lambda: uuid4().hex)

    @tool(approval=True)
    def ship(lines: list[Line], label: str = Field(default_factory=lambda: uuid4().hex)) -> str:
        return f"{label} {lines[0].serial}"

    async with runner_for(caller([ship], call("ship", lines=[{"item": "pen"}]))) as runner:
        (info,), result = await answer_each(runner, runner.run("go"), Approve())
    assert result.output == f"{info['arguments']['label']} {info['arguments']['lines'][0]['serial']}"


@local_only
async def test_a_predicate_sees_typed_arguments_and_is_asked_once(runner_for, effects):
    def large(amount, ctx):
        effects.add(f"judged {amount!r}")
        return 100 / amount < ctx.values["share"]

    calls = [call("refund", order=order, amount=amount) for order, amount in zip("ABC", ("1", "500", "0"), strict=True)]
    async with runner_for(caller([refund_tool(effects, large)], *calls)) as runner:
        (info,), result = await answer_each(runner, runner.run("go", values={"share": 1}), Approve())
    assert info["arguments"]["order"] == "B"
    # The predicate raised for C, which therefore did not run.
    assert result.output.startswith("refunded A | refunded B | Error")
    assert effects.count("judged Decimal('500')") == 1
    assert len(effects.all()) == 5


@local_only
async def test_a_sub_agent_can_be_gated(runner_for, effects):
    clerk = caller([refund_tool(effects, False)], REFUND_A)
    async with runner_for(caller([clerk.as_tool(approval=True)], call("clerk", request="go"))) as runner:
        paused = await runner.run("go")
        assert (paused.status, effects.all()) == ("paused", [])
        assert (await runner.resume(paused.run_id, approve_all(paused))).output == "refunded A"


@local_only
async def test_refused_answers_change_nothing_and_the_first_one_wins(runner_for, effects):
    async with runner_for(caller([refund_tool(effects)], REFUND_A, REFUND_B)) as runner:
        paused = await runner.run("go")
        a, b = (each.id for each in paused.interrupts)
        for bad in {"nope": Approve()}, {b: "yes"}, {b: Retry()}, {b: Approve({"order": 3})}, {b: Approve({})}:
            with pytest.raises(InvalidAnswer):
                await runner.resume(paused.run_id, {a: Approve()} | bad)
        assert (await runner.resume(paused.run_id)).interrupts == paused.interrupts

        for person in "first", "second":
            assert [i.id for i in (await runner.resume(paused.run_id, {a: Approve(by=person)})).interrupts] == [b]
        with pytest.raises(Conflict):
            await runner.resume(paused.run_id, {b: Approve(), a: Reject()})
        for _ in range(2):
            assert (await runner.resume(paused.run_id, {b: Reject()})).status == "completed"
    assert effects.all() == ["refund A Decimal('5')"]


async def test_an_answer_takes_effect_while_a_sibling_still_works(runner_for, store, effects):
    async def outlast() -> str:
        await effects.wait_for("refund A Decimal('5')")
        return "saw it"

    clerk = caller([refund_tool(effects)], REFUND_A)
    lead = caller([clerk.as_tool(), outlast], call("clerk", request="go"), call("outlast"), name="lead")
    async with runner_for(lead) as runner, Operations(store) as elsewhere:
        run = runner.run("go")
        await elsewhere.answer(run.id, {(await first(run, "interrupt")).interrupt.id: Approve()})
        assert (await run).output == "refunded A | saw it"


@local_only
async def test_an_answer_that_races_the_pause_is_not_lost(runner_for, effects):
    async def answer_at_once(runner):
        run = runner.run("go")
        return await runner.resume(run.id, {(await first(run, "interrupt")).interrupt.id: Approve()})

    async with runner_for(caller([refund_tool(effects)], REFUND_A)) as runner:
        results = await asyncio.gather(*(answer_at_once(runner) for _ in range(40)))
    assert {each.output for each in results} == {"refunded A"}
    assert len(effects.all()) == 40


@local_only
async def test_an_approved_tool_may_go_on_to_ask(runner_for):
    @tool(approval=True)
    async def wire(amount: int, ctx: Context) -> str:
        return f"{amount} to {await ctx.ask('Which account?')}"

    async with runner_for(caller([wire], call("wire", amount=9))) as runner:
        _, result = await answer_each(runner, runner.run("go"), Approve({"amount": 2}), "savings")
    assert result.output.startswith("2 to savings")


@pytest.mark.parametrize("host", ["local"], indirect=True)
@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize(
    ("arguments", "status"), [({"dry_run": "false"}, "paused"), ({}, "paused"), ({"dry_run": "true"}, "completed")]
)
async def test_an_agent_tools_predicate_sees_the_arguments_as_the_agent_will(runner_for, history, arguments, status):
    @dataclass
    class Task:
        dry_run: bool = False

    clerk = Agent("clerk", ScriptedModel("Done."))
    gated = clerk.as_tool(input_type=Task, history=history, approval=lambda dry_run: not dry_run)
    lead = Agent("lead", ScriptedModel(call("clerk", **arguments), "Over."), tools=[gated])
    async with runner_for(lead) as runner:
        assert (await runner.run("go")).status == status
