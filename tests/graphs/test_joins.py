"""With no mode, a node waits for every path that can still reach it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from random import Random
from zlib import crc32

import pytest
from shapes import approve, echo, local_only, read, wired

from greenroom import END, START, Context, DefinitionError, Graph, LimitReached, Workflow

pytestmark = local_only


def signed(name, words):
    """An output that depends on every word of the input, and so on all that ran before."""
    return [f"{name}:{crc32(repr(sorted(words)).encode())}"]


def dice(words):
    return Random(repr(words))


def goes_round(words):
    return dice(words).random() < 0.6


class Program:
    """A random nest of blocks, both as a graph and as plain functions that know nothing of rounds or waiting.

    A block is its first node, a function that links it to a target, and one from its input to all that it sends there.
    """

    def __init__(self, seed, asking=0):
        self.random, self.graph, self.names = Random(seed), Graph(), []
        self.ran, self.expected, self.asking = [], [], asking
        first, leave, run = self.fork(3)
        self.graph.add_edge(START, first)
        leave(END)
        self.output = sorted(run(["go"]))

    def node(self):
        self.names.append(name := f"n{self.random.randrange(1000)}_{len(self.names)}")

        async def whole(words: list[str]) -> list[str]:
            self.ran.append((name, sorted(words)))
            return signed(name, words)

        async def streamed(words: list[str]) -> AsyncIterator[list[str]]:
            yield await whole(words)

        async def asks(words: list[str], ctx: Context) -> list[str]:
            await ctx.ask("Go on?")
            return await whole(words)

        def run(words):
            self.expected.append((name, sorted(words)))
            return signed(name, words)

        self.graph.add_node(name, self.random.choices([whole, streamed, asks], [9, 1, self.asking])[0])
        return name, lambda target: self.graph.add_edge(name, target), run

    def block(self, depth):
        kinds = [self.sequence, self.fork, self.fork, self.loop, self.loop]
        return self.random.choice(kinds)(depth - 1) if depth and self.random.random() < 0.9 else self.node()

    def sequence(self, depth):
        (first, link, one), (second, leave, two) = self.block(depth), self.block(depth)
        link(second)
        return first, leave, lambda words: two(one(words))

    def fork(self, depth):
        """Some of its arms are picked. They meet at whatever comes next, which may be the header of a loop."""
        name, _, head = self.node()
        arms = {first: rest for first, *rest in (self.block(each) for each in (0, depth // 2, depth))}

        def pick(words):
            return dice(words).sample(sorted(arms), dice(words).choice([1, 2, 3, 3]))

        def run(words):
            words = head(words)
            return [word for first in pick(words) for word in arms[first][1](words)]

        self.graph.add_branch(name, pick, list(arms))
        return name, lambda target: [leave(target) for leave, _ in arms.values()], run

    def loop(self, depth):
        """It is left from its header. One that `leaks` also sends a value out on every pass."""
        name, _, head = self.node()
        leaks, (first, link, body) = self.random.random() < 0.4, (name, None, list)
        if self.random.random() < 0.8:
            first, link, body = self.block(depth)
            link(name)

        def leave(target):
            again = [first, target] if leaks else [first]
            self.graph.add_branch(name, lambda words: again if goes_round(words) else target, [first, target])

        def run(words):
            sent = []
            while goes_round(words := head(words)):
                sent += words if leaks else []
                words = body(words)
            return sent + words

        return name, leave, run


@pytest.mark.parametrize("seed", range(150))
async def test_nested_forks_and_loops_do_what_plain_functions_do(host, seed):
    program = Program(seed)
    assert sorted(await program.graph.compile(max_steps=5000).invoke(["go"])) == program.output
    assert sorted(program.ran) == sorted(program.expected)


@pytest.mark.parametrize("seed", range(30))
async def test_they_do_so_across_pauses_and_meet_each_breakpoint_once(runner_for, seed):
    program, met = Program(seed), Counter()
    before, after = ([name for name in program.names if program.random.random() < 0.2] for _ in range(2))
    flow = program.graph.compile(max_steps=5000, interrupt_before=before, interrupt_after=after)
    async with runner_for(flow) as runner:
        result = await runner.run(["go"])
        while result.status == "paused":
            (pause,), visits = result.interrupts, Counter(name for name, _ in program.ran)
            met.update((side, name) for side in ("before", "after") for name in pause.info[side])
            assert all(met["before", name] == visits[name] + 1 for name in pause.info["before"])
            assert all(met["after", name] == visits[name] for name in pause.info["after"])
            result = await approve(runner, result)
    assert (sorted(result.output), sorted(program.ran)) == (program.output, sorted(program.expected))
    visits = Counter(name for name, _ in program.ran)
    assert all(met["before", name] == visits[name] for name in before)
    # Reaching END beats a breakpoint after the last round.
    last = {word.partition(":")[0] for word in result.output}
    assert all(0 <= visits[name] - met["after", name] <= (name in last) for name in after)


@pytest.mark.parametrize("seed", range(20))
async def test_they_do_so_when_nodes_ask_and_are_answered_one_at_a_time(runner_for, seed):
    program = Program(seed, asking=3)
    async with runner_for(program.graph.compile(max_steps=5000)) as runner:
        result = await runner.run(["go"])
        while result.status == "paused":
            result = await runner.resume(result.run_id, {result.interrupts[0].id: "yes"})
    assert (sorted(result.output), sorted(program.ran)) == (program.output, sorted(program.expected))


@pytest.mark.parametrize("seed", range(150))
async def test_in_any_tangle_each_value_arrives_once_and_only_a_loop_repeats_a_node(host, seed):
    random, graph, sent, received, visits = Random(seed), Graph(), [], [], Counter()
    names = random.sample("abcdefghij", random.randint(2, 10))
    onward = dict(zip([START, *names], [*names, END], strict=True))
    targets = {name: sorted({onward[name], *random.sample([*names, END], random.randint(0, 2))}) for name in onward}

    def node(name):
        async def visit(words):
            received.extend((name, word) for word in words)
            visits[name] += 1
            return [f"{name}{visits[name]}"]

        return visit

    def branch(name):
        async def pick(words):
            picks = {onward[name], *(each for each in targets[name] if visits[name] < 3 and random.random() < 0.7)}
            sent.extend((target, *words) for target in picks)
            return picks

        return pick

    for name in names:
        graph.add_node(name, node(name))
    for name in onward:
        graph.add_branch(name, branch(name), targets[name])
    output = await graph.compile(max_steps=5000).invoke(["go"])
    assert sorted([*received, *((END, word) for word in output)]) == sorted(sent)
    for name in names:
        reached = set(targets[name])
        for _ in names:
            reached |= {target for each in reached - {END} for target in targets[each]}
        assert name in reached or visits[name] == 1


def says(name):
    return lambda _: [name]


async def test_a_breakpoint_after_a_node_does_not_wait_for_its_join(runner_for):
    graph = wired({"a": says("a"), "b": echo, "c": says("c"), "join": echo}, "START a join END", "START b c join")
    async with runner_for(graph.compile(interrupt_after=["a"], interrupt_before=["join"])) as runner:
        first = await runner.run([])
        second = await approve(runner, first)
        assert (await approve(runner, second)).output == ["a", "c"]
    pauses = [(pause.info["after"], pause.info["before"]) for pause in (*first.interrupts, *second.interrupts)]
    assert pauses == [(["a"], []), ([], ["join"])]


@pytest.mark.parametrize(("fetch", "check"), ["ab", "ba"])
async def test_a_loop_with_two_ways_in_begins_at_the_earlier(host, fetch, check):
    graph = wired({fetch: says("page"), check: echo}, f"START {fetch} {check}", f"START {check}")
    assert await graph.add_branch(check, lambda _: END, [fetch, END]).compile().invoke(["url"]) == ["url", "page"]


async def test_the_arms_of_a_loop_run_at_once(host):
    both = asyncio.Barrier(2)

    async def arm(words):
        await both.wait()
        return words

    graph = wired({"plan": echo, "a": arm, "b": arm, "join": echo}, "START plan a join", "plan b join")
    graph.add_branch("join", lambda words: END if words[2:] else "plan", ["plan", END])
    assert await asyncio.wait_for(graph.compile().invoke(["x"]), 10) == ["x"] * 4


def leaking(passes, wrap):
    """Every pass sends its value to END."""
    graph = wired({"a": lambda last: wrap(last[-1] + 1)}, "START a END")
    return graph.add_branch("a", lambda last: ["a"] * (last[-1] < passes), ["a"])


async def test_held_values_keep_their_order_through_snapshots_and_the_step_limit(runner_for):
    graph = leaking(130, lambda number: [number])
    async with runner_for(graph.compile(max_steps=120)) as runner:
        stopped = await runner.run([0])
        with pytest.raises(LimitReached):
            _ = stopped.output
    async with runner_for(graph.compile("pregel", max_steps=130)) as runner:
        assert "wait at a join" in str((await runner.resume(stopped.run_id)).error)
    async with runner_for(graph.compile(max_steps=130)) as runner:
        assert (await runner.resume(stopped.run_id)).output == list(range(1, 131))


async def test_values_from_one_node_that_do_not_merge_are_refused(host):
    with pytest.raises(DefinitionError, match="'a' sent 3 values to 'END'"):
        await leaking(3, lambda number: {-1: number}).compile().invoke([0])


async def test_two_values_for_one_output_key_are_refused(host):
    keyed = echo, {"output_key": "k"}
    with pytest.raises(DefinitionError, match="'a' and 'c' both gave 'END' the key 'k'"):
        await wired({"a": keyed, "b": echo, "c": keyed}, "START a END", "START b c END").compile().invoke(1)


async def test_a_held_stream_runs_to_its_end_and_keeps_its_chunks(host):
    ended = asyncio.Event()

    async def numbers(_) -> AsyncIterator[list[int]]:
        for number in range(200):
            yield [number]
        ended.set()

    async def wait(_):
        await ended.wait()

    graph = wired({"a": numbers, "b": echo, "c": wait}, "START a END", "START b c")
    flow = graph.add_branch("c", lambda _: [], [END]).compile()
    assert await asyncio.wait_for(read(flow.stream(0)), 10) == [[number] for number in range(200)]


async def test_a_node_that_ran_under_pregel_keeps_its_record_and_runs_again_for_the_late_value(runner_for):
    async def late(_, ctx: Context):
        return [await ctx.ask("Which?")]

    graph = wired({"a": says("early"), "b": echo, "c": late, "join": echo}, "START a join END", "START b c join")
    async with runner_for(graph.compile("pregel")) as runner:
        paused = await runner.run([])
    async with runner_for(graph.compile()) as runner:
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: "late"})).output == ["early", "late"]


async def test_loops_may_nest_deeper_than_the_call_stack(host):
    names = [f"n{number}" for number in range(1100)]
    graph = wired(dict.fromkeys(names, echo), "START END", f"START {names[0]}")
    for previous, name, following in zip([names[0], *names], names, [*names[1:], END], strict=False):
        graph.add_branch(name, lambda _, following=following: following, [previous, following])
    assert await graph.compile().invoke([1]) == [1, 1]


@pytest.mark.parametrize("mode", [None, "pregel", "dag"])
async def test_a_dead_end_names_the_node_whose_branch_made_it(host, mode):
    graph = wired(dict.fromkeys("abc", echo), "START a", "c END").add_branch("a", lambda _: "b", ["b", "c"])
    with pytest.raises(DefinitionError, match="the branch after 'b' picked no way there"):
        await graph.add_branch("b", lambda _: [], ["c"]).compile(mode).invoke(0)


async def test_a_pick_that_only_brings_data_to_end_is_a_dead_end(host):
    flow = Workflow().add_node("a", echo).add_node("b", echo).add_input(START, "a")
    flow.add_branch("a", lambda _: "b", ["b", END]).add_input("b", END, data_only=True)
    with pytest.raises(DefinitionError, match="skipped END: the branch after 'a' picked"):
        await flow.compile().invoke(0)
