"""A model call as a step, with its text shown while it is produced."""

from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial

from greenroom.components.models.base import ChatModel
from greenroom.components.models.responses_items import calls_set_off
from greenroom.compose.hosted_calls import ApprovedRequest
from greenroom.core.callbacks import Subject
from greenroom.core.codec import MESSAGE, pack
from greenroom.core.frame import Frame
from greenroom.core.live_text import LiveText
from greenroom.core.signals import Halt
from greenroom.core.steps import Step
from greenroom.schema.chunks import Chunk, join_chunks
from greenroom.schema.errors import Failure, LimitReached, ModelError, ReplyLost
from greenroom.schema.messages import Message, Reasoning, Text
from greenroom.schema.usage import Usage


def model_step(frame: Frame, model: ChatModel, messages: Callable[[], Sequence[Message]]) -> Step[Message]:
    step = Step(frame, "model", MESSAGE, partial(_call, frame, model, messages), about={"agent": frame.agent})
    if approved := calls_set_off(messages()):
        about = {"agent": frame.agent, "calls": [{"tool": each.name, "arguments": each.arguments} for each in approved]}
        step = ApprovedRequest(frame, "model", MESSAGE, step.work, "once", about)
    step.subject = lambda: Subject(getattr(model, "name", frame.agent), type(model).__name__, "model", messages())
    return step


async def _call(outside: Frame, model: ChatModel, messages: Callable[[], Sequence[Message]], frame: Frame) -> Message:
    chunks: list[Chunk] = []
    try:
        with LiveText(frame, frame.agent) as live:
            async with aclosing(model.stream(messages())) as stream:
                async for chunk in stream:
                    chunks.append(chunk)
                    if chunk.restart and frame.env.journal:
                        frame.env.journal.append(outside.record("model", "retracted", pack({"agent": frame.agent})))
                        live.restart()
                    for _, block in chunk.parts:
                        if isinstance(block, Text | Reasoning):
                            live.add(block.type, block.text)
                    live.show()
                    if outlet := frame.scope.outlet:
                        if chunk.restart:
                            outlet.void()
                        await outlet.send(chunk)
        reply = join_chunks(chunks)
        _require_whole(reply)
    except BaseException as error:
        if chunks:
            cut = join_chunks(chunks)
            _charge(frame, cut)
            frame.scope.notes["partial"] = cut.text
        lost = isinstance(error, ReplyLost) or (chunks and isinstance(error, Exception))
        if lost and frame.env.journal and calls_set_off(messages()):
            # A failed step would be tried again on resume, and the provider would repeat the approved calls.
            raise Halt(Failure(ReplyLost.code, str(error), frame.address)) from None
        raise
    _charge(frame, reply)
    return reply


def _require_whole(reply: Message) -> None:
    if reply.finish_reason == "content_filter":
        raise ModelError("The provider's content filter stopped the reply.")
    if reply.finish_reason == "length" and not reply.tool_calls:
        raise LimitReached("The model's reply was cut off at its token limit. Raise the model's max_tokens.")


def _charge(frame: Frame, reply: Message) -> None:
    usage = reply.usage or Usage(model_calls=1)
    frame.scope.usage = [frame.agent, *usage.counts()]
