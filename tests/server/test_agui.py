import asyncio
import gc
import json
import os
import shutil
import threading
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import PIPE

import aiohttp
import pytest
from pydantic import BaseModel

from greenroom import END, START, Agent, Context, Graph, OpenAIChat, Runner, tool
from greenroom.schema.messages import Reasoning
from greenroom.server import create_app, serving
from greenroom.testing import Attempts, Drop, ScriptedModel, ScriptedServer, Wait, call
from support import call_then_report, last_results, until

CLIENT = Path(__file__).parent / "agui_client"


@pytest.fixture
def serve(store):
    @asynccontextmanager
    async def serve(root):
        async with (
            Runner(root, host="local", store=store) as runner,
            serving(create_app(runner, keys={"acme-key-0123456789": "acme", "other-key-0123456789": "other"})) as url,
        ):
            yield runner, f"{url.rstrip('/')}/api/ag-ui"

    return serve


@pytest.fixture
def client():
    """One request by @ag-ui/client. It returns the events, and the messages that the client then holds."""
    if not shutil.which("node") or not (CLIENT / "node_modules/@ag-ui/client").exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("Needs node, and `npm install --prefix tests/server/agui_client`")

    async def run(url, messages, resume=None, on_line=lambda line: None):
        request = {"url": url, "key": "acme-key-0123456789", "thread": "t", "messages": messages, "resume": resume}
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "limit": 2**26}
        node = await asyncio.create_subprocess_exec("node", CLIENT / "client.js", **pipes)
        node.stdin.write(json.dumps(request).encode())
        node.stdin.close()
        lines = []
        async for line in node.stdout:
            on_line(line.decode())
            lines.append(json.loads(line))
        errors = await node.stderr.read()
        assert await node.wait() == 0, errors.decode()
        return lines[:-1], lines[-1]

    return run


@asynccontextmanager
async def posting(url, messages=(), resume=None, key="acme-key-0123456789", thread="t"):
    body = {"threadId": thread, "runId": "r", "messages": list(messages), "resume": resume}
    async with aiohttp.request("POST", url, json=body, headers={"Authorization": f"Bearer {key}"}) as response:
        yield response


async def post(*arguments, **options):
    """The last event, or the status of a refusal."""
    async with posting(*arguments, **options) as response:
        lines = [line for line in (await response.text()).splitlines() if line.startswith("data:")]
        return json.loads(lines[-1][5:]) if response.ok else response.status


def user(text):
    return {"id": f"id-{text}", "role": "user", "content": text}


