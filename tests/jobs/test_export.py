"""Trajectories, against what a server received."""

import asyncio
import io
import json
import os
from itertools import count

import pytest
from pyarrow import parquet

from greenroom import (
    Agent,
    File,
    Image,
    Message,
    Middleware,
    OpenAIChat,
    Redact,
    SequentialAgent,
    Summarize,
    ToolCall,
    tool,
)
from greenroom.cli import main
from greenroom.testing import Raw, ScriptedServer, call

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


@tool
def look(order: str) -> str:
    """Find an order."""
    return f"{order} is late."


class Forget(Middleware):
    def screen(self, text):
        return text.replace("A-1", "[order]")


def reply(messages):
    if messages[0].text == "Help.":
        return "Helped."
    return [call("look", order="B"), call("helper", request="Why?"), "Done."][sum(m.role == "tool" for m in messages)]


async def test_each_reply_follows_exactly_what_the_server_received(runner_for):
    with ScriptedServer(reply) as server:
        model = OpenAIChat("any", base_url=server.url)
        helper = Agent("helper", model, instruction="Help.")
        lead = Agent("lead", model, instruction="Lead.", tools=[look, helper.as_tool()], middleware=[Forget()])
        async with runner_for(lead) as runner:
            found = await runner.trajectory((await runner.run("Where is A-1?")).run_id)

    exported = [
        (each["messages"][:position], each.get("tools"))
        for each in found
        for position, message in enumerate(each["messages"])
        if message["role"] == "assistant"
    ]
    received = [(request.body["messages"], request.body.get("tools")) for request in server.requests]
    assert exported == [received[position] for position in (0, 1, 3, 2)] and "A-1" not in str(found)
    assert [(each["agent"], each["messages"][-1]["content"]) for each in found] == [
        ("lead", "Done."),
        ("helper", "Helped."),
    ]


async def test_a_sessions_turns_and_their_forks_are_exported_with_the_history_that_was_sent(runner_for):
    with ScriptedServer(lambda seen: f"Reply {len(seen)}.") as server:
        root = Agent("lead", OpenAIChat("any", base_url=server.url), instruction="Lead.", middleware=[Forget()])
        async with runner_for(root) as runner:
            results = [await runner.run(text, session="s") for text in ("A-1?", "And?", "And?")]
            results.append(await runner.fork(results[-1].run_id, at=1))
            found = [await runner.trajectory(result.run_id) for result in results]
    assert [each["messages"][:-1] for (each,) in found] == [request.body["messages"] for request in server.requests]


class Shorten(Middleware):
    async def before_model(self, messages, ctx):
        return [Message.user("It is late.")] if len(messages) > 1 else None


async def test_a_rewritten_history_starts_another_conversation(runner_for):
    with ScriptedServer(call("look", order="B"), "Done.") as server:
        lead = Agent("lead", OpenAIChat("any", base_url=server.url), tools=[look], middleware=[Shorten()])
        async with runner_for(lead) as runner:
            found = await runner.trajectory((await runner.run("Where?")).run_id)

    assert [each["messages"][:-1] for each in found] == [request.body["messages"] for request in server.requests]
    assert found[0]["messages"][-1]["tool_calls"][0]["function"]["name"] == "look"


@tool
def read_mail(page: int) -> str:
    """Read a page of mail."""
    return f"Page {page} is from ann@example.com. " * 20


def counting_server():
    """It reads five pages and asks a helper, and reports its request's number as a token id."""
    numbers, pages = count(), count(1)

    def decide(messages):
        delta = {"content": "Done, bob@example.com."}
        if messages[0].text == "Lead." and (page := next(pages)) <= 6:
            name, arguments = ("helper", {"request": "Why?"}) if page == 2 else ("read_mail", {"page": page})
            function = {"name": name, "arguments": json.dumps(arguments)}
            delta = {"tool_calls": [{"index": 0, "id": "same", "function": function}]}
        choice = {"delta": delta, "logprobs": {"content": [{"logprob": -0.5}]}, "token_ids": [number := next(numbers)]}
        event = {"prompt_token_ids": [1, 2, number], "choices": [choice]}
        return Raw(f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode())

    return ScriptedServer(decide)


def summarizing_lead(server, *middleware):
    model = OpenAIChat("any", base_url=server.url)
    tools = [read_mail, Agent("helper", model, instruction="Help.").as_tool()]
    return Agent(
        "lead", model, instruction="Lead.", tools=tools, middleware=[Summarize(context_tokens=1000), *middleware]
    )


def exported(name, store, capsysbinary, *flags):
    assert main(["export", name, "--store", store, *flags]) == 0
    return capsysbinary.readouterr().out


