"""Graphs, in each of the three modes."""

import operator
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import field, make_dataclass
from typing import Annotated, Any, Literal

from benchmarks.simulation.functions import any_value, require_unchanged, spelled
from benchmarks.simulation.parts import Maker, Part, Recipe, in_turn, link, noted
from benchmarks.simulation.world import digest, mix
from greenroom import END, START, Context, Graph

_MODES: list[Literal["pregel", "dag"] | None] = [None, "pregel", "dag"]


def _new_state() -> type:
    """A type for each graph, since a subgraph with the same type would share its parent's state."""
    seen: Any = "seen", Annotated[list[str], operator.add], field(default_factory=list)
    return make_dataclass("State", [seen, ("count", Annotated[int, operator.add], field(default=0))])


async def _same(text: str) -> str:
    return text


def sequence(maker: Maker, name: str, depth: int) -> Part:
    parts, mode = maker.parts(1, 2, depth), maker.random.choice(_MODES)
    graph = Graph(str, str, name=name)
    nodes = [part.add_to(graph) for part in parts]
    stops: dict[str, Any] = {}
    if maker.maybe("breakpoints", 0.4):
        stops[maker.random.choice(["interrupt_before", "interrupt_after"])] = [maker.random.choice(nodes)]
    compiled = link(graph, START, *nodes, END).compile(mode, **stops)
    about = f"in order, mode={mode}" + "".join(f", {key}={value}" for key, value in stops.items())
    return Part(name, about, compiled, lambda text, effects: in_turn(parts, text, effects), parts)


def fan(maker: Maker, name: str, depth: int) -> Part:
    """Arms that write the state and meet at a join, perhaps for several rounds."""
    random, arms = maker.random, maker.parts(2, 3, depth)
    mode = random.choice([None, *_MODES])
    uneven = mode == "dag" or (mode is None and maker.maybe("joins", 0.7))
    detours = [random.randint(0, 2) if uneven else 0 for _ in arms]
    by_branch = random.random() < 0.7
    rounds = 2 if mode != "dag" and maker.maybe("loops", 0.5) else 1

    def picked(text: str) -> list[Part]:
        left_out = int(digest(text), 16) % (2 * len(arms)) if by_branch else None
        return [arm for position, arm in enumerate(arms) if position != left_out]

    def tag(arm: str) -> Callable[[str, Context], Awaitable[str]]:
        async def run(text: str, ctx: Context) -> str:
            ctx.state.seen.append(mix(arm, text))
            return text

        return run

    async def join(outputs: dict[str, Any], ctx: Context) -> str:
        ctx.state.count += 1
        return mix(name, *(outputs[arm] for arm in sorted(outputs)), *sorted(ctx.state.seen))

    async def tally(text: str, ctx: Context) -> str:
        return f"{text} {'again' if ctx.state.count < rounds else 'enough'}"

    graph = Graph(str, str, name=name, state=_new_state())
    graph.add_node("split", _same, idempotent=True).add_node("join", join, idempotent=True)
    link(graph.add_node("tally", tally, idempotent=True), "join", "tally").add_edge(START, "split")
    for arm, length in zip(arms, detours, strict=True):
        detour = [f"{arm.name}_via{number}" for number in range(length)]
        for node in detour:
            graph.add_node(node, _same, idempotent=True)
        graph.add_node(f"{arm.name}_tag", tag(arm.name), idempotent=True, output_key=arm.name)
        link(graph, *([] if by_branch else ["split"]), arm.add_to(graph), *detour, f"{arm.name}_tag", "join")
    if by_branch:
        graph.add_branch("split", lambda text: [arm.name for arm in picked(text)], [arm.name for arm in arms])
    if rounds > 1:
        graph.add_branch("tally", lambda text: "split" if text.endswith("again") else END, ["split", END])
    else:
        graph.add_edge("tally", END)

    def expect(text: str, effects: list[str]) -> str:
        seen: list[str] = []
        for _ in range(rounds):
            outputs = {arm.name: arm.expect(text, effects) for arm in picked(text)}
            seen += [mix(arm, output) for arm, output in outputs.items()]
            text = mix(name, *(outputs[arm] for arm in sorted(outputs)), *sorted(seen))
        return text

    about = f"arms by {'a branch' if by_branch else 'edges'}, with {detours} more nodes, meet at a join"
    return Part(name, f"{about}; {rounds} rounds, mode={mode}", graph.compile(mode), expect, arms)


