"""The requests that the real API refuses, and so the stand-ins must."""

import re
from collections.abc import Iterable, Sequence

from greenroom.schema.errors import ModelError
from greenroom.schema.messages import Message

_LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_tool_names(names: Iterable[str]) -> None:
    for name in names:
        if not _LEGAL_NAME.fullmatch(name):
            raise ModelError(f"Invalid tool name {name!r}: it must match {_LEGAL_NAME.pattern}.")


def check_pairing(messages: Sequence[Message]) -> None:
    """Each tool call has exactly one result, before any other message."""
    waiting: set[str] = set()
    for message in messages:
        if message.role == "tool":
            for result in message.tool_results:
                if result.call_id not in waiting:
                    raise ModelError(f"The tool result for {result.call_id!r} answers no open tool call.")
                waiting.remove(result.call_id)
        elif waiting:
            break
        else:
            calls = message.tool_calls
            waiting = {call.id for call in calls if call.id}
            if len(waiting) < len(calls):
                raise ModelError("Each tool call in a message needs an id of its own.")
    if waiting:
        raise ModelError(f"These tool calls are not followed by a result: {', '.join(sorted(waiting))}.")
