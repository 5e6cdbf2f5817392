"""Reading Responses events into chunks. Each output item is one block, at the item's index."""

import base64
import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from greenroom.components.models.openai.responses_items import RESPONSES
from greenroom.components.models.transport.failures import MISSHAPEN, RequestFailed, malformed, reported
from greenroom.schema.messages import Block, Chunk, Image, ProviderBlock, Reasoning, ReplyDetails, Text, ToolCall
from greenroom.schema.usage import Usage

_DELTAS: dict[str, type[Text | Reasoning]] = {
    "response.output_text.delta": Text,
    "response.refusal.delta": Text,
    "response.reasoning_text.delta": Reasoning,
    "response.reasoning_summary_text.delta": Reasoning,
}
_NO_PROGRESS = ("response.created", "response.queued", "response.in_progress")
_PARAGRAPH = "\n\n"


class EventReader:
    """One attempt's ReplyReader. `redact` hides the hosted tools' credentials, which their servers may quote."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self.ended = False
        self._redact = redact
        self._unsent: list[tuple[int, Block]] = []
        self._shown: defaultdict[int, list[str]] = defaultdict(list)
        self._summary_part: dict[int, int] = {}
        self._held_back: set[int] = set()
        self._finished: dict[int, str | None] = {}
        self._has_calls = self._refused = False
        self._logprobs: list[float] = []

    @property
    def complete(self) -> bool:
        return self.ended

    def read(self, events: list[bytes]) -> Chunk | None:
        progressed = False
        try:
            for event in (self._parse(data) for data in events if data != b"[DONE]"):
                kind = event.get("type") or ""
                if kind == "error" or event.get("error"):
                    raise reported(event.get("error") or event)
                if kind in ("response.completed", "response.incomplete", "response.failed"):
                    return self._conclude(kind.removeprefix("response."), event["response"])
                if event.get("object") == "response":  # The server does not stream.
                    return self._conclude(event["status"], event)
                if kind in _DELTAS:
                    self._read_delta(_DELTAS[kind], event)
                elif kind == "response.output_item.done":
                    self._read_item(int(event["output_index"]), event["item"])
                progressed |= kind.startswith("response.") and kind not in _NO_PROGRESS
        except MISSHAPEN:
            raise malformed() from None
        # A chunk with no parts still shows that the model is at work.
        return Chunk(self._take_parts()) if progressed else None

    def end(self) -> Chunk:
        raise RequestFailed("sent a truncated reply", retryable=True)

    def _parse(self, data: bytes) -> Any:
        try:
            return from_json(data)
        except ValueError:
            # Half of a surrogate pair: the rest of this text comes whole, with its finished item.
            event = json.loads(data.decode(errors="replace"), strict=False)
            self._held_back.add(event.get("output_index"))
            return event

    def _take_parts(self) -> tuple[tuple[int, Block], ...]:
        parts, self._unsent = tuple(self._unsent), []
        return parts

    def _read_delta(self, block: type[Text | Reasoning], event: dict[str, Any]) -> None:
        index, text = int(event["output_index"]), _text(event["delta"])
        if index in self._held_back or not text:
            return
        part = event.get("summary_index", 0)
        if self._summary_part.get(index, part) != part:
            text = _PARAGRAPH + text
        self._summary_part[index] = part
        self._shown[index].append(text)
        self._unsent.append((index, block(text)))

    def _read_item(self, index: int, item: dict[str, Any]) -> None:
        if index not in self._finished:
            self._finished[index] = item.get("id")
            block = self._block(index, item)
            self._has_calls |= isinstance(block, ToolCall)
            self._unsent.append((index, block))

    def _block(self, index: int, item: dict[str, Any]) -> Block:
        match item["type"]:
            case "message":
                self._refused |= any(part.get("refusal") for part in item.get("content") or ())
                tokens = (token for part in item.get("content") or () for token in part.get("logprobs") or ())
                self._logprobs += (float(token["logprob"]) for token in tokens)
                text, annotations = _message_text(item.get("content") or ())
                return Text(self._unshown(index, text), _kept(item | {"annotations": annotations}, "content"))
            case "reasoning":
                text = "".join(part["text"] for part in item.get("content") or ())
                summary = _PARAGRAPH.join(part["text"] for part in item.get("summary") or () if part["text"])
                return Reasoning(self._unshown(index, text or summary), _kept(item))
            case "function_call":
                kept = _kept(item, "call_id", "name", "arguments")
                return ToolCall(
                    _text(item.get("call_id") or ""), _text(item["name"]), _text(item.get("arguments") or ""), kept
                )
            case "mcp_approval_request":
                # No local tool has a dot in its name, so none can be taken for this one.
                name = f"{item['server_label']}.{item['name']}"
                return ToolCall(_text(item["id"]), name, _text(item["arguments"]), _kept(item, "arguments"))
            case "image_generation_call" if item.get("result"):
                media_type = f"image/{item.get('output_format') or 'png'}"
                return Image(
                    data=base64.b64decode(item["result"]), media_type=media_type, provider=_kept(item, "result")
                )
        return ProviderBlock(_text(item["type"]), {RESPONSES: self._redacted(item)})

    def _unshown(self, index: int, whole: str) -> str:
        shown = "".join(self._shown.pop(index, ()))
        return whole[len(shown) :] if whole.startswith(shown) else ""

    def _redacted(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redacted(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._redacted(each) for each in value]
        return self._redact(value) if isinstance(value, str) else value

    def _conclude(self, status: str, response: dict[str, Any]) -> Chunk:
        if status not in ("completed", "incomplete") or response.get("error"):
            raise reported(response.get("error") or f"The response is {status}.")
        for index, item in enumerate(response.get("output") or ()):
            if not item.get("id") or item["id"] not in self._finished.values():
                self._read_item(index, item)
        reason = "refusal" if self._refused else "tool_calls" if self._has_calls else "stop"
        if status == "incomplete":
            cause = str((response.get("incomplete_details") or {}).get("reason") or "max_output_tokens")
            reason = "length" if cause in ("max_output_tokens", "max_tokens") else cause
        self.ended = True
        # Nothing else of the response is kept: it repeats the request's tools, with their credentials.
        kept = {RESPONSES: {"id": response.get("id")}}
        details = ReplyDetails(_text(response.get("model") or "") or None, self._logprobs or None)
        return Chunk(self._take_parts(), reason, _usage(response.get("usage") or {}), kept, details=details)


def _text(value: object) -> str:
    """Anything else would be stored, and then fail to load."""
    if not isinstance(value, str):
        raise TypeError
    return value


def _kept(item: dict[str, Any], *in_block: str) -> dict[str, Any]:
    return {RESPONSES: {key: value for key, value in item.items() if key not in in_block and value is not None}}


def _message_text(parts: Any) -> tuple[str, list[dict[str, Any]]]:
    """The parts as one text, with their annotations' positions counted from its start."""
    text, annotations = "", []
    for part in parts:
        for note in part.get("annotations") or ():
            annotations.append(
                note | {key: note[key] + len(text) for key in ("start_index", "end_index") if key in note}
            )
        text += part.get("text") or part.get("refusal") or ""
    return text, annotations


def _usage(counts: dict[str, Any]) -> Usage:
    return Usage(
        int(counts.get("input_tokens") or 0),
        int(counts.get("output_tokens") or 0),
        int((counts.get("input_tokens_details") or {}).get("cached_tokens") or 0),
        int((counts.get("output_tokens_details") or {}).get("reasoning_tokens") or 0),
    )
