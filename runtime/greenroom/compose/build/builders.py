"""The builders: Graph for any shape, Chain for steps that follow one another, Workflow for a DAG of fields."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from itertools import combinations
from typing import Any, Self, Unpack

from greenroom.compose.build.compiler import Builder, CompileOptions, In, NodeOptions, Out
from greenroom.compose.run.edges import Edge, FieldMap, Path
from greenroom.compose.run.scheduler import END, START, Mode
from greenroom.compose.runnable import Runnable
from greenroom.schema.errors import DefinitionError

Fields = Mapping[str, str | Callable[[Any], Any]]


class _NodeBuilder(Builder[In, Out]):
    """A builder whose nodes are added by name, and linked afterwards."""

    def add_node(self, name: str, component: Any, **options: Unpack[NodeOptions]) -> Self:
        self._add_node(name, component, **options)
        return self


class Graph(_NodeBuilder[In, Out]):
    """A builder for nodes joined by edges and branches, in any shape, loops included.

    Edge types are checked from the nodes' annotations as each edge is added.
    """

    def add_edge(self, source: str, target: str) -> Self:
        self._add_edge(Edge(source, target))
        return self

    def add_branch(self, source: str, choose: Callable[..., Any], targets: Sequence[str]) -> Self:
        """`choose` gets the source's output, or its chunks, and returns one target's name or a list of them."""
        self._add_branch(source, choose, targets, carries=True)
        return self

    def compile(self, mode: Mode | None = None, **options: Unpack[CompileOptions]) -> Runnable[In, Out]:
        """With no `mode`, a node waits for every path that can still reach it."""
        return self._compile(mode, **options)


class Chain(Builder[In, Out]):
    """A builder for a graph whose steps follow one another."""

    _ends: tuple[str, ...] = (START,)

    def then(self, component: Any, *, name: str | None = None, **options: Unpack[NodeOptions]) -> Self:
        """Add a step, named after its component unless `name` is given."""
        name = name or self._name_for(component)
        self._add_node(name, component, **options)
        return self._link(name)

    def parallel(self, arms: Mapping[str, Any], **options: Unpack[NodeOptions]) -> Self:
        """Run all the arms on the same input. The next step gets their outputs by name."""
        self._add_arms(arms, lambda name: options | NodeOptions(output_key=name))
        return self._link(*arms)

    def branch(self, choose: Callable[..., Any], arms: Mapping[str, Any], **options: Unpack[NodeOptions]) -> Self:
        """Run the arm whose name `choose` returns."""
        self._add_arms(arms, lambda _: options)
        self._add_branch(self._ends[0], choose, list(arms), carries=True)
        self._ends = tuple(arms)
        return self

    def compile(self, **options: Unpack[CompileOptions]) -> Runnable[In, Out]:
        ended = copy(self)
        ended._edges = list(self._edges)
        return ended._link(END)._compile("pregel", **options)

    def _link(self, *names: str) -> Self:
        for end in self._ends:
            for name in names:
                self._add_edge(Edge(end, name))
        self._ends = names
        return self

    def _add_arms(self, arms: Mapping[str, Any], options_of: Callable[[str], NodeOptions]) -> None:
        if len(arms) < 2 or len(self._ends) > 1:
            raise DefinitionError("A parallel or branch step needs two or more arms, and one plain step before it.")
        for name, component in arms.items():
            self._add_node(name, component, **options_of(name))

    def _name_for(self, component: Any) -> str:
        name = getattr(component, "__name__", None) or type(component).__name__
        name = component.name if isinstance(component, Runnable) else "step" if name == "<lambda>" else name
        return f"{name}_{len(self._nodes) + 1}" if name in self._nodes else name


class Workflow(_NodeBuilder[In, Out]):
    """A builder for a DAG whose nodes take fields from one another.

    A path is field names joined by dots, and "" is the whole value.
    """

    def add_input(self, source: str, target: str, fields: Fields | None = None, *, data_only: bool = False) -> Self:
        """Give `target` the source's output, or `{path in its input: path in the output, or a function of it}`.

        A `data_only` link brings data if the source ran, and has no say in whether the target runs.
        """
        maps = [FieldMap(take if callable(take) else _path(take), _path(put)) for put, take in (fields or {}).items()]
        self._add_edge(Edge(source, target, triggers=not data_only, fields=tuple(maps)))
        return self

    def add_dependency(self, source: str, target: str) -> Self:
        """Run `target` after `source`, and give it none of its output."""
        self._add_edge(Edge(source, target, carries=False))
        return self

    def add_branch(self, source: str, choose: Callable[..., Any], targets: Sequence[str]) -> Self:
        """As in a Graph, but the branch carries no data: its targets name their own inputs."""
        self._add_branch(source, choose, targets, carries=False)
        return self

    def set_constant(self, target: str, path: str, value: Any) -> Self:
        self._constants.setdefault(target, {})[_path(path)] = value
        return self

    def compile(self, **options: Unpack[CompileOptions]) -> Runnable[In, Out]:
        filled = {node: list(constants) for node, constants in self._constants.items()}
        for edge in self._edges:
            if edge.carries:
                filled.setdefault(edge.target, []).extend([each.target for each in edge.fields] or [()])
        for node, targets in filled.items():
            for one, other in combinations(sorted(targets, key=len), 2):
                if other[: len(one)] == one:
                    what = repr(".".join(one)) if one else "the whole input"
                    raise DefinitionError(f"Two mappings or constants of {node!r} both set {what}. Keep one.")
        return self._compile("dag", **options)


def _path(text: str) -> Path:
    return tuple(text.split(".")) if text else ()
