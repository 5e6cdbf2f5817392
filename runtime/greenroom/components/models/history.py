"""Turning stored history, which is neutral, into what one provider accepts."""

import base64
import hashlib
import json
import mimetypes
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import filterfalse
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from pydantic_core import from_json

from greenroom.components.models.quirks import Quirks
from greenroom.core.addresses import digest
from greenroom.core.codec import MESSAGES
from greenroom.schema.messages import (
    Audio,
    Block,
    Content,
    File,
    IdentityCache,
    Image,
    Media,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)

# Turns that only keep the roles in a legal order.
BRIDGE = Message.assistant("(I have the tool results.)")
CONTINUE = Message.user("Continue.")

_NO_RESULT = "This call has no result. It may or may not have taken effect."
_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_TEXTUAL = re.compile(r"text/.*|.*[/+](json|xml|yaml|csv|javascript|toml|sql)")
_to_json = json.JSONEncoder(allow_nan=False).encode
_LONGEST_INLINED = 100_000
_DEFAULT_TYPES = {"image": "image/png", "audio": "audio/wav", "file": "application/pdf"}
_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}


@dataclass(frozen=True, slots=True)
class History:
    """Messages that a provider accepts. `origin` marks its reply, so that private fields can find their way back."""

    messages: list[Message]
    origin: dict[str, Any]


def adapt_history(messages: Sequence[Message], tools: Sequence[ToolSpec], quirks: Quirks, host: str) -> History:
    """The history as this provider takes it.

    An assistant message that this host did not write keeps only plain text and calls. No message or text block is
    blank. Calls have legal, distinct ids, legal names and a JSON object as arguments. Media has an accepted
    `media_type`, and either `data` or a remote `url`. The roles are in a legal order, and each call has one result,
    in the message after it.
    """
    fit, taken = _fitter(quirks, host), set[str]()
    fitted: list[Message] = []
    renamed: dict[str, str] = {}
    fits = fit.map(messages)
    if not _is_paired(fits):
        messages = _paired(messages)
        fits = fit.map(messages)
    for message, (turns, ids, illegal_ids, _) in zip(messages, fits, strict=True):
        if message.role == "assistant":
            renamed = {}
            if illegal_ids or not taken.isdisjoint(ids):
                # The same on every request, so that the provider's cache of the prefix holds.
                unfit = [old for old in ids if old in taken or old in illegal_ids]
                renamed = {old: digest(old, len(taken), size=5).hex()[:9] for old in unfit}
            taken.update(ids, renamed.values())
        if turns is None and not renamed:
            fitted.append(message)
        else:
            turns = (message,) if turns is None else turns
            fitted += [_with_ids(turn, renamed) for turn in turns] if renamed else turns
    ordered, origin = _in_order(fitted, quirks), {"host": host}
    if quirks.signs_history:
        ordered, origin["prefix"] = _without_stale_reasoning(ordered, tools, quirks)
    return History(_joined(ordered) if quirks.alternates else ordered, {quirks.name: origin})


def legal_name(name: str, quirks: Quirks) -> str:
    name = _ILLEGAL_IN_NAME.sub("_", name) or "unnamed"
    return (f"_{name}" if quirks.names_start_with_letter and name[0] in "0123456789-" else name)[:64]


def is_private(block: Block, quirks: Quirks) -> bool:
    """Whether only the host that wrote this block can be sent it as it is."""
    if isinstance(block, ToolCall):
        return bool(block.provider or (block.id and not re.fullmatch(quirks.call_ids, block.id)))
    return not isinstance(block, Text) or bool(block.provider)


class _Fitted(NamedTuple):
    """One stored message as a provider takes it. `turns` is None if that is the message itself."""

    turns: tuple[Message, ...] | None
    call_ids: tuple[str, ...]
    illegal_ids: tuple[str, ...]
    answered_ids: tuple[str, ...]


def _is_paired(fits: Sequence[_Fitted]) -> bool:
    awaited: tuple[str, ...] = ()
    for _, ids, _, answered in fits:
        if answered != awaited or (len(ids) > 1 and len(set(ids)) < len(ids)):
            return False
        awaited = ids
    return not awaited


