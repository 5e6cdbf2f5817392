"""Functions, models and other components as Runnables, and what a node's options put around them."""

import asyncio
import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from dataclasses import dataclass, replace
from functools import partial
from types import GenericAlias
from typing import Any, get_args, get_origin

from greenroom.components.models.base import ChatModel, chat_model
from greenroom.components.models.step import model_step
from greenroom.components.tools.base import Tool
from greenroom.compose.run.edges import chunks_of
from greenroom.compose.run.state import GraphState
from greenroom.compose.runnable import Runnable
from greenroom.compose.tools.node import ToolsNode
from greenroom.context import Context, context_parameter
from greenroom.core.addresses import name_of
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import MESSAGE, Codec
from greenroom.core.frame import Frame
from greenroom.core.functions import (
    awaited_type,
    call_anywhere,
    call_here,
    defined,
    hints_of,
    is_generator_function,
    pieces_of,
    signature_of,
)
from greenroom.core.journal.protocol import LiveText
from greenroom.core.journal.records import Started
from greenroom.core.placement import AnswerCheck, Definition
from greenroom.core.steps.parallel import together
from greenroom.core.steps.step import Outcome, Step, call_function
from greenroom.core.streams import Pipe, Stream, StreamRestarted, join, joined_type
from greenroom.schema.errors import DefinitionError, GreenroomError, LimitReached
from greenroom.schema.messages import Message, as_messages

_STREAM_TYPES = (AsyncIterator, AsyncIterable, AsyncGenerator, Stream)
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
_MODES = ("transform", "stream", "collect", "invoke")
RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.1, 10.0
Handler = Callable[[Any, Any], Any]


def as_runnable(component: Any, name: str, idempotent: bool | None) -> Runnable[Any, Any]:
    if isinstance(component, Runnable):
        return component
    if isinstance(component, str):
        return ModelCall(chat_model(component), name)
    if isinstance(component, ChatModel):
        return ModelCall(component, name)
    if isinstance(component, ToolsNode):
        return ToolCalls(component)
    if isinstance(component, Tool):
        raise DefinitionError(f"Node {name!r} is a tool, whose options a graph would not enforce. Use a ToolsNode.")
    if hasattr(component, "compile"):
        raise DefinitionError(f"Node {name!r} is a builder. Add .compile() to it.")
    function = next((getattr(component, mode) for mode in _MODES if hasattr(component, mode)), component)
    if not callable(function):
        raise DefinitionError(f"Node {name!r} must be a function, a component or a Runnable, not {component!r}.")
    return Function(function, name, getattr(component, "idempotent", False) if idempotent is None else idempotent)


