"""Anything that can be run: by itself, inside another, as a tool, or by a Runner."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import cached_property, partial, reduce
from typing import Any, Generic, TypedDict, TypeVar, Unpack
from uuid import uuid4

from greenroom.components.tools.base import Tool
from greenroom.compose.kept_chunks import keep_chunks
from greenroom.compose.runnable_tool import AsToolOptions, RunnableTool
from greenroom.core.addresses import segment
from greenroom.core.callbacks import Callback, Subject, register
from greenroom.core.codec import Codec, pack
from greenroom.core.frame import Environment, Frame, Scope, current_frame
from greenroom.core.joins import join
from greenroom.core.journal import RunIdentity
from greenroom.core.options import require_known
from greenroom.core.pipes import Pipe
from greenroom.core.placement import Call, Definition, Placement
from greenroom.core.screen import Screen
from greenroom.core.signals import Halt
from greenroom.core.steps import Effect, Step
from greenroom.core.streams import Stream
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import StepKind

In = TypeVar("In")
Out = TypeVar("Out")


class CallOptions(TypedDict, total=False):
    """What a Runner would supply. Inside a run, the run's own apply instead."""

    values: Mapping[str, Any] | None
    deps: Any
    # These apply inside a run too, beside the run's own.
    callbacks: Sequence[Callback] | None


class Runnable(Definition, ABC, Generic[In, Out]):
    """With no Runner, the four ways to call it need no store and no Ray. Inside a run, each is a step of that run."""

    kind: StepKind
    request_codec: Codec[In]
    reply_codec: Codec[Out]
    effect: Effect = "none"
    has_own_actor = steerable = False
    # Whether `serve` takes a Pipe as its request, and whether it sends chunks to `frame.scope.outlet`.
    takes_stream = gives_stream = False
    # Whether user code gets its graph's state and may change it, and whether steps inside it may.
    edits_state = lends_state = False

    def __init__(self, name: str, description: str = "", replicas: int | None = None) -> None:
        self.name, self.description, self.uid = name, description, uuid4().hex
        self.placement = Placement("agent", name, self.uid, replicas)

    @abstractmethod
    async def serve(self, request: In, frame: Frame) -> Out:
        """One whole invocation, inside a step of its own. It returns the joined output."""

    def placements(self) -> Iterable[Placement]:
        return [self.placement] if self.has_own_actor else []

    @cached_property
    def screen(self) -> Screen:
        """The `screen` hooks of every definition in this tree."""
        return reduce(Screen.plus, (list(each.screens()) for each in self.tree()), Screen())

    def accept(self, input: Any) -> In:
        """A caller's input as `serve` takes it, or InvalidInput."""
        accepted: In = input
        return accepted

    def subject(self, request: In) -> Subject:
        return Subject(self.name, type(self).__name__, self.kind, request)

    def step(self, frame: Frame, request: In, outlet: Pipe | None = None) -> Step[Out]:
        """An invocation at `frame.address`, on this definition's own actor if it has one."""
        step = Step(frame, self.kind, self.reply_codec, partial(self.serve, request), self.effect, outlet=outlet)
        if frame.callbacks:
            step.subject = partial(self.subject, request)
        if self.has_own_actor and frame.env.journal and frame.env.journal.knows(self.uid):
            step.call = lambda: Call(self.uid, self.placement, pack(self.request_codec.dump(request), limit=None))
        return step

    def invoke(self, input: In, **options: Unpack[CallOptions]) -> Coroutine[Any, Any, Out]:
        """A value in, a value out."""
        return self._begin(self.accept(input), options)(None)

    def stream(self, input: In, **options: Unpack[CallOptions]) -> Stream[Out]:
        """A value in, chunks out."""
        return Stream(_chunks(self._begin(self.accept(input), options)))

    def collect(self, input: AsyncIterable[In], **options: Unpack[CallOptions]) -> Coroutine[Any, Any, Out]:
        """Chunks in, a value out."""
        return self._begin(_Incoming(input), options)(None)

    def transform(self, input: AsyncIterable[In], **options: Unpack[CallOptions]) -> Stream[Out]:
        """Chunks in, chunks out."""
        return Stream(_chunks(self._begin(_Incoming(input), options)))

    def as_tool(self, **options: Unpack[AsToolOptions]) -> Tool:
        """A tool whose parameters are the input's fields. Pauses pass up through it."""
        return RunnableTool(self, **options)

    def _begin(self, input: Any, options: CallOptions) -> Callable[[Pipe | None], Coroutine[Any, Any, Out]]:
        require_known("A call with no Runner", options, CallOptions.__annotations__, InvalidInput)
        callbacks = register(options.get("callbacks"))
        # The address is taken by the caller, and not by whichever task comes to await the result.
        if outer := current_frame.get():
            frame = outer.at(outer.scope.visit_alone(self.name))
            frame.state = None
            frame.callbacks += callbacks
            return lambda outlet: frame.scope.track(partial(self._perform, frame, input, outlet), outlet)
        run_id = uuid4().hex
        env = Environment(RunIdentity(run_id, run_id), dict(options.get("values") or {}), deps=options.get("deps"))
        env.screen = self.screen
        return partial(self._perform_unrecorded, Frame(env, Scope(""), segment(self.name), callbacks=callbacks), input)

    async def _perform_unrecorded(self, frame: Frame, input: Any, outlet: Pipe | None) -> Out:
        try:
            return await self._perform(frame, input, outlet)
        except Halt as halt:
            raise halt.failure.exception() from None
        finally:
            await frame.env.resources.close()
            await frame.env.courier.settle()

    async def _perform(self, frame: Frame, input: Any, outlet: Pipe | None) -> Out:
        if not isinstance(input, _Incoming):
            return await self._perform_on(frame, input, outlet)
        pipe = Pipe(input.pump)
        pipe.kept = input.chunks
        try:
            # In a run, chunks from outside the journal could differ on a replay, so work starts once all have come.
            if frame.env.journal or not self.takes_stream:
                await pipe.value()
            return await self._perform_on(frame, pipe if self.takes_stream else await pipe.value(), outlet)
        finally:
            await pipe.close()

    async def _perform_on(self, frame: Frame, request: Any, outlet: Pipe | None) -> Out:
        step = self.step(frame, request, outlet)
        if outlet and frame.env.journal:
            outlet.kept = keep_chunks(step)
        return await step.perform()


class _Incoming:
    def __init__(self, chunks: AsyncIterable[Any]) -> None:
        self._source, self._seen = chunks, list[Any]()

    async def pump(self, pipe: Pipe) -> Any:
        async with Stream(self._source) as stream:
            async for chunk in stream:
                self._seen.append(chunk)
                await pipe.send(chunk)
        return join(self._seen)

    async def chunks(self) -> Sequence[Any]:
        return self._seen


async def _chunks(produce: Callable[[Pipe], Awaitable[Any]]) -> AsyncGenerator[Any, None]:
    pipe = Pipe(produce)
    try:
        async with aclosing(pipe.read()) as chunks:
            async for chunk in chunks:
                yield chunk
    finally:
        await pipe.close()
