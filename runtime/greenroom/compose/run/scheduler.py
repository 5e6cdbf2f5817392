"""The one scheduler. Agents, graphs and everything built from them are Plans that it runs."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from greenroom.compose.run.joins import Held
from greenroom.compose.run.plan import END, START, Arrivals, DagProgress, Plan, State
from greenroom.core.addresses import name_of, segment
from greenroom.core.codec import pack, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Snapshot
from greenroom.core.signals import Halt, Paused, cancel_and_wait, error_of, most_urgent
from greenroom.core.steps.parallel import Siblings, together
from greenroom.core.streams import Pipe
from greenroom.schema.errors import DefinitionError, Failure, LimitReached

T = TypeVar("T")
SNAPSHOT_ROUNDS = 50
# A large snapshot is taken more rarely, which keeps its cost per round flat.
SNAPSHOT_BYTES_PER_ROUND = 2048


class Schedule:
    """One invocation of a plan."""

    def __init__(self, plan: Plan, frame: Frame, state: State) -> None:
        self._plan, self._frame, self._state, self._round = plan, frame, state, 0
        self._visits: Counter[str] = Counter()
        self._held: Held = {}
        self._pipes = frame.scope.streams.pipes
        self._snapshot_paid_off = 0

    async def run(self, value: Any, finish: Callable[[Arrivals], Awaitable[T]]) -> T:
        """Run until something arrives at END, and give that to `finish` while its streams still flow."""
        self._require_known_nodes()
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
                await pipe.close()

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
                raise
            for name in names:
                self._state.commit(name)
            if joins and ready is not frontier:
                joins.hold(frontier, self._held, ready)
            frontier = await self._spread(dict(zip(names, outputs, strict=True)))
            self._visits.update(names)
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
        progress, siblings = DagProgress(self._plan), Siblings(self._frame)
        self._round = 1
        running: dict[asyncio.Task[tuple[Any, Mapping[str, Any]]], str] = {}
        raised: list[BaseException] = []

        async def visit(name: str, arrivals: Arrivals) -> tuple[Any, Mapping[str, Any]]:
            if name not in outputs:
                await self._admit({name: arrivals}, {name: arrivals})
                outputs[name] = await self._fire(name, arrivals)
                self._state.commit(name)
            return outputs[name], await self._plan.nodes[name].route(outputs[name], self._at(name))

        outputs = {START: value}
        ready = progress.finish(START, *await visit(START, {}))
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
                        ready |= progress.finish(name, *task.result())
        finally:
            await cancel_and_wait(list(running))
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
        if not (node.streams and node.streams_in(frame)):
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
        flowing = self._pipes or any(
            isinstance(each, Pipe) for arrivals in frontier.values() for each in arrivals.values()
        )
        held = [(name, source, sent) for name, by in self._held.items() for source, sent in by.items()]
        flowing = flowing or any(isinstance(each, Pipe) for _, _, sent in held for each in sent)
        if not journal.durable or self._round == 1 or flowing or (state := self._state.dump()) is None:
            return
        joining = [[name, by, [*map(self._plan.nodes[by].output_codec.dump, sent)]] for name, by, sent in held]
        waiting = {
            name: {source: self._plan.nodes[source].output_codec.dump(value) for source, value in arrivals.items()}
            for name, arrivals in frontier.items()
        }
        body = pack({"frontier": waiting, "held": joining, "visits": dict(self._visits), "state": state}, limit=None)
        journal.save(Snapshot(scope.key, self._round, body))
        self._snapshot_paid_off = self._round + len(body) // SNAPSHOT_BYTES_PER_ROUND

    def _restore(self, snapshot: Snapshot) -> dict[str, Arrivals]:
        saved, frame = unpack(snapshot.body), self._frame
        held = saved.get("held", ())
        self._require_nodes([*saved["visits"], *saved["frontier"], *(name for name, _, _ in held)])
        if held and not self._plan.joins:
            raise frame.misfit("the run has nodes that wait at a join, and the graph now has a mode")
        for name, source, sent in held:
            codec = self._plan.nodes[source].output_codec
            self._held.setdefault(name, {})[source] = [frame.rebuild(codec, data) for data in sent]
        self._visits = Counter(saved["visits"])
        self._state.restore(saved["state"], frame)
        self._round = snapshot.round
        self._snapshot_paid_off = snapshot.round + len(snapshot.body) // SNAPSHOT_BYTES_PER_ROUND
        return {
            name: {source: frame.rebuild(self._plan.nodes[source].output_codec, data) for source, data in sent.items()}
            for name, sent in saved["frontier"].items()
        }

    def _require_known_nodes(self) -> None:
        """Under another name, a recorded node would run again."""
        prefix = len(self._frame.address) + 1
        records = self._frame.scope.records.latest.values()
        self._require_nodes([name_of(each.address[prefix:].partition("/")[0]) for each in records if each.round])

    def _require_nodes(self, names: Sequence[str]) -> None:
        if unknown := set(names) - self._plan.nodes.keys() - {END}:
            raise self._frame.misfit(f"the run has reached the node {min(unknown)!r}, which no longer exists")
