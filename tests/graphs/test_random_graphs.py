"""However a random graph is run, paused or crashed, it gives what a plain evaluator gives and repeats no effect.

GREENROOM_TEST_SEEDS=100:400 tries other graphs.
"""

import asyncio
import os
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Literal

import pytest
from typing_extensions import TypedDict

from graphs.random_graphs import Builder, random_case
from greenroom import END, START, Approve, Completed, Context, Graph, Retry, Runner, Stream
from greenroom.testing.crashing import Process

CHOSEN = os.environ.get("GREENROOM_TEST_SEEDS")
CRASHES_PER_GRAPH = 4


def seeds(count, *once_failed):
    return pytest.mark.parametrize(
        "seed", range(*map(int, CHOSEN.split(":"))) if CHOSEN else [*range(count), *once_failed]
    )


def check(output, builder, reference, note=""):
    """An idempotent effect may repeat, but only under the same key."""
    assert output == reference.output, note
    distinct = {
        (key, repr(effect), effect[1] or position): effect for position, (key, effect) in enumerate(builder.ledger, 2)
    }
    assert sorted(distinct.values(), key=repr) == sorted(reference.effects, key=repr), note


def answer(interrupt, ledger):
    if interrupt.kind != "unknown_outcome":
        return Approve() if interrupt.kind == "breakpoint" else interrupt.info
    happened = [output for key, (_, _, output) in ledger if key == interrupt.info["idempotency_key"]]
    return Completed(happened[0]) if happened else Retry()


async def see_through(words, ledger, runner):
    """At most two answers at a time, so that some nodes stay paused while others run."""
    async with asyncio.timeout(30):
        result = await runner.run(words, run_id="r")
        while result.status == "paused":
            some = sorted(result.interrupts, key=lambda each: each.address)[:2]
            result = await runner.resume("r", {each.id: answer(each, ledger) for each in some})
        return result.output


@seeds(60, 189, 349)
async def test_the_four_ways_to_call_agree(seed):
    shape, words, reference = random_case(seed)
    builder = Builder(seed)
    graph, tasks = builder.build(shape), asyncio.all_tasks()

    async def joined(chunks):
        return [word async for chunk in chunks for word in chunk]

    for call in (
        lambda: graph.invoke(words),
        lambda: joined(graph.stream(words)),
        lambda: graph.collect(Stream.of(words[:1], words[1:])),
        lambda: joined(graph.transform(Stream.of(words[:1], words[1:]))),
    ):
        builder.ledger.clear()
        check(await call(), builder, reference)
    assert asyncio.all_tasks() == tasks


@seeds(6)
@pytest.mark.parametrize("pauses", [False, True], ids=["straight", "pausing"])
def test_a_run_agrees_through_pauses_and_crashes(seed, pauses, tmp_path):
    shape, words, reference = random_case(seed)
    builder, random = Builder(seed, pauses), Random(seed)
    graph, use = builder.build(shape), partial(see_through, words, builder.ledger)
    undisturbed = Process(tmp_path / "undisturbed.db")
    check(undisturbed.run(graph, use), builder, reference)

    crashes = 0
    for number, point in enumerate(random.sample(undisturbed.stored, CRASHES_PER_GRAPH)):
        store, side = tmp_path / f"{number}.db", random.choice(["before", "after"])
        builder.ledger.clear()
        doomed = Process(store, {point: side}.get)
        doomed.run(graph, use)
        # How often a node is entered and paused depends on timing, so a rare write does not come again.
        crashes += doomed.crashed
        check(Process(store).run(graph, use), builder, reference, f"crash {side} {point}")
    assert crashes


class Parcel(TypedDict):
    weight: int
    city: str


@dataclass
class Order:
    stage: Literal["ship", "shipped"] = "ship"
    parcel: Parcel = field(default_factory=lambda: Parcel(weight=1, city="Oslo"))
    stock: Counter[str] = field(default_factory=lambda: Counter(boxes=3))
    note: str = "none"


async def test_a_change_that_only_looks_like_growth_is_stored_whole(store):
    async def ship(_: str, ctx: Context) -> str:
        ctx.state.stage = "shipped"
        ctx.state.parcel["weight"] = 2
        ctx.state.stock["boxes"] -= 1
        return ""

    async def show(_: str, ctx: Context) -> str:
        return f"{ctx.state.stage} {ctx.state.parcel['weight']} {ctx.state.stock['boxes']}"

    graph = Graph(str, str, state=Order).add_node("ship", ship).add_node("show", show)
    compiled = graph.add_edge(START, "ship").add_edge("ship", "show").add_edge("show", END).compile()
    async with Runner(compiled, store=store, host="local") as runner:
        assert await compiled.invoke("") == await see_through("", [], runner) == "shipped 2 2"


async def test_an_edit_at_a_breakpoint_counts_once_when_its_round_pauses_again(store):
    async def sign(_: list[str], ctx: Context) -> list[str]:
        ctx.state.note = f"signed {ctx.state.note}"
        return [ctx.state.note]

    async def ask(_: list[str], ctx: Context) -> list[str]:
        return [await ctx.ask("Who?")]

    graph = Graph(state=Order).add_node("first", lambda words: words).add_edge(START, "first")
    for node in (ask, sign):
        graph.add_node(node.__name__, node).add_edge("first", node.__name__).add_edge(node.__name__, END)
    async with Runner(graph.compile(interrupt_before=["sign"]), store=store, host="local") as runner:
        result = await runner.run([], run_id="r")
        for reply in (Approve({"note": "edit"}), "me"):
            result = await runner.resume("r", {result.interrupts[0].id: reply})
    assert result.output == ["me", "signed edit"]
