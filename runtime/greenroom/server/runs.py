"""The routes that start, read and direct runs."""

import asyncio
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse

from greenroom.core.journal.records import Created, Ended
from greenroom.runner.client.answers import decisions_in
from greenroom.runner.client.run import Run, RunSummary
from greenroom.runner.client.trees import waits_of
from greenroom.runner.runner import Runner
from greenroom.schema.errors import InvalidInput, RunNotFound
from greenroom.server.access import OpenRunner, Tenant, Tracebacks
from greenroom.server.bodies import (
    MAX_CURSOR,
    Accepted,
    Answers,
    Cancel,
    FileSummary,
    Fork,
    Pause,
    Resume,
    Resumed,
    RunDetail,
    RunPreview,
    Send,
    Steer,
    Turn,
)
from greenroom.server.encoding import Json, shown
from greenroom.server.inputs import input_for, user_messages
from greenroom.server.intake import PathName
from greenroom.server.previews import with_previews
from greenroom.server.queries import Filtered, Limit, Wait, page, page_headers, require_known_query, stored_run
from greenroom.server.streams import event_stream, watching
from greenroom.server.upkeep import log_failure
from greenroom.stores.entities import StoredRun
from greenroom.workspace.table import as_bytes

router = APIRouter(prefix="/api", tags=["Runs"], dependencies=[Depends(require_known_query)])
CLAIM_POLL_SECONDS = 0.02
_STEERABLE = "running", "waiting", "paused"
_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "The run's events, up to its latest `end`.", "content": {"text/event-stream": {}}}
}
_WAITED: dict[int | str, dict[str, Any]] = {200: {"model": RunDetail, "description": "It stopped within `wait`."}}


@router.post("/runs", status_code=202, response_model=Accepted, responses={200: _STREAM[200] | _WAITED[200]})
async def start_run(
    turn: Turn,
    tenant: Tenant,
    runner: OpenRunner,
    tracebacks: Tracebacks,
    wait: Wait = 0,
    accept: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    """Replies once the run is on record. With `Accept: text/event-stream`, replies with its events."""
    options = dict(turn)
    request = input_for(runner.root_named(turn.root), options.pop("input"))
    run = await _recorded(runner.run(request, tenant=tenant, **options))
    if "text/event-stream" not in accept:
        return await _reply(runner, run, Accepted(run.id), wait, tracebacks)
    stream = event_stream(nullcontext(run), tracebacks)
    stream.headers["Greenroom-Run-Id"] = quote(run.id, safe="")
    return stream


@router.get("/runs", response_model=list[RunSummary] | list[RunPreview])
async def list_runs(
    request: Request,
    tenant: Tenant,
    runner: OpenRunner,
    filters: Filtered,
    text: str | None = None,
    limit: Limit = 100,
    before: str | None = None,
    previews: bool = False,
) -> Response:
    """Newest first. `text` is looked for in the id, the session and the input."""
    found = await runner.runs(text=text, tenant=tenant, limit=limit + 1, before=before, **filters)
    if previews:
        found = await with_previews(runner.store, tenant, found)
    count = None if text else partial(runner.count, "runs", tenant=tenant, **filters)
    return await page(request, found, limit, "before", lambda last: last.run_id, count)


@router.get("/runs/{run_id}", response_model=RunDetail)
async def read_run(
    run_id: PathName, tenant: Tenant, runner: OpenRunner, tracebacks: Tracebacks, wait: Wait = 0
) -> Response:
    if wait:
        with watching(runner, tenant, run_id) as watched:
            await _stops(watched, wait)
    return await _detail(runner, tenant, run_id, tracebacks)


@router.get("/runs/{run_id}/events", response_class=Response, responses=_STREAM)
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
    return event_stream(watching(runner, tenant, run_id, after if last_event_id is None else last_event_id), tracebacks)


@router.get("/runs/{run_id}/files", response_model=list[FileSummary])
async def list_files(
    request: Request,
    run_id: PathName,
    tenant: Tenant,
    runner: OpenRunner,
    prefix: str = "",
    limit: Limit = 100,
    after: str = "",
) -> Response:
    """The workspace as this run has left it so far, in order of path."""
    files = {
        path: text for path, text in (await runner.files(run_id, tenant=tenant)).items() if path.startswith(prefix)
    }
    paths = [path for path in files if path > after]
    return Json(
        [FileSummary(path, len(as_bytes(files[path]))) for path in paths[:limit]],
        headers=page_headers(request, len(files), after=paths[limit - 1] if len(paths) > limit else None),
    )


@router.get("/runs/{run_id}/files/{path:path}", response_class=PlainTextResponse)
async def read_file(run_id: PathName, path: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    """Always as plain text, so that a browser never runs what a model wrote."""
    if (text := (await runner.files(run_id, tenant=tenant)).get(path)) is None:
        raise RunNotFound(f"Run {run_id} has no file {path[:300]!r}. Take a path from its list of files.")
    return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})


@router.post("/runs/{run_id}/answers", status_code=202, response_model=Resumed, responses=_WAITED)
async def answer_run(
    run_id: PathName, body: Answers, tenant: Tenant, runner: OpenRunner, tracebacks: Tracebacks, wait: Wait = 0
) -> Response:
    """Record answers to any of the run's interrupts, all or none, and carry on."""
    answers = {id: each.answer() for id, each in body.answers.items()}
    return await _reply(runner, *await _resume(runner, tenant, run_id, answers, body), wait, tracebacks)


@router.post("/runs/{run_id}/messages", status_code=202, response_model=Accepted)
async def send_message(run_id: PathName, body: Send, tenant: Tenant, runner: OpenRunner) -> Accepted:
    """Send a message for the run's `ctx.receive`. Replies once it is on record."""
    await runner.send(run_id, body.name, body.value, id=body.id, tenant=tenant)
    return Accepted(run_id)


