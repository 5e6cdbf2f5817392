"""OpenAI's two APIs, as the scripted server speaks them: how a Responses request reads, and how a reply is sent."""

import json
from collections.abc import Iterator
from typing import Any

from greenroom.schema.errors import ModelError
from greenroom.schema.messages import Block, Chunk, ProviderBlock, Reasoning, Text, ToolCall, join_chunks
from greenroom.testing.openai_rules import SEAL
from greenroom.testing.replies import HttpError
from greenroom.testing.requests import ReceivedRequest
from greenroom.testing.script import Performance

Json = dict[str, Any]


def error_body(error: HttpError) -> Json:
    return {"error": {"message": error.message, "code": error.status}}


def _event(fields: Json) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


class ChatReply:
    """A writer of one Chat Completions reply."""

    def __init__(self, body: Json, performance: Performance) -> None:
        self._body, self._performance = body, performance
        self._role, self._calls = {"role": "assistant"}, 0

    def write(self, index: int, block: Block) -> bytes:
        return b"".join(self._choice(delta, None) for delta in self._deltas(block))

    def end(self) -> bytes:
        events, usage = [self._choice({}, self._performance.finish_reason)], self._performance.usage
        if (self._body.get("stream_options") or {}).get("include_usage"):
            counts = {
                "prompt_tokens": usage.input_tokens,
                "completion_tokens": usage.output_tokens,
                "total_tokens": usage.tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            }
            events.append(self._chunk(choices=[], usage=counts))
        return b"".join([*events, b"data: [DONE]\n\n"])

    def error(self, error: HttpError) -> bytes:
        return self._chunk(**error_body(error))

    def _chunk(self, **fields: Any) -> bytes:
        head = {"id": "chatcmpl-scripted", "object": "chat.completion.chunk", "created": 0}
        return _event(head | {"model": self._body.get("model")} | fields)

    def _choice(self, delta: Json, finish_reason: str | None) -> bytes:
        role, self._role = self._role, {}
        return self._chunk(choices=[{"index": 0, "delta": role | delta, "finish_reason": finish_reason}])

    def _deltas(self, block: Block) -> Iterator[Json]:
        match block:
            case Text():
                yield {"content": block.text}
            case Reasoning():
                yield {"reasoning_content": block.text}
            case ToolCall():
                function = {"name": block.name, "arguments": ""}
                opening = {"index": self._calls, "id": block.id, "type": "function", "function": function}
                yield {"tool_calls": [opening | (block.provider or {})]}
                middle = len(block.arguments) // 2
                for half in (block.arguments[:middle], block.arguments[middle:]):
                    yield {"tool_calls": [{"index": self._calls, "function": {"arguments": half}}]}
                self._calls += 1


class ResponsesRequest(ReceivedRequest):
    """A request to the Responses API."""

    @property
    def history(self) -> list[Json]:
        messages: list[Json] = []
        for item in self.body["input"]:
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


def _text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


class ResponsesReply:
    """A writer of one Responses reply. A ProviderBlock in the script is sent as an item of its kind."""

    def __init__(self, performance: Performance) -> None:
        self._performance = performance
        self._parts: list[tuple[int, Block]] = []

    def write(self, index: int, block: Block) -> bytes:
        self._parts.append((index, block))
        if not isinstance(block, Text | Reasoning):
            return _event({"type": "response.output_item.added", "output_index": index})
        kind = "output_text" if isinstance(block, Text) else "reasoning_summary_text"
        return _event({"type": f"response.{kind}.delta", "output_index": index, "delta": block.text})

    def end(self) -> bytes:
        reason, usage = self._performance.finish_reason, self._performance.usage
        items = [_item(at, block) for at, block in enumerate(join_chunks([Chunk(tuple(self._parts))]).content)]
        counts = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        response: Json = {"id": "resp_scripted", "status": "completed", "output": items, "usage": counts}
        if reason not in ("stop", "tool_calls"):
            details = {"reason": "max_output_tokens" if reason == "length" else reason}
            response |= {"status": "incomplete", "incomplete_details": details}
        done: list[Json] = [
            {"type": "response.output_item.done", "output_index": at, "item": item} for at, item in enumerate(items)
        ]
        return b"".join(map(_event, [*done, {"type": f"response.{response['status']}", "response": response}]))

    def error(self, error: HttpError) -> bytes:
        return _event({"type": "error"} | error_body(error))


def _item(index: int, block: Block) -> Json:
    match block:
        case Text():
            content = [{"type": "output_text", "text": block.text, "annotations": []}]
            return {"type": "message", "id": f"msg_{index}", "role": "assistant", "content": content}
        case Reasoning():
            summary = [{"type": "summary_text", "text": block.text}]
            return {"type": "reasoning", "id": f"rs_{index}", "summary": summary, "encrypted_content": SEAL}
        case ToolCall():
            call = {"call_id": block.id, "name": block.name, "arguments": block.arguments}
            return {"type": "function_call", "id": f"fc_{index}"} | call
        case ProviderBlock():
            return {"type": block.kind, **block.provider}
    raise ModelError(f"Write a reply with a {block.type} block as Raw events.")
