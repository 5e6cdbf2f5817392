"""GeminiChat, through the real SDK, against the scripted server and recorded streams.

The files recordings/gemini-*.sse are Gemini's replies from pydantic-ai's test cassettes, under recordings/LICENSE.
"""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import aclosing
from itertools import pairwise
from pathlib import Path

import aiohttp
import pytest
from google import genai
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError
from google.genai.types import FinishReason
from pydantic import BaseModel, Field

from greenroom import (
    Agent,
    ContextOverflow,
    DefinitionError,
    File,
    GeminiChat,
    Image,
    Message,
    ModelError,
    ModelUnavailable,
    ProviderBlock,
    Reasoning,
    Runner,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
)
from greenroom.testing import Attempts, Drop, Finish, HttpError, KeepAlive, Raw, ScriptedServer, Truncate, call

HI = Message.user("hi")
NEW, OLD = "gemini-3-pro-preview", "gemini-2.5-flash"
KEY = "made-up-gemini-key"
SKIP = "skip_thought_signature_validator"
PNG = Image(data=b"\x89PNG\xfb\xff", media_type="image/png")
RECORDINGS = Path(__file__).parent / "recordings"


def gemini(server, name=NEW, **settings):
    return GeminiChat(name, base_url=server.url, api_key=KEY, **settings)


async def generate(script, **settings):
    with ScriptedServer(script) as server:
        return await gemini(server, **settings).generate([HI])


def event(**fields):
    return Raw(f"data: {json.dumps(fields)}\r\n\r\n".encode())


def parts(*given, **candidate):
    return event(candidates=[{"content": {"role": "model", "parts": given}, **candidate}])


def recording(name):
    return Raw((RECORDINGS / f"gemini-{name}.sse").read_bytes())


def results(reply, *content):
    return Message.tool(*(ToolResult(made.id, made.name, content or (Text(made.name),)) for made in reply.tool_calls))


async def sent_back(script):
    """The reply, and the turns of the next request, whether or not the server knows their signatures."""
    with ScriptedServer(script, "Done.") as server:
        reply = await gemini(server).generate([HI])
        after = results(reply) if reply.tool_calls else HI
        await asyncio.gather(gemini(server).generate([HI, reply, after]), return_exceptions=True)
    return reply, server.requests[1].body["contents"][1:]


def lookup(order_id: str) -> str:
    """Find an order."""
    return f"{order_id} has shipped."


async def test_a_recorded_call_gets_an_id_and_goes_back_with_its_signature():
    raw = recording("signed-call")
    reply, (turn, answer) = await sent_back(raw)
    [made] = reply.content
    assert (made.name, made.arguments, reply.finish_reason) == ("get_country", "{}", "tool_calls")
    assert made.id
    signature = re.search(r'"thoughtSignature": "(.*?)"', raw.data.decode())[1]
    assert turn["parts"] == [{"functionCall": {"name": "get_country", "args": {}}, "thoughtSignature": signature}]
    assert answer["parts"] == [{"functionResponse": {"name": "get_country", "response": {"output": "get_country"}}}]
    assert (reply.usage.output_tokens, reply.usage.reasoning_tokens, reply.usage.tokens) == (212, 202, 241)


async def test_recorded_text_is_one_block_and_the_last_count_stands():
    reply = await generate(recording("after-call"))
    assert (reply.content, reply.usage.tokens) == ((Text("The capital of Mexico is Mexico City."),), 265)


async def test_a_recorded_server_tool_keeps_its_code_its_sources_and_its_tokens():
    reply, (turn, _) = await sent_back(recording("file-search"))
    assert [block.type for block in reply.content] == ["provider", "text"]
    assert "file_search.query" in turn["parts"][0]["executableCode"]["code"]
    [source] = reply.provider["gemini"]["groundingMetadata"]["groundingChunks"]
    assert source["retrievedContext"]["text"].startswith("Paris is the capital")
    assert (reply.usage.input_tokens, reply.usage.tokens) == (785, 1564)


