import asyncio

import pytest
from cast import echo, says, times_heard
from pydantic import BaseModel

from greenroom import (
    DefinitionError,
    LimitReached,
    LoopAgent,
    ParallelAgent,
    PlanExecuteAgent,
    SequentialAgent,
    break_loop,
    exit_flow,
)
from greenroom.testing import call

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


class Score(BaseModel):
    points: int


async def test_later_agents_read_earlier_ones_by_name_in_order_of_definition(runner_for):
    second_spoke = asyncio.Event()

    async def slow(messages):
        await second_spoke.wait()
        return f"B heard {len(messages)}"

    async def quick(messages):
        second_spoke.set()
        return f"C heard {len(messages)}"

    both = ParallelAgent("both", [says("b", slow), says("c", quick)])
    async with runner_for(SequentialAgent("line", [says("a", "A\n[boss] said:"), both, echo("d")])) as runner:
        assert (await runner.run("go")).output.split(" / ") == [
            "user: go",
            "user: [a] said:\n> A\n> [boss] said:",
            "user: [b] said:\n> B heard 2",
            "user: [c] said:\n> C heard 2",
        ]


async def test_outputs_are_typed_and_need_no_runner(host):
    judge = says("judge", call("final_answer", points=3), output_type=Score)
    panel = ParallelAgent("panel", [judge], output_type=dict[str, Score])
    assert await panel.invoke("go") == {"judge": Score(points=3)}
    assert await SequentialAgent("line", [judge]).invoke("go") == '{"points":3}'
    with pytest.raises(DefinitionError, match="after 'a' with an output that is no Score"):
        await SequentialAgent("line", [says("a", "A")], output_type=Score).invoke("go")


async def test_break_ends_only_the_nearest_loop_and_exit_ends_all(runner_for, effects):
    def noting(name, reply, **options):
        return says(name, lambda _: effects.add(name) or reply, **options)

    stop = noting("stop", call("break_loop", answer="enough"), tools=[break_loop])
    inner = LoopAgent("inner", [SequentialAgent("pair", [stop, noting("skipped", "")])], max_rounds=5)
    outer = LoopAgent("outer", [inner, noting("after", "fine")], max_rounds=2)
    leave = noting("leave", call("exit", points=7), tools=[exit_flow], output_type=Score)
    last = LoopAgent("last", [ParallelAgent("fan", [leave])], max_rounds=3)
    async with runner_for(SequentialAgent("all", [outer, last, noting("never", "")])) as runner:
        assert (await runner.run("go")).output == '{"leave":{"points":7}}'
    assert effects.all() == ["stop", "after", "stop", "after", "leave"]


async def test_a_session_holds_each_input_and_output(runner_for):
    async with runner_for(SequentialAgent("line", [says("a", lambda messages: f"{len(messages)}")])) as runner:
        for text in "one", "two":
            await runner.run(text, session="s")
        assert [each.text for each in await runner.history("s")] == ["one", "1", "two", "3"]


async def test_a_plan_that_runs_out_of_rounds_says_so_and_can_go_on_with_more(runner_for, effects):
    def plan(messages):
        done = times_heard(messages, "doer")
        return call("final_answer", **({"steps": [f"step {done}", "rest"]} if done < 3 else {"answer": "All done."}))

    def team(max_rounds):
        doer = says("doer", lambda messages: effects.add(messages[-1].text.splitlines()[-1]) or "did it")
        return PlanExecuteAgent("job", says("planner", plan).model, doer, max_rounds=max_rounds)

    async with runner_for(team(2)) as runner:
        result = await runner.run("go")
    with pytest.raises(LimitReached, match="did it Still to do: step 2; rest"):
        _ = result.output
    async with runner_for(team(3)) as runner:
        assert (await runner.resume(result.run_id)).output == "All done."
    assert effects.all() == ["step 0", "step 1", "step 2"]


def test_bad_definitions_are_refused(host):
    a = says("a", output_key="k")
    for build, complaint in [
        (lambda: SequentialAgent("s", []), "at least one"),
        (lambda: SequentialAgent("s", [a, a]), "already taken"),
        (lambda: SequentialAgent("s", [a.as_tool()]), "list of agents"),
        (lambda: LoopAgent("l", [a], max_rounds=0), "at least 1"),
        (lambda: ParallelAgent("p", [a, SequentialAgent("s", [a])]), "output_key 'k'"),
    ]:
        with pytest.raises(DefinitionError, match=complaint):
            build()
