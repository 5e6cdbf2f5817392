"""A run's events as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from dataclasses import replace
from typing import Any

from sse_starlette import EventSourceResponse, ServerSentEvent

from greenroom.core.codec import json_text
from greenroom.runner.client.run import Run
from greenroom.runner.runner import Runner
from greenroom.schema.errors import GreenroomError
from greenroom.schema.events import Ended, Event, Finished, ToolReturned
from greenroom.server.encoding import shown
from greenroom.server.errors import refusal_for

KEEP_ALIVE_SECONDS = 15
SEND_TIMEOUT_SECONDS = 60
# A write costs more than an event does, so the next waits for company, unless the run ends: this long for every open
# stream, within these bounds.
_GATHER_SECONDS, _SHORTEST_GATHER, _LONGEST_GATHER = 0.002, 0.02, 0.1
_streamed: set[Run[Any]] = set()


def _frame(event: Event, tracebacks: bool) -> str:
    if isinstance(event, Ended | Finished | ToolReturned) and event.error:
        event = replace(event, error=shown(event.error, tracebacks))
    return f"id: {event.cursor}\nevent: {event.type}\ndata: {json_text(event)}\n\n"


@contextmanager
def watching(runner: Runner[Any, Any], tenant: str, run_id: str, after: int = 0) -> Iterator[Run[Any]]:
    """A handle that only watches: dropping it leaves the run alone."""
    run = runner.attach(run_id, after=after, tenant=tenant)
    try:
        yield run
    finally:
        run.task.cancel()


def event_stream(handle: AbstractContextManager[Run[Any]], tracebacks: bool) -> EventSourceResponse:
    async def frames() -> AsyncIterator[ServerSentEvent | bytes]:
        with handle as run:
            _streamed.add(run)
            try:
                async with aclosing(run.event_batches()) as batches:
                    async for batch in batches:
                        yield "".join([_frame(event, tracebacks) for event in batch]).encode()
                        gather = min(max(len(_streamed) * _GATHER_SECONDS, _SHORTEST_GATHER), _LONGEST_GATHER)
                        await asyncio.wait([run.task], timeout=gather)
            except GreenroomError as error:
                yield ServerSentEvent(bytes(refusal_for(error).response().body).decode(), event="error", sep="\n")
            finally:
                _streamed.remove(run)

    return EventSourceResponse(frames(), ping=KEEP_ALIVE_SECONDS, send_timeout=SEND_TIMEOUT_SECONDS, sep="\n")
