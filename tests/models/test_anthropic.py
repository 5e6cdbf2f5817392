"""AnthropicChat, against recordings and against a scripted server that keeps the API's rules."""

import base64
import json
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import anthropic
import httpx2
import pytest
from pydantic import BaseModel, Field

from greenroom import (
    Agent,
    AnthropicChat,
    Audio,
    ContextOverflow,
    DefinitionError,
    Failover,
    File,
    Image,
    LimitReached,
    Message,
    ModelError,
    ModelUnavailable,
    OpenAIChat,
    ProviderBlock,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
)
from greenroom.testing import Attempts, Drop, Finish, HttpError, KeepAlive, Raw, ScriptedServer, Truncate, call

RECORDINGS = Path(__file__).parent / "recordings"
NAME = "claude-sonnet-5"
HI = Message.user("hi")
PNG, PDF = b"\x89PNG picture", b"%PDF-1.7"
TOOLS = [ToolSpec("lookup", "Finds an order.", {"type": "object"})]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCHING = ProviderBlock("server_tool_use", {"id": "srvtoolu_1", "name": "web_search", "input": {"query": "tea"}})
FOUND = ProviderBlock("web_search_tool_result", {"tool_use_id": "srvtoolu_1", "content": []})
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("API_KEY", "AUTH_TOKEN", "BASE_URL", "CUSTOM_HEADERS"):
        monkeypatch.delenv(f"ANTHROPIC_{name}", raising=False)


def lookup(order_id: str) -> str:
    """Find an order."""
    return "Shipped."


def claude(server, name=NAME, **settings):
    return AnthropicChat(name, base_url=server.url, **settings)


async def generate(script, *messages, **settings):
    with ScriptedServer(script) as server:
        return await claude(server, **{"max_retries": 0} | settings).generate(messages or [HI])


def events(*bodies) -> Raw:
    return Raw("".join(f"event: {body['type']}\ndata: {json.dumps(body)}\n\n" for body in bodies).encode())


