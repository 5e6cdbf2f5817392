"""Every way in which a reply or a request can end, and what a model of one's own inherits."""

import asyncio
import ssl
from dataclasses import dataclass
from itertools import count

import pytest
from responses_streams import reply, said
from test_dialects import DONE, delta, event, fragment, read

from greenroom import (
    Agent,
    ChatModel,
    Chunk,
    ContextOverflow,
    Message,
    ModelError,
    ModelUnavailable,
    OpenAIChat,
    OpenAIResponses,
    ProviderBlock,
    RateLimit,
    Reasoning,
    RequestFailed,
    Text,
    ToolSpec,
    Usage,
)
from greenroom.components.models.transport import connections, route
from greenroom.components.models.transport.failures import unreachable
from greenroom.testing import Attempts, Finish, HttpError, Raw, ScriptedModel, ScriptedServer

HI = [Message.user("hi")]
pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)
STOP = Chunk(((0, Text("ok")),), "stop")


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch, host):
    monkeypatch.setattr(route, "_LONGEST_BACKOFF", 0)


async def outcome(runner_for, model):
    async with runner_for(Agent("a", model)) as runner:
        result = await runner.run("go")
    return result.output if result.status == "completed" else result.error.code


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize(
    ("ending", "expected", "requests"),
    [
        (["Half", Finish("length")], "limit", 1),
        (["Half", Finish("content_filter")], "model", 1),
        (["Half", Finish("insufficient_system_resource")], "Whole.", 2),
        (["Half", Finish("function_call_filter: MALFORMED_FUNCTION_CALL")], "Whole.", 2),
        ([], "Whole.", 2),
        ([Reasoning("Hm."), " \n"], "Whole.", 2),
    ],
)
async def test_only_a_whole_reply_completes_a_run(runner_for, kind, ending, expected, requests):
    replies = iter([ending, "Whole."])
    with ScriptedServer(lambda _: next(replies)) as server:
        assert await outcome(runner_for, kind("m", base_url=server.url)) == expected
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("kind", "script", "expected"),
    [
        (OpenAIChat, ["Half", Finish("model_length")], "limit"),
        (OpenAIChat, ["Half", Finish("content_filter: PROHIBITED_CONTENT")], "model"),
        (OpenAIChat, ["Whole.", Finish("eos")], "Whole."),
        (OpenAIChat, Raw(delta(refusal="I cannot.") + delta("stop") + DONE), "model"),
        (OpenAIResponses, reply(said("") | {"content": [{"type": "refusal", "refusal": "I cannot."}]}), "model"),
    ],
)
async def test_a_providers_own_word_for_an_ending_is_understood(runner_for, kind, script, expected):
    with ScriptedServer(script) as server:
        assert await outcome(runner_for, kind("m", base_url=server.url)) == expected
    assert len(server.requests) == 1


async def test_a_model_that_stays_empty_is_told_so_and_then_fails(runner_for):
    with ScriptedServer("") as server:
        assert await outcome(runner_for, OpenAIChat("m", base_url=server.url)) == "model"
    assert ["was empty" in request.messages[-1].text for request in server.requests] == [False, True, True, True]
    assert await outcome(runner_for, ScriptedModel("")) == "model"


async def test_a_paused_turn_goes_on_and_its_text_is_one_answer(runner_for):
    model = ScriptedModel(["Searching. ", Finish("pause")], [ProviderBlock("search", {}), Finish("pause")], "Found.")
    assert await outcome(runner_for, model) == "Searching. Found."


async def test_pauses_are_not_taken_for_wrong_answers(runner_for):
    model = ScriptedModel(*[["Searching.", Finish("pause")]] * 4, '{"answer": 4}')
    async with runner_for(Agent("a", model, output_type=int)) as runner:
        assert (await runner.run("go")).output == 4


async def test_a_call_that_the_server_could_not_parse_is_corrected():
    failed = Raw(event(error={"code": "tool_use_failed", "status_code": 400, "message": "/n: expected integer"}))
    with ScriptedServer(lambda messages: "ok" if "expected integer" in messages[-1].text else failed) as server:
        assert (await OpenAIChat("m", base_url=server.url).generate(HI)).text == "ok"


@pytest.mark.parametrize("again", [{}, {"name": "f"}, {"name": "f", "id": "a"}, {"id": "a"}])
@pytest.mark.parametrize("real", [['{"n": 1}'], ['{"n"', ": 1}"], ["{}", '{"n": 1}']])
async def test_a_placeholder_and_its_arguments_are_one_call(again, real):
    pieces = [fragment(arguments=piece, index=0, **again) for piece in real]
    calls = (await read(fragment("f", "{}", index=0, id="a"), *pieces, DONE)).tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("f", '{"n": 1}')]


@pytest.mark.parametrize("fields", [[{"index": 0}, {"index": 1}], [{"id": "a"}, {"id": "b"}], [{}, {}]])
async def test_two_calls_with_no_arguments_stay_two(fields):
    calls = (await read(*(fragment("f", "{}", **given) for given in fields), DONE)).tool_calls
    assert [call.arguments for call in calls] == ["{}", "{}"]


