"""Anything that can be run: by itself, inside another, as a tool, or by a Runner."""

from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import aclosing, asynccontextmanager
from functools import cached_property, partial, reduce
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack
from uuid import uuid4

from greenroom.components.tools.base import Approval, Tool, ToolOptions
from greenroom.components.tools.typed_arguments import TypedArguments
from greenroom.context import Context
from greenroom.core.addresses import segment
from greenroom.core.callbacks.handlers import Callback, CallbackDispatcher, Registered, StepInfo, register
from greenroom.core.codec import Codec, pack
from greenroom.core.frame import Environment, Frame, Scope, current_frame
from greenroom.core.journal.protocol import MemoryJournal, RunIdentity
from greenroom.core.journal.recorder import MemoryRecorder
from greenroom.core.journal.records import CALLEE, Started
from greenroom.core.options import require_known
from greenroom.core.placement import Call, Definition, Placement
from greenroom.core.resources import Resources
from greenroom.core.signals import Halt
from greenroom.core.steps.calls import DurableCall
from greenroom.core.steps.identity import Program
from greenroom.core.steps.step import (
    Effect,
    Outcome,
    Remote,
    Step,
    keeping_chunks,
    kept_chunks,
    recovery_for,
    run_watched,
)
from greenroom.core.streams import Pipe, Stream, join, value_of
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import StepKind
from greenroom.workspace.facts import FactService
from greenroom.workspace.files import ChangeLog, WorkspaceService


class AsToolOptions(TypedDict, total=False):
    """The options of `as_tool`."""

    name: str
    description: str
    approval: Approval
    return_direct: bool


class RunnableTool(Tool):
    """A Runnable as a tool. The call is no effect itself: the steps inside it are, each with its own record."""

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

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        return await super().needs_approval(self.arguments.by_name(arguments), ctx)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        request = self.arguments.parse(arguments)
        work, describe = partial(self.runnable.serve, request), partial(self.runnable.describe, request)
        # The call and the invocation are one step, and callbacks see both.
        return await run_watched(ctx.frame, work, describe)


In = TypeVar("In")
Out = TypeVar("Out")


class CallOptions(TypedDict, total=False):
    """What a Runner would supply. Inside a run, the run's own apply instead."""

    values: Mapping[str, Any] | None
    deps: Any
    # These apply inside a run too, beside the run's own.
    callbacks: Sequence[Callback] | None
    # What the call is known by when the function around it restarts, in place of its input.
    key: Any


class Runnable(Definition, ABC, Generic[In, Out]):
    """An agent, a graph or a node: something that makes an output from an input.

    With no Runner, the four ways to call it need no store and no Ray. Inside a run, each is a step of that run.
    """

    kind: StepKind
    request_codec: Codec[In]
    reply_codec: Codec[Out]
    effect: Effect = "none"
    has_own_actor = steerable = False
    # Whether `serve` takes a Pipe as its request, and whether it sends chunks to `frame.scope.streams.outlet`.
    takes_stream = gives_stream = False
    # Whether user code gets its graph's state and may change it, and whether steps inside it may.
    edits_state = lends_state = False
    # Whether calling it twice could do anything twice.
    may_have_effects = True
    # What tells it from others of its name, when it was given none.
    outline = ""

    def __init__(self, name: str, description: str = "", replicas: int | None = None) -> None:
        self.name, self.description, self.uid = name, description, uuid4().hex
        self.placement = Placement.of("agent", name, self.uid, replicas)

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

    def step(self, frame: Frame, request: In, intent: Started, outlet: Pipe | None = None) -> Step[Out]:
        """An invocation at `frame.address`, on this definition's own actor if it has one."""
        workers = frame.env.journal.workers_for(self.uid) if self.has_own_actor else None
        remote = Remote(workers, partial(self._remote_call, request)) if workers else None
        work, describe = partial(self.serve, request), partial(self.describe, request)
        how = intent, remote, None, outlet, describe, recovery_for(self.name)
        return Step(frame, self.kind, self.reply_codec, work, self.effect, *how)

    def _remote_call(self, request: In) -> Call:
        return Call(self.uid, self.placement, pack(self.request_codec.dump(request), limit=None))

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
        if (caller := current_frame.get()) is None:
            return partial(self._run_alone, input, options, callbacks)

        def claim(value: Any) -> DurableCall:
            known_by = {"input": value, CALLEE: self.outline}
            return DurableCall(caller, caller.identify(self.name, known_by, options.get("key")))

        # The address is taken by the caller, and not by whichever task comes to await the result.
        claimed = None if isinstance(input, _Incoming) else claim(input)

        async def work(outlet: Pipe | None) -> Out:
            async with self._request(input) as request:
                # A call is known by its input, so one on chunks starts once they have all come.
                call = claimed or claim(await value_of(request))
                return (await self.run_call(caller, call, request, outlet, callbacks)).value

        return lambda outlet: caller.scope.tracker.track(partial(work, outlet), outlet)

    @asynccontextmanager
    async def _request(self, input: Any) -> AsyncIterator[Any]:
        if isinstance(input, _Incoming):
            async with aclosing(Pipe(input.pump)) as pipe:
                yield pipe if self.takes_stream else await pipe.value()
        else:
            yield input

    async def run_call(
        self, caller: Frame, call: DurableCall, request: Any, outlet: Pipe | None = None, callbacks: Registered = ()
    ) -> Outcome[Out]:
        """An invocation by user code, at the address that its call has taken."""
        draft = caller.scope.outcome
        must_finish = caller.must_finish or draft.cannot_restart
        frame = call.frame._replace(state=None, callbacks=caller.callbacks + callbacks, must_finish=must_finish)
        try:
            step = self.step(frame, request, call.intent, outlet)
            outcome = await call.run(keeping_chunks(step) if step.outlet else step, has_effects=self.may_have_effects)
            if step.outlet:
                # A reader of the step's outlet gets the same chunks on a replay.
                step.outlet.keep(kept_chunks(step, outcome.done))
            return outcome
        except Exception:
            draft.callee_failed = True
            raise

    async def _run_alone(self, input: Any, options: CallOptions, callbacks: Registered, outlet: Pipe | None) -> Out:
        run_id, log = uuid4().hex, ChangeLog()
        journal = MemoryJournal(WorkspaceService(log, {}, ()), FactService(log, {}, ()))
        values, program = dict(options.get("values") or {}), Program(self, options.get("deps"))
        shared = MemoryRecorder(self.redactor), program, CallbackDispatcher(), Resources()
        env = Environment(RunIdentity(run_id, run_id), values, journal, *shared)
        frame = Frame(env, Scope(""), segment(self.name), callbacks=callbacks)
        try:
            async with self._request(input) as request:
                return await self.step(frame, request, Started(), outlet).perform()
        except Halt as halt:
            error = halt.failure.exception()
            raise error from error.__cause__
        finally:
            await env.resources.close()
            await env.dispatcher.settle()


class _Incoming(NamedTuple):
    """The chunks that a caller gives as input."""

    chunks: AsyncIterable[Any]

    async def pump(self, pipe: Pipe) -> Any:
        pipe.keep(seen := list[Any]())
        async with Stream(self.chunks) as stream:
            async for chunk in stream:
                seen.append(chunk)
                await pipe.send(chunk)
        return join(seen)


async def _chunks(produce: Callable[[Pipe], Awaitable[Any]]) -> AsyncGenerator[Any, None]:
    async with aclosing(Pipe(produce)) as pipe, aclosing(pipe.read()) as chunks:
        async for chunk in chunks:
            yield chunk
