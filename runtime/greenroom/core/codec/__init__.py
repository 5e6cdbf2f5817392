"""How values are stored."""

from greenroom.core.codec.codec import (
    MESSAGE,
    MESSAGES,
    PLAIN,
    SHOWN,
    TOOL_RESULT,
    Codec,
    Coder,
    IllTyped,
    InputCodec,
    OwnCodec,
    explain,
    json_text,
    pack,
    unpack,
)
from greenroom.core.codec.comparison import difference
from greenroom.core.codec.conversion import plain_data
from greenroom.core.codec.extensions import MAX_VALUE_BYTES, MAX_VALUE_DEPTH, json_form

__all__ = [
    "MAX_VALUE_BYTES",
    "MAX_VALUE_DEPTH",
    "MESSAGE",
    "MESSAGES",
    "PLAIN",
    "SHOWN",
    "TOOL_RESULT",
    "Codec",
    "Coder",
    "IllTyped",
    "InputCodec",
    "OwnCodec",
    "difference",
    "explain",
    "json_form",
    "json_text",
    "pack",
    "plain_data",
    "unpack",
]
