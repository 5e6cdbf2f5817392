"""Reading a Chat Completions stream into chunks, in the many ways that servers write it."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from greenroom.components.models.transport.failures import MISSHAPEN, malformed, reported
from greenroom.schema.messages import Block, Chunk, Reasoning, ReplyDetails, Text, ToolCall
from greenroom.schema.usage import Usage, as_dollars

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """A parser that separates reasoning in <think> tags from the answer.

    Only a tag that opens the reply counts, so an answer can mention one.
    """

    def __init__(self) -> None:
        self._state = "opening"
        self._held = ""

    def split(self, piece: str, last: bool) -> tuple[str, str]:
        """Return (reasoning, text), holding back whatever may be the start of a tag."""
        if self._state == "answering":
            return "", piece
        text, self._held = self._held + piece, ""
        if self._state == "opening":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._state, text = "thinking", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "answering"
                return "", text
        reasoning = ""
        if self._state == "thinking":
            reasoning, closed, text = text.partition(_CLOSE)
            if not closed:
                tag = reasoning.rfind("<")
                if tag >= 0 and _CLOSE.startswith(reasoning[tag:]) and not last:
                    reasoning, self._held = reasoning[:tag], reasoning[tag:]
                return reasoning, ""
        text = text.lstrip()
        self._state = "answering" if text else "closed"
        return reasoning, text


_STANDARD_FIELDS = ("index", "id", "type", "function")


@dataclass(slots=True)
class CallDraft:
    """A tool call whose fragments are still arriving."""

    position: int
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    provider: dict[str, Any] = field(default_factory=dict)
    named_again: bool = False
    # Its arguments so far are "{}", which some servers send ahead of the real ones.
    placeholder: bool = False


class CallTracker:
    """A reply's tool calls so far, and the rule for which of them a fragment extends."""

    def __init__(self) -> None:
        self.calls: list[CallDraft] = []
        self._by_index: dict[int | None, CallDraft] = {}
        self._by_id: dict[str, CallDraft] = {}

    def add(self, fragment: dict[str, Any]) -> tuple[CallDraft, str] | None:
        """Return the call that the fragment extends, and the argument text that it adds."""
        function = fragment.get("function") or {}
        index, call_id, name = (
            fragment.get("index"),
            str(fragment.get("id") or ""),
            function.get("name") or "",
        )
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
        extras = {key: value for key, value in fragment.items() if value and key not in _STANDARD_FIELDS}
        if call_id or name or arguments:
            call = self._by_index[index] = self._find(index, call_id, name, arguments) or self._open()
        elif extras:  # A signature that travels alone.
            call = self._by_index.get(index) or (self.calls[-1] if self.calls else self._open())
            self._by_index.setdefault(index, call)
        else:
            return None
        call.named_again = bool(call.name and (name or call.named_again) and not arguments)
        call.id, call.name = call.id or call_id, call.name or str(name)
        if call_id:
            self._by_id[call_id] = call
        if not call.arguments and re.fullmatch(r"\s*\{\s*\}\s*", arguments):
            # Held back for good: a call with no arguments is given "{}" when the chunks are joined.
            call.placeholder, arguments = True, ""
        elif arguments:
            call.arguments.append(arguments)
        call.provider |= extras
        return call, arguments

    def _find(self, index: int | None, call_id: str, name: str, arguments: str) -> CallDraft | None:
        call = self.calls[-1] if index is None and self.calls else self._by_index.get(index)
        if call and call_id and call.id and call_id != call.id:
            call = self._by_id.get(call_id)
        if call is None or (name and call.name and name != call.name):
            return None
        # With no id to say that it is the same call, a named fragment after "{}" may be a second call.
        if call.placeholder and not call.arguments and name and not call_id and index is None:
            return self._open(call.name)
        # Neither index nor id tells two calls to one tool apart, but a second object of arguments does.
        if (name or call.named_again) and arguments.startswith("{") and _is_whole(call.arguments):
            return self._open(call.name)
        return call

    def _open(self, name: str = "") -> CallDraft:
        self.calls.append(CallDraft(len(self.calls), name=name))
        return self.calls[-1]