def block(index, opening, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": opening}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def ending(reason="end_turn", **fields):
    return {"type": "message_delta", "delta": {"stop_reason": reason, **fields}}, {"type": "message_stop"}


def answered(reply):
    return [reply, Message.tool(*(ToolResult(c.id, c.name, (Text("done"),)) for c in reply.tool_calls))]


def blocks_in(request):
    return [block for message in request.body["messages"] for block in message["content"]]


def thoughts_in(request):
    return [block["thinking"] for block in blocks_in(request) if block["type"] == "thinking"]


def think_and_call(messages):
    return [Reasoning(f"thought {sum(m.role == 'assistant' for m in messages)}"), call("lookup", order_id="A-1")]


@pytest.mark.parametrize(
    ("name", "kinds", "text", "usage"),
    [
        ("compaction", ["provider", "text"], "Hello! 👋", Usage(55377, 91, 55096, model_calls=1)),
        ("redacted-thinking", ["reasoning", "reasoning", "text"], "I notice that", Usage(92, 189, model_calls=1)),
        ("web-fetch", ["reasoning", "provider", "provider", "text"], "Pydantic AI is", Usage(7244, 153, model_calls=1)),
    ],
)
async def test_a_recording_is_read_and_goes_back_as_the_sdk_would_send_it(name, kinds, text, usage):
    recorded = Raw((RECORDINGS / f"anthropic-{name}.sse").read_bytes())
    with ScriptedServer(recorded, "ok") as server:
        reply = await claude(server).generate([HI])
        await claude(server).generate([HI, reply, HI])
        async with anthropic.AsyncAnthropic(api_key="k", base_url=server.url.removesuffix("/v1")) as sdk:
            asked = [{"role": "user", "content": "hi"}]
            async with sdk.beta.messages.stream(model=NAME, max_tokens=9, messages=asked) as stream:
                expected = (await stream.get_final_message()).to_dict(mode="json", exclude_none=True)["content"]
    assert ([block.type for block in reply.content], reply.usage, reply.finish_reason) == (kinds, usage, "stop")
    assert reply.text.startswith(text)
    sent = server.requests[1].body["messages"][1]["content"]
    assert json.loads(json.dumps(sent), object_hook=lambda d: {k: v for k, v in d.items() if v is not None}) == expected


async def test_citations_unknown_kinds_and_the_container_are_kept():
    cited = [{"type": "char_location", "cited_text": word} for word in ("one", "two")]
    reply = events(
        {"type": "news"},
        *block(
            0,
            {"type": "text", "text": "", "citations": []},
            *({"type": "citations_delta", "citation": citation} for citation in cited),
            {"type": "new_delta"},
            {"type": "text_delta", "text": "So\u2028it is."},
        ),
        *block(1, {"type": "novelty", "size": 3}),
        *block(2, {"type": "tool_use", "id": "t1", "name": "lookup", "input": {"n": 1}, "caller": {"type": "direct"}}),
        *ending("tool_use", container={"id": "box"}),
    )
    with ScriptedServer(reply, "ok") as server:
        history = [HI, *answered(await claude(server).generate([HI]))]
        await claude(server).generate(history)
        await claude(server).generate([*history, HI])
    _, again, later = (request.body for request in server.requests)
    assert again["messages"][1]["content"] == [
        {"type": "text", "text": "So\u2028it is.", "citations": cited},
        {"type": "novelty", "size": 3},
        {"type": "tool_use", "id": "t1", "name": "lookup", "input": {"n": 1}, "caller": {"type": "direct"}},
    ]
    assert again["container"] == "box" and "container" not in later


async def test_a_long_tool_loop_only_adds_to_its_prompt_and_marks_where_it_ended(runner_for):
    usage = Usage(1000, 9, cached_tokens=700, reasoning_tokens=4, cache_write_tokens=200)
    turn = Message("assistant", (Reasoning("hm"), *[call("lookup", order_id="A-1")] * 12), usage=usage)
    with ScriptedServer(*[turn] * 8, replace(Message.assistant("Done."), usage=usage)) as server:
        async with runner_for(Agent("clerk", claude(server), instruction="Be brief.", tools=[lookup])) as runner:
            result = await runner.run("Where are my orders?")
    assert result.output == "Done."
    assert result.usage == Usage(9000, 81, 6300, 36, model_calls=9, tool_calls=96, cache_write_tokens=1800)
    assert len(server.requests) == 9 and len(thoughts_in(server.requests[-1])) == 8
    for before, after in pairwise(server.requests):
        assert before.body | {"messages": None} == after.body | {"messages": None}
        old, new = ([b | {"cache_control": None} for b in blocks_in(request)] for request in (before, after))
        assert new[: len(old)] == old
        assert [at + 1 for at, b in enumerate(blocks_in(after)) if "cache_control" in b] == [len(old), len(new)]
        assert after.body["system"][-1]["cache_control"] == {"type": "ephemeral", "ttl": "5m"}


async def test_caching_can_be_longer_or_off():
    with ScriptedServer("ok") as server:
        for cache in ("1h", None):
            await claude(server, cache=cache).bind_tools(TOOLS).generate([HI])
    longer, off = (request.body for request in server.requests)
    assert longer["tools"][0]["cache_control"]["ttl"] == "1h" and "cache_control" not in json.dumps(off)


@pytest.mark.parametrize("edit", ["history", "system", "tools"])
async def test_an_edit_costs_only_the_thinking_that_was_signed_before_it(edit):
    with ScriptedServer(think_and_call) as server:
        model, history = claude(server).bind_tools(TOOLS), [Message.system("Be brief."), HI]
        for turn in range(5):
            if turn == 2 and edit == "tools":
                model = model.bind_tools([*TOOLS, ToolSpec("more", "", {"type": "object"})])
            elif turn == 2:
                history[edit == "history"] = replace(history[edit == "history"], content=(Text("Edited."),))
            history += answered(await model.generate(history))
    sent = [thoughts_in(request) for request in server.requests]
    assert sent == [[], ["thought 0"], [], ["thought 2"], ["thought 2", "thought 3"]]


@pytest.mark.parametrize("edit", ["thinking", "hosted tools"])
async def test_thinking_that_is_refused_all_the_same_is_left_out(edit):
    with ScriptedServer([Reasoning("a secret"), "Hello."], "Again.") as server:
        reply = await claude(server).generate([HI])
        if edit == "thinking":
            reply = replace(reply, content=(replace(reply.content[0], text="[redacted]"), reply.content[1]))
        model = claude(server, hosted_tools=[SEARCH] * (edit == "hosted tools"), max_retries=0)
        assert (await model.generate([HI, reply, HI])).text == "Again."
    assert [len(thoughts_in(request)) for request in server.requests] == [0, 1, 0]


async def test_a_thinking_budget_waits_until_another_models_tool_loop_is_over(runner_for):
    with (
        ScriptedServer(call("lookup", order_id="A-1"), HttpError(400), HttpError(400)) as first,
        ScriptedServer("unused", "Shipped.", [Reasoning("hm"), "Welcome."]) as backup,
    ):
        failover = Failover(claude(backup, options=BUDGET))
        agent = Agent("clerk", OpenAIChat("m", base_url=first.url), tools=[lookup], middleware=[failover])
        async with runner_for(agent) as runner:
            outputs = [(await runner.run(text, session="s")).output for text in ("Where is A-1?", "Thanks.")]
    assert outputs == ["Shipped.", "Welcome."]
    assert ["thinking" in request.body for request in backup.requests] == [False, True]


async def test_a_paused_turn_goes_on(runner_for):
    paused = [Reasoning("hm"), "Looking. ", SEARCHING, Finish("pause_turn")]
    with ScriptedServer(paused, [FOUND, Reasoning("aha"), "Tea is up."], "Welcome.") as server:
        async with runner_for(Agent("scout", claude(server, hosted_tools=[SEARCH]))) as runner:
            result = await runner.run("Any news?", session="s")
            await runner.run("Thanks.", session="s")
    assert (result.output, result.usage.model_calls) == ("Looking. Tea is up.", 2)
    _, continued, later = server.requests
    assert blocks_in(continued)[-1] == {"type": "server_tool_use", **SEARCHING.provider}
    assert thoughts_in(later) == ["hm", "aha"]


async def test_a_server_call_that_never_ran_is_left_out_once_the_user_speaks():
    with ScriptedServer(["Looking.", SEARCHING, call("lookup")], "ok") as server:
        history = [HI, *answered(await claude(server).generate([HI]))]
        await claude(server).generate(history)
        await claude(server).generate([*history, HI])
    assert ["srvtoolu_1" in json.dumps(request.body) for request in server.requests] == [False, True, False]


async def test_images_and_documents_are_sent_as_such():
    cited = File(data=b"Notes.", name="notes.txt", provider={"anthropic": {"citations": {"enabled": True}}})
    asked = Message.user(Image(data=PNG), File(url="https://example.com/a.pdf"), cited)
    shown = Message.tool(ToolResult("c", "lookup", (File(data=PDF),)))
    with ScriptedServer(lambda _: "ok") as server:
        await claude(server, cache=None).generate([asked, Message.assistant(ToolCall("c", "lookup", "{}")), shown])
    image, linked, notes, _, result = blocks_in(server.requests[0])
    assert image["source"] == {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    assert linked == {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}
    assert (notes["source"]["data"], notes["title"], notes["citations"]) == ("Notes.", "notes.txt", {"enabled": True})
    assert result["content"][0]["source"]["media_type"] == "application/pdf"


async def test_no_generated_history_is_refused():
    choose = random.Random(0)
    content = [
        *map(Text, ["", " \n", "words", "half \ud83d"]),
        *(Image(data=data, media_type=kind) for data in (PNG, b"", b"<svg/>") for kind in (None, "image/svg+xml")),
        *(File(data=data, name=name) for data in (PDF, b"a,b") for name in (None, "a.csv", "a.txt")),
        *(File(url=url) for url in ("https://example.com/a.pdf", "https://example.com/a.txt", "gs://bucket/a.pdf")),
        Audio(data=b"RIFF"),
    ]
    replies = [[Reasoning(""), "Hi."], [" ", Reasoning("a"), call("f"), Reasoning("b")], [SEARCHING, call("f")]]

    def some(items):
        return tuple(choose.choices(items, k=choose.randrange(3)))

    with ScriptedServer(lambda _: choose.choice(replies)) as server:
        for _ in range(40):
            model, history = claude(server, options=choose.choice([{}, BUDGET]), max_retries=0), []
            for _ in range(6):
                ids = set(some(["c", "functions.f:0", "é"]))
                calls = [ToolCall(call_id, "a.b", choose.choice(["{}", "[1]", "{"])) for call_id in sorted(ids)]
                foreign = Message.assistant(*some([*content, Reasoning("hm"), SEARCHING]), *calls)
                own = await model.generate(history)
                history.append(choose.choice([own, own, foreign, Message.user(*some(content)), Message.system("Hm.")]))
                if made := history[-1].tool_calls:
                    history.append(Message.tool(*(ToolResult(c.id, c.name, some(content), c.id == "c") for c in made)))


class Order(BaseModel):
    count: int = Field(ge=1)


class Tree(BaseModel):
    children: list["Tree"]


class Forest(BaseModel):
    count: int
    trees: list[Tree] = []


class Tally(BaseModel):
    count: int
    by_name: dict[str, int] = {}


async def test_typed_output_is_native_and_its_bounds_still_hold(runner_for):
    with ScriptedServer(call("lookup", order_id="A-1"), '{"count": 0}', '{"count": 2}') as server:
        model = claude(server, options={"output_config": {"effort": "low"}})
        async with runner_for(Agent("clerk", model, tools=[lookup], output_type=Order)) as runner:
            assert (await runner.run("How many?")).output == Order(count=2)
    first = server.requests[0]
    assert first.tool_names == ["lookup"] and first.body["output_config"]["effort"] == "low"
    assert first.body["output_config"]["format"]["schema"]["required"] == ["count"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Forest, {}), (Tally, {}), (Order, {"name": "claude-sonnet-4-20250514"}), (Order, {"hosted_tools": [SEARCH]})],
)
async def test_typed_output_is_a_tool_where_it_cannot_be_native(kind, settings):
    with ScriptedServer(call("final_answer", count=2)) as server:
        assert await Agent("clerk", claude(server, **settings), output_type=kind).invoke("How many?") == kind(count=2)
    assert "output_config" not in server.requests[0].body


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (["Half", Finish("max_tokens")], LimitReached, "max_tokens"),
        (["Half", Finish("model_context_window_exceeded")], ContextOverflow, "Summarize"),
        (events(*ending("refusal", stop_details={"explanation": "Not that."})), ModelError, "Not that"),
        ([call("lookup", order_id="A-1"), Finish("refusal")], ModelError, "refus"),
        ([call("lookup", order_id="A-1"), Finish("schema_enforcement_failed")], ModelError, "schema_enforcement"),
        (["Half", Finish("something_new")], ModelError, "something_new"),
        ([Reasoning("hm")], ModelError, "empty reply"),
    ],
)
async def test_a_reply_that_is_not_whole_is_no_answer(reply, error, words, runner_for):
    with ScriptedServer(reply) as server:
        async with runner_for(Agent("clerk", claude(server, max_retries=0), tools=[lookup])) as runner:
            result = await runner.run("hi")
    assert (result.status, result.error.code, result.usage.tool_calls) == ("failed", error.code, 0)
    assert words in result.error.message


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (HttpError(529, "Overloaded"), ModelUnavailable, "Overloaded. Try again later"),
        (["Half", HttpError(529, "Overloaded")], ModelUnavailable, "Overloaded. Try again later"),
        (HttpError(400, "prompt is too long: 210000 tokens > 200000 maximum"), ContextOverflow, "Summarize"),
        (HttpError(404, f"model: {NAME}"), ModelUnavailable, "Check the model's name"),
        (HttpError(401, "invalid key sk-ant-made-up"), ModelUnavailable, r"\*\*\*. Check api_key or ANTHROPIC_API_KEY"),
        (["Half", HttpError(402, "No funds")], ModelUnavailable, "Add credit"),
        (["Half", Truncate()], ModelError, "truncated"),
        (["Half", Drop()], ModelError, "lost the connection"),
        (Raw(b"event: message_start\ndata: {\n\n"), ModelError, "malformed"),
        (events(*block(0, {"type": "text", "text": 1})), ModelError, "malformed"),
        (events(next(block(0, {"type": "text", "text": "Half"})), *ending()), ModelError, "malformed"),
    ],
)
async def test_an_error_names_its_cause_and_fix(reply, error, words):
    with pytest.raises(error, match=words):
        await generate(reply, api_key="sk-ant-made-up")


