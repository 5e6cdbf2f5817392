"""A session's messages, read from the journals of its runs.

Nothing is written to close a run's history, so it is valid however the run ended.
"""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from greenroom.core.addresses import name_of, segment
from greenroom.core.codec import MESSAGE, MESSAGES, TOOL_RESULT, json_form, unpack
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Past, Record
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message, ToolCall, ToolResult

# Each item is a [start, stop] range of the old messages to keep, or a new message as data.
Edit = list[Any]


def edit_between(old: Sequence[Message], new: Sequence[Message]) -> Edit:
    positions = {id(message): position for position, message in enumerate(old)}
    edit: Edit = []
    for message in new:
        position = positions.get(id(message))
        if position is None:
            edit.append(MESSAGE.dump(message))
        elif edit and isinstance(edit[-1], list) and edit[-1][1] == position:
            edit[-1][1] += 1
        else:
            edit.append([position, position + 1])
    return edit


def apply_edit(old: Sequence[Message], edit: Edit) -> list[Message]:
    return [
        message
        for item in edit
        for message in (old[item[0] : item[1]] if isinstance(item, list) else [MESSAGE.load(item)])
    ]


class Conversation:
    """An agent's state. What it was given comes back on a replay, so a snapshot only refers to that."""

    def __init__(self, given: Sequence[Message]) -> None:
        self._given = given
        self.messages = list(given)
        self.iterations = self.steered = 0
        # By `output_key`, what the agents that this one transferred to gave.
        self.outputs: dict[str, Any] = {}

    def commit(self, node: str) -> None:
        """The nodes never run at once, so they change this directly."""

    def dump(self) -> Any:
        counts = [self.iterations, self.steered]
        return {"messages": edit_between(self._given, self.messages), "counts": counts, "outputs": self.outputs}

    def restore(self, data: Any, frame: Frame) -> None:
        self.messages = apply_edit(self._given, data["messages"])
        self.iterations, self.steered = data["counts"]
        self.outputs = data["outputs"]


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


HISTORY_EDIT = "history"
# Under a model node, the edit that adds the messages that were sent to the session.
STEERING = segment(HISTORY_EDIT, 1)
# The note on an output that `on_error` gave, and so no model said.
FALLBACK = "fallback"
_NOT_RUN = "Error: the run ended before this call was made."
_UNFINISHED = "Error: the run ended while this call was waiting for an answer. It did not finish."
_WITHHELD = "Error: the call succeeded, so do not repeat it. The run ended before its result was released."
_UNKNOWN = "Error: the run ended while this call was in progress. It may or may not have taken effect."


def history_of(past: Past) -> list[Message]:
    messages = MESSAGES.load(unpack(past.session_snapshot)) if past.session_snapshot else []
    for records in past.turns:
        messages = _Turn(messages).read(records)
    return messages


class _Turn:
    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._calls: list[ToolCall] = []
        self._progress: dict[int, Record] = {}
        self._partial = ""
        self._steered = 0

    def read(self, records: Sequence[Record]) -> list[Message]:
        created = records[0].read()
        if created["kind"] != "agent":
            return self._messages
        self._messages += MESSAGES.load(created["input"])
        spoke_last = False
        for record in records[1:]:
            if record.kind == "tool":
                self._progress[int(record.address.rpartition("#")[2])] = record
            elif record.kind == "model" and record.phase != "started" and _node_of(record) == "model":
                self._close_calls()
                self._read_reply(record)
                spoke_last = True
            elif record.kind == "decision" and record.phase == "done" and name_of(record.address) == HISTORY_EDIT:
                self._read_edit(record)
                # After a transfer, an edit holds the answer.
                spoke_last = spoke_last or self._messages[-1].role == "assistant"
            elif record.kind == "agent" and _node_of(record) == "transfer":
                spoke_last = False
        self._close_calls()
        if self._partial:
            self._messages.append(Message.assistant(self._partial))
        ending = records[-1]
        if ending.kind == "run" and ending.phase == "done" and (not spoke_last or FALLBACK in ending.read()):
            output = json_form(ending.read()["value"])
            self._messages.append(Message.assistant(output if isinstance(output, str) else to_json(output).decode()))
        elif ending.kind == "run":
            self._messages += MESSAGES.load(ending.read().get("steering", [])[self._steered :])
        return self._messages

    def _read_edit(self, record: Record) -> None:
        self._close_calls()
        before, self._messages = len(self._messages), apply_edit(self._messages, record.read()["value"])
        if _node_of(record) == "model" and record.address.endswith(STEERING):
            self._steered += len(self._messages) - before

    def _read_reply(self, record: Record) -> None:
        body = record.read()
        self._partial = body.get("partial") or ""
        if record.phase == "done":
            reply = MESSAGE.load(body["value"])
            self._messages.append(reply)
            self._calls = reply.tool_calls

    def _close_calls(self) -> None:
        if self._calls:
            results = [_result(call, self._progress.get(position)) for position, call in enumerate(self._calls, 1)]
            self._messages.append(Message.tool(*results))
        self._calls, self._progress = [], {}


def _node_of(record: Record) -> str | None:
    """The node of the agent's loop that made a record. What its hooks ask of models and agents is no part of it."""
    return name_of(record.address.split("/")[1]) if record.round else None


def _result(call: ToolCall, latest: Record | None) -> ToolResult:
    if latest is None:
        return ToolResult.error(call, _NOT_RUN)
    body = latest.read()
    if latest.phase == "done":
        return TOOL_RESULT.load(body["value"])
    if latest.phase == "stopped" and not body["entered"] and latest.attempt == 1:
        return ToolResult.error(call, _NOT_RUN)
    if "returned" in body:
        return ToolResult.error(call, _WITHHELD)
    return ToolResult.error(call, _UNFINISHED if latest.phase == "paused" else _UNKNOWN)
