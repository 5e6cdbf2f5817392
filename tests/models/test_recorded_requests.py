"""The record of a model request equals what the server received, and takes little room."""

import json
import random
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from greenroom import (
    Agent,
    AgentTool,
    Approve,
    Context,
    Message,
    Middleware,
    OpenAIChat,
    OpenAIResponses,
    RetryModel,
    Runner,
    StoreError,
    Summarize,
    tool,
)
from greenroom.testing import HttpError, Raw, ScriptedModel, ScriptedServer, call


def look(size: int) -> str:
    """Look at something."""
    return random.Random(size).randbytes(size).hex()


@tool(approval=True)
def pay() -> str:
    """Pay."""
    return "Paid to SECRET."


class Meddler(Middleware):
    """Edits history for good, and each request for once."""

    async def before_model(self, messages, ctx):
        return [Message.user(f"Note {len(messages)}"), *messages[1:]] if len(messages) % 5 == 0 else None

    async def wrap_model(self, request, call_next, ctx):
        count = len(request.messages)
        copies = [replace(each) for each in request.messages]
        tools = request.tools[::-1] if count % 3 else request.tools
        return await call_next(replace(request, instruction=f"Turn {count // 4}.", messages=copies, tools=tools))


class Censor(Middleware):
    def screen(self, text):
        return text.replace("SECRET", "[hidden]")


def said(messages):
    return [
        (each.role, each.text, each.tool_calls, [(result.call_id, result.text) for result in each.tool_results])
        for each in messages
    ]


def as_recorded(request):
    tools = [(each.name, each.description) for each in request.tools]
    return request.model, request.settings.get("temperature"), tools, said(request.messages)


def as_received(request):
    tools = [(each["function"]["name"], each["function"]["description"]) for each in request.body.get("tools", ())]
    return request.body["model"], request.body.get("temperature"), tools, said(request.messages)


def rows_in(store, table):
    with closing(sqlite3.connect(store)) as database:
        return database.execute(f"SELECT * FROM {table}").fetchall()


def bytes_in(store):
    rows = (row for table in ("journal", "large_values", "blobs", "blob_uses") for row in rows_in(store, table))
    return sum(len(cell) if isinstance(cell, bytes) else 8 for row in rows for cell in row)


@pytest.mark.parametrize("seed", range(8))
async def test_every_request_is_recorded_as_it_was_received(seed, store):
    chance = random.Random(seed)

    async def steer(ctx: Context) -> str:
        """Send the run a message."""
        await runner.steer("chat", "Hurry, SECRET agent.")
        return "Sent."

    def decide(messages):
        offered = server.requests[-1].tool_names
        if not offered or chance.random() < 0.2:
            return chance.choice(["Done.", "Done.", "Rejected.", look(400)])
        arguments = {"look": {"size": chance.choice([1, 2, 100, 700, 9000])}, "clerk": {"input": "File this."}}
        name = chance.choice([*offered, "look"])
        # A repeated id would be renamed on its way out.
        return replace(call(name, **arguments.get(name, {})), id=f"call_{len(server.requests)}")

    with ScriptedServer(decide) as server:
        model = OpenAIChat("m", base_url=server.url, options={"temperature": 0.5})
        retry = RetryModel(9, reject=lambda reply: reply.text == "Rejected." and "Say more.")
        middleware = [
            each for each in (Summarize(context_tokens=1500), Meddler(), Censor(), retry) if chance.random() < 0.6
        ]
        clerk = Agent("clerk", model, description="Files.", tools=[look], max_iterations=99)
        expert = Agent("expert", model, description="Knows.", instruction=look(300), tools=[look], max_iterations=99)
        lead = Agent(
            "lead",
            model,
            instruction="Keep the SECRET.",
            tools=[look, pay, steer, AgentTool(clerk)],
            subagents=[expert],
            middleware=middleware,
            max_iterations=99,
        )
        recorded = []
        async with Runner(lead, host="local", store=store) as runner:
            for turn in range(6):
                result = await runner.run(f"Question {turn}", session="chat" if turn % 3 else None)
                while result.status == "paused":
                    result = await runner.resume(result.run_id, {each.id: Approve() for each in result.interrupts})
                assert result.status == "completed", result.error
                recorded += await runner.requests(result.run_id)
    assert [*map(as_recorded, recorded)] == [*map(as_received, server.requests)]