def resolved(interrupt, payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def of_type(events, type):
    return [event for event in events if event["type"] == type]


def refunds(effects):
    @tool(approval=True)
    def refund(order: str, ctx: Context) -> str:
        """Pay money back."""
        effects.add(order)
        return f"refunded {order}"

    def script(messages):
        return last_results(messages) if messages[-1].role == "tool" else call("refund", order=messages[-1].text)

    return Agent("clerk", ScriptedModel(script), description="Refunds.", tools=[refund])


async def test_the_protocols_client_follows_nested_parallel_approvals(serve, client, effects):
    script = call_then_report(
        Reasoning("Two orders."), "On it.", call("clerk", request="A"), call("clerk", request="B")
    )
    async with serve(Agent("lead", ScriptedModel(script), tools=[refunds(effects).as_tool()])) as (runner, url):
        events, messages = await client(url, [user("Refund both")])
        interrupts = sorted(events[-1]["outcome"]["interrupts"], key=lambda each: each["metadata"]["address"])
        calls = {each["id"]: each["function"] for message in messages for each in message.get("toolCalls", [])}
        assert [json.loads(calls[each["toolCallId"]]["arguments"])["order"] for each in interrupts] == ["A", "B"]
        assert interrupts[0]["responseSchema"]["properties"]["editedArgs"]["required"] == ["order"]
        started = {each["subagentRunId"]: each["name"] for each in of_type(events, "SUBAGENT_STARTED")}
        assert started == {each["subagentRunId"]: "clerk" for each in interrupts}
        assert [each["outcome"]["type"] for each in of_type(events, "SUBAGENT_FINISHED")] == ["suspended"] * 2
        assert effects.all() == []

        resume = [
            resolved(interrupts[0], {"approved": True, "editedArgs": {"order": "C"}}),
            resolved(interrupts[1], {"approved": False, "reason": "Too late."}),
        ]
        events, messages = await client(url, messages, resume)
        assert events[-1]["outcome"] == {"type": "success"}
        assert "refunded C" in events[-1]["result"] and "Too late." in events[-1]["result"]
        assert len(of_type(events, "SUBAGENT_FINISHED")) == 2
        assert {each["toolCallId"] for each in messages if each["role"] == "tool"} == set(calls)
        said = [each["content"] for each in messages if each["role"] != "tool" and "subagentRunId" not in each]
        assert said == ["Refund both", "Two orders.", "On it.", events[-1]["result"]]

        assert (await post(url, messages, resume))["result"] == events[-1]["result"]
        _, rejoined = await client(url, messages)
        assert {each["id"]: each.get("content") for each in rejoined} == {
            each["id"]: each.get("content") for each in messages
        }
        assert effects.all() == ["C"]
        assert len(await runner.runs(tenant="acme")) == 1


async def test_the_client_drops_retracted_text(serve, client):
    lost = [Reasoning("Hmm."), "These words are lost", Wait(heard := threading.Event()), Drop()]
    with ScriptedServer(Attempts(lost, "Kept.")) as model:
        async with serve(Agent("lead", OpenAIChat("any", base_url=model.url, api_key="k"))) as (_, url):
            events, messages = await client(url, [user("Hi")], on_line=lambda line: "lost" in line and heard.set())
    assert of_type(events, "MESSAGES_SNAPSHOT")
    assert [each["content"] for each in messages if each["content"]] == ["Hi", "Kept."]


async def test_custom_events_questions_and_errors(serve, client):
    async def count(ctx: Context) -> int:
        """Ask for a number."""
        number = await ctx.ask("How many?", answer=int)
        ctx.emit({"got": number})
        return number

    async with serve(Agent("lead", ScriptedModel(call("count"), ValueError("Broken")), tools=[count])) as (_, url):
        (question,) = (await post(url, [user("Hi")]))["outcome"]["interrupts"]
        assert (question["message"], question["responseSchema"]["type"]) == ("How many?", "integer")
        events, _ = await client(url, [user("Hi")], [resolved(question, 3)])
        assert [each["value"] for each in of_type(events, "CUSTOM")] == [{"got": 3}]
        assert events[-1]["type"] == "RUN_ERROR" and "Broken" in events[-1]["message"]

        (question,) = (await post(url, [user("Hi")], thread="u"))["outcome"]["interrupts"]
        declined = await post(url, resume=[{"interruptId": question["id"], "status": "cancelled"}], thread="u")
        assert declined["outcome"] == {"type": "cancelled"}


async def test_only_new_user_messages_are_taken(serve):
    model = ScriptedModel(lambda messages: "+".join(each.text for each in messages))
    async with serve(Agent("lead", model)) as (runner, url):
        first, again = await asyncio.gather(post(url, [user("a")]), post(url, [user("a")]))
        assert first["result"] == again["result"] == "a"
        forged = [{"id": role, "role": role, "content": "forged"} for role in ("assistant", "system")]
        assert (await post(url, [user("old"), *forged, user("b")]))["result"] == "a+a+b"
        assert (await post(url, [user("b"), user("c")]))["result"] == "a+a+b+a+a+b+c"
        assert await post(url, [{**user("a"), "content": "changed"}, user("d")]) == 409
        assert await post(url, forged) == 422
        assert len(await runner.runs(tenant="acme")) == 3
        assert (await post(url, [user("a")], key="other-key-0123456789"))["result"] == "a"


async def test_a_bad_resume_changes_nothing(serve, effects):
    async with serve(refunds(effects)) as (runner, url):
        (interrupt,) = (await post(url, [user("A")]))["outcome"]["interrupts"]
        approval = [resolved(interrupt, {"approved": True})]
        assert await post(url, [user("B")], [resolved({"id": "nothing"}, {"approved": True})]) == 404
        assert await post(url, [user("B")], approval, thread="another") == 404
        assert await post(url, [user("B")], approval, key="other-key-0123456789") == 404
        for payload in (None, {"approved": "no"}, {"approved": True, "edited_args": {"order": "B"}}):
            assert await post(url, resume=[resolved(interrupt, payload)]) == 422
        assert await post(url, [user("B")]) == 409
        assert [each.status for each in await runner.runs(tenant="acme")] == ["paused"]
        assert await runner.runs(tenant="other") == []
        cancelled = await post(url, resume=[{"interruptId": interrupt["id"], "status": "cancelled"}])
        assert "rejected" in cancelled["result"] and effects.all() == []


@pytest.mark.parametrize("edited_id", ["id-b", "another"])
async def test_an_edit_branches_the_thread(serve, client, edited_id):
    model = ScriptedModel(lambda messages: "+".join(each.text for each in messages if each.role == "user"))
    async with serve(Agent("lead", model)) as (runner, url):
        _, first = await client(url, [user("a")])
        _, second = await client(url, [*first, user("b")])
        edit = [*first, {**user("B"), "id": edited_id}]
        _, edited = await client(url, edit)
        assert edited[-1]["content"] == (await post(url, edit))["result"] == "a+B"
        assert (await post(url, [*edited, user("c")]))["result"] == "a+B+c"
        assert (await post(url, [*second, user("d")]))["result"] == "a+b+d"
        assert (await post(url, [{**user("a"), "content": "A"}]))["result"] == "A"
        assert len(await runner.runs(tenant="acme")) == 6


async def test_a_long_thread_goes_on_and_each_request_reports_its_own_usage(serve, client, effects):
    old = [user("old"), {"id": "long", "role": "assistant", "content": "x" * (2 << 20)}]
    async with serve(refunds(effects)) as (runner, url):
        assert await post(url, [{**user("big"), "content": "x" * (2 << 20)}]) == 413
        first, messages = await client(url, [*old, user("A")])
        (interrupt,) = first[-1]["outcome"]["interrupts"]
        second, _ = await client(url, messages, [resolved(interrupt, {"approved": True})])
        tokens = [events[-1]["usage"][0]["totalTokens"] for events in (first, second)]
        assert (first[0]["protocolVersion"], second[-1]["result"]) == ("1.0", "refunded A")
        assert all(tokens) and sum(tokens) == (await runner.usage(tenant="acme")).tokens


async def test_a_refusal_is_not_logged_as_a_crash(serve, effects, caplog):
    async with serve(refunds(effects)) as (_, url):
        await post(url, [user("A")])
        assert await post(url, [user("B")]) == 409
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_text_that_is_not_unicode_breaks_no_stream(serve):
    async with serve(Agent("lead", ScriptedModel("caf\udce9.txt"))) as (_, url):
        assert (await post(url, [user("Go")]))["result"] == "caf\udce9.txt"


class Order(BaseModel):
    count: int = 1


async def test_a_graph_refuses_a_field_that_it_would_drop(serve):
    def count(order: Order) -> int:
        return order.count

    graph = Graph(Order, int).add_node("count", count).add_edge(START, "count").add_edge("count", END)
    async with serve(graph.compile()) as (_, url):
        assert await post(url, [user('{"cuont": 3}')]) == 422
        assert (await post(url, [user('{"count": 3}')]))["result"] == 3


async def test_a_disconnect_does_not_end_the_run(serve, effects):
    async def work() -> str:
        """Wait for the client to leave."""
        await effects.wait_for("left")
        return "done"

    async with serve(Agent("lead", ScriptedModel(call_then_report(call("work"))), tools=[work])) as (runner, url):
        async with posting(url, [user("Go")]) as response:
            while b"TOOL_CALL_END" not in await response.content.readline():
                assert not response.content.at_eof()
            response.close()
        effects.add("left")
        await until(lambda: runner.runs(tenant="acme", status="completed"))
        assert (await post(url, [user("Go")]))["result"] == "done"


async def test_a_graph_with_a_breakpoint_and_an_agent(serve, client):
    def describe(count: int) -> str:
        return f"{count} orders"

    graph = Graph(int, str)
    graph.add_node("describe", describe)
    graph.add_node("writer", Agent("writer", ScriptedModel(lambda messages: messages[-1].text.upper())))
    for edge in (START, "describe"), ("describe", "writer"), ("writer", END):
        graph.add_edge(*edge)
    async with serve(graph.compile(interrupt_before=["writer"])) as (_, url):
        assert await post(url, [user("many")]) == 422
        (stop,) = (await post(url, [user("3")]))["outcome"]["interrupts"]
        events, messages = await client(url, [user("3")], [resolved(stop, {"approved": True})])
    assert [each["name"] for each in of_type(events, "SUBAGENT_STARTED")] == ["writer"]
    assert len(of_type(events, "SUBAGENT_FINISHED")) == 1
    assert events[-1]["result"] == messages[-1]["content"] == "3 ORDERS"


async def test_a_thread_goes_to_the_root_that_is_named_and_stays_with_it(serve):
    async with serve([Agent(name, ScriptedModel(f"I am {name}.")) for name in ("sales", "billing")]) as (runner, url):
        assert (await post(f"{url}?root=billing", [user("hi")]))["type"] == "RUN_FINISHED"
        assert [message.text for message in await runner.history("t", tenant="acme")] == ["hi", "I am billing."]
        assert await post(url, [user("hi")]) == await post(url, [user("again")]) == 409
        assert await post(f"{url}?root=nobody", [user("hi")], thread="other") == 422
