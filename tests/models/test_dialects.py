"""Each server's way of writing a reply, and what it wants back."""

import json

import pytest

from greenroom import OpenAIChat
from greenroom.schema.errors import ModelError
from greenroom.schema.messages import File, Image, Message, Reasoning, Text, ToolCall, ToolResult, ToolSpec
from greenroom.schema.usage import Usage
from greenroom.testing import Finish, Raw, ScriptedServer, Wait

HI = [Message.user("hi")]
TOOLS = [ToolSpec("f", "Does it.", {"type": "object"})]
DONE = b"data: [DONE]\n\n"


def event(**fields) -> bytes:
    return f"data: {json.dumps(fields)}\n\n".encode()


def delta(finish_reason=None, **fields) -> bytes:
    return event(choices=[{"delta": fields, "finish_reason": finish_reason}])


def fragment(name=None, arguments=None, **fields) -> bytes:
    return delta(tool_calls=[fields | {"function": {"name": name, "arguments": arguments}}])


async def read(*pieces: bytes) -> Message:
    """Each piece is a network read of its own."""
    with ScriptedServer([step for piece in pieces for step in (Wait(0.001), Raw(piece))]) as server:
        return await OpenAIChat("m", base_url=server.url, max_retries=0).generate(HI)


async def sent(*messages: Message, tools=TOOLS, **settings) -> dict:
    with ScriptedServer(lambda _: "ok") as server:
        await OpenAIChat("m", base_url=server.url, **settings).bind_tools(tools).generate(messages)
    return server.requests[0].body


async def replayed(reply: Message, **settings) -> dict:
    results = [ToolResult(call.id, call.name, (Text("done"),)) for call in reply.tool_calls]
    body = await sent(*HI, reply, Message.tool(*results) if results else HI[0], **settings)
    return body["messages"][1]


A, B = '{"n": 1}', '{"n": 2}'
TWO_CALLS = {
    "interleaved": [
        fragment("f", index=0, id="a"),
        fragment("f", index=1, id="b"),
        fragment(None, A[:3], index=0),
        fragment(None, B, index=1),
        fragment(None, A[3:], index=0),
    ],
    "no index": [fragment("f", A[:3], id="a"), fragment(None, A[3:]), fragment("f", B, id="b")],
    "index always 0": [fragment("f", A, index=0, id="a"), fragment("f", B, index=0, id="b")],
    "no ids": [fragment("f", A, index=0), fragment("f", B, index=1, id="")],
    "one id": [fragment("f", A, index=0, id="a"), fragment("f", B, index=1, id="a")],
    "one id, one index": [fragment("f", A, index=0, id="a"), fragment("f", B, index=0, id="a")],
    "neither": [fragment("f"), fragment(None, A), fragment("f"), fragment(None, B)],
    "objects": [fragment("f", {"n": 1}, index=0, id="a"), fragment("f", {"n": 2}, index=1, id="b")],
    "repeated names": [
        fragment("f", A[:3], index=0, id="a"),
        fragment("f", A[3:], index=0, id="a"),
        fragment("f", "", index=0, id="a"),
        fragment("f", B, index=1, id="b"),
    ],
}


@pytest.mark.parametrize("dialect", TWO_CALLS)
async def test_two_calls_arrive_intact(dialect):
    pieces = [delta(content="\n"), *TWO_CALLS[dialect], delta("stop"), DONE]
    for reply in await read(*pieces), await read(b"".join(pieces)):
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", A), ("f", B)]
        assert len({call.id for call in reply.tool_calls if call.id}) == 2


@pytest.mark.parametrize(("name", "arguments"), [("f", '{"n": '), ("f", "[1]"), ("f", '{"n": NaN}'), ("no.such", "{}")])
async def test_a_bad_call_is_kept_as_written_but_goes_back_valid(name, arguments):
    reply = await read(fragment(name, arguments, id="a"), DONE)
    assert reply.tool_calls == [ToolCall("a", name, arguments)]
    function = (await replayed(reply))["tool_calls"][0]["function"]
    assert function == {"name": name.replace(".", "_"), "arguments": "{}"}


async def test_a_reply_cut_by_length_says_so():
    with ScriptedServer([ToolCall("a", "f", '{"n'), Finish("length")]) as server:
        assert (await OpenAIChat("m", base_url=server.url).generate(HI)).finish_reason == "length"


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_goes_back_in_its_own_field(field):
    reply = await read(delta(**{field: "Hm"}), delta(**{field: "m."}), delta(content="Yes"), DONE)
    assert await replayed(reply) == {"role": "assistant", "content": "Yes", field: "Hmm."}
    assert await replayed(reply, echo_reasoning="never") == {"role": "assistant", "content": "Yes"}


