"""A job that takes an earlier one's replies, by the count of requests that reach the model."""

import asyncio
import json
from dataclasses import replace
from itertools import count

import pytest

from greenroom import (
    Agent,
    BaseAgent,
    Conflict,
    InvalidInput,
    Limits,
    Message,
    Middleware,
    OpenAIChat,
    Price,
    Redact,
    RunNotFound,
    Summarize,
    Text,
    tool,
)
from greenroom.testing import Raw, ScriptedModel, ScriptedServer, call

local = pytest.mark.parametrize("host", ["local"], indirect=True)


def numbering(effects):
    """A model that never says the same twice, and calls a tool first."""
    numbers = count(1)

    def decide(messages):
        effects.add("asked")
        return f"Reply {next(numbers)}" if messages[-1].role == "tool" else call("look", word=messages[-1].text)

    return decide


def looker(effects, found=str.upper, **options):
    @tool(**options)
    def look(word: str) -> str:
        """Find a word."""
        effects.add("looked")
        return found(word)

    return look


async def outputs(runner, job_id, rows=("a", "b"), **options):
    return {(item.key, item.sample): item.result.output async for item in runner.map(rows, job_id=job_id, **options)}


async def test_each_sample_gets_its_own_replies_free_and_runs_its_tools(runner_for, effects):
    with ScriptedServer(numbering(effects)) as server:
        model = OpenAIChat("any", base_url=server.url, price=Price(input=1, output=1))
        async with runner_for(Agent("solver", model, tools=[looker(effects)])) as runner:
            first = await outputs(runner, "first", samples=2)
            free = Limits(model_calls=0, cost=0)
            assert await outputs(runner, "second", samples=2, reuse="first", limits=free) == first
            assert (len(set(first.values())), len(server.requests), effects.count("looked")) == (4, 8, 8)
            usage = (await runner.report("second")).usage
            assert (usage.model_calls, usage.tokens, usage.tool_calls) == (0, 0, 4)
            assert [each.reused for each in await runner.requests("second:1")] == [True, True]

            third = await outputs(runner, "third", samples=3, reuse="second")
            assert first.items() < third.items() and len(server.requests) == 12
            await runner.fork("third:1", at=1)
            assert len(server.requests) == 14


@local
async def test_only_requests_that_differ_are_paid_for(runner_for, effects):
    model = ScriptedModel(numbering(effects))
    async with runner_for(Agent("solver", model, tools=[looker(effects)])) as runner:
        first = await outputs(runner, "first")
    fixed = looker(effects, lambda word: "A" if word == "a" else "fixed")
    async with runner_for(Agent("solver", model, tools=[fixed])) as runner:
        second = await outputs(runner, "second", reuse="first")
        assert ([second[key] == first[key] for key in sorted(first)], effects.count("asked")) == ([True, False], 5)
        await outputs(runner, "swapped", rows=("b", "a"), reuse="first")
        assert effects.count("asked") == 9
    async with runner_for(Agent("solver", model, instruction="Be brief.", tools=[fixed])) as runner:
        with pytest.raises(Conflict, match="--reuse first"):
            await outputs(runner, "first")
        await outputs(runner, "brief", reuse="first")
    assert effects.count("asked") == 13


@local
async def test_nothing_is_taken_from_another_tenant(runner_for, effects):
    async with runner_for(Agent("solver", ScriptedModel(numbering(effects)), tools=[looker(effects)])) as runner:
        await outputs(runner, "first", tenant="acme")
        with pytest.raises(RunNotFound, match="no job 'first' to reuse"):
            await outputs(runner, "second", reuse="first", tenant="bolt")
        with pytest.raises(InvalidInput, match="itself"):
            await outputs(runner, "first", reuse="first", tenant="acme")
        await outputs(runner, "first", limit=1, tenant="bolt")
        await outputs(runner, "second", reuse="first", tenant="bolt")
    assert effects.count("asked") == 4 + 2 + 2


