"""Reading Responses streams, and sending history back."""

import pytest
from responses_streams import event, reply, said

from greenroom import DefinitionError, Message, ModelError, OpenAIChat, OpenAIResponses, ToolResult
from greenroom.testing import Attempts, ScriptedServer

HI = Message.user("hi")
TOKEN = "hosted-secret-token"
SHOP = {"type": "mcp", "server_label": "shop", "headers": {"Authorization": f"Bearer {TOKEN}"}}
ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
    {"type": "web_search_call", "id": "ws_1", "action": {"query": "cats"}},
    {"type": "image_generation_call", "id": "ig_1", "result": "Y2F0"},
    said("Looking.", phase="commentary"),
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "f", "arguments": "{}"},
]


async def generate(script, **settings):
    with ScriptedServer(script) as server:
        return await OpenAIResponses("m", base_url=server.url, **settings).generate([HI])


async def test_items_become_ordered_blocks_that_go_back_whole_or_to_another_model():
    usage = {"input_tokens": 7, "output_tokens": 3, "output_tokens_details": {"reasoning_tokens": 2}}
    with ScriptedServer(reply(*ITEMS, usage=usage), reply(said("Done."))) as server:
        model = OpenAIResponses("m", base_url=server.url)
        first = await model.generate([HI])
        history = [HI, first, Message.tool(ToolResult("c1", "f", Message.user("42").content))]
        await model.generate(history)
        await OpenAIResponses("m", base_url=server.url.replace("127.0.0.1", "localhost")).generate(history)
    assert [block.type for block in first.content] == ["reasoning", "provider", "image", "text", "tool_call"]
    assert (first.content[2].data, first.finish_reason, first.usage.tokens) == (b"cat", "tool_calls", 10)
    _, again, elsewhere = (request.body for request in server.requests)
    assert again["store"] is False
    assert again["input"][1:] == [*ITEMS, {"type": "function_call_output", "call_id": "c1", "output": "42"}]
    assert [item["type"] for item in elsewhere["input"][2:]] == ["message", "function_call", "function_call_output"]
    assert elsewhere["input"][1]["content"] == "[image left out]"

    with ScriptedServer("unused", "From chat.", reply(said("Back."))) as server:
        history += await OpenAIChat("m", base_url=server.url).generate(history), HI
        assert (await OpenAIResponses("m", base_url=server.url).generate(history)).text == "Back."
    assert set(server.requests[0].body["messages"][1]["tool_calls"][0]) == {"id", "type", "function"}


async def test_deltas_are_not_repeated_by_their_item_even_if_they_split_a_character():
    deltas = [event("response.output_text.delta", output_index=0, delta=text) for text in ("a ", "\ud83d", "\ude00")]
    assert (await generate([*deltas, *reply(said("a 😀"))])).text == "a 😀"


@pytest.mark.parametrize(("reason", "finish"), [("max_output_tokens", "length"), ("content_filter", "content_filter")])
async def test_an_incomplete_reply_says_why(reason, finish):
    cut = await generate(reply(said("Half"), status="incomplete", incomplete_details={"reason": reason}))
    assert (cut.text, cut.finish_reason) == ("Half", finish)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (reply(said("No end."))[:-1], "truncated"),
        (event("error", message=f"bad {TOKEN}"), r"bad \*\*\*"),
        (reply(status="failed", error={"code": "server_error", "message": "broke"}), "broke"),
    ],
)
async def test_failures_are_raised(script, words):
    with pytest.raises(ModelError, match=words):
        await generate(script, max_retries=0, hosted_tools=[SHOP])


async def test_a_cut_reply_is_retried():
    assert (await generate(Attempts(reply(said("Lost."))[:-1], reply(said("Whole."))))).text == "Whole."


@pytest.mark.parametrize("settings", [{"hosted_tools": SHOP}, {"options": {"tools": []}}])
def test_misplaced_tools_are_refused(settings):
    with pytest.raises(DefinitionError, match="hosted_tools"):
        OpenAIResponses("m", **settings)


@pytest.mark.parametrize(("code", "requests"), [("invalid_prompt", 1), ("image_too_large", 1), ("server_error", 2)])
async def test_a_failed_response_is_retried_only_if_its_code_may_pass(code, requests):
    failed = reply(status="failed", error={"code": code, "message": "No."})
    with ScriptedServer(failed) as server, pytest.raises(ModelError):
        await OpenAIResponses("m", base_url=server.url, max_retries=1).generate([HI])
    assert len(server.requests) == requests
