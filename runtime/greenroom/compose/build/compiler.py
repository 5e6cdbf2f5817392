"""What the builders collect, and the checks that turn it into a compiled graph."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, Generic, TypedDict, Unpack, get_args

from typing_extensions import TypeForm, TypeVar

from greenroom.compose.run.components import ONE_TRY, Each, Function, Handled, Handler, RetryOptions, as_runnable
from greenroom.compose.run.edges import Edge, FieldMap, Fit, Inlet, Path, fit, type_at
from greenroom.compose.run.graph import Branch, Breakpoints, CompiledGraph, GraphNode
from greenroom.compose.run.joins import Joins
from greenroom.compose.run.scheduler import END, START, Mode, Plan, reachable
from greenroom.compose.run.state import StateSchema
from greenroom.compose.runnable import Runnable
from greenroom.core.callbacks.handlers import Callback, register
from greenroom.core.codec import Codec
from greenroom.core.options import require_known, require_seconds, require_whole
from greenroom.schema.errors import DefinitionError

In = TypeVar("In", default=Any)
Out = TypeVar("Out", default=Any)
SPARE_STEPS = 100


class NodeOptions(TypedDict, total=False):
    """The options of one node, as `add_node` takes them."""

    idempotent: bool
    retries: int
    timeout: float
    pre: Handler
    post: Handler
    each: bool
    max_parallel: int
    input_key: str
    output_key: str
    callbacks: Sequence[Callback]


class CompileOptions(TypedDict, total=False):
    """The options of `compile`: breakpoints and the step limit."""

    interrupt_before: Collection[str]
    interrupt_after: Collection[str]
    max_steps: int


class Builder(Generic[In, Out]):
    """The base of Graph, Chain and Workflow. It collects nodes, edges and branches, and checks and compiles them.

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
        self._name, self._description, self._state = name or type(self).__name__.lower(), description, state
        self._input_type: Any = input_type
        self._output_type: Any = output_type
        self._nodes: dict[str, tuple[Runnable[Any, Any], NodeOptions, RetryOptions]] = {}
        self._edges: list[Edge] = []
        self._branches: list[tuple[str, Function, list[Edge]]] = []
        self._constants: dict[str, dict[Path, Any]] = {}

    def _add_node(self, name: str, component: Any, **options: Unpack[NodeOptions]) -> None:
        if not isinstance(name, str) or not name or name in (START, END, *self._nodes):
            raise DefinitionError(f"A node needs a name that no other has, then its component: {name!r} will not do.")
        require_known(f"Node {name!r}", options, NodeOptions.__annotations__)
        # Tries belong to the component itself: only its own step knows whether it may be repeated.
        tries = RetryOptions(options.get("retries", 0), options.get("timeout"))
        require_whole(f"retries of node {name!r}", tries.retries, 0)
        require_seconds(f"timeout of node {name!r}", tries.timeout)
        require_whole(f"max_parallel of node {name!r}", max_parallel := options.get("max_parallel", 32), 1)
        runnable = as_runnable(component, name, options.get("idempotent"))
        if options.get("each"):
            runnable, tries = Each(runnable, max_parallel, tries), ONE_TRY
        if "pre" in options or "post" in options:
            runnable, tries = Handled(runnable, options.get("pre"), options.get("post"), tries), ONE_TRY
        self._nodes[name] = runnable, options, ONE_TRY if tries == ONE_TRY else tries

    def _add_edge(self, edge: Edge) -> None:
        self._edges.append(self._checked(edge))

    def _add_branch(self, source: str, choose: Callable[..., Any], targets: Sequence[str], carries: bool) -> None:
        if isinstance(targets, str) or not targets:
            raise DefinitionError(f"The branch after {source!r} needs a list of the nodes that it can pick.")
        edges = [self._checked(Edge(source, target, carries=carries)) for target in targets]
        function = Function(choose, f"the branch after {source}", True, quick=True)
        self._require_fit(source, self._gives(source), function.name, function.request_codec.annotation)
        self._branches.append((source, function, edges))

    def _compile(self, mode: Mode | None, **options: Unpack[CompileOptions]) -> CompiledGraph[Any, Any]:
        if mode not in (None, *get_args(Mode)):
            raise DefinitionError('A graph\'s mode is "pregel" or "dag", or is left out.')
        require_known("compile()", options, CompileOptions.__annotations__)
        require_whole("max_steps", max_steps := options.get("max_steps", len(self._nodes) + SPARE_STEPS), 1)
        if unknown := self._constants.keys() - {END, *self._nodes}:
            raise DefinitionError(f"There is no node {min(unknown)!r} to give a constant to.")
        edges = [*self._edges, *(edge for _, _, each in self._branches for edge in each)]
        self._require_connected(edges)
        if mode == "dag":
            _require_acyclic(edges, "max_steps" in options)
        nodes = {name: self._node(name, edges) for name in (START, *self._nodes)}
        before, after = options.get("interrupt_before", ()), options.get("interrupt_after", ())
        if isinstance(before, str) or isinstance(after, str):
            raise DefinitionError('interrupt_before and interrupt_after are lists of node names: write ["name"].')
        if unknown := {*before, *after} - self._nodes.keys():
            raise DefinitionError(f"There is no node {min(unknown)!r} to interrupt at.")
        triggers = _sources(edge for edge in edges if edge.triggers)
        data_only = _sources(edge for edge in edges if not edge.triggers)
        gate = Breakpoints(frozenset(before), frozenset(after)) if before or after else None
        joins = None if mode else Joins(_sources(edges), START, END)
        plan = Plan(nodes, mode or "pregel", max_steps, triggers, data_only, gate, joins)
        state = StateSchema(self._state) if self._state else None
        return CompiledGraph(self._name, self._description, plan, nodes, edges, self._inlet(END, edges), state)

    def _node(self, name: str, edges: Sequence[Edge]) -> GraphNode:
        branches = [(choose, picks) for source, choose, picks in self._branches if source == name]
        if name == START:
            node = GraphNode(name, None, Inlet(name, Codec(self._input_type), {}), Codec(self._input_type))
        else:
            runnable, options, tries = self._nodes[name]
            node = GraphNode(name, runnable, self._inlet(name, edges), runnable.reply_codec, tries)
            node.callbacks = register(options.get("callbacks"))
            readers = [edge.target for edge in edges if edge.source == name and edge.carries]
            takers = [choose for choose, _ in branches] + [self._nodes[each][0] for each in readers if each != END]
            node.has_chunk_reader = any(each.takes_stream for each in takers)
            node.streams = runnable.gives_stream and (node.has_chunk_reader or END in readers)
        node.targets = [edge.target for edge in self._edges if edge.source == name and edge.triggers]
        for choose, picks in branches:
            inlet = Inlet(choose.name, choose.request_codec, {name: ()}, checked=True)
            node.branches.append(Branch(choose, inlet, tuple(edge.target for edge in picks)))
        return node

    def _inlet(self, name: str, edges: Sequence[Edge]) -> Inlet:
        incoming = [edge for edge in edges if edge.target == name and edge.carries]
        fields: dict[str, tuple[FieldMap, ...]] = {}
        for edge in incoming:
            fields[edge.source] = tuple(dict.fromkeys((*fields.get(edge.source, ()), *edge.fields)))
        constants = self._constants.get(name, {})
        builds = bool(constants) or any(each.target for maps in fields.values() for each in maps)
        checked = not incoming or any(self._fit(edge) is not Fit.ALWAYS for edge in incoming)
        chunk_type = getattr(self._nodes[name][0], "chunk_type", Any) if name != END else Any
        return Inlet(name, Codec(self._takes(name)), fields, constants, chunk_type, checked, builds)

    def _checked(self, edge: Edge) -> Edge:
        source, target = edge.source, edge.target
        for name, ends in (source, (START, *self._nodes)), (target, (END, *self._nodes)):
            if name not in ends:
                raise DefinitionError(f"There is no node {name!r} for {source} → {target}. Add it first.")
        input_key = self._nodes[target][1].get("input_key") if target != END else None
        output_key = self._nodes[source][1].get("output_key") if source != START else None
        if edge.carries and not edge.fields and input_key != output_key:
            if input_key and output_key:
                raise DefinitionError(f"{source!r} gives only {output_key!r}, but {target!r} takes {input_key!r}.")
            keys = FieldMap((input_key,) if input_key else (), (output_key,) if output_key else ())
            edge = replace(edge, fields=(keys,))
        self._fit(edge)
        return edge

    def _fit(self, edge: Edge) -> Fit:
        fits = [Fit.ALWAYS]
        for each in (edge.fields or [FieldMap((), ())]) if edge.carries else ():
            given = Any if callable(each.source) else _field(edge.source, self._gives(edge.source), each.source)
            wanted = _field(edge.target, self._takes(edge.target), each.target)
            fits.append(self._require_fit(edge.source, given, edge.target, wanted))
        return min(fits)

    def _require_fit(self, source: str, given: Any, target: str, wanted: Any) -> Fit:
        if (result := fit(given, wanted)) is Fit.NEVER:
            raise DefinitionError(
                f"{source!r} gives {Codec(given).name}, but {target!r} takes {Codec(wanted).name}. "
                "Change one of them, or put a node between that converts."
            )
        return result

    def _gives(self, name: str) -> Any:
        return self._input_type if name == START else self._nodes[name][0].reply_codec.annotation

    def _takes(self, name: str) -> Any:
        return self._output_type if name == END else self._nodes[name][0].request_codec.annotation

    def _require_connected(self, edges: Sequence[Edge]) -> None:
        reached = reachable(START, _sources(Edge(edge.target, edge.source) for edge in edges if edge.triggers))
        if unreached := [name for name in (*self._nodes, END) if name not in reached]:
            raise DefinitionError(f"Nothing leads from START to {unreached[0]!r}. Add an edge to it.")
        useful = reachable(END, _sources(edges))
        if dead_ends := [name for name in self._nodes if name not in useful]:
            raise DefinitionError(f"Nothing leads from {dead_ends[0]!r} to END. Add an edge from it.")


def _field(node: str, kind: Any, path: Path) -> Any:
    try:
        return type_at(kind, path)
    except KeyError as missing:
        raise DefinitionError(f"{Codec(kind).name}, the type at {node!r}, has no field {missing}.") from None


def _sources(edges: Iterable[Edge]) -> Mapping[str, set[str]]:
    sources: dict[str, set[str]] = {}
    for edge in edges:
        sources.setdefault(edge.target, set()).add(edge.source)
    return sources


def _require_acyclic(edges: Sequence[Edge], has_step_limit: bool) -> None:
    if has_step_limit:
        raise DefinitionError("max_steps is for graphs that can loop: in a DAG, each node runs at most once.")
    try:
        TopologicalSorter(_sources(edges)).prepare()
    except CycleError as error:
        cycle = " → ".join(error.args[1])
        raise DefinitionError(f"A DAG cannot have the cycle {cycle}. Use a Graph with no mode.") from None
