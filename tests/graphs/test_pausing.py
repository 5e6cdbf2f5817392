import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from pydantic import BaseModel
from shapes import Notes, adds, approve, both_modes, echo, letters, line, local_only, shout, wired

from greenroom import END, Chain, Context, InvalidAnswer, NeedsRunner, Retry, StepFailed
from support import until

pytestmark = local_only


def with_text(value, state):
    return value + state.text


@both_modes
async def test_two_breakpoints_become_one_whose_answer_edits_the_state(runner_for, mode):
    graph = line(state=Notes, one=adds("1"), two=(adds("2"), {"pre": with_text}))
    async with runner_for(graph.compile(mode, interrupt_after=["one"], interrupt_before=["two"])) as runner:
        paused = await runner.run("start")
        (pause,) = paused.interrupts
        assert (pause.kind, pause.info["after"], pause.info["before"]) == ("breakpoint", ["one"], ["two"])
        for wrong in {"txt": "state"}, {"count": "many"}:
            with pytest.raises(InvalidAnswer):
                await approve(runner, paused, wrong)
        assert (await approve(runner, paused, {"text": "state"})).output == "start1state2"


@both_modes
async def test_an_edit_applies_once_and_outlasts_later_pauses(runner_for, mode):
    async def count(_, ctx: Context) -> int:
        ctx.state.count += 1
        return ctx.state.count

    graph = line(state=Notes, a=count, b=count, c=count)
    async with runner_for(graph.compile(mode, interrupt_before=["b", "c"])) as runner:
        paused = await approve(runner, await runner.run(0), {"count": 10})
        assert paused.interrupts[0].info["state"]["count"] == 11
        assert (await approve(runner, paused)).output == 12


async def test_a_loop_meets_its_breakpoint_again_but_end_beats_it(runner_for):
    graph = wired({"a": adds("a")}, "START a").add_branch("a", lambda text: END if text[2:] else "a", ["a", END])
    async with runner_for(graph.compile(interrupt_after=["a"])) as runner:
        assert (await approve(runner, await approve(runner, await runner.run("")))).output == "aaa"


@both_modes
async def test_a_stream_survives_a_breakpoint(runner_for, mode):
    async with runner_for(line(a=letters, b=shout).compile(mode, interrupt_after=["a"])) as runner:
        assert (await approve(runner, await runner.run("ab" * 50))).output == "AB" * 50


async def asking(text: str, ctx: Context) -> str:
    return text + await ctx.ask(text, state=len(text)) + str(ctx.saved(int))


async def test_a_pause_needs_a_runner(host):
    for flow in line(a=asking).compile(), line(a=echo).compile(interrupt_before=["a"]):
        with pytest.raises(NeedsRunner):
            await flow.invoke("x")


@both_modes
@pytest.mark.parametrize("called", [False, True])
async def test_a_question_comes_up_from_a_subgraph_or_a_called_graph(runner_for, effects, mode, called):
    def once(text: str) -> str:
        effects.add("once")
        return text

    inner = line(name="inner", once=once, ask=asking).compile(mode)

    async def function(text: str) -> str:
        return await inner.invoke(text)

    async with runner_for(
        line(name="outer", node=(function, {"idempotent": True}) if called else inner).compile(mode)
    ) as runner:
        paused = await runner.run("ab")
        (question,) = paused.interrupts
        assert question.address == ("outer/node#1/inner#1/ask#1" if called else "outer/node#1/ask#1")
        assert (await runner.resume(paused.run_id, {question.id: "!"})).output == "ab!2"
    assert effects.all() == ["once"]


async def test_some_of_a_nodes_questions_can_be_answered(runner_for, effects):
    async def item(name: str, ctx: Context) -> str:
        effects.add(name)
        return await asking(name, ctx)

    async with runner_for(line(a=(item, {"each": True})).compile()) as runner:
        paused = await runner.run(["p0", "p1", "p2"])
        ids = {each.info: each.id for each in paused.interrupts}
        paused = await runner.resume(paused.run_id, {ids["p0"]: "x", ids["p2"]: "z"})
        assert [each.id for each in paused.interrupts] == [ids["p1"]]
        assert (await runner.resume(paused.run_id, {ids["p1"]: "y"})).output == ["p0x2", "p1y2", "p2z2"]
    assert sorted(effects.all()) == ["p0", "p0", "p1", "p1", "p2", "p2"]


def held(effects):
    async def node(text: str) -> str:
        effects.add(text)
        await effects.wait_for("go")
        return text + "1"

    return node


