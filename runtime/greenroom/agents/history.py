"""An agent's messages: as it works on them, and as a session's journals hold them.

An edit stores each message once. Nothing is written to close a run's history, so it is valid however the run ended.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from greenroom.core.codec import MESSAGE, MESSAGES, TOOL_RESULT, json_form, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Created, Done, Ended, Failed, Past, Record, Started, Stopped, Suspended
from greenroom.schema.errors import ContextOverflow, DefinitionError, ModelError
from greenroom.schema.messages import Message, Text, ToolCall, ToolResult

# Each item is a [start, stop] range of the old messages to keep, or a new message.
Edit = list[list[int] | Message]

_CUT = "\n\n[This reply was cut off.]"
_NOT_RUN = "Error: the run ended before this call was made."
_UNFINISHED = "Error: the run ended while this call was waiting for an answer. It did not finish."
_WITHHELD = "Error: the call succeeded, so do not repeat it. The run ended before its result was released."
_UNKNOWN = "Error: the run ended while this call was in progress. It may or may not have taken effect."
_LEFT_OUT = "[This is left out, because the model could not take it.]"
# Keys in a message's `provider`: a model call failed on this message; this reply was given without such messages.
_UNANSWERED, _WITHOUT_UNANSWERED = "unanswered", "without_unanswered"


class _EditCodec:
    def dump(self, value: Edit) -> Any:
        return [item if isinstance(item, list) else MESSAGE.dump(item) for item in value]

    def load(self, data: Any) -> Edit:
        return [item if isinstance(item, list) else MESSAGE.load(item) for item in data]


EDIT = _EditCodec()


def edit_between(old: Sequence[Message], new: Sequence[Message]) -> Edit:
    positions = {id(message): position for position, message in enumerate(old)}
    edit: Edit = []
    for message in new:
        position = positions.get(id(message))
        if position is None:
            edit.append(message)
        elif edit and isinstance(edit[-1], list) and edit[-1][1] == position:
            edit[-1][1] += 1
        else:
            edit.append([position, position + 1])
    return edit


def apply_edit(old: Sequence[Message], edit: Edit) -> list[Message]:
    return [message for item in edit for message in (old[item[0] : item[1]] if isinstance(item, list) else [item])]


class Conversation:
    """An agent's state. What it was given comes back on a replay, so a snapshot only refers to that."""

    def __init__(self, given: Sequence[Message]) -> None:
        self._given = given
        self.messages = list(given)
        self.iterations = self.steered = 0
        # By `output_key`, what the agents that this one transferred to gave.
        self.outputs: dict[str, Any] = {}
        # Once it has started background tasks: those whose ending it has heard, and whether it must hear of another.
        self.heard: list[str] | None = None
        self.is_owed = False

    def commit(self, node: str) -> None:
        """The nodes never run at once, so they change this directly."""

    def put_by(self) -> dict[str, Any]:
        counts = [self.iterations, self.steered]
        messages, tasks = edit_between(self._given, self.messages), [self.heard, self.is_owed]
        return {"messages": messages, "counts": counts, "outputs": self.outputs, "tasks": tasks}

    def take_back(self, kept: dict[str, Any]) -> None:
        self.messages = apply_edit(self._given, kept["messages"])
        self.iterations, self.steered = kept["counts"]
        self.outputs = kept["outputs"]
        self.heard, self.is_owed = kept.get("tasks", (None, False))

    def dump(self) -> Any:
        return (kept := self.put_by()) | {"messages": EDIT.dump(kept["messages"])}

    def restore(self, data: Any, frame: Frame) -> None:
        self.take_back(data | {"messages": EDIT.load(data["messages"])})


def require_paired(messages: Sequence[Message], editor: str) -> None:
    unanswered: list[str] = []
    for message in messages:
        answers = [result.call_id for result in message.tool_results]
        if (unanswered and not answers) or not set(answers) <= set(unanswered):
            break
        unanswered = [each for each in unanswered if each not in answers] + [call.id for call in message.tool_calls]
    else:
        if messages and not unanswered:
            return
    raise DefinitionError(f"{editor} must leave some history, and keep each tool call with its result.")


def with_calls_closed(messages: Sequence[Message]) -> Sequence[Message]:
    """A valid history, from that of an agent whose tools were at work when it failed."""
    calls = messages[-1].tool_calls
    return [*messages, Message.tool(*(ToolResult.error(call, _UNKNOWN) for call in calls))] if calls else messages


def has_unanswered(messages: Sequence[Message]) -> bool:
    """Whether an earlier turn failed at a model call, leaving messages that may have been the cause."""
    return any(message.provider and _UNANSWERED in message.provider for message in messages)


async def ask_past_unanswered(
    messages: Sequence[Message], ask: Callable[[Sequence[Message]], Awaitable[Message]]
) -> Message:
    """Ask with the whole history. If that is refused again, ask without what the failed turns left unanswered."""
    try:
        return await ask(messages)
    except ModelError as error:
        if not error.blames_request:
            raise
    return _marked(await ask([_left_out(message) for message in messages]), _WITHOUT_UNANSWERED)


