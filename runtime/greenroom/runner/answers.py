"""Checking answers against their interrupts. This needs only the store, so any process can do it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from greenroom.core.codec import PLAIN, Codec, pack
from greenroom.core.records import Inquiry
from greenroom.core.schemas import violation
from greenroom.core.screen import Screen
from greenroom.schema.errors import InvalidAnswer, UnstorableValue
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry

_EXPECTED = {
    "approval": "Approve() or Reject(reason)",
    "question": "a value",
    "breakpoint": "Approve()",
    "unknown_outcome": "Retry(), Completed(result) or Reject(reason)",
}


def encode_answers(
    run_id: str, answers: Mapping[str, Any], inquiries: Sequence[Inquiry], screen: Screen | None = None
) -> dict[str, bytes]:
    if not isinstance(answers, Mapping):
        raise InvalidAnswer("Give answers by interrupt id: {interrupt.id: Approve()}.")
    known = {inquiry.id: inquiry for inquiry in inquiries}
    encoded = {}
    for interrupt_id, answer in answers.items():
        if interrupt_id not in known:
            still_open = ", ".join(each.id for each in inquiries if each.answer is None) or "none"
            raise InvalidAnswer(f"Run {run_id} has no interrupt {interrupt_id!r}. Its open ones: {still_open}.")
        interrupt = known[interrupt_id].interrupt(run_id)
        if known[interrupt_id].answer is None and (interrupt.expires_at or float("inf")) <= time.time():
            raise InvalidAnswer(f"Interrupt {interrupt_id} has expired. Resume the run without an answer to it.")
        data = _encode(interrupt, answer)
        for part in ("arguments", "value", "reason"):
            if screen and data.get(part) and (screened := screen.data(data[part])) != data[part]:
                data[part] = screened if part == "reason" else _fit(interrupt, screened)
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
    # A model's own type knows which of its aliases can be read back.
    codec = Codec(type(value)) if isinstance(value, BaseModel) else PLAIN
    try:
        data = to_jsonable_python(codec.dump(value))
    except (UnstorableValue, ValueError) as error:
        raise InvalidAnswer(f"The answer to interrupt {interrupt.id} is not data: {error}") from None
    if problem := violation(interrupt.schema, data):
        raise InvalidAnswer(f"The answer to interrupt {interrupt.id} does not fit: {problem}")
    return data
