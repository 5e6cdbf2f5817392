"""A graph that is ready to run, and its breakpoints."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import ValidationError

from greenroom.compose.run.edges import Edge, Inlet, fits_at_run_time, type_name
from greenroom.compose.run.nodes import GraphNode, recorded_input
from greenroom.compose.run.scheduler import START, Arrivals, Plan, Schedule
from greenroom.compose.run.state import GraphState, StateSchema
from greenroom.compose.runnable import In, Out, Runnable
from greenroom.core.codec import PLAIN, InputCodec, explain
from greenroom.core.frame import Frame
from greenroom.core.placement import AnswerCheck, Definition
from greenroom.core.scope import StreamEnds
from greenroom.core.steps.interrupts import asked
from greenroom.core.steps.step import Step
from greenroom.core.streams.pipes import StreamRestarted, value_of
from greenroom.schema.errors import DefinitionError, InvalidInput

_KEY = "breakpoint"


@dataclass(eq=False, repr=False)
class CompiledGraph(Runnable[In, Out]):
    """A graph that has been checked, and can run."""

    kind = "graph"
    takes_stream = gives_stream = lends_state = True
    name: str
    description: str
    plan: Plan
    nodes: Mapping[str, GraphNode]
    edges: Sequence[Edge]
    _end: Inlet
    state: StateSchema | None

    def __post_init__(self) -> None:
        super().__init__(self.name, self.description)
        self.request_codec, self.reply_codec = InputCodec(self.nodes[START].inlet.codec.annotation), self._end.codec

    def parts(self) -> Iterable[Definition]:
        return [node.runnable for node in self.nodes.values() if node.runnable]

    def answer_checks(self) -> Iterable[AnswerCheck]:
        if self.state:
            yield AnswerCheck("breakpoint", self.state.kind.__name__, self.state.edit_schema, self.state.parse)

    def prepare(self) -> None:
        for part in self.parts():
            if isinstance(part, Runnable) and not part.has_own_actor:
                part.prepare()

    def accept(self, input: Any) -> In:
        """As on edges, only the outermost type is checked. Data, such as a dict for a model, is made into that type."""
        if fits_at_run_time(input, self.request_codec.annotation):
            return super().accept(input)
        try:
            return self.request_codec.adapter.validate_python(input)
        except (ValidationError, DefinitionError) as error:
            detail = f": {explain(error)}" if isinstance(error, ValidationError) else "."
            wanted = type_name(self.request_codec.annotation)
            raise InvalidInput(f"{self.name!r} takes {wanted}, not this {type(input).__name__}{detail}") from None

    def shares(self, outer: StateSchema) -> bool:
        return self.state is None or self.state.kind is outer.kind

    async def serve(self, request: In, frame: Frame) -> Out:
        state = GraphState.within(self.state, frame)
        if self.plan.mode == "dag":
            state.replay_in_journal_order(frame)
        schedule = Schedule(self.plan, replace(frame, state=state), state)
        output: Out = await schedule.run(request, partial(self._finish, frame.scope.streams))
        return output

    async def _finish(self, streams: StreamEnds, arrivals: Arrivals) -> Any:
        if (outlet := streams.outlet) and (outflow := self._end.stream(arrivals)):
            try:
                async for chunk in outflow.read():
                    await outlet.send(chunk)
            except StreamRestarted:
                outlet.void()
            finally:
                await outflow.close()
        if streams.keeps_chunks:
            streams.chunks = await recorded_input(self._end, arrivals)
        return await self._end.value(arrivals)


@dataclass(frozen=True, slots=True)
class Breakpoints:
    """The nodes before and after which a graph pauses."""

    before: Collection[str]
    after: Collection[str]

    async def __call__(self, starting: Mapping[str, Arrivals], sent: Mapping[str, Arrivals], frame: Frame) -> None:
        """Pause once for all the breakpoints between the nodes that have just `sent` values and those `starting`."""
        before = sorted(name for name in starting if name in self.before)
        after = sorted({source for arrivals in sent.values() for source in arrivals if source in self.after})
        if not (before or after or asked(frame, _KEY)):
            return
        for arrivals in (*starting.values(), *sent.values()):
            for arrived in arrivals.values():
                await value_of(arrived)
        state: GraphState = frame.state
        edit, _ = state.ask_for_edit(frame, _KEY, before, after)

        async def record(inside: Frame) -> None:
            inside.scope.outcome.done.state = state.override(edit)

        if edit and (place := frame.at(_KEY)).address not in state.applied:
            state.stage(_KEY, (await Step(place, "decision", PLAIN, record).run()).done.state, place)
            state.commit(_KEY)
            state.applied.add(place.address)
            state.mid_round = True
