"""The builder for a DAG whose nodes take fields from one another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack

from greenroom.compose.build.compiler import CompileOptions, NodeOptions, require_no_overlap
from greenroom.compose.build.graph import Builder, In, Out
from greenroom.compose.run.edges import Edge, FieldMap, Path
from greenroom.compose.runnable import Runnable

Fields = Mapping[str, str | Callable[[Any], Any]]


class Workflow(Builder[In, Out]):
    """A builder for a DAG whose nodes take fields from one another.

    A path is field names joined by dots, and "" is the whole value.
    """

    def add_node(self, name: str, component: Any, **options: Unpack[NodeOptions]) -> Self:
        self._blueprint.add_node(name, component, **options)
        return self

    def add_input(self, source: str, target: str, fields: Fields | None = None, *, data_only: bool = False) -> Self:
        """Give `target` the source's output, or `{path in its input: path in the output, or a function of it}`.

        A `data_only` link brings data if the source ran, and has no say in whether the target runs.
        """
        maps = tuple(
            FieldMap(take if callable(take) else _path(take), _path(put)) for put, take in (fields or {}).items()
        )
        self._blueprint.add_edge(Edge(source, target, triggers=not data_only, fields=maps))
        return self

    def add_dependency(self, source: str, target: str) -> Self:
        """Run `target` after `source`, and give it none of its output."""
        self._blueprint.add_edge(Edge(source, target, carries=False))
        return self

    def add_branch(self, source: str, choose: Callable[..., Any], targets: Sequence[str]) -> Self:
        """As in a Graph, but the branch carries no data: its targets name their own inputs."""
        self._blueprint.add_branch(source, choose, targets, carries=False)
        return self

    def set_constant(self, target: str, path: str, value: Any) -> Self:
        self._blueprint.constants.setdefault(target, {})[_path(path)] = value
        return self

    def compile(self, **options: Unpack[CompileOptions]) -> Runnable[In, Out]:
        filled = {node: list(constants) for node, constants in self._blueprint.constants.items()}
        for edge in self._blueprint.edges:
            if edge.carries:
                filled.setdefault(edge.target, []).extend([each.target for each in edge.fields] or [()])
        for node, targets in filled.items():
            require_no_overlap(node, targets)
        return self._blueprint.compile("dag", **options)


def _path(text: str) -> Path:
    return tuple(text.split(".")) if text else ()