class Function(Runnable[Any, Any]):
    """A function as a node. Its signature shows whether it takes a value or chunks, and which of them it gives."""

    kind = "node"

    def __init__(self, function: Callable[..., Any], name: str, idempotent: bool, *, quick: bool = False) -> None:
        """A `quick` function, such as a branch's, is not worth a thread."""
        super().__init__(name)
        self.function, self.effect, self._quick = function, "idempotent" if idempotent else "once", quick
        hints, owner = hints_of(function), f"Node {name!r}"
        self._context = context_parameter(hints)
        declared = signature_of(function).parameters
        parameters = [each for each in declared.values() if each.name != self._context]
        self._takes_input = bool(parameters) and parameters[0].kind <= parameters[0].VAR_POSITIONAL
        if any(each.default is each.empty and each.kind not in _VARIADIC for each in parameters[self._takes_input :]):
            raise DefinitionError(f"Node {name!r} takes one input and, if it likes, a parameter annotated Context.")
        first = next(iter(declared.values()), None)
        self._context_first = first is not None and first.name == self._context and first.kind < first.KEYWORD_ONLY
        takes = defined(hints.get(parameters[0].name, Any), owner) if self._takes_input else Any
        gives = awaited_type(hints, owner)
        # An Iterable is a value, which is kept as a list.
        yields = is_generator_function(function) and (get_origin(gives) or gives) is not Iterable
        if (get_origin(gives) or gives) in (Iterator, Generator):
            gives = GenericAlias(AsyncIterator, get_args(gives)[:1] or Any)
        self.takes_stream = _is_stream(takes)
        self.gives_stream = _is_stream(gives) or yields
        self.edits_state = bool(self._context) and not self.gives_stream
        self.chunk_type = _chunk_type(takes)
        self.request_codec = Codec(joined_type(self.chunk_type))
        self.reply_codec = Codec(joined_type(_chunk_type(gives)))
        self.speaks = self.gives_stream and self.reply_codec.annotation is str

    def step(self, frame: Frame, request: Any, intent: Started, outlet: Pipe | None = None) -> Step[Any]:
        return super().step(frame, request, replace(intent, speaker=self.name) if self.speaks else intent, outlet)

    def answer_checks(self) -> Iterable[AnswerCheck]:
        return [AnswerCheck("unknown_outcome", self.name, lambda: self.reply_codec.schema, self.reply_codec.load)]

    def describe(self, request: Any) -> StepInfo:
        owner = getattr(self.function, "__self__", self.function)
        return StepInfo(self.name, getattr(owner, "__name__", type(owner).__name__), self.kind, request)

    async def serve(self, request: Any, frame: Frame) -> Any:
        if not self.takes_stream:
            return await self._produce(frame.env.recorder.private(request), frame)
        async with Stream(chunks_of(request, self.chunk_type)) as chunks:
            return await self._produce(chunks, frame)

    async def _produce(self, request: Any, frame: Frame) -> Any:
        arguments, named = [request] if self._takes_input else [], {}
        if self._context_first:
            arguments.insert(0, Context(frame))
        elif self._context:
            named[self._context] = Context(frame)
        call = partial(self.function, *arguments, **named)
        if self._quick:
            return await call_here(call)
        work = partial(self._stream, call, frame) if self.gives_stream else partial(call_anywhere, call)
        output = await call_function(frame, self.effect, work)
        if not self.gives_stream:
            return output
        frame.scope.streams.chunks = output
        return "" if self.speaks and not output else join(output)

    async def _stream(self, call: Callable[[], Any], frame: Frame) -> list[Any]:
        chunks, outlet = [], frame.scope.streams.outlet
        frame.scope.outcome.done.speaker = self.name if self.speaks else None
        # A match may span chunks, so text that is to be redacted is shown only from its record.
        is_shown = self.speaks and not frame.env.recorder.redactor
        with LiveText(frame.env.journal, frame.address, self.name) as live:
            source = await call_here(call)
            async with Stream[Any](source if isinstance(source, AsyncIterable) else pieces_of(iter(source))) as stream:
                async for chunk in stream:
                    chunks.append(chunk)
                    if is_shown:
                        live.add("text", chunk)
                        live.show()
                    if outlet:
                        await outlet.send(chunk)
        return chunks


def _is_stream(hint: Any) -> bool:
    return (get_origin(hint) or hint) in _STREAM_TYPES


def _chunk_type(hint: Any) -> Any:
    return next(iter(get_args(hint)), Any) if _is_stream(hint) else hint


class ModelCall(Runnable[Any, Message]):
    """A model as a node. It takes text or messages, and streams Chunks that join into the reply."""

    kind = "model"
    gives_stream, may_have_effects = True, False
    request_codec = Codec[Any](str | Message | Sequence[Message])
    reply_codec = MESSAGE

    def __init__(self, model: ChatModel, name: str) -> None:
        super().__init__(name)
        self.model = model

    def prepare(self) -> None:
        self.model.prepare()

    def step(self, frame: Frame, request: Any, intent: Started, outlet: Pipe | None = None) -> Step[Message]:
        return model_step(frame._replace(agent=self.name), self.model, as_messages(request), intent, outlet=outlet)

    async def serve(self, request: Any, frame: Frame) -> Message:
        return await self.step(frame.at("model"), request, Started(), frame.scope.streams.outlet).perform()


class ToolCalls(Runnable[Message, Message]):
    """A ToolsNode as a node. It takes an assistant message, and gives the message that answers its calls."""

    kind = "node"
    request_codec = reply_codec = MESSAGE

    def __init__(self, tools_node: ToolsNode) -> None:
        super().__init__(tools_node.name)
        self.tools_node = tools_node

    def parts(self) -> Iterable[Definition]:
        return [self.tools_node]

    async def serve(self, request: Message, frame: Frame) -> Message:
        frame = frame._replace(agent=frame.agent or name_of(frame.address), state=None)
        tools, _ = await self.tools_node.resolve(frame)
        return await self.tools_node.answer(frame, request, tools)


