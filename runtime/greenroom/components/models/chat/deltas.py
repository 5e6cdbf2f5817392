"""Reading Chat Completions events into chunks, in every server's dialect."""

import json
from collections import defaultdict
from typing import Any

from pydantic_core import from_json

from greenroom.components.models.chat.think_tags import ThinkTags
from greenroom.components.models.chat.tool_calls import CallTracker
from greenroom.components.models.transport.failures import MISSHAPEN, malformed, reported
from greenroom.schema.chunks import Chunk
from greenroom.schema.messages import Block, Reasoning, Text, ToolCall
from greenroom.schema.usage import Usage

# Block indexes. The API has no order of its own: a message has one reasoning, one text, and its calls.
_REASONING, _TEXT, _FIRST_CALL = range(3)


class DeltaReader:
    """One attempt's ReplyReader."""

    def __init__(self) -> None:
        self.ended = False
        self._finish_reason: str | None = None
        self._usage: Usage | None = None
        self._provider: dict[str, Any] = {}
        self._reasoning_field: str | None = None
        self._tags = ThinkTags()
        self._calls = CallTracker()
        self._unsent: defaultdict[int, list[str]] = defaultdict(list)
        self._half_characters: dict[int, str] | None = None

    @property
    def complete(self) -> bool:
        return self._finish_reason is not None

    def read(self, events: list[bytes]) -> Chunk | None:
        try:
            for data in events:
                if data == b"[DONE]":
                    return self.end()
                self._read_event(self._parse(data))
            parts = self._take_parts()
        except MISSHAPEN:
            raise malformed() from None
        # Usage goes out with content too, so that an attempt that is cut or cancelled still counts.
        return Chunk(parts, usage=self._usage) if parts else None

    def end(self) -> Chunk:
        self.ended = True
        self._say("")
        with_provider = (_FIRST_CALL + call.position for call in self._calls.calls if call.provider)
        for index in (*with_provider, *(self._half_characters or ())):
            self._unsent.setdefault(index, [])
        return Chunk(self._take_parts(), self._finish_reason, self._usage, self._provider or None)

    def _parse(self, data: bytes) -> Any:
        try:
            return from_json(data)
        except ValueError:
            # The fast parser refuses half of a surrogate pair, which a server may split between events.
            self._half_characters = self._half_characters or {}
            return json.loads(data.decode(errors="replace"), strict=False)

    def _read_event(self, event: dict[str, Any]) -> None:
        if event.get("error") or event.get("object") == "error":
            raise reported(event.get("error") or event)
        if usage := event.get("usage"):
            # Totals only grow, as in join_chunks, so it does not matter which reports share a read.
            self._usage = Usage(*map(max, (self._usage or Usage()).counts(), _usage(usage).counts()))
        if not (choices := event.get("choices")):
            return
        choice = choices[0]
        if choice.get("index"):
            return
        if delta := choice.get("delta"):
            self._read_delta(delta)
        elif whole := choice.get("message"):  # The server does not stream.
            calls = [call | {"index": index} for index, call in enumerate(whole.get("tool_calls") or ())]
            self._read_delta(whole | {"tool_calls": calls})
            self._finish_reason = "stop"
        if reason := choice.get("finish_reason"):
            if reason == "error":
                raise reported(choice.get("error"))
            self._finish_reason = str(reason)

    def _read_delta(self, delta: dict[str, Any]) -> None:
        if content := delta.get("content"):
            if isinstance(content, str):
                self._say(content)
            else:
                self._read_content_parts(content)
            if len(delta) == 1:
                return
        if refusal := delta.get("refusal"):
            self._say(refusal)
        # A server that fills several of these repeats one text in them.
        reasoning = delta.get("reasoning_content") or delta.get("reasoning")
        if reasoning:
            self._reason(reasoning, "reasoning_content" if delta.get("reasoning_content") else "reasoning")
        for detail in delta.get("reasoning_details") or ():
            _add_detail(self._provider.setdefault("reasoning_details", []), detail)
            self._reason("" if reasoning else detail.get("text") or detail.get("summary") or "", None)
        for fragment in delta.get("tool_calls") or ():
            self._read_call(fragment)
        if signature := delta.get("extra_content"):
            if self._calls.calls:
                self._read_call({"extra_content": signature})
            else:
                self._provider["extra_content"] = signature

    def _read_content_parts(self, parts: list[Any]) -> None:
        for part in parts:
            if isinstance(part, str):
                self._say(part)
            elif thinking := part.get("thinking"):
                pieces = [thinking] if isinstance(thinking, str) else [item["text"] for item in thinking]
                self._reason("".join(pieces), None)
            elif text := part.get("text"):
                self._say(text)

    def _read_call(self, fragment: dict[str, Any]) -> None:
        if added := self._calls.add(fragment):
            call, arguments = added
            self._unsent[_FIRST_CALL + call.position].append(arguments)

    def _say(self, piece: str) -> None:
        reasoning, text = self._tags.split(piece, self.ended)
        if reasoning:
            self._reason(reasoning, "think")
        if text:
            self._unsent[_TEXT].append(text)

    def _reason(self, text: str, field: str | None) -> None:
        self._reasoning_field = self._reasoning_field or field
        self._unsent[_REASONING].append(text)

    def _take_parts(self) -> tuple[tuple[int, Block], ...]:
        parts = tuple((index, self._block(index, "".join(self._unsent[index]))) for index in sorted(self._unsent))
        self._unsent.clear()
        return parts

    def _block(self, index: int, text: str) -> Block:
        if self._half_characters is not None:
            text = self._half_characters.pop(index, "") + text
            if "\ud800" <= text[-1:] <= "\udbff" and not self.ended:
                text, self._half_characters[index] = text[:-1], text[-1]
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if index == _TEXT:
            return Text(text)
        if index == _REASONING:
            return Reasoning(text, {"field": self._reasoning_field} if self._reasoning_field else None)
        call = self._calls.calls[index - _FIRST_CALL]
        # Sent once, at the end: joining chunks would double a list that the server repeats.
        return ToolCall(call.id, call.name, text, (self.ended and call.provider) or None)


def _add_detail(details: list[dict[str, Any]], fragment: dict[str, Any]) -> None:
    """A signature covers a detail's whole text, so its fragments must go back as one."""
    last = details[-1] if details else {}
    text_field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(fragment.get("type", ""))
    continues = all(last.get(key) == fragment.get(key) for key in ("type", "index"))
    if not text_field or not continues or (last.get("signature") and fragment.get(text_field)):
        details.append(fragment)
        return
    text = (last.get(text_field) or "") + (fragment.get(text_field) or "")
    last |= {key: value for key, value in fragment.items() if value} | {text_field: text}


def _usage(counts: dict[str, Any]) -> Usage:
    cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Usage(
        int(counts.get("prompt_tokens") or 0),
        int(counts.get("completion_tokens") or 0),
        int(cached or counts.get("prompt_cache_hit_tokens") or 0),
        int((counts.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0),
    )