async def test_forks_keep_their_requests_and_pruning_leaves_nothing(location):
    def decide(messages):
        return "Done." if messages[-1].role == "tool" else call("look", size=len(messages) * 900)

    agent = Agent("a", ScriptedModel(decide), instruction=look(9999), tools=[look])
    async with Runner(agent, host="local", store=location) as runner:
        for turn in range(5):
            last = await runner.run(f"Question {turn}", session="chat")
        originals = await runner.requests(last.run_id)
        fork = await runner.fork(last.run_id, at=originals[0].cursor)
        assert await runner.requests(last.run_id, address=originals[1].address) == originals[1:]
        age = (await runner.summary(fork.run_id)).updated_at - (await runner.summary(last.run_id)).updated_at
        records = await runner.store.records((await runner.store.find("default", fork.run_id)).key)
        setup = next(each for each in records if (each.kind, each.phase) == ("model", "done")).body.requests[0].setup
        assert await runner.store.prune("default", (await runner.summary(last.run_id)).updated_at + age / 2) == 5
        kept = await runner.requests(fork.run_id)
        assert [(each.digest, each.messages, each.tools) for each in kept] == [
            (each.digest, each.messages, each.tools) for each in originals
        ]
        assert await runner.prune(timedelta()) == 1
        with pytest.raises(StoreError, match="missing"):
            await runner.store.blobs("default", 0, [setup])


@pytest.mark.parametrize("shape", ["one run", "approvals", "session", "transfers"])
async def test_storage_is_linear(shape, tmp_path):
    async def stored_after(turns):
        def decide(messages):
            if shape == "transfers":
                return call("transfer_to_expert")
            is_done = shape == "session" or len(messages) > 2 * turns
            return look(len(messages) % 7 + 60) if is_done else call("pay" if shape == "approvals" else "stamp")

        def stamp() -> str:
            return "Stamped."

        expert = Agent("expert", ScriptedModel(lambda messages: f"Answer {len(messages)}"), description="Knows.")
        agent = Agent("a", ScriptedModel(decide), tools=[stamp, pay], subagents=[expert], max_iterations=999)
        async with Runner(agent, host="local", store=(store := tmp_path / f"{turns}.db")) as runner:
            for turn in range(turns if shape in ("session", "transfers") else 1):
                result = await runner.run(f"Question {turn}. " * 20, session="chat")
                while result.status == "paused":
                    result = await runner.resume(result.run_id, {each.id: Approve() for each in result.interrupts})
                assert result.status == "completed"
        return bytes_in(store)

    assert await stored_after(80) < 4.8 * await stored_after(20)


async def test_runs_share_an_instruction_and_equal_requests_have_one_digest(store):
    instruction = look(5000)
    async with Runner(Agent("a", ScriptedModel("Hi"), instruction=instruction), host="local", store=store) as runner:
        digests = [(await runner.requests((await runner.run(text)).run_id))[0].digest for text in "aabcdefg"]
    assert digests[0] == digests[1] and len(set(digests)) == 7
    assert bytes_in(store) < 2 * len(instruction)


async def test_a_request_that_failed_is_recorded_and_no_key_is(runner_for, tmp_path):
    keys = [f"made-up-key-{number}" for number in range(6)]
    hosted = {"type": "mcp", "server_url": f"https://mcp.example/?t={keys[1]}", "headers": {"x-user": keys[2]}}
    options = {"user": f"for {keys[0]}", "sources": [{"authentication": {"value": keys[3]}}], "api_key": keys[4]}
    with ScriptedServer(HttpError(400, "No.")) as server:
        model = OpenAIResponses(
            "m",
            base_url=server.url,
            api_key=keys[0],
            headers={"x-key": keys[5]},
            hosted_tools=[hosted],
            options=options,
        )
        async with runner_for(Agent("a", model)) as runner:
            (request,) = await runner.requests((await runner.run("Go")).run_id)
    assert request.messages == [Message.user("Go")] and request.reply is None and "No." in request.error.message
    assert request.settings["user"] == "for ***" and request.settings["hosted_tools"][0]["type"] == "mcp"
    assert not any(b"made-up-key" in file.read_bytes() for file in tmp_path.glob("runs.db*"))


@pytest.mark.parametrize("middleware", [[], [Censor()]])
async def test_the_served_model_logprobs_and_token_ids_are_kept(middleware, runner_for):
    def decide(messages):
        function = {"name": "look", "arguments": '{"size": 1}'}
        last = {"content": "Done."} if len(messages) > 3 else {"tool_calls": [{"index": 0, "function": function}]}
        events = [
            {"model": "m-0131", "prompt_token_ids": [*range(len(messages) * 3), 99], "choices": []},
            {"choices": [{"delta": {"content": "So"}, "logprobs": {"content": [{"logprob": -0.5}]}, "token_ids": [7]}]},
            {"choices": [{"delta": last, "logprobs": {"content": [{"logprob": -2}]}, "token_ids": [8]}]},
        ]
        return Raw("".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"]).encode())

    with ScriptedServer(decide) as server:
        model = OpenAIChat("m", base_url=server.url, options={"logprobs": True, "return_token_ids": True})
        async with runner_for(Agent("a", model, tools=[look], middleware=middleware)) as runner:
            requests = await runner.requests((await runner.run("Go")).run_id)
    assert [each.prompt_token_ids for each in requests] == [[*range(count), 99] for count in (3, 9, 15)]
    for each in requests:
        assert (each.served_model, each.logprobs, each.token_ids) == (
            "m-0131",
            [-0.5, -2],
            None if middleware else [7, 8],
        )
