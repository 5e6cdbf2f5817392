"""How an agent is set up for a run, and how it ends."""

import asyncio
import os
from dataclasses import FrozenInstanceError
from decimal import Decimal
from functools import partial

import pytest
from pydantic import BaseModel
from scenes import answer_each, approve_all, caller, events_of, local_only, refund_tool

from greenroom import (
    Agent,
    Approve,
    BaseAgent,
    Conflict,
    Context,
    InvalidInput,
    LimitReached,
    ModelError,
    NeedsRunner,
    Reject,
    Runner,
    RunNotFound,
    tool,
)
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results


class Invoice(BaseModel):
    total: Decimal


@local_only
async def test_typed_output_survives_mistakes_and_a_pause(runner_for, effects):
    model = ScriptedModel(
        "It is ten.", call("final_answer", total="ten"), call("refund", order="A"), call("final_answer", total="10.10")
    )
    async with runner_for(Agent("clerk", model, tools=[refund_tool(effects)], output_type=Invoice)) as runner:
        _, result = await answer_each(runner, runner.run("go", session="s"), Approve())
        history = await runner.history("s")
    assert result.output == Invoice(total=Decimal("10.10"))
    assert history[2].role == "user" and "final_answer" in history[2].text
    assert "total" in history[4].tool_results[0].text


@pytest.mark.parametrize("reply", [call("final_answer", answer=[1, "2"]), "[1, 2]", "```json\n[1, 2]\n```"])
async def test_output_need_not_be_an_object_or_a_call(reply):
    assert await Agent("counter", ScriptedModel(reply), output_type=list[int]).invoke("go") == [1, 2]


async def test_a_typed_sub_agent_reports_json():
    clerk = Agent("clerk", ScriptedModel(call("final_answer", total="1.5")), output_type=Invoice)
    assert await caller([clerk.as_tool()], call("clerk", request="go")).invoke("go") == '{"total":"1.5"}'


async def test_return_direct_ends_the_loop_unless_the_tool_fails():
    @tool(return_direct=True)
    def share(among: int) -> str:
        return f"{12 // among} each"

    model = ScriptedModel(call("share", among=0), call("share", among=4))
    assert await Agent("clerk", model, tools=[share]).invoke("go") == "3 each"


@local_only
async def test_a_looping_sub_agent_is_stopped_and_reports_its_partial_work(runner_for):
    model = ScriptedModel(lambda _: ["Still looking.", call("peek")])
    clerk = Agent("clerk", model, tools=[tool(lambda: "nothing yet", name="peek")])
    async with runner_for(caller([clerk.as_tool()], call("clerk", request="go"), name="lead")) as runner:
        result = await runner.run("go")
    assert all(part in result.output for part in ("max_iterations", "Still looking.", "nothing yet"))
    assert result.usage_by_agent["clerk"].model_calls == 20
    with pytest.raises(LimitReached):
        await clerk.invoke("go")


@local_only
async def test_a_pause_does_not_reset_max_iterations(runner_for, effects):
    model = ScriptedModel(lambda _: call("refund", order="A"))
    async with runner_for(Agent("clerk", model, tools=[refund_tool(effects)], max_iterations=2)) as runner:
        _, result = await answer_each(runner, runner.run("go"), Approve(), Approve())
    assert result.error.code == "limit"


