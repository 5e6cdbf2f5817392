"""The one scheduler. Agents, graphs and everything built from them are Plans that it runs."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from greenroom.compose.run.joins import Held, Joins
from greenroom.core.addresses import name_of, segment
from greenroom.core.codec import PLAIN, Coder, pack, unpack
from greenroom.core.frame import Frame
from greenroom.core.futures import cancel_and_wait, error_of
from greenroom.core.journal.inbox import SafePoint
from greenroom.core.journal.protocol import KeptSnapshot
from greenroom.core.journal.records import Snapshot
from greenroom.core.signals import Halt, Paused, most_urgent
from greenroom.core.steps.parallel import Siblings, together
from greenroom.core.streams import Pipe
from greenroom.schema.errors import DefinitionError, Failure, LimitReached

START, END = "START", "END"
Mode = Literal["pregel", "dag"]
# What has come for a node, by the name of the node that it came from: values, or Pipes.
Arrivals = dict[str, Any]
T = TypeVar("T")
SNAPSHOT_ROUNDS = 50
# A large snapshot is taken more rarely, which keeps its cost per round flat.
SNAPSHOT_BYTES_PER_ROUND = 2048
# From this size on, a state that pauses also stays on its worker, which saves rebuilding it for each answer.
KEPT_SNAPSHOT_BYTES = 8 << 10


class State(Protocol):
    """What an invocation carries from round to round."""

    def dump(self) -> Any:
        """None if this state cannot be put in a snapshot."""

    def restore(self, data: Any, frame: Frame) -> None: ...

    def commit(self, node: str) -> None:
        """Apply the changes that a finished node made."""


@runtime_checkable
class Keepable(Protocol):
    """A State that can also be put by as objects."""

    def put_by(self) -> Any: ...

    def take_back(self, kept: Any) -> None: ...


class Node(ABC):
    """One place in a plan. Its methods are replayed, so they keep effects and decisions in steps."""

    output_codec: Coder[Any] = PLAIN
    safe_point: SafePoint | None = None

    def streams_in(self, frame: Frame) -> bool:
        """Whether it hands its output on as a Pipe, before it has finished."""
        return False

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

    def __init__(self, plan: Plan, outputs: Mapping[str, Any]) -> None:
        self._plan, self._outputs = plan, outputs
        self._order = TopologicalSorter[str]()
        for name, triggers in plan.triggers.items():
            self._order.add(name, *triggers, *plan.sources.get(name, ()))
        self._order.prepare()
        self._order.get_ready()
        self._sent: dict[str, Arrivals] = {}
        self._picks: dict[str, set[str]] = {}
        self.at_end: Arrivals | None = None

    def finish(self, name: str, routed: Mapping[str, Any]) -> dict[str, Arrivals]:
        """Take in a node's end, and return the nodes that it makes ready."""
        self._picks[name], ready = set(routed), dict[str, Arrivals]()
        for target, value in routed.items():
            self._sent.setdefault(target, {})[name] = value
        self._order.done(name)
        while free := self._order.get_ready():
            self._order.done(*(each for each in free if each not in self._sent))
            ready |= {each: self._data_for(each) | self._sent[each] for each in free if each in self._sent}
        self.at_end = ready.pop(END, self.at_end)
        return ready

    def _data_for(self, name: str) -> Arrivals:
        sources = sorted(self._plan.sources.get(name, ()))
        return {source: self._outputs[source] for source in sources if source in self._outputs}

    def dead_ends(self) -> list[str]:
        """The nodes that had a way to END, and did not pick it."""
        leading = reachable(END, self._plan.triggers)
        return sorted(name for name, picks in self._picks.items() if name in leading and not picks & leading)


def reachable(origin: str, links: Mapping[str, Collection[str]]) -> set[str]:
    found, queue = {origin}, [origin]
    for name in queue:
        queue += (new := set(links.get(name, ())) - found)
        found |= new
    return found


