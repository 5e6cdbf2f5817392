"""A graph that is ready to run: its nodes, its branches and its breakpoints."""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ValidationError

from greenroom.compose.run.components import ONE_TRY, Function, RetryOptions
from greenroom.compose.run.edges import Edge, Inlet, fits_at_run_time, pass_on
from greenroom.compose.run.scheduler import START, Arrivals, Node, Plan, Schedule
from greenroom.compose.run.state import GraphState, StateSchema
from greenroom.compose.runnable import In, Out, Runnable
from greenroom.core.callbacks.handlers import Registered
from greenroom.core.codec import PLAIN, Codec, Coder, InputCodec, explain
from greenroom.core.frame import Frame, StreamEnds, Work
from greenroom.core.journal.records import Started
from greenroom.core.placement import AnswerCheck, Definition
from greenroom.core.steps.interrupts import asked
from greenroom.core.steps.step import Step, keeping_chunks, kept_chunks
from greenroom.core.streams import Pipe, StreamRestarted, value_of
from greenroom.schema.errors import DefinitionError, InvalidInput

_PICKS: Codec[list[str]] = Codec(list[str])
_BREAKPOINT = "breakpoint"


@dataclass(frozen=True, slots=True)
class Branch:
    """A function that picks among targets, and the way that its input is made."""

    choose: Function
    inlet: Inlet
    targets: tuple[str, ...]


@dataclass(eq=False)
class GraphNode(Node):
    """A node of a compiled graph. START is one too, with no `runnable`: it only routes."""

    name: str
    runnable: Runnable[Any, Any] | None
    inlet: Inlet
    output_codec: Coder[Any]
    tries: RetryOptions = ONE_TRY
    # Whether it gives chunks that anything reads, and whether a node or a branch does.
    streams: bool = False
    has_chunk_reader: bool = False
    targets: list[str] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    callbacks: Registered = ()

    def streams_in(self, frame: Frame) -> bool:
        """A subgraph may be changing the state that it shares, and the nodes after it must see that."""
        if self.streams and frame.state.schema and isinstance(self.runnable, CompiledGraph):
            return not frame.state.schema.is_shared_with(self.runnable.state)
        return self.streams

    async def run(self, arrivals: Arrivals, frame: Frame, outlet: Pipe | None) -> Any:
        runnable, state = self.runnable, frame.state
        assert runnable is not None
        if self.callbacks or not state.schema:
            frame = frame.seeing(state.schema and state, self.callbacks)
        # A crash could make chunks again differently, so nothing that must happen once starts on them.
        live = runnable.takes_stream and not (frame.env.journal.durable and runnable.effect == "once")
        inflow = self.inlet.stream(arrivals) if live else None
        try:
            request = inflow or await self._input(arrivals)
            if inflow:
                inflow.kept = partial(self.inlet.recorded, arrivals)
            elif runnable.takes_stream and len(chunks := await self.inlet.recorded(arrivals)) > 1:
                request = inflow = Pipe.of(chunks, request)
            step = runnable.step(frame, request, Started(sources=[*arrivals]), outlet)
            if self.streams and (self.has_chunk_reader or frame.scope.streams.keeps_chunks):
                step = keeping_chunks(step)
            if inflow:
                step = step._replace(work=partial(_after, inflow, step.work))
            if state.schema and runnable.gives_stream and (outlet or runnable.kind == "node"):
                complaint = "which a node that streams does in its post=."
                step = step._replace(work=partial(_reading, state, step.work, complaint))
            else:
                step = state.lend(step, runnable)
            output, done = await (self.tries.run(step) if inflow or self.tries is not ONE_TRY else step.run())
        finally:
            if inflow:
                await inflow.aclose()
        state.stage(self.name, done.state, frame)
        if done.chunks and not outlet:
            # A subgraph that shares the state gives its chunks only now that it has ended.
            output = outlet = Pipe.of(kept_chunks(step, done), output)
        if outlet:
            outlet.keep(kept_chunks(step, done))
        return output

    async def _input(self, arrivals: Arrivals) -> Any:
        value = await self.inlet.value(arrivals)
        # Along a link that carries nothing, a stream still has to be on record before what follows it.
        for arrived in arrivals.values():
            if isinstance(arrived, Pipe):
                await arrived.value()
        return value

    async def route(self, output: Any, frame: Frame) -> Mapping[str, Any]:
        routed = dict.fromkeys(self.targets, output)
        for number, branch in enumerate(self.branches, 1):
            picks, sent = await self._decide(branch, output, frame.at(f"branch#{number}"))
            routed = dict.fromkeys(picks, sent) | routed
        return routed

    async def _decide(self, branch: Branch, output: Any, frame: Frame) -> tuple[Sequence[str], Any]:
        """The picks, and what they receive."""
        arrivals = {self.name: output}
        if not (branch.choose.takes_stream and isinstance(output, Pipe)):
            request = await branch.inlet.value(arrivals)
            return await Step(frame, "decision", _PICKS, partial(_pick, branch, request)).perform(), output
        early: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()

        async def decide(passing: Pipe, inside: Frame) -> list[str]:
            """The picks count at once. They go on record after the stream, and before whatever they start."""
            inside.scope.streams.upstream = output.value
            with suppress(StreamRestarted):
                early.set_result(await _pick(branch, output, inside))
                await passing.value()
                if not output.is_void:
                    return early.result()
            picks = await _pick(branch, output, inside)
            if early.done() and picks != early.result():
                raise StreamRestarted("A stream began again and its branch now picks other nodes. Resume the run.")
            return picks

        async def decide_and_pass_on(onward: Pipe) -> Any:
            async with aclosing(Pipe(lambda _: _relay(output, onward))) as passing:
                picks = await Step(frame, "decision", _PICKS, partial(decide, passing)).perform()
                if not early.done():
                    early.set_result(picks)
                return await passing.value()

        frame.scope.streams.pipes.append(onward := Pipe(decide_and_pass_on))
        onward.kept = output.on_record
        await asyncio.wait([early, onward.task], return_when=asyncio.FIRST_COMPLETED)
        if not early.done():
            await onward.value()
        return early.result(), onward


