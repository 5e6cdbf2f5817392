from collections.abc import AsyncIterator, Sequence

import pytest
from shapes import adds, echo, letters, line, read, wired

from greenroom import END, START, DefinitionError, Graph


def typed(takes, gives):
    async def node(value: takes) -> gives:
        return value

    return node


@pytest.mark.parametrize(
    ("gives", "takes", "names"),
    [(str, int, "str.*int"), (list[str], list[int], r"list\[str\].*list\[int\]"), (int | None, str, "int . None.*str")],
)
def test_a_wrong_edge_names_both_nodes_and_both_types(gives, takes, names):
    with pytest.raises(DefinitionError, match=r"'first' gives .* 'second' takes") as refusal:
        line(first=typed(str, gives), second=typed(takes, str))
    assert refusal.match(names)


def test_the_ends_and_streams_are_typed_too():
    with pytest.raises(DefinitionError, match="'START' gives int, but 'a' takes str"):
        Graph(int, str).add_node("a", letters).add_edge(START, "a")
    with pytest.raises(DefinitionError, match="'a' gives str, but 'END' takes int"):
        Graph(str, int).add_node("a", letters).add_edge("a", END)


@pytest.mark.parametrize(("gives", "takes", "value"), [(int, float, 1), (list[int], Sequence[int], [1])])
async def test_a_wider_type_fits(gives, takes, value):
    assert await line(a=typed(gives, gives), b=typed(takes, takes)).compile().invoke(value) == value


async def test_a_narrowing_edge_is_checked_at_run_time():
    graph = wired({"any": echo, "text": adds("!"), "number": typed(int, int)}, "START any", "text END", "number END")
    flow = graph.add_branch("any", lambda _: "number", ["text", "number"]).compile()
    for result in flow.invoke("one"), read(flow.stream("one")):
        with pytest.raises(DefinitionError, match="'any' gave str, but 'number' takes int"):
            await result


async def test_chunks_of_the_wrong_type_never_reach_a_node():
    seen = []

    async def untyped(_):
        yield "one"

    async def numbers(chunks: AsyncIterator[int]) -> int:
        async for chunk in chunks:
            seen.append(chunk)
        return 0

    with pytest.raises(DefinitionError, match="'a' gave str, but 'b' takes int"):
        await line(a=untyped, b=numbers).compile().invoke("")
    assert not seen


@pytest.mark.parametrize(
    ("paths", "options", "complaint"),
    [
        (["START a END", "b END"], {}, "from START to 'b'"),
        (["START a END", "a b"], {}, "from 'b' to END"),
        (["START a c"], {}, "no node 'c'"),
        (["START a b END", "b a"], {"mode": "dag"}, "cycle"),
        (["START a b END"], {"mode": "dag", "max_steps": 3}, "max_steps"),
        (["START a b END"], {"interrupt_before": ["c"]}, "no node 'c'"),
        (["START a b END"], {"interupt_before": ["a"]}, "no option 'interupt_before'"),
    ],
)
def test_a_bad_shape_is_refused(paths, options, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        wired({"a": echo, "b": echo}, *paths).compile(**options)


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (3, "must be a function"),
        (Graph(), r"\.compile\(\)"),
        (lambda one, two: 0, "takes one input"),
        ((echo, {"retry": 1}), "no option 'retry'"),
        ((echo, {"retries": -1}), "retries"),
        ((echo, {"each": True, "max_parallel": 0}), "max_parallel"),
    ],
)
def test_a_bad_node_is_refused(node, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        line(a=node)
