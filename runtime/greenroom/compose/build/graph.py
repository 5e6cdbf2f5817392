"""The builder for any shape of graph."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, Unpack

from typing_extensions import TypeForm, TypeVar

from greenroom.compose.build.compiler import Blueprint, CompileOptions, NodeOptions
from greenroom.compose.run.edges import Edge
from greenroom.compose.run.plan import Mode
from greenroom.compose.runnable import Runnable

In = TypeVar("In", default=Any)
Out = TypeVar("Out", default=Any)


class Builder(Generic[In, Out]):
    """The base of Graph, Chain and Workflow.

    `name` is the root of addresses, and with `description` what a model sees of `as_tool()`.
    """

    def __init__(
        self,
        input_type: TypeForm[In] = Any,
        output_type: TypeForm[Out] = Any,
        *,
        state: type | None = None,
        name: str = "",
        description: str = "",
    ) -> None:
        self._blueprint = Blueprint(name or type(self).__name__.lower(), description, input_type, output_type, state)


class Graph(Builder[In, Out]):
    """A builder for nodes joined by edges and branches, in any shape, loops included.

    Edge types are checked from the nodes' annotations as each edge is added.
    """

    def add_node(self, name: str, component: Any, **options: Unpack[NodeOptions]) -> Self:
        self._blueprint.add_node(name, component, **options)
        return self

    def add_edge(self, source: str, target: str) -> Self:
        self._blueprint.add_edge(Edge(source, target))
        return self

    def add_branch(self, source: str, choose: Callable[..., Any], targets: Sequence[str]) -> Self:
        """`choose` gets the source's output, or its chunks, and returns one target's name or a list of them."""
        self._blueprint.add_branch(source, choose, targets, carries=True)
        return self

    def compile(self, mode: Mode | None = None, **options: Unpack[CompileOptions]) -> Runnable[In, Out]:
        """With no `mode`, a node waits for every path that can still reach it."""
        return self._blueprint.compile(mode, **options)