async def test_one_definition_serves_many_tenants_and_shares_nothing(runner_for):
    def model(ctx):
        name = f"read_{ctx.tenant}"
        return ScriptedModel(lambda said: f"{said[0].text} {last_results(said)}" if len(said) > 2 else call(name))

    async def tools(ctx):
        def read(ctx: Context) -> str:
            return f"{ctx.tenant} {ctx.session} {ctx.values['marker']}"

        return [tool(read, name=f"read_{ctx.tenant}", approval=True)]

    async def serve(runner, tenant):
        paused = await runner.run("go", run_id="r", session="s", tenant=tenant, values={"marker": tenant.upper()})
        result = await runner.resume("r", approve_all(paused), tenant=tenant)
        assert result.output == f"For {tenant}: {tenant} s {tenant.upper()}"
        seen = repr([await events_of(runner.attach("r", tenant=tenant)), await runner.history("s", tenant=tenant)])
        assert [each for each in tenants if each in seen.lower()] == [tenant]

    tenants = [f"tenant{number:02}" for number in range(30)]
    async with runner_for(Agent("clerk", model, tools=tools, instruction=lambda ctx: f"For {ctx.tenant}:")) as runner:
        await asyncio.gather(*(serve(runner, tenant) for tenant in tenants))
        assert await runner.runs() == []
        with pytest.raises(RunNotFound):
            await runner.resume("r")


async def test_deps_are_made_once_where_they_are_used(runner_for, effects):
    def connect():
        effects.add(os.getpid())
        return {"made_in": os.getpid()}

    def query(ctx: Context) -> bool:
        return ctx.deps["made_in"] == os.getpid()

    async with runner_for(caller([query], call("query")), deps=connect) as runner:
        assert [(await runner.run("go")).output for _ in range(3)] == ["true"] * 3
    assert len(effects.all()) == len(set(effects.all()))


async def test_a_custom_agent_restarts_without_repeating_its_parts(runner_for, effects):
    clerk = caller([refund_tool(effects)], call("refund", order="A"))

    class Desk(BaseAgent):
        async def run(self, messages, ctx):
            await ctx.step("open", lambda: effects.add("opened"))
            reports = await asyncio.gather(clerk.invoke("one"), clerk.invoke("two"))
            return [messages[-1].text, *reports, await ctx.ask("Sign?")]

    async with runner_for(Desk("desk", output_type=list[str], subagents=[clerk])) as runner:
        paused = await runner.run("go", session="s")
        assert len(paused.interrupts) == 2
        _, result = await answer_each(runner, runner.resume(paused.run_id, approve_all(paused)), "signed")
        assert [message.role for message in await runner.history("s")] == ["user", "assistant"]
    assert result.output == ["go", "refunded A", "refunded A", "signed"]
    assert (len(effects.all()), result.usage.model_calls) == (3, 4)


@local_only
async def test_parallel_branches_invoke_one_agent_inside_steps_of_their_own(runner_for, effects):
    clerk = caller([refund_tool(effects)], call("refund", order="A"))

    class Desk(BaseAgent):
        async def run(self, messages, ctx):
            async def branch(name):
                return await ctx.step(name, partial(clerk.invoke, name))

            return " ".join(await asyncio.gather(branch("one"), branch("two")))

    async with runner_for(Desk("desk", subagents=[clerk])) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, approve_all(paused))).output == "refunded A refunded A"
    assert len(effects.all()) == 2


async def test_invoke_needs_no_runner_until_something_pauses(effects):
    async def read(ctx: Context) -> str:
        ctx.emit("unheard")
        return await ctx.step("join", lambda: ctx.values["a"] + ctx.deps)

    async def ask(ctx: Context) -> str:
        return await ctx.ask("Well?")

    assert await caller([read], call("read")).invoke("go", values={"a": "x"}, deps="y") == "xy"
    for clerk in caller([refund_tool(effects)], call("refund", order="A")), caller([ask], call("ask")):
        with pytest.raises(NeedsRunner, match="Runner"):
            await caller([clerk.as_tool()], call("clerk", request="go")).invoke("go")
    assert effects.all() == []


def test_an_agent_is_immutable():
    with pytest.raises(FrozenInstanceError):
        caller([]).instruction = "Be brief."


def test_run_sync_serves_a_script(runner_for):
    assert runner_for(Agent("clerk", ScriptedModel("Hello."))).run_sync("go").output == "Hello."


