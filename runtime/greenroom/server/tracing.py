"""Joining the trace that a request belongs to."""

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send


class JoinTrace:
    """Middleware that makes a request's `traceparent` the current span, which a run that it starts goes under.

    With a global tracer provider FastAPI has done so already, and has opened a span for the request.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (header := Headers(scope=scope).get("traceparent")):
            return await self._app(scope, receive, send)
        caller = TraceContextTextMapPropagator().extract({"traceparent": header}, context.get_current())
        ours, theirs = (trace.get_current_span(each).get_span_context().trace_id for each in (None, caller))
        token = context.attach(context.get_current() if ours == theirs else caller)
        try:
            return await self._app(scope, receive, send)
        finally:
            context.detach(token)
