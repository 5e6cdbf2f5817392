"""What reaches a run from outside: answers to its interrupts, and notes for its owner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar, get_args

from greenroom.core.addresses import ancestors
from greenroom.core.codec import pack, unpack
from greenroom.core.journal.records import Asked, Done, Record, from_data, to_data
from greenroom.schema.interrupts import Approve, Interrupt, Reject, Retry
from greenroom.schema.usage import Limits

T = TypeVar("T")
SafePoint = Literal["after_model", "after_tools"]
CancelMode = Literal["now", "safe_point"] | SafePoint
AnswerKind = Literal["approve", "reject", "value", "retry", "completed", "expired", "late"]
# The name of the signals that steer a root agent. No `send` can give it.
STEERING = ""
# An answer's `number` until the run's owner takes it, and once no replay can reach its interrupt.
UNTAKEN, SPENT = 0, -1
# The number of an answer that went straight to a function in memory, and so is new to no paused step.
HANDED = 1


@dataclass(slots=True)
class Answered:
    """A question's answer."""

    kind: ClassVar[AnswerKind] = "value"
    value: Any = None
    by: str | None = None


@dataclass(slots=True)
class Confirmed:
    """A person's word that a step took effect, with its result."""

    kind: ClassVar[AnswerKind] = "completed"
    value: Any = None
    by: str | None = None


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
class Signal:
    """A message for `ctx.receive`. `answer` is its value, packed as the answer to a wait."""

    id: str
    name: str
    answer: bytes


Answer = Approve | Reject | Answered | Retry | Confirmed | TimedOut | LateOutcome
Note = CancelNote | PauseNote | LimitsNote | DeadlineNote


@dataclass(slots=True)
class InterruptRecord:
    """An interrupt as the engine holds it: the record that raised it, and its answer once there is one.

    The run's owner numbers answers as it takes them, so that a paused step can tell whether any is new to it.
    """

    id: str
    record: Record
    packed_answer: bytes | None = None
    number: int = UNTAKEN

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


class Interrupts(dict[str, InterruptRecord]):
    """Interrupts by id. They are indexed by place too, so that no step pays for those that were raised elsewhere."""

    def __init__(self) -> None:
        self.open: dict[str, InterruptRecord] = {}
        # By scope, and by each address at or above the interrupt's own.
        self._places: dict[str | int, dict[str, InterruptRecord]] = {}
        self._latest: dict[str | int, int] = {}

    def __setitem__(self, id: str, raised: InterruptRecord) -> None:
        super().__setitem__(id, raised)
        if raised.is_open:
            self.open[id] = raised
        else:
            self.open.pop(id, None)
        number = UNTAKEN if raised.number == HANDED else raised.number
        for place in _places_of(raised.record):
            self._places.setdefault(place, {})[id] = raised
            self._latest[place] = max(self._latest.get(place, UNTAKEN), number)

    def __delitem__(self, id: str) -> None:
        self.open.pop(id, None)
        for place in _places_of(self.pop(id).record):
            del self._places[place][id]
            if not self._places[place]:
                del self._places[place], self._latest[place]

    def within(self, place: str | int) -> list[InterruptRecord]:
        """Those at or below an address, or those of a scope."""
        return list(self._places[place].values()) if place in self._places else []

    def latest_answer(self, address: str) -> int:
        """The highest number of an answer at or below this address."""
        return self._latest.get(address, UNTAKEN)


def _places_of(record: Record) -> list[str | int]:
    return [record.scope, record.address, *ancestors(record.address)]


def unsigned(answer: Answer) -> Answer:
    """Without who gave it, so that two people who decide alike give equal answers."""
    return answer if isinstance(answer, TimedOut | LateOutcome) else replace(answer, by=None)


def pack_entry(entry: Answer | Note) -> bytes:
    return pack({"kind": entry.kind, **to_data(entry)})


def _unpack(kinds: Mapping[str, type[T]], packed: bytes) -> T:
    data = unpack(packed)
    return from_data(kinds[data["kind"]], data)


unpack_answer: Callable[[bytes], Answer] = partial(_unpack, {each.kind: each for each in get_args(Answer)})
unpack_note: Callable[[bytes], Note] = partial(_unpack, {each.kind: each for each in get_args(Note)})
