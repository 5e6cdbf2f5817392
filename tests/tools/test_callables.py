"""Every kind of function in every kind of wrapping, as a tool, a node and a step."""

from __future__ import annotations

import functools
import itertools
import pickle
import sqlite3
import threading
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest

from greenroom import END, START, Agent, Approve, Context, DefinitionError, Graph, Middleware, Tool, ToolError, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report

if TYPE_CHECKING:
    import shop
    from shop import Deps

KINDS = {
    "sync": ("def", "Context[Deps]) -> str", "return act(word, ctx, False) + '!'"),
    "async": ("async def", "Context[shop.Deps]) -> str", "return act(word, ctx, True) + '!'"),
    "generator": ("def", "Context[Deps | None]) -> Iterator[str]", "yield act(word, ctx, False); yield '!'"),
    "async generator": ("async def", "Context) -> AsyncIterator[str]", "yield act(word, ctx, True); yield '!'"),
}


def act(word, ctx, is_async):
    """Blocking code must not be on the event loop's thread."""
    assert isinstance(ctx, Context)
    assert is_async or threading.current_thread() is not threading.main_thread()
    if word == "bad":
        raise ValueError("it broke")
    return word.upper()


def define(kind, first=""):
    names = {"Context": Context, "Iterator": Iterator, "AsyncIterator": AsyncIterator, "act": act}
    keyword, hints, body = KINDS[kind]
    exec(f"{keyword} f({first}word: str, ctx: {hints}: 'Doc.'; {body}", names)
    return names["f"]


def decorated(function):
    return functools.wraps(function)(lambda *args, **named: function(*args, **named))


def decorated_async(function):
    @functools.wraps(function)
    async def wrapper(*args, **named):
        return function(*args, **named)

    return wrapper


class DecoratedByClass:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args, **named):
        return self.__wrapped__(*args, **named)


def on_class(name, member):
    return type("Owner", (), {name: member, "func": None, "keywords": ["word"]})()


HOLDERS = {
    "function": define,
    "method": lambda kind: on_class("f", define(kind, "self, ")).f,
    "class method": lambda kind: on_class("f", classmethod(define(kind, "cls, "))).f,
    "static method": lambda kind: on_class("f", staticmethod(define(kind))).f,
    "decorated method": lambda kind: on_class("f", decorated(define(kind, "self, "))).f,
    "object": lambda kind: on_class("__call__", define(kind, "self, ")),
    "partial": lambda kind: functools.partial(define(kind, "client: Deps, "), object()),
}
WRAPPERS = [lambda function: function, decorated, DecoratedByClass, functools.partial, decorated_async]


def shapes(kind, holder):
    for outer, inner in itertools.product(WRAPPERS, repeat=2):
        # An async wrapper puts a blocking function on the loop by its own choice.
        if kind != "sync" or decorated_async not in (outer, inner):
            yield outer(inner(HOLDERS[holder](kind)))


def caller(tools, *calls):
    return Agent("a", ScriptedModel(call_then_report(*calls)), tools=tools)


def graph_of(node):
    return Graph(str, str).add_node("n", node).add_edge(START, "n").add_edge("n", END).compile()


every_shape = pytest.mark.parametrize(("kind", "holder"), list(itertools.product(KINDS, HOLDERS)))


@every_shape
async def test_as_a_tool(kind, holder):
    for shape in shapes(kind, holder):
        made = tool(shape, name="f")
        assert made.parameters["properties"] == {"word": {"type": "string"}} and made.description == "Doc."
        output = await caller([made], call("f", word="hi"), call("f", word="bad")).invoke("go")
        assert output.startswith("HI! | Error") and "it broke" in output and "succeeded" not in output


@every_shape
async def test_as_a_node_and_as_a_step(kind, holder):
    for shape in shapes(kind, holder):

        async def stepping(word: str, ctx: Context, shape=shape) -> str:
            return "".join(await ctx.step("s", shape, word))

        for graph in graph_of(shape), graph_of(stepping):
            assert await graph.invoke("hi") == "HI!"
            with pytest.raises(Exception, match="it broke"):
                await graph.invoke("bad")


class Till:
    def __init__(self, rate):
        self.rate, self.tools = rate, [self.price]

    @tool(approval=lambda count: count > 1)
    def price(self, count: int) -> int:
        return count * self.rate


