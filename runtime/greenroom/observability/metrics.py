"""Prometheus counters, gauges and histograms for one Runner."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, start_http_server

from greenroom.core.journal.records import Ended
from greenroom.observability.timeline import TimedStep, Timelines
from greenroom.runner.client.monitor import NewRecords, Observer
from greenroom.schema.errors import InvalidInput
from greenroom.schema.events import RunStatus
from greenroom.stores.entities import UNFINISHED

MAX_LABEL_VALUES = 100
MAX_LABEL_LENGTH = 100
_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


class Metrics(Observer):
    """A Runner's metrics. `registry` can be registered in another, or served by prometheus_client."""

    wants_counts = True

    def __init__(self, names: bool) -> None:
        self.names, self.registry = names, CollectorRegistry()
        self._seen: defaultdict[str, set[str]] = defaultdict(set)
        self._timelines = Timelines()
        self._gauges = {
            status: Gauge(f"greenroom_runs_{status}", f"The store's {status} runs.", registry=self.registry)
            for status in UNFINISHED
        }
        model, tool = (["model"], ["tool"]) if names else ([], [])
        self._runs = self._counter("runs", "Endings of runs, including pauses.", ["status"])
        self._errors = self._counter("errors", "Runs, model calls and tool calls that failed.", ["kind", "code"])
        self._tokens = self._counter("tokens", "Cached is part of input, and reasoning of output.", [*model, "type"])
        self._calls = {
            "model": self._counter("model_calls", "Model steps.", [*model, "outcome"]),
            "tool": self._counter("tool_calls", "Attempts at tool calls.", [*tool, "outcome"]),
        }
        self._durations = {
            kind: Histogram(
                f"greenroom_{kind}_duration_seconds", about, labels, registry=self.registry, buckets=_SECONDS
            )
            for kind, about, labels in (
                ("run", "From a start or resume to the next ending.", []),
                ("model", "Model steps, with their retries.", model),
                ("tool", "Attempts at tool calls.", tool),
            )
        }

    def see(self, new: NewRecords) -> None:
        for step in self._timelines.of(new).ended_steps(new):
            if isinstance(step.result, Ended):
                self._runs.labels(step.result.status).inc()
            if step.kind in self._durations:
                self._count(step)

    def count(self, unfinished: Mapping[RunStatus, int]) -> None:
        for status, gauge in self._gauges.items():
            gauge.set(unfinished.get(status, 0))

    def text(self) -> str:
        return generate_latest(self.registry).decode()

    @contextmanager
    def served(self, bind: str, port: int) -> Iterator[str]:
        """Serve the metrics to anyone for the length of the block, and give their URL."""
        try:
            server, _ = start_http_server(port, bind, self.registry)
        except OSError as error:
            raise InvalidInput(f"Cannot listen on {bind}, port {port} ({error.strerror}). Choose another.") from None
        with server:
            try:
                yield f"http://{f'[{bind}]' if ':' in bind else bind}:{server.server_port}/metrics"
            finally:
                server.shutdown()

    def _count(self, step: TimedStep) -> None:
        name = [self._bounded(step.kind, _name_of(step))] if self.names and step.kind != "run" else []
        durations = self._durations[step.kind]
        (durations.labels(*name) if name else durations).observe(step.end - step.start)
        if step.kind != "run":
            self._calls[step.kind].labels(*name, step.outcome).inc()
        if step.error and step.outcome == "failed":
            self._errors.labels(step.kind, self._bounded("code", step.error.code)).inc()
        if step.kind == "model":
            for kind in ("input", "output", "cached", "reasoning"):
                self._tokens.labels(*name, kind).inc(max(getattr(step.usage, f"{kind}_tokens"), 0))

    def _counter(self, name: str, about: str, labels: list[str]) -> Counter:
        return Counter(f"greenroom_{name}", about, labels, registry=self.registry)

    def _bounded(self, label: str, value: str) -> str:
        seen, value = self._seen[label], value[:MAX_LABEL_LENGTH].encode(errors="replace").decode()
        if len(seen) < MAX_LABEL_VALUES:
            seen.add(value)
        return value if value in seen else "(other)"


def _name_of(step: TimedStep) -> str:
    if step.kind == "model":
        return str(step.answered_by or step.intent.model or "(unknown)")
    # A model can make up any number of tool names.
    return "(refused)" if step.intent.tool and step.intent.tool.refusal else step.name