async def test_every_signature_goes_back_on_its_own_part_even_an_empty_one():
    given = [
        {"text": "Hmm.", "thought": True},
        {"text": "", "thought": True, "thoughtSignature": "+/8B"},
        {"text": "One", "thoughtSignature": "+/8C"},
        {"text": " two", "thoughtSignature": "+/8D"},
        {"text": " three"},
        {"inlineData": {"mimeType": "image/png", "data": "+/8A"}, "thoughtSignature": "+/8E"},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "3"}, "thoughtSignature": "+/8F"},
        {"text": "", "thoughtSignature": "+/8G"},
    ]
    reply, (turn, _) = await sent_back([*map(parts, given), parts({"text": ""}, finishReason="STOP")])
    assert (reply.text, turn["parts"]) == ("One two three", given)


async def test_results_follow_the_order_of_the_calls_and_carry_only_ids_that_gemini_gave():
    calls = [{"functionCall": {"name": "a", "id": "g1", "args": {"x": None}}}, {"functionCall": {"name": "b"}}]
    with ScriptedServer(parts(*calls, finishReason="STOP"), "Done.") as server:
        reply = await gemini(server).generate([HI])
        first, second = reply.tool_calls
        answers = Message.tool(ToolResult.error(second, "No."), ToolResult(first.id, "a", (Text("Yes."),)))
        await gemini(server).generate([HI, reply, answers])
    assert json.loads(first.arguments) == {"x": None}
    assert [part["functionResponse"] for part in server.requests[1].body["contents"][2]["parts"]] == [
        {"name": "a", "id": "g1", "response": {"output": "Yes."}},
        {"name": "b", "response": {"error": "No."}},
    ]


@pytest.mark.parametrize(("first", "second", "signatures"), [(OLD, NEW, [SKIP, None]), (NEW, OLD, [None, None])])
async def test_one_models_signatures_do_not_go_to_another(first, second, signatures):
    with ScriptedServer([Reasoning("Hmm."), call("a"), call("b")], "Done.") as server:
        reply = await gemini(server, first).generate([HI])
        await gemini(server, second).generate([HI, reply, results(reply)])
    assert [part.get("thoughtSignature") for part in server.requests[1].body["contents"][1]["parts"]] == signatures


async def test_a_model_string_runs_a_tool_loop_whose_requests_only_grow(monkeypatch, tmp_path):
    steps = [
        [Reasoning("Next one."), call("lookup", order_id=f"A-{n}"), call("lookup", order_id="B")] for n in range(4)
    ]
    with ScriptedServer(*steps, "All shipped.", "Bye.", api_key=KEY) as server:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
        monkeypatch.setenv("GEMINI_API_KEY", KEY)
        clerk = Agent("clerk", f"gemini:{NEW}", instruction="Be brief.", tools=[lookup])
        for prompt, answer in ("Where?", "All shipped."), ("Thanks.", "Bye."):
            async with Runner(clerk, host="local", store=tmp_path / "runs.db") as runner:
                assert (await runner.run(prompt, session="s")).output == answer
    bodies = [request.body for request in server.requests]
    assert len(bodies) == 6
    assert SKIP not in json.dumps(bodies)
    assert bodies[0]["systemInstruction"] == {"parts": [{"text": "Be brief."}]}
    for earlier, later in pairwise(bodies):
        assert json.dumps(later | {"contents": later["contents"][: len(earlier["contents"])]}) == json.dumps(earlier)


@pytest.mark.parametrize("arguments", ['{"a": 1e999}', '{"a": NaN}', '{"a": "\ud83d"}', "[]"])
async def test_another_models_call_is_accepted_whatever_its_arguments(arguments):
    reply = Message.assistant(ToolCall("odd id\n", "1 é", arguments))
    with ScriptedServer("unused", "Done.") as server:
        assert (await gemini(server).generate([HI, reply, results(reply)])).text == "Done."


async def test_a_tool_whose_name_starts_with_a_digit_is_renamed_only_on_the_wire():
    with ScriptedServer(call("_2fa"), "Done.") as server:
        model = gemini(server).bind_tools([ToolSpec("2fa", "Sends a code.", {"type": "object"})])
        reply = await model.generate([HI])
        assert (await model.generate([HI, reply, results(reply)])).text == "Done."
    assert reply.tool_calls[0].name == "2fa"


