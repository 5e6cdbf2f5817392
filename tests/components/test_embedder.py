import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from greenroom import ModelError, OpenAIEmbedder, RateLimit
from greenroom.testing import ScriptedServer


async def test_batches_are_retried_and_come_back_in_order():
    batches = []

    async def answer(request):
        batches.append(texts := (await request.json())["input"])
        if len(batches) == 2:
            return web.Response(status=429, headers={"retry-after": "0"})
        rows = [{"index": at, "embedding": [int(text)]} for at, text in enumerate(texts)]
        return web.json_response({"data": rows[::-1]})

    async with RawTestServer(answer) as server:
        embedder = OpenAIEmbedder("any", base_url=str(server.make_url("/v1")), batch_size=2)
        assert await embedder.invoke(["1", "2", "3"]) == [[1], [2], [3]]
    assert batches == [["1", "2"], ["3"], ["3"]]


@pytest.mark.parametrize(
    ("status", "body", "complaint"),
    [
        (200, "<html>", "other than embeddings"),
        (200, '{"data": [{"embedding": [1]}]}', "did not give 2 vectors"),
        (401, '{"error": {"message": "Bad key sk-made-up-key"}}', r"Bad key \*\*\*"),
    ],
)
async def test_a_bad_answer_is_an_error(status, body, complaint):
    async def answer(_):
        return web.Response(status=status, text=body)

    async with RawTestServer(answer) as server:
        embedder = OpenAIEmbedder("any", base_url=str(server.make_url("/v1")), api_key="sk-made-up-key")
        with pytest.raises(ModelError, match=complaint):
            await embedder.invoke(["a", "b"])


async def test_a_rate_limit_holds_and_throttling_spends_no_retries():
    busy, seen = 0, []

    async def answer(_):
        nonlocal busy
        seen.append(busy := busy + 1)
        await asyncio.sleep(0.005)
        busy -= 1
        if len(seen) <= 12:
            return web.Response(status=429, headers={"retry-after": "0"})
        return web.json_response({"data": [{"embedding": [1]}]})

    async with RawTestServer(answer) as server:
        url = str(server.make_url("/v1"))
        embedder = OpenAIEmbedder("any", base_url=url, max_retries=1, rate_limit=RateLimit(concurrent=1))
        assert await asyncio.gather(*(embedder.invoke(["a"]) for _ in range(4))) == [[[1]]] * 4
    assert max(seen) == 1


async def test_a_batch_moves_on_from_an_endpoint_that_is_down():
    with ScriptedServer() as up:
        with ScriptedServer() as down:
            pass
        embedder = OpenAIEmbedder("any", base_url=[down.url, up.url], batch_size=1, max_retries=0)
        assert len(await embedder.invoke(list("abcdefghijkl"))) == 12
