"""The AG-UI endpoint. A thread is a session, and a turn's requests, however many, share one durable run."""

import time
from base64 import b64decode
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ag_ui import core as ag
from fastapi import APIRouter
from pydantic import ValidationError
from sse_starlette import EventSourceResponse

from greenroom.core.addresses import digest
from greenroom.core.codec import explain, json_text
from greenroom.runner.client.operations import check_names
from greenroom.runner.client.run import Run
from greenroom.runner.runner import Runner
from greenroom.schema.errors import Conflict, GreenroomError, InvalidAnswer, InvalidInput, RunNotFound
from greenroom.schema.messages import Audio, Content, File, Image, Message, Text
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.agui_events import Retelling
from greenroom.server.agui_interrupts import CANCEL_RUN, answer_from
from greenroom.server.errors import refusal_for
from greenroom.server.streams import KEEP_ALIVE_SECONDS, SEND_TIMEOUT_SECONDS
from greenroom.server.upkeep import log_failure

MAX_NEW_MESSAGES = 100
_MEDIA: dict[str, type[Image | Audio | File]] = {"image": Image, "audio": Audio, "document": File}
router = APIRouter()


@router.post("/api/ag-ui", response_class=EventSourceResponse, status_code=200, tags=["AG-UI"])
async def run_agent(request: ag.RunAgentInput, runner: OpenRunner, tenant: Tenant) -> EventSourceResponse:
    """Start a turn, rejoin it, or answer its interrupts, and stream AG-UI events."""
    check_names(tenant=tenant, threadId=request.thread_id, runId=request.run_id)
    run = await (_resume if request.resume else _start)(request, runner, tenant)
    run.task.add_done_callback(log_failure)
    await run.recorded()
    lines = (json_text(event.model_dump(by_alias=True)) async for event in _events(request, run))
    return EventSourceResponse(lines, ping=KEEP_ALIVE_SECONDS, send_timeout=SEND_TIMEOUT_SECONDS, sep="\n")


async def _events(request: ag.RunAgentInput, run: Run[Any]) -> AsyncIterator[ag.BaseEvent]:
    yield ag.RunStartedEvent(thread_id=request.thread_id, run_id=request.run_id)
    retelling = Retelling(run.id, request.messages)
    try:
        async for event in run.earlier_events():
            retelling.recall(event)
        if request.resume or retelling.client_is_ahead:
            yield retelling.catch_up()
        async with aclosing(aiter(run)) as live:
            async for event in live:
                for told in retelling.tell(event):
                    yield told
        for told in retelling.finish(await run, request.thread_id, request.run_id):
            yield told
    except GreenroomError as error:
        yield ag.RunErrorEvent(message=refusal_for(error).detail, code=error.code)


async def _start(request: ag.RunAgentInput, runner: Runner, tenant: str) -> Run[Any]:
    """A run is named after the user message that began it, so no message begins two."""

    def run_id(message: ag.UserMessage) -> str:
        return "agui-" + digest(request.thread_id, message.id, size=12).hex()

    new: list[ag.UserMessage] = []
    for message in reversed(request.messages):
        if isinstance(message, ag.UserMessage):
            # A turn that failed before any reply leaves its message right before the next turn's.
            if new and await runner.store.find(tenant, run_id(message)):
                break
            new.insert(0, message)
            if len(new) > MAX_NEW_MESSAGES:
                raise InvalidInput(f"A turn takes at most {MAX_NEW_MESSAGES} new user messages.")
        elif new and message.role not in ("system", "developer"):
            break
    if not new:
        raise InvalidInput("Send a user message, or resume entries for the thread's interrupts.")
    input = _input(runner, [_message(each) for each in new])
    return runner.run(input, run_id=run_id(new[-1]), session=request.thread_id, tenant=tenant)


async def _resume(request: ag.RunAgentInput, runner: Runner, tenant: str) -> Run[Any]:
    entries = request.resume or []
    if len({entry.interrupt_id for entry in entries}) < len(entries):
        raise InvalidAnswer("Send one resume entry for each interrupt.")
    run_id = entries[0].interrupt_id.rpartition(":")[0]
    row = await runner.store.find(tenant, run_id) if run_id and run_id.isprintable() else None
    if row is None or row.session != request.thread_id:
        raise _no_interrupt(request, entries[0])
    known = {f"{run_id}:{each.id}": each for each in (await runner.store.inbox(row.key)).interrupts}
    answers: dict[str, Any] = {}
    for entry in entries:
        if (raised := known.get(entry.interrupt_id)) is None:
            raise _no_interrupt(request, entry)
        interrupt = raised.interrupt(run_id)
        # A client must cancel an expired interrupt to go on. The run has its own way with those.
        if entry.status == "cancelled" and interrupt.expires_at and interrupt.expires_at <= time.time():
            continue
        answers[raised.id] = answer_from(entry, interrupt)
        if answers[raised.id] is CANCEL_RUN and not raised.is_open:
            raise Conflict(f"Interrupt {entry.interrupt_id} already has an answer.")
    if any(answer is CANCEL_RUN for answer in answers.values()):
        await runner.cancel(run_id, tenant=tenant, reason="A person declined to answer.")
        return runner.attach(run_id, tenant=tenant)
    return runner.resume(run_id, answers, tenant=tenant)


def _no_interrupt(request: ag.RunAgentInput, entry: ag.ResumeEntry) -> RunNotFound:
    return RunNotFound(f"Thread {request.thread_id!r} has no interrupt {entry.interrupt_id[:300]!r}. Check both ids.")


def _input(runner: Runner, messages: list[Message]) -> Any:
    if runner.root.kind == "agent":
        return messages
    if not all(isinstance(block, Text) for message in messages for block in message.content):
        raise InvalidInput("A graph takes only text.")
    text, codec = "\n\n".join(message.text for message in messages), runner.root.request_codec
    try:
        return text if codec.annotation in (str, Any) else codec.adapter.validate_json(text, extra="forbid")
    except ValidationError as error:
        raise InvalidInput(f"Send the graph's input as JSON in the message: {explain(error)}") from None


def _message(message: ag.UserMessage) -> Message:
    if isinstance(message.content, str):
        return Message.user(message.content)
    return Message.user(*map(_content, message.content))


def _content(part: Any) -> Content:
    if isinstance(part, ag.TextPart):
        return Text(part.text)
    if part.type not in _MEDIA or not isinstance(part.source, ag.DataSource):
        raise InvalidInput("A message takes text, and images, audio or documents as inline data.")
    try:
        return _MEDIA[part.type](data=b64decode(part.source.value, validate=True), media_type=part.source.mime_type)
    except ValueError:
        raise InvalidInput("Inline data must be base64.") from None