@pytest.mark.parametrize(
    ("status", "message", "kind", "words"),
    [
        (403, "Your input was flagged by moderation.", ModelError, "moderation refused"),
        (403, "Country, region, or territory not supported", ModelUnavailable, "from here"),
        (400, "Function tools are not supported here. Use /v1/responses.", ModelUnavailable, "OpenAIResponses"),
        (429, "Request too large for m: Limit 30000, Requested 41000.", ModelError, "Shorten the prompt"),
        (413, "Request too large for model m on tokens per minute", ModelError, "Shorten the prompt"),
    ],
)
async def test_a_hopeless_request_fails_at_once_with_its_fix(status, message, kind, words):
    with ScriptedServer(HttpError(status, message)) as server, pytest.raises(ModelError, match=words) as caught:
        await OpenAIChat("m", base_url=server.url).generate(HI)
    assert (type(caught.value), len(server.requests)) == (kind, 1)


async def test_an_overload_is_an_outage_and_a_long_wait_is_reported():
    with ScriptedServer(HttpError(529, retry_after=3600)) as server, pytest.raises(ModelUnavailable, match="3600 s"):
        await OpenAIChat("m", base_url=server.url).generate(HI)


def test_a_bad_certificate_is_not_retried_or_blamed_on_the_server():
    error = ConnectionError()
    error.__cause__ = ssl.SSLCertVerificationError("self-signed certificate")
    failure = unreachable(error)
    assert not failure.retryable and "SSL_CERT_FILE" in failure.mend


@pytest.mark.parametrize(
    ("message", "window"),
    [
        ("This model's maximum context length is 32000 tokens. You sent 40000.", 32000),
        ("prompt is too long: 210000 tokens > 200000 maximum", 200000),
        ("The input token count (9000) exceeds the maximum number of tokens allowed (8192).", 8192),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context length", 32768),
        ("request (9000 tokens) exceeds the available context size (4096 tokens)", 4096),
        ("Your input exceeds the context window of this model.", None),
    ],
)
async def test_an_overflow_gives_the_window_if_the_provider_did(message, window):
    with ScriptedServer(HttpError(400, message)) as server, pytest.raises(ContextOverflow) as caught:
        await OpenAIChat("m", base_url=server.url).generate(HI)
    assert caught.value.window == window


async def test_too_many_tools_are_refused_before_any_request():
    tools = [ToolSpec(f"f{number}", "", {}) for number in range(129)]
    with ScriptedServer("ok") as server, pytest.raises(ModelError, match=r"at most 128 tools, not 129.*ToolSearch"):
        await OpenAIChat("m", base_url=server.url, provider="openai").bind_tools(tools).generate(HI)
    assert not server.requests


@pytest.mark.parametrize("piece", [delta(content="again " * 50), b"x" * 300], ids=["text", "one line"])
async def test_an_endless_reply_is_cut_and_not_retried(monkeypatch, piece):
    monkeypatch.setattr(route, "MAX_VALUE_BYTES", 1000)
    monkeypatch.setattr(connections, "LONGEST_EVENT", 2000)
    with ScriptedServer(Attempts([Raw(piece)] * 20, "ok")) as server, pytest.raises(ModelError, match="be stored"):
        await OpenAIChat("m", base_url=server.url).generate(HI)


class Own(ChatModel):
    name = "own"

    def __init__(self, *attempts):
        self.attempts = iter(attempts)

    async def attempt(self, request):
        for step in next(self.attempts):
            if isinstance(step, Exception):
                raise step
            yield await step() if callable(step) else step


async def test_only_one_wait_for_the_server_counts_towards_the_idle_timeout():
    word = Chunk(((0, Text("word ")),))
    model = Own([*[lambda: asyncio.sleep(0.02, word)] * 30, STOP])
    model.idle_timeout, model.max_retries, heard = 0.4, 0, []
    async for chunk in model.stream(HI):
        heard.append(chunk.text)
        if len(heard) == 1:
            await asyncio.sleep(0.9)
    assert "".join(heard) == "word " * 30 + "ok"


async def test_a_model_of_ones_own_is_retried_after_a_failure_a_silence_and_a_cut():
    half = Chunk(((0, Text("half")),))
    model = Own([RequestFailed("is busy", retryable=True)], [half, asyncio.Event().wait], [half], [STOP])
    model.idle_timeout = 0.05
    answer = await model.generate(HI)
    assert (answer.text, answer.usage.model_calls) == ("ok", 3)
    with pytest.raises(ModelError, match=r"^Model 'own' is closed\. Come back\.$"):
        await Own([RequestFailed("is closed", "Come back.")]).generate(HI)


async def test_a_model_of_ones_own_keeps_to_its_rate_limit():
    clock, spans = count(), []

    async def work():
        start = next(clock)
        await asyncio.sleep(0)
        spans.append(next(clock) - start)
        return STOP

    model = Own(*[[work]] * 5)
    model.rate_limit = RateLimit(concurrent=1)
    await asyncio.gather(*(model.generate(HI) for _ in range(5)))
    assert spans == [1] * 5


async def test_a_subclass_that_implements_only_stream_still_works(runner_for):
    class Streaming(ChatModel):
        name = "streaming"

        async def stream(self, messages):
            yield Chunk(((0, Text(messages[-1].text.upper())),))

    assert await outcome(runner_for, Streaming()) == "GO"


async def test_a_model_that_implements_only_stream_keeps_its_fields_and_its_own_counts(runner_for):
    @dataclass
    class Wordy(ChatModel):
        name: str
        words: int

        async def stream(self, messages):
            yield Chunk(((0, Text("word " * self.words)),), usage=Usage(3, 2))

    assert (await Wordy("wordy", 100).generate(HI)).usage == Usage(3, 2, model_calls=1)
    async with runner_for(Agent("a", Wordy("wordy", 100))) as runner:
        assert (await runner.run("hi")).usage == Usage(3, 2, model_calls=1)
