"""Which server is called with which secrets, and what a wrong setting says."""

import logging
import os
import pickle
import traceback

import pytest

from greenroom.components.models import OpenAIChat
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