async def test_a_decorated_method_keeps_its_instance_and_options(runner_for):
    assert Till(2).price(3) == 6 and pickle.loads(pickle.dumps(Till(5).tools))[0](2) == 10
    async with runner_for(caller([Till(3).price], call("price", count=2))) as runner:
        paused = await runner.run("go")
        assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output == "6"


async def test_a_generator_keeps_one_thread_and_its_return_value():
    def rows():
        connection = sqlite3.connect(":memory:")
        for number in range(20):
            yield connection.execute("SELECT ?", [number]).fetchone()[0]
        connection.close()
        return "end"

    outputs = (await caller([rows], *[call("rows")] * 4).invoke("go")).split(" | ")
    assert outputs == [f'[{",".join(map(str, range(20)))},"end"]'] * 4


async def test_a_tool_class_whose_run_blocks():
    class Shout(Tool):
        name = "shout"

        def run(self, arguments, ctx):
            return act("hi", ctx, False)

    assert await caller([Shout()], call("shout")).invoke("go") == "HI"


@pytest.mark.parametrize("wrapper", WRAPPERS[:-1])
async def test_a_hook_works_or_is_refused_when_defined(wrapper):
    async def block(*_):
        raise ToolError("Blocked.")

    guard = type("Guard", (Middleware,), {"before_tool": staticmethod(wrapper(block))})()
    agent = Agent("a", ScriptedModel(call_then_report(call("f"))), tools=[define("sync")], middleware=[guard])
    assert await agent.invoke("go") == "Error: Blocked."
    for kind in KINDS.keys() - {"async"}:
        with pytest.raises(DefinitionError, match="async def"):
            type("Guard", (Middleware,), {"before_tool": staticmethod(wrapper(define(kind)))})


async def test_a_returned_exception_is_a_failure():
    made = tool(lambda: ValueError("it broke"), name="f")
    output = await caller([made], call("f")).invoke("go")
    assert output.startswith("Error") and "it broke" in output and "succeeded" not in output


async def test_only_the_annotations_in_use_must_be_defined():
    names = {}
    exec("def f(word: str, ctx: Context[Deps]) -> Receipt:\n return ctx.tenant and word", names)
    assert await caller([names["f"]], call("f", word="hi")).invoke("go") == "hi"
    with pytest.raises(DefinitionError, match=r"Node 'n' .* Receipt"):
        graph_of(names["f"])


def needs_deps(items: list[shop.Deps], other: Deps): ...


def by_keyword(*, word: str): ...


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (Till, "is a class"),
        (Till.price, "from an instance"),
        (Till.__init__, "from an instance"),
        (decorated(Till(1).price), "would skip its options"),
        (functools.partial(Till(1).price), "would skip its options"),
        (lambda *args, **named: None, "functools.wraps"),
        (max, "named parameters"),
        (needs_deps, "shop.Deps"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_when_defined(function, reason):
    with pytest.raises(DefinitionError, match=reason):
        caller([function])


async def test_a_built_in_is_a_node_and_a_keyword_input_is_refused():
    assert await graph_of(str).invoke("hi") == "hi" and await graph_of(str.upper).invoke("hi") == "HI"
    with pytest.raises(DefinitionError, match="takes one input"):
        graph_of(by_keyword)


ARGUMENTS = [
    "Args:\n    account: Its number,\n        in full.",
    "Args:\n    account (str): Its number, in full.",
    "Parameters\n----------\naccount : str\n    Its number, in full.",
    ":param account: Its number, in full.",
    ":param str account: Its number,\n    in full.",
]
SECTIONS = ["Returns:\n    LOCKED if so.", "Warning:\n    Never in credit.", "Ask first.", "Notes\n-----\nSlow."]


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_no_word_of_a_docstring_is_lost(arguments):
    def purge(account: str): ...

    for count in range(3):
        for after in itertools.permutations(SECTIONS, count):
            purge.__doc__ = "\n\n".join(["Delete an account.", arguments, *after])
            made = tool(purge)
            note = made.parameters["properties"]["account"].get("description", "")
            shown = f"{made.description} {note}".split()
            assert all(word in shown for word in " ".join(after).split()) and shown.count("full.") == 1
            assert after or (made.description, note.split()[0]) == ("Delete an account.", "Its")
