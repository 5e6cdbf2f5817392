"""OpenTelemetry traces and Prometheus metrics, derived in the caller from committed records."""

from typing import TYPE_CHECKING, Any

from greenroom.core.extras import needing_extra
from greenroom.runner.runner import Runner
from greenroom.schema.errors import DefinitionError

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

    from greenroom.observability.metrics import Metrics

__all__ = ["collect_metrics", "export_traces", "metrics_text"]


def export_traces(runner: Runner[Any, Any], provider: "TracerProvider | None" = None, *, content: bool = False) -> None:
    """Give this Runner's runs to `provider`, or the global one. `content` adds replies, arguments and results."""
    with needing_extra("otel"):
        from greenroom.observability.traces import Traces
    if not isinstance(content, bool):
        raise DefinitionError("content is True or False.")
    if provider is not None and not hasattr(provider, "get_tracer"):
        raise DefinitionError(f"provider is an OpenTelemetry TracerProvider, not a {type(provider).__name__}.")
    if any(isinstance(each, Traces) for each in runner.monitor.observers):
        raise DefinitionError("This Runner's traces are already exported. Add a span processor to that provider.")
    runner.observe(Traces(provider, content))


def collect_metrics(runner: Runner[Any, Any], *, names: bool = False) -> "Metrics":
    """Start counting, unless that has begun. `names` labels calls by model and tool, across all tenants."""
    with needing_extra("otel"):
        from greenroom.observability.metrics import Metrics
    metrics = next((each for each in runner.monitor.observers if isinstance(each, Metrics)), None)
    if metrics is None:
        runner.observe(metrics := Metrics(names))
    elif names and not metrics.names:
        raise DefinitionError("Metrics are already collected without names. Call collect_metrics before serving.")
    return metrics


def metrics_text(runner: Runner[Any, Any]) -> str:
    """Prometheus's text format. Counting starts with the first call of this or of `collect_metrics`."""
    return collect_metrics(runner).text()
