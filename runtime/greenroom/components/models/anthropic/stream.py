"""Reading Messages API events into chunks.

Each content block becomes one block of the reply. What the API wants back with it is kept under ANTHROPIC.
"""

import json
from contextlib import suppress
from typing import Any

from greenroom.components.models.transport.failures import MISSHAPEN, malformed
from greenroom.schema.chunks import Chunk
from greenroom.schema.messages import Block, ProviderBlock, Reasoning, Text, ToolCall
from greenroom.schema.usage import Usage

ANTHROPIC = "anthropic"

Json = dict[str, Any]


class MessageReader:
    """A reader of one response. A paused reply takes several, so it goes on from `first_index` and `spent`."""

    def __init__(self, first_index: int, spent: Usage) -> None:
        self.ended = False
        self.outcome: Json = {}  # The stop reason, with its details.
        self._first_index, self._spent = first_index, spent
        self._counts: Json = {}
        self._open: dict[int, tuple[Json, list[str]]] = {}

    def read(self, event: Any) -> Chunk | None:
        """None for an event that shows no progress, which includes the kinds that the API may add."""
        try:
            match event["type"]:
                case "message_start":
                    return self._count(event["message"].get("usage"))
                case "content_block_start":
                    return self._chunk(event, self._start(event["index"], event["content_block"]))
                case "content_block_delta":
                    return self._chunk(event, _extend(*self._open[event["index"]], event["delta"]))
                case "content_block_stop":
                    return self._chunk(event, _finish(*self._open.pop(event["index"])))
                case "message_delta":
                    self.outcome |= _present(event["delta"])
                    return self._count(event.get("usage"))
                case "message_stop":
                    if self._open and self.outcome.get("stop_reason") in ("end_turn", "tool_use", "pause_turn"):
                        raise malformed()
                    self.ended = True
        except MISSHAPEN:
            raise malformed() from None
        return None

    def _start(self, index: int, block: Json) -> Block | None:
        self._open[index] = block, []
        match block["type"]:
            case "text":
                return Text(_text(block.pop("text")))
            case "thinking":
                return Reasoning(_text(block.pop("thinking")))
            case "tool_use":
                return ToolCall(_text(block.pop("id")), _text(block.pop("name")), "")
        return None

    def _chunk(self, event: Json, block: Block | None) -> Chunk:
        return Chunk(((self._first_index + event["index"], block),) if block else ())

    def _count(self, counts: Json | None) -> Chunk:
        self._counts |= _present(counts or {})
        # Only the iterations include what the server spent on compacting the history.
        passes = self._counts.get("iterations") or [self._counts]
        fresh, read, written, output = (
            sum(int(counted.get(f"{name}_tokens") or 0) for counted in passes)
            for name in ("input", "cache_read_input", "cache_creation_input", "output")
        )
        thinking = int(self._counts.get("output_tokens_details", {}).get("thinking_tokens") or 0)
        usage = Usage(fresh + read + written, output, read, thinking, model_calls=1, cache_write_tokens=written)
        return Chunk(usage=self._spent + usage)


def _extend(block: Json, arguments: list[str], delta: Json) -> Block | None:
    match delta.pop("type"):
        case "text_delta":
            return Text(_text(delta["text"]))
        case "thinking_delta":
            return Reasoning(_text(delta["thinking"]))
        case "input_json_delta":
            arguments.append(_text(delta["partial_json"]))
            return ToolCall("", "", arguments[-1]) if block["type"] == "tool_use" else None
        case "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        case "signature_delta" | "compaction_delta":
            block |= _present(delta)
    return None


def _finish(block: Json, arguments: list[str]) -> Block | None:
    """The block's last fragment, which carries the fields that its text does not."""
    written = "".join(arguments)
    match block["type"]:
        case "text":
            return Text("", {ANTHROPIC: block}) if block.get("citations") else None
        case "thinking" | "redacted_thinking":
            return Reasoning("", {ANTHROPIC: block})
        case "tool_use":
            given = block.pop("input", {})
            return ToolCall("", "", "" if written else json.dumps(given), {ANTHROPIC: block} if len(block) > 1 else None)
    with suppress(ValueError):  # There was none, or the token limit cut it off.
        block["input"] = json.loads(written)
    return ProviderBlock(_text(block["type"]), {ANTHROPIC: block})


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _text(value: object) -> str:
    """Anything else would be stored, and then fail to load."""
    if not isinstance(value, str):
        raise TypeError
    return value
