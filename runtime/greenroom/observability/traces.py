"""One trace for each run, whichever actors did the work and whichever process resumes it."""

from copy import copy
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision

from greenroom.core.addresses import digest
from greenroom.core.journal.records import Created
from greenroom.observability.conventions import describe
from greenroom.observability.timeline import TimedStep, timeline
from greenroom.runner.client.events import RunSegment


class _RootIds(IdGenerator):
    """The ids of a run's first span, which any process can work out again."""

    def __init__(self, salt: str) -> None:
        self._salt = salt

    def generate_trace_id(self) -> int:
        return int.from_bytes(digest(self._salt, "trace", size=16))

    def generate_span_id(self) -> int:
        return int.from_bytes(digest(self._salt, "span", size=8))


class Traces:
    def __init__(self, provider: trace.TracerProvider | None, content: bool) -> None:
        self._provider, self._content = provider, content

    def __call__(self, run_segment: RunSegment) -> None:
        row, root = run_segment.row, timeline(run_segment)
        tracer, ids = (
            trace.get_tracer("greenroom", tracer_provider=self._provider),
            _RootIds(run_segment.created.read(Created).salt),
        )
        shared = {"gen_ai.conversation.id": row.session, "greenroom.run.id": row.run_id, "greenroom.tenant": row.tenant}

        def emit(step: TimedStep, opener: trace.Tracer, parent: Context) -> None:
            name, attributes = describe(step, self._content)
            attributes |= shared | {"greenroom.address": step.address, "greenroom.outcome": step.outcome}
            span = opener.start_span(
                _encodable(name),
                parent,
                trace.SpanKind.CLIENT if step.kind == "model" else trace.SpanKind.INTERNAL,
                {key: _encodable(value) for key, value in attributes.items() if value is not None},
                start_time=int(step.start * 1e9),
            )
            if step.error or step.outcome == "lost":
                span.set_attribute("error.type", step.error.code if step.error else "lost")
                # An error's message often quotes what caused it.
                message = step.error.message if step.error and self._content else None
                span.set_status(trace.StatusCode.ERROR, _encodable(message))
            for child in step.children:
                emit(child, tracer, trace.set_span_in_context(span, Context()))
            span.end(int(step.end * 1e9))

        if row.cursor == 0 and isinstance(tracer, Tracer):
            # The API has no way to choose a span's ids, and the provider's own tracer is shared.
            opener = copy(tracer)
            opener.id_generator = ids
            emit(root, opener, Context())
        else:
            emit(root, tracer, _under_first_span(tracer, ids, describe(root, False)[0]))


def _encodable(value: Any) -> Any:
    """OTLP carries only UTF-8, which has no form for a lone surrogate."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _under_first_span(tracer: trace.Tracer, ids: _RootIds, name: str) -> Context:
    """The sampler is asked what it said of the first span, so that a trace is kept or dropped whole."""
    trace_id = ids.generate_trace_id()
    sampler = tracer.sampler if isinstance(tracer, Tracer) else ALWAYS_ON
    kept = sampler.should_sample(Context(), trace_id, name).decision is Decision.RECORD_AND_SAMPLE
    flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if kept else trace.TraceFlags.DEFAULT)
    first = trace.SpanContext(trace_id, ids.generate_span_id(), is_remote=True, trace_flags=flags)
    return trace.set_span_in_context(trace.NonRecordingSpan(first), Context())
