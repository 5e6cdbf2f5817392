"""A server's result as a model reads it."""

import json
from base64 import b64decode

from mcp import types

from greenroom.schema.messages import Audio, Content, File, Image, Text


def content_of(result: types.CallToolResult) -> list[Content]:
    blocks: list[Content] = []
    for block in map(_block, result.content):
        # A result's texts are read with nothing between them.
        if isinstance(block, Text) and blocks and isinstance(before := blocks[-1], Text):
            blocks[-1] = Text(f"{before.text}\n{block.text}")
        else:
            blocks.append(block)
    if result.structured_content is not None and not any(isinstance(block, Text) for block in blocks):
        blocks.append(Text(json.dumps(result.structured_content, ensure_ascii=False)))
    return blocks or [Text("")]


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
