"""A model call as a step, with its text shown while it is produced. What a model is sent or says is redacted here."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from greenroom.components.models.metering import closing_chunk, expected_usage, unanswered_usage
from greenroom.components.models.openai.responses_items import is_approval_request
from greenroom.components.models.requests import Recorded, RequestWriter, request_digest
from greenroom.components.models.reuse import EarlierReply
from greenroom.core.addresses import segment
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import MESSAGE, Coder, OwnCodec
from greenroom.core.frame import Environment, Frame, current_frame
from greenroom.core.journal.protocol import LiveText
from greenroom.core.journal.records import Done, Retracted, Spending, Started
from greenroom.core.signals import OutcomeLost, Paused
from greenroom.core.steps.step import Recovery, Step
from greenroom.core.streams import Pipe
from greenroom.schema.errors import ContextOverflow, LimitReached, ModelError, ReplyLost
from greenroom.schema.messages import Block, Chunk, Media, Message, Reasoning, Text, ToolCall, join_chunks
from greenroom.schema.usage import Usage, add_counts


class Streamer(Recorded, Protocol):
    """A model, as its step uses it."""

    def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]: ...


Ask = Callable[[Streamer, Sequence[Message]], Awaitable[Message]]
# Produces a step's reply, by asking any model any number of times.
Around = Callable[[Ask, Frame], Awaitable[Message]]

_NOTHING_SPENT = Usage().counts()
# Set while a model streams, since its step hides the frame.
_calling_run: ContextVar[Environment | None] = ContextVar("greenroom_calling_run", default=None)


def current_run() -> Environment | None:
    """The run that a model or an index is working for."""
    return frame.env if (frame := current_frame.get()) else _calling_run.get()


def model_step(
    frame: Frame,
    model: Streamer,
    messages: Sequence[Message],
    intent: Started,
    around: Around | None = None,
    outlet: Pipe | None = None,
) -> Step[Message]:
    """Its usage goes to the frame's agent, under whose name its text is shown unless the intent has a `speaker`."""
    name, kind, speaker = model.name or None, type(model).__name__, intent.speaker or frame.agent
    hosted = [{"tool": each.name, "arguments": each.arguments} for each in calls_set_off(messages)]

    async def work(inside: Frame) -> Message:
        inside.scope.outcome.done.speaker = intent.speaker
        with LiveText(inside.env.journal, inside.address, speaker) as live:
            call = _ModelCall(frame, inside, live)
            return await call.ask_through(around) if around else await call.ask(model, messages)

    return Step(
        frame,
        "model",
        _REPLY,
        work,
        "once" if hosted else "none",
        replace(intent, speaker=speaker, model=name, model_type=kind, hosted_calls=hosted or None),
        outlet=outlet,
        describe=lambda: StepInfo(name or frame.agent, kind, "model", messages),
        recovery=_LOST_REPLY,
    )


def calls_set_off(messages: Sequence[Message]) -> list[ToolCall]:
    """The hosted calls that sending these messages makes: only an approval that ends the history is live."""
    turns = (message for message in reversed(messages) if message.role != "system")
    results, request = next(turns, None), next(turns, None)
    if results is None or request is None:
        return []
    approved = {result.call_id for result in results.tool_results if result.approval and not result.is_error}
    return [call for call in request.tool_calls if call.id in approved and is_approval_request(call)]


class _LostReply(Recovery):
    """The recovery of a request in which the provider makes approved calls."""

    def schema(self, codec: Coder[Any]) -> dict[str, Any]:
        return {"type": "string", "description": "Text that stands for the model's lost reply."}

    def value(self, frame: Frame, codec: Coder[Any], result: Any, same_schema: bool) -> Message:
        return Message.assistant(result)


_LOST_REPLY = _LostReply()


class _ReplyCodec(OwnCodec[Message]):
    """For a model's reply, whose usage is mostly zeros that are not worth storing."""

    def dump(self, value: Message) -> Any:
        if usage := (data := super().dump(value)).get("usage"):
            data["usage"] = {name: count for name, count in usage.items() if count or name == "cost"}
        return data


_REPLY = _ReplyCodec(Message)


