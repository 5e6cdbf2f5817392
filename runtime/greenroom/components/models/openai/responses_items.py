"""How Responses items are kept in messages.

A block's `provider` holds the rest of its item under RESPONSES. A hosted MCP approval request is a ToolCall, so it
is gated, answered and closed like any other; its result is only the decision.
"""

from typing import Any

from greenroom.schema.messages import Block, Message, ToolCall, ToolResult

RESPONSES = "responses"


def item_of(holder: Block | Message) -> dict[str, Any]:
    provider = None if isinstance(holder, ToolResult) else holder.provider
    item: dict[str, Any] = (provider or {}).get(RESPONSES) or {}
    return item


def is_approval_request(block: Block) -> bool:
    return isinstance(block, ToolCall) and item_of(block).get("type") == "mcp_approval_request"


def is_approval(result: ToolResult) -> bool:
    return result.approval is not None and not result.is_error
