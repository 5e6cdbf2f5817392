"""Small graphs that the tests here are built from."""

import operator
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated

import pytest

from greenroom import END, START, Approve, Graph

local_only = pytest.mark.parametrize("host", ["local"], indirect=True)
both_modes = pytest.mark.parametrize("mode", ["pregel", "dag"])


@dataclass
class Notes:
    text: str = ""
    log: Annotated[list[str], operator.add] = field(default_factory=list)
    count: Annotated[int, operator.add] = 0


def wired(nodes, *paths, **options):
    """A node is a component, or one with its options. A path is names joined by spaces."""
    graph = Graph(**options)
    for name, node in nodes.items():
        component, node_options = node if isinstance(node, tuple) else (node, {})
        graph.add_node(name, component, **node_options)
    for path in paths:
        for source, target in pairwise(path.split()):
            graph.add_edge(source, target)
    return graph


def line(*, state=None, name="", **nodes):
    return wired(nodes, " ".join([START, *nodes, END]), state=state, name=name)


def adds(suffix):
    async def add(text: str) -> str:
        return text + suffix

    return add


async def echo(value):
    return value


async def letters(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter


async def shout(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for chunk in chunks:
        yield chunk.upper()


async def read(stream):
    return [chunk async for chunk in stream]


def approve(runner, paused, arguments=None):
    return runner.resume(paused.run_id, {each.id: Approve(arguments) for each in paused.interrupts})
