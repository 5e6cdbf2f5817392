"""The order of a graph with no `mode`: a node waits for every path that can still reach it.

Inside a loop every node can reach every other, so only the current pass counts. A loop's header therefore has two
places: one where a pass begins, and one where it ends. The edges back to the header lead to the second, and the edges
out of the loop leave from it. That makes the graph acyclic, so some node is always free to run.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

from greenroom.core.streams import Pipe, merge, value_of
from greenroom.schema.errors import DefinitionError

# What the last round sent, by target and then by source.
Frontier = Mapping[str, dict[str, Any]]
# What earlier rounds sent to nodes that still wait. A source in a loop may have sent several values.
Held = dict[str, dict[str, list[Any]]]
# A node, and whether this is the end of a pass of the loop that it heads.
_Place = tuple[str, bool]


@dataclass
class Joins:
    """The rule that picks which nodes run in a round. `sources` gives the nodes with an edge to each node."""

    sources: Mapping[str, Collection[str]]
    start: str
    end: str

    async def ready(self, frontier: Frontier, held: Held, has_run: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
        """The nodes that nothing else can still reach, with all that was sent to them.

        A node that `has_run` in this round, under another mode, cannot wait: its record is for the input it had then.
        """
        order = self._order
        places = {name: order.place(name, *frontier.get(name, ()), *held.get(name, ())) for name in (*held, *frontier)}
        occupied = sum(1 << order.number[place] for place in places.values())
        ready = {}
        for name, place in sorted(places.items()):
            if not order.upstream[place] & occupied or has_run(name):
                ready[name] = await _arrivals(name, frontier.get(name, {}), held.get(name, {}))
                continue
            for value in frontier.get(name, {}).values():
                # Its reader is not coming yet, and a producer that stalls may time out.
                if isinstance(value, Pipe):
                    value.unleash()
        return ready

    def hold(self, frontier: Frontier, held: Held, fired: Collection[str]) -> None:
        """After a round, leave in `held` all that its nodes did not take."""
        for name in fired:
            held.pop(name, None)
        for name in frontier.keys() - fired:
            for source, value in frontier[name].items():
                held.setdefault(name, {}).setdefault(source, []).append(value)

    @cached_property
    def _order(self) -> "_Order":
        return _Order(self.sources, self.start, self.end)


async def _arrivals(name: str, fresh: Mapping[str, Any], earlier: Mapping[str, list[Any]]) -> dict[str, Any]:
    arrivals = dict(fresh)
    for source, sent in earlier.items():
        values = [*sent, fresh[source]] if source in fresh else sent
        arrivals[source] = values[0] if len(values) == 1 else _merged(name, source, [await value_of(v) for v in values])
    return arrivals


def _merged(name: str, source: str, values: list[Any]) -> Any:
    try:
        return merge(values)
    except DefinitionError as error:
        raise DefinitionError(
            f"{source!r} sent {len(values)} values to {name!r}, which waited for the loop to end, and they do not "
            f'merge. Send lists, or send only from the last pass, or compile with mode="pregel" to run {name!r} for '
            "each value."
        ) from error


class _Order:
    """A graph's places, each with a `number`, and with the set of those `upstream` of it as the bits of an int."""

    def __init__(self, sources: Mapping[str, Collection[str]], start: str, end: str) -> None:
        self._latches: dict[str, set[str]] = {}
        before: dict[_Place, set[_Place]] = defaultdict(set)
        # With an edge from its end to its start, the whole graph is one more loop.
        for earlier, later in self._links({**sources, start: [end]}, _depth_first(sources, start, end)):
            before[later].add(earlier)
        self.number = {place: number for number, place in enumerate(TopologicalSorter(before).static_order())}
        self.upstream = dict.fromkeys(self.number, 0)
        for place in self.number:
            for earlier in before[place]:
                self.upstream[place] |= self.upstream[earlier] | 1 << self.number[earlier]

    def place(self, name: str, *senders: str) -> _Place:
        return name, name in self._latches and not self._latches[name].isdisjoint(senders)

    def _links(
        self, sources: Mapping[str, Collection[str]], subtrees: Mapping[str, range]
    ) -> Iterator[tuple[_Place, _Place]]:
        """Each edge as a link between places. Loops are found innermost first, and each then acts as one node."""
        enclosing: dict[str, str] = {}
        entries: dict[str, list[tuple[str, _Place]]] = {}
        for header, subtree in subtrees.items():
            latches = {source for source in sources[header] if subtrees[source][-1] in subtree}
            entries[header] = [(source, (header, False)) for source in sources[header] if source not in latches]
            body, edges = set(), [(latch, (header, True)) for latch in latches]
            for source, target in edges:
                if subtrees[source][-1] not in subtree:
                    # A way into the middle of the loop. It is linked with the loop around this one.
                    entries[header].append((source, target))
                    continue
                part = _outermost(source, enclosing)
                yield (part, part in self._latches), target
                if part != header and part not in body:
                    body.add(part)
                    edges += entries.pop(part)
            enclosing |= dict.fromkeys(body, header)
            if latches:
                self._latches[header] = latches


def _outermost(name: str, enclosing: dict[str, str]) -> str:
    path = []
    while name in enclosing:
        path.append(name)
        name = enclosing[name]
    enclosing |= dict.fromkeys(path, name)
    return name


def _depth_first(sources: Mapping[str, Collection[str]], start: str, end: str) -> dict[str, range]:
    """The nodes in postorder, each with the positions of its subtree, of which its own is the last.

    The target farthest from the end is followed first, so a loop with two ways in begins at the earlier one.
    """
    targets: dict[str, list[str]] = {end: []}
    nearest_first = [end]
    for name in nearest_first:
        for source in sorted(sources.get(name, ())):
            if source not in targets:
                nearest_first.append(source)
            targets.setdefault(source, []).append(name)
    subtrees: dict[str, range] = {}
    path, first = [start], {start: 0}
    while path:
        if not targets[name := path[-1]]:
            subtrees[path.pop()] = range(first[name], len(subtrees) + 1)
        elif (target := targets[name].pop()) not in first:
            first[target] = len(subtrees)
            path.append(target)
    return subtrees
