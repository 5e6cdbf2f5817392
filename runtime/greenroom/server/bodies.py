"""The shapes of requests and responses, from which the OpenAPI document is made."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    WrapValidator,
)
from pydantic_core import PydanticCustomError

from greenroom.compose.build.drawing import Outline
from greenroom.core.journal.inbox import Answered, CancelMode
from greenroom.core.options import MAX_NAME_LENGTH
from greenroom.runner.client.answers import Decision
from greenroom.runner.client.run import RunSummary
from greenroom.runner.client.submit import OnBusy
from greenroom.runner.client.trees import Awaited
from greenroom.schema.errors import Failure
from greenroom.schema.interrupts import Approve, Completed, Interrupt, Reject, Retry
from greenroom.schema.messages import Message
from greenroom.schema.usage import Limits, Usage

Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
By = Annotated[
    Name | None, Field(description="Who decided, for the record. It is taken on the word of the key's holder.")
]


MAX_CURSOR = 2**31 - 1
MAX_WAIT_SECONDS = 300


def _addressable(name: str) -> str:
    if name in (".", ".."):
        raise ValueError("A URL cannot name a run or a session called '.' or '..'. Choose another name.")
    return name


NewName = Annotated[Name, AfterValidator(_addressable)]
Timeout = Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS)]
Deadline = Annotated[
    # The bound refuses a Unix time, which would be read as decades from now.
    Annotated[float, Field(gt=0, le=1e9), AfterValidator(lambda seconds: timedelta(seconds=seconds)), Tag("seconds")]
    | Annotated[AwareDatetime, Tag("time")],
    Discriminator(lambda given: "time" if isinstance(given, str) and ":" in given else "seconds"),
    Field(description="When to cancel the run: seconds from now, or an ISO 8601 time with its zone."),
]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Turn(_Body):
    input: Any = Field(
        description="For an agent: text, a user message, or a list of them. For a graph, what fits its `input_schema`.",
        examples=["Hello", {"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
    )
    session: NewName | None = None
    run_id: NewName | None = Field(None, description="An id used before gives that run again, so a retry is safe.")
    values: dict[str, Any] | None = None
    files: dict[str, str] | None = Field(None, description="Text to put in the workspace, by path.")
    limits: Limits | None = None
    deadline: Deadline | None = None
    on_busy: OnBusy = "reject"
    root: Name | None = Field(None, description="Which of the server's roots to run. The default is its first.")


class Resume(_Body):
    limits: Limits | None = Field(None, description="Replaces the run's budget.")
    deadline: Deadline | None = None


class Steer(_Body):
    input: Any = Field(description="Text, or one user message.", examples=["Only the blue ones"])
    id: str | None = Field(None, description="A message with this id is delivered only once, so a retry is safe.")


class Send(_Body):
    name: str = Field(description="The name that the run gives to `ctx.receive`.", examples=["payment"])
    value: Any = None
    id: str | None = Field(None, description="A message with this id is delivered only once, so a retry is safe.")


class Fork(_Body):
    at: int = Field(ge=1, le=MAX_CURSOR, description="The cursor of one of the run's events, or 1 for its start.")
    fork_id: NewName | None = Field(None, description="An id used before gives that fork again, so a retry is safe.")


class Pause(_Body):
    timeout: Timeout | None = Field(None, description="After this many seconds, running steps are cut short.")


class Cancel(_Body):
    mode: CancelMode = "now"
    timeout: Timeout = Field(30, description="How many seconds to wait for a safe point.")
    reason: str = ""


class ApproveAnswer(_Body):
    kind: Literal["approve"]
    arguments: dict[str, Any] | None = None
    by: By = None
    always: bool = Field(False, strict=True, description="Also approve the same call later in this session.")

    def answer(self) -> Approve:
        return Approve(self.arguments, self.by, always=self.always)


class RejectAnswer(_Body):
    kind: Literal["reject"]
    reason: str = ""
    by: By = None

    def answer(self) -> Reject:
        return Reject(self.reason, self.by)


class ValueAnswer(_Body):
    kind: Literal["value"]
    value: Any
    by: By = None

    def answer(self) -> Answered:
        return Answered(self.value, self.by)


class RetryAnswer(_Body):
    kind: Literal["retry"]
    by: By = None

    def answer(self) -> Retry:
        return Retry(self.by)


class CompletedAnswer(_Body):
    kind: Literal["completed"]
    result: Any = None
    by: By = None

    def answer(self) -> Completed:
        return Completed(self.result, self.by)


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


class Answers(Resume):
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
class RunPreview(RunSummary):
    """A run in a list, with the first words of its input, and of its output, its error or its first interrupt."""

    job: str | None
    asked: str
    outcome: str


@dataclass(frozen=True)
class RunDetail(RunSummary):
    """A run in full. `forked_from` is the original's id and cursor."""

    input: Any
    output: Any
    error: Failure | None
    interrupts: list[Interrupt]
    decisions: list[Decision]
    unstopped: list[str]
    children: list[RunSummary]
    cancelled_children: list[str]
    waits: list[Awaited]
    job: str | None
    forked_from: tuple[str, int] | None
    steerable: bool


@dataclass
class StepInput:
    """A value that a step was given. `source` is the address of the node that sent it, if one did."""

    source: str | None
    value: Any


@dataclass
class StepDetail:
    """What a step took and gave. `state` has the operation and the value of each change to its graph's state."""

    address: str
    inputs: list[StepInput]
    output: Any
    state: dict[str, Any]
    error: Failure | None


@dataclass
class ChangedFile:
    path: str
    change: Literal["added", "changed", "deleted"]


@dataclass
class ScheduleSummary:
    """A schedule, the Unix time of its next tick, and its latest run."""

    name: str
    root: str
    cron: str
    tz: str
    next_at: float
    latest: RunSummary | None


@dataclass
class FileSummary:
    """`size` is in bytes of UTF-8."""

    path: str
    size: int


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
    roots: list[str]


@dataclass
class Problem:
    code: str
    message: str


@dataclass
class ErrorBody:
    error: Problem