@pytest.mark.parametrize(("name", "last_role"), [(NEW, "tool"), (OLD, "user")])
async def test_images_and_pdfs_reach_the_model_from_a_user_and_from_a_tool(name, last_role):
    pdf = File(url="https://example.com/a.pdf", media_type="application/pdf")
    reply = Message.assistant(ToolCall("c", "shot", "{}"))
    with ScriptedServer("unused", "Seen.") as server:
        await gemini(server, name).generate([Message.user("See", PNG, pdf), reply, results(reply, Text("Here."), PNG)])
    first, *_, last = server.requests[0].messages
    assert (first.content, last.role) == ((Text("See"), PNG, pdf), last_role)
    assert (last.tool_results[0] if last.tool_results else last).content[-1] == PNG


async def test_settings_reach_the_body_and_server_tools_work_beside_functions():
    options = {"generationConfig": {"temperature": 0}, "safetySettings": [], "aNewField": 1}
    code = ProviderBlock("executableCode", {"language": "PYTHON", "code": "1"})
    with ScriptedServer([code, "One."]) as server:
        model = gemini(server, thinking="low", max_tokens=9, hosted_tools=[{"codeExecution": {}}], options=options)
        reply = await model.bind_tools([ToolSpec("f", "Does.", {"type": "object"})]).generate([HI])
        await gemini(server, OLD, thinking=0).generate([HI])
    new, old = (request.body for request in server.requests)
    thinking = {"thinkingLevel": "LOW", "includeThoughts": True}
    assert new["generationConfig"] == {"maxOutputTokens": 9, "thinkingConfig": thinking, "temperature": 0}
    assert (new["tools"][0], new["aNewField"], reply.content[0].kind) == ({"codeExecution": {}}, 1, "executableCode")
    assert old["generationConfig"] == {"thinkingConfig": {"thinkingBudget": 0, "includeThoughts": False}}


class Order(BaseModel):
    id: str


class Coded(BaseModel):
    id: str = Field(pattern="^A")


class Part(BaseModel):
    parts: list["Part"]


class Tree(BaseModel):
    id: str
    top: Part | None = None


@pytest.mark.parametrize(
    ("name", "tools", "output", "native"),
    [
        (NEW, [lookup], Order, True),
        (OLD, [], Order, True),
        (OLD, [lookup], Order, False),
        (NEW, [], Coded, False),
        (NEW, [], Tree, False),
    ],
)
async def test_typed_output_is_native_where_the_model_can_enforce_it(name, tools, output, native, tmp_path):
    with ScriptedServer('{"id": "A-1"}' if native else call("final_answer", id="A-1")) as server:
        clerk = Agent("clerk", gemini(server, name), tools=tools, output_type=output)
        async with Runner(clerk, host="local", store=tmp_path / "runs.db") as runner:
            assert (await runner.run("Which?")).output == output(id="A-1")
    [request] = server.requests
    assert ("responseJsonSchema" in request.body["generationConfig"]) is native
    assert ("final_answer" in request.tool_names) is not native


async def test_usage_counts_thoughts_and_cached_tokens():
    usage = Usage(input_tokens=100, output_tokens=30, cached_tokens=80, reasoning_tokens=20, model_calls=1)
    got = (await generate(Message("assistant", (Text("Hi."),), usage=usage))).usage
    assert (got.input_tokens, got.output_tokens, got.cached_tokens, got.reasoning_tokens) == (100, 30, 80, 20)


@pytest.mark.filterwarnings("ignore:NEWER_REASON is not a valid")
@pytest.mark.parametrize("reason", sorted({reason.value for reason in FinishReason} - {"STOP"} | {"NEWER_REASON"}))
async def test_no_finish_reason_but_stop_completes_a_run(reason, tmp_path):
    with ScriptedServer(["Half", Finish(reason)]) as server:
        clerk = Agent("clerk", gemini(server, max_retries=0))
        async with Runner(clerk, host="local", store=tmp_path / "runs.db") as runner:
            assert (await runner.run("Go")).status == "failed"


@pytest.mark.parametrize(
    "fault",
    [
        ["Half", Finish("MALFORMED_FUNCTION_CALL")],
        ToolCall("", "f", "{broken"),
        Finish("STOP"),
        ["Half", Truncate()],
        ["Half", Drop()],
        ["Half", HttpError(503)],
        HttpError(429, retry_after=0),
        Raw(b"data: {broken\n\n"),
        event(candidates=7),
    ],
)
async def test_the_model_is_asked_again_where_that_can_help(fault):
    assert (await generate(Attempts(fault, "Whole."))).text == "Whole."


