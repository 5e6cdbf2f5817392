"""Cut streams, silence, retries and connections."""

import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from greenroom import OpenAIChat
from greenroom.schema.errors import ModelError, ModelUnavailable
from greenroom.schema.messages import Message, Reasoning, join_chunks
from greenroom.testing import Attempts, Drop, HttpError, KeepAlive, Raw, ScriptedServer, Truncate, Wait, call

HI = [Message.user("hi")]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def test_text_arrives_before_a_gap_and_the_call_after_it():
    gate = threading.Event()
    chunks = []
    with ScriptedServer([Reasoning("Let me see."), "Looking", Wait(gate), call("f", n=1)]) as server:
        async for chunk in OpenAIChat("m", base_url=server.url).stream(HI):
            chunks.append(chunk)
            if chunk.text == "Looking":
                gate.set()
    assert [block.type for block in join_chunks(chunks).content] == ["reasoning", "text", "tool_call"]


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_many_replies_that_trickle_in_at_once_are_each_whole(hangs_up):
    words, all_open = [f"w{number} " for number in range(20)], asyncio.Barrier(40)

    async def reply(request):
        await (response := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(request)
        await all_open.wait()
        for word in words:
            await response.write(b'data: {"choices": [{"delta": {"content": "%b"}}]}\n\n' % word.encode())
            await asyncio.sleep(0)
        await response.write(b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n')
        if hangs_up:
            request.transport.close()
        return response

    async with RawTestServer(reply) as server:
        model = OpenAIChat("m", base_url=str(server.make_url("")), max_retries=0)
        replies = await asyncio.gather(*(model.generate(HI) for _ in range(all_open.parties)))
    assert {reply.text for reply in replies} == {"".join(words)}


async def test_a_dropped_attempt_is_voided_and_counted():
    heard, chunks = threading.Event(), []
    with ScriptedServer(Attempts(["one two three four five", Wait(heard), Drop()], "other words")) as server:
        async for chunk in OpenAIChat("m", base_url=server.url).stream(HI):
            chunks.append(chunk)
            if chunk.parts:
                heard.set()
    reply = join_chunks(chunks)
    assert sum(chunk.restart for chunk in chunks) == 1
    assert (reply.text, reply.usage.model_calls) == ("other words", 2)


async def test_a_stream_with_no_ending_is_truncated_unless_the_provider_is_known_for_it():
    with ScriptedServer(["half", Truncate()]) as server:
        with pytest.raises(ModelError, match=r"truncated.*accept_unterminated"):
            await OpenAIChat("m", base_url=server.url, max_retries=0).generate(HI)
        assert (await OpenAIChat("m", base_url=server.url, accept_unterminated=True).generate(HI)).text == "half"


@pytest.mark.parametrize("cut", [Drop(), Raw(b'data: {"choices": [{"del')])
async def test_the_override_does_not_excuse_a_stream_that_is_plainly_cut(cut):
    with ScriptedServer(["half", cut]) as server, pytest.raises(ModelError, match="truncated"):
        await OpenAIChat("m", base_url=server.url, max_retries=0, accept_unterminated=True).generate(HI)


async def test_keep_alives_do_not_hold_off_the_idle_timeout():
    with ScriptedServer(Attempts(KeepAlive(), "awake")) as server:
        reply = await OpenAIChat("m", base_url=server.url, idle_timeout=0.3).generate(HI)
        await until(lambda: server.open_streams == 0)
    assert (reply.text, reply.usage.model_calls) == ("awake", 2)


async def test_retries_wait_as_long_as_the_server_asks(monkeypatch):
    waits, sleep, loop = [], asyncio.sleep, asyncio.get_running_loop()

    async def note_and_skip(seconds):
        if asyncio.get_running_loop() is loop:
            waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note_and_skip)
    past = "Wed, 21 Oct 2015 07:28:00 GMT"
    with ScriptedServer(Attempts(HttpError(503, retry_after=40), HttpError(503, retry_after=past), "ok")) as server:
        reply = await OpenAIChat("m", base_url=server.url).generate(HI)
    assert (reply.text, reply.usage.model_calls) == ("ok", 1)
    assert 40 <= waits[0] == sum(waits) <= 50


@pytest.mark.parametrize(
    ("fault", "requests"),
    [(HttpError(400), 1), (HttpError(429, retry_after=3600), 1), (HttpError(500, retry_after=0), 3)],
)
async def test_retries_are_bounded(fault, requests):
    with ScriptedServer(fault) as server, pytest.raises(ModelError, match="Scripted failure") as caught:
        await OpenAIChat("m", base_url=server.url, max_retries=2).generate(HI)
    assert (type(caught.value), len(server.requests)) == (ModelError, requests)


async def test_closing_or_cancelling_the_stream_closes_the_connection():
    with ScriptedServer(["first", KeepAlive()]) as server:
        model = OpenAIChat("m", base_url=server.url)
        async with aclosing(model.stream(HI)) as chunks:
            await anext(chunks)
            assert server.open_streams == 1
        await until(lambda: server.open_streams == 0)

        task = asyncio.create_task(model.generate(HI))
        await until(lambda: server.open_streams == 1)
        task.cancel()
        await until(lambda: server.open_streams == 0)
        assert len(server.requests) == 2


async def test_calls_beyond_a_default_pool_size_all_stream_at_once():
    gate = threading.Event()
    with ScriptedServer([Wait(gate), "ok"]) as server:
        replies = asyncio.gather(*(OpenAIChat("m", base_url=server.url).generate(HI) for _ in range(120)))
        await until(lambda: server.open_streams == 120)
        gate.set()
        assert {reply.text for reply in await replies} == {"ok"}


async def test_copies_share_a_connection_even_to_a_server_that_does_not_stream():
    peers = set()

    async def whole(request):
        peers.add(request.transport.get_extra_info("peername"))
        return web.json_response({"choices": [{"message": {"content": "whole"}}]})

    async with RawTestServer(whole) as server:
        model = OpenAIChat("m", base_url=str(server.make_url("/v1")))
        assert [(await copy.generate(HI)).text for copy in (model, model.bind_tools([]))] == ["whole"] * 2
    assert len(peers) == 1


async def test_a_web_page_is_a_wrong_url():
    async def page(request):
        return web.Response(text="<html></html>", content_type="text/html")

    async with RawTestServer(page) as server:
        with pytest.raises(ModelUnavailable, match="base_url"):
            await OpenAIChat("m", base_url=str(server.make_url("/")), accept_unterminated=True).generate(HI)


PROGRAM = """
import asyncio, sys
from greenroom import OpenAIChat
from greenroom.schema.messages import Message

model = OpenAIChat("m", base_url=sys.argv[1])
assert "openai" not in sys.modules
for _ in range(2):
    print(asyncio.run(model.generate([Message.user("hi")])).text)
"""


def test_openai_loads_late_and_each_loop_closes_its_client_quietly():
    with ScriptedServer("ok") as server:
        command = [sys.executable, "-W", "always::ResourceWarning", "-c", PROGRAM, server.url]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("ok\nok\n", "")
