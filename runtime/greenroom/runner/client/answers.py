"""Answers to interrupts: checking and encoding them, and reading back who decided what."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from greenroom.core.codec import PLAIN, Codec, json_form, pack, plain_data, unpack
from greenroom.core.journal.records import InterruptRecord
from greenroom.core.json_schema import violation
from greenroom.redaction.redactor import Redactor
from greenroom.schema.errors import InvalidAnswer, UnstorableValue
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry
from greenroom.stores.protocol import RunRow, Store

_EXPECTED = {
    "approval": "Approve() or Reject(reason)",
    "question": "a value",
    "breakpoint": "Approve()",
    "unknown_outcome": "Retry(), Completed(result) or Reject(reason)",
}


def encode_answers(
    run_id: str, answers: Mapping[str, Any], interrupts: Sequence[InterruptRecord], redactor: Redactor | None = None
) -> dict[str, bytes]:
    if not isinstance(answers, Mapping):
        raise InvalidAnswer("Give answers by interrupt id: {interrupt.id: Approve()}.")
    known = {raised.id: raised for raised in interrupts}
    encoded = {}
    for interrupt_id, answer in answers.items():
        if interrupt_id not in known:
            still_open = ", ".join(each.id for each in interrupts if each.answer is None) or "none"
            raise InvalidAnswer(f"Run {run_id} has no interrupt {interrupt_id!r}. Its open ones: {still_open}.")
        interrupt = known[interrupt_id].interrupt(run_id)
        if known[interrupt_id].answer is None and (interrupt.expires_at or float("inf")) <= time.time():
            raise InvalidAnswer(f"Interrupt {interrupt_id} has expired. Resume the run without an answer to it.")
        data = _encode(interrupt, answer)
        for part in ("arguments", "value", "reason"):
            if redactor and data.get(part) and (redacted := redactor.data(data[part])) != data[part]:
                data[part] = redacted if part == "reason" else _fit(interrupt, redacted)
        encoded[interrupt_id] = pack(data)
    return encoded


def _encode(interrupt: Interrupt, answer: Any) -> dict[str, Any]:
    match interrupt.kind, answer:
        case "approval" | "breakpoint", Approve(arguments, by):
            return {
                "kind": "approve",
                "arguments": None if arguments is None else _fit(interrupt, arguments),
                "by": by,
            }
        case "approval" | "unknown_outcome", Reject(reason, by):
            return {"kind": "reject", "reason": str(reason), "by": by}
        case "unknown_outcome", Retry():
            return {"kind": "retry"}
        case "unknown_outcome", Completed(result):
            return {"kind": "completed", "value": _fit(interrupt, result)}
        case "question", _ if not isinstance(answer, Approve | Reject | Retry | Completed):
            return {"kind": "value", "value": _fit(interrupt, answer)}
    given = f"the class {answer.__name__}: add ()" if isinstance(answer, type) else type(answer).__name__
    raise InvalidAnswer(f"Interrupt {interrupt.id} ({interrupt.kind}) takes {_EXPECTED[interrupt.kind]}, not {given}.")


def _fit(interrupt: Interrupt, value: Any) -> Any:
    # A model's own type knows which of its aliases can be read back. With a schema, a declared type rebuilds the rest.
    dump = Codec(type(value)).dump if isinstance(value, BaseModel) else plain_data if interrupt.schema else PLAIN.dump
    try:
        pack(data := dump(value))
        as_json = to_jsonable_python(json_form(data))
    except (UnstorableValue, TypeError, ValueError) as error:
        raise InvalidAnswer(f"The answer to interrupt {interrupt.id} is not data: {error}") from None
    if problem := violation(interrupt.schema, as_json):
        raise InvalidAnswer(f"The answer to interrupt {interrupt.id} does not fit: {problem}")
    # A tool's arguments are JSON, whoever writes them.
    return as_json if interrupt.kind == "approval" else data


@dataclass(frozen=True, slots=True)
class Decision:
    """`arguments` are an approver's edit. `value` is a question's answer, or the result given for a completed step."""

    interrupt: Interrupt
    kind: Literal["approve", "reject", "value", "retry", "completed", "expired", "late"]
    by: str | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None


async def decisions_in(store: Store, row: RunRow) -> list[Decision]:
    """In the order in which the interrupts were raised."""
    interrupts = (await store.inbox(row.key)).interrupts
    return [_decision(each.interrupt(row.run_id), unpack(each.answer)) for each in interrupts if each.answer]


def _decision(interrupt: Interrupt, answer: dict[str, Any]) -> Decision:
    # A late outcome's body is the step's own record, which the run's events show.
    return Decision(interrupt, **{part: given for part, given in answer.items() if part != "body"})
