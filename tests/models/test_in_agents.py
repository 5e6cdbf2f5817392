"""Model strings, typed output, Failover, and sessions that outlive a refused turn."""

from dataclasses import dataclass, field

import pytest

from greenroom import (
    Agent,
    Approve,
    Chain,
    DefinitionError,
    Failover,
    Message,
    ModelError,
    ModelProfile,
    OpenAIChat,
    OpenAIResponses,
    Reasoning,
    TenantModels,
    ToolCall,
    tool,
)
from greenroom.components.models.openai.providers import chat_dialect
from greenroom.testing import HttpError, ScriptedModel, ScriptedServer, call

pytestmark = [pytest.mark.parametrize("host", ["local"], indirect=True), pytest.mark.usefixtures("host")]
HI = [Message.user("hi")]
VARIABLES = {"openai": "OPENAI", "deepseek": "DEEPSEEK", "openrouter": "OPENROUTER", "ollama": "OLLAMA"}
VARIABLES |= {"anthropic": "ANTHROPIC", "gemini": "GEMINI"}


@tool(idempotent=True)
def look() -> str:
    """Look."""
    return "x" * 8000


@pytest.mark.parametrize("prefix", VARIABLES)
async def test_a_string_names_a_provider_which_gets_only_its_own_key(runner_for, monkeypatch, prefix):
    with ScriptedServer("ok", api_key=f"key-of-{prefix}") as server:
        for name, stem in VARIABLES.items():
            monkeypatch.setenv(f"{stem}_API_KEY", f"key-of-{name}")
            monkeypatch.setenv(f"{'GOOGLE_' * (name == 'gemini')}{stem}_BASE_URL", server.url)
        async with runner_for(Agent("a", f"{prefix}:some-model:8b")) as runner:
            assert (await runner.run("go")).output == "ok"
    (request,) = server.requests
    assert str(request.headers).count("key-of-") == 1
    assert ("input" in request.body) == (prefix == "openai")
    assert (request.body.get("model") or request.model) == "some-model:8b"


@pytest.mark.parametrize(
    "build",
    [
        lambda name: Agent("a", lambda ctx: name),
        lambda name: Agent("a", ScriptedModel(ModelError("Down.")), middleware=[Failover(name)]),
        lambda name: Agent("a", TenantModels(lambda ctx: ModelProfile(name, max_tokens=9))),
        lambda name: Chain(str).then(name, name="model").then(lambda reply: reply.text).compile(),
    ],
)
async def test_a_string_goes_wherever_a_model_does(runner_for, monkeypatch, build):
    with ScriptedServer("ok") as server:
        monkeypatch.setenv("OLLAMA_BASE_URL", server.url)
        async with runner_for(build("ollama:qwen3")) as runner:
            assert (await runner.run("go")).output == "ok"


@pytest.mark.parametrize("name", ["gpt-5", "opnai:gpt-5", "openai:"])
def test_a_bad_string_lists_the_providers(name):
    with pytest.raises(DefinitionError, match="anthropic, gemini"):
        Agent("a", name)


@pytest.mark.parametrize("name", ["x.openai.azure.com", "x.services.ai.azure.com", "x.cognitiveservices.azure.com"])
def test_each_kind_of_azure_host_is_known(name):
    assert chat_dialect(None, name).max_tokens_field == "max_completion_tokens"


async def test_a_key_function_is_asked_before_each_attempt_and_its_keys_are_not_shown():
    tokens = iter(["first-token", "second-token"])
    with ScriptedServer(HttpError(500, "No: second-token", retry_after=0)) as server:
        model = OpenAIResponses("m", base_url=server.url, api_key=lambda: next(tokens), max_retries=1)
        with pytest.raises(ModelError, match=r"No: \*\*\*"):
            await model.generate(HI)
    assert [each.headers["authorization"] for each in server.requests] == ["Bearer first-token", "Bearer second-token"]


@dataclass
class Line:
    item: str
    count: int = 1


