"""The builder for steps that follow one another."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Self, Unpack

from greenroom.compose.build.compiler import CompileOptions, NodeOptions
from greenroom.compose.build.graph import Builder, In, Out
from greenroom.compose.run.edges import Edge
from greenroom.compose.run.plan import END, START
from greenroom.compose.runnable import Runnable
from greenroom.schema.errors import DefinitionError


class Chain(Builder[In, Out]):
    """A builder for a graph whose steps follow one another."""

    _ends: tuple[str, ...] = (START,)

    def then(self, component: Any, *, name: str | None = None, **options: Unpack[NodeOptions]) -> Self:
        """Add a step, named after its component unless `name` is given."""
        name = name or self._name_for(component)
        self._blueprint.add_node(name, component, **options)
        return self._link(name)

    def parallel(self, arms: Mapping[str, Any], **options: Unpack[NodeOptions]) -> Self:
        """Run all the arms on the same input. The next step gets their outputs by name."""
        self._require_fork(arms)
        for name, component in arms.items():
            self._blueprint.add_node(name, component, **(options | NodeOptions(output_key=name)))
        return self._link(*arms)

    def branch(self, choose: Callable[..., Any], arms: Mapping[str, Any], **options: Unpack[NodeOptions]) -> Self:
        """Run the arm whose name `choose` returns."""
        self._require_fork(arms)
        for name, component in arms.items():
            self._blueprint.add_node(name, component, **options)
        self._blueprint.add_branch(self._ends[0], choose, list(arms), carries=True)
        self._ends = tuple(arms)
        return self

    def compile(self, **options: Unpack[CompileOptions]) -> Runnable[In, Out]:
        blueprint = copy(self._blueprint)
        blueprint.edges = list(blueprint.edges)
        for end in self._ends:
            blueprint.add_edge(Edge(end, END))
        return blueprint.compile("pregel", **options)

    def _link(self, *names: str) -> Self:
        for end in self._ends:
            for name in names:
                self._blueprint.add_edge(Edge(end, name))
        self._ends = names
        return self

    def _require_fork(self, arms: Mapping[str, Any]) -> None:
        if len(arms) < 2 or len(self._ends) > 1:
            raise DefinitionError("A parallel or branch step needs two or more arms, and one plain step before it.")

    def _name_for(self, component: Any) -> str:
        name = getattr(component, "__name__", None) or type(component).__name__
        name = component.name if isinstance(component, Runnable) else "step" if name == "<lambda>" else name
        return f"{name}_{len(self._blueprint.nodes) + 1}" if name in self._blueprint.nodes else name
