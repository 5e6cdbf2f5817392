"""Finding parallel paths that meet in different rounds, where Pregel would fire a node twice or end without one."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from greenroom.compose.run.edges import Edge
from greenroom.schema.errors import DefinitionError

# By node, what follows it at once: a list for each edge, and one for each branch with the targets to pick from.
_Ways = dict[str, list[list[str]]]


class _Arrival(NamedTuple):
    # Which way out of the split, or the node where such ways have since met.
    path: int | str
    round: int


def require_even_paths(edges: Sequence[Edge], branches: Sequence[Sequence[Edge]]) -> None:
    plain = [[edge] for edge in edges]
    # A loop has no one length, so in a graph with loops only the paths of plain edges are measured.
    for groups in [*plain, *branches], plain:
        with suppress(CycleError):
            _check(groups)
            return


def _check(groups: Sequence[Sequence[Edge]]) -> None:
    ways: _Ways = defaultdict(list)
    sorter = TopologicalSorter[str]()
    for group in groups:
        ways[group[0].source].append([edge.target for edge in group])
        for edge in group:
            sorter.add(edge.target, edge.source)
    order = list(sorter.static_order())
    for position, split in enumerate(order):
        if len(ways[split]) > 1 and (join := _uneven_join(split, order[position + 1 :], ways)):
            raise DefinitionError(
                f"The paths from {split!r} reach {join!r} in different rounds, so it would not get them together. "
                'Write compile(mode="dag") to wait for all of them, or mode="pregel" to go on with each as it comes.'
            )


def _uneven_join(split: str, later: Sequence[str], ways: _Ways) -> str | None:
    waiting: dict[str, set[_Arrival]] = defaultdict(set)
    for path, targets in enumerate(ways[split]):
        for target in targets:
            waiting[target].add(_Arrival(path, 1))
    for node in later:
        if not (arrivals := waiting.pop(node, None)):
            continue
        rounds = {each.round for each in arrivals}
        if len({each.path for each in arrivals}) > 1:
            if len(rounds) > 1:
                return node
            arrivals = {_Arrival(node, *rounds)}
        if not waiting:
            # All is on one path again, and what splits later is checked from there.
            return None
        for targets in ways[node]:
            for target in targets:
                waiting[target] |= {_Arrival(each.path, each.round + 1) for each in arrivals}
    return None
