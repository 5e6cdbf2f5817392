"""The shapes of requests and responses, from which the OpenAPI document is made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from greenroom.compose.build.drawing import Outline
from greenroom.runner.client.answers import Decision
from greenroom.runner.client.operations import MAX_NAME_LENGTH
from greenroom.runner.client.run import RunSummary
from greenroom.runner.client.submit import OnBusy
from greenroom.schema.errors import Failure
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry
from greenroom.schema.messages import Message
from greenroom.schema.usage import Usage

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
By = Annotated[
    Name | None, Field(description="Who decided, for the record. It is taken on the word of the key's holder.")
]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Turn(_Body):
    input: Any = Field(description="Text for an agent. For a graph, what fits its `input_schema`.", examples=["Hello"])
    session: Name | None = None
    run_id: Name | None = Field(None, description="An id used before gives that run again, so a retry is safe.")
    values: dict[str, Any] | None = None
    on_busy: OnBusy = "reject"
    root: Name | None = Field(None, description="Which of the server's roots to run. The default is its first.")


class ApproveAnswer(_Body):
    kind: Literal["approve"]
    arguments: dict[str, Any] | None = None
    by: By = None

    def answer(self) -> Approve:
        return Approve(self.arguments, self.by)


class RejectAnswer(_Body):
    kind: Literal["reject"]
    reason: str = ""
    by: By = None

    def answer(self) -> Reject:
        return Reject(self.reason, self.by)


class ValueAnswer(_Body):
    kind: Literal["value"]
    value: Any

    def answer(self) -> Any:
        return self.value


class RetryAnswer(_Body):
    kind: Literal["retry"]

    def answer(self) -> Retry:
        return Retry()


class CompletedAnswer(_Body):
    kind: Literal["completed"]
    result: Any = None

    def answer(self) -> Completed:
        return Completed(self.result)


def _showing_shapes(given: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(given)
    except ValidationError as error:
        # An error with a location is in a field of a known kind, and names that field.
        if error.errors()[0]["loc"]:
            raise
        raise PydanticCustomError(
            "answer_shape",
            'Answer a question with {"kind": "value", "value": ...}. The other answers are {"kind": "approve"}, '
            '{"kind": "reject", "reason": ...}, {"kind": "retry"} and {"kind": "completed", "result": ...}.',
        ) from None


Answer = Annotated[
    ApproveAnswer | RejectAnswer | ValueAnswer | RetryAnswer | CompletedAnswer,
    Discriminator("kind"),
    WrapValidator(_showing_shapes),
]


class Answers(_Body):
    answers: dict[str, Answer] = Field(min_length=1, description="By interrupt id.")


@dataclass
class Accepted:
    run_id: str


@dataclass
class Resumed:
    """What happens next is in the run's events after `cursor`."""

    run_id: str
    cursor: int


@dataclass(frozen=True)
class RunDetail(RunSummary):
    input: Any
    output: Any
    error: Failure | None
    interrupts: list[Interrupt]
    decisions: list[Decision]


@dataclass
class SessionDetail:
    messages: list[Message]
    usage: Usage


@dataclass
class Root:
    name: str
    kind: str
    tenant: str
    input_schema: dict[str, Any] | None
    outline: Outline


@dataclass
class Problem:
    code: str
    message: str


@dataclass
class ErrorBody:
    error: Problem
