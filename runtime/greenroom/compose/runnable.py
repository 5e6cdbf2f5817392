"""Anything that can be run: by itself, inside another, as a tool, or by a Runner."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import cached_property, partial, reduce
from typing import Any, Generic, TypedDict, TypeVar, Unpack
from uuid import uuid4

from greenroom.components.tools.base import Approval, Tool, ToolOptions
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.callbacks.handlers import Callback, StepInfo, register
from greenroom.core.callbacks.step_callbacks import StepCallbacks
from greenroom.core.codec import Codec, pack
from greenroom.core.frame import Environment, Frame, Scope, current_frame
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.options import require_known
from greenroom.core.placement import Call, Definition, Placement
from greenroom.core.signals import Halt
from greenroom.core.steps.attempts import run_watched
from greenroom.core.steps.step import Effect, Step
from greenroom.core.streams.joining import join
from greenroom.core.streams.pipes import Pipe
from greenroom.core.streams.recording import keep_chunks
from greenroom.core.streams.stream import Stream
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import StepKind


class AsToolOptions(TypedDict, total=False):
    name: str
    description: str
    approval: Approval
    return_direct: bool


class RunnableTool(Tool):
    """The call is no effect itself: the steps inside it are, each with its own record."""

    def __init__(
        self,
        runnable: "Runnable[Any, Any]",
        arguments: TypedArguments[Any] | None = None,
        **options: Unpack[AsToolOptions],
    ) -> None:
        require_known("as_tool()", options, AsToolOptions.__annotations__)
        self.runnable, self.name = runnable, options.get("name", runnable.name)
        self.description = options.get("description", runnable.description) or f"Hand a task to {runnable.name}."
        self.options = ToolOptions(
            approval=options.get("approval", False), return_direct=options.get("return_direct", False)
        )
        self.arguments = arguments or TypedArguments(runnable.request_codec, "input")
        self.parameters = self.arguments.schema

    @property
    def effect(self) -> Effect:
        return "none"

    def parts(self) -> Iterable[Definition]:
        return [self.runnable]

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self.arguments.parse(arguments)
        return arguments

    def request(self, arguments: dict[str, Any]) -> Any:
        return self.arguments.parse(arguments)

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        return await super().needs_approval(self.arguments.by_name(arguments), ctx)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        ctx.frame.state = None
        frame, request = ctx.frame, self.request(arguments)
        if not frame.callbacks:
            return await self.runnable.serve(request, frame)
        # The call and the invocation are one step, and callbacks see both.
        watch = StepCallbacks(frame, partial(self.runnable.describe, request))
        return await run_watched(frame, partial(self.runnable.serve, request), watch)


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
    def redactor(self) -> Redactor:
        """The `screen` hooks of every definition in this tree."""
        return reduce(Redactor.plus, (list(each.redaction_rules()) for each in self.tree()), Redactor())

    def accept(self, input: Any) -> In:
        """A caller's input as `serve` takes it, or InvalidInput."""
        accepted: In = input
        return accepted

    def describe(self, request: In) -> StepInfo:
        return StepInfo(self.name, type(self).__name__, self.kind, request)

    def step(self, frame: Frame, request: In, outlet: Pipe | None = None) -> Step[Out]:
        """An invocation at `frame.address`, on this definition's own actor if it has one."""
        step = Step(frame, self.kind, self.reply_codec, partial(self.serve, request), self.effect, outlet=outlet)
        if frame.callbacks:
            step.describe = partial(self.describe, request)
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
        env.redactor = self.redactor
        return partial(self._perform_unrecorded, Frame(env, Scope(""), segment(self.name), callbacks=callbacks), input)

    async def _perform_unrecorded(self, frame: Frame, input: Any, outlet: Pipe | None) -> Out:
        try:
            return await self._perform(frame, input, outlet)
        except Halt as halt:
            raise halt.failure.exception() from None
        finally:
            await frame.env.resources.close()
            await frame.env.dispatcher.settle()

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
