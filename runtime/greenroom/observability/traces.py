"""One trace for each run, whichever actors did the work and whichever process resumes it."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.id_generator import IdGenerator

from greenroom.core.addresses import child_id
from greenroom.core.tracing import RunTrace
from greenroom.observability.conventions import describe
from greenroom.observability.timeline import TimedStep, Timelines
from greenroom.runner.client.monitor import NewRecords, Observer


@dataclass
class _ChosenIds(IdGenerator):
    """A span's ids, which its children have been given as their parent's before it is made."""

    trace_id: int
    span_id: int

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class Traces(Observer):
    """The maker of a span for each step, as that step ends."""

    makes_spans = True

    def __init__(self, provider: trace.TracerProvider | None, content: bool) -> None:
        self._provider, self._content, self._timelines = provider, content, Timelines()

    def see(self, new: NewRecords) -> None:
        row, timeline, provider = new.row, self._timelines.of(new), self._provider or trace.get_tracer_provider()
        # The API has no way to choose a span's ids, and the provider's own tracer is shared.
        tracer = copy(provider.get_tracer("greenroom"))
        shared = {"gen_ai.conversation.id": row.session, "greenroom.run.id": row.run_id, "greenroom.tenant": row.tenant}
        shared["greenroom.run.parent"] = row.parent
        for step in timeline.ended_steps(new):
            name, attributes = describe(step, self._content)
            attributes |= shared | {"greenroom.address": step.address, "greenroom.outcome": step.outcome}
            if isinstance(tracer, Tracer):
                tracer.id_generator = _ChosenIds(timeline.trace.trace_id, step.span_id)
            span = tracer.start_span(
                _encodable(name),
                _parent(step, timeline.trace, provider),
                trace.SpanKind.CLIENT if step.kind == "model" else trace.SpanKind.INTERNAL,
                {key: _encodable(value) for key, value in attributes.items() if value is not None},
                start_time=int(step.start * 1e9),
            )
            for at, wait in step.waits:
                children = [child_id(row.run_id, tag) for tag in wait.children or ()] or None
                about = {"message": _encodable(wait.signal), "until": wait.until, "children": children}
                known = {f"greenroom.wait.{key}": value for key, value in about.items() if value is not None}
                span.add_event("wait", known, int(at * 1e9))
            if step.error or step.outcome == "lost":
                span.set_attribute("error.type", step.error.code if step.error else "lost")
                # An error's message often quotes what caused it.
                message = step.error.message if step.error and self._content else None
                span.set_status(trace.StatusCode.ERROR, _encodable(message))
            span.end(int(step.end * 1e9))


def _parent(step: TimedStep, run: RunTrace, provider: trace.TracerProvider) -> Context:
    if step.parent:
        return run.under(step.parent.span_id, provider)
    # A resume goes under the run's first span.
    return run.under(replace(run, cursor=0).span_id(step.address), provider) if run.cursor else run.under_caller()


def _encodable(value: Any) -> Any:
    """OTLP carries only UTF-8, which has no form for a lone surrogate."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
