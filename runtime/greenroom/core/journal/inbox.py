"""What reaches a run from outside: answers to its interrupts, and notes for its owner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar, get_args

from greenroom.core.addresses import is_within
from greenroom.core.codec import pack, unpack
from greenroom.core.journal.records import Asked, Done, Record, from_data, to_data
from greenroom.schema.interrupts import Approve, Interrupt, Reject, Retry
from greenroom.schema.usage import Limits

T = TypeVar("T")
SafePoint = Literal["after_model", "after_tools"]
CancelMode = Literal["now", "safe_point"] | SafePoint
AnswerKind = Literal["approve", "reject", "value", "retry", "completed", "expired", "late"]


@dataclass(slots=True)
class Answered:
    """A question's answer."""

    kind: ClassVar[AnswerKind] = "value"
    value: Any = None


@dataclass(slots=True)
class Confirmed:
    """A person's word that a step took effect, with its result."""

    kind: ClassVar[AnswerKind] = "completed"
    value: Any = None


@dataclass(slots=True)
class TimedOut:
    """What answers an interrupt that has expired."""

    kind: ClassVar[AnswerKind] = "expired"


@dataclass(slots=True)
class LateOutcome:
    """The result of an attempt that was thought lost."""

    kind: ClassVar[AnswerKind] = "late"
    outcome: Done


@dataclass(slots=True)
class CancelNote:
    """A request to end the run. At `escalate_at` its mode becomes "now"."""

    kind: ClassVar[str] = "cancel"
    mode: CancelMode
    reason: str
    escalate_at: float | None = None


@dataclass(slots=True)
class PauseNote:
    """A request to pause the work that began at `cursor`."""

    kind: ClassVar[str] = "pause"
    cursor: int
    escalate_at: float | None = None


@dataclass(slots=True)
class LimitsNote:
    """A new budget for the run."""

    kind: ClassVar[str] = "limits"
    limits: Limits


@dataclass(slots=True)
class DeadlineNote:
    """A new deadline for the run."""

    kind: ClassVar[str] = "deadline"
    at: float


@dataclass(slots=True)
class SteeringNote:
    """A user message for the root agent."""

    kind: ClassVar[str] = "steer"
    message: Any
    id: str | None = None


@dataclass(slots=True)
class Signal:
    """A message for `ctx.receive`. `answer` is its value, packed as the answer to a wait."""

    id: str
    name: str
    answer: bytes


Answer = Approve | Reject | Answered | Retry | Confirmed | TimedOut | LateOutcome
Note = CancelNote | PauseNote | LimitsNote | DeadlineNote | SteeringNote


@dataclass(slots=True)
class InterruptRecord:
    """An interrupt as the engine holds it: the record that raised it, and its answer once there is one."""

    id: str
    record: Record
    packed_answer: bytes | None = None

    @property
    def is_open(self) -> bool:
        return self.packed_answer is None

    @property
    def needs_person(self) -> bool:
        return self.is_open and not self.asked.wait

    @property
    def asked(self) -> Asked:
        return self.record.read(Asked)

    @property
    def answer(self) -> Answer | None:
        return None if self.packed_answer is None else unpack_answer(self.packed_answer)

    def interrupt(self, run_id: str) -> Interrupt:
        asked = self.asked
        return Interrupt(self.id, run_id, self.record.address, asked.kind, asked.info, asked.schema, asked.expires_at)


def within(interrupts: Mapping[str, InterruptRecord], address: str) -> list[InterruptRecord]:
    return [each for each in interrupts.values() if is_within(each.record.address, address)]


def unsigned(answer: Answer) -> Answer:
    """Without who gave it, so that two people who decide alike give equal answers."""
    return replace(answer, by=None) if isinstance(answer, Approve | Reject) else answer


def pack_entry(entry: Answer | Note) -> bytes:
    return pack({"kind": entry.kind, **to_data(entry)})


def _unpack(kinds: Mapping[str, type[T]], packed: bytes) -> T:
    data = unpack(packed)
    return from_data(kinds[data["kind"]], data)


unpack_answer: Callable[[bytes], Answer] = partial(_unpack, {each.kind: each for each in get_args(Answer)})
unpack_note: Callable[[bytes], Note] = partial(_unpack, {each.kind: each for each in get_args(Note)})
