from datetime import timedelta

import pytest
from stored_shop import shop

from greenroom import Agent, Approve, AuditLog, Conflict, Context, InvalidInput, RunNotFound, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)


async def finish(runner, run, card="visa"):
    """The result, and the interrupts that were answered on the way."""
    result, met = await run, []
    while result.interrupts:
        met += result.interrupts
        answers = {each.id: Approve() if each.kind == "approval" else card for each in result.interrupts}
        result = await runner.resume(result.run_id, answers)
    return result, met


async def events_of(runner, run_id):
    return [event async for event in runner.attach(run_id)]


@local_only
async def test_a_fork_at_any_cursor_does_exactly_what_was_not_yet_done(runner_for, effects):
    async with runner_for(shop(effects.add)) as runner:
        original, first_met = await finish(runner, runner.run("refund"))
        events = await events_of(runner, original.run_id)
        done_at = {each.result.name: each.cursor for each in events if each.type == "tool_result"}
        done_at["price"] = next(each.cursor for each in events if each.type == "finished" and each.kind == "step")
        for at in range(1, original.cursor + 1):
            before = len(effects.all())
            result, met = await finish(runner, runner.fork(original.run_id, at=at), "amex")
            assert result.output == f"refunded, 7 {'amex' if at < done_at['confirm'] else 'visa'}"
            assert sorted(effects.all()[before:]) == [n for n in ("lookup", "price", "refund") if at < done_at[n]]
            expected = [kind for kind, name in [("approval", "refund"), ("question", "confirm")] if at < done_at[name]]
            assert sorted(each.kind for each in met) == expected
            assert not {each.id for each in met} & {each.id for each in first_met}
        assert result.usage.model_calls == 0
        assert await events_of(runner, original.run_id) == events


async def test_a_fork_keeps_an_answer_that_its_steps_rest_on_and_gets_new_keys(runner_for, effects):
    async def pay(ctx: Context) -> str:
        card = await ctx.ask("Which card?")
        held = await ctx.step("hold", lambda: f"held on {card}")
        effects.add(ctx.idempotency_key)
        return f"{card} {held}"

    async with runner_for(Agent("clerk", ScriptedModel(call_then_report(call("pay"))), tools=[pay])) as runner:
        original, _ = await finish(runner, runner.run("go"))
        events = await events_of(runner, original.run_id)
        held = next(each.cursor for each in events if each.type == "finished" and each.kind == "step")
        assert (await runner.fork(original.run_id, at=held)).output == "visa held on visa"
        result, met = await finish(runner, runner.fork(original.run_id, at=held - 1), "amex")
    assert (result.output, [each.kind for each in met]) == ("amex held on amex", ["question"])
    assert len(set(effects.all())) == 3


@local_only
async def test_a_fork_enters_no_gated_call_on_the_approval_of_its_original(runner_for, effects):
    @tool(approval=True)
    async def refund(ctx: Context) -> str:
        await ctx.step("look", lambda: "found")
        effects.add("refunded")
        return "refunded"

    log = []
    model = ScriptedModel(call_then_report(call("refund")))
    async with runner_for(Agent("clerk", model, tools=[refund], middleware=[AuditLog(log.append)])) as runner:
        original, _ = await finish(runner, runner.run("go"))
        done_at = next(each.cursor for each in await events_of(runner, original.run_id) if each.type == "tool_result")
        for at in range(1, done_at):
            fork = await runner.fork(original.run_id, at=at)
            assert ([each.kind for each in fork.interrupts], effects.count("refunded")) == (["approval"], at)
            assert (await runner.resume(fork.run_id, {fork.interrupts[0].id: Approve(by="Ana")})).output == "refunded"
            assert [each["by"] for each in log if (each["run_id"], each["event"]) == (fork.run_id, "approval")] == [
                "Ana"
            ]


@local_only
async def test_a_fork_of_a_turn_has_its_history_and_outlives_the_session(runner_for):
    @tool(approval=True)
    def read() -> str:
        return "read"

    def reply(said):
        return call("read") if said[-1].text.startswith("two") else " ".join(each.text[:3] for each in said[::2])

    async with runner_for(Agent("talker", ScriptedModel(reply), tools=[read])) as runner:
        turns = [(await finish(runner, runner.run(text * 300, session="s")))[0] for text in ("one", "two", "six")]
        history = await runner.history("s")
        paused = await runner.fork(turns[1].run_id, at=3)
        assert await runner.history("s") == history
        assert await runner.prune(timedelta(0)) == 3
        result, _ = await finish(runner, runner.resume(paused.run_id))
        assert result.output == turns[1].output
        assert result.output.startswith("one two")
        assert await runner.history("s") == []


@local_only
async def test_a_fork_of_a_failed_run_tries_the_failure_again(runner_for, effects):
    def flaky(_):
        effects.add("asked")
        assert effects.count("asked") > 1
        return "fine"

    async with runner_for(Agent("talker", ScriptedModel(flaky))) as runner:
        failed = await runner.run("go")
        assert (failed.status, (await runner.fork(failed.run_id, at=failed.cursor)).output) == ("failed", "fine")


@local_only
async def test_a_fork_is_made_once_and_bad_requests_are_refused(runner_for):
    async with runner_for(shop()) as runner:
        await runner.run("hello", run_id="r")
        assert len({(await runner.fork("r", at=1, fork_id="f")).cursor for _ in range(2)}) == 1
        for options, error in [
            ({"at": 2, "fork_id": "f"}, Conflict),
            ({"at": 1, "fork_id": "r"}, Conflict),
            ({"at": 0}, InvalidInput),
            ({"at": 10**30}, InvalidInput),
            ({"at": 1, "tenant": "other"}, RunNotFound),
        ]:
            with pytest.raises(error):
                await runner.fork("r", **options)
        assert len(await runner.runs()) == 2


@local_only
async def test_a_fork_keeps_the_messages_that_steered_its_original(runner_for):
    @tool(approval=True)
    def book() -> str:
        return "Booked."

    def reply(said):
        heard = " / ".join(each.text for each in said if each.role == "user")
        return heard if sum(each.role == "tool" for each in said) == 2 else call("book")

    async with runner_for(Agent("lead", ScriptedModel(reply), tools=[book])) as runner:
        await runner.run("Book two", run_id="r", session="s")
        await finish(runner, await runner.steer("s", "Window seats"))
        booked = max(each.cursor for each in await events_of(runner, "r") if each.type == "tool_result")
        assert (await runner.fork("r", at=booked)).output == "Book two / Window seats"
