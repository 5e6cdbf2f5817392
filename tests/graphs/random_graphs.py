"""Random graphs over lists of words: their shapes, what each should give, and the real graph of a shape."""

import asyncio
import operator
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from random import Random
from typing import Annotated
from zlib import crc32

from greenroom import END, START, Context, Graph

Words = list[str]
KINDS = ("value", "stream", "collect", "transform", "each", "keyed", "graph", "graph")
MAX_FIRINGS = 24


@dataclass
class Tally:
    log: Annotated[list[str], operator.add] = field(default_factory=list)
    count: Annotated[int, operator.add] = 0
    # A reducer that Greenroom knows nothing about, and that shows a value applied twice or not at all.
    points: Annotated[int, lambda total, more: total + more] = 0


@dataclass
class OtherTally(Tally):
    pass


@dataclass
class Node:
    name: str
    kind: str
    idempotent: bool = True
    reads: bool = False
    writes: bool = False
    pre: bool = False
    post: bool = False
    inner: "Shape | None" = None


@dataclass
class Shape:
    mode: str
    state: type | None
    nodes: dict[str, Node]
    edges: dict[str, list[str]]
    # By source: "one", "many" or "stream", and the targets.
    branches: dict[str, tuple[str, list[str]]]


def digest(*parts):
    return f"{crc32(repr(parts).encode()):08x}"


def pick(style, targets, words):
    number = int(digest(words[:1] if style == "stream" else words), 16)
    return sorted(
        {targets[number % len(targets)], targets[(number >> 8 if style == "many" else number) % len(targets)]}
    )


def random_shape(random, prefix="n", outer=None, settled=True):
    """`settled` says that nothing around this graph changes the outer state at a time that could vary."""
    mode, state = random.choice(["pregel", "dag"]), random.choice([None, None, Tally, OtherTally])
    visible = state or outer
    settled = settled or visible is not outer
    steady = settled and mode == "pregel"
    nodes = {}
    for number in range(random.randint(2, 5) if prefix == "n" else random.randint(1, 2)):
        node = Node(f"{prefix}{number}", random.choice(KINDS if len(prefix) < 3 else KINDS[:-2]), random.random() < 0.5)
        if visible:
            node.pre, node.post = random.random() < 0.2, random.random() < 0.2
            node.reads = steady and node.kind == "value"
            # The operator here does not know how a lost step changed the state, so the others write in handlers.
            node.writes = node.idempotent and node.kind in ("value", "collect", "each")
        if node.kind == "graph":
            node.inner = random_shape(random, node.name, visible, steady)
        nodes[node.name] = node
    last = f"{prefix}z"
    nodes[last] = Node(last, "report" if visible and settled else "transform")
    order = [START, *nodes]
    following = {name: {random.choice(order[place + 1 :])} for place, name in enumerate(order[:-1])}
    for place, name in enumerate(order[1:], 1):
        following[random.choice(order[max(0, place - 2) : place])].add(name)
    edges, branches = {last: [END]}, {}
    for place, name in enumerate(order[:-1]):
        loops = mode == "pregel" and place and random.random() < 0.3
        targets = sorted(following[name] | ({random.choice(order[1 : place + 1])} if loops else set()))
        if loops or (len(targets) > 1 and random.random() < 0.5):
            branches[name] = random.choice(["one", "many", "stream"]), targets
        else:
            edges[name] = targets
    return Shape(mode, state, nodes, edges, branches)


class TooLong(Exception):
    pass


class Reference:
    """Evaluates a shape one node at a time. A state is the list of the marks made in it."""

    def __init__(self, shape, words):
        self.effects, self._firings = [], 0
        self.output, _ = self._graph(shape, words, None, [])

    def _graph(self, shape, words, outer, outer_marks):
        kind = shape.state or outer
        marks, inbox = list(outer_marks) if kind is outer else [], {}

        def send(source, output):
            targets = shape.edges.get(source) or pick(*shape.branches[source], output)
            for target in targets:
                inbox.setdefault(target, {})[source] = output

        def take(name):
            return [word for _, output in sorted(inbox.pop(name).items()) for word in output]

        send(START, words)
        while END not in inbox:
            due = [name for name in shape.nodes if name in inbox][: 1 if shape.mode == "dag" else None]
            fired = {name: self._node(shape.nodes[name], take(name), kind, marks) for name in due}
            for name, (output, made) in fired.items():
                marks += made
                send(name, output)
        return take(END), marks[len(outer_marks) :] if kind is outer else []

    def _node(self, node, words, kind, marks):
        self._firings += 1
        if self._firings > MAX_FIRINGS or len(words) > 12:
            raise TooLong
        name, made, times = node.name, [], 1
        if node.pre:
            words, made = [*words, "pre"], [f"pre {name}"]
        if node.kind == "graph":
            output, inside = self._graph(node.inner, words, kind, marks + made)
            made += inside
        elif node.kind == "report":
            output = [*words, f"{sorted(marks)} {len(marks)} {len(marks)}"]
        elif node.kind in ("each", "transform"):
            output = [digest(name, word) for word in words]
        elif node.kind == "stream":
            output = [digest(name, words, part) for part in range(3)]
        elif node.kind == "keyed":
            output = [digest(name, [(key, [digest(key, word) for word in words]) for key in "ab"])]
        else:
            output = [digest(name, words, len(marks + made) if node.reads else None)]
        if node.kind == "each":
            times = len(words)
            self.effects += [(name, node.idempotent, each) for each in output]
        elif node.kind not in ("graph", "report"):
            self.effects.append((name, node.idempotent, output))
        made += [name] * times * node.writes
        return ([*output, "post"], [*made, f"post {name}"]) if node.post else (output, made)


