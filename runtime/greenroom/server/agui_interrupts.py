"""Interrupts as AG-UI shows them, and its resume entries as answers."""

from datetime import UTC, datetime
from typing import Any

from ag_ui import core as ag

from greenroom.core.options import violation
from greenroom.schema.errors import InvalidAnswer
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry

# For a question or a breakpoint, which cannot be rejected: declining one ends its run.
CANCEL_RUN = object()


def shown(interrupt: Interrupt, subagent: str | None, tool_call: str | None, info: Any) -> ag.Interrupt:
    expiry = interrupt.expires_at
    return ag.Interrupt(
        id=f"{interrupt.run_id}:{interrupt.id}",
        reason={"approval": "tool_call", "question": "input_required"}.get(interrupt.kind, interrupt.kind),
        message=_prompt(interrupt),
        tool_call_id=tool_call,
        subagent_run_id=subagent,
        response_schema=_response_schema(interrupt),
        expires_at=None if expiry is None else datetime.fromtimestamp(expiry, UTC).isoformat(),
        metadata={"kind": interrupt.kind, "address": interrupt.address, "info": info},
    )


def answer_from(entry: ag.ResumeEntry, interrupt: Interrupt) -> Any:
    rejectable = interrupt.kind in ("approval", "unknown_outcome")
    if entry.status == "cancelled":
        return Reject() if rejectable else CANCEL_RUN
    payload: Any = entry.payload
    if problem := violation(_response_schema(interrupt), payload):
        raise InvalidAnswer(f"The payload for interrupt {entry.interrupt_id} does not fit its schema: {problem}")
    if interrupt.kind == "question":
        return payload
    if payload.get("approved"):
        return Approve(payload.get("editedArgs"))
    if payload.get("action") == "retry":
        return Retry()
    if payload.get("action") == "completed":
        return Completed(payload.get("result"))
    return Reject(payload.get("reason", "")) if rejectable else CANCEL_RUN


def _prompt(interrupt: Interrupt) -> str | None:
    if interrupt.kind == "approval":
        return f"Approve this call to {interrupt.info['tool']}?"
    if interrupt.kind == "unknown_outcome":
        return "The outcome of this step was lost. Did it take effect?"
    return interrupt.info if isinstance(interrupt.info, str) else None


def _response_schema(interrupt: Interrupt) -> dict[str, Any]:
    if interrupt.kind == "question":
        return interrupt.schema
    inner = dict(interrupt.schema)
    # References point at the root of a schema, so the definitions move up with it.
    definitions: dict[str, Any] = {key: inner.pop(key) for key in ("$defs", "definitions") if key in inner}
    fields: dict[str, Any] = {"approved": {"type": "boolean"}}
    if interrupt.kind == "approval":
        fields |= {"editedArgs": inner, "reason": {"type": "string"}}
    elif interrupt.kind == "unknown_outcome":
        fields = {"action": {"enum": ["retry", "completed", "reject"]}, "result": inner, "reason": {"type": "string"}}
    required = [next(iter(fields))]
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False, **definitions}
