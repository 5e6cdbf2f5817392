"""A request, read back into messages."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from greenroom.components.models.history import BRIDGE
from greenroom.schema.messages import (
    Audio,
    Block,
    Content,
    File,
    Image,
    Message,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)


@dataclass(frozen=True)
class ReceivedRequest:
    """`body` is the JSON as it was sent. The names in `headers` are in lower case."""

    body: dict[str, Any]
    headers: Mapping[str, str]

    @property
    def tool_names(self) -> list[str]:
        functions = [tool.get("function", tool) for tool in self.body.get("tools") or ()]
        return [function["name"] for function in functions if "name" in function]

    @property
    def history(self) -> list[dict[str, Any]]:
        """The messages in the form of Chat Completions, whichever API was called."""
        return list(self.body["messages"])

    @cached_property
    def messages(self) -> list[Message]:
        messages: list[Message] = []
        names: dict[str, str] = {}
        for sent in self.history:
            if sent["role"] == "tool":
                call_id = sent["tool_call_id"]
                earlier = messages.pop().tool_results if messages and messages[-1].role == "tool" else []
                result = ToolResult(call_id, names.get(call_id, ""), _content(sent["content"]))
                messages.append(Message.tool(*earlier, result))
            elif sent["role"] != "assistant" or sent.get("content") != BRIDGE.text:  # The script did not say that.
                messages.append(_message(sent))
                names |= {call.id: call.name for call in messages[-1].tool_calls}
        return messages


def _message(sent: dict[str, Any]) -> Message:
    reasoning = sent.get("reasoning_content") or sent.get("reasoning")
    blocks: list[Block] = [Reasoning(reasoning)] if reasoning else []
    blocks += _content(sent.get("content"))
    for call in sent.get("tool_calls") or ():
        provider = {key: value for key, value in call.items() if key not in ("id", "type", "function")}
        function = call["function"]
        blocks.append(ToolCall(call["id"], function["name"], function["arguments"], provider or None))
    role: Role = "system" if sent["role"] == "developer" else sent["role"]
    return Message(role, tuple(blocks), name=sent.get("name"))


def _content(content: str | list[dict[str, Any]] | None) -> tuple[Content, ...]:
    if not content:
        return ()
    return (Text(content),) if isinstance(content, str) else tuple(map(_part, content))


def _part(part: dict[str, Any]) -> Content:
    value = part[part["type"]]
    match part["type"]:
        case "image_url":
            return Image(url=value["url"])
        case "input_audio":
            return Audio(data=base64.b64decode(value["data"]), media_type=f"audio/{value['format']}")
        case "file":
            return File(url=value.get("file_data"), name=value.get("filename"))
    return Text(value)