async def _relay(source: Pipe, onward: Pipe) -> Any:
    await pass_on(source.read(), onward)
    return await source.value()


async def _after(inflow: Pipe, work: Work[Any], frame: Frame) -> Any:
    """A consumer's record, and any step that it takes, follows its producer's."""
    frame.scope.streams.upstream = inflow.value
    output = await work(frame)
    await value_of(inflow)
    return output


async def _reading(state: GraphState, work: Work[Any], complaint: str, frame: Frame) -> Any:
    output = await state.edited_by(work, frame)
    if frame.scope.outcome.done.state:
        raise DefinitionError(f"{frame.address} changed the state, {complaint}")
    return output


async def _pick(branch: Branch, request: Any, frame: Frame) -> list[str]:
    picked = await _reading(frame.state, partial(branch.choose.serve, request), "which only a node may do.", frame)
    picks = sorted(picked) if isinstance(picked, list | tuple | set) else [picked]
    if unknown := [each for each in picks if each not in branch.targets]:
        raise DefinitionError(f"The branch at {frame.address} picked {unknown[0]!r}, not one of {branch.targets}.")
    return picks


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
        self.outline = " ".join(self.nodes) if self.name in ("graph", "chain", "workflow") else ""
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
            wanted = self.request_codec.name
            raise InvalidInput(f"{self.name!r} takes {wanted}, not this {type(input).__name__}{detail}") from None

    async def serve(self, request: In, frame: Frame) -> Out:
        state = GraphState.within(self.state, frame)
        if self.plan.mode == "dag":
            state.replay_in_journal_order(frame)
        schedule = Schedule(self.plan, frame._replace(state=state), state)
        output: Out = await schedule.run(request, partial(self._finish, frame.scope.streams))
        return output

    async def _finish(self, streams: StreamEnds, arrivals: Arrivals) -> Any:
        if (outlet := streams.outlet) and (outflow := self._end.stream(arrivals)):
            async with aclosing(outflow):
                await pass_on(outflow.read(), outlet)
        if streams.keeps_chunks:
            streams.chunks = await self._end.recorded(arrivals)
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
        if not (before or after or asked(frame, _BREAKPOINT)):
            return
        for arrivals in (*starting.values(), *sent.values()):
            for arrived in arrivals.values():
                await value_of(arrived)
        state: GraphState = frame.state
        edit, _ = state.ask_for_edit(frame, _BREAKPOINT, before, after)

        async def record(inside: Frame) -> None:
            inside.scope.outcome.done.state = state.override(edit)

        if edit and (place := frame.at(_BREAKPOINT)).address not in state.applied:
            state.stage(_BREAKPOINT, (await Step(place, "decision", PLAIN, record).run()).done.state, place)
            state.commit(_BREAKPOINT)
            state.applied.add(place.address)
            state.mid_round = True
