"""Raising an interrupt, and finding its answer on the way back."""

import time
from operator import attrgetter
from typing import Any

from greenroom.core.addresses import name_of
from greenroom.core.codec import pack, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import InterruptRecord
from greenroom.core.signals import Halt, Paused
from greenroom.schema.errors import Failure, NeedsRunner
from greenroom.schema.interrupts import InterruptKind

ID_BYTES = 6


def asked(frame: Frame, key: str) -> InterruptRecord | None:
    """The interrupt already raised under `key` at this address."""
    journal = frame.env.journal
    if journal is None or not journal.interrupts:
        return None
    return journal.interrupts.get(frame.env.run.key(frame.address, key, ID_BYTES))


def raise_interrupt(
    frame: Frame,
    key: str,
    kind: InterruptKind,
    info: Any,
    schema: dict[str, Any],
    *,
    state: Any = None,
    expires_in: float | None = None,
) -> InterruptRecord:
    """Record an interrupt, unless it is on record already. Its id follows from the address and `key`."""
    journal = frame.env.journal
    if journal is None:
        message = f"{frame.address} needs an answer ({kind}). Run it with Runner(...), which can pause."
        raise Halt(Failure(NeedsRunner.code, message, frame.address))
    interrupt_id = frame.env.run.key(frame.address, key, ID_BYTES)
    if interrupt_id not in journal.interrupts:
        info, state = frame.env.redactor.data(info), frame.env.redactor.data(state)
        body = interrupt_body(frame.env.run, frame.address, key, kind, info, schema, state, expires_in)
        record = frame.record("decision", "interrupt", body)
        journal.append(record)
        journal.interrupts[interrupt_id] = InterruptRecord(interrupt_id, record)
    return journal.interrupts[interrupt_id]


def interrupt_body(
    run: RunIdentity,
    address: str,
    key: str,
    kind: InterruptKind,
    info: Any,
    schema: dict[str, Any],
    state: Any = None,
    expires_in: float | None = None,
) -> bytes:
    expires_at = None if expires_in is None else time.time() + expires_in
    identity = {"id": run.key(address, key, ID_BYTES), "key": key, "kind": kind}
    return pack(identity | {"info": info, "schema": schema, "state": state, "expires_at": expires_at})


def answer_to(frame: Frame, raised: InterruptRecord) -> dict[str, Any]:
    """The stored answer. Without one, the step pauses here."""
    if raised.answer is None:
        raise Paused(frame.address, [raised.interrupt(frame.env.run.run_id)])
    answer: dict[str, Any] = unpack(raised.answer)
    return answer


def passed_over(new_step: Frame) -> list[str]:
    """The finished steps that a restarted function has not come to, if it starts one with no record in their place.

    Up to its latest question, or a call of its own that is paused, a function that has not changed takes no new step.
    """
    journal, scope = new_step.env.journal, new_step.scope
    if journal is None or not scope.latest or scope.may_skip or scope.may_diverge or new_step.address in scope.latest:
        return []
    raised = (each.record for each in journal.interrupts.values() if each.record.address == scope.address)
    questions = [each for each in raised if each.read()["kind"] == "question"]
    latest = max(questions, key=attrgetter("seq"), default=None)
    # Records with a round are those of a graph's nodes, which the function does not call itself.
    ahead = [each.seq for each in scope.latest.values() if each.phase == "paused" and not each.round]
    if latest and latest.read()["key"].rpartition("/")[0] != scope.question:
        ahead.append(latest.seq)
    if not ahead:
        return []
    unvisited = (each for each in scope.latest.values() if (each.kind, each.phase) == ("step", "done"))
    return [name_of(each.address) for each in unvisited if each.seq < max(ahead)]


def require_same_question(step: Frame) -> None:
    """In a loop whose items have changed, a step's number would bring it the result of another item's."""
    scope = step.scope
    if scope.question and (intent := scope.intents.get(step.address)):
        after = intent.read().get("after")
        # A step that came after the latest question before too has only had some question between them skipped.
        came_after_latest = 0 < scope.answered[scope.question].seq < intent.seq
        if after and after not in scope.answered and not came_after_latest:
            raise step.misfit(
                "the recorded step followed another question, so it may be another item's",
                ". If it is a loop's items that changed, cancel the run, and name each step after its item",
            )


def unknown_outcome_key(attempt: int) -> str:
    return f"unknown_outcome#{attempt}"