class _ModelCall:
    """The requests of one step. Readers are left with the text of the reply that the step returns."""

    def __init__(self, outside: Frame, frame: Frame, live: LiveText) -> None:
        self._outside, self._frame, self._live, self._draft = outside, frame, live, frame.scope.outcome
        self._chunks: list[Chunk] = []
        self._spent = list(_NOTHING_SPENT)
        self._shown: Message | None = None
        self._requests, self._asked = RequestWriter(outside, frame), 0

    async def ask_through(self, around: Around) -> Message:
        held, replies = _HeldReplies(self._frame), dict[int, Message]()

        async def ask(model: Streamer, messages: Sequence[Message]) -> Message:
            number = self._asked = self._asked + 1
            if (reply := held.take()) is None:
                held.fresh.append(reply := await self.ask(model, messages))
            replies[number] = reply
            return reply

        try:
            reply = await around(ask, self._frame)
        except Paused:
            await held.record()
            raise
        self._draft.partial, self._draft.usage = "", Spending(self._frame.agent, self._spent)
        self._draft.done.edited = reply != replies.get(self._asked)
        if self._chunks and (self._shown is None or _spoken(reply) != _spoken(self._shown)):
            self._retract()
        return reply

    async def ask(self, model: Streamer, messages: Sequence[Message]) -> Message:
        frame, journal = self._frame, self._frame.env.journal
        earlier = await self._earlier_reply(model, messages) if frame.env.run.reuse else None
        if journal.limited and not earlier:
            await journal.reserve(frame.address, add_counts(self._spent, expected_usage(model, messages).counts()))
        if self._chunks:
            self._retract()
        self._chunks, self._shown = [], None
        # A model that is built on another must not have that one's calls recorded and counted again.
        outer, caller = current_frame.set(None), _calling_run.set(frame.env)
        try:
            await self._listen(model, messages, earlier)
            self._shown = join_chunks(self._chunks)
            _require_whole(self._shown)
        except BaseException as error:
            if closing := closing_chunk(model, messages, self._chunks, ended=False):
                self._chunks.append(closing)
            self._draft.partial = self._charge(model, self._shown or _salvage(self._chunks), earlier).text
            lost = isinstance(error, ReplyLost) or (self._chunks and isinstance(error, Exception))
            if lost and calls_set_off(messages):
                # A failed step would be tried again on resume, and the provider would repeat the approved calls.
                raise OutcomeLost(str(error)) from None
            raise
        finally:
            current_frame.reset(outer)
            _calling_run.reset(caller)
        return self._charge(model, self._shown, earlier)

    async def _earlier_reply(self, model: Streamer, messages: Sequence[Message]) -> EarlierReply | None:
        if calls_set_off(messages):
            # The request makes the provider run tools, and tools always run afresh.
            return None
        digest = request_digest(model, self._frame.env.recorder.redactor.messages(messages))
        return await EarlierReply.find(self._frame, digest, self._asked)

    async def _listen(self, model: Streamer, messages: Sequence[Message], earlier: EarlierReply | None) -> None:
        env, streams = self._frame.env, self._frame.scope.streams
        redactor = env.recorder.redactor
        sent = redactor.messages(messages) if redactor.rules else messages
        request = self._requests.write(model, sent) if env.journal.durable else None
        if request and earlier:
            request.reused = earlier.cursor
        try:
            stream = (earlier or model).stream(sent)
            async with aclosing(redactor.reply(stream) if redactor.rules else stream) as chunks:
                async for chunk in chunks:
                    if chunk.details and redactor.rules:
                        # The ids would spell out the text that was redacted.
                        chunk = replace(chunk, details=replace(chunk.details, token_ids=None))
                    if chunk.details and request:
                        self._requests.note(request, model, chunk.details)
                    if chunk.restart:
                        await self._close_attempt(model, messages, ended=False)
                        self._retract()
                    self._chunks.append(chunk)
                    for _, block in chunk.parts:
                        if isinstance(block, Text | Reasoning):
                            self._live.add(block.type, block.text)
                    self._live.show()
                    if streams.outlet:
                        await streams.outlet.send(chunk)
        except ContextOverflow as overflow:
            if request:
                request.window = overflow.window
            raise
        await self._close_attempt(model, messages, ended=True)

    async def _close_attempt(self, model: Streamer, messages: Sequence[Message], *, ended: bool) -> None:
        """Estimates and prices travel as a chunk, so a reader who joins the stream gets the recorded reply."""
        if closing := closing_chunk(model, messages, self._chunks, ended=ended):
            self._chunks.append(closing)
            if outlet := self._frame.scope.streams.outlet:
                await outlet.send(closing)

    def _retract(self) -> None:
        self._live.restart()
        self._frame.env.journal.append(self._outside.record("model", Retracted(self._live.speaker)))
        if outlet := self._frame.scope.streams.outlet:
            outlet.void()

    def _charge(self, model: Streamer, reply: Message, earlier: EarlierReply | None) -> Message:
        if not earlier:
            usage = reply.usage if reply.usage and reply.usage.model_calls else unanswered_usage(model)
            self._spent = add_counts(self._spent, usage.counts())
        self._draft.usage = Spending(self._frame.agent, self._spent)
        return reply


class _HeldReplies:
    """Replies that a model step received before one of its hooks paused.

    A person's answer is about the reply they saw, so the restarted hooks must get that one, not a new one.
    Replies are known by their order, since a hook may word its request differently on a restart.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame, self._taken = frame, 0
        self.fresh: list[Message] = []

    def take(self) -> Message | None:
        record = self._place(self._taken + 1).latest if self._frame.scope.is_restart else None
        if record is None or record.phase != "done":
            return None
        self._taken += 1
        return self._frame.rebuild(MESSAGE, record.read(Done).value)

    async def record(self) -> None:
        async def given(reply: Message, _: Frame) -> Message:
            return reply

        for number, reply in enumerate(self.fresh, self._taken + 1):
            await Step(self._place(number), "decision", MESSAGE, partial(given, reply)).perform()

    def _place(self, number: int) -> Frame:
        # After a failure the model is asked afresh.
        return self._frame.at(segment(f"reply:{self._frame.scope.generation}", number))


def _salvage(chunks: Sequence[Chunk]) -> Message:
    """Chunks that contradict each other have no text to keep, but were still paid for."""
    try:
        return join_chunks(chunks)
    except ModelError:
        return join_chunks(replace(chunk, parts=()) for chunk in chunks)


def _spoken(reply: Message) -> list[str]:
    return [block.text for block in reply.content if isinstance(block, Text | Reasoning)]


def is_answer(block: Block) -> bool:
    """Reasoning, blank text and a provider's own items do not answer anything."""
    return bool(block.text.strip()) if isinstance(block, Text) else isinstance(block, ToolCall | Media)


def _require_whole(reply: Message) -> None:
    if reply.finish_reason == "content_filter":
        raise ModelError("The provider's content filter stopped the reply.")
    if reply.finish_reason == "refusal":
        raise ModelError(f"The model refused to answer. {reply.text[:400]}".rstrip())
    if reply.finish_reason not in ("pause", "length") and not any(map(is_answer, reply.content)):
        raise ModelError("The model's reply was empty.")
    if reply.finish_reason == "length" and not reply.tool_calls:
        raise LimitReached("The model's reply was cut off at its token limit. Raise the model's max_tokens.")
