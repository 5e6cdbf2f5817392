"""An agent's messages, and edits to them that store each message once."""

from collections.abc import Sequence
from typing import Any

from greenroom.core.codec import MESSAGE
from greenroom.core.frame import Frame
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
        self.iterations = 0

    def commit(self, node: str) -> None:
        """The two nodes never run at once, so they change this directly."""

    def dump(self) -> Any:
        return {"messages": edit_between(self._given, self.messages), "iterations": self.iterations}

    def restore(self, data: Any, frame: Frame) -> None:
        self.messages, self.iterations = apply_edit(self._given, data["messages"]), data["iterations"]
