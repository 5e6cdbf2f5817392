"""The routes that a load balancer or an orchestrator asks. They need no key, and say nothing about runs."""

import asyncio

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from greenroom.core.journal.protocol import DEFAULT_TENANT
from greenroom.schema.errors import GreenroomError
from greenroom.server.access import OpenRunner

STORE_SECONDS = 2.0
router = APIRouter(tags=["Operator"], default_response_class=PlainTextResponse)


@router.get("/healthz")
async def read_health() -> str:
    """The process is alive. A restart would not bring a lost store back, so the store is not asked."""
    return "ok"


@router.get("/readyz", responses={503: {"description": "Send requests elsewhere for now."}})
async def read_readiness(runner: OpenRunner) -> PlainTextResponse:
    """The server can take requests: it is not stopping, and its store answers."""
    if runner.draining:
        return PlainTextResponse("The server is stopping.", 503)
    try:
        async with asyncio.timeout(STORE_SECONDS):
            await runner.store.find(DEFAULT_TENANT, "")
    except (GreenroomError, TimeoutError):
        return PlainTextResponse("The store does not answer.", 503)
    return PlainTextResponse("ok")
