"""What calls cost, and limits on that."""

import asyncio
import json
import random
import subprocess
import sys
from decimal import Decimal

import genai_prices
import pytest

from greenroom import (
    Agent,
    AgentTool,
    ChatModel,
    Chunk,
    DefinitionError,
    Failover,
    InvalidInput,
    Limits,
    Message,
    ModelError,
    OpenAIChat,
    Price,
    Runner,
    Text,
    Usage,
)
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.testing import Raw, ScriptedModel, ScriptedServer, call

DOLLAR_A_TOKEN = Price(input=1_000_000, output=1_000_000)


class Billed(ChatModel):
    """Reports this usage. It names a URL, to be priced by, and connects to nothing."""

    def __init__(self, usage, name="billed", url="", price=None, max_tokens=None):
        self.usage, self.name, self.price, self.max_tokens = usage, name, price, max_tokens
        self.endpoints, self.asked = [Endpoint(url)], []

    async def attempt(self, request):
        self.asked.append(request)
        await asyncio.sleep(0)
        yield Chunk(((0, Text("Done.")),), "stop", self.usage)


async def cost_of(model):
    return (await model.generate([Message.user("Hi")])).usage.cost


def reply_with(usage):
    event = {"choices": [{"delta": {"content": "Done."}, "finish_reason": "stop"}], "usage": usage}
    return Raw(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode())


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.anthropic.com", "claude-sonnet-4-5"),
        ("https://api.openai.com/v1", "gpt-5"),
        ("https://generativelanguage.googleapis.com", "gemini-2.5-pro"),
    ],
)
async def test_a_listed_model_costs_what_genai_prices_says(url, name):
    draw = random.Random(name).randrange
    for _ in range(30):
        fresh, read, written, output = draw(1, 200_000), draw(100_000), draw(100_000), draw(10_000)
        prompt = fresh + read + written
        theirs = genai_prices.Usage(
            input_tokens=prompt, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
        )
        model = Billed(Usage(prompt, output, read, cache_write_tokens=written), name, url, DOLLAR_A_TOKEN)
        assert await cost_of(model) == genai_prices.calc_price(theirs, name, provider_api_url=url).total_price


async def test_the_providers_figure_comes_first_and_the_models_own_price_last():
    usage = Usage(1000, 100, 200, cache_write_tokens=300)
    price = Price(input=2, output=10, cache_read=0.1, cache_write="2.5")
    assert await cost_of(Billed(Usage(5, 5, cost=Decimal(7)), "gpt-5", "https://api.openai.com/v1", price)) == 7
    assert await cost_of(Billed(usage, "unlisted", "https://api.openai.com/v1", price)) == Decimal("0.00277")
    assert await cost_of(Billed(usage, "gpt-5", "https://models.example/v1")) is None
    assert await cost_of(Billed(usage, price=Price(input=0, output=0))) == 0


