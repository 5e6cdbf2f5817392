"""What becomes of a step that may or may not have taken effect. Only a person can say."""

from dataclasses import dataclass, replace
from typing import Any

from greenroom.core.codec import Coder
from greenroom.core.frame import Frame
from greenroom.core.journal.inbox import Answer, Confirmed, InterruptRecord, LateOutcome, Rejected
from greenroom.core.journal.records import Asked, Done, Failed, Record, Started, StateEdit, Stopped, Suspended, error_in
from greenroom.core.signals import Halt
from greenroom.core.steps.attempts import failure_record
from greenroom.core.steps.interrupts import ask, asked, load_answer
from greenroom.schema.errors import Failure, InvalidAnswer, LimitReached, StepFailed, UnstorableValue
from greenroom.schema.events import StepKind

_WOULD_RESTART = (
    "An agent or graph that this function called has paused or failed. To go on, the function must run again from its "
    "top, which repeats whatever it did before that call. Retry() does so. To need no answer, either mark the function "
    "idempotent=True, or put its effects in ctx.step."
)


def unknown_outcome_key(attempt: int) -> str:
    return f"unknown_outcome#{attempt}"


def may_have_acted(frame: Frame, last: Record) -> bool:
    """Whether another attempt after this record could repeat an effect."""
    match last.body:
        case Started() | Stopped(entered=True) | Failed(returned=True) | Failed(in_call=True) | Suspended(in_call=True):
            return True
    # A person's Reject fails the step, and resuming the failed run must not run it after all.
    return asked(frame, unknown_outcome_key(last.attempt)) is not None


@dataclass(frozen=True)
class Recovery:
    """The way in which a step takes a person's ruling. Kinds of step whose results are special override parts of it.

    `subject` names the definition whose type a result must fit.
    """

    subject: str = ""

    def schema(self, codec: Coder[Any]) -> dict[str, Any]:
        """That of the result in `Completed(result)`."""
        schema: dict[str, Any] = getattr(codec, "schema", {})
        return schema

    def value(self, frame: Frame, codec: Coder[Any], result: Any, same_schema: bool) -> Any:
        """The step's value for that result. Raises InvalidAnswer."""
        return load_answer(frame, codec, result, same_schema=same_schema)

    def state_edit(self, frame: Frame, key: str) -> StateEdit | None:
        """What the lost attempt did to its graph's state. It may pause."""
        return None

    async def reviewed(self, frame: Frame, ruling: Record) -> Record:
        """What to record of an outcome that no attempt gave. It may pause."""
        return ruling

    def question(
        self, frame: Frame, kind: StepKind, codec: Coder[Any], intent: Started, attempt: int, details: dict[str, Any]
    ) -> Asked:
        info: dict[str, Any] = {"step": kind, "idempotency_key": frame.env.run.idempotency_key(frame.address)}
        if tool := intent.tool:
            info |= {"call_id": tool.call_id, "name": tool.name, "arguments": tool.arguments}
        if intent.call:
            info |= {"name": intent.call.name, "input": intent.call.shown}
        if intent.hosted_calls:
            info |= {"agent": intent.speaker, "model": intent.model, "calls": intent.hosted_calls}
        return Asked(unknown_outcome_key(attempt), "unknown_outcome", info | details, self.schema(codec), self.subject)

    async def rule(self, frame: Frame, codec: Coder[Any], intent: Record, last: Record) -> Record | None:
        """The outcome that a person gives the attempt `last`, or None if it is to be tried again."""
        body = last.body
        if not frame.env.journal.durable and last.attempt:
            # Nobody can be asked, so the call ends with what left the outcome unknown.
            cut = f"{frame.address} was cut off by a timeout, and is not tried again as it may have taken effect."
            raise Halt(error_in(body) or Failure(LimitReached.code, cut, frame.address))
        details = {"reason": _WOULD_RESTART} if isinstance(body, Suspended | Failed) and body.in_call else {}
        question = self.question(frame, intent.kind, codec, intent.read(Started), last.attempt, details)
        if first := asked(frame, question.key):
            question = replace(question, info=first.asked.info)

        def accept(answer: Answer, raised: InterruptRecord) -> Record | None:
            match answer:
                case LateOutcome(outcome):
                    return intent.then(outcome)
                case Confirmed(result):
                    value = self.value(frame, codec, result, raised.asked.schema == question.schema)
                    try:
                        stored = frame.env.recorder.dump(codec, value)
                    except UnstorableValue as error:
                        raise InvalidAnswer(str(error)) from None
                    return intent.then(Done(stored, state=self.state_edit(frame, raised.asked.key)))
                case Rejected(reason):
                    reason = f"Its outcome is unknown, and it was not tried again. {reason}".strip()
                    return failure_record(frame, intent, Failure(StepFailed.code, reason, intent.address))
            return None

        ruling = ask(frame, question, accept)
        is_own = first is not None and isinstance(first.answer, LateOutcome)
        return ruling if ruling is None or is_own else await self.reviewed(frame, ruling)
