"""A session's history, and its one turn at a time."""

import asyncio

import pytest
from scenes import approve_all, local_only, refund_tool

from greenroom import Agent, Approve, Conflict, Context, Middleware, ModelError, SessionBusy, tool
from greenroom.core.addresses import FILES_SCOPE, ROOT_SCOPE
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results


@pytest.fixture
def clerk(effects):
    """Answers with what the user has said so far. Its model refuses a history with an unanswered call."""

    def reply(messages):
        if messages[-1].text == "refund":
            return call("refund", order="A")
        if messages[-1].text == "fail":
            return ModelError("Down.")
        return " ".join(message.text for message in messages if message.role == "user")

    return Agent("clerk", ScriptedModel(reply), tools=[refund_tool(effects)], instruction="Be brief.")


async def test_history_outlives_pauses_and_runners(runner_for, clerk):
    async with runner_for(clerk) as runner:
        await runner.run("one", session="s")
        paused = await runner.run("refund", session="s")
    async with runner_for(clerk, host="local") as runner:
        assert (await runner.resume(paused.run_id, approve_all(paused))).output == "one refund"
        assert (await runner.run("two", session="s")).output == "one refund two"
        for elsewhere in {}, {"session": "other"}, {"session": "s", "tenant": "other"}:
            assert (await runner.run("alone", **elsewhere)).output == "alone"
        roles = [message.role for message in await runner.history("s")]
    assert roles == ["user", "assistant", "user", "assistant", "tool", "assistant", "user", "assistant"]


@local_only
async def test_a_sub_agent_neither_sees_nor_adds_to_the_history(runner_for, clerk):
    model = ScriptedModel(lambda said: "Done." if said[-1].role == "tool" else call("clerk", request="task"))
    async with runner_for(Agent("lead", model, tools=[clerk.as_tool()])) as runner:
        for _ in range(2):
            await runner.run("private", session="s")
        history = await runner.history("s")
    assert (len(history), history[6].tool_results[0].text) == (8, "task")


@local_only
async def test_a_busy_session_rejects_a_turn_before_recording_it(runner_for, clerk):
    async with runner_for(clerk) as runner:
        both = await asyncio.gather(*(runner.run("refund", session="s") for _ in range(2)), return_exceptions=True)
        (held,) = await runner.runs()
        assert sorted(type(each).__name__ for each in both) == ["Result", "SessionBusy"]
        with pytest.raises(SessionBusy, match=held.run_id):
            await runner.run("two", session="s")


@local_only
async def test_queued_turns_follow_in_order(runner_for, clerk):
    async with runner_for(clerk) as runner:
        paused = await runner.run("refund", session="s")
        queued = [runner.run(text, session="s", on_busy="queue") for text in "abc"]
        await queued[-1].recorded()
        assert [each.status for each in await runner.runs()] == ["queued"] * 3 + ["paused"]
        await runner.resume(paused.run_id, approve_all(paused))
        assert [(await run).output for run in queued] == ["refund a", "refund a b", "refund a b c"]


@local_only
async def test_a_superseded_turn_leaves_a_true_history(runner_for, clerk, effects):
    async with runner_for(clerk) as runner:
        paused = await runner.run("refund", session="s")
        assert (await runner.run("stop", session="s", on_busy="supersede")).output == "refund stop"
        assert ((await runner.attach(paused.run_id)).status, await runner.interrupts()) == ("cancelled", [])
        (result,) = (await runner.history("s"))[2].tool_results
    assert result.is_error and "before this call was made" in result.text
    assert effects.all() == []


@local_only
async def test_a_failed_turn_frees_its_session_and_cannot_then_rewrite_it(runner_for, clerk):
    async with runner_for(clerk) as runner:
        failed = await runner.run("fail", session="s")
        assert (await runner.run("next", session="s")).output == "fail next"
        with pytest.raises(Conflict, match="moved on"):
            await runner.resume(failed.run_id)


@local_only
async def test_a_run_that_no_longer_fits_the_code_keeps_its_session_until_it_is_settled(runner_for):
    @tool(approval=True)
    def refund() -> str:
        return "Refunded."

    model = ScriptedModel(call_then_report(call("refund")))
    async with runner_for(Agent("lead", model, tools=[refund])) as old, runner_for(Agent("lead", model)) as new:
        for session in "resumed", "superseded":
            paused = await old.run("Go", session=session, run_id=session)
            assert (await new.resume(session, {paused.interrupts[0].id: Approve()})).error.code == "misfit"
            with pytest.raises(SessionBusy):
                await new.run("Hello?", session=session)

        assert (await old.resume("resumed")).output == "Refunded."
        assert (await new.run("Hello?", session="superseded", on_busy="supersede")).status == "completed"
        assert (await new.summary("superseded")).status == "cancelled"


class Forgetful(Middleware):
    async def before_model(self, messages, ctx):
        return messages[-5:] if messages[-1].role == "user" else None


@pytest.fixture(params=["store", "postgres_url"])
def database(request):
    return request.getfixturevalue(request.param)


@local_only
async def test_a_long_session_goes_on_without_reading_its_first_turns(runner_for, database):
    async def count(ctx: Context) -> str:
        seen = await ctx.files.read("count") if await ctx.files.list() else "0"
        await ctx.files.write("count", str(int(seen) + 1))
        await ctx.files.write("draft", seen * 4000)
        return seen

    def reply(messages):
        return f"{messages[0].text[:9]} {last_results(messages)}" if messages[-1].role == "tool" else call("count")

    agent = Agent("clerk", ScriptedModel(reply), tools=[count], middleware=[Forgetful()])
    async with runner_for(agent, store=database) as runner:
        for turn in range(40):
            result = await runner.run(f"turn {turn:04} " + "x" * 4000, session="s")
            assert result.output == f"turn {max(turn - 1, 0):04} {turn}"
        history = await runner.history("s")
        assert history == await runner.messages(result.run_id) and len(history) == 8
        assert (await runner.files(result.run_id))["count"] == "40"
        assert (await runner.fork(result.run_id, at=1)).output == result.output
        for scope in ROOT_SCOPE, FILES_SCOPE:
            assert len((await runner.store.past("default", "s", scope=scope)).turns) < 20