def random_case(seed):
    """A shape whose cycles end soon, its input, and what should come of them."""
    random, words = Random(seed), ["go", str(seed)]
    while True:
        shape = random_shape(random)
        try:
            return shape, words, Reference(shape, words)
        except TooLong:
            continue


def mark(state, text):
    state.log.append(text)
    state.count += 1
    state.points = 1


class Builder:
    """Builds a shape for real. With `pauses`, about half of all places have a breakpoint or a question."""

    def __init__(self, seed, pauses=False):
        self._random, self._pauses = Random(seed), pauses
        # What an outside service would keep: the idempotency key and the effect.
        self.ledger = []

    def build(self, shape):
        graph = Graph(Words, Words, state=shape.state)
        for node in shape.nodes.values():
            options = {"each": True} if node.kind == "each" else {}
            options |= {when: handler(when, node.name) for when in ("pre", "post") if getattr(node, when)}
            if node.inner:
                graph.add_node(node.name, self.build(node.inner), **options)
            else:
                graph.add_node(node.name, self._component(node), idempotent=node.idempotent, **options)
        for source, targets in shape.edges.items():
            for target in targets:
                graph.add_edge(source, target)
        for source, (style, targets) in shape.branches.items():
            graph.add_branch(source, chooser(style, targets), targets)
        before, after = ([name for name in shape.nodes if self._pauses_here()] for _ in range(2))
        return graph.compile(shape.mode, interrupt_before=before, interrupt_after=after)

    def _pauses_here(self):
        return self._pauses and self._random.random() < 0.4

    def _component(self, node):
        name, asks, lag = node.name, self._pauses_here(), self._random.choice([0, 0, 3, 20])

        async def act(output, ctx):
            for _ in range(lag):
                await asyncio.sleep(0)
            if node.writes:
                mark(ctx.state, name)
            if asks:
                assert await ctx.ask(digest(output)) == digest(output)
            self.ledger.append((ctx.idempotency_key, (name, node.idempotent, output)))
            return output

        async def value(words: Words, ctx: Context) -> Words:
            return await act([digest(name, words, ctx.state.count if node.reads else None)], ctx)

        async def each(word: str, ctx: Context) -> str:
            return await act(digest(name, word), ctx)

        async def stream(words: Words, ctx: Context) -> AsyncIterator[Words]:
            output = [digest(name, words, part) for part in range(3)]
            yield output[:1]
            await act(output, ctx)
            yield output[1:]

        async def collect(chunks: AsyncIterator[Words], ctx: Context) -> Words:
            return await value([word async for chunk in chunks for word in chunk], ctx)

        async def transform(chunks: AsyncIterator[Words], ctx: Context) -> AsyncIterator[Words]:
            output = []
            async for chunk in chunks:
                for word in chunk:
                    output.append(digest(name, word))
                    yield output[-1:]
            await act(output, ctx)

        async def report(words: Words, ctx: Context) -> Words:
            return [*words, f"{sorted(ctx.state.log)} {ctx.state.count} {ctx.state.points}"]

        async def gather(chunks: AsyncIterator[dict[str, Words]], ctx: Context) -> Words:
            by_key = {"a": [], "b": []}
            async for chunk in chunks:
                for key, words in chunk.items():
                    by_key[key] += words
            return await act([digest(name, list(by_key.items()))], ctx)

        if node.kind == "keyed":
            return keyed_fan_in(gather, node.idempotent)
        return {each.__name__: each for each in (value, each, stream, collect, transform, report)}[node.kind]


def keyed_fan_in(gather, idempotent):
    """Two streams whose chunks interleave on their way to one reader."""

    def side(key):
        async def words_of(words: Words) -> AsyncIterator[Words]:
            for word in words:
                yield [digest(key, word)]
                await asyncio.sleep(0)

        return words_of

    graph = Graph(Words, Words).add_node("gather", gather, idempotent=idempotent).add_edge("gather", END)
    for key in "ab":
        graph.add_node(key, side(key), output_key=key, idempotent=True).add_edge(START, key).add_edge(key, "gather")
    return graph.compile()


def handler(when, name):
    def handle(words: Words, state) -> Words:
        mark(state, f"{when} {name}")
        return [*words, when]

    return handle


def chooser(style, targets):
    async def by_first_chunk(chunks: AsyncIterator[Words]) -> str:
        return pick(style, targets, await anext(chunks))[0]

    def by_value(words: Words):
        picks = pick(style, targets, words)
        return picks if style == "many" else picks[0]

    return by_first_chunk if style == "stream" else by_value
