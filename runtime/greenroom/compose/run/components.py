"""Functions, models and other components as Runnables."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, get_args, get_origin

from greenroom.components.models.base import ChatModel
from greenroom.components.models.step import model_step
from greenroom.components.tools.base import Tool
from greenroom.compose.runnable import Runnable
from greenroom.compose.tools.node import ToolsNode
from greenroom.context import Context, context_parameter
from greenroom.core.addresses import name_of
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import MESSAGE, Codec
from greenroom.core.frame import Frame
from greenroom.core.functions import call_anywhere, call_here, hints_of, result_type
from greenroom.core.journal.protocol import LiveText
from greenroom.core.journal.records import Started
from greenroom.core.placement import AnswerCheck, Definition
from greenroom.core.steps.step import Step, call_function
from greenroom.core.streams import Pipe, Stream, as_chunk, join, joined_type
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message, as_messages

_STREAM_TYPES = (AsyncIterator, AsyncIterable, AsyncGenerator, Stream)
_MODES = ("transform", "stream", "collect", "invoke")


def as_runnable(component: Any, name: str, idempotent: bool | None) -> Runnable[Any, Any]:
    if isinstance(component, Runnable):
        return component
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
        try:
            hints = hints_of(function)
        except NameError as error:
            raise DefinitionError(f"Node {name!r} has an annotation that is not defined above it: {error}.") from None
        self._context = context_parameter(hints)
        parameters = [each for each in inspect.signature(function).parameters.values() if each.name != self._context]
        if any(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters[1:]):
            raise DefinitionError(f"Node {name!r} takes one input and, if it likes, a parameter annotated Context.")
        self._takes_input = bool(parameters)
        self._context_first = (
            bool(self._context) and next(iter(inspect.signature(function).parameters)) == self._context
        )
        takes, gives = hints.get(parameters[0].name, Any) if parameters else Any, result_type(hints)
        self.takes_stream = _is_stream(takes)
        self.gives_stream = _is_stream(gives) or inspect.isasyncgenfunction(function)
        self.edits_state = bool(self._context) and not self.gives_stream
        self.chunk_type = _chunk_type(takes)
        self.request_codec, self.reply_codec = (
            Codec(joined_type(self.chunk_type)),
            Codec(joined_type(_chunk_type(gives))),
        )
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
        whole = not isinstance(request, Pipe)
        async with (
            Stream.of(as_chunk(request, self.chunk_type)) if whole else Stream(request.read(self.chunk_type)) as chunks
        ):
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
            async with Stream[Any](await call_here(call)) as stream:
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
        return await self.tools_node.answer(frame, request, await self.tools_node.resolve(frame))
