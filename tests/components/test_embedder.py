import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from greenroom import ModelError, OpenAIEmbedder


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