@local_only
async def test_a_misused_runner_says_what_to_do(runner_for):
    async with runner_for(caller([])) as runner:
        for misuse in (
            lambda: runner.run_sync("go"),
            lambda: runner.run(42),
            lambda: runner.run("go", session=""),
            lambda: runner.run("go", on_busy="wait"),
            lambda: runner.attach("r", after=-1),
            lambda: runner.attach("r", after="3"),
        ):
            with pytest.raises(InvalidInput):
                misuse()
        assert await runner.runs() == []


@local_only
async def test_a_used_run_id_never_starts_a_second_run(runner_for, effects):
    async with runner_for(caller([refund_tool(effects, False)], call("refund", order="A"))) as runner:
        results = await asyncio.gather(*(runner.run("go", run_id="r", session="s") for _ in range(3)))
        results.append(await runner.run("go", run_id="r", session="s"))
        with pytest.raises(Conflict, match="another input"):
            await runner.run("stop", run_id="r", session="s")
    assert ({each.output for each in results}, len(effects.all())) == ({"refunded A"}, 1)


@local_only
async def test_a_failed_run_resumes_from_where_it_failed(runner_for, effects):
    def reply(messages):
        if len(messages) == 1:
            return call("refund", order="A")
        return "Done." if effects.count("mended") else ["Half a", ModelError("Out of credit.")]

    async with runner_for(Agent("clerk", ScriptedModel(reply), tools=[refund_tool(effects)])) as runner:
        _, failed = await answer_each(runner, runner.run("go", session="s"), Approve())
        with pytest.raises(ModelError, match="Out of credit"):
            _ = failed.output
        assert (await runner.resume(failed.run_id)).status == "failed"
        effects.add("mended")
        assert (await runner.resume(failed.run_id)).output == "Done."
        assert [message.text for message in await runner.history("s")] == ["go", "", "", "Done."]
    assert effects.all() == ["refund A Decimal('5')", "mended"]


def test_a_missing_async_and_role_dicts_get_the_mend(store):
    runner = Runner(Agent("lead", ScriptedModel("Hi.")), store=store, host="local")
    with pytest.raises(InvalidInput, match="async with"), runner:
        pass
    with pytest.raises(InvalidInput, match=r"Message\.user"):
        runner.run_sync([{"role": "user", "content": "Hello"}])


@local_only
@pytest.mark.parametrize(("decision", "total"), [(Approve(), 10), (Reject("No."), 0), (Approve({"order": "B"}), 0)])
async def test_an_answer_given_beside_a_call_stands_only_if_the_call_went_as_asked(
    runner_for, effects, decision, total
):
    model = ScriptedModel([call("refund", order="A"), call("final_answer", total=10)], call("final_answer", total=0))
    async with runner_for(Agent("clerk", model, tools=[refund_tool(effects)], output_type=Invoice)) as runner:
        _, result = await answer_each(runner, runner.run("go", session="s"), decision)
        history = await runner.history("s")
    assert result.output.total == total
    assert any("was not taken" in each.text for each in history) == (total == 0)


async def test_no_direct_result_is_dropped_for_another():
    @tool(return_direct=True)
    def weather(city: str) -> str:
        return f"Rain in {city}"

    model = ScriptedModel(call_then_report(call("weather", city="Oslo"), call("weather", city="Rome")))
    assert await Agent("desk", model, tools=[weather]).invoke("go") == "Rain in Oslo | Rain in Rome"


async def test_two_answers_in_one_reply_are_asked_for_again():
    model = ScriptedModel([call("final_answer", answer=[1]), call("final_answer", answer=[2])], "[1, 2]")
    assert await Agent("counter", model, output_type=list[int]).invoke("go") == [1, 2]


@local_only
async def test_asking_again_replays_beside_a_tool_called_history(runner_for):
    def history() -> str:
        raise LookupError("No such customer.")

    model = ScriptedModel([call("history"), call("final_answer", answer=1)], call("final_answer", answer=0))
    async with runner_for(Agent("clerk", model, tools=[history], output_type=int)) as runner:
        events = await events_of(runner.run("go", run_id="r"))
        assert (await runner.fork("r", at=events[-2].cursor)).output == 0
