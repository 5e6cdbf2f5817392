"""Reading Messages API events into chunks.

Each content block becomes one block of the reply. What the API wants back with it is kept under ANTHROPIC.
"""

import json
from contextlib import suppress
from typing import Any

from greenroom.components.models.transport.failures import MISSHAPEN, RequestFailed, malformed
from greenroom.schema.messages import Block, Chunk, ProviderBlock, Reasoning, ReplyDetails, Text, ToolCall
from greenroom.schema.usage import Usage

ANTHROPIC = "anthropic"

Json = dict[str, Any]

# Any other reason, such as schema_enforcement_failed, is passed on as it is, so the model is asked again.
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "pause_turn": "pause",
    "compaction": "pause",
}


class MessageReader:
    """A reader of one attempt's events."""

    def __init__(self) -> None:
        self._outcome: Json = {}
        self._next_index = 0
        self._model = ""
        self._counts: Json = {}
        self._open: dict[int, tuple[Json, list[str]]] = {}

    def read(self, event: Any) -> Chunk | None:
        """None for an event that shows no progress, which includes the kinds that the API may add."""
        try:
            match event["type"]:
                case "message_start":
                    self._model = _text(event["message"].get("model") or "")
                    return self._count(event["message"].get("usage"))
                case "content_block_start":
                    return _chunk(event, self._start(event["index"], event["content_block"]))
                case "content_block_delta":
                    return _chunk(event, _extend(*self._open[event["index"]], event["delta"]))
                case "content_block_stop":
                    return _chunk(event, _finish(*self._open.pop(event["index"])))
                case "message_delta":
                    self._outcome |= _present(event["delta"])
                    return self._count(event.get("usage"))
                case "message_stop":
                    return self._conclude()
        except MISSHAPEN:
            raise malformed() from None
        return None

    def _start(self, index: int, block: Json) -> Block | None:
        self._open[index], self._next_index = (block, []), index + 1
        match block["type"]:
            case "text":
                return Text(_text(block.pop("text")))
            case "thinking":
                return Reasoning(_text(block.pop("thinking")))
            case "tool_use":
                return ToolCall(_text(block.pop("id")), _text(block.pop("name")), "")
        return None

    def _conclude(self) -> Chunk:
        stated = _text(self._outcome["stop_reason"])
        reason = _FINISH_REASONS.get(stated, stated)
        if reason == "model_context_window_exceeded":
            mend = "Shorten the prompt, or add the Summarize middleware."
            raise RequestFailed("filled its context window before the reply was done", mend, overflow=True)
        if self._open and reason in ("stop", "tool_calls", "pause"):
            raise malformed()
        explanation = reason == "refusal" and self._outcome.get("stop_details", {}).get("explanation")
        parts = ((self._next_index, Text(_text(explanation))),) if explanation else ()
        container = self._outcome.get("container")
        provider = {ANTHROPIC: {"container": container["id"]}} if container else None
        return Chunk(parts, reason, provider=provider, details=ReplyDetails(self._model or None))

    def _count(self, counts: Json | None) -> Chunk:
        self._counts |= _present(counts or {})
        # Only the iterations include what the server spent on compacting the history.
        passes = self._counts.get("iterations") or [self._counts]
        fresh, read, written, output = (
            sum(int(counted.get(f"{name}_tokens") or 0) for counted in passes)
            for name in ("input", "cache_read_input", "cache_creation_input", "output")
        )
        thinking = int(self._counts.get("output_tokens_details", {}).get("thinking_tokens") or 0)
        usage = Usage(fresh + read + written, output, read, thinking, cache_write_tokens=written)
        return Chunk(usage=usage)


def _chunk(event: Json, block: Block | None) -> Chunk:
    return Chunk(((int(event["index"]), block),) if block else ())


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
            return ToolCall(
                "", "", "" if written else json.dumps(given), {ANTHROPIC: block} if len(block) > 1 else None
            )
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
