"""Which server is called with which secrets, and what a wrong setting says."""

import asyncio
import base64
import logging
import os
import pickle
import traceback

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from greenroom import Agent, DefinitionError, OpenAIChat, OpenAIEmbedder, OpenAIResponses, RateLimit
from greenroom.components.models.transport import balancing
from greenroom.schema.errors import ModelUnavailable
from greenroom.schema.messages import Message
from greenroom.testing import HttpError, ScriptedServer

HI = [Message.user("hi")]
KEY = "sk-not-a-real-key"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    def replace(**variables):
        for name in [name for name in os.environ if name.startswith("OPENAI_")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(f"OPENAI_{name}", value)

    replace()
    return replace


async def test_the_constructing_environment_travels_and_the_calling_one_fills_in(environment):
    with ScriptedServer("ok", api_key=KEY) as server:
        unset = OpenAIChat("m")
        environment(BASE_URL=server.url, API_KEY=KEY, ORG_ID="org")
        shipped = pickle.dumps(OpenAIChat("m"))
        await unset.generate(HI)
        environment(BASE_URL=f"{server.url}/elsewhere", API_KEY="another")
        await pickle.loads(shipped).generate(HI)
    assert [request.headers["openai-organization"] for request in server.requests] == ["org", "org"]


async def test_the_environments_secrets_go_only_to_its_own_server(environment):
    with ScriptedServer("ok") as own, ScriptedServer("ok") as other:
        environment(BASE_URL=own.url, API_KEY=KEY, ORG_ID=KEY, ADMIN_KEY=KEY, CUSTOM_HEADERS=f"X-Team: {KEY}")
        for server in own, other:
            await OpenAIChat("m", base_url=server.url).generate(HI)
    assert own.requests[0].headers["x-team"] == KEY
    assert KEY not in str(other.requests[0].headers)


async def test_an_authorization_header_is_not_replaced_by_the_environments_key(environment):
    with ScriptedServer("ok", api_key="own") as server:
        environment(BASE_URL=server.url, API_KEY=KEY)
        assert (await OpenAIChat("m", headers={"Authorization": "Bearer own"}).generate(HI)).text == "ok"


async def test_the_environments_proxy_is_used_and_an_https_key_is_not_shown_to_it(monkeypatch):
    seen = []

    async def proxy(request):
        seen.append((request.method, request.headers.get("authorization")))
        return web.Response(status=403)

    async with RawTestServer(proxy) as server:
        monkeypatch.setenv("https_proxy", str(server.make_url("")))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(ModelUnavailable):
            await OpenAIChat("m", base_url=f"https://127.0.0.1:{server.port}", api_key=KEY, max_retries=0).generate(HI)
    assert seen == [("CONNECT", None)]


async def test_the_key_is_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    with ScriptedServer(HttpError(401, f"Wrong key:\n{KEY}")) as server:
        model = OpenAIChat("m", base_url=server.url, api_key=KEY)
        with pytest.raises(ModelUnavailable, match="OPENAI_API_KEY") as caught:
            await model.generate(HI)
    assert "\n" not in str(caught.value)
    assert KEY not in f"{model!r} {vars(model)} {traceback.format_exception(caught.value)} {caplog.text}"


@pytest.mark.parametrize(
    ("reply", "path", "key", "mend"),
    [
        ("ok", "", None, "No key was sent"),
        ("ok", "", "wrong", "Check api_key"),
        ("ok", "/extra", KEY, "ends in /v1"),
        (HttpError(404, "The model `m` does not exist"), "", KEY, "model's name"),
    ],
)
async def test_a_wrong_setting_names_its_mend(reply, path, key, mend):
    with ScriptedServer(reply, api_key=KEY) as server, pytest.raises(ModelUnavailable, match=mend):
        await OpenAIChat("m", base_url=server.url + path, api_key=key).generate(HI)
    assert len(server.requests) <= 1


async def test_a_stopped_server_names_its_mend():
    with ScriptedServer() as server:
        pass
    with pytest.raises(ModelUnavailable, match="server is running"):
        await OpenAIChat("m", base_url=server.url, max_retries=0).generate(HI)


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, OpenAIEmbedder])
@pytest.mark.parametrize(
    ("settings", "mend"),
    [
        ({"base_url": "localhost/v1"}, "http://"),
        ({"base_url": f"http://me:{KEY}/x@localhost/v1"}, "http://"),
        ({"base_url": "http://localhost:99999/v1"}, "http://"),
        ({"base_url": "", "api_key": KEY}, "blank"),
        ({"base_url": "http://me:word@localhost/v1", "api_key": KEY}, "only one"),
        ({"api_key": f"{KEY}\nmore"}, "stray characters"),
        ({"api_key": KEY.encode()}, "must be text"),
        ({"headers": {"x-team": None}}, "must be text"),
        ({"headers": {"x team": KEY}}, "stray characters"),
        ({"options": {"seed": {1}}}, "JSON"),
        ({"model": None}, "name"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_once(kind, settings, mend):
    with pytest.raises(DefinitionError, match=mend) as caught:
        kind(**{"model": "m"} | settings)
    assert KEY not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("settings", [{"max_tokens": 0}, {"echo_reasoning": False}, {"options": {"tools": []}}])
def test_a_bad_chat_setting_is_refused_by_name(settings):
    with pytest.raises(DefinitionError, match=next(iter(settings))):
        OpenAIChat("m", **settings)


async def test_a_key_in_the_query_is_sent_but_not_logged(caplog):
    async def answer(request):
        return web.json_response({"choices": [{"message": {"content": request.query["key"]}}]})

    for logger in "httpx2", "openai":
        caplog.set_level(logging.DEBUG, logger)
    async with RawTestServer(answer) as server:
        assert (await OpenAIChat("m", base_url=f"{server.make_url('/v1')}?key={KEY}").generate(HI)).text == KEY
    assert caplog.text and KEY not in caplog.text


async def test_a_password_in_the_url_is_sent_but_not_shown(caplog):
    caplog.set_level(logging.INFO, "httpx2")
    token = base64.b64encode(f"me:{KEY}@".encode()).decode()
    refusal = HttpError(401, f"Neither {KEY}@ nor {token}")
    with ScriptedServer(refusal) as server, pytest.raises(ModelUnavailable) as caught:
        await OpenAIChat("m", base_url=server.url.replace("//", f"//me:{KEY}%40@")).generate(HI)
    assert server.requests[0].headers["authorization"] == f"Basic {token}"
    assert not any(secret in f"{caught.value} {caplog.text}" for secret in (KEY, token))


async def test_a_cookie_set_for_one_key_does_not_travel_with_another():
    cookies = []

    async def answer(request):
        cookies.append(request.headers.get("cookie"))
        return web.json_response({"choices": [{"message": {"content": "ok"}}]}, headers={"set-cookie": "account=a"})

    async with RawTestServer(answer) as server:
        for key in "ab":
            # No cookie is kept for a bare address.
            await OpenAIChat("m", base_url=f"http://localhost:{server.port}/v1", api_key=key).generate(HI)
    assert cookies == [None, None]


async def test_a_redirect_is_not_followed():
    async def move(_):
        return web.Response(status=307, headers={"location": f"{other.url}/chat/completions"})

    with ScriptedServer("ok") as other:
        async with RawTestServer(move) as server:
            with pytest.raises(ModelUnavailable, match="307"):
                await OpenAIChat("m", base_url=str(server.make_url("/v1")), api_key=KEY).generate(HI)
    assert not other.requests


async def test_a_servers_complaint_is_plain_text():
    with ScriptedServer(HttpError(401, "a\x1b[2Jb\ud83d")) as server, pytest.raises(ModelUnavailable) as caught:
        await OpenAIChat("m", base_url=server.url).generate(HI)
    assert str(caught.value).isprintable()


def prompts(server):
    return {request.messages[0].text for request in server.requests}


@pytest.mark.parametrize("host", ["local"], indirect=True)
async def test_sessions_spread_over_endpoints_and_stay_on_theirs_under_a_new_runner(runner_for):
    with ScriptedServer("1", "2") as a, ScriptedServer("1", "2") as b:
        for urls in [a.url, b.url], [b.url, a.url]:
            async with runner_for(Agent("a", OpenAIChat("m", base_url=urls))) as runner:
                await asyncio.gather(*(runner.run(f"hi {n}", session=f"s{n}") for n in range(60)))
    assert not prompts(a) & prompts(b)
    assert len(a.requests) + len(b.requests) == 120
    assert min(len(prompts(a)), len(prompts(b))) >= 10


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
async def test_when_every_endpoint_is_down_each_is_tried_and_no_key_is_shown(kind):
    with ScriptedServer() as a, ScriptedServer() as b:
        pass
    model = kind("m", base_url=[f"{a.url}?key={KEY}", b.url], max_retries=0, rate_limit=RateLimit(concurrent=1))
    with pytest.raises(ModelUnavailable, match="after 2 attempts") as caught:
        await model.generate(HI)
    assert KEY not in f"{model!r} {traceback.format_exception(caught.value)}"


async def test_only_a_dead_endpoints_conversations_move_and_they_come_back(monkeypatch):
    now, down = 0, False
    monkeypatch.setattr(balancing, "monotonic", lambda: now)
    monkeypatch.setattr(balancing, "_avoided", {})
    with (
        ScriptedServer(lambda _: HttpError(503) if down else "a") as a,
        ScriptedServer("b") as b,
        ScriptedServer("c") as c,
    ):
        model = OpenAIChat("m", base_url=[a.url, b.url, c.url], max_retries=0)

        async def homes():
            return [(await model.generate([Message.user(str(n))])).text for n in range(45)]

        before, down = await homes(), True
        during = await homes()
        assert len(a.requests) == before.count("a") + 1
        assert all(new == old or old == "a" for old, new in zip(before, during, strict=True))
        now, down = balancing.AVOID_SECONDS, False
        assert await homes() == before


@pytest.mark.parametrize("urls", [[], ["http://127.0.0.1/v1", " "], [None], 5])
def test_a_bad_list_of_urls_is_refused(urls):
    with pytest.raises(DefinitionError, match="list of one or more"):
        OpenAIChat("m", base_url=urls)