def _paired(messages: Sequence[Message]) -> list[Message]:
    """A result goes to the latest message that awaits one with its id. If none does, it is told as text."""
    turns: list[tuple[Message, list[ToolResult]]] = []
    awaited: dict[str, list[tuple[list[ToolResult], int]]] = {}
    for message in messages:
        if message.role == "tool":
            for result in message.tool_results:
                if places := awaited.get(result.call_id):
                    results, position = places.pop(0)
                    results[position] = replace(result, call_id=results[position].call_id)
                else:
                    turns.append((Message.user(f"An earlier call to {result.name} returned:\n", *result.content), []))
            continue
        calls = message.tool_calls if message.role == "assistant" else []
        awaited |= {call.id: [] for call in calls}
        results, blocks = [], []
        for block in message.content if calls else ():
            if isinstance(block, ToolCall):
                (places := awaited[block.id]).append((results, len(results)))
                if len(places) > 1:
                    block = replace(block, id=digest("again", block.id, len(places), size=5).hex()[:9])
                results.append(ToolResult.error(block, _NO_RESULT))
            blocks.append(block)
        turns.append((replace(message, content=tuple(blocks)) if calls else message, results))
    return [each for turn, results in turns for each in ([turn, Message.tool(*results)] if results else [turn])]


@lru_cache(maxsize=64)
def _fitter(quirks: Quirks, host: str) -> IdentityCache[Message, _Fitted]:
    return IdentityCache(partial(_fit, quirks=quirks, host=host))


def _fit(message: Message, quirks: Quirks, host: str) -> _Fitted:
    own = _origin(message, quirks).get("host") == host
    ids = answered = tuple[str, ...]()
    if message.role == "assistant":
        turns, ids = [_assistant(message, own, quirks)], tuple([call.id for call in message.tool_calls])
    elif message.role == "tool":
        turns, answered = _results(message, quirks), tuple([result.call_id for result in message.tool_results])
    else:
        accepted = quirks.media if message.role == "user" else ""
        # Without the user's turn, the model would be asked to go on with its own.
        blank = (Text("(no text)"),) if message.role == "user" else ()
        turns = [replace(message, content=_content(message.content, accepted, quirks) or blank)]
    kept = tuple(filter(_says_something, turns))
    illegal_ids = () if own or not ids else tuple(filterfalse(re.compile(quirks.call_ids).fullmatch, ids))
    return _Fitted(None if kept == (message,) else kept, ids, illegal_ids, answered)


def _origin(message: Message, quirks: Quirks) -> dict[str, Any]:
    origin: dict[str, Any] = (message.provider or {}).get(quirks.name) or {}
    return origin


def _says_something(message: Message) -> bool:
    for block in message.content:
        if block.text.strip() if isinstance(block, Text) else not isinstance(block, Reasoning):
            return True
    return False


def _assistant(message: Message, own: bool, quirks: Quirks) -> Message:
    blocks: list[Block] = []
    for block in message.content:
        if isinstance(block, ToolCall):
            name, provider = legal_name(block.name, quirks), block.provider if own else None
            blocks.append(ToolCall(block.id, name, _valid_arguments(block), provider))
        elif own and (not isinstance(block, Text) or block.provider):
            blocks.append(block)
        elif isinstance(block, Text):
            blocks += [Text(block.text)] if block.text.strip() else []
        elif isinstance(block, Media):
            blocks.append(Text(f"[{block.type} left out]"))
    if tuple(blocks) == message.content and (own or not (message.provider or message.finish_reason == "pause")):
        return message
    if own:
        return replace(message, content=tuple(blocks))
    finish_reason = None if message.finish_reason == "pause" else message.finish_reason
    return replace(message, content=tuple(blocks), provider=None, finish_reason=finish_reason)


def _valid_arguments(call: ToolCall) -> str:
    """Servers check the history too, so a bad call, whose result says what was wrong, goes back valid."""
    try:
        parsed = from_json(call.arguments)
        _to_json(parsed)  # Besides NaN, a number such as 1e999 cannot be written again.
        return call.arguments if isinstance(parsed, dict) else "{}"
    except (ValueError, TypeError):
        return "{}"


def _results(message: Message, quirks: Quirks) -> list[Message]:
    results: list[ToolResult] = []
    attached: list[Content] = []
    for result in message.tool_results:
        content = _content(result.content, quirks.tool_media, quirks)
        if not quirks.media_in_results and (media := [block for block in content if isinstance(block, Media)]):
            attached += Text(f"From the call to {result.name}:"), *media
            content = tuple(block for block in content if isinstance(block, Text)) or (Text("See the next message."),)
        name = legal_name(result.name, quirks)
        content = content or (Text("(no output)"),)
        results.append(
            result if (name, content) == (result.name, result.content) else replace(result, name=name, content=content)
        )
    if tuple(results) == message.content:
        return [message]
    return [replace(message, content=tuple(results)), Message.user(*attached)]