class Vote(BaseAgent):
    """Asks one thing several times, before and after a pause."""

    def __init__(self, voter):
        super().__init__("vote", subagents=[voter])

    async def run(self, messages, ctx):
        votes = await asyncio.gather(*(self.subagents[0].invoke("Pick") for _ in range(3)))
        await ctx.ask("Go on?", bool)
        # A step of its own gives these an address that the earlier job does not have.
        more = await ctx.step(ctx.run_id.partition(":")[0], lambda: self.subagents[0].invoke("Pick"), idempotent=True)
        return " ".join([*votes, more])


@local
async def test_another_runner_goes_on_with_the_submitter_gone_and_gives_each_reply_once(runner_for):
    numbers, found = count(1), []
    root = Vote(Agent("voter", ScriptedModel(lambda _: str(next(numbers)))))
    for job_id, reuse in ("first", None), ("second", "first"):
        async with runner_for(root) as runner:
            [item async for item in runner.map(["x"], job_id=job_id, reuse=reuse)]
        async with runner_for(root) as worker:
            (question,) = await worker.interrupts()
            found.append((await worker.resume(question.run_id, {question.id: True})).output)
    assert found[0] == found[1] and sorted(found[0].split()) == ["1", "2", "3", "4"] and next(numbers) == 5


class Sign(Middleware):
    async def after_model(self, reply, ctx):
        return None if reply.tool_calls else replace(reply, content=(Text(f"{reply.text}, signed"),))


@local
async def test_middleware_is_never_given_a_reply_that_it_has_changed_already(runner_for, effects):
    solver = Agent("solver", ScriptedModel(numbering(effects)), tools=[looker(effects)], middleware=[Sign()])
    async with runner_for(solver) as runner:
        await outputs(runner, "first", rows=["a"])
        assert await outputs(runner, "second", rows=["a"], reuse="first") == {("1", 0): "Reply 2, signed"}
    assert effects.count("asked") == 3


@local
async def test_summaries_fall_where_they_did_and_token_ids_are_kept(runner_for, effects):
    turns = count(1)

    def decide(messages):
        if "notes" in messages[0].text:
            return "Looked for mail."
        function = {"name": "look", "arguments": '{"word": "ann@example.com"}'}
        delta = (
            {"content": "Done."} if (turn := next(turns)) > 5 else {"tool_calls": [{"index": 0, "function": function}]}
        )
        # Only the server's own count shows that the history is too long.
        usage = {"prompt_tokens": 900 if turn == 4 else 10, "completion_tokens": 1}
        choice = {"delta": delta, "logprobs": {"content": [{"logprob": -turn}]}, "finish_reason": "stop"}
        event = {"prompt_token_ids": [*range(min(turn, 7 - turn)), 99], "choices": [choice], "usage": usage}
        return Raw(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode())

    with ScriptedServer(decide) as server:
        middleware = [Summarize(context_tokens=1000), Redact(r"\w+@example\.com")]
        look = looker(effects, lambda word: "bob@example.com " * 30)
        solver = Agent("solver", OpenAIChat("any", base_url=server.url), tools=[look], middleware=middleware)
        async with runner_for(solver) as runner:
            await outputs(runner, "first", rows=["a"])
            await outputs(runner, "second", rows=["a"], reuse="first")
            first, second = await runner.requests("first:1"), await runner.requests("second:1")
    assert len(server.requests) == len(first) == 7
    assert [replace(each, cursor=0, reused=True) for each in first] == [replace(each, cursor=0) for each in second]


@local
async def test_a_judge_is_paid_only_for_outputs_that_changed(runner_for, effects):
    judge = Agent("judge", ScriptedModel(lambda _: effects.add("judged") or "1"))

    async def score(row, result):
        return int(await judge.invoke([Message.user(result.output)]))

    async with runner_for(Agent("solver", ScriptedModel(numbering(effects)), tools=[looker(effects)])) as runner:
        await outputs(runner, "first", score=score)
        await outputs(runner, "second", rows=("a", "c"), score=score, reuse="first")
        assert (await runner.report("second")).scored == 2
    assert effects.count("judged") == 3
