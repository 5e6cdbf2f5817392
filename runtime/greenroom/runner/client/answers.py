"""Answers to interrupts: checking them, and reading back who decided what. Any process can do this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from greenroom.core import clock
from greenroom.core.codec import PLAIN, explain, given_data, json_form, pack
from greenroom.core.journal import inbox
from greenroom.core.journal.inbox import Answer, AnswerKind, InterruptRecord
from greenroom.core.journal.records import Asked, to_data
from greenroom.core.options import violation
from greenroom.core.placement import AnswerCheck
from greenroom.redaction.redactor import Redactor
from greenroom.runner.client.trees import as_parents
from greenroom.schema.errors import GreenroomError, InvalidAnswer, UnstorableValue
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry
from greenroom.stores.entities import RunRow
from greenroom.stores.protocol import Store

_EXPECTED = {
    "approval": "Approve() or Reject(reason)",
    "question": "a value",
    "breakpoint": "Approve()",
    "unknown_outcome": "Retry(), Completed(result) or Reject(reason)",
}


@dataclass(frozen=True, slots=True)
class AnswerChecker:
    """What a process can check of a run's answers. With the run's code at hand, that includes the real types."""

    redactor: Redactor = field(default_factory=Redactor)
    checks: Sequence[AnswerCheck] = ()

    def accept(self, run_id: str, answers: Mapping[str, Any], raised: Sequence[InterruptRecord]) -> dict[str, Answer]:
        """The answers as they are to be stored, or InvalidAnswer."""
        if not isinstance(answers, Mapping):
            raise InvalidAnswer("Give answers by interrupt id: {interrupt.id: Approve()}.")
        known, accepted = {each.id: each for each in raised if not each.asked.wait}, {}
        for interrupt_id, answer in answers.items():
            if interrupt_id not in known:
                still_open = ", ".join(each.id for each in raised if each.needs_person) or "none"
                raise InvalidAnswer(f"Run {run_id} has no interrupt {interrupt_id!r}. Its open ones: {still_open}.")
            asked = known[interrupt_id].asked
            if known[interrupt_id].is_open and (asked.expires_at or float("inf")) <= clock.now():
                raise InvalidAnswer(f"Interrupt {interrupt_id} has expired. Resume the run without an answer to it.")
            accepted[interrupt_id] = self._typed(asked, answer)
        return accepted

    def _typed(self, asked: Asked, answer: Any) -> Answer:
        match asked.kind, answer:
            case "approval" | "breakpoint", Approve(arguments, by, always=always):
                if always is not False and (always is not True or asked.kind != "approval"):
                    raise InvalidAnswer("always is True or False, and only a tool call can be approved always.")
                return Approve(None if arguments is None else self._fitted(asked, arguments), _name(by), always=always)
            case "approval" | "unknown_outcome", Reject(reason, by):
                return Reject(str(reason) and self.redactor.text(str(reason)), _name(by))
            case "unknown_outcome", Retry(by):
                return Retry(_name(by))
            case "unknown_outcome", Completed(result, by):
                return inbox.Confirmed(self._fitted(asked, result), _name(by))
            case "question", inbox.Answered(value, by):
                return inbox.Answered(self._fitted(asked, value), _name(by))
            case "question", _ if not isinstance(answer, Approve | Reject | Retry | Completed):
                return inbox.Answered(self._fitted(asked, answer))
        given = f"the class {answer.__name__}: add ()" if isinstance(answer, type) else type(answer).__name__
        raise InvalidAnswer(f"Interrupt {asked.id} ({asked.kind}) takes {_EXPECTED[asked.kind]}, not {given}.")

    def _fitted(self, asked: Asked, value: Any) -> Any:
        data = _fit(asked, value)
        if data and (redacted := self.redactor.data(data)) != data:
            data = _fit(asked, redacted)
        checks = [each for each in self.checks if (each.kind, each.subject) == (asked.kind, asked.subject)]
        # Definitions may share a name and a schema. Then the run itself finds out whose interrupt this is.
        problems = [_problem(each, data) for each in checks if each.schema() == asked.schema]
        if problems and all(problems):
            raise InvalidAnswer(f"The answer to interrupt {asked.id} does not fit: {problems[0]}")
        return data


def _name(by: object) -> str | None:
    if not isinstance(by, str | None):
        raise InvalidAnswer("by is the name of whoever decided, as text.")
    return by


def _problem(check: AnswerCheck, data: Any) -> str | None:
    try:
        check.check(data)
    except (ValidationError, GreenroomError) as error:
        return explain(error) if isinstance(error, ValidationError) else str(error)
    return None


def _fit(interrupt: Asked, value: Any) -> Any:
    # With no schema, no declared type will rebuild it.
    dump = given_data if interrupt.schema or isinstance(value, BaseModel) else PLAIN.dump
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
    """How an interrupt was answered.

    `arguments` are an approver's edit. `value` is a question's answer, or the result given for a completed step.
    """

    interrupt: Interrupt
    kind: AnswerKind
    by: str | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None
    always: bool = False

    @classmethod
    def of(cls, run_id: str, raised: InterruptRecord) -> Self:
        answer = raised.answer
        assert answer is not None
        # A late outcome is the step's own record, which the run's events show.
        details = {} if isinstance(answer, inbox.LateOutcome) else to_data(answer)
        return cls(raised.interrupt(run_id), answer.kind, **details)


async def decisions_in(store: Store, row: RunRow) -> list[Decision]:
    """In the order in which the interrupts were raised, and then its children's, which it shows as its own."""
    raised = (await store.inbox(row.key)).interrupts
    found = [Decision.of(row.run_id, each) for each in raised if not (each.is_open or each.asked.wait)]
    for child in await store.children(row.key) if row.has_children else ():
        if child.inbox_count and (below := await decisions_in(store, child)):
            asked = await as_parents(store, row, child, [each.interrupt for each in below])
            found += (replace(each, interrupt=interrupt) for each, interrupt in zip(below, asked, strict=True))
    return found
