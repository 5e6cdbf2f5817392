"""Limits on a model endpoint, and backing off from one that answers 429."""

import asyncio
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from greenroom import (
    Agent,
    AgentTool,
    DefinitionError,
    Message,
    ModelError,
    ModelUnavailable,
    OpenAIChat,
    RateLimit,
    Runner,
    tool,
)
from greenroom.limits import endpoint_queue
from greenroom.limits.limiter import Limiter, loop_limiter
from greenroom.testing import Attempts, HttpError, KeepAlive, ScriptedModel, ScriptedServer, call
from support import call_then_report, until

HI = [Message.user("hi")]
local = pytest.mark.parametrize("host", ["local"], indirect=True)


class Provider(RawTestServer):
    """Admits five calls at once, and answers the rest with 429."""

    def __init__(self, tokens=10):
        super().__init__(self.answer)
        self.tokens, self.busy, self.peak, self.refused, self.arrivals = tokens, 0, 0, 0, []

    def model(self, **options):
        return OpenAIChat("m", base_url=str(self.make_url("/v1")), **options)

    async def answer(self, request):
        self.arrivals.append((await request.json())["messages"][-1]["content"])
        if self.busy == 5:
            self.refused += 1
            return web.Response(status=429, headers={"retry-after": "0.02"})
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        await asyncio.sleep(0.02)
        self.busy -= 1
        usage = {"prompt_tokens": self.tokens, "completion_tokens": 0}
        return web.json_response({"choices": [{"message": {"content": "ok"}}], "usage": usage})


async def fan_out(runner_for, model):
    child = Agent("child", model, description="Works.", replicas=4)
    script = call_then_report(*(call("child", input=f"job {n}") for n in range(100)))
    async with runner_for(Agent("lead", ScriptedModel(script), tools=[AgentTool(child)])) as runner:
        result = await runner.run("go")
    assert result.output.split(" | ") == ["ok"] * 100


async def test_one_limit_holds_for_a_hundred_children_on_four_workers(runner_for):
    async with Provider() as provider:
        await fan_out(runner_for, provider.model(rate_limit=RateLimit(concurrent=5)))
    assert (provider.peak, provider.refused) == (5, 0)


@local
async def test_with_no_limit_set_a_hundred_children_back_off_and_finish(runner_for):
    async with Provider() as provider:
        await fan_out(runner_for, provider.model(max_retries=1))
    assert 0 < provider.refused < 150  # The first burst accounts for up to 95.


@local
async def test_a_limit_of_one_does_not_deadlock_nested_agents(runner_for):
    def script(messages):
        return call_then_report(call("child", input="x"))(messages) if messages[0].text == "go" else "ok"

    with ScriptedServer(script) as server:
        model = OpenAIChat("m", base_url=server.url, rate_limit=RateLimit(concurrent=1))
        lead = Agent("lead", model, tools=[AgentTool(Agent("child", model, description="Works."))])
        async with runner_for(lead) as runner, asyncio.timeout(20):
            assert (await runner.run("go")).output == "ok"


async def test_a_reader_may_call_the_model_between_chunks():
    with ScriptedServer("ok") as server:
        model = OpenAIChat("m", base_url=server.url, rate_limit=RateLimit(concurrent=1))
        async with asyncio.timeout(20):
            assert {(await model.generate(HI)).text async for _ in model.stream(HI)} == {"ok"}


async def test_cancelled_calls_give_up_their_permit_and_their_place():
    with ScriptedServer(Attempts(KeepAlive(), "ok")) as server:
        model = OpenAIChat("m", base_url=server.url, rate_limit=RateLimit(concurrent=1))
        holder, waiter, last = (asyncio.create_task(model.generate(HI)) for _ in range(3))
        await until(lambda: server.open_streams)
        waiter.cancel()
        holder.cancel()
        assert (await asyncio.wait_for(last, 20)).text == "ok"
    assert len(server.requests) == 2


@local
async def test_a_permit_returns_when_its_worker_is_lost(runner_for):
    with ScriptedServer(Attempts(KeepAlive(), "ok")) as server:
        model = OpenAIChat("m", base_url=server.url, rate_limit=RateLimit(concurrent=1))
        async with runner_for(Agent("a", model)) as runner, asyncio.timeout(20):
            run = runner.run("hi")
            await until(lambda: server.open_streams)
            for worker in list(runner.link("default", "any")._host._workers.values()):
                worker._mailbox.close()
            assert (await run).output == "ok"


@pytest.mark.parametrize(
    ("limit", "max_tokens", "admitted"),
    [(RateLimit(requests_per_minute=5), None, 5), (RateLimit(tokens_per_minute=1000), 600, 3)],
)
async def test_runners_on_one_store_share_a_minutes_allowance(location, limit, max_tokens, admitted):
    async with Provider(150) as provider:
        agent = Agent("a", provider.model(rate_limit=limit, max_tokens=max_tokens))
        async with Runner(agent, host="local", store=location) as one, one.elsewhere() as other:
            runs = [runner.run("hi") for runner in (one, other) for _ in range(5)]
            await until(lambda: sum(run.task.done() for run in runs) >= admitted, 20)
            results = await asyncio.gather(*(run.cancel("safe_point", timeout=0.3) for run in runs))
    assert len(provider.arrivals) == sum(each.status == "completed" for each in results) == admitted