@dataclass
class Order:
    lines: list[Line] = field(default_factory=list)
    gift: Line | None = None


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize(
    ("name", "output_type", "reply", "output"),
    [
        ("gpt-5", Order, '{"lines": [{"item": "tea", "count": 2}], "gift": null}', Order([Line("tea", 2)])),
        ("gpt-5", list[int], '{"answer": [1, 2]}', [1, 2]),
        ("gpt-5", dict[str, int], call("final_answer", answer={"a": 1}), {"a": 1}),
        ("gpt-4", int, call("final_answer", answer=1), 1),
    ],
)
async def test_typed_output_is_native_where_it_can_be_enforced(runner_for, kind, name, output_type, reply, output):
    with ScriptedServer(call("look"), reply, provider="openai") as server:
        model = kind(name, base_url=server.url, provider="openai")
        async with runner_for(Agent("a", model, tools=[look], output_type=output_type)) as runner:
            assert (await runner.run("go")).output == output
    native = isinstance(reply, str)
    for request in server.requests:
        assert ("json_schema" in str(request.body), "final_answer" in request.tool_names) == (native, not native)


async def test_a_native_answer_that_does_not_fit_is_corrected(runner_for):
    with ScriptedServer('{"item": "tea", "count": "many"}', '{"item": "tea", "count": 3}') as server:
        model = OpenAIResponses("gpt-5", base_url=server.url, provider="openai")
        async with runner_for(Agent("a", model, output_type=Line)) as runner:
            assert (await runner.run("go")).output == Line("tea", 3)
    assert "count" in server.requests[1].messages[-1].text


@pytest.mark.parametrize("provider", ["groq", "mistral"])
async def test_a_backup_takes_over_a_tool_loop_and_its_typed_output(runner_for, provider):
    first = [Reasoning("Private."), ToolCall("c" * 50, "look", "{}")]
    with (
        ScriptedServer(first, HttpError(503)) as main,
        ScriptedServer("unused", call("final_answer", answer=4), provider=provider) as spare,
    ):
        model = OpenAIChat("gpt-5", base_url=main.url, provider="openai", max_retries=0)
        failover = Failover(OpenAIChat("m", base_url=spare.url, provider=provider))
        async with runner_for(Agent("a", model, tools=[look], output_type=int, middleware=[failover])) as runner:
            assert (await runner.run("go")).output == 4


async def test_an_approved_tools_result_reaches_a_responses_model(runner_for):
    @tool(approval=True)
    def pay() -> str:
        """Pay."""
        return "Paid."

    with ScriptedServer(call("pay"), "Done.") as server:
        async with runner_for(Agent("a", OpenAIResponses("m", base_url=server.url), tools=[pay])) as runner:
            paused = await runner.run("go")
            await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
    assert server.requests[1].body["input"][-1]["output"] == "Paid."


@pytest.mark.parametrize("poison", ["x" * 8000, "look"], ids=["from the user", "from a tool"])
async def test_what_a_model_refuses_is_left_out_of_later_turns(runner_for, poison):
    with ScriptedServer(
        lambda messages: call("look") if messages[-1].text == "look" else "Fine.", window=1000
    ) as server:
        async with runner_for(Agent("a", OpenAIChat("m", base_url=server.url), tools=[look])) as runner:
            results = [await runner.run(text, session="s") for text in ("First", poison, "Second")]
            before = len(server.requests)
            results.append(await runner.run("Third", session="s"))
    assert [result.status for result in results] == ["completed", "failed", "completed", "completed"]
    (last,) = server.requests[before:]
    assert all(words in str(last.body) for words in ("First", "left out", "Second", "Third"))


async def test_a_turn_that_met_a_passing_fault_loses_nothing(runner_for):
    replies = iter([HttpError(500), HttpError(500), "Fine.", HttpError(400), "Fine."])
    with ScriptedServer(lambda _: next(replies)) as server:
        async with runner_for(Agent("a", OpenAIChat("m", base_url=server.url, max_retries=0))) as runner:
            for text in "abcde":
                await runner.run(text, session="s")
            history = await runner.history("s")
    assert [message for message in history if message.role == "user"] == [*map(Message.user, "abcde")]