def _content(blocks: Iterable[Block], accepted: str, quirks: Quirks) -> tuple[Content, ...]:
    fitted: list[Content] = []
    for block in blocks:
        if isinstance(block, Text):
            fitted += [block] if block.text.strip() else []
        elif isinstance(block, Image | Audio | File):
            fitted.append(_media(block, accepted, quirks))
    return tuple(fitted)


def _media(block: Image | Audio | File, accepted: str, quirks: Quirks) -> Content:
    name = block.name if isinstance(block, File) else None
    url, data, stated = None if block.data else block.url, block.data, block.media_type
    if url and url.startswith("data:"):
        header, _, payload = url.removeprefix("data:").partition(",")
        url, stated = None, header or stated
        with suppress(ValueError):
            data = base64.b64decode(payload) if header.endswith(";base64") else unquote_to_bytes(payload)
    # Providers refuse content whose bytes contradict its stated type.
    seen = next((kind for kind, start in _SIGNATURES.items() if data and re.match(start, data)), None)
    guessed = mimetypes.guess_type(name or (url or "").partition("?")[0])[0]
    media_type = (seen or stated or guessed or _DEFAULT_TYPES[block.type]).partition(";")[0].strip().lower()
    family = media_type.partition("/")[0]
    fits = family != "image" or len(data or b"") <= quirks.max_image_bytes
    linkable = url and re.fullmatch(quirks.media_by_url, media_type) and re.fullmatch(quirks.media_urls, url)
    if re.fullmatch(accepted, media_type) and (linkable if url else data and fits):
        kind = Image if family == "image" else Audio if family == "audio" else File
        same = block if isinstance(block, kind) else kind()
        return replace(same, url=url, data=data or None, media_type=media_type)
    label = " ".join(filter(None, [name, f"({media_type})", url and f"at {url}"]))
    if data and _TEXTUAL.fullmatch(media_type):
        text = data.decode(errors="replace")
        cut = f"\n[Cut: only the first {_LONGEST_INLINED} characters are shown.]" * (len(text) > _LONGEST_INLINED)
        return Text(f"\n[File {label}]\n{text[:_LONGEST_INLINED]}{cut}\n")
    return Text(f"\n[The {block.type} {label} is left out: this model cannot take it.]\n")


def _with_ids(message: Message, renamed: dict[str, str]) -> Message:
    def rename(block: Block) -> Block:
        if isinstance(block, ToolCall):
            return replace(block, id=renamed.get(block.id, block.id))
        if isinstance(block, ToolResult):
            return replace(block, call_id=renamed.get(block.call_id, block.call_id))
        return block

    return replace(message, content=tuple(map(rename, message.content)))


def _in_order(messages: list[Message], quirks: Quirks) -> list[Message]:
    system = [message for message in messages if message.role == "system"] if quirks.one_system else []
    ordered = [Message.system("\n\n".join(message.text for message in system))] if len(system) > 1 else system
    last = ""
    for message in messages:
        if message.role == "system" and quirks.one_system:
            continue
        if message.role == "user" and last == "tool" and not quirks.user_after_tool:
            ordered.append(BRIDGE)
        elif message.role == "assistant" and not last and quirks.alternates:
            ordered.append(CONTINUE)
        ordered.append(message)
        last = last if message.role == "system" else message.role
    if not last or (quirks.alternates and last == "assistant" and ordered[-1].finish_reason != "pause"):
        ordered.append(CONTINUE)
    return ordered


def _joined(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role:
            joined[-1] = replace(message, content=(*joined[-1].content, *message.content))
        else:
            joined.append(message)
    return joined


def _without_stale_reasoning(
    messages: list[Message], tools: Sequence[ToolSpec], quirks: Quirks
) -> tuple[list[Message], str]:
    """The messages, and a digest of them and the tools. Reasoning stays only where it follows what it first did."""
    prefix, kept = hashlib.blake2b(b"".join(map(_tool_digest, tools)), digest_size=8), []
    for message in messages:
        if message.role == "assistant" and _origin(message, quirks).get("prefix") != prefix.hexdigest():
            message = _without_reasoning(message) or message
        prefix.update(_message_digest(message))
        kept.append(message)
    return kept, prefix.hexdigest()


@IdentityCache
def _without_reasoning(message: Message) -> Message | None:
    content = tuple(block for block in message.content if not isinstance(block, Reasoning))
    return replace(message, content=content) if len(content) < len(message.content) else None


@IdentityCache
def _message_digest(message: Message) -> bytes:
    bare = Message(message.role, message.content)
    return digest(MESSAGES.adapter.dump_python([bare], exclude_none=True), size=8)


@IdentityCache
def _tool_digest(tool: ToolSpec) -> bytes:
    return digest(tool.name, tool.description, repr(tool.parameters), size=8)
