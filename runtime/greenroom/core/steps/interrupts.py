"""Raising an interrupt, and finding its answer on the way back."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, count, takewhile
from typing import Any, TypeVar

from pydantic import ValidationError

from greenroom.core import clock
from greenroom.core.codec import PLAIN, SHOWN, Coder, explain
from greenroom.core.frame import Frame
from greenroom.core.journal.inbox import Answer, InterruptRecord
from greenroom.core.journal.records import Asked
from greenroom.core.signals import Halt, Paused
from greenroom.schema.errors import Failure, InvalidAnswer, Misfit

T = TypeVar("T")


def expiry(seconds: float | None) -> float | None:
    return None if seconds is None else clock.now() + seconds


def asked(frame: Frame, key: str) -> InterruptRecord | None:
    """The interrupt already raised under `key` at this address."""
    interrupts = frame.env.journal.interrupts
    return interrupts.get(frame.env.run.interrupt_id(frame.address, key)) if interrupts else None


def last_asked(frame: Frame, key: str) -> InterruptRecord | None:
    """Like `asked`, but the latest time that it was asked again."""
    return [None, *takewhile(bool, (asked(frame, each) for each in _keys(key)))][-1]


def raise_interrupt(frame: Frame, question: Asked) -> InterruptRecord:
    """Record an interrupt, unless it is on record already."""
    if question.kind == "question":
        # A function that asks was written to restart.
        frame.scope.outcome.cannot_restart = False
    if raised := asked(frame, question.key):
        return raised
    if question.kind == "question":
        require_right_round(frame)
    env = frame.env
    info, state = env.recorder.dump(SHOWN, question.info), env.recorder.dump(PLAIN, question.state)
    question = replace(question, id=env.run.interrupt_id(frame.address, question.key), info=info, state=state)
    env.journal.append(record := frame.record("decision", question))
    if not question.wait:
        env.journal.unannounced.add(question.id)
    raised = env.journal.interrupts[question.id] = InterruptRecord(question.id, record)
    return raised


def require_right_round(frame: Frame) -> None:
    """Stop a function that skipped the question whose state it read, yet was given a record from before it."""
    if assumed := frame.scope.calls.assumed:
        message = (
            f"At {frame.address}, the function skipped ahead, so its step {assumed.call.name!r} may have been given "
            "another round's result. Give each round's step a key=, or make the step before calling ctx.saved."
        )
        raise Halt(Failure(Misfit.code, message, frame.address))


def answer_to(frame: Frame, raised: InterruptRecord) -> Answer:
    """The stored answer. Without one, the step pauses here."""
    if (answer := raised.answer) is None:
        raise Paused(frame.address, [raised.interrupt(frame.env.run.run_id)])
    return answer


def ask(frame: Frame, question: Asked, accept: Callable[[Answer, InterruptRecord], T]) -> T:
    """Pause until there is an answer that `accept` takes. If it raises InvalidAnswer, ask again with the reason."""
    info = question.info
    for key in _keys(question.key):
        raised = raise_interrupt(frame, replace(question, key=key, info=info))
        try:
            return accept(answer_to(frame, raised), raised)
        except InvalidAnswer as refusal:
            first = {"question": question.info} if question.kind == "question" else question.info
            info = first | {"refused": str(refusal)}
    raise AssertionError("unreachable")


def load_answer(frame: Frame, codec: Coder[T], data: Any, *, same_schema: bool) -> T:
    """An answer through its real type. If that has changed since it was asked, the answer is not at fault."""
    if not same_schema:
        return frame.rebuild(codec, data)
    try:
        return codec.load(data)
    except ValidationError as error:
        raise InvalidAnswer(explain(error)) from None


def _keys(first: str) -> Iterator[str]:
    return chain([first], (f"{first.removesuffix('/0')}/{number}" for number in count(1)))
