"""How a run's interrupts were answered, and by whom."""

from dataclasses import dataclass
from typing import Any, Literal

from greenroom.core.codec import unpack
from greenroom.core.store import RunRow, Store
from greenroom.schema.interrupts import Interrupt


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
    inquiries = (await store.inbox(row.key)).inquiries
    return [_decision(each.interrupt(row.run_id), unpack(each.answer)) for each in inquiries if each.answer]


def _decision(interrupt: Interrupt, answer: dict[str, Any]) -> Decision:
    # A late outcome's body is the step's own record, which the run's events show.
    return Decision(interrupt, **{part: given for part, given in answer.items() if part != "body"})