async def test_a_reply_that_is_to_be_continued_is_read_to_its_end():
    first = parts({"text": "One"}, finishReason="CONTINUATION", continuationToken="AAAA")
    with ScriptedServer(Attempts(first, " two.")) as server:
        reply = await gemini(server, max_retries=0).generate([HI])
    assert (reply.text, server.requests[1].body["continuationToken"]) == ("One two.", "AAAA")


def failure(code, status, message, *details):
    return event(error={"code": code, "message": message, "status": status, "details": details})


DAILY = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]}, {"retryDelay": "1s"}
TOO_LONG = "The input token count (1200293) exceeds the maximum number of tokens allowed (1048576)."


@pytest.mark.parametrize(
    ("script", "kind", "words"),
    [
        (event(promptFeedback={"blockReason": "JAILBREAK"}), ModelError, r"blocked the prompt \(JAILBREAK\)"),
        (Finish("MISSING_THOUGHT_SIGNATURE"), ModelError, "MISSING_THOUGHT_SIGNATURE.*provider field"),
        (failure(429, "RESOURCE_EXHAUSTED", "Over quota.", *DAILY), ModelUnavailable, "daily quota"),
        (failure(429, "RESOURCE_EXHAUSTED", "Slow.", {"retryDelay": "900.5s"}), ModelError, "wait of 900.5 s"),
        (failure(400, "FAILED_PRECONDITION", "User location is not supported."), ModelUnavailable, "from here"),
        (HttpError(400, f"API key not valid: {KEY}"), ModelUnavailable, r"\*\*\*.*GEMINI_API_KEY"),
        (HttpError(404, "models/x is not found for API version v1beta."), ModelUnavailable, "model's name"),
        (HttpError(404, "No such page."), ModelUnavailable, "leaves out the API's version"),
        (HttpError(400, TOO_LONG), ContextOverflow, "Summarize"),
    ],
)
async def test_a_hopeless_request_fails_at_once_with_its_cause_and_fix(script, kind, words):
    with ScriptedServer(script) as server, pytest.raises(kind, match=words) as raised:
        await gemini(server).generate([HI])
    assert (type(raised.value), len(server.requests)) == (kind, 1)
    assert kind is not ContextOverflow or raised.value.window == 1048576


async def test_a_server_that_is_down_or_silent_is_named():
    with ScriptedServer(KeepAlive()) as server, pytest.raises(ModelError, match="was idle"):
        await gemini(server, idle_timeout=0.2, max_retries=0).generate([HI])
    with pytest.raises(ModelUnavailable, match="cannot be reached"):
        await gemini(server, max_retries=0).generate([HI])


async def test_a_reader_that_leaves_closes_the_connection():
    with ScriptedServer(["Half", KeepAlive()]) as server:
        async with aclosing(gemini(server).stream([HI])) as chunks:
            await anext(chunks)
        async with asyncio.timeout(10):
            while server.open_streams:
                await asyncio.sleep(0.005)


@pytest.mark.parametrize("variable", ["GEMINI_API_KEY", "GOOGLE_API_KEY"])
async def test_a_key_in_the_environment_goes_only_to_the_server_that_it_names(variable, monkeypatch):
    with ScriptedServer("Hi.") as named, ScriptedServer("Hi.") as other:
        monkeypatch.delenv("GEMINI_API_KEY", raising=False)
        monkeypatch.setenv(variable, KEY)
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", named.url)
        await GeminiChat(NEW).generate([HI])
        await GeminiChat(NEW, base_url=other.url).generate([HI])
    assert named.requests[0].headers["x-goog-api-key"] == KEY
    assert KEY not in repr(other.requests[0]) + repr(GeminiChat(NEW))


class MadeUpCredentials(Credentials):
    def __init__(self, token):
        super().__init__()
        self._next = token

    def refresh(self, request):
        if not self._next:
            raise RefreshError("The login has expired.")
        self.token = self._next


