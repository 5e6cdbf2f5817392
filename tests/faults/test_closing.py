"""Closing a Runner is no step's failure, however deep the work is at that moment."""

import asyncio

import pytest

from greenroom import Agent, Chain, Context, Runner
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until

ITEMS = list(range(12))


def nested(taken, depth):
    async def take(item: int) -> int:
        taken.append(item)
        return item

    async def node(item: int, ctx: Context) -> int:
        return sum(await asyncio.gather(*(ctx.step(name, take, item, idempotent=True) for name in "ab")))

    graph = Chain(list[int], list[int]).then(node, each=True, max_parallel=2, idempotent=True).compile()
    for _ in range(depth):
        graph = Chain(list[int], list[int]).then(graph).compile()
    return graph


@pytest.mark.parametrize("as_tool", [False, True])
@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.slow
async def test_runs_carry_on_after_a_close_at_any_moment(tmp_path, depth, as_tool):
    for moment in range(1, 40, 4):
        graph, store = nested(taken := [], depth), tmp_path / f"{moment}.db"
        model = ScriptedModel(call_then_report(call("chain", input=ITEMS)))
        root, input = (Agent("a", model, tools=[graph.as_tool()]), "go") if as_tool else (graph, ITEMS)
        async with Runner(root, host="local", store=store) as runner:
            for name in "xyz":
                await runner.run(input, run_id=name).recorded()
            await until(lambda taken=taken, moment=moment: len(taken) >= moment)
        async with Runner(root, host="local", store=store) as runner:
            for name in "xyz":
                output = (await runner.run(input, run_id=name)).output
                assert str(output).replace(" ", "") == str([2 * item for item in ITEMS]).replace(" ", "")