def _is_whole(arguments: list[str]) -> bool:
    if not arguments or not arguments[-1].rstrip().endswith("}"):
        return False
    try:
        json.loads("".join(arguments))
    except ValueError:
        return False
    return True


# Block indexes. The API has no order of its own: a message has one reasoning, one text, and its calls.
_REASONING, _TEXT, _FIRST_CALL = range(3)
_REASONS = {
    "stop": r"stop|stop_sequence|eos|eos_token|end|end_turn|complete|tool_calls?|tool_use|function_call",
    "length": r"length|model_length|max_tokens|model_context_window_exceeded",
    "content_filter": r"content_filter.*|safety|recitation|prohibited_content|sensitive|guardrail_intervened",
    "refusal": r"refusal",
}


class DeltaReader:
    """One attempt's ReplyReader."""

    def __init__(self) -> None:
        self.ended = False
        self._finish_reason: str | None = None
        self._refused = False
        self._usage: Usage | None = None
        self._provider: dict[str, Any] = {}
        self._model = ""
        self._logprobs: list[float] = []
        self._token_ids: list[int] = []
        self._prompt_token_ids: list[int] = []
        self._reasoning_field: str | None = None
        self._tags = ThinkTags()
        self._calls = CallTracker()
        self._unsent: defaultdict[int, list[str]] = defaultdict(list)
        self._half_characters: dict[int, str] | None = None

    @property
    def complete(self) -> bool:
        return self.ended or self._finish_reason is not None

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
        reason = _neutral(self._finish_reason or "stop")
        if reason in ("stop", "tool_calls"):
            reason = "refusal" if self._refused else "tool_calls" if self._calls.calls else "stop"
        ids = self._token_ids or None, self._prompt_token_ids or None
        details = ReplyDetails(self._model or None, self._logprobs or None, *ids)
        return Chunk(self._take_parts(), reason, self._usage, self._provider or None, details=details)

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
            self._usage = Usage.highest([self._usage, _usage(usage)]) if self._usage else _usage(usage)
        self._model = self._model or str(event.get("model") or "")
        if ids := event.get("prompt_token_ids"):
            self._prompt_token_ids = [*map(int, ids)]
        if not (choices := event.get("choices")):
            return
        choice = choices[0]
        if choice.get("index"):
            return
        if logprobs := choice.get("logprobs"):
            self._logprobs += (float(token["logprob"]) for token in logprobs.get("content") or ())
        if ids := choice.get("token_ids"):
            self._token_ids += map(int, ids)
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
            self._refused = True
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


@lru_cache(maxsize=64)
def _neutral(reason: str) -> str:
    """A reason that is not known here stays as it is, and so does not count as a whole reply."""
    return next((neutral for neutral, pattern in _REASONS.items() if re.fullmatch(pattern, reason.lower())), reason)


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
    cache = counts.get("prompt_tokens_details") or {}
    prompt, completion = int(counts.get("prompt_tokens") or 0), int(counts.get("completion_tokens") or 0)
    reasoning = int((counts.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    # Gemini and xAI leave thinking out of the completion, and count it only in the total.
    unlisted = max(int(counts.get("total_tokens") or 0) - prompt - completion, 0) if prompt else 0
    return Usage(
        prompt,
        completion + unlisted,
        int(cache.get("cached_tokens") or counts.get("prompt_cache_hit_tokens") or 0),
        max(reasoning, unlisted),
        cache_write_tokens=int(cache.get("cache_write_tokens") or 0),
        cost=_cost(counts),
    )


def _cost(counts: dict[str, Any]) -> Decimal | None:
    """OpenRouter's figure. With a key of one's own that is only its fee, and the provider's bill is given apart."""
    cost = as_dollars(counts.get("cost"))
    if cost is None or not counts.get("is_byok"):
        return cost
    upstream = as_dollars((counts.get("cost_details") or {}).get("upstream_inference_cost"))
    return None if upstream is None else cost + upstream
