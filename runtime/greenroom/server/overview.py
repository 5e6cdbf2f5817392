"""The routes that look across a tenant's runs."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from greenroom.compose.build.drawing import Outline
from greenroom.runner.client.job_results import JobSummary
from greenroom.schema.errors import RunNotFound
from greenroom.schema.interrupts import Interrupt, InterruptKind
from greenroom.schema.messages import Role
from greenroom.schema.usage import Usage
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.bodies import Root, SessionDetail
from greenroom.server.encoding import Json
from greenroom.server.intake import PathName
from greenroom.server.queries import Filtered, Limit, page, page_headers, require_known_query
from greenroom.stores.protocol import SessionSummary

router = APIRouter(prefix="/api", tags=["Overview"], dependencies=[Depends(require_known_query)])


@router.get("/inbox", response_model=list[Interrupt])
async def read_inbox(
    request: Request,
    tenant: Tenant,
    runner: OpenRunner,
    filters: Filtered,
    kind: InterruptKind | None = None,
    tool: str | None = None,
    text: str | None = None,
    limit: Limit = 100,
    after: str | None = None,
) -> Response:
    """What waits for an answer, oldest first. `text` is looked for in the `info`."""
    found = await runner.interrupts(
        kind=kind, tool=tool, text=text, tenant=tenant, limit=limit + 1, after=after, **filters
    )
    count = partial(runner.count, "interrupts", tenant=tenant, **filters) if {kind, tool, text} == {None} else None
    return await page(request, found, limit, "after", lambda last: f"{last.run_id}:{last.id}", count)


@router.get("/sessions", response_model=list[SessionSummary])
async def list_sessions(
    request: Request,
    tenant: Tenant,
    runner: OpenRunner,
    filters: Filtered,
    text: str | None = None,
    limit: Limit = 100,
    before: str | None = None,
) -> Response:
    """The most recently updated first. `text` is looked for in the name."""
    found = await runner.sessions(text=text, tenant=tenant, limit=limit + 1, before=before, **filters)
    count = None if text else partial(runner.count, "sessions", tenant=tenant, **filters)
    return await page(request, found, limit, "before", lambda last: last.cursor, count)


@router.get("/sessions/{session}", response_model=SessionDetail)
async def read_session(
    request: Request,
    session: PathName,
    tenant: Tenant,
    runner: OpenRunner,
    role: Role | None = None,
    text: str | None = None,
    limit: Annotated[int | None, Query(ge=1, le=1000)] = None,
    after: Annotated[int, Query(ge=0, description="How many of the chosen messages to pass over.")] = 0,
) -> Response:
    """The messages, oldest first, and the whole session's usage."""
    if not await runner.runs(session=session, tenant=tenant, limit=1):
        raise RunNotFound(f"There is no session {session!r}. Check the name and the key.")
    messages = await runner.history(session, role=role, text=text, tenant=tenant)
    end = after + (limit or len(messages))
    return Json(
        SessionDetail(messages[after:end], await runner.usage(tenant=tenant, session=session)),
        headers=page_headers(request, len(messages), after=end if end < len(messages) else None),
    )


@router.get("/jobs", response_model=list[JobSummary])
async def list_jobs(
    request: Request,
    tenant: Tenant,
    runner: OpenRunner,
    filters: Filtered,
    text: str | None = None,
    limit: Limit = 100,
    before: str | None = None,
) -> Response:
    """Newest first. `text` is looked for in the id."""
    found = await runner.jobs(text=text, tenant=tenant, limit=limit + 1, before=before, **filters)
    count = None if text else partial(runner.count, "jobs", tenant=tenant, **filters)
    return await page(request, found, limit, "before", lambda last: last.job_id, count)


@router.get("/usage")
async def read_usage(tenant: Tenant, runner: OpenRunner) -> Usage:
    return await runner.usage(tenant=tenant)


@router.get("/root")
async def read_root(tenant: Tenant, runner: OpenRunner, name: str | None = None) -> Root:
    """An agent or graph that this server runs, by default its first, and the tenant of the key."""
    root = runner.root_named(name)
    schema = None if root.kind == "agent" else root.request_codec.schema
    return Root(root.name, root.kind, tenant, schema, Outline.of(root))