async def test_after_a_summary_and_with_redaction_the_export_is_what_the_server_received(
    runner_for, store, capsysbinary
):
    with counting_server() as server:
        async with runner_for(summarizing_lead(server, Redact(r"\w+@example\.com"))) as runner:
            (item,) = [item async for item in runner.map(["Mail cy@example.com"], job_id="j", score=lambda *_: 0.5)]
            found = await runner.trajectory(item.result.run_id)
    table = await asyncio.to_thread(exported, "j", store, capsysbinary, "--format", "parquet", "--max-score", "0.5")
    rows = parquet.read_table(io.BytesIO(table)).to_pylist()

    assert [json.loads(row["messages"]) for row in rows] == [each["messages"] for each in found]
    sent = {
        reply["prompt_token_ids"][-1]: (
            json.loads(row["messages"])[: reply["position"]],
            json.loads(row["tools"] or "0"),
        )
        for row in rows
        for reply in row["replies"]
    }
    assert sent == {
        number: (each.body["messages"], each.body.get("tools", 0)) for number, each in enumerate(server.requests)
    }
    assert "[Summary of" in rows[-1]["messages"] and "@example" not in str(rows)
    assert {(row["id"], row["sample"], row["status"], *row["scores"]) for row in rows} == {
        ("1", 0, "completed", ("score", 0.5))
    }


@pytest.fixture
def valid(host):
    """A check by Harbor's own models, which gives back the document."""
    if os.environ.get("CI") != "true":
        pytest.importorskip("harbor", reason="`make test` installs Harbor")
    from harbor.models.trajectories import Trajectory

    def check(document):
        assert Trajectory.model_validate_json(json.dumps(document, allow_nan=False)).to_json_dict() == document
        return document

    return check


def references(document):
    """By the name of each embedded agent, the step and the call that refer to it."""
    names = {each["trajectory_id"]: each["agent"]["name"] for each in document["subagent_trajectories"]}
    return [
        (names[reference["trajectory_id"]], step, result.get("source_call_id"))
        for step in document["steps"]
        for result in step.get("observation", {"results": []})["results"]
        for reference in result.get("subagent_trajectory_ref", [])
    ]


async def test_atif_has_each_reply_once_with_its_tokens_its_results_and_its_subagents(runner_for, valid):
    with counting_server() as server:
        async with runner_for(summarizing_lead(server)) as runner:
            document = valid(await runner.trajectory((await runner.run("Go")).run_id, format="atif"))

    numbers = []
    for trajectory in document, *document["subagent_trajectories"]:
        context = []
        for step in trajectory["steps"]:
            if "context_management" in step.get("extra", {}):
                context = []
                continue
            if metrics := step.get("metrics"):
                numbers += (ids := metrics["completion_token_ids"])
                assert context == [each["content"] or "" for each in server.requests[ids[0]].body["messages"]]
                assert (metrics["prompt_token_ids"], metrics["logprobs"]) == ([1, 2, *ids], [-0.5])
            assert step["source"] != "agent" or bool(metrics) != step.get("is_copied_context", False)
            results = step["observation"]["results"] if "tool_calls" in step else []
            context += [step["message"], *(each["content"] for each in results)]
    assert sorted(numbers) == list(range(len(server.requests)))
    (helper, asking, call_id), (summarizer, boundary, _), *_ = references(document)
    assert (helper, asking["tool_calls"][0]["function_name"], call_id) == ("helper", "helper", "same")
    assert (summarizer, boundary["extra"]["context_management"]["boundary"]) == ("lead", "replace")


class Review(Middleware):
    async def after_model(self, reply, ctx):
        return None if reply.tool_calls else Message.assistant(await ctx.ask("Say what instead?"))


async def test_atif_of_a_workflow_with_media_bad_arguments_and_a_reply_that_a_person_changed(runner_for, valid):
    choice = {"delta": {"content": "Rude."}, "logprobs": {"content": [{"logprob": -1}]}, "token_ids": [7]}
    rude = Raw(f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode())
    given = Message.user(
        "See", Image(data=b"png", media_type="image/png"), File(data=b"%", media_type="application/pdf")
    )
    with ScriptedServer(ToolCall("c", "look", "[1]"), rude) as server:
        clerk = Agent("clerk", OpenAIChat("any", base_url=server.url), tools=[look], middleware=[Review()])
        async with runner_for(SequentialAgent("flow", [clerk])) as runner:
            paused = await runner.run(given)
            assert valid(await runner.trajectory(paused.run_id, format="atif"))["extra"] == {"status": "paused"}
            await runner.resume(paused.run_id, {paused.interrupts[0].id: "Kind."})
            document = valid(await runner.trajectory(paused.run_id, format="atif"))

    assert [(name, step["message"], step["llm_call_count"]) for name, step, _ in references(document)] == [
        ("clerk", "Kind.", 0)
    ]
    asked, calling, answering = document["subagent_trajectories"][0]["steps"]
    assert [part["type"] for part in asked["message"]] == ["text", "image", "text"]
    assert calling["observation"]["results"][0]["extra"] == {"is_error": True}
    assert answering["message"] == "Kind." and not {"logprobs", "completion_token_ids"} & answering["metrics"].keys()