@router.post("/runs/{run_id}/resume", status_code=202, response_model=Resumed, responses=_WAITED)
async def resume_run(
    run_id: PathName,
    tenant: Tenant,
    runner: OpenRunner,
    tracebacks: Tracebacks,
    body: Resume | None = None,
    wait: Wait = 0,
) -> Response:
    """Try a failed run again, from the step that failed."""
    return await _reply(runner, *await _resume(runner, tenant, run_id, None, body), wait, tracebacks)


@router.post("/runs/{run_id}/fork", status_code=202, response_model=Accepted, responses=_WAITED)
async def fork_run(
    run_id: PathName, body: Fork, tenant: Tenant, runner: OpenRunner, tracebacks: Tracebacks, wait: Wait = 0
) -> Response:
    """Start a new run that keeps this one's outcomes up to a cursor, and does the rest afresh."""
    run = await _recorded(runner.fork(run_id, at=body.at, fork_id=body.fork_id, tenant=tenant))
    return await _reply(runner, run, Accepted(run.id), wait, tracebacks)


@router.post("/sessions/{session}/steer", status_code=202, response_model=Accepted, responses=_WAITED)
async def steer_session(
    session: PathName, body: Steer, tenant: Tenant, runner: OpenRunner, tracebacks: Tracebacks, wait: Wait = 0
) -> Response:
    """Add a user message to the session's unfinished run. The agent reads it before its next model call."""
    message, *others = user_messages(body.input)
    if others:
        raise InvalidInput("Steer with one message at a time.")
    run = await _recorded(await runner.steer(session, message, id=body.id, tenant=tenant))
    return await _reply(runner, run, Accepted(run.id), wait, tracebacks)


@router.post("/runs/{run_id}/pause", response_model=RunDetail)
async def pause_run(
    run_id: PathName, tenant: Tenant, runner: OpenRunner, tracebacks: Tracebacks, body: Pause | None = None
) -> Response:
    """Bring a running run to a breakpoint, and reply once it is there. Any other run is left as it is."""
    await runner.pause(run_id, tenant=tenant, **dict(body or ()))
    return await _detail(runner, tenant, run_id, tracebacks)


@router.post("/runs/{run_id}/cancel", response_model=RunDetail)
async def cancel_run(
    run_id: PathName, tenant: Tenant, runner: OpenRunner, tracebacks: Tracebacks, body: Cancel | None = None
) -> Response:
    """End the run for good. One that has completed is left as it is. See `unstopped` in the reply."""
    await runner.cancel(run_id, tenant=tenant, **dict(body or ()))
    return await _detail(runner, tenant, run_id, tracebacks)


async def _recorded(run: Run[Any]) -> Run[Any]:
    run.task.add_done_callback(log_failure)
    await run.recorded()
    return run


async def _stops(run: Run[Any], seconds: float) -> bool:
    """Whether the run pauses or ends in time. It goes on either way."""
    if done := (await asyncio.wait([run.task], timeout=seconds))[0]:
        await run
    return bool(done)


async def _reply(
    runner: Runner[Any, Any], run: Run[Any], receipt: Accepted | Resumed, wait: float, tracebacks: bool
) -> Response:
    if wait and await _stops(run, wait):
        return await _detail(runner, run.tenant, run.id, tracebacks)
    return Json(receipt, 202)


async def _detail(runner: Runner[Any, Any], tenant: str, run_id: str, tracebacks: bool) -> Response:
    stored = await stored_run(runner, tenant, run_id)
    summary, ending = RunSummary.of(stored.row), stored.ending and stored.ending.read(Ended)
    if summary.status == "running":
        summary = replace(summary, usage=(await runner.summary(run_id, tenant=tenant)).usage)
    root = runner.roots.get(summary.root)
    return Json(
        RunDetail(
            **{field.name: getattr(summary, field.name) for field in fields(summary)},
            input=_input_of(stored),
            output=ending.value if ending else None,
            error=shown(ending.error if ending else None, tracebacks),
            interrupts=await runner.interrupts(run_id, tenant=tenant),
            decisions=await decisions_in(runner.store, stored.row),
            unstopped=(ending and ending.unstopped) or [],
            children=await runner.children(run_id, tenant=tenant) if stored.row.has_children else [],
            cancelled_children=(ending and ending.cancelled_children) or [],
            waits=await waits_of(runner.store, stored.row),
            job=stored.row.job,
            forked_from=stored.created.read(Created).forked_from,
            steerable=bool(root and root.steerable and summary.session and summary.status in _STEERABLE),
        )
    )


def _input_of(stored: StoredRun) -> Any:
    """As it was given: an agent's text is stored as a message."""
    match created := stored.created.read(Created):
        case Created("agent", [{"role": "user", "content": [{"type": "text", "text": text}]}]):
            return text
    return created.input


async def _resume(
    runner: Runner[Any, Any], tenant: str, run_id: str, answers: dict[str, Any] | None, body: Resume | None
) -> tuple[Run[Any], Resumed]:
    changes = {name: value for name, value in body or () if name in Resume.model_fields}
    before = (await stored_run(runner, tenant, run_id)).row
    run = await _recorded(runner.resume(run_id, answers, tenant=tenant, **changes))
    # Until a failed run is claimed again, a reader of its events would be told that it is over.
    while before.status == "failed" and (await stored_run(runner, tenant, run_id)).row.epoch == before.epoch:
        if run.task.done():
            await run
            break
        await asyncio.sleep(CLAIM_POLL_SECONDS)
    return run, Resumed(run_id, before.cursor)
