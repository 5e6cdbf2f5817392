"""Which server is called with which secrets, and what a wrong setting says."""

import asyncio
import logging
import os
import pickle
import traceback

import pytest

from greenroom import Agent, DefinitionError, OpenAIChat, OpenAIResponses, RateLimit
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
        ("ok", "", "two\nlines", "stray characters"),
        ("ok", "/extra", KEY, "ends in /v1"),
        (HttpError(404, "The model `m` does not exist"), "", KEY, "model's name"),
    ],
)
async def test_a_wrong_setting_names_its_mend(reply, path, key, mend):
    with ScriptedServer(reply, api_key=KEY) as server, pytest.raises(ModelUnavailable, match=mend):
        await OpenAIChat("m", base_url=server.url + path, api_key=key).generate(HI)
    assert len(server.requests) <= 1


async def test_a_stopped_server_and_a_url_with_no_scheme_name_their_mends():
    with ScriptedServer() as server:
        pass
    for url, mend in (server.url, "server is running"), (server.url.removeprefix("http://"), "http://"):
        with pytest.raises(ModelUnavailable, match=mend):
            await OpenAIChat("m", base_url=url, max_retries=0).generate(HI)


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
