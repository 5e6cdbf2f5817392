"""An agent's to-do list, carried past a summary."""

from collections.abc import Sequence

from greenroom.agents.middleware.sizes import BYTES_PER_TOKEN, head_and_tail
from greenroom.schema.messages import Message, Text

_HEADING = "\n\n[Your to-do list, as you last gave it to write_todos.]\n"


def carried_plan(removed: Sequence[Message], kept: Sequence[Message], tokens: int) -> list[Text]:
    """What a summary must end with, so that the latest plan stays in the history."""
    if _latest_plan(kept) or not (plan := _latest_plan(removed)):
        return []
    return [Text(_HEADING + head_and_tail(plan, tokens * BYTES_PER_TOKEN, "[...]"))]


def _latest_plan(messages: Sequence[Message]) -> str | None:
    accepted: set[str] = set()
    for message in reversed(messages):
        for call in reversed(message.tool_calls):
            if call.name == "write_todos" and call.id in accepted:
                return call.arguments
        accepted = {result.call_id for result in message.tool_results if not result.is_error}
        for block in message.content if message.role == "user" else ():
            if isinstance(block, Text) and block.text.startswith(_HEADING):
                return block.text.removeprefix(_HEADING)
    return None
