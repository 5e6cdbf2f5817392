"""A graph that is ready to run."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from greenroom.compose.run.edge_types import fits_at_run_time, type_name
from greenroom.compose.run.edges import Edge, Inlet
from greenroom.compose.run.nodes import GraphNode, recorded_input
from greenroom.compose.run.plan import START, Arrivals, Plan
from greenroom.compose.run.scheduler import Schedule
from greenroom.compose.run.state import GraphState
from greenroom.compose.run.state_view import StateSchema
from greenroom.compose.runnable import Runnable
from greenroom.core.codec import InputCodec, explain
from greenroom.core.frame import Frame, StreamEnds
from greenroom.core.placement import AnswerCheck, Definition
from greenroom.core.streams import StreamRestarted
from greenroom.schema.errors import DefinitionError, InvalidInput

In = TypeVar("In")
Out = TypeVar("Out")


class CompiledGraph(Runnable[In, Out]):
    """A graph that has been checked, and can run."""

    kind = "graph"
    takes_stream = gives_stream = lends_state = True

    def __init__(
        self,
        name: str,
        description: str,
        plan: Plan,
        nodes: Mapping[str, GraphNode],
        edges: Sequence[Edge],
        end: Inlet,
        state: StateSchema | None,
    ) -> None:
        super().__init__(name, description)
        self.plan, self.nodes, self.edges, self.state, self._end = plan, nodes, edges, state, end
        self.request_codec, self.reply_codec = InputCodec(nodes[START].inlet.codec.annotation), end.codec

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
        schedule = Schedule(self.plan, frame._replace(state=state), state)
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