async def test_a_stream_of_keep_alives_is_idle():
    with pytest.raises(ModelError, match="idle"):
        await generate(["Half", KeepAlive()], idle_timeout=0.1)


async def test_a_failed_attempt_is_made_again_and_counted():
    reply = await generate(Attempts(["Half", HttpError(500)], ["Whole.", Finish("stop_sequence")]), max_retries=1)
    assert (reply.text, reply.finish_reason, reply.usage.model_calls, reply.usage.input_tokens) == (
        "Whole.",
        "stop",
        2,
        8,
    )


@pytest.mark.parametrize("variable", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"])
async def test_the_variables_go_only_to_the_server_that_they_name(monkeypatch, variable):
    with ScriptedServer("ok", api_key="secret-key") as theirs, ScriptedServer("ok") as other:
        monkeypatch.setenv(variable, "secret-key")
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: secret-team")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", theirs.url.removesuffix("/v1"))
        assert await Agent("clerk", f"anthropic:{NAME}").invoke("hi") == "ok"
        await claude(other).generate([HI])
        await claude(other, api_key=lambda: "its-own").generate([HI])
    assert theirs.requests[0].headers["x-team"] == "secret-team"
    assert [request.headers.get("authorization") for request in other.requests] == [None, "Bearer its-own"]
    assert "secret" not in str([request.headers for request in other.requests])


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize("endless", ["line", "arguments", "citations"])
async def test_what_is_held_back_from_the_reply_is_bounded_too(endless, own_client, monkeypatch):
    monkeypatch.setattr("greenroom.components.models.anthropic.client.LONGEST_EVENT", 50_000)
    arguments = {"type": "input_json_delta", "partial_json": "x" * 1000}
    citation = {"type": "citations_delta", "citation": {"cited_text": "x" * 1000}}
    script = {
        "line": Raw(b"event: message_start\ndata: " + b"x" * 100_000),
        "arguments": events(*block(0, {"type": "server_tool_use"}, *[arguments] * 1000), *ending()),
        "citations": events(*block(0, {"type": "text", "text": "ok"}, *[citation] * 1000), *ending()),
    }[endless]
    with ScriptedServer(script) as server:
        factory = partial(anthropic.AsyncAnthropic, base_url=server.url.removesuffix("/v1"), api_key="made-up")
        with pytest.raises(ModelError, match="cannot be stored"):
            await (AnthropicChat(NAME, client=factory) if own_client else claude(server)).generate([HI])