@pytest.mark.parametrize(
    ("reported", "expected"),
    [
        ({"cost": 0.00014}, Usage(10, 5, model_calls=1, cost=Decimal("0.00014"))),
        (
            {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            Usage(10, 5, model_calls=1, cost=Decimal("2.1")),
        ),
        ({"cost": "plenty"}, Usage(10, 5, model_calls=1)),
        ({"total_tokens": 115}, Usage(10, 105, reasoning_tokens=100, model_calls=1)),
        ({"prompt_tokens_details": {"cache_write_tokens": 4}}, Usage(10, 5, model_calls=1, cache_write_tokens=4)),
    ],
)
async def test_what_a_server_reports_is_read(reported, expected):
    with ScriptedServer(reply_with({"prompt_tokens": 10, "completion_tokens": 5} | reported)) as server:
        assert (await OpenAIChat("m", base_url=server.url).generate([Message.user("Hi")])).usage == expected


async def test_usage_that_is_not_reported_is_estimated_priced_and_limited(runner_for):
    def look() -> str:
        return "word " * 800

    with ScriptedServer(lambda _: call("look")) as server:
        model = OpenAIChat("m", base_url=server.url, options={"stream_options": None}, price=DOLLAR_A_TOKEN)
        async with runner_for(Agent("a", model, tools=[look])) as runner:
            result = await runner.run("Go", limits=Limits(tokens=25_000))
            replies = [each.usage for each in await runner.messages(result.run_id) if each.usage]
    sent = sum(len(json.dumps(request.body)) // 4 for request in server.requests)
    assert result.error.code == "limit" and 0.8 * sent < result.usage.tokens <= 25_000
    assert result.usage.cost == result.usage.tokens == sum(replies, Usage()).cost


async def test_cost_adds_up_by_agent_run_session_and_tenant(runner_for):
    clerk = Agent("clerk", Billed(Usage(3, 4), price=DOLLAR_A_TOKEN), description="Files.")
    script = ScriptedModel(call("clerk", input="File it"), "Filed.", "Again.", price=Price(input="0.1", output=0.3))
    async with runner_for(Agent("lead", script, tools=[AgentTool(clerk)])) as runner:
        first, second = await runner.run("Go", session="s"), await runner.run("More", session="s")
        other = await runner.run("Go")
        lead = first.usage_by_agent["lead"]
        assert lead.cost == Decimal(lead.input_tokens + 3 * lead.output_tokens) / 10_000_000
        assert first.usage_by_agent["clerk"].cost == 7 and first.usage.cost == 7 + lead.cost
        assert (await runner.summary(first.run_id)).usage == first.usage
        assert await runner.usage(session="s") == (await runner.sessions())[0].usage == first.usage + second.usage
        assert (await runner.usage()).cost == first.usage.cost + second.usage.cost + other.usage.cost


async def test_one_unknown_price_makes_the_total_unknown(runner_for):
    clerk = Agent("clerk", Billed(Usage(3, 4)), description="Files.")
    script = ScriptedModel(call("clerk", input="File it"), "Filed.", price=DOLLAR_A_TOKEN)
    async with runner_for(Agent("lead", script, tools=[AgentTool(clerk)])) as runner:
        result = await runner.run("Go")
        assert result.usage_by_agent["lead"].cost > 0
        assert result.usage.cost is result.usage_by_agent["clerk"].cost is (await runner.usage()).cost is None
        assert sum(result.usage_by_agent.values(), Usage()) == result.usage


async def test_a_backup_is_charged_at_its_own_price(runner_for):
    broken = ScriptedModel(ModelError("Down."), price=Price(input=1, output=1))
    async with runner_for(
        Agent("a", broken, middleware=[Failover(Billed(Usage(3, 4), price=DOLLAR_A_TOKEN))])
    ) as runner:
        assert (await runner.run("Go")).usage == Usage(3, 4, model_calls=2, cost=Decimal(7))


async def test_parallel_calls_cannot_overspend_together_and_a_higher_limit_goes_on(runner_for):
    model = Billed(Usage(1, 100), price=Price(input=0, output=10_000), max_tokens=100)
    clerk = Agent("clerk", model, description="Files.")
    script = ScriptedModel([call("clerk", input=str(n)) for n in range(8)], "Filed.", price=Price(input=0, output=0))
    async with runner_for(Agent("lead", script, tools=[AgentTool(clerk)])) as runner:
        stopped = await runner.run("Go", limits=Limits(cost=3.5))
        assert stopped.usage.cost == 3 and "limit of $3.5" in stopped.error.message
        done = await runner.resume(stopped.run_id, limits=Limits(cost=Decimal(8)))
        assert (done.output, done.usage.cost) == ("Filed.", 8)


async def test_a_limit_on_cost_starts_no_call_whose_price_is_unknown(store):
    model = Billed(Usage(1, 1))
    async with Runner(Agent("a", model), host="local", store=store) as runner:
        result = await runner.run("Go", limits=Limits(cost=100))
    assert "price=Price(" in result.error.message and model.asked == []


@pytest.mark.parametrize("amount", [-1, float("nan"), float("inf"), "a lot", True, [1]])
def test_what_is_no_amount_of_money_is_refused(amount):
    with pytest.raises(InvalidInput, match="dollars"):
        Limits(cost=amount)
    with pytest.raises(DefinitionError, match="dollars"):
        Price(input=amount, output=1)
    with pytest.raises(DefinitionError, match="dollars"):
        OpenAIChat("m", price=amount)


def test_a_local_model_never_loads_the_table_of_prices(store):
    program = f"""
import sys
from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel
assert Runner(Agent("a", ScriptedModel("Hi")), host="local", store={store!r}).run_sync("Go").output == "Hi"
assert "genai_prices" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