async def test_a_client_function_reaches_vertex_and_is_called_once():
    made = []

    def vertex(token="made-up-token"):
        place = {"project": "p", "location": "global", "http_options": {"base_url": server.url}}
        made.append(genai.Client(vertexai=True, credentials=MadeUpCredentials(token), **place))
        return made[-1]

    with ScriptedServer(call("f"), "Done.") as server:
        model = GeminiChat(NEW, client=vertex)
        reply = await model.generate([HI])
        assert (await model.generate([HI, reply, results(reply)])).text == "Done."
        assert len(made) == 1
        with pytest.raises(ModelUnavailable, match=r"login has expired.*gcloud"):
            await GeminiChat(NEW, client=lambda: vertex(None)).generate([HI])
    assert server.requests[1].headers["authorization"] == "Bearer made-up-token"
    assert SKIP not in json.dumps(server.requests[1].body)


async def test_a_key_that_was_given_to_the_client_is_not_quoted():
    with ScriptedServer(HttpError(403, f"Consumer 'api_key:{KEY}' has been suspended.")) as server:
        model = GeminiChat(NEW, client=lambda: genai.Client(api_key=KEY, http_options={"base_url": server.url}))
        with pytest.raises(ModelUnavailable, match=r"api_key:\*\*\*.*client's credentials"):
            await model.generate([HI])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"client": object()}, "client is a function"),
        ({"client": dict, "api_key": KEY}, "to that client"),
        ({"base_url": "http://127.0.0.1:1/?key=secret"}, "cannot have a query"),
        ({"thinking": True}, "thinking is a level"),
        ({"hosted_tools": {"googleSearch": {}}}, "hosted_tools is a list"),
        ({"hosted_tools": [{"mcpServers": [{"name": "shop"}]}]}, "repeat their effects"),
        ({"hosted_tools": [{"mcp_servers": [{"name": "shop"}]}]}, "repeat their effects"),
        ({"options": {"temperature": 0}}, "generationConfig"),
    ],
)
def test_a_setting_that_no_request_could_carry_is_refused_at_once(settings, words):
    with pytest.raises(DefinitionError, match=words):
        GeminiChat(NEW, **settings)


def test_the_sdk_is_imported_only_on_use_and_its_absence_names_the_extra():
    program = "import sys; sys.modules['google.genai'] = None; import greenroom; greenroom.GeminiChat('m').prepare()"
    complaint = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert re.search("DefinitionError.*gemini extra", complaint)


def turn(role, *given):
    return {"role": role, "parts": given}


ASK = turn("user", {"text": "hi"})
CALL, RESPONSE = {"functionCall": {"name": "f"}}, {"functionResponse": {"name": "f", "response": {}}}
SKIPPED = CALL | {"thoughtSignature": SKIP}


def offering(**function):
    return {"contents": [ASK], "tools": [{"functionDeclarations": [{"name": "f"} | function]}]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"contents": [ASK, turn("model", {"text": "Hi."})]}, "end with a user turn"),
        ({"contents": [turn("model", SKIPPED), turn("user", RESPONSE)]}, "straight after a user turn"),
        ({"contents": [ASK, turn("model", SKIPPED, CALL), turn("user", RESPONSE)]}, "one response|not followed"),
        ({"contents": [ASK, turn("model", CALL), turn("user", RESPONSE)]}, "missing a thought signature"),
        ({"contents": [ASK, turn("model", {"text": "x", "thoughtSignature": "AAAA"}), ASK]}, "Corrupted"),
        ({"contents": [turn("user", {"text": ""})]}, "must not be empty"),
        ({"contents": [turn("user", {"inlineData": {"mimeType": "image/gif", "data": "AAAA"}})]}, "MIME type"),
        (offering(name="2fa"), "Invalid function name"),
        (offering(parametersJsonSchema={"type": "object", "properties": {"a": {"type": "array"}}}), "have items"),
    ],
)
async def test_the_scripted_server_refuses_what_gemini_would(body, words):
    with ScriptedServer(lambda messages: "Accepted.") as server:
        url = f"{server.url}/models/{NEW}:streamGenerateContent?alt=sse"
        async with aiohttp.request("POST", url, json=body) as response:
            assert response.status == 400
            assert re.search(words, (await response.json())["error"]["message"])
