"""The text and calls of a Responses request, so that one script reader and one set of rules serve both APIs."""

from typing import Any


def as_chat_messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": _text(item["output"])})
        elif kind == "mcp_approval_response":
            decision = "approved" if item["approve"] else "rejected"
            messages.append({"role": "tool", "tool_call_id": item["approval_request_id"], "content": decision})
        elif item.get("role", "assistant") != "assistant":
            messages.append({"role": item["role"], "content": _text(item["content"])})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            if kind == "message":
                messages[-1]["content"] += _text(item["content"])
            elif kind in ("function_call", "mcp_approval_request"):
                messages[-1]["tool_calls"].append({"id": item.get("call_id") or item["id"], "function": item})
    return messages


def _text(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
