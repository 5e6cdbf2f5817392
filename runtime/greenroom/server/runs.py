"""The routes that start, read, answer and cancel runs."""

import asyncio
from dataclasses import fields
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Response
from pydantic import ValidationError

from greenroom.compose.runnable import Runnable
from greenroom.core.codec import explain, json_text
from greenroom.core.journal.records import Created, Ended
from greenroom.runner.client.answers import decisions_in
from greenroom.runner.client.operations import check_names
from greenroom.runner.client.run import RunSummary
from greenroom.runner.runner import Runner
from greenroom.schema.errors import InvalidInput, RunNotFound
from greenroom.schema.events import RunStatus
from greenroom.server.access import OpenRunner, Tenant, Tracebacks
from greenroom.server.bodies import Accepted, Answers, Resumed, RunDetail, Turn
from greenroom.server.encoding import Json, shown
from greenroom.server.intake import PathName
from greenroom.server.queries import require_known_query
from greenroom.server.streams import event_stream
from greenroom.server.upkeep import log_failure
from greenroom.stores.protocol import StoredRun

router = APIRouter(prefix="/api/runs", tags=["Runs"], dependencies=[Depends(require_known_query)])
Limit = Annotated[int, Query(ge=1, le=1000)]
MAX_CURSOR = 2**31 - 1
CLAIM_POLL_SECONDS = 0.02
_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "The run's events, up to its latest `end`.", "content": {"text/event-stream": {}}}
}


@router.post("", status_code=202, response_model=Accepted, responses=_STREAM)
async def start_run(
    turn: Turn,
    tenant: Tenant,
    runner: OpenRunner,
    tracebacks: Tracebacks,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """Replies once the run is on record. With `Accept: text/event-stream`, replies with its events."""
    if {turn.run_id, turn.session} & {".", ".."}:
        raise InvalidInput("A URL cannot name a run or a session called '.' or '..'. Choose another name.")
    request = _request(runner.root_named(turn.root), turn.input)
    run = runner.run(
        request,
        root=turn.root,
        run_id=turn.run_id,
        session=turn.session,
        tenant=tenant,
        values=turn.values,
        on_busy=turn.on_busy,
    )
    run.task.add_done_callback(log_failure)
    await run.recorded()
    if "text/event-stream" not in accept:
        return Json(Accepted(run.id), 202)
    stream = event_stream(runner, tenant, run.id, 0, tracebacks)
    stream.headers["Greenroom-Run-Id"] = quote(run.id, safe="")
    return stream


@router.get("", response_model=list[RunSummary])
async def list_runs(
    tenant: Tenant,
    runner: OpenRunner,
    status: RunStatus | None = None,
    session: str | None = None,
    job: str | None = None,
    limit: Limit = 100,
    before: str | None = None,
) -> Response:
    """Newest first. For the next page, pass the last run's id as `before`."""
    return Json(await runner.runs(status=status, session=session, job=job, tenant=tenant, limit=limit, before=before))


@router.get("/{run_id}", response_model=RunDetail)
async def read_run(run_id: PathName, tenant: Tenant, runner: OpenRunner, tracebacks: Tracebacks) -> Response:
    stored = await _stored(runner, tenant, run_id)
    summary, ending = RunSummary.of(stored.row), stored.ending and stored.ending.read(Ended)
    return Json(
        RunDetail(
            **{field.name: getattr(summary, field.name) for field in fields(summary)},
            input=_input_of(stored),
            output=ending.value if ending else None,
            error=shown(ending.error if ending else None, tracebacks),
            interrupts=await runner.interrupts(run_id, tenant=tenant),
            decisions=await decisions_in(runner.store, stored.row),
        )
    )


@router.get("/{run_id}/events", response_class=Response, responses=_STREAM)
async def read_events(
    run_id: PathName,
    tenant: Tenant,
    runner: OpenRunner,
    tracebacks: Tracebacks,
    after: Annotated[int, Query(ge=0, le=MAX_CURSOR)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, le=MAX_CURSOR)] = None,
) -> Response:
    """`Last-Event-ID` wins over `after`, since a client that rejoins repeats its first URL."""
    await runner.summary(run_id, tenant=tenant)
    return event_stream(runner, tenant, run_id, after if last_event_id is None else last_event_id, tracebacks)


@router.post("/{run_id}/answers", status_code=202)
async def answer_run(run_id: PathName, body: Answers, tenant: Tenant, runner: OpenRunner) -> Resumed:
    """Record answers to any of the run's interrupts, all or none, and carry on."""
    return await _resume(runner, tenant, run_id, {id: each.answer() for id, each in body.answers.items()})


@router.post("/{run_id}/resume", status_code=202)
async def resume_run(run_id: PathName, tenant: Tenant, runner: OpenRunner) -> Resumed:
    """Try a failed run again, from the step that failed."""
    return await _resume(runner, tenant, run_id, None)


@router.post("/{run_id}/cancel", response_model=RunSummary)
async def cancel_run(run_id: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    """End the run for good. One that has finished is left as it is."""
    await runner.cancel(run_id, tenant=tenant)
    return Json(await runner.summary(run_id, tenant=tenant))


def _request(root: Runnable[Any, Any], given: Any) -> Any:
    if root.kind == "agent":
        # Whole messages would let a client speak as the system, the model or a tool.
        if not isinstance(given, str):
            raise InvalidInput(f"{root.name!r} is an agent, so its input is text.")
        return given
    try:
        return root.request_codec.adapter.validate_json(json_text(given), extra="forbid")
    except ValidationError as error:
        raise InvalidInput(f"The input does not fit {root.request_codec.name}: {explain(error)}") from None


def _input_of(stored: StoredRun) -> Any:
    """As it was given: an agent's text is stored as a message."""
    match created := stored.created.read(Created):
        case Created("agent", [{"role": "user", "content": [{"type": "text", "text": text}]}]):
            return text
    return created.input


async def _stored(runner: Runner[Any, Any], tenant: str, run_id: str) -> StoredRun:
    check_names(tenant=tenant, run_id=run_id)
    if stored := (await runner.store.stored(tenant, [run_id])).get(run_id):
        return stored
    raise RunNotFound(f"There is no run {run_id!r}. Check the id and the key.")


async def _resume(runner: Runner[Any, Any], tenant: str, run_id: str, answers: dict[str, Any] | None) -> Resumed:
    before = (await _stored(runner, tenant, run_id)).row
    run = runner.resume(run_id, answers, tenant=tenant)
    run.task.add_done_callback(log_failure)
    await run.recorded()
    # Until a failed run is claimed again, a reader of its events would be told that it is over.
    while before.status == "failed" and (await _stored(runner, tenant, run_id)).row.epoch == before.epoch:
        if run.task.done():
            await run
            break
        await asyncio.sleep(CLAIM_POLL_SECONDS)
    return Resumed(run_id, before.cursor)
