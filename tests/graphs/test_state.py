import asyncio
import sqlite3
import typing
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any

import pytest
from shapes import Notes, approve, both_modes, echo, line, local_only, wired

from greenroom import END, Completed, Context, DefinitionError, Misfit


def logs(entry):
    async def log(_, ctx: Context) -> None:
        ctx.state.log.append(entry)
        ctx.state.count += 1

    return log


async def report(_, ctx: Context):
    return [ctx.state.log, ctx.state.count]


def side_by_side(a, b, state=Notes, last=report):
    return wired({"first": logs("0"), "a": a, "b": b, "z": last}, "START first a z END", "first b z", state=state)


@both_modes
async def test_reducers_combine_parallel_writes_and_each_run_starts_afresh(mode):
    flow = side_by_side(logs("a"), logs("b")).compile(mode)
    assert await flow.invoke(0) == await flow.invoke(0) == [["0", "a", "b"], 3]


async def test_parallel_writes_without_a_reducer_conflict():
    async def write(_, ctx: Context) -> None:
        ctx.state.text = ctx.address

    with pytest.raises(DefinitionError, match="'a' and 'b' both changed the state's field 'text'"):
        await side_by_side(write, write).compile().invoke(0)


@both_modes
async def test_subgraphs_share_the_state(mode):
    inner = line(one=logs("1"), two=logs("2")).compile(mode)
    log, count = await side_by_side(inner, logs("b")).compile(mode).invoke(0)
    assert (sorted(log), count) == (["0", "1", "2", "b"], 4)


@dataclass
class Trail:
    path: Annotated[str, lambda old, new: f"{old}/{new}"] = "root"


@pytest.mark.parametrize("wrapping", ["none", "subgraph", "handler", "each"])
async def test_a_custom_reducer_sees_each_write_once(wrapping):
    async def write(_, ctx: Context) -> None:
        ctx.state.path = "x"

    nodes = {
        "none": {"a": write, "b": write},
        "subgraph": {"a": line(a=line(a=write).compile(), b=write).compile()},
        "handler": {"a": (write, {"pre": lambda value, _: value}), "b": write},
        "each": {"a": (write, {"each": True})},
    }[wrapping]
    flow = line(state=Trail, **nodes, z=(echo, {"post": lambda _, state: state.path})).compile()
    assert await flow.invoke([1, 2]) == "root/x/x"


async def test_handlers_rewrite_values_and_state():
    def pre(text, state):
        state.log.append("pre")
        return text + "<"

    def post(text, state):
        state.log.append(text)
        return text + ">"

    assert await line(state=Notes, a=(echo, {"pre": pre, "post": post}), z=report).compile().invoke("x") == [
        ["pre", "x<"],
        0,
    ]


@local_only
@both_modes
async def test_a_pause_discards_the_edits_of_the_node_that_paused(runner_for, mode):
    async def asking(_, ctx: Context) -> None:
        ctx.state.count += 1
        ctx.state.log.append(await ctx.ask("?"))

    inner = line(one=logs("1"), two=asking).compile(mode)
    async with runner_for(side_by_side(inner, logs("b")).compile(mode)) as runner:
        paused = await runner.run(0)
        log, count = (await runner.resume(paused.run_id, {paused.interrupts[0].id: "2"})).output
    assert (sorted(log), count) == (["0", "1", "2", "b"], 4)


@local_only
async def test_a_growing_list_takes_linear_storage(runner_for, tmp_path):
    async def grow(left: int, ctx: Context) -> int:
        ctx.state.log.append(f"{left:0500}")
        return left - 1

    graph = wired({"a": grow}, "START a", state=Notes).add_branch("a", lambda n: "a" if n else END, ["a", END])

    async def size(rounds):
        path = tmp_path / f"{rounds}.db"
        async with runner_for(graph.compile(max_steps=rounds), store=str(path)) as runner:
            assert (await runner.run(rounds)).output == 0
        with closing(sqlite3.connect(path)) as database:
            return sum(map(len, database.iterdump()))

    assert await size(240) < 5 * await size(60)


@dataclass
class Renamed:
    entries: list[str] = field(default_factory=list)
    count: int = 0


@local_only
@both_modes
@pytest.mark.parametrize(("first", "state", "missing"), [("other", Notes, "'first'"), ("first", Renamed, "'log'")])
async def test_a_rename_is_a_misfit_and_the_old_code_still_resumes(runner_for, mode, first, state, missing):
    def build(first, state):
        return line(state=state, **{first: logs("0")}, z=report).compile(mode, interrupt_before=["z"])

    async with runner_for(build("first", Notes)) as runner:
        paused = await runner.run(0)
    async with runner_for(build(first, state)) as runner:
        with pytest.raises(Misfit, match=missing):
            _ = (await approve(runner, paused)).output
    async with runner_for(build("first", Notes)) as runner:
        assert (await approve(runner, paused)).output == [["0"], 1]


@local_only
@both_modes
@pytest.mark.parametrize("options", [{}, {"post": lambda output, _: output}], ids=["bare", "wrapped"])
async def test_whoever_completes_a_lost_node_is_asked_for_its_edits(runner_for, mode, options):
    async def pay(_, ctx: Context) -> None:
        ctx.state.log.append("paid")
        await asyncio.Event().wait()

    nodes = {"pay": (pay, {"timeout": 0.1, **options}), "note": logs("noted"), "report": report}
    flow = wired(nodes, "START pay report END", "START note report", state=Notes).compile(mode)
    async with runner_for(flow) as runner:
        lost = await runner.run(None)
        asked = await runner.resume(lost.run_id, {lost.interrupts[0].id: Completed(None)})
        (question,) = asked.interrupts
        assert (question.kind, question.info["after"]) == ("breakpoint", ["pay"])
        result = await approve(runner, asked, {"log": [*question.info["state"]["log"], "paid"]})
    assert result.output == [["noted", "paid"], 1]