@dataclass(frozen=True, slots=True)
class RetryOptions:
    """How often a node is tried again, and how long each try may take."""

    retries: int = 0
    timeout: float | None = None

    async def run(self, step: Step[Any]) -> Outcome[Any]:
        """Run the step through restarts of its input, failures and timeouts."""
        tries_left, again, delay = self.retries, False, RETRY_DELAY_SECONDS
        while True:
            try:
                async with asyncio.timeout(self.timeout):
                    return await step.run(retry=again)
            except TimeoutError:
                if step.effect == "once" and step.frame.env.journal.durable:
                    # The outcome is lost, so the next `run` asks a person.
                    continue
                if step.effect == "once" or not tries_left:
                    late = f"{step.frame.address} took more than its timeout of {self.timeout} s."
                    raise LimitReached(late) from None
                tries_left -= 1
            except GreenroomError as failure:
                # A restart of its input is no fault of the step's, and costs it no try.
                if not isinstance(failure, StreamRestarted) or step.effect == "once":
                    if not tries_left:
                        raise
                    await asyncio.sleep(delay)
                    tries_left, delay = tries_left - 1, min(delay * 2, MAX_RETRY_DELAY_SECONDS)
            again = True
            if step.outlet:
                step.outlet.void()


ONE_TRY = RetryOptions()


class _Wrapper(Runnable[Any, Any]):
    """A node that runs another as a step inside it."""

    kind = "node"
    lends_state = True

    def __init__(self, inner: Runnable[Any, Any], tries: RetryOptions) -> None:
        super().__init__(inner.name)
        self.inner, self._tries = inner, tries

    def parts(self) -> Iterable[Definition]:
        return [self.inner]

    async def _run_inner(self, request: Any, frame: Frame, state: GraphState, name: str) -> Any:
        """Its edits to the state wait under `name`, to be committed."""
        step = state.lend(self.inner.step(frame.at(name), request, Started()), self.inner)
        output, done = await self._tries.run(step)
        state.stage(name, done.state, step.frame)
        return output


class Handled(_Wrapper):
    """`pre(input, state)` and `post(output, state)` around a component. Their edits commit with the node."""

    def __init__(
        self, inner: Runnable[Any, Any], pre: Handler | None, post: Handler | None, tries: RetryOptions
    ) -> None:
        super().__init__(inner, tries)
        self._pre, self._post = pre, post
        self.request_codec = Codec(_input_type(pre)) if pre else inner.request_codec
        gives = awaited_type(hints_of(post)) if post else Any
        self.reply_codec = inner.reply_codec if gives is Any else Codec(gives)

    async def serve(self, request: Any, frame: Frame) -> Any:
        if self._pre:
            rewritten = await call_here(self._pre, frame.env.recorder.private(request), frame.state)

            async def pin(_: Frame) -> Any:
                return rewritten

            # Once the component has begun, its input must not change, whatever the state is by then.
            request = await Step(frame.at("pre"), "decision", self.inner.request_codec, pin).perform()
        state = GraphState.within(None, frame)
        output = await self._run_inner(request, frame, state, "run")
        state.commit("run")
        return await call_here(self._post, output, frame.state) if self._post else output


def _input_type(function: Handler) -> Any:
    return defined(hints_of(function).get(next(iter(signature_of(function).parameters), ""), Any))


class Each(_Wrapper):
    """A node that runs its component on every item of a list, each as a step of its own."""

    def __init__(self, inner: Runnable[Any, Any], max_parallel: int, tries: RetryOptions) -> None:
        super().__init__(inner, tries)
        self._max_parallel = max_parallel
        takes, gives = inner.request_codec.annotation, inner.reply_codec.annotation
        self.request_codec, self.reply_codec = Codec(list[takes]), Codec(list[gives])  # type: ignore[valid-type]

    async def serve(self, request: Sequence[Any], frame: Frame) -> list[Any]:
        slots, state = asyncio.Semaphore(self._max_parallel), GraphState.within(None, frame)
        names = [f"item#{number}" for number in range(1, len(request) + 1)]

        async def run(name: str, item: Any) -> Any:
            async with slots:
                return await self._run_inner(item, frame, state, name)

        outputs = await together(frame, [partial(run, *each) for each in zip(names, request, strict=True)])
        for name in names:
            state.commit(name)
        return outputs
