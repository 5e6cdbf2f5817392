"""How Responses items are kept in messages.

A block's `provider` holds the rest of its item under RESPONSES. A hosted MCP approval request is a ToolCall, so it
is gated, answered and closed like any other; its result is only the decision.
"""

from collections.abc import Sequence
from typing import Any

from greenroom.schema.messages import Block, Message, ToolCall, ToolResult

RESPONSES = "responses"
APPROVED = "A person approved this call. The model's provider makes it, so its outcome is not in this message."


def item_of(holder: Block | Message) -> dict[str, Any]:
    provider = None if isinstance(holder, ToolResult) else holder.provider
    item: dict[str, Any] = (provider or {}).get(RESPONSES) or {}
    return item


def is_approval_request(block: Block) -> bool:
    return isinstance(block, ToolCall) and item_of(block).get("type") == "mcp_approval_request"


def is_approval(result: ToolResult) -> bool:
    return not result.is_error and result.text.startswith(APPROVED)


def calls_set_off(messages: Sequence[Message]) -> list[ToolCall]:
    """The hosted calls that sending these messages makes: only an approval that ends the history is live."""
    turns = (message for message in reversed(messages) if message.role != "system")
    results, request = next(turns, None), next(turns, None)
    if results is None or request is None:
        return []
    approved = {result.call_id for result in results.tool_results if is_approval(result)}
    return [call for call in request.tool_calls if call.id in approved and is_approval_request(call)]
