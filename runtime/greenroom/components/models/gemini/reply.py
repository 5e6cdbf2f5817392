"""Reading a Gemini reply into chunks. Importing this module is slow."""

import base64
import json
from typing import Any

from google.genai import types

from greenroom.components.models.transport.failures import RequestFailed
from greenroom.schema.messages import (
    Audio,
    Block,
    Chunk,
    File,
    Image,
    ProviderBlock,
    Reasoning,
    ReplyDetails,
    Text,
    ToolCall,
)
from greenroom.schema.usage import Usage

_FILTERS = {
    *("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR", "ESCALATION"),
    *("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION"),
}
_FINISH_REASONS = {"STOP": "stop", "MAX_TOKENS": "length"} | dict.fromkeys(_FILTERS, "content_filter")
# The same request would end the same way. ChatModel asks again after any other reason, known or not.
_HOPELESS = {
    "MISSING_THOUGHT_SIGNATURE": "Keep each block's provider field when you edit the history.",
    "PUP_LIMITED_DISABLED": "Google has limited this account under its prohibited use policy.",
}
_BAD_CALLS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL")
_SOURCES = {"grounding_metadata", "citation_metadata", "url_context_metadata"}


class ReplyReader:
    """A reader of one attempt's responses, each of which holds the parts that are new."""

    def __init__(self) -> None:
        self._index = -1
        self._open: type[Block] | None = None  # The kind of the last block, if more text may join it.
        self._called = False
        self._reason = self._detail = ""
        self._blocked = False
        self._model: str | None = None
        self._logprobs: list[float] = []

    def read(self, response: types.GenerateContentResponse) -> Chunk:
        if (feedback := response.prompt_feedback) and feedback.block_reason:
            self._blocked, self._reason = True, feedback.block_reason.value
            self._detail = feedback.block_reason_message or ""
        candidate = response.candidates[0] if response.candidates else types.Candidate()
        if candidate.finish_reason:
            self._reason, self._detail = candidate.finish_reason.value, candidate.finish_message or ""
        self._model = response.model_version or self._model
        chosen = (candidate.logprobs_result and candidate.logprobs_result.chosen_candidates) or ()
        self._logprobs += (token.log_probability or 0.0 for token in chosen)
        blocks = filter(None, map(_block, (candidate.content and candidate.content.parts) or ()))
        sources = {name: value for name, value in _as_json(candidate, include=_SOURCES).items() if value}
        return Chunk(
            tuple((self._index_of(block), block) for block in blocks),
            usage=_usage(response.usage_metadata) if response.usage_metadata else None,
            provider={"gemini": sources} if sources else None,
        )

    def end(self) -> Chunk:
        """The last chunk. Raises RequestFailed for an ending that has a known cause."""
        reason = self._reason
        if self._blocked:
            raise RequestFailed(f"blocked the prompt ({reason})", "Reword or remove what it objects to.", self._detail)
        if reason in _HOPELESS:
            raise RequestFailed(f"stopped with {reason}", _HOPELESS[reason], self._detail)
        if reason in _BAD_CALLS:
            told = f"Your last function call was not valid ({reason}), and was not made. Try again."
            fix = "Simplify the tools, or use a stronger model."
            raise RequestFailed(f"stopped with {reason}", fix, self._detail, retryable=True, correction=told)
        finish_reason = "tool_calls" if reason == "STOP" and self._called else _FINISH_REASONS.get(reason, reason)
        return Chunk(finish_reason=finish_reason or None, details=ReplyDetails(self._model, self._logprobs or None))

    def _index_of(self, block: Block) -> int:
        """Text joins the text before it, unless either is signed: a signature goes back on exactly its part."""
        joinable = type(block) if isinstance(block, Text | Reasoning) and not block.provider else None
        self._index += joinable is None or joinable is not self._open
        self._open = joinable
        self._called |= isinstance(block, ToolCall)
        return self._index


def _block(part: types.Part) -> Block | None:
    kept: dict[str, Any] = {}
    if part.thought_signature:
        kept["thoughtSignature"] = base64.b64encode(part.thought_signature).decode()
    if call := part.function_call:
        kept |= {"id": call.id} if call.id else {}
        arguments = json.dumps(call.args or {}, ensure_ascii=False)
        return ToolCall(call.id or "", call.name or "", arguments, _private(kept))
    if (media := part.inline_data) and not part.thought:
        family = (media.mime_type or "").partition("/")[0]
        kind = Image if family == "image" else Audio if family == "audio" else File
        return kind(data=media.data, media_type=media.mime_type, provider=_private(kept))
    if part.text is None and (data := _as_json(part, exclude={"thought", "thought_signature"})):
        return ProviderBlock(next(iter(data)), {"gemini": _as_json(part) | kept})
    if part.text or kept:
        return (Reasoning if part.thought else Text)(part.text or "", _private(kept))
    return None


def _private(fields: dict[str, Any]) -> dict[str, Any] | None:
    return {"gemini": fields} if fields else None


def _as_json(value: types.Part | types.Candidate, **fields: Any) -> dict[str, Any]:
    return value.model_dump(mode="json", by_alias=True, exclude_none=True, **fields)


def _usage(counts: types.GenerateContentResponseUsageMetadata) -> Usage:
    """Gemini counts thoughts apart from the reply, and what its own tools read apart from the prompt."""
    thoughts = counts.thoughts_token_count or 0
    return Usage(
        input_tokens=(counts.prompt_token_count or 0) + (counts.tool_use_prompt_token_count or 0),
        output_tokens=(counts.candidates_token_count or 0) + thoughts,
        cached_tokens=counts.cached_content_token_count or 0,
        reasoning_tokens=thoughts,
    )
