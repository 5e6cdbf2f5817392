"""A conversation can move between any two providers, also in the middle of a tool loop."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from random import Random

import aiohttp
import pytest

from greenroom import (
    AnthropicChat,
    Audio,
    File,
    GeminiChat,
    Image,
    Message,
    OpenAIChat,
    OpenAIResponses,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from greenroom.testing import ScriptedServer

# The class, the model, the rules of its server, and the ids that it gives to calls.
PROVIDERS = {
    "openai": (OpenAIChat, "gpt-5", "openai", "call_{n:024}"),
    "responses": (OpenAIResponses, "gpt-5", "openai", "call_{n:024}"),
    "deepseek": (OpenAIChat, "deepseek-reasoner", "deepseek", "call_00_{n:040}"),
    "groq": (OpenAIChat, "kimi", "groq", "functions.f:{position}"),
    "mistral": (OpenAIChat, "mistral-large", "mistral", "{n:09}"),
    "vllm": (OpenAIChat, "qwen3", None, "chatcmpl-tool-{n:060}"),
    "claude": (AnthropicChat, "claude-sonnet-4-5", None, "toolu_{n:024}"),
    "gemini 2": (GeminiChat, "gemini-2.5-flash", None, "unused{n}"),
    "gemini 3": (GeminiChat, "gemini-3-pro-preview", None, "unused{n}"),
}
TOOLS = [
    ToolSpec("f", "No properties.", {"type": "object"}),
    ToolSpec("9lives", "No items.", {"type": "object", "properties": {"all": {"type": "array"}}}),
    ToolSpec("either", "A union.", {"anyOf": [{"properties": {"a": {"type": "object"}}}, {"properties": {"a": {}}}]}),
    ToolSpec("tree", "A reference.", {"$ref": "#/$defs/T", "$defs": {"T": {"type": "object", "properties": {}}}}),
]
CONTENT = [
    Text("words"),
    Text(""),
    Text(" \n"),
    Image(data=b"\x89PNG...", media_type="image/png"),
    Image(data=b"GIF89a...", media_type="image/jpeg"),
    Image(data=b"<svg/>", media_type="image/svg+xml"),
    Image(data=b"BM...", media_type="image/bmp"),
    Image(url="https://example.com/cat.jpg"),
    Image(url="data:image/png;base64,iVBORw=="),
    Image(),
    Audio(data=b"RIFF", media_type="audio/wav"),
    Audio(data=b"OggS", media_type="audio/ogg"),
    Audio(url="https://example.com/a.mp3"),
    File(data=b"%PDF-1.7", name="a.pdf"),
    File(data=b"%PDF-1.7", provider={"anthropic": {"citations": {"enabled": True}}}),
    File(url="https://example.com/a.pdf"),
    File(data=b"a,b\n1,2\n", media_type="text/csv"),
    File(data=b"PK\x03\x04", name="a.zip"),
]


class Party:
    """A provider's model and server. The server says whatever is put in `reply`."""

    def __init__(self, name, stack):
        kind, model, rules, self.ids = PROVIDERS[name]
        self.name, self.reply = name, "unset"
        self.server = stack.enter_context(ScriptedServer(lambda _: self.reply, provider=rules))
        settings = {"provider": rules} if rules else {}
        self.model = kind(model, base_url=self.server.url, api_key="made-up", max_retries=0, **settings)

    async def answer(self, random, history, tools, calls):
        ids = [self.ids.format(n=random.randrange(10**9), position=position) for position in range(calls)]
        # Only OpenAI's APIs carry arguments as text, which may be malformed.
        arguments = ['{"a": 1}', "{}", *['{"a": '] * (PROVIDERS[self.name][0] in (OpenAIChat, OpenAIResponses))]
        self.reply = [
            *[Reasoning(f"Private to {self.name}.")] * random.randint(0, 1),
            *(["Said."] if not calls or random.random() < 0.3 else []),
            *(ToolCall(id, random.choice(["f", "tree", "either"]), random.choice(arguments)) for id in ids),
        ]
        return await self.model.bind_tools(tools).generate(history)


@pytest.fixture(scope="module")
def parties():
    with ExitStack() as stack:
        yield {name: Party(name, stack) for name in PROVIDERS}


def content(random):
    return random.sample(CONTENT, random.randint(0, 3))


def disturb(random, history):
    """What middleware, steering, other agents and failed turns do to a history."""
    match random.randrange(9):
        case 0:
            history.append(Message.user(*content(random)))
        case 1:
            history += [Message.assistant(*random.choice([(), ("",), (Reasoning("Cut."),)])), Message.user("Well?")]
        case 2:
            history.append(Message.system("A late instruction."))
        case 3:
            history[0] = Message.system(f"Another instruction, {random.random()}.")
        case 4:
            made = ToolCall("call_0", "shop.buy", "[]")
            history += [Message.assistant(made), Message.tool(ToolResult.error(made, "No such tool."))]
        case 5:
            history.insert(1, Message.assistant("A greeting."))


