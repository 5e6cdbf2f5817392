"""A model call as a step, with its text shown while it is produced."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from greenroom.components.models.openai.hosted_calls import ApprovedRequest
from greenroom.components.models.openai.responses_items import calls_set_off
from greenroom.core.addresses import segment
from greenroom.core.callbacks.handlers import StepInfo
from greenroom.core.codec import MESSAGE, pack
from greenroom.core.frame import Environment, Frame, current_frame
from greenroom.core.journal.live_text import LiveText
from greenroom.core.signals import OutcomeLost, Paused
from greenroom.core.steps.step import Step
from greenroom.schema.chunks import Chunk, join_chunks
from greenroom.schema.errors import LimitReached, ModelError, ReplyLost
from greenroom.schema.messages import Message, Reasoning, Text, estimate_tokens
from greenroom.schema.usage import Usage

# Set while a model streams, since its step hides the frame.
calling_run: ContextVar[Environment | None] = ContextVar("greenroom_calling_run", default=None)


def current_run() -> Environment | None:
    return frame.env if (frame := current_frame.get()) else calling_run.get()


class HeldReplies:
    """A person's answer is about the reply they saw, so the restarted hooks must get that one, not a new one.

    Replies are known by their order, since a hook may word its request differently on a restart.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._taken = 0
        self._fresh: list[Message] = []

    def take(self) -> Message | None:
        record = self._frame.scope.latest.get(self._place(self._taken + 1).address)
        if record is None or record.phase != "done":
            return None
        self._taken += 1
        return MESSAGE.load(record.read()["value"])

    def add(self, reply: Message) -> None:
        self._fresh.append(reply)

    async def record(self) -> None:
        for number, reply in enumerate(self._fresh, self._taken + 1):

            async def work(_: Frame, reply: Message = reply) -> Message:
                return reply

            await Step(self._place(number), "decision", MESSAGE, work).perform()

    def _place(self, number: int) -> Frame:
        # After a failure the model is asked afresh.
        return self._frame.at(segment(f"reply:{self._frame.scope.generation}", number))


if TYPE_CHECKING:
    from greenroom.components.models.base import ChatModel

Ask = Callable[["ChatModel", Sequence[Message]], Awaitable[Message]]
# Produces a step's reply, by asking any model any number of times.
Around = Callable[[Ask, Frame], Awaitable[Message]]


def model_step(
    frame: Frame, model: "ChatModel", messages: Sequence[Message], around: Around | None = None, speaker: str = ""
) -> Step[Message]:
    """Its usage goes to the frame's agent, under whose name its text is shown unless there is a `speaker`."""
    name, kind = getattr(model, "name", None), type(model).__name__
    about: dict[str, Any] = {"agent": speaker or frame.agent, "model": name, "type": kind}

    async def work(inside: Frame) -> Message:
        if speaker:
            inside.scope.notes["agent"] = speaker
        with LiveText(inside, about["agent"]) as live:
            call = _ModelCall(frame, inside, live, about["agent"])
            return await call.ask_through(around) if around else await call.ask(model, messages)

    step = Step(frame, "model", MESSAGE, work, about=about)
    if approved := calls_set_off(messages):
        calls = [{"tool": each.name, "arguments": each.arguments} for each in approved]
        step = ApprovedRequest(frame, "model", MESSAGE, work, "once", {**about, "calls": calls})
    step.describe = lambda: StepInfo(name or frame.agent, kind, "model", messages)
    return step


class _ModelCall:
    """The requests of one step. Readers are left with the text of the reply that the step returns."""

    def __init__(self, outside: Frame, frame: Frame, live: LiveText, speaker: str) -> None:
        self._outside, self._frame, self._live, self._speaker = outside, frame, live, speaker
        self._chunks: list[Chunk] = []
        self._spent = Usage()
        self._shown: Message | None = None

    async def ask_through(self, around: Around) -> Message:
        held = HeldReplies(self._frame)

        async def ask(model: "ChatModel", messages: Sequence[Message]) -> Message:
            if (reply := held.take()) is None:
                held.add(reply := await self.ask(model, messages))
            return reply

        try:
            return self.settle_on(await around(ask, self._frame))
        except Paused:
            await held.record()
            raise

    async def ask(self, model: "ChatModel", messages: Sequence[Message]) -> Message:
        frame, journal = self._frame, self._frame.env.journal
        if journal and journal.limited:
            expected = estimate_tokens(messages) + (model.max_tokens or 0)
            await journal.reserve(frame.address, (self._spent + Usage(input_tokens=expected, model_calls=1)).counts())
        if self._chunks:
            self._retract()
        self._chunks, self._shown = [], None
        # A model that is built on another must not have that one's calls recorded and counted again.
        outer, caller = current_frame.set(None), calling_run.set(frame.env)
        try:
            await self._listen(model, messages)
            self._shown = join_chunks(self._chunks)
            _require_whole(self._shown)
        except BaseException as error:
            cut = self._charge(self._shown or _salvage(self._chunks))
            frame.scope.notes["partial"] = cut.text
            lost = isinstance(error, ReplyLost) or (self._chunks and isinstance(error, Exception))
            if lost and journal and calls_set_off(messages):
                # A failed step would be tried again on resume, and the provider would repeat the approved calls.
                raise OutcomeLost(str(error)) from None
            raise
        finally:
            current_frame.reset(outer)
            calling_run.reset(caller)
        return self._charge(self._shown)

    def settle_on(self, reply: Message) -> Message:
        self._frame.scope.notes.pop("partial", None)
        self._frame.scope.usage = [self._frame.agent, *self._spent.counts()]
        if self._chunks and (self._shown is None or _spoken(reply) != _spoken(self._shown)):
            self._retract()
        return reply

    async def _listen(self, model: "ChatModel", messages: Sequence[Message]) -> None:
        redactor = self._frame.env.redactor
        chunks = model.stream(redactor.messages(messages))
        async with aclosing(redactor.reply(chunks) if redactor else chunks) as stream:
            async for chunk in stream:
                self._chunks.append(chunk)
                if chunk.restart:
                    self._retract()
                for _, block in chunk.parts:
                    if isinstance(block, Text | Reasoning):
                        self._live.add(block.type, block.text)
                self._live.show()
                if outlet := self._frame.scope.outlet:
                    await outlet.send(chunk)

    def _retract(self) -> None:
        self._live.restart()
        if journal := self._frame.env.journal:
            journal.append(self._outside.record("model", "retracted", pack({"agent": self._speaker})))
        if outlet := self._frame.scope.outlet:
            outlet.void()

    def _charge(self, reply: Message) -> Message:
        self._spent += reply.usage or Usage(model_calls=1)
        self._frame.scope.usage = [self._frame.agent, *self._spent.counts()]
        return reply


def _salvage(chunks: Sequence[Chunk]) -> Message:
    """Chunks that contradict each other have no text to keep, but were still paid for."""
    try:
        return join_chunks(chunks)
    except ModelError:
        return join_chunks(replace(chunk, parts=()) for chunk in chunks)


def _spoken(reply: Message) -> list[str]:
    return [block.text for block in reply.content if isinstance(block, Text | Reasoning)]


def _require_whole(reply: Message) -> None:
    if reply.finish_reason == "content_filter":
        raise ModelError("The provider's content filter stopped the reply.")
    if reply.finish_reason == "length" and not reply.tool_calls:
        raise LimitReached("The model's reply was cut off at its token limit. Raise the model's max_tokens.")
