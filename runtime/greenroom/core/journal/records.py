"""The entries of a run's journal. docs/architecture.md describes each body."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Literal

from greenroom.core.addresses import SESSION_SNAPSHOT_SCOPES, is_within
from greenroom.core.codec import MAX_VALUE_BYTES, pack, unpack
from greenroom.schema.errors import Failure
from greenroom.schema.events import StepKind
from greenroom.schema.interrupts import Interrupt

Phase = Literal["created", "started", "done", "failed", "paused", "stopped", "interrupt", "retracted", "event", "file"]
NOTHING = pack({})
SESSION_SNAPSHOT_BYTES = 64 << 10


@dataclass(slots=True)
class Record:
    """One fact about one step. A step's latest record is all that a replay needs to know about it.

    `scope` and `round` place it: inside which invocation, and in which of that invocation's rounds.
    `losses` counts attempts in a row that a crash or timeout ended, and `failures` those that raised.
    `generation` is how often the invocation around it had failed by then.
    `usage` is an agent's name followed by the fields of a Usage. The coordinator sets `seq` and `at`.
    """

    scope: int
    round: int
    address: str
    kind: StepKind
    phase: Phase
    body: bytes = NOTHING
    attempt: int = 1
    losses: int = 0
    failures: int = 0
    generation: int = 0
    usage: list[Any] | None = None
    seq: int = 0
    at: float = 0.0

    def then(
        self, phase: Phase, body: dict[str, Any], usage: list[Any] | None = None, limit: int = MAX_VALUE_BYTES
    ) -> "Record":
        """The next record of the same attempt."""
        place = self.scope, self.round, self.address, self.kind
        failures = self.failures + (phase == "failed")
        return Record(*place, phase, pack(body, limit), self.attempt, 0, failures, self.generation, usage)

    def read(self) -> dict[str, Any]:
        body: dict[str, Any] = unpack(self.body)
        return body


@dataclass(slots=True)
class InterruptRecord:
    """An interrupt as the engine holds it: the record that raised it, and its answer once there is one."""

    id: str
    record: Record
    answer: bytes | None = None

    def interrupt(self, run_id: str) -> Interrupt:
        body = self.record.read()
        return Interrupt(
            self.id,
            run_id,
            self.record.address,
            body["kind"],
            body["info"],
            body["schema"],
            body["expires_at"],
        )


@dataclass(slots=True)
class Snapshot:
    """An invocation at the start of `round`. Its records from earlier rounds need not be read."""

    scope: int
    round: int
    body: bytes


@dataclass(slots=True)
class Past:
    """One scope of a session: a `recap` of its first runs, if one was made, and the records of each run since."""

    scope: int
    session_snapshot: bytes | None = None
    turns: Sequence[Sequence[Record]] = ()

    def new_session_snapshot(self, outcome: Callable[[], Any]) -> Snapshot | None:
        """What all this comes to, if that is so much shorter than its records that storing it keeps storage linear."""
        size = sum(len(record.body) for turn in self.turns for record in turn)
        if size < SESSION_SNAPSHOT_BYTES or 2 * len(body := pack(outcome(), limit=None)) > size:
            return None
        return Snapshot(SESSION_SNAPSHOT_SCOPES[self.scope], 0, body)


def within(interrupts: dict[str, InterruptRecord], address: str) -> list[InterruptRecord]:
    return [raised for raised in interrupts.values() if is_within(raised.record.address, address)]


def failure_data(failure: Failure) -> list[str]:
    return list(astuple(failure))


def failure_in(body: dict[str, Any]) -> Failure | None:
    return Failure(*body["error"]) if body.get("error") else None
