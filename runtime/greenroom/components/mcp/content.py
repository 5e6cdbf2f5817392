"""A server's result as a model reads it."""

import json
from base64 import b64decode
from typing import Any

from mcp import types

from greenroom.schema.messages import Audio, Content, File, Image, Text


def content_of(result: types.CallToolResult) -> list[Content]:
    parts, blocks = list(map(_block, result.content)), list[Content]()
    data = result.structured_content
    if data is not None and not _repeats(data, [part.text for part in parts if isinstance(part, Text)]):
        parts.append(Text(json.dumps(data, ensure_ascii=False)))
    for block in parts:
        # A result's texts are read with nothing between them.
        if isinstance(block, Text) and blocks and isinstance(before := blocks[-1], Text):
            blocks[-1] = Text(f"{before.text}\n{block.text}")
        else:
            blocks.append(block)
    return blocks or [Text("")]


def _repeats(data: Any, texts: list[str]) -> bool:
    """Whether the texts already say all of it. Servers wrap what is not an object, and give a list a text an item."""
    value = data["result"] if isinstance(data, dict) and data.keys() == {"result"} else data
    if any(_says(text, data) or _says(text, value) for text in texts):
        return True
    return isinstance(value, list) and 0 < len(value) == len(texts) and all(map(_says, texts, value))


def _says(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def _block(block: types.ContentBlock) -> Content:
    match block:
        case types.TextContent():
            return Text(block.text)
        case types.ImageContent():
            return _media(Image, block.data, block.mime_type)
        case types.AudioContent():
            return _media(Audio, block.data, block.mime_type)
        case types.ResourceLink():
            return Text(f"Resource {block.name}: {block.uri} {block.description or ''}".rstrip())
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return Text(f"Resource {resource.uri}:\n{resource.text}")
    media_type = resource.mime_type or "application/octet-stream"
    return _media(Image if media_type.startswith("image/") else File, resource.blob, media_type)


def _media(kind: type[Image | Audio | File], data: str, media_type: str) -> Content:
    try:
        return kind(data=b64decode(data), media_type=media_type)
    except ValueError:
        # The call itself succeeded, and an error would invite the model to repeat it.
        return Text(f"[The server sent {media_type} data that is not valid base64.]")
