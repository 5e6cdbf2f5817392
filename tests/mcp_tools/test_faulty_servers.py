"""Servers that answer in ways that the mcp package's own server never would."""

import json
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from greenroom import Agent, Approve, MCPServer, MCPUnavailable, Retry, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results

PING = {"name": "ping", "inputSchema": {"type": "object"}}
MALFORMED = [
    {},
    {"inputSchema": None},
    {"inputSchema": "object"},
    {"inputSchema": {"type": "array"}},
    {"inputSchema": {"type": "object", "required": "x"}},
    {"inputSchema": {"type": "object", "properties": []}},
    {"inputSchema": {"type": "object"}, "description": 7},
]


class Handler(BaseHTTPRequestHandler):
    """`server.replies` has a list for each method, whose last item repeats. A number is an HTTP status."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(request["method"])
        replies = self.server.replies.get(request["method"], [400 if "id" in request else 202])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        body = b"" if isinstance(reply, int) else json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}).encode()
        self.send_response(200 if body else reply)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    return "local"


@pytest.fixture
def site():
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "instructions": "Ping twice."}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}/mcp"
        server.replies = {
            "initialize": [{"result": hello | {"serverInfo": {"name": "s", "version": "1"}}}],
            "tools/list": [{"result": {"tools": [PING]}}],
            "tools/call": [says("pong")],
        }
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def says(*texts, **more):
    return {"result": {"content": [{"type": "text", "text": text} for text in texts], **more}}


def error(code):
    return {"error": {"code": code, "message": "No."}}


def pinging(*tools):
    """Gives its instruction, a line of dashes, and the result."""

    def script(messages):
        return f"{messages[0].text}---{last_results(messages)}" if messages[-1].role == "tool" else call("ping")

    return Agent("a", ScriptedModel(script), instruction="Be brief.", tools=list(tools))


@pytest.mark.parametrize(
    "reply", [408, 499, 500, 502, 503, 504, 202, error(-32000), error(-32001), {"result": {}}], ids=str
)
async def test_a_call_that_was_sent_and_not_answered_is_unknown(runner_for, site, reply):
    site.replies["tools/call"] = [reply]
    async with runner_for(pinging(MCPServer("s", url=site.url))) as runner:
        assert [each.kind for each in (await runner.run("go")).interrupts] == ["unknown_outcome"]
    assert site.seen.count("tools/call") == 1


@pytest.mark.parametrize("reply", [401, 403, 429, error(-32602), error(-32603), says("No.", isError=True)], ids=str)
async def test_a_refusal_is_an_error_result(site, reply):
    site.replies["tools/call"] = [reply]
    assert "---Error:" in await pinging(MCPServer("s", url=site.url)).invoke("go")


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize(("method", "status"), [("initialize", 503), ("tools/call", 429)])
async def test_a_retry_that_is_not_sent_leaves_the_outcome_unknown(runner_for, site, method, status, idempotent):
    site.replies["tools/call"] = [504]
    site.replies[method].append(status)
    async with runner_for(pinging(MCPServer("s", url=site.url, idempotent=idempotent))) as runner:
        result = await runner.run("go")
        if idempotent:
            assert "Gave up" in result.output and "not made" not in result.output
        else:
            result = await runner.resume(result.run_id, {result.interrupts[0].id: Retry()})
            assert [each.kind for each in result.interrupts] == ["unknown_outcome"]


@pytest.mark.parametrize(
    ("texts", "data", "read"),
    [
        (["Found 1."], {"names": ["Heron"]}, 'Found 1.\n{"names": ["Heron"]}'),
        ([], {"a": 1}, '{"a": 1}'),
        (['{ "a": 1 }'], {"a": 1}, '{ "a": 1 }'),
        (['{"a": 1}'], {"a": 1, "b": 2}, '{"a": 1}\n{"a": 1, "b": 2}'),
        (["tea"], {"result": "tea"}, "tea"),
        (["tea", "2"], {"result": ["tea", 2]}, "tea\n2"),
        ([], {"result": []}, '{"result": []}'),
    ],
)
async def test_structured_content_and_instructions_reach_the_model_once(site, texts, data, read):
    site.replies["tools/call"] = [says(*texts, structuredContent=data)]
    instruction, result = (await pinging(MCPServer("s", url=site.url)).invoke("go")).split("---")
    assert result == read
    assert instruction == "Be brief.\n\nInstructions from the MCP server 's':\nPing twice."


@pytest.mark.parametrize("seed", range(6))
async def test_malformed_tools_are_named_and_the_rest_work(site, seed, caplog):
    chance = random.Random(seed)
    bad = [{"name": f"bad{number}", **fault} for number, fault in chance.sample(list(enumerate(MALFORMED)), 4)]
    # The fields that are wrong in the good tool are never used.
    tools = [*bad, None, {"name": 3}, PING | {"outputSchema": 1, "annotations": "x", "description": None}]
    chance.shuffle(tools)
    site.replies["tools/list"] = [{"result": {"tools": [*tools, PING | {"description": "Another."}]}}]
    output = await pinging(MCPServer("s", url=site.url, approval=[bad[0]["name"]])).invoke("go")
    assert output.endswith("---pong") and "same name" in output
    assert all(repr(each["name"]) in output and repr(each["name"]) in caplog.text for each in bad)


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
@pytest.mark.parametrize("reply", [503, 429, error(-32603)], ids=str)
async def test_a_listing_is_tried_again(site, method, reply):
    site.replies[method].insert(0, reply)
    assert (await pinging(MCPServer("s", url=site.url)).invoke("go")).endswith("---pong")


async def test_a_dead_server_is_named_and_the_rest_work_across_a_pause(runner_for, site, tmp_path, caplog):
    dead = MCPServer("dead", command=[tmp_path / "absent"])
    async with runner_for(pinging(dead, MCPServer("s", url=site.url, approval=True))) as runner:
        paused = await runner.run("go")
        output = (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output
    assert output.endswith("---pong") and "'dead'" in output and "'dead'" in caplog.text


async def test_an_agent_with_no_tool_left_fails(tmp_path):
    dead = MCPServer("dead", command=[tmp_path / "absent"])
    with pytest.raises(MCPUnavailable, match="'dead'"):
        await Agent("a", ScriptedModel("Guess."), tools=[dead], output_type=int).invoke("go")
    agent = Agent("a", ScriptedModel(call_then_report(call("one"))), tools=[dead, tool(lambda: 1, name="one")])
    assert await agent.invoke("go") == "1"


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
async def test_a_proxy_is_not_used_for_loopback(site, monkeypatch, name):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as silent_proxy:
        for variable in "http_proxy", "HTTP_PROXY":
            monkeypatch.setenv(variable, f"http://127.0.0.1:{silent_proxy.server_port}")
        for variable in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(variable, raising=False)
        server = MCPServer("s", url=site.url.replace("127.0.0.1", name), connect_timeout=5)
        assert (await pinging(server).invoke("go")).endswith("---pong")