@pytest.mark.parametrize("concurrent", [1, 3])
async def test_runners_on_one_store_share_concurrency_and_none_is_starved(location, concurrent):
    async with Provider() as provider:
        agent = Agent("a", provider.model(rate_limit=RateLimit(concurrent=concurrent)))
        async with Runner(agent, host="local", store=location) as busy, busy.elsewhere() as other:
            runs = [busy.run("busy") for _ in range(40 * concurrent)]
            await until(lambda: provider.arrivals)
            await asyncio.gather(other.run("other"), *runs)
    assert provider.peak == concurrent
    assert provider.arrivals.index("other") < 35 * concurrent


@local
async def test_a_model_with_no_limit_asks_for_no_permit(runner_for, monkeypatch):
    monkeypatch.setattr(Limiter, "acquire", None)
    async with Provider() as provider, runner_for(Agent("a", provider.model())) as runner:
        assert (await runner.run("hi")).output == "ok"


@pytest.mark.parametrize(
    ("limit", "max_tokens", "tokens", "admitted"),
    [
        (RateLimit(requests_per_minute=3), None, 10, 3),
        (RateLimit(tokens_per_minute=1000), 600, 150, 3),  # The estimates alone would admit one.
        (RateLimit(tokens_per_minute=1000, concurrent=1), None, 600, 2),
        (RateLimit(tokens_per_minute=1000), 5000, 5000, 1),
    ],
)
async def test_a_minutes_allowance_goes_in_order_and_the_rest_wait(monkeypatch, limit, max_tokens, tokens, admitted):
    now = time.monotonic()
    monkeypatch.setattr(endpoint_queue, "monotonic", lambda: now)
    monkeypatch.setattr(endpoint_queue, "MINUTE", 0.02)
    async with Provider(tokens) as provider:
        model = provider.model(rate_limit=limit, max_tokens=max_tokens)
        calls = [asyncio.create_task(model.generate([Message.user(str(n))])) for n in range(admitted + 1)]
        await asyncio.wait_for(asyncio.gather(*calls[:-1]), 20)
        await asyncio.wait(calls[-1:], timeout=0.05)
        assert sorted(provider.arrivals) == [str(n) for n in range(admitted)]
        now += 1
        await asyncio.wait_for(calls[-1], 20)


@local
async def test_a_429_holds_back_other_workers_until_things_are_calm(runner_for, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr(endpoint_queue, "monotonic", lambda: now)
    with ScriptedServer(Attempts(HttpError(429, retry_after=0.02), "ok")) as server:
        model = OpenAIChat("m", base_url=server.url, api_key="sk-not-a-real-key")
        async with runner_for(Agent("a", model, replicas=2)) as runner:
            direct = asyncio.ensure_future(runner.run("hi"))
            workers = runner.link("default", "any")._host._workers.values()
            await until(lambda: all(each._permits.throttling for each in workers))
            assert "sk-" not in str([each._permits.throttling for each in workers])
            running = asyncio.ensure_future(runner.run("hi"))
            await asyncio.wait([running], timeout=0.2)
            assert len(server.requests) == 1
            now += 1
            await asyncio.gather(direct, running)
            now += endpoint_queue.CALM_SECONDS
            await asyncio.gather(runner.run("hi"), runner.run("hi"))
            monkeypatch.setattr(endpoint_queue.EndpointQueue, "join", None)
            assert (await runner.run("hi")).output == "ok"


@pytest.mark.parametrize(("max_retries", "requests"), [(0, 1), (2, 23)])
async def test_throttling_spends_no_retries_up_to_a_bound(max_retries, requests):
    with ScriptedServer(HttpError(429, retry_after=0)) as server, pytest.raises(ModelError, match="429"):
        await OpenAIChat("m", base_url=server.url, max_retries=max_retries).generate(HI)
    assert len(server.requests) == requests


async def test_an_exhausted_quota_is_not_throttling():
    async def broke(request):
        return web.json_response({"error": {"type": "insufficient_quota", "message": "None left"}}, status=429)

    async with RawTestServer(broke) as server:
        with pytest.raises(ModelUnavailable, match="Add credit"):
            await OpenAIChat("m", base_url=str(server.make_url("/v1"))).generate(HI)
    assert not loop_limiter().throttling


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "5"])
def test_a_bad_limit_is_refused(bad):
    with pytest.raises(DefinitionError, match="whole number"):
        RateLimit(concurrent=bad)
    with pytest.raises(DefinitionError, match="is a RateLimit"):
        OpenAIChat("m", rate_limit=bad)


@local
async def test_tools_that_stream_on_loops_of_their_own_share_the_limit(runner_for):
    async with Provider() as provider:
        model = provider.model(rate_limit=RateLimit(concurrent=1))

        async def read():
            return len([chunk async for chunk in model.stream(HI)])

        @tool
        def consult() -> int:
            """Ask the model."""
            return asyncio.run(read())

        script = call_then_report(*[call("consult")] * 4)
        async with runner_for(Agent("a", ScriptedModel(script), tools=[consult])) as runner:
            await runner.run("go")
    assert (provider.peak, len(provider.arrivals)) == (1, 4)


async def test_one_keys_limit_and_throttling_hold_up_no_other_key():
    with ScriptedServer(Attempts(HttpError(429, retry_after=100), "ok")) as server:
        limit = RateLimit(requests_per_minute=1)
        first, second = (OpenAIChat("m", base_url=server.url, api_key=key, rate_limit=limit) for key in "ab")
        throttled = asyncio.create_task(first.generate(HI))
        await until(lambda: loop_limiter().throttling)
        assert (await asyncio.wait_for(second.generate(HI), 10)).text == "ok"
        throttled.cancel()