@both_modes
@pytest.mark.parametrize("timeout", [None, 60])
async def test_a_pause_from_outside_waits_for_running_nodes(runner_for, effects, mode, timeout):
    async with runner_for(line(one=held(effects), two=adds("2")).compile(mode)) as runner:
        run = runner.run("input")
        await effects.wait_for("input")
        pausing = asyncio.create_task(run.pause(timeout=timeout))
        # Nothing public says that the request has arrived, so it gets a moment in which it must not finish.
        assert not (await asyncio.wait([pausing], timeout=0.25))[0]
        effects.add("go")
        paused = await pausing
        assert [each.kind for each in paused.interrupts] == ["breakpoint"]
        assert (await approve(runner, paused)).output == "input12"
    assert effects.count("input") == 1


@both_modes
async def test_a_node_cut_short_restarts_with_the_same_input(runner_for, effects, mode):
    options = {"pre": lambda text, _: ">" + text, "idempotent": True}
    async with runner_for(line(one=(held(effects), options), two=adds("2")).compile(mode)) as runner:
        run = runner.run("input")
        await effects.wait_for(">input")
        paused = await run.pause(timeout=0)
        effects.add("go")
        assert (await approve(runner, paused)).output == ">input12"
    assert effects.all() == [">input", "go", ">input"]


@both_modes
async def test_effects_cut_short_are_each_reported_and_not_repeated(runner_for, effects, mode):
    graph = wired({name: (held(effects), {"output_key": name}) for name in "ab"}, "START a END", "START b END")
    async with runner_for(graph.compile(mode)) as runner:
        run = runner.run("input")
        await until(lambda: effects.count("input") == 2)
        paused = await approve(runner, await run.pause(timeout=0))
    assert sorted((each.address, each.kind) for each in paused.interrupts) == [
        ("graph/a#1", "unknown_outcome"),
        ("graph/b#1", "unknown_outcome"),
    ]
    assert effects.count("input") == 2


@dataclass
class Bill:
    charges: list[int]


class Order(BaseModel):
    bills: dict[str, Bill]


async def test_a_node_that_edits_its_input_restarts_with_the_original(runner_for):
    async def load(_) -> Order:
        return Order(bills={"A": Bill([100])})

    async def add_fee(order: Order, ctx: Context) -> int:
        order.bills["A"].charges.append(5)
        await ctx.ask("Agreed?")
        return sum(order.bills["A"].charges)

    async with runner_for(Chain().then(load).then(add_fee).compile()) as runner:
        paused = await runner.run(None)
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})).output == 105


async def test_a_node_that_edits_its_input_misleads_no_sibling(runner_for):
    async def take(items: list[int]) -> int:
        return items.pop()

    async with runner_for(Chain().parallel({"a": take, "b": take}).compile()) as runner:
        assert (await runner.run([1, 2])).output == {"a": 2, "b": 2}


class Shelf(NamedTuple):
    items: list[int]


class Loose(BaseModel, extra="allow"):
    pass


@pytest.mark.parametrize(
    ("kind", "value", "reach"),
    [
        (Shelf, Shelf([1, 2]), lambda shelf: shelf.items),
        (deque[list[int]], deque([[1, 2]]), lambda queue: queue[0]),
        (Loose, Loose(items=[1, 2]), lambda loose: loose.items),
    ],
)
async def test_each_node_has_its_own_copy_inside_any_container(runner_for, kind, value, reach):
    async def take(held: kind) -> int:
        return reach(held).pop()

    async with runner_for(Chain(kind).parallel({"a": take, "b": take}).compile()) as runner:
        assert (await runner.run(value)).output == {"a": 2, "b": 2}


async def test_every_reader_of_an_iterable_gets_its_items(runner_for):
    async def numbers(_) -> Iterable[int]:
        return [1, 2]

    async def total(items: Iterable[int]) -> int:
        return sum(items)

    async with runner_for(Chain().then(numbers).parallel({"a": total, "b": total}).compile()) as runner:
        assert (await runner.run(None)).output == {"a": 3, "b": 3}


async def test_a_new_try_that_goes_another_way_is_not_taken_for_a_renamed_step(runner_for, effects):
    def primary():
        effects.add("primary")
        if effects.count("primary") == 1:
            raise OSError("down")

    async def send(_, ctx: Context) -> str:
        try:
            await ctx.step("primary", primary)
            await ctx.step("index", lambda: None)
        except StepFailed:
            await ctx.step("fallback", lambda: None)
        await ctx.ask("Go on?")
        assert effects.count("primary") == 2
        return "sent"

    async with runner_for(Chain().then(send, retries=1).compile()) as runner:
        paused = await runner.run(None)
        (doubt,) = (await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})).interrupts
        assert "may have taken its place" in doubt.info["reason"] and "may_be_renamed" not in doubt.info
        assert (await runner.resume(paused.run_id, {doubt.id: Retry()})).output == "sent"
