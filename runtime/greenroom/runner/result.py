"""What came of a run."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self

from pydantic import ValidationError
from typing_extensions import TypeVar

from greenroom.core.codec import PLAIN, Coder, explain
from greenroom.core.records import failure_in
from greenroom.core.store import RunRow, UsageByAgent
from greenroom.runner.wire.protocol import Ending
from greenroom.schema.errors import Failure, Misfit, RunPaused
from greenroom.schema.events import RunStatus
from greenroom.schema.interrupts import CompositeInterrupt, Interrupt
from greenroom.schema.usage import Usage

Out = TypeVar("Out", covariant=True, default=Any)


@dataclass(frozen=True)
class Result(Generic[Out]):
    """`unstopped` has the addresses of work that a cancel could not stop, and which may still take effect."""

    run_id: str
    status: Literal["completed", "paused", "failed", "cancelled"]
    interrupts: tuple[Interrupt, ...]
    error: Failure | None
    usage: Usage
    usage_by_agent: dict[str, Usage] = field(repr=False)
    unstopped: tuple[str, ...] = field(repr=False)
    cursor: int = field(repr=False)
    _root: str = field(repr=False)
    _data: Any = field(repr=False)
    _codec: Coder[Any] = field(repr=False, compare=False)

    @classmethod
    def of(cls, run_id: str, ending: Ending, codec: Coder[Any]) -> Self:
        record, body = ending.record, ending.record.read()
        return cls(
            run_id,
            body["status"],
            tuple(inquiry.interrupt(run_id) for inquiry in ending.open_inquiries),
            failure_in(body),
            total(ending.usage),
            {agent: Usage(*counts) for agent, counts in ending.usage.items()},
            tuple(body.get("unstopped", ())),
            record.seq,
            record.address,
            body.get("value"),
            codec,
        )

    @classmethod
    def refused(cls, run_id: str, reason: Failure) -> Self:
        """For a job's row that could not become a run."""
        return cls(run_id, "failed", (), reason, Usage(), {}, (), 0, "", None, PLAIN)

    @property
    def output(self) -> Out:
        """Raises the reason if the run did not complete."""
        if self.error:
            raise self.error.exception()
        if self.status == "paused":
            waiting = ", ".join(f"{each.kind} {each.id} at {each.address}" for each in self.interrupts)
            raise RunPaused(f"Run {self.run_id} waits for {waiting}. Answer with runner.resume(run_id, answers).")
        try:
            output: Out = self._codec.load(self._data)
        except ValidationError as error:
            raise Misfit(f"The output of run {self.run_id} no longer fits its type: {explain(error)}") from None
        return output

    @property
    def interrupt_tree(self) -> CompositeInterrupt:
        return CompositeInterrupt(self._root, self.interrupts)


@dataclass(frozen=True, slots=True)
class RunSummary:
    """`usage` is as of the run's latest pause or end. Times are Unix times."""

    run_id: str
    root: str
    status: RunStatus
    session: str | None
    created_at: float
    updated_at: float
    usage: Usage

    @classmethod
    def of(cls, row: RunRow) -> Self:
        return cls(row.run_id, row.root, row.status, row.session, row.created_at, row.updated_at, total(row.usage))


@dataclass(frozen=True, slots=True)
class JobSummary:
    """`counts` has how many of the rows begun so far have each status."""

    job_id: str
    counts: dict[RunStatus, int]


def total(usage: UsageByAgent) -> Usage:
    return Usage(*map(sum, zip(*usage.values(), strict=True)))
