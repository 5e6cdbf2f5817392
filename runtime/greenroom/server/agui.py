"""The AG-UI endpoint. A thread is a session, and a turn's requests, however many, share one durable run."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ag_ui import core as ag
from fastapi import APIRouter, Request
from sse_starlette import EventSourceResponse

from greenroom.core.codec import json_text
from greenroom.core.options import check_names
from greenroom.runner.client.run import Run, RunSummary
from greenroom.runner.runner import Runner
from greenroom.schema.errors import Conflict, GreenroomError, InvalidAnswer, RunNotFound
from greenroom.schema.usage import Usage
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.agui_events import Retelling
from greenroom.server.agui_interrupts import CANCEL_RUN, answer_from
from greenroom.server.agui_threads import Thread
from greenroom.server.errors import Refusal, refusal_for
from greenroom.server.intake import THREAD_PATH
from greenroom.server.streams import KEEP_ALIVE_SECONDS, SEND_TIMEOUT_SECONDS
from greenroom.server.upkeep import log_failure

router = APIRouter()


@router.post(THREAD_PATH, response_class=EventSourceResponse, status_code=200, tags=["AG-UI"])
async def run_agent(
    request: ag.RunAgentInput, http: Request, runner: OpenRunner, tenant: Tenant, root: str | None = None
) -> EventSourceResponse:
    """Start a turn, rejoin it, or answer its interrupts, and stream AG-UI events. `root` picks one of several."""
    check_names(tenant=tenant, threadId=request.thread_id, runId=request.run_id)
    thread = Thread(runner, tenant, request.thread_id, root)
    new = [] if request.resume else await thread.new_messages(request.messages)
    taken = sum(len(each.model_dump_json(exclude_none=True).encode()) for each in request.resume or new)
    if taken > (most := http.app.state.max_body_bytes):
        raise Refusal(413, "too_large", f"A turn's new messages or answers are at most {most} bytes. Send less.")
    if request.resume:
        run, spent = await _resume(request, runner, tenant, thread)
    else:
        run, spent = await thread.turn(request.messages, new), Usage()
    run.task.add_done_callback(log_failure)
    await run.recorded()
    lines = (json_text(event.model_dump(by_alias=True)) async for event in _events(request, run, spent))
    return EventSourceResponse(lines, ping=KEEP_ALIVE_SECONDS, send_timeout=SEND_TIMEOUT_SECONDS, sep="\n")


async def _events(request: ag.RunAgentInput, run: Run[Any], spent: Usage) -> AsyncIterator[ag.BaseEvent]:
    yield ag.RunStartedEvent(thread_id=request.thread_id, run_id=request.run_id, protocol_version=ag.PROTOCOL_VERSION)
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
        result = await run
        for told in retelling.finish(result, request.thread_id, request.run_id, [_tokens(result.usage, spent)]):
            yield told
    except GreenroomError as error:
        yield ag.RunErrorEvent(message=refusal_for(error).detail, code=error.code)


def _tokens(total: Usage, spent: Usage) -> ag.TokenUsage:
    """A request that resumes a run reports only what was used since the pause."""
    return ag.TokenUsage(
        input_tokens=total.input_tokens - spent.input_tokens,
        output_tokens=total.output_tokens - spent.output_tokens,
        total_tokens=total.tokens - spent.tokens,
        reasoning_tokens=total.reasoning_tokens - spent.reasoning_tokens,
        cached_input_tokens=total.cached_tokens - spent.cached_tokens,
    )


async def _resume(request: ag.RunAgentInput, runner: Runner, tenant: str, thread: Thread) -> tuple[Run[Any], Usage]:
    """The run, and what it had used before."""
    entries = request.resume or []
    if len({entry.interrupt_id for entry in entries}) < len(entries):
        raise InvalidAnswer("Send one resume entry for each interrupt.")
    run_id = entries[0].interrupt_id.rpartition(":")[0]
    row = await runner.store.find(tenant, run_id) if run_id and run_id.isprintable() else None
    if row is None or not thread.holds(row):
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
        return runner.attach(run_id, tenant=tenant), RunSummary.of(row).usage
    return runner.resume(run_id, answers, tenant=tenant), RunSummary.of(row).usage


def _no_interrupt(request: ag.RunAgentInput, entry: ag.ResumeEntry) -> RunNotFound:
    return RunNotFound(f"Thread {request.thread_id!r} has no interrupt {entry.interrupt_id[:300]!r}. Check both ids.")