@local_only
@both_modes
@pytest.mark.parametrize("field_name", ["text", "count"])
async def test_a_pause_in_a_subgraph_hides_no_concurrent_write(runner_for, effects, mode, field_name):
    def write(ctx):
        setattr(ctx.state, field_name, "taken" if field_name == "text" else ctx.state.count + 1)

    async def early(_, ctx: Context) -> None:
        write(ctx)
        effects.add("written")

    async def ask(_, ctx: Context) -> None:
        await ctx.ask("Go on?")

    async def late(_, ctx: Context) -> None:
        await effects.wait_for("written")
        write(ctx)

    async def count(_, ctx: Context) -> int:
        return ctx.state.count

    nodes = {"inner": line(early=early, ask=ask).compile(), "late": late, "count": count}
    async with runner_for(
        wired(nodes, "START inner count END", "START late count", state=Notes).compile(mode)
    ) as runner:
        paused = await runner.run(None)
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: "Yes."})
    if field_name == "count":
        assert result.output == 2
    else:
        with pytest.raises(DefinitionError, match="both changed the state's field 'text'"):
            _ = result.output


@pytest.mark.parametrize("ranking", [{"b": 2, "a": 1}, {"c": 3, "a": 1, "b": 2}])
async def test_a_dict_keeps_the_order_that_a_node_gives_it(ranking):
    @dataclass
    class Board:
        scores: dict[str, int] = field(default_factory=lambda: {"a": 1, "b": 2})

    async def rank(_, ctx: Context) -> None:
        ctx.state.scores = ranking

    async def read(_, ctx: Context) -> list[str]:
        return list(ctx.state.scores)

    assert await line(state=Board, rank=rank, read=read).compile().invoke(None) == list(ranking)


@pytest.mark.parametrize("added", [0, 1])
async def test_a_nested_dict_keeps_the_order_that_a_node_gives_it(added):
    @dataclass
    class League:
        rounds: list[dict[str, int]] = field(default_factory=lambda: [{"a": 1, "b": 2}])
        groups: dict[int, dict[str, int]] = field(default_factory=lambda: {0: {"a": 1, "b": 2}})

    async def rank(_, ctx: Context) -> None:
        ctx.state.rounds = [{"b": 2, "a": 1}] * (1 + added)
        ctx.state.groups = dict(enumerate(ctx.state.rounds))

    async def read(_, ctx: Context) -> list[str]:
        return [*ctx.state.rounds[0], *ctx.state.groups[0]]

    assert await line(state=League, rank=rank, read=read).compile().invoke(None) == list("baba")


@local_only
async def test_a_step_may_read_the_state_but_not_edit_it(runner_for):
    async def node(edits: bool, ctx: Context) -> int:
        ctx.state.log.append("outside")
        return await ctx.step("count", lambda: ctx.state.log.append("inside") if edits else len(ctx.state.log))

    async with runner_for(line(node=node, state=Notes).compile()) as runner:
        assert (await runner.run(False)).output == 1
        assert "change the state after the step" in str((await runner.run(True)).error)


@local_only
async def test_a_pause_discards_an_edit_deep_inside_a_bare_dict(runner_for):
    @dataclass
    class Account:
        books: typing.Dict = field(default_factory=lambda: {"charges": []})  # noqa: UP006

    async def charge(_, ctx: Context) -> None:
        ctx.state.books["charges"].append(40)

    async def confirm(_, ctx: Context) -> list[int]:
        ctx.state.books["charges"].append(2)
        await ctx.ask("Sure?")
        return ctx.state.books["charges"]

    async with runner_for(line(state=Account, charge=charge, confirm=confirm).compile()) as runner:
        paused = await runner.run(None)
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: "Yes."})).output == [40, 2]


@dataclass
class Chore:
    name: str
    done: bool = field(default=False, compare=False)


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        (list[Chore], [Chore("sweep")], [Chore("sweep", done=True)]),
        (list[Chore], [Chore("sweep")], [Chore("sweep", done=True), Chore("mop")]),
        (dict[str, Any], {"passed": 0}, {"passed": False}),
        (list[Decimal], [Decimal(5)], [Decimal("5.00")]),
        (datetime, NOON, NOON.astimezone(timezone(timedelta(hours=9)))),
    ],
)
async def test_a_write_counts_though_it_equals_the_old_value(kind, old, new):
    @dataclass
    class Held:
        value: kind = field(default_factory=lambda: old)

    async def write(_, ctx: Context) -> None:
        ctx.state.value = new

    async def read(_, ctx: Context) -> str:
        return repr(ctx.state.value)

    assert await line(state=Held, write=write, read=read).compile().invoke(None) == repr(new)


async def test_reading_what_cannot_be_compared_is_no_write():
    @dataclass
    class Link:
        handle: object = field(default_factory=object, compare=False)

    @dataclass
    class Linked(Notes):
        link: Link = field(default_factory=Link)

    async def read(_, ctx: Context) -> None:
        assert ctx.state.link.handle

    assert await side_by_side(read, read, Linked).compile().invoke(0) == [["0"], 1]
