"""A run's place in an OpenTelemetry trace. Ids follow from the journal, so every process works out the same ones.

OpenTelemetry is optional, so it is imported only for a run that has a trace.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from greenroom.core.addresses import digest

if TYPE_CHECKING:
    from opentelemetry.context import Context


@dataclass(slots=True)
class RunTrace:
    """The trace of a run's work since its ending at `cursor`.

    `caller` is the traceparent under which the run began. If its spans are not `exported`, that is all there is.
    """

    salt: str
    caller: str | None
    cursor: int
    exported: bool = True

    @property
    def trace_id(self) -> int:
        return (
            int(self.caller.split("-")[1], 16) if self.caller else int.from_bytes(digest(self.salt, "trace", size=16))
        )

    def span_id(self, address: str, *attempt: object) -> int:
        """The root has one span for each start or resume, however many attempts that takes."""
        place = (address, *attempt) if "/" in address else (self.cursor,) if self.cursor else ()
        return int.from_bytes(digest(self.salt, "span", *place, size=8))

    def under_caller(self) -> "Context":
        from opentelemetry.context import Context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        return TraceContextTextMapPropagator().extract({"traceparent": self.caller or []}, Context())

    def under(self, span_id: int, provider: object) -> "Context":
        """The provider's sampler is asked about the run and not the span, so that a trace is kept or dropped whole."""
        from opentelemetry import trace

        caller, sampler = self.under_caller(), getattr(provider, "sampler", None)
        if sampler:
            kept = sampler.should_sample(caller, self.trace_id, "run").decision.is_sampled()
        else:
            kept = not self.caller or trace.get_current_span(caller).get_span_context().trace_flags.sampled
        span = trace.SpanContext(self.trace_id, span_id, is_remote=True, trace_flags=trace.TraceFlags(int(kept)))
        return trace.set_span_in_context(trace.NonRecordingSpan(span), caller)

    @contextmanager
    def inside(self, address: str, attempt: int) -> Iterator[None]:
        """Make a step's span the parent of those that its code opens."""
        # The run may have been submitted by a process that has OpenTelemetry, to one that has not.
        if not ("opentelemetry" in sys.modules or find_spec("opentelemetry")):
            yield
            return
        from opentelemetry import context, trace

        span_id, provider = self.span_id(address, attempt), trace.get_tracer_provider()
        token = context.attach(self.under(span_id, provider) if self.exported else self.under_caller())
        try:
            yield
        finally:
            context.detach(token)