async def test_a_client_is_made_in_the_actor_and_does_not_retry_by_itself(runner_for):
    with ScriptedServer(Attempts(HttpError(500), "ok"), api_key="right-key") as server:
        factory = partial(anthropic.AsyncAnthropic, base_url=server.url.removesuffix("/v1"))
        async with runner_for(
            Agent("clerk", AnthropicChat(NAME, client=partial(factory, api_key="right-key")))
        ) as runner:
            assert (await runner.run("hi")).output == "ok"
        with pytest.raises(ModelUnavailable, match="Check the client's credentials"):
            await AnthropicChat(NAME, client=partial(factory, api_key="wrong-key")).generate([HI])
    assert {request.headers["x-stainless-retry-count"] for request in server.requests} == {"0"}


async def test_a_clouds_client_puts_the_model_in_its_url():
    paths = []

    def answer(request):
        paths.append(request.url.path)
        return httpx2.Response(200, content=events(*block(0, {"type": "text", "text": "ok"}), *ending()).data)

    def vertex():
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
        return anthropic.AsyncAnthropicVertex(project_id="p", region="r", access_token="made-up", http_client=http)

    assert (await AnthropicChat(NAME, client=vertex).generate([HI])).text == "ok"
    assert paths == [f"/v1/projects/p/locations/r/publishers/anthropic/models/{NAME}:streamRawPredict"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"client": object()}, "function that makes"),
        ({"client": object, "api_key": "k"}, "to that client"),
        ({"client": partial(anthropic.Anthropic, api_key="k", base_url="http://127.0.0.1:0")}, "async client"),
        ({"cache": True}, '"5m"'),
        ({"max_tokens": None}, "max_tokens"),
        ({"hosted_tools": [{"name": "f"}]}, "agent's tools"),
        ({"options": {"mcp_servers": [{"type": "url", "name": "shop"}]}}, "repeat their effects"),
        ({"hosted_tools": [{"type": "mcp_toolset", "mcp_server_name": "shop"}]}, "repeat their effects"),
        ({"options": {"system": "Hi."}}, "instruction"),
    ],
)
async def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(DefinitionError, match=words):
        await AnthropicChat(NAME, **settings).generate([HI])


