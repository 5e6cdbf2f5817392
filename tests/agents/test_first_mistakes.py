import gc
from dataclasses import dataclass
from datetime import timedelta

import pytest
from pydantic import BaseModel

from greenroom import Agent, Chain, Conflict, Context, DefinitionError, Graph, InvalidInput, OpenAIChat, Runner, tool
from greenroom.testing import ScriptedModel, Wait
from support import until

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)
model = ScriptedModel(lambda messages: "Done.")
clerk = Agent("clerk", model)


class Order(BaseModel):
    count: int


def double(order: Order) -> int:
    return order.count * 2


def greet(name: str) -> str:
    return name


doubler = Chain(Order, int).then(double).compile()


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda: Agent("clerk", OpenAIChat), r"write OpenAIChat\(\.\.\.\)"),
        (lambda: Agent("clerk", model, tools=greet), "needs a list of tools"),
        (lambda: Chain().then(double).compile(interrupt_before="double"), "lists of node names"),
        (lambda: Runner(Graph(str, str)), r"Add \.compile\(\)"),
        (lambda: clerk.as_tool(aproval=True), "no option 'aproval'. Its options: name, description, approval"),
        (lambda: doubler.as_tool(needs_approval=True), "no option 'needs_approval'"),
        (lambda: tool(double, approval=None), "approval is True, False or a predicate"),
        (lambda: tool(double, idempotent="no"), "idempotent is True or False"),
        (lambda: tool(double, timeout="5"), "timeout is a number of seconds"),
        (lambda: Agent("clerk", model, replicas=-1), "replicas of 'clerk' is a whole number, 1 or more"),
        (lambda: Agent("clerk", model, max_iterations=None), "max_iterations of agent 'clerk'"),
        (lambda: Chain().then(double, timeout=timedelta(seconds=1)), "timeout of node 'double'"),
    ],
)
def test_a_mistaken_definition_is_refused_at_once(define, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        define()


@local_only
@pytest.mark.parametrize(
    ("ask", "complaint"),
    [
        (lambda runner: runner.run("hi", session_id="s"), "no option 'session_id'. Its options: run_id, session"),
        (lambda runner: runner.run("hi", values=["a"]), "values maps names to data"),
        (lambda runner: runner.runs(limit=-1), "limit is a whole number"),
        (lambda runner: runner.interrupts(limit="9"), "limit is a whole number"),
        (lambda runner: runner.prune(30), r"timedelta\(days=30\)"),
        (lambda runner: runner.prune(timedelta(days=-30)), r"timedelta\(days=30\)"),
        (lambda runner: runner.pause("any", timeout="soon"), "timeout is a number of seconds"),
        (lambda runner: clerk.invoke("hi", session="s"), "no Runner has no option 'session'"),
    ],
)
async def test_a_mistaken_request_is_refused(runner_for, ask, complaint):
    async with runner_for(clerk) as runner:
        with pytest.raises(InvalidInput, match=complaint):
            await ask(runner)
        assert await runner.runs() == []


@local_only
async def test_a_graph_takes_the_same_inputs_with_and_without_a_runner(runner_for):
    async with runner_for(doubler) as runner:
        assert await doubler.invoke({"count": 2}) == (await runner.run({"count": 2})).output == 4
        for begin in doubler.invoke, doubler.stream, runner.run:
            with pytest.raises(InvalidInput, match="count: Field required"):
                begin({"amount": 2})


async def test_a_context_may_name_its_types():
    @dataclass
    class Tally:
        total: int = 1

    def add(number: int, ctx: Context[int, Tally]) -> int:
        return number + ctx.deps + ctx.state.total

    assert await Chain(int, int, state=Tally).then(add).compile().invoke(100, deps=10) == 111


@pytest.mark.parametrize(("part", "mend"), [("deps", r"deps=factory"), ("state", r"state=Type")])
async def test_a_context_says_how_to_give_it_what_it_lacks(part, mend):
    def read(_, ctx: Context) -> None:
        getattr(ctx, part)

    with pytest.raises(DefinitionError, match=mend):
        await Chain().then(read).compile().invoke(None)


async def test_a_run_that_is_never_awaited_says_so(runner_for, caplog):
    async with runner_for(Agent("clerk", ScriptedModel(["Hm", Wait(60)]))) as runner:
        run = runner.run("hi")
        with pytest.raises(AttributeError, match="await run"):
            _ = run.output
    await until(lambda: f"Run {run.id} stopped with its Runner. Write `await" in caplog.text, 10)


@local_only
async def test_a_refusal_is_reported_once(runner_for, caplog):
    async with runner_for(clerk) as runner:
        await runner.run("one", run_id="r")
        with pytest.raises(Conflict):
            await runner.run("other", run_id="r").recorded()
    gc.collect()
    assert caplog.text == ""
