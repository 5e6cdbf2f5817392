"""The ASGI app, put together."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline

from greenroom.core.options import require_whole
from greenroom.observability import collect_metrics
from greenroom.runner.runner import Runner
from greenroom.schema.errors import InvalidInput
from greenroom.server import agui, chat, console, inbox, inspection, jobs, metrics, overview, probes, runs
from greenroom.server.access import Access, Tenant
from greenroom.server.bodies import ErrorBody
from greenroom.server.errors import Refusal, handle_errors
from greenroom.server.intake import Intake
from greenroom.server.queries import TOTAL_HEADER
from greenroom.server.tracing import JoinTrace
from greenroom.server.upkeep import kept_up

MAX_BODY_BYTES = 1 << 20
REQUESTS_PER_MINUTE = 6000


def create_app(
    runner: Runner[Any, Any],
    keys: Mapping[str, str],
    *,
    metrics_key: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    requests_per_minute: int = REQUESTS_PER_MINUTE,
    tracebacks: bool = False,
    allowed_origins: Sequence[str] = (),
) -> FastAPI:
    """`keys` gives each API key's tenant. The app's lifespan opens the Runner, unless it is open, and has it work."""
    require_whole("max_body_bytes", max_body_bytes, 1, InvalidInput)
    require_whole("requests_per_minute", requests_per_minute, 1, InvalidInput)
    app: FastAPI = FastAPIOffline(
        title="Greenroom",
        version=version("greenroom"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=lambda _: kept_up(runner),
        responses={"4XX": {"model": ErrorBody, "description": "Refused. Nothing changed."}},
    )
    app.state.runner, app.state.tracebacks = runner, tracebacks
    app.state.access = Access(keys, metrics_key, requests_per_minute)
    if metrics_key:
        collect_metrics(runner)
    app.state.max_body_bytes = max_body_bytes
    app.add_middleware(Intake, max_body_bytes=max_body_bytes)
    app.add_middleware(JoinTrace)
    _allow(app, allowed_origins)
    handle_errors(app)
    app.include_router(runs.router)
    app.include_router(inspection.router)
    app.include_router(inbox.router)
    app.include_router(chat.router)
    app.include_router(jobs.router)
    app.include_router(overview.router)
    app.include_router(metrics.router)
    app.include_router(probes.router)
    app.include_router(agui.router)
    app.include_router(console.router)
    return app


def error_app(problem: str, keys: Mapping[str, str]) -> FastAPI:
    """A stand-in for a program that cannot be served: the console, and an API that only says why."""
    app = FastAPI(openapi_url=None)
    app.state.access = Access(keys, None, REQUESTS_PER_MINUTE)
    handle_errors(app)
    app.include_router(console.router)

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def refuse(_: Tenant) -> None:
        raise Refusal(503, "program_failed", problem)

    return app


def _allow(app: FastAPI, origins: Sequence[str]) -> None:
    """Let pages from these origins call the API. They still need a key."""
    if not all(
        isinstance(each, str) and re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", each) for each in origins
    ):
        raise InvalidInput("Allowed origins are a list of the form https://app.example.com: lower case, with no path.")
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Greenroom-Run-Id", "Link", "Retry-After", TOTAL_HEADER],
        )