async def test_once_one_turn_has_reasoning_content_all_do():
    thought = await read(delta(reasoning_content="Hm", content="a"), DONE)
    body = await sent(*HI, Message.assistant("b"), *HI, thought, *HI)
    assert [message.get("reasoning_content") for message in body["messages"]] == [None, "", None, "Hm", None]
    assert (await replayed(Message.assistant("b"), echo_reasoning="always"))["reasoning_content"] == ""


@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [
        ("\n<think>1 < 2</think>\n\nYes", "1 < 2", "Yes"),
        ("Use <think>", "", "Use <think>"),
        ("<th", "", "<th"),
    ],
)
async def test_think_tags_cut_anywhere(written, reasoning, text):
    reply = await read(*(delta(content=character) for character in written), DONE)
    assert "".join(block.text for block in reply.content if isinstance(block, Reasoning)) == reasoning
    assert reply.text == text


async def test_reasoning_details_go_back_whole():
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "xyz"}
    details = [text | {"text": "a", "signature": ""}, text | {"text": "b"}, text | {"signature": "s"}, sealed]
    reply = await read(*(delta(reasoning_details=[detail]) for detail in details), delta(content="Yes"), DONE)
    assert reply.content == (Reasoning("ab"), Text("Yes"))
    assert (await replayed(reply))["reasoning_details"] == [text | {"text": "ab", "signature": "s"}, sealed]


SIGNATURE = {"google": {"thought_signature": "sig"}}


@pytest.mark.parametrize(
    "pieces",
    [
        [fragment("f", "", id="a", extra_content=SIGNATURE)],
        [fragment("f", "", id="a"), delta(tool_calls=[{"extra_content": SIGNATURE}])],
        [delta(tool_calls=[{"extra_content": SIGNATURE}]), fragment("f", "", id="a")],
        [fragment("f", "", id="a"), delta(extra_content=SIGNATURE)],
    ],
)
async def test_a_thought_signature_goes_back_on_its_call(pieces):
    (call,) = (await replayed(await read(*pieces, DONE)))["tool_calls"]
    assert (call["id"], call["extra_content"], call["function"]["arguments"]) == ("a", SIGNATURE, "{}")


async def test_empty_events_are_skipped_but_their_usage_is_taken():
    reply = await read(
        b": PROCESSING\n\n",
        event(model="", choices=[]),
        event(choices=[{"delta": None, "finish_reason": ""}]),
        delta(content=[{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
        event(choices=None, usage={"prompt_tokens": 3, "completion_tokens": 2, "prompt_cache_hit_tokens": 1}),
        DONE,
    )
    assert (reply.text, reply.finish_reason, reply.usage) == ("ab", "stop", Usage(3, 2, 1, model_calls=1))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_framing_survives_any_cut(newline):
    stream = '\ufeffdata:{"choices":\ndata: [{"delta":{"content":"é\u2028\x85"}}]}\n\ndata: [DONE]'
    data = stream.replace("\n", newline).encode()
    assert (await read(*(bytes([byte]) for byte in data))).text == "é\u2028\x85"


async def test_a_character_split_between_events_is_mended():
    reply = await read(delta(content="a\ud83d"), delta(content="\ude00"), delta(content="\ud83d"), DONE)
    assert reply.text == "a😀\ufffd"


@pytest.mark.parametrize(
    "bad",
    [event(error={"code": 400, "message": "No."}), delta("error"), b"data: {oops\n\n", delta(content=5)],
)
async def test_a_bad_event_inside_a_200_fails(bad):
    with pytest.raises(ModelError):
        await read(delta(content="a"), bad, DONE)


async def test_system_messages_become_one_at_the_start():
    body = await sent(Message.system("a"), *HI, Message.system("b"))
    assert body["messages"] == [{"role": "system", "content": "a\n\nb"}, {"role": "user", "content": "hi"}]


async def test_options_are_sent_and_tool_options_only_with_tools():
    options = {"temperature": 0, "tool_choice": "required", "stream_options": None}
    body = await sent(*HI, tools=[], max_tokens=9, options=options)
    assert body | {"messages": 0} == {
        "model": "m",
        "stream": True,
        "max_tokens": 9,
        "temperature": 0,
        "messages": 0,
    }
    assert (await sent(*HI, options=options))["tool_choice"] == "required"


async def test_media_is_sent_also_from_a_tool():
    body = await sent(
        Message.user("see", File(data=b"x", name="a.pdf")),
        Message.assistant(ToolCall("a", "f", "{}")),
        Message.tool(ToolResult("a", "f", (Image(data=b"x", media_type="image/gif"),))),
    )
    first, _, result, _, attached = body["messages"]
    assert first["content"][1]["file"] == {
        "filename": "a.pdf",
        "file_data": "data:application/pdf;base64,eA==",
    }
    assert (result["role"], attached["role"]) == ("tool", "user")
    assert attached["content"][1]["image_url"] == {"url": "data:image/gif;base64,eA=="}
