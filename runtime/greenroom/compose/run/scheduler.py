"""The one scheduler. Agents, graphs and everything built from them are Plans that it runs."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from greenroom.compose.run.plan import END, START, Arrivals, DagProgress, Plan, State
from greenroom.core.addresses import name_of, segment
from greenroom.core.codec import pack, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Snapshot
from greenroom.core.signals import Halt, Paused, most_urgent
from greenroom.core.steps.parallel import Siblings, cancel_and_wait, error_of, together
from greenroom.core.streams.pipes import Pipe
from greenroom.schema.errors import DefinitionError, Failure, LimitReached

T = TypeVar("T")
SNAPSHOT_ROUNDS = 50
# A large snapshot is taken more rarely, which keeps its cost per round flat.
SNAPSHOT_BYTES_PER_ROUND = 2048


class Schedule:
    """One invocation of a plan. `frame.state` is its State."""

    def __init__(self, plan: Plan, frame: Frame) -> None:
        self._plan, self._frame = plan, frame
        self._state: State = frame.state
        self._visits: Counter[str] = Counter()
        self._pipes = frame.scope.pipes
        self._snapshot_paid_off = 0

    async def run(self, value: Any, finish: Callable[[Arrivals], Awaitable[T]], *, alone: bool = True) -> T:
        """Run until something arrives at END, and give that to `finish` while its streams still flow.

        Unless it is `alone` in its scope, records that belong to no node are expected.
        """
        if alone:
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
        """Pregel: each round fires every node that something arrived at in the last."""
        scope = self._frame.scope
        if scope.snapshot:
            frontier = self._restore(scope.snapshot)
        else:
            frontier, scope.round = await self._spread({START: value}), 1
        while END not in frontier:
            if not frontier:
                raise DefinitionError(f"{self._frame.address} ran out of work before END: a branch picked no node.")
            if self._plan.max_rounds is not None and scope.round > self._plan.max_rounds:
                raise LimitReached(
                    f"{self._frame.address} took {self._plan.max_rounds} steps (max_steps) without ending."
                )
            if scope.round >= self._snapshot_paid_off + SNAPSHOT_ROUNDS:
                self._snapshot(frontier)
            names = sorted(frontier)
            try:
                await self._admit(frontier)
                outputs = await together(self._frame, [partial(self._fire, name, frontier[name]) for name in names])
            except Paused:
                if scope.round >= self._snapshot_paid_off:
                    self._snapshot(frontier)
                raise
            for name in names:
                self._state.commit(name)
            frontier = await self._spread(dict(zip(names, outputs, strict=True)))
            self._visits.update(names)
            scope.round += 1
        return frontier[END]

    async def _spread(self, outputs: Mapping[str, Any]) -> dict[str, Arrivals]:
        frontier: dict[str, Arrivals] = {}
        for name, output in outputs.items():
            for target, value in (await self._plan.nodes[name].route(output, self._at(name))).items():
                frontier.setdefault(target, {})[name] = value
        return frontier

    async def _flow(self, value: Any) -> Arrivals:
        """DAG: each node fires once, as soon as all before it have finished or been skipped."""
        progress, siblings = DagProgress(self._plan), Siblings(self._frame)
        self._frame.scope.round = 1
        running: dict[asyncio.Task[tuple[Any, Mapping[str, Any]]], str] = {}
        raised: list[BaseException] = []

        async def visit(name: str, arrivals: Arrivals) -> tuple[Any, Mapping[str, Any]]:
            if name not in outputs:
                await self._admit({name: arrivals})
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
            raise DefinitionError(f"{self._frame.address} skipped END: no branch picked a way there.")
        return progress.at_end

    async def _admit(self, nodes: Mapping[str, Arrivals]) -> None:
        """The safe point before nodes start. Only new work is held back: a replay runs on to where the run stands."""
        journal = self._frame.env.journal
        if journal and (journal.cancel_mode or journal.pausing) and not any(map(self._has_begun, nodes)):
            points = [self._plan.nodes[name].safe_point for name in nodes]
            if journal.cancel_mode and journal.cancel_mode in ("safe_point", *points):
                raise Halt(Failure.cancelled("The run was cancelled."))
            if journal.pausing:
                raise Paused(self._frame.address, ())
        if self._plan.gate:
            await self._plan.gate(nodes, self._at(min(nodes)))

    def _has_begun(self, name: str) -> bool:
        address = self._at(name).address
        return any(each == address or each.startswith(f"{address}/") for each in self._frame.scope.latest)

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
        return self._frame.at(segment(name, self._visits[name] + 1))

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
        if journal is None or scope.round == 1 or flowing or (state := self._state.dump()) is None:
            return
        waiting = {
            name: {source: self._plan.nodes[source].output_codec.dump(value) for source, value in arrivals.items()}
            for name, arrivals in frontier.items()
        }
        body = pack({"frontier": waiting, "visits": dict(self._visits), "state": state}, limit=None)
        journal.save(Snapshot(scope.key, scope.round, body))
        self._snapshot_paid_off = scope.round + len(body) // SNAPSHOT_BYTES_PER_ROUND

    def _restore(self, snapshot: Snapshot) -> dict[str, Arrivals]:
        saved, frame = unpack(snapshot.body), self._frame
        self._require_nodes([*saved["visits"], *saved["frontier"]])
        self._visits = Counter(saved["visits"])
        self._state.restore(saved["state"], frame)
        frame.scope.round = snapshot.round
        self._snapshot_paid_off = snapshot.round + len(snapshot.body) // SNAPSHOT_BYTES_PER_ROUND
        return {
            name: {source: frame.rebuild(self._plan.nodes[source].output_codec, data) for source, data in sent.items()}
            for name, sent in saved["frontier"].items()
        }

    def _require_known_nodes(self) -> None:
        """Under another name, a recorded node would run again."""
        prefix = len(self._frame.address) + 1
        records = self._frame.scope.latest.values()
        self._require_nodes([name_of(each.address[prefix:].partition("/")[0]) for each in records if each.round])

    def _require_nodes(self, names: Sequence[str]) -> None:
        if unknown := set(names) - self._plan.nodes.keys():
            raise self._frame.misfit(f"the run has reached the node {min(unknown)!r}, which no longer exists")
