"""What the scheduler runs: nodes, and the order between them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from greenroom.compose.run.joins import Joins
from greenroom.core.codec import PLAIN, Coder
from greenroom.core.frame import Frame
from greenroom.core.journal.inbox import SafePoint
from greenroom.core.streams import Pipe

START, END = "START", "END"
Mode = Literal["pregel", "dag"]
# What has come for a node, by the name of the node that it came from: values, or Pipes.
Arrivals = dict[str, Any]


class State(Protocol):
    """What an invocation carries from round to round."""

    def dump(self) -> Any:
        """None if this state cannot be put in a snapshot."""

    def restore(self, data: Any, frame: Frame) -> None: ...

    def commit(self, node: str) -> None:
        """Apply the changes that a finished node made."""


class Node(ABC):
    """One place in a plan. Its methods are replayed, so they keep effects and decisions in steps."""

    output_codec: Coder[Any] = PLAIN
    safe_point: SafePoint | None = None
    # Whether it can hand its output on as a Pipe, before it has finished.
    streams = False

    def streams_in(self, frame: Frame) -> bool:
        """Whether it does so here, given that it can."""
        return True

    @abstractmethod
    async def run(self, arrivals: Arrivals, frame: Frame, outlet: Pipe | None) -> Any: ...

    @abstractmethod
    async def route(self, output: Any, frame: Frame) -> Mapping[str, Any]:
        """The nodes that this one triggers, and what each of them receives."""


@dataclass(frozen=True, slots=True)
class Plan:
    """Nodes, and the order between them.

    `nodes[START]` only routes. In a DAG, a node waits for its `triggers` and its data-only `sources`.
    """

    nodes: Mapping[str, Node]
    mode: Mode = "pregel"
    max_rounds: int | None = None
    triggers: Mapping[str, Collection[str]] = field(default_factory=dict)
    sources: Mapping[str, Collection[str]] = field(default_factory=dict)
    gate: Callable[[Mapping[str, Arrivals], Mapping[str, Arrivals], Frame], Awaitable[None]] | None = None
    joins: Joins | None = None


class DagProgress:
    """Which of a DAG's nodes are ready, and which are skipped."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._awaited = {name: {*before, *plan.sources.get(name, ())} for name, before in plan.triggers.items()}
        self._followers: dict[str, list[str]] = {}
        for name, awaited in self._awaited.items():
            for before in awaited:
                self._followers.setdefault(before, []).append(name)
        self._arrivals: dict[str, Arrivals] = {name: {} for name in self._awaited}
        self._triggered: set[str] = set()
        self._picks: dict[str, set[str]] = {}
        self.at_end: Arrivals | None = None

    def finish(self, name: str, output: Any, routed: Mapping[str, Any]) -> dict[str, Arrivals]:
        """Take in a node's end, and return the nodes that it makes ready."""
        for follower in self._followers.get(name, ()):
            if follower in routed or name in self._plan.sources.get(follower, ()):
                self._arrivals[follower][name] = routed.get(follower, output)
        self._triggered.update(routed)
        self._picks[name] = set(routed)
        ready, settled = {}, [name]
        for before in settled:
            for follower in self._followers.get(before, ()):
                self._awaited[follower].discard(before)
                if self._awaited[follower]:
                    continue
                if follower not in self._triggered:
                    settled.append(follower)
                elif follower == END:
                    self.at_end = self._arrivals[END]
                else:
                    ready[follower] = self._arrivals[follower]
        return ready

    def dead_ends(self) -> list[str]:
        """The nodes that had a way to END, and did not pick it."""
        leading, queue = {END}, [END]
        for name in queue:
            queue += (found := set(self._plan.triggers.get(name, ())) - leading)
            leading |= found
        return sorted(name for name, picks in self._picks.items() if name in leading and not picks & leading)