def settle_unanswered(messages: Sequence[Message], reply: Message) -> list[Message]:
    """The history as the model saw it when it gave this reply, so that later calls need not find that out again."""
    return [*map(_left_out if _WITHOUT_UNANSWERED in (reply.provider or ()) else _unmarked, messages)]


def _marked(message: Message, key: str) -> Message:
    return replace(message, provider={**(message.provider or {}), key: True})


def _unmarked(message: Message) -> Message:
    if not message.provider or _UNANSWERED not in message.provider:
        return message
    return replace(
        message, provider={key: value for key, value in message.provider.items() if key != _UNANSWERED} or None
    )


def _left_out(message: Message) -> Message:
    if not has_unanswered([message]):
        return message
    if message.role == "tool":
        return Message.tool(*(replace(result, content=(Text(_LEFT_OUT),)) for result in message.tool_results))
    return Message(message.role, (Text(_LEFT_OUT),))


def history_of(past: Past, before: Sequence[Message] = ()) -> list[Message]:
    """`before` is the history up to the first of these turns, if there is no snapshot of it."""
    messages = MESSAGES.load(unpack(past.session_snapshot)) if past.session_snapshot else list(before)
    for records, steering in zip(past.turns, past.steering, strict=True):
        messages = _Turn(messages).read(records, steering)
    return messages


class _Turn:
    """The reader of one run's records, which adds what was said to the messages before it."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._calls: list[ToolCall] = []
        # By position in the reply, each call's latest record.
        self._progress: dict[int, Record] = {}
        self._partial = ""
        self._steered, self._spoke_last = 0, False
        self._unsettled, self._model_failed = has_unanswered(messages), False

    def read(self, records: Sequence[Record], steering: Sequence[bytes]) -> list[Message]:
        created = records[0].read(Created)
        if created.kind != "agent":
            return self._messages
        self._messages += MESSAGES.load(created.input)
        intents: dict[str, Started] = {}
        for record in records[1:]:
            if record.phase == "started":
                intents[record.address] = record.read(Started)
            if (intent := intents.get(record.address)) and record.phase not in ("interrupt", "retracted"):
                self._read(intent, record)
        self._close_calls()
        if self._model_failed:
            self._mark_unanswered()
        if self._partial:
            self._messages.append(Message("assistant", (Text(self._partial), Text(_CUT)), finish_reason="cut"))
        if records[-1].phase == "ended":
            self._read_ending(records[-1].read(Ended), steering)
        return self._messages

    def _read(self, intent: Started, record: Record) -> None:
        if intent.tool:
            self._progress[intent.tool.position] = record
        elif intent.role == "transfer":
            self._spoke_last = False
        elif intent.role == "reply" and record.phase != "started":
            self._close_calls()
            body, self._spoke_last = record.body, True
            self._partial = body.partial if isinstance(body, Stopped) else ""
            error = body.error if isinstance(body, Failed | Stopped) else None
            self._model_failed = error is not None and error.code in (ModelError.code, ContextOverflow.code)
            if isinstance(body, Done):
                reply = MESSAGE.load(body.value)
                if self._unsettled:
                    self._messages, self._unsettled = settle_unanswered(self._messages, reply), False
                self._messages.append(reply)
                self._calls = reply.tool_calls
        elif intent.role and record.phase == "done":
            self._close_calls()
            before, self._messages = len(self._messages), apply_edit(self._messages, EDIT.load(record.read(Done).value))
            self._steered += len(self._messages) - before if intent.role == "steering" else 0
            # After a transfer, an edit holds the answer.
            self._spoke_last |= self._messages[-1].role == "assistant"

    def _mark_unanswered(self) -> None:
        for position in reversed(range(len(self._messages))):
            if self._messages[position].role == "assistant":
                break
            self._messages[position] = _marked(self._messages[position], _UNANSWERED)

    def _read_ending(self, ending: Ended, steering: Sequence[bytes]) -> None:
        if ending.status == "completed" and (ending.fallback or not self._spoke_last):
            output = json_form(ending.value)
            self._messages.append(Message.assistant(output if isinstance(output, str) else to_json(output).decode()))
        if ending.status not in ("paused", "waiting"):
            # However the run ended, what it was sent and did not read is left for the next turn.
            self._messages += [MESSAGE.load(unpack(each)["value"]) for each in steering[self._steered :]]

    def _close_calls(self) -> None:
        if self._calls:
            results = [_result(call, self._progress.get(position)) for position, call in enumerate(self._calls, 1)]
            self._messages.append(Message.tool(*results))
        self._calls, self._progress = [], {}


def _result(call: ToolCall, latest: Record | None) -> ToolResult:
    match latest and latest.body:
        case None:
            return ToolResult.error(call, _NOT_RUN)
        case Done(value):
            return TOOL_RESULT.load(value)
        case Stopped(entered=False) if latest and latest.attempt == 1:
            return ToolResult.error(call, _NOT_RUN)
        case Suspended(returned=returned):
            return ToolResult.error(call, _WITHHELD if returned else _UNFINISHED)
    return ToolResult.error(call, _UNKNOWN)
