"""What a reader of a run sees. Match on `type`, or on the class."""

from dataclasses import dataclass, field
from typing import Any, Literal

from greenroom.schema.errors import Failure
from greenroom.schema.interrupts import Interrupt
from greenroom.schema.messages import Message, ToolResult

RunStatus = Literal["queued", "running", "waiting", "paused", "completed", "failed", "cancelled"]
StepKind = Literal["run", "agent", "graph", "model", "tool", "node", "step", "decision"]


@dataclass(frozen=True, slots=True)
class _Event:
    """`cursor` is the place to rejoin from, with `attach(run_id, after=cursor)`; `at` is Unix time."""

    address: str
    cursor: int
    at: float = field(repr=False)


@dataclass(frozen=True, slots=True)
class Started(_Event):
    """A step other than a tool call began, or began again after a pause or a crash."""

    kind: StepKind
    attempt: int
    type: Literal["started"] = field(default="started", repr=False)


@dataclass(frozen=True, slots=True)
class Finished(_Event):
    """A step ended. A model's reply and a tool's result have events of their own instead."""

    kind: StepKind
    outcome: Literal["done", "paused", "failed", "stopped"]
    error: Failure | None
    type: Literal["finished"] = field(default="finished", repr=False)


@dataclass(frozen=True, slots=True)
class TextDelta(_Event):
    agent: str
    text: str
    type: Literal["text"] = field(default="text", repr=False)


@dataclass(frozen=True, slots=True)
class ReasoningDelta(_Event):
    agent: str
    text: str
    type: Literal["reasoning"] = field(default="reasoning", repr=False)


@dataclass(frozen=True, slots=True)
class Retracted(_Event):
    """Discard the text and reasoning received for this address: they will start again."""

    type: Literal["retracted"] = field(default="retracted", repr=False)


@dataclass(frozen=True, slots=True)
class Replied(_Event):
    """A model's whole reply. Its text has already arrived as `text` events."""

    agent: str
    message: Message
    type: Literal["message"] = field(default="message", repr=False)


@dataclass(frozen=True, slots=True)
class ToolCalled(_Event):
    call_id: str
    name: str
    arguments: dict[str, Any]
    attempt: int
    type: Literal["tool_call"] = field(default="tool_call", repr=False)


@dataclass(frozen=True, slots=True)
class ToolReturned(_Event):
    """`error` has the traceback behind an error result, which the model is not shown."""

    result: ToolResult
    error: Failure | None
    type: Literal["tool_result"] = field(default="tool_result", repr=False)


@dataclass(frozen=True, slots=True)
class Interrupted(_Event):
    interrupt: Interrupt
    type: Literal["interrupt"] = field(default="interrupt", repr=False)


@dataclass(frozen=True, slots=True)
class Waiting(_Event):
    """A step waits for the message `name`, or `until` a Unix time. `set_aside` is why the last message did not fit."""

    name: str | None
    until: float | None
    set_aside: str | None
    # Or it waits for any of the child runs with these ids to end.
    children: tuple[str, ...] = ()
    type: Literal["waiting"] = field(default="waiting", repr=False)


@dataclass(frozen=True, slots=True)
class ChildChanged(_Event):
    """The child that the step at this address spawned has begun or stopped work. Its own events are under `run_id`."""

    run_id: str
    name: str
    status: RunStatus
    type: Literal["child"] = field(default="child", repr=False)


@dataclass(frozen=True, slots=True)
class Custom(_Event):
    """What `ctx.emit` sent."""

    data: Any
    type: Literal["custom"] = field(default="custom", repr=False)


@dataclass(frozen=True, slots=True)
class Ended(_Event):
    """The run stopped working: it completed, paused, failed or was cancelled."""

    status: RunStatus
    error: Failure | None
    type: Literal["end"] = field(default="end", repr=False)


Event = (
    Started
    | Finished
    | TextDelta
    | ReasoningDelta
    | Retracted
    | Replied
    | ToolCalled
    | ToolReturned
    | Interrupted
    | Waiting
    | ChildChanged
    | Custom
    | Ended
)
