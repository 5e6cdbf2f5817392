"""The one scheduler. Agents, graphs and everything built from them are Plans that it runs."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from greenroom.core.addresses import segment
from greenroom.core.codec import PLAIN, Coder, pack, unpack
from greenroom.core.frame import Frame
from greenroom.core.records import Snapshot
from greenroom.core.siblings import together
from greenroom.core.signals import Paused

END = "END"
SNAPSHOT_ROUNDS = 50
# A large snapshot is taken more rarely, which keeps its cost per round flat.
SNAPSHOT_BYTES_PER_ROUND = 2048


class State(Protocol):
    def dump(self) -> Any: ...

    def restore(self, data: Any, frame: Frame) -> None: ...


@dataclass(frozen=True, slots=True)
class Node:
    """`run` is replayed, so it keeps its effects in steps. `route` names the nodes that get its output."""

    run: Callable[[Any, Frame], Awaitable[Any]]
    route: Callable[[Any], Sequence[str]]
    input_codec: Coder[Any] = PLAIN


@dataclass(frozen=True, slots=True)
class Plan:
    nodes: Mapping[str, Node]
    first: str


class Schedule:
    """One invocation of a plan, in lock-step rounds."""

    def __init__(self, plan: Plan, frame: Frame, state: State) -> None:
        self._plan, self._frame, self._state = plan, frame, state
        self._frontier: dict[str, Any] = {}
        self._visits: dict[str, int] = {}
        self._snapshot_paid_off = 0

    async def run(self, value: Any) -> Any:
        scope = self._frame.scope
        scope.round, self._frontier = 1, {self._plan.first: value}
        if scope.snapshot:
            self._restore(scope.snapshot)
        while END not in self._frontier:
            if scope.round >= self._snapshot_paid_off + SNAPSHOT_ROUNDS:
                self._snapshot()
            try:
                outputs = await together(self._frame, [partial(self._fire, name) for name in self._frontier])
            except Paused:
                if scope.round >= self._snapshot_paid_off:
                    self._snapshot()
                raise
            fired, self._frontier = self._frontier, {}
            for name, output in zip(fired, outputs, strict=True):
                self._visits[name] = self._visits.get(name, 0) + 1
                self._frontier |= dict.fromkeys(self._plan.nodes[name].route(output), output)
            scope.round += 1
        return self._frontier[END]

    def _fire(self, name: str) -> Awaitable[Any]:
        frame = self._frame.at(segment(name, self._visits.get(name, 0) + 1))
        frame.state = self._state
        return self._plan.nodes[name].run(self._frontier[name], frame)

    def _snapshot(self) -> None:
        journal, scope = self._frame.env.journal, self._frame.scope
        if journal is None or scope.round == 1:
            return
        frontier = {name: self._plan.nodes[name].input_codec.dump(value) for name, value in self._frontier.items()}
        body = pack({"frontier": frontier, "visits": self._visits, "state": self._state.dump()}, limit=None)
        journal.save(Snapshot(scope.key, scope.round, body))
        self._snapshot_paid_off = scope.round + len(body) // SNAPSHOT_BYTES_PER_ROUND

    def _restore(self, snapshot: Snapshot) -> None:
        saved = unpack(snapshot.body)
        if unknown := saved["frontier"].keys() - self._plan.nodes.keys():
            raise self._frame.misfit(f"the run stands at node {min(unknown)!r}, which no longer exists")
        self._frontier = {
            name: self._frame.rebuild(self._plan.nodes[name].input_codec, data)
            for name, data in saved["frontier"].items()
        }
        self._visits = saved["visits"]
        self._state.restore(saved["state"], self._frame)
        self._frame.scope.round = snapshot.round
        self._snapshot_paid_off = snapshot.round + len(snapshot.body) // SNAPSHOT_BYTES_PER_ROUND
