"""The parts of a request body that the OpenAI APIs write alike, and the settings that no request could carry."""

import base64
import json
import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic_core import from_json

from greenroom.schema.errors import DefinitionError, ModelError
from greenroom.schema.messages import Media, ToolCall

Argument = TypeVar("Argument")
Value = TypeVar("Value")


def cached_by_identity(function: Callable[[Argument], Value]) -> Callable[[Argument], Value]:
    """For immutable arguments that are unhashable, or as slow to hash as the function is to run."""
    entries: dict[int, tuple[Value, weakref.ref[Argument]]] = {}

    def lookup(argument: Argument) -> Value:
        key = id(argument)
        if (entry := entries.get(key)) is None:
            entry = entries[key] = function(argument), weakref.ref(argument, lambda _: entries.pop(key, None))
        return entry[0]

    return lookup


_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")
_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def request_body(options: Mapping[str, Any], field: bytes, history: Iterable[bytes], tools: Sequence[bytes]) -> bytes:
    """`history` goes under `field`. `options` are the other fields; one that is None is left out."""
    fields = {k: v for k, v in options.items() if v is not None and (tools or k not in _TOOL_OPTIONS)}
    body = [dump(fields)[:-1], b',"', field, b'":[', b",".join(history), b"]"]
    if tools:
        body += b',"tools":[', b",".join(tools), b"]"
    return b"".join([*body, b"}"])


def valid_arguments(call: ToolCall) -> str:
    """Servers check the history too, so a bad call, whose result says what was wrong, goes back valid."""
    try:
        return call.arguments if isinstance(from_json(call.arguments, allow_inf_nan=False), dict) else "{}"
    except (ValueError, TypeError):
        return "{}"


def valid_name(name: str) -> str:
    return _ILLEGAL_IN_NAME.sub("_", name)[:64] or "unnamed"


def media_url(media: Media, default_type: str) -> str:
    if media.url:
        return media.url
    if media.data is None:
        raise ModelError(f"Give the {type(media).__name__} block a url or data.")
    return f"data:{media.media_type or default_type};base64,{base64.b64encode(media.data).decode()}"


def dump(value: Any) -> bytes:
    try:
        return _to_json(value).encode(errors="replace")  # Servers refuse lone surrogates.
    except (TypeError, ValueError) as error:
        raise ModelError(f"The model's options, tools and messages must be JSON: {error}.") from None


def check_settings(model: str, max_tokens: int | None, options: Mapping[str, Any], reserved: Mapping[str, str]) -> None:
    """`reserved` says, for each field that the model writes itself, what to do instead."""
    if not isinstance(model, str) or not model.strip():
        raise DefinitionError(f"A model needs the name that its server knows it by, not {model!r}.")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise DefinitionError("max_tokens is a whole number, 1 or more, or None for the server's limit.")
    for name, instead in reserved.items():
        if name in options:
            raise DefinitionError(f"options cannot set {name!r}. {instead}")
    try:
        dump(options)
    except ModelError as error:
        raise DefinitionError(str(error)) from None