class Schedule:
    """One invocation of a plan."""

    def __init__(self, plan: Plan, frame: Frame, state: State) -> None:
        self._plan, self._frame, self._state, self._round = plan, frame, state, 0
        self._visits: Counter[str] = Counter()
        self._held: Held = {}
        self._pipes = frame.scope.streams.pipes
        self._snapshot_paid_off = self._snapshot_bytes = 0

    async def run(self, value: Any, finish: Callable[[Arrivals], Awaitable[T]]) -> T:
        """Run until something arrives at END, and give that to `finish` while its streams still flow."""
        prefix, records = len(self._frame.address) + 1, self._frame.scope.records.latest.values()
        self._require_nodes([name_of(each.address[prefix:].partition("/")[0]) for each in records if each.round])
        try:
            result = await finish(await (self._rounds(value) if self._plan.mode == "pregel" else self._flow(value)))
        except (Exception, Paused, Halt) as error:
            raise most_urgent(self._frame.address, [*await self._drain(), error]) from error.__cause__
        else:
            if raised := await self._drain():
                raise most_urgent(self._frame.address, raised)
            return result
        finally:
            for pipe in self._pipes:
                await pipe.aclose()
            self._pipes.clear()

    async def _rounds(self, value: Any) -> Arrivals:
        """Pregel: each round fires every node that something arrived at in the last, unless `joins` holds it back."""
        joins, names = self._plan.joins, [START]
        if snapshot := self._frame.scope.records.snapshot:
            frontier = self._restore(snapshot)
        else:
            frontier, self._round = await self._spread({START: value}), 1
        while True:
            ready = frontier
            if joins and (self._held or len(frontier) > 1):
                ready = await joins.ready(frontier, self._held, self._ran_in_this_round)
            if END in ready:
                return ready[END]
            if not ready:
                raise self._dead_end("ran out of work before END", names)
            if self._plan.max_rounds is not None and self._round > self._plan.max_rounds:
                raise LimitReached(
                    f"{self._frame.address} took {self._plan.max_rounds} steps (max_steps) without ending."
                )
            if self._round >= self._snapshot_paid_off + SNAPSHOT_ROUNDS:
                self._snapshot(frontier)
            names = sorted(ready)
            try:
                await self._admit(ready, frontier)
                outputs = await together(self._frame, [partial(self._fire, name, ready[name]) for name in names])
            except Paused:
                if self._round >= self._snapshot_paid_off:
                    self._snapshot(frontier)
                if self._snapshot_bytes >= KEPT_SNAPSHOT_BYTES and isinstance(self._state, Keepable):
                    await self._keep(frontier, self._state)
                raise
            for name in names:
                self._state.commit(name)
            if joins and ready is not frontier:
                joins.hold(frontier, self._held, ready)
            frontier = await self._spread(dict(zip(names, outputs, strict=True)))
            for name in names:
                self._visits[name] += 1
            self._round += 1

    def _ran_in_this_round(self, name: str) -> bool:
        record = self._at(name).latest
        return record is not None and record.round == self._round

    def _dead_end(self, what: str, names: Sequence[str]) -> DefinitionError:
        after = " and after ".join(map(repr, names))
        return DefinitionError(f"{self._frame.address} {what}: the branch after {after} picked no way there.")

    async def _spread(self, outputs: Mapping[str, Any]) -> dict[str, Arrivals]:
        frontier: dict[str, Arrivals] = {}
        for name, output in outputs.items():
            for target, value in (await self._plan.nodes[name].route(output, self._at(name))).items():
                frontier.setdefault(target, {})[name] = value
        return frontier

    async def _flow(self, value: Any) -> Arrivals:
        """DAG: each node fires once, as soon as all before it have finished or been skipped."""
        outputs, self._round = {START: value}, 1
        progress, siblings = DagProgress(self._plan, outputs), Siblings(self._frame)
        running: dict[asyncio.Task[Mapping[str, Any]], str] = {}
        raised: list[BaseException] = []

        async def visit(name: str, arrivals: Arrivals) -> Mapping[str, Any]:
            if name not in outputs:
                await self._admit({name: arrivals}, {name: arrivals})
                outputs[name] = await self._fire(name, arrivals)
                self._state.commit(name)
            return await self._plan.nodes[name].route(outputs[name], self._at(name))

        ready = progress.finish(START, await visit(START, {}))
        try:
            while ready or running:
                if all(isinstance(each, Paused) for each in raised):
                    running |= {siblings.start(partial(visit, *item)): item[0] for item in ready.items()}
                ready = {}
                done = (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0] if running else set()
                for task in [each for each in running if each in done]:
                    name = running.pop(task)
                    if error := error_of(task):
                        raised.append(error)
                    else:
                        ready |= progress.finish(name, task.result())
        finally:
            await cancel_and_wait(running)
        if raised:
            raise most_urgent(self._frame.address, raised)
        if progress.at_end is None:
            raise self._dead_end("skipped END", progress.dead_ends())
        return progress.at_end

    async def _admit(self, nodes: Mapping[str, Arrivals], sent: Mapping[str, Arrivals]) -> None:
        """The safe point before nodes start. Only new work is held back: a replay runs on to where the run stands."""
        journal = self._frame.env.journal
        pausing = journal.pausing and not self._frame.must_finish
        if (journal.cancel_mode or pausing) and not any(map(self._has_begun, nodes)):
            points = [self._plan.nodes[name].safe_point for name in nodes]
            if journal.cancel_mode and journal.cancel_mode in ("safe_point", *points):
                raise Halt(Failure.cancelled("The run was cancelled."))
            if pausing:
                raise Paused(self._frame.address, ())
        if self._plan.gate:
            await self._plan.gate(nodes, sent, self._at(min(nodes)))

    def _has_begun(self, name: str) -> bool:
        address = self._at(name).address
        return any(each == address or each.startswith(f"{address}/") for each in self._frame.scope.records.latest)

    async def _fire(self, name: str, arrivals: Arrivals) -> Any:
        node, frame = self._plan.nodes[name], self._at(name)
        if not node.streams_in(frame):
            return await node.run(arrivals, frame, None)
        self._pipes.append(pipe := Pipe(partial(node.run, arrivals, frame)))
        if not await pipe.flowing() and error_of(pipe.task):
            self._pipes.remove(pipe)
            await pipe.value()
        return pipe

    def _at(self, name: str) -> Frame:
        return self._frame.at(segment(name, self._visits[name] + 1), self._round)

    async def _drain(self) -> list[BaseException]:
        """Let the producers finish, so that each is on record."""
        if self._pipes:
            await asyncio.gather(*(pipe.value() for pipe in self._pipes), return_exceptions=True)
        return [error for pipe in self._pipes if (error := error_of(pipe.task))]

    def _snapshot(self, frontier: Mapping[str, Arrivals]) -> None:
        journal, scope = self._frame.env.journal, self._frame.scope
        self._pipes[:] = [pipe for pipe in self._pipes if not pipe.task.done() or error_of(pipe.task)]
        if not journal.durable:
            self._note_snapshot(self._round, 0)
            return
        held = [(name, source, sent) for name, by in self._held.items() for source, sent in by.items()]
        groups = [*(arrivals.values() for arrivals in frontier.values()), *(sent for _, _, sent in held)]
        flowing = self._pipes or any(isinstance(value, Pipe) for values in groups for value in values)
        if self._round == 1 or flowing or (state := self._state.dump()) is None:
            return
        joining = [[name, by, [*map(self._plan.nodes[by].output_codec.dump, sent)]] for name, by, sent in held]
        waiting = {
            name: {source: self._plan.nodes[source].output_codec.dump(value) for source, value in arrivals.items()}
            for name, arrivals in frontier.items()
        }
        body = pack({"frontier": waiting, "held": joining, "visits": dict(self._visits), "state": state}, limit=None)
        journal.save(Snapshot(scope.key, self._round, body))
        self._note_snapshot(self._round, len(body))

    def _note_snapshot(self, round: int, size: int) -> None:
        self._snapshot_paid_off, self._snapshot_bytes = round + size // SNAPSHOT_BYTES_PER_ROUND, size

    async def _keep(self, frontier: Mapping[str, Arrivals], state: Keepable) -> None:
        scope = self._frame.scope
        parts = frontier, self._held, self._visits, self._snapshot_paid_off, scope.last_request, state.put_by()
        await self._frame.env.journal.keep(KeptSnapshot(scope.key, self._round, b"", parts, self._snapshot_bytes))

    def _restore(self, snapshot: Snapshot) -> dict[str, Arrivals]:
        frame, self._round = self._frame, snapshot.round
        if isinstance(snapshot, KeptSnapshot) and isinstance(self._state, Keepable):
            frontier, self._held, self._visits, self._snapshot_paid_off, frame.scope.last_request, kept = snapshot.parts
            self._snapshot_bytes = snapshot.size
            self._state.take_back(kept)
            return dict(frontier)
        saved = unpack(snapshot.body)
        held = saved.get("held", ())
        self._require_nodes([*saved["visits"], *saved["frontier"], *(name for name, _, _ in held)])
        if held and not self._plan.joins:
            raise frame.misfit("the run has nodes that wait at a join, and the graph now has a mode")
        for name, source, sent in held:
            codec = self._plan.nodes[source].output_codec
            self._held.setdefault(name, {})[source] = [frame.rebuild(codec, data) for data in sent]
        self._visits = Counter(saved["visits"])
        self._state.restore(saved["state"], frame)
        self._note_snapshot(snapshot.round, len(snapshot.body))
        return {
            name: {source: frame.rebuild(self._plan.nodes[source].output_codec, data) for source, data in sent.items()}
            for name, sent in saved["frontier"].items()
        }

    def _require_nodes(self, names: Sequence[str]) -> None:
        """Under another name, a recorded node would run again."""
        if unknown := set(names) - self._plan.nodes.keys() - {END}:
            raise self._frame.misfit(f"the run has reached the node {min(unknown)!r}, which no longer exists")
