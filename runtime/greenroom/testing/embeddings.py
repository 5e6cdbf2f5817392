"""Stand-in embeddings, in which texts are near when they share words."""

import re
from zlib import crc32

from aiohttp import web

_DIMENSIONS = 1024


async def answer_embeddings(api_key: str | None, request: web.Request) -> web.Response:
    if api_key and request.headers.get("authorization") != f"Bearer {api_key}":
        return web.json_response({"error": {"message": "Incorrect API key provided."}}, status=401)
    given = (await request.json())["input"]
    texts = [given] if isinstance(given, str) else given
    return web.json_response({"data": [{"index": at, "embedding": _vector(text)} for at, text in enumerate(texts)]})


def _vector(text: str) -> list[int]:
    vector = [0] * _DIMENSIONS
    for word in re.findall(r"\w+", text.lower()) or [text]:
        vector[crc32(word.encode()) % _DIMENSIONS] = 1
    return vector
