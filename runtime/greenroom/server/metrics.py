"""Prometheus metrics, for the operator."""

from fastapi import APIRouter, Depends
from fastapi.responses import PlainTextResponse

from greenroom.observability import metrics_text
from greenroom.server.access import OpenRunner, require_metrics_key

router = APIRouter(tags=["Operator"])


@router.get("/metrics", response_class=PlainTextResponse, dependencies=[Depends(require_metrics_key)])
async def read_metrics(runner: OpenRunner) -> str:
    """Needs the metrics key. No tenant's key reads this."""
    await runner.monitor.count()
    return metrics_text(runner)