def each(maker: Maker, name: str, depth: int) -> Part:
    child, mode = maker.part(depth), maker.random.choice(_MODES)
    size, at_once = maker.random.randint(2, 4 if child.is_function else 2), maker.random.randint(1, 3)

    def items_of(text: str) -> list[str]:
        return [mix(f"{name}_{number}", text) for number in range(size)]

    async def split(text: str) -> list[str]:
        return items_of(text)

    async def gather(outputs: list[Any]) -> str:
        return mix(name, *outputs)

    graph = Graph(str, str, name=name)
    graph.add_node("split", split, idempotent=True).add_node("gather", gather, idempotent=True)
    link(graph, START, "split", child.add_to(graph, each=True, max_parallel=at_once), "gather", END)

    def expect(text: str, effects: list[str]) -> str:
        return mix(name, *(child.expect(item, effects) for item in items_of(text)))

    return Part(name, f"{size} items, {at_once} at once, mode={mode}", graph.compile(mode), expect, [child])


def wrapped(maker: Maker, name: str, depth: int) -> Part:
    child, mode = maker.part(depth), maker.random.choice(_MODES)

    def pre(text: str, state: Any) -> str:
        state.seen.append(mix("pre", text))
        return mix(f"{name}_in", text)

    def post(text: str, state: Any) -> str:
        state.seen.append(mix("post", text))
        return mix(f"{name}_out", text)

    async def report(text: str, ctx: Context) -> str:
        return mix(name, text, *ctx.state.seen)

    graph = Graph(str, str, name=name, state=_new_state()).add_node("report", report, idempotent=True)
    graph.add_node(child.name, child.runnable(), pre=pre, post=post)

    def expect(text: str, effects: list[str]) -> str:
        output = child.expect(mix(f"{name}_in", text), effects)
        return mix(name, mix(f"{name}_out", output), mix("pre", text), mix("post", output))

    compiled = link(graph, START, child.name, "report", END).compile(mode)
    return Part(name, f"pre and post change the value and the state, mode={mode}", compiled, expect, [child])


def retried(maker: Maker, name: str, depth: int) -> Part:
    world, child, mode = maker.world, maker.part(depth), maker.random.choice(_MODES)

    async def flaky(text: str, ctx: Context) -> str:
        if not world.visit(mix(name, text), ctx):
            raise ConnectionError("The first try always fails.")
        return world.act(mix(name, text), ctx)

    inner = Graph(str, str, name=f"{name}_inner").add_node("flaky", flaky)
    link(inner, START, child.add_to(inner), "flaky", END)
    # A fork meets the failure again, on top of the one that it inherits.
    graph = Graph(str, str, name=name).add_node("inner", inner.compile(mode), retries=2)

    def expect(text: str, effects: list[str]) -> str:
        return noted(mix(name, child.expect(text, effects)), effects)

    about = f"a subgraph with retries runs its part, then fails once; mode={mode}"
    return Part(name, about, link(graph, START, "inner", END).compile(mode), expect, [child])


def streamed(maker: Maker, name: str, depth: int) -> Part:
    world, mode, live = maker.world, maker.random.choice(_MODES), maker.random.random() < 0.5

    async def produce(text: str) -> AsyncIterator[str]:
        for number in range(3):
            yield f"{mix(f'{name}_{number}', text)} "

    async def consume(chunks: AsyncIterator[str], ctx: Context) -> str:
        label = mix(name, *[chunk async for chunk in chunks])
        return world.act(label, ctx, "idempotent" if live else "once")

    graph = Graph(str, str, name=name)
    graph.add_node("produce", produce, idempotent=True).add_node("consume", consume, idempotent=live)

    def expect(text: str, effects: list[str]) -> str:
        return noted(mix(name, *(mix(f"{name}_{number}", text) for number in range(3))), effects)

    about = f"a stream into {'an idempotent' if live else 'an'} effect, mode={mode}"
    return Part(name, about, link(graph, START, "produce", "consume", END).compile(mode), expect)


def typed(maker: Maker, name: str, depth: int) -> Part:
    world, mode = maker.world, maker.random.choice(_MODES)
    value = any_value(maker.random) if maker.maybe("values", 1) else [1, {"a": None}]

    async def give(text: str) -> dict[str, Any]:
        return {"text": text, "value": value}

    async def take(given: dict[str, Any]) -> str:
        require_unchanged(world, given["value"], value)
        return mix(name, given["text"])

    graph = Graph(str, str, name=name).add_node("give", give, idempotent=True).add_node("take", take, idempotent=True)
    stops = ["take"] if maker.maybe("breakpoints", 0.3) else []
    compiled = link(graph, START, "give", "take", END).compile(mode, interrupt_before=stops)
    about = f"passes {spelled(value)} between nodes, mode={mode}, interrupt_before={stops}"
    return Part(name, about, compiled, lambda text, _: mix(name, text))


RECIPES = {
    "sequence": Recipe("graph", sequence, 2),
    "fans": Recipe("graph", fan, 3.5),
    "each": Recipe("graph", each, 1.5),
    "wrappers": Recipe("graph", wrapped),
    # Each retry waits a tenth of a second.
    "retries": Recipe("graph", retried, 0.3),
    "streams": Recipe("graph", streamed, 0.6, leaf=True),
    "edges": Recipe("graph", typed, 0.5, leaf=True),
}
