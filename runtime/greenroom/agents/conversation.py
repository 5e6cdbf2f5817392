"""An agent's messages, and edits to them that store each message once."""

from collections.abc import Sequence
from typing import Any

from greenroom.core.codec import MESSAGE
from greenroom.core.frame import Frame
from greenroom.schema.errors import DefinitionError
from greenroom.schema.messages import Message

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
