"""The routes that look across a tenant's runs."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from greenroom.compose.build.drawing import Outline
from greenroom.core import clock
from greenroom.jobs.compare import Comparison
from greenroom.runner.client.job_results import JobSummary
from greenroom.schema.errors import RunNotFound
from greenroom.schema.messages import Role
from greenroom.schema.usage import Usage
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.bodies import ErrorBody, Root, ScheduleSummary, SessionDetail
from greenroom.server.encoding import Json
from greenroom.server.errors import Refusal
from greenroom.server.intake import PathName
from greenroom.server.queries import Filtered, Limit, page, page_headers, require_known_query
from greenroom.stores.entities import SessionSummary, WorkerSummary

router = APIRouter(prefix="/api", tags=["Overview"], dependencies=[Depends(require_known_query)])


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
    """The most recently updated first. `text` is looked for in the name and the first input."""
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


@router.get("/jobs/{a}/compare/{b}", response_model=Comparison)
async def compare_jobs(a: PathName, b: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    """Two scored jobs, row by row, with each score's paired difference: b's mean less a's."""
    return Json(await runner.compare(a, b, tenant=tenant))


@router.get("/usage")
async def read_usage(tenant: Tenant, runner: OpenRunner) -> Usage:
    return await runner.usage(tenant=tenant)


@router.get("/root")
async def read_root(tenant: Tenant, runner: OpenRunner, name: str | None = None) -> Root:
    """An agent or graph that this server runs, by default its first, and the tenant of the key."""
    root = runner.root_named(name)
    schema = None if root.kind == "agent" else root.request_codec.schema
    return Root(root.name, root.kind, tenant, schema, Outline.of(root), list(runner.roots))


@router.get("/workers", responses={403: {"model": ErrorBody, "description": "The server has several tenants."}})
async def list_workers(request: Request, runner: OpenRunner) -> list[WorkerSummary]:
    """The store's live workers. They serve all tenants, so only a server with one tenant lists them."""
    if not request.app.state.access.has_one_tenant:
        raise Refusal(403, "forbidden", "This server's tenants share the workers. List them with `greenroom workers`.")
    return await runner.workers()


@router.get("/schedules", response_model=list[ScheduleSummary])
async def list_schedules(tenant: Tenant, runner: OpenRunner) -> Response:
    """The tenant's schedules in this server's Runner."""
    found = []
    for each in (each for each in runner.schedules if each.tenant == tenant):
        prefix = f"{each.name}@"
        runs = await runner.runs(root=each.root, text=prefix, tenant=tenant, limit=20)
        latest = next((run for run in runs if run.run_id.startswith(prefix)), None)
        next_at = each.tick_after(clock.now())
        found.append(ScheduleSummary(str(each.name), str(each.root), each.cron, each.tz, next_at, latest))
    return Json(found)
