"""The routes that look across a tenant's runs."""

from fastapi import APIRouter, Depends, Response

from greenroom.compose.build.drawing import Outline
from greenroom.runner.client.run import JobSummary
from greenroom.schema.errors import RunNotFound
from greenroom.schema.interrupts import Interrupt
from greenroom.schema.usage import Usage
from greenroom.server.access import OpenRunner, Tenant
from greenroom.server.bodies import Root, SessionDetail
from greenroom.server.encoding import Json
from greenroom.server.intake import PathName
from greenroom.server.queries import require_known_query
from greenroom.server.runs import Limit
from greenroom.stores.protocol import SessionSummary

router = APIRouter(prefix="/api", tags=["Overview"], dependencies=[Depends(require_known_query)])


@router.get("/inbox", response_model=list[Interrupt])
async def read_inbox(tenant: Tenant, runner: OpenRunner, job: str | None = None, limit: Limit = 100) -> Response:
    """What waits for an answer, oldest first."""
    return Json(await runner.interrupts(job=job, tenant=tenant, limit=limit))


@router.get("/sessions", response_model=list[SessionSummary])
async def list_sessions(tenant: Tenant, runner: OpenRunner, limit: Limit = 100) -> Response:
    return Json(await runner.sessions(tenant=tenant, limit=limit))


@router.get("/sessions/{session}", response_model=SessionDetail)
async def read_session(session: PathName, tenant: Tenant, runner: OpenRunner) -> Response:
    if not await runner.runs(session=session, tenant=tenant, limit=1):
        raise RunNotFound(f"There is no session {session!r}. Check the name and the key.")
    messages = await runner.history(session, tenant=tenant)
    return Json(SessionDetail(messages, await runner.usage(tenant=tenant, session=session)))


@router.get("/jobs")
async def list_jobs(tenant: Tenant, runner: OpenRunner) -> list[JobSummary]:
    return await runner.jobs(tenant=tenant)


@router.get("/usage")
async def read_usage(tenant: Tenant, runner: OpenRunner) -> Usage:
    return await runner.usage(tenant=tenant)


@router.get("/root")
async def read_root(tenant: Tenant, runner: OpenRunner, name: str | None = None) -> Root:
    """An agent or graph that this server runs, by default its first, and the tenant of the key."""
    root = runner.root_named(name)
    schema = None if root.kind == "agent" else root.request_codec.schema
    return Root(root.name, root.kind, tenant, schema, Outline.of(root))