@pytest.mark.parametrize(("first", "second"), [*product(PROVIDERS, repeat=2)])
async def test_no_generated_history_is_refused(parties, first, second):
    for seed in range(3):
        random = Random(f"{first} {second} {seed}")
        history = [Message.system("Help."), Message.user(*content(random))]
        for turn, name in enumerate([first, first, second, second, first, second]):
            party, tools = parties[name], TOOLS if random.random() < 0.8 else TOOLS[:3]
            # The first move is always made with calls just answered.
            reply = await party.answer(random, history, tools, random.randint(turn == 1, 2))
            sent = party.server.requests[-1]
            assert all(
                f"Private to {other}." not in str(sent.body)
                for other in {first, second} - {name}
                if other.split()[0] != name.split()[0]
            )
            assert sum(len(message.tool_results) for message in sent.messages) == sum(
                len(message.tool_results) for message in history
            )
            results = [
                ToolResult(made.id, made.name, tuple(content(random)), random.random() < 0.2)
                for made in reply.tool_calls
            ]
            history += [reply, Message.tool(*results) if results else Message.user(*content(random))]
            if turn != 1:
                disturb(random, history)


@pytest.mark.parametrize("name", PROVIDERS)
async def test_calls_and_results_that_do_not_pair_are_repaired_and_no_result_is_lost(parties, name):
    for seed in range(15):
        random = Random(seed)
        history, outputs = [Message.user("Hi")], []
        for _ in range(random.randint(1, 6)):
            ids = random.choices(["a", "b", "abcdefghi"], k=random.randint(1, 3))
            results = [ToolResult(id, "f", (Text(f"<{len(outputs) + n}>"),)) for n, id in enumerate(ids)]
            calls = Message.assistant(*(ToolCall(id, "f", "{}") for id in ids))
            history.append(random.choice([calls, Message.tool(*results), Message.user("Well?")]))
            outputs += [result.text for result in history[-1].tool_results]
        await parties[name].answer(random, history, TOOLS, 0)
        sent = parties[name].server.requests[-1]
        assert all(str(sent.body).count(output) == 1 for output in outputs)
        made = [call.id for message in sent.messages for call in message.tool_calls]
        assert made == [result.call_id for message in sent.messages for result in message.tool_results]
        assert len(set(made)) == len(made) == sum(len(message.tool_calls) for message in history)


async def test_signed_thinking_goes_back_only_while_what_it_followed_is_unchanged():
    with ScriptedServer(lambda _: [Reasoning("Signed."), "Said."]) as server:
        model, hi = AnthropicChat("claude-sonnet-4-5", base_url=server.url, api_key="made-up"), Message.user("Hi")
        reply = await model.generate([hi])
        await model.generate([replace(hi), reply, hi])
        await model.generate([Message.user("Edited"), reply, hi])
        await model.bind_tools(TOOLS).generate([hi, reply, hi])
    assert ["Signed." in str(request.body) for request in server.requests] == [False, True, False, False]


async def test_a_router_gives_one_models_reasoning_to_no_other():
    with ScriptedServer(lambda _: [Reasoning("Private."), "Said."]) as server:
        one, other = (OpenAIChat(name, base_url=server.url, provider="openrouter") for name in ("a/one", "b/other"))
        hi = Message.user("Hi")
        reply = await one.generate([hi])
        for model in one, other:
            await model.generate([hi, reply, hi])
    assert ["Private." in str(request.body) for request in server.requests] == [False, True, False]


USER = {"role": "user", "content": "Hi"}


def looped(call_id="abcdefghi", **fields):
    made = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Done."}
    return [USER, {"role": "assistant", "tool_calls": [made], **fields}, result]


def offering(**parameters):
    return {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", **parameters}}}]}


@pytest.mark.parametrize(
    ("provider", "messages", "fields", "complaint"),
    [
        (None, [USER, {"role": "assistant", "content": ""}, USER], {}, "needs content"),
        (None, [*looped()[:2], USER], {}, "not followed by a result"),
        (None, [USER], offering(), "needs properties"),
        (None, [USER], offering(properties={"a": {"type": "array"}}), "needs items"),
        (
            None,
            [USER | {"content": [{"type": "file", "file": {"file_data": "data:text/csv;base64,eA=="}}]}],
            {},
            "media",
        ),
        ("openai", looped("c" * 41), {}, "call id"),
        ("openai", [USER], {"max_tokens": 5}, "max_tokens"),
        ("groq", looped(reasoning_content="Hm."), {}, "reasoning_content"),
        ("mistral", looped("call_1"), {}, "call id"),
        ("mistral", [*looped(), USER], {}, "cannot follow"),
        ("deepseek", looped(), offering(properties={}), "reasoning_content"),
    ],
)
async def test_the_scripted_server_refuses_what_the_provider_does(provider, messages, fields, complaint):
    with ScriptedServer(lambda _: "ok", provider=provider) as server:
        async with aiohttp.request(
            "POST", f"{server.url}/chat/completions", json={"stream": True, "messages": messages} | fields
        ) as response:
            assert (response.status, complaint in await response.text()) == (400, True)