def test_defining_an_agent_does_not_import_the_sdk():
    program = "import greenroom, sys; greenroom.Agent('a', 'anthropic:m'); sys.exit('anthropic' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_a_missing_sdk_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    monkeypatch.delitem(sys.modules, "greenroom.components.models.anthropic.client", raising=False)
    with pytest.raises(DefinitionError, match=r"anthropic is missing.*anthropic extra"):
        await generate("ok")


async def test_the_scripted_window_overflows_as_claudes_does():
    with ScriptedServer("ok", window=1000) as server, pytest.raises(ContextOverflow) as caught:
        await claude(server).generate([Message.user("word " * 2000)])
    assert caught.value.window == 1000


def user(*content):
    return {"role": "user", "content": list(content)}


TEXT = {"type": "text", "text": "hi"}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": "done"}


def exchange(*said, then=RESULT):
    return {"messages": [user(TEXT), {"role": "assistant", "content": list(said)}, *([user(then)] if then else [])]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temperature": 0}, "temperature"),
        ({"messages": [{"role": "assistant", "content": "hi"}, user(TEXT)]}, "first message"),
        ({"messages": [user()]}, "empty"),
        ({"messages": [user(TEXT | {"text": " "})]}, "whitespace"),
        ({"messages": [user(*[TEXT | {"cache_control": {"type": "ephemeral"}}] * 5)]}, "At most 4"),
        (
            {"messages": [user({"type": "image", "source": {"type": "base64", "media_type": "image/bmp"}})]},
            "media_type",
        ),
        ({"messages": [*exchange(USE, then=TEXT)["messages"], user(RESULT)]}, "come first"),
        (exchange(TEXT, then=None), "end with a user"),
        (exchange(USE, then=TEXT), "not followed by a result"),
        (exchange(USE | {"id": "a.b"}, then=RESULT | {"tool_use_id": "a.b"}), "must match"),
        (exchange({"type": "server_tool_use", "id": "s"}, then=TEXT), "server tool"),
        (exchange({"type": "thinking", "thinking": "", "signature": "made-up"}, USE), "signature"),
        (exchange(USE) | BUDGET, "start with thinking"),
        ({"tools": [{"name": "f", "input_schema": {"type": "object", "anyOf": [{}]}}]}, "combine"),
        ({"output_config": {"format": {"schema": {"type": "object"}}}}, "additionalProperties"),
    ],
)
async def test_the_scripted_server_refuses_what_the_api_does(fields, words):
    body = {"model": NAME, "stream": True, "max_tokens": 2000, "messages": [user(TEXT)]} | fields
    with ScriptedServer(lambda _: "ok") as server:
        async with httpx2.AsyncClient(headers={"anthropic-version": "2026-10-21"}, trust_env=False) as http:
            response = await http.post(f"{server.url}/messages", json=body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]
