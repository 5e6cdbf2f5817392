import asyncio
import gc
import json
import signal
import sys
import weakref
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import aiohttp
import pytest
from fastapi import FastAPI
from pydantic import BaseModel

from greenroom import END, START, Agent, Context, Graph, InvalidInput, Price, Runner, tool
from greenroom.cli import main
from greenroom.server import create_app, open_console, serving, streams
from greenroom.testing import ScriptedModel, call
from support import call_then_report, last_results, until

STREAM = {"Accept": "text/event-stream"}


class Client:
    def __init__(self, url, key="acme-key-0123456789"):
        self.url, self.headers = url, {"Authorization": f"Bearer {key}"}

    def open(self, method, path, headers=None, **options):
        return aiohttp.request(method, self.url + path, headers=self.headers | (headers or {}), **options)

    async def ask(self, method, path, status, **options):
        async with self.open(method, path, **options) as response:
            assert response.status == status, await response.text()
            if response.content_type == "text/event-stream":
                return [json.loads(line[5:]) async for line in response.content if line.startswith(b"data:")]
            return await (response.json() if response.content_type == "application/json" else response.text())

    def get(self, path, status=200, **options):
        return self.ask("GET", path, status, **options)

    def post(self, path, body=None, status=202, **options):
        return self.ask("POST", path, status, json=body, **options)

    def turn(self, input, **fields):
        return self.post("/api/runs", {"input": input, **fields}, 200, headers=STREAM)

    async def approve(self, run_id):
        path = f"/api/runs/{quote(run_id, safe='')}"
        answers = {each["id"]: {"kind": "approve"} for each in (await self.get(path))["interrupts"]}
        resumed = await self.post(f"{path}/answers", {"answers": answers})
        return await self.get(f"{path}/events?after={resumed['cursor']}")


@tool(approval=True)
def refund(amount: int) -> str:
    return f"paid {amount}"


def clerk():
    return Agent("clerk", ScriptedModel(call_then_report(call("refund", amount=5))), tools=[refund])


def text_of(events):
    return "".join(each["text"] for each in events if each["type"] == "text")


@pytest.mark.parametrize("text", ["plain", "é😀\u2028\n", "half \udc80"])
async def test_any_text_reaches_a_client_as_a_key_and_as_a_value(served, text):
    async def report(ctx: Context) -> str:
        ctx.emit({text: [text, float("nan"), b"\xff"], 1: None})
        return "ok"

    async with served(Agent("clerk", ScriptedModel(call_then_report(call("report"))), tools=[report])) as url:
        events = await Client(url).turn("Go")
    assert [each["data"] for each in events if each["type"] == "custom"] == [{text: [text, "NaN", "_w=="], "1": None}]


@pytest.mark.parametrize("name", ["r1", "a/events?%2F é#"])
async def test_a_turn_pauses_is_answered_and_completes(served, name):
    async with served(clerk()) as url:
        api, path = Client(url), f"/api/runs/{quote(name, safe='')}"
        paused = await api.turn("Refund", run_id=name, session=name)
        assert paused[-1]["status"] == "paused"
        (waiting,) = await api.get("/api/inbox")
        busy = await api.post("/api/runs", {"input": "More", "session": name}, 409)
        assert busy["error"]["code"] == "session_busy"
        await api.post(f"{path}/answers", {"answers": {waiting["id"]: {"kind": "retry"}}}, 422)
        rest = await api.approve(name)
        assert (text_of(rest), rest[-1]["status"]) == ("paid 5", "completed")
        await api.post(f"{path}/answers", {"answers": {waiting["id"]: {"kind": "reject"}}}, 409)
        run = await api.get(path)
        assert (run["run_id"], run["input"], run["output"], run["interrupts"]) == (name, "Refund", "paid 5", [])
        session = await api.get(f"/api/sessions/{quote(name, safe='')}")
        assert [each["role"] for each in session["messages"]] == ["user", "assistant", "tool", "assistant"]
        assert session["usage"] == run["usage"] == await api.get("/api/usage")


@pytest.mark.parametrize(
    "answer", [{"kind": "approve", "arguments": {"amount": 3}}, {"kind": "reject", "reason": "No"}]
)
async def test_a_run_says_who_decided_what(served, answer):
    async with served(clerk()) as url:
        api = Client(url)
        await api.turn("Refund", run_id="r")
        paused = await api.get("/api/runs/r")
        (waiting,) = paused["interrupts"]
        for by, status in ("x" * 1000, 422), ("ana", 202), ("ben", 202):
            await api.post("/api/runs/r/answers", {"answers": {waiting["id"]: answer | {"by": by}}}, status)
        await api.get("/api/runs/r/events")
        decision = (
            {"always": False}
            | {"interrupt": waiting, "by": "ana", "arguments": None, "reason": None, "value": None}
            | answer
        )
        assert (paused["decisions"], (await api.get("/api/runs/r"))["decisions"]) == ([], [decision])


async def test_a_body_that_is_not_declared_as_json_is_told_the_header(served):
    as_curl_sends = {"headers": {"Content-Type": "application/x-www-form-urlencoded"}}
    async with served(clerk()) as url:
        for path in "/api/runs", "/api/runs/r/answers", "/api/ag-ui":
            for options in as_curl_sends, {"skip_auto_headers": ["Content-Type"]}:
                refused = await Client(url).ask("POST", path, 422, data='{"input": "hi"}', **options)
                assert "Content-Type: application/json" in refused["error"]["message"]


async def test_a_bare_answer_is_shown_the_shape(served):
    async def count(ctx: Context) -> int:
        return (await ctx.ask("How many?", answer=Order, key="order")).count

    async def answer(given, status):
        return await api.post("/api/runs/r/answers", {"answers": {waiting["id"]: given}}, status)

    async with served(Agent("a", ScriptedModel(call_then_report(call("count"))), tools=[count])) as url:
        api = Client(url)
        await api.turn("Go", run_id="r")
        (waiting,) = await api.get("/api/inbox")
        for bare in {"count": 2}, {"kind": "teapot"}, "two", None:
            assert '{"kind": "value", "value": ...}' in (await answer(bare, 422))["error"]["message"]
        assert "value: Field required" in (await answer({"kind": "value"}, 422))["error"]["message"]
        await answer({"kind": "value", "value": {"count": 2}}, 202)
        assert (await api.get("/api/runs/r"))["decisions"][0]["value"] == {"count": 2}


async def test_a_call_is_approved_for_the_session(served):
    model = ScriptedModel(call("refund", amount=5), call("refund", amount=5), "done")
    async with served(Agent("clerk", model, tools=[refund])) as url:
        api = Client(url)
        await api.turn("Refund", run_id="r")
        (waiting,) = (await api.get("/api/runs/r"))["interrupts"]
        for always, status in ("no", 422), (True, 202):
            answers = {waiting["id"]: {"kind": "approve", "always": always}}
            await api.post("/api/runs/r/answers", {"answers": answers}, status)
        await api.get("/api/runs/r/events")
        run = await api.get("/api/runs/r")
        assert (run["output"], [each["always"] for each in run["decisions"]]) == ("done", [True])


async def test_what_does_not_exist_or_is_another_tenants_is_404(served):
    async with served(clerk()) as url:
        owner, other = Client(url), Client(url, "bolt-key-0123456789")
        await owner.turn("Refund", run_id="r", session="s")
        for path in ["runs/r", "runs/r/events", "sessions/s", "runs?before=r", "nothing"]:
            assert (await other.get(f"/api/{path}", 404))["error"]["code"] == "not_found"
        for action, body in {"resume": {}, "cancel": {}, "answers": {"answers": {"x": {"kind": "approve"}}}}.items():
            await other.post(f"/api/runs/r/{action}", body, 404)
        await other.get("/api/runs/r?tenant=acme", 422)
        await other.post("/api/runs", {"input": "Hi", "tenant": "acme"}, 422)
        assert await other.get("/api/runs") == []
        assert (await owner.post("/api/runs/r/cancel", status=200))["status"] == "cancelled"


async def test_every_route_needs_a_key_and_the_docs_need_no_network(served):
    async with served(clerk()) as url:
        stranger = Client(url, "wrong")
        for path, methods in (await stranger.get("/openapi.json"))["paths"].items():
            for method in methods if path.startswith("/api") else ():
                await stranger.ask(method, path.replace("{", "").replace("}", ""), 401)
        assert "://" not in await stranger.get("/docs")


async def test_an_address_that_guesses_keys_is_shut_out(served):
    def via(address):
        return {"X-Forwarded-For": address}

    async with served(clerk(), metrics_key="operator-key-0123456789") as url:
        for _ in range(25):
            await Client(url, "one-stale-key").get("/api/runs", 401, headers=via("guesser"))
        for number in range(19):
            path, status = ("/metrics", 403) if number % 2 else ("/api/runs", 401)
            await Client(url, f"guess-{number}").get(path, status, headers=via("guesser"))
        # A right key is refused too, or the reply would still tell a guesser which is right.
        for key, path in ("acme-key-0123456789", "/api/runs"), ("operator-key-0123456789", "/metrics"):
            async with Client(url, key).open("GET", path, via("guesser")) as response:
                assert (response.status, int(response.headers["Retry-After"]) > 0) == (429, True)
            await Client(url, key).get(path, headers=via("another"))
        for number in range(20):
            await Client(url, f"guess-{number}").get("/api/runs", 401, headers=via("another"))
        await Client(url, "acme-key-0123456789").get("/api/runs", headers=via("another"))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"keys": {"short": "acme"}}, "16 or more"),
        ({"metrics_key": "short"}, "16 or more"),
        ({"keys": ["acme-key-0123456789"]}, "key: tenant"),
        ({"requests_per_minute": 0}, "requests_per_minute"),
        ({"max_body_bytes": "1MB"}, "max_body_bytes"),
    ],
)
def test_weak_keys_and_bad_limits_are_refused(options, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        create_app(Runner(clerk()), **{"keys": {"acme-key-0123456789": "acme"}, **options})


async def test_a_console_serves_until_it_is_closed(store):
    runner = Runner(clerk(), host="local", store=store)
    console = await asyncio.create_task(open_console(runner, tenant="acme"))
    api = Client(*console.url.split("/#token="))
    await runner.run("Refund", run_id="r", tenant="acme")
    assert text_of(await api.approve("r")) == "paid 5" and f'href="{console.url}"' in console._repr_html_()
    with pytest.raises(InvalidInput, match="Cannot listen"):
        await open_console(runner, port=int(api.url.rpartition(":")[2]))
    await console.close()
    with pytest.raises(aiohttp.ClientConnectorError):
        await api.get("/api/runs")

    # A console needs no reference to stay open.
    again = weakref.ref(await open_console(runner, tenant="acme"))
    gc.collect()
    assert (await Client(*again().url.split("/#token=")).get("/api/runs/r"))["output"] == "paid 5"
    await again().close()


async def test_only_the_operator_reads_metrics(served):
    async with served(clerk(), metrics_key="operator-key-0123456789") as url:
        await Client(url).turn("Refund")
        await Client(url).get("/metrics", 403)
        assert "greenroom_" in await Client(url, "operator-key-0123456789").get("/metrics")
        await Client(url, "operator-key-0123456789").get("/api/runs", 401)


class Order(BaseModel):
    count: int


@pytest.mark.parametrize("tracebacks", [False, True])
async def test_a_failed_run_says_why_and_resumes(served, effects, tracebacks):
    def double(order: Order) -> int:
        if not effects.count("mended"):
            raise ValueError("not yet")
        return order.count * 2

    graph = Graph(Order, int)
    graph.add_node("double", double)
    graph.add_edge(START, "double")
    graph.add_edge("double", END)
    async with served(graph.compile(), tracebacks=tracebacks) as url:
        api = Client(url)
        assert (await api.get("/api/root"))["input_schema"]["required"] == ["count"]
        await api.post("/api/runs", {"input": {"count": "many"}}, 422)
        events, run = await api.turn({"count": 2}, run_id="r"), await api.get("/api/runs/r")
        assert (events[-1]["status"], "not yet" in run["error"]["message"]) == ("failed", True)
        assert ("Traceback" in str(events)) == ("Traceback" in str(run)) == tracebacks
        effects.add("mended")
        cursor = (await api.post("/api/runs/r/resume"))["cursor"]
        assert (await api.get(f"/api/runs/r/events?after={cursor}"))[-1]["status"] == "completed"
        assert (await api.get("/api/runs/r"))["output"] == 4


async def test_a_client_leaves_and_rejoins(served, effects, monkeypatch):
    async def slow() -> str:
        await effects.wait_for("go")
        effects.add("done")
        return "all done"

    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.05)
    async with served(Agent("a", ScriptedModel(call_then_report(call("slow"))), tools=[slow])) as url:
        api, seen = Client(url), b""
        async with api.open("POST", "/api/runs", STREAM, json={"input": "Go"}) as response:
            while b": ping" not in seen.partition(b"event: tool_call")[2]:
                seen += await response.content.readuntil(b"\n\n")
            path = f"/api/runs/{response.headers['Greenroom-Run-Id']}/events"
        last = [line[4:] for line in seen.decode().splitlines() if line.startswith("id: ")][-1]
        await api.get("/api/runs")
        effects.add("go")
        rest = await api.get(f"{path}?after=0", headers={"Last-Event-ID": last})
        assert (rest[0]["type"], text_of(rest), rest[-1]["status"]) == ("tool_result", "all done", "completed")
        assert effects.count("done") == 1


async def test_limits_on_size_nesting_and_rate(served):
    async def chunks():
        for _ in range(3):
            yield b" " * 400

    async with served(clerk(), max_body_bytes=1000, requests_per_minute=2) as url:
        api = Client(url)
        await api.post("/api/runs", {"input": "x" * 1000}, 413)
        await api.ask("POST", "/api/runs", 413, data=chunks())
        for depth in (65, 400):
            await api.ask("POST", "/api/runs", 422, data="[" * depth + "]" * depth)
        assert await api.get("/api/runs") == await api.get("/api/jobs") == []
        async with api.open("GET", "/api/runs") as response:
            assert (response.status, int(response.headers["Retry-After"]) > 0) == (429, True)
        await Client(url, "bolt-key-0123456789").get("/api/runs")


async def test_it_mounts_in_another_app(store):
    inner = create_app(Runner(clerk(), host="local", store=store), {"acme-key-0123456789": "acme"})
    outer = FastAPI(lifespan=lambda _: inner.router.lifespan_context(inner))
    outer.mount("/agents", inner)
    async with serving(outer) as url:
        api = Client(f"{url}/agents")
        await api.turn("Refund", run_id="a/b")
        assert text_of(await api.approve("a/b")) == "paid 5"


@pytest.mark.slow
async def test_200_sessions_of_five_tenants_share_nothing(served, runner_for, host, effects):
    @tool(approval=True)
    def note(text: str, ctx: Context) -> str:
        return f"{text} for {ctx.tenant} with {ctx.values['mark']}"

    def reply(messages):
        effects.add(json.dumps(repr(messages)))
        return last_results(messages) if messages[-1].role == "tool" else call("note", text=messages[-1].text)

    def actors():
        if host == "local":
            return None
        import ray

        return sum(each["State"] == "ALIVE" for each in ray._private.state.actors().values())

    async def converse(tenant, name):
        api = Client(url, f"{tenant}-key-0123456789")
        heard = await api.turn(f"{tenant} {name}", run_id=name, session=name, values={"mark": tenant})
        inbox, rest = await api.get("/api/inbox"), await api.approve(name)
        assert text_of(rest) == f"{tenant} {name} for {tenant} with {tenant}"
        paths = [f"runs/{name}", f"sessions/{name}", "runs", "sessions", "jobs", "usage", "root"]
        responses = [await api.get(f"/api/{path}") for path in paths]
        asked = {"threadId": f"ui-{name}", "runId": "r", "messages": [{"id": "m", "role": "user", "content": tenant}]}
        responses.append(shown := await api.post("/api/ag-ui", asked, 200))
        assert shown[-1]["outcome"]["type"] == "interrupt"
        records = await runner.store.records((await runner.store.find(tenant, name)).key)
        assert marked(str([heard, inbox, rest, responses, [each.body for each in records]])) == [tenant]

    def marked(text):
        return [tenant for tenant in tenants if tenant in text]

    tenants = [f"MARKER{number}" for number in range(5)]
    runner = runner_for(Agent("a", ScriptedModel(reply), instruction=lambda ctx: ctx.tenant, tools=[note]))
    async with served(runner, keys={f"{tenant}-key-0123456789": tenant for tenant in tenants}) as url:
        await converse(tenants[0], "first")
        for_one_tenant = actors()
        # Every tenant uses the same session names and run ids.
        await asyncio.gather(*(converse(tenant, f"s{number}") for number in range(40) for tenant in tenants))
        assert actors() == for_one_tenant
        assert (await Client(url, "MARKER1-key-0123456789").get("/api/usage"))["model_calls"] == 120
    assert [len(marked(prompt)) for prompt in effects.all()] == [1] * 603


PROGRAM = """
import asyncio, pathlib
from greenroom import Agent, tool
from greenroom.testing import ScriptedModel, call

@tool(idempotent=True)
async def wait() -> str:
    pathlib.Path("entered").touch()
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.02)
    return "ok"

agent = Agent("a", ScriptedModel(call("wait"), "Finished."), tools=[wait])
"""


@asynccontextmanager
async def command(folder, *flags):
    words = ["-m", "greenroom", "serve", "program.py:agent", "--host", "local", "--port", "0", *flags]
    process = await asyncio.create_subprocess_exec(sys.executable, *words, cwd=folder, stdout=asyncio.subprocess.PIPE)
    try:
        yield process, (await process.stdout.readline()).decode().strip()
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.mark.slow
async def test_a_killed_server_recovers_its_runs_on_restart(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    async with command(tmp_path) as (_, link):
        assert link.startswith("http://127.0.0.1:")
        await Client(*link.split("/#token=")).post("/api/runs", {"input": "Go", "run_id": "r"})
        await until((tmp_path / "entered").exists)
    (tmp_path / "go").touch()
    (tmp_path / "keys").write_text("# Ours\n\n0123456789abcdef default\n")
    async with command(tmp_path, "--keys", "keys") as (process, link):
        events = await Client(link.rstrip("/"), "0123456789abcdef").get("/api/runs/r/events")
        assert (text_of(events), events[-1]["status"]) == ("Finished.", "completed")
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0


@pytest.mark.parametrize(
    "lines", ["secret acme", "secret0123456789ab", "secret0123456789ab a\nsecret0123456789ab b", ""]
)
def test_a_bad_key_file_is_refused_without_showing_keys(tmp_path, monkeypatch, capsys, lines):
    monkeypatch.chdir(tmp_path)
    Path("tenants.txt").write_text(lines)
    assert main(["serve", "program.py:agent", "--keys", "tenants.txt"]) == 2
    message = capsys.readouterr().err
    assert "tenants.txt" in message and "secret" not in message


@pytest.mark.slow
async def test_schemathesis_finds_no_server_error(served, tmp_path):
    async with served(clerk()) as url:
        await Client(url).turn("Refund", run_id="0", session="0")
        options = "--checks not_a_server_error,response_schema_conformance --phases examples,fuzzing --seed 1 -n 10"
        process = await asyncio.create_subprocess_exec(
            Path(sys.executable).with_name("schemathesis"),
            *["run", f"{url}/openapi.json", "-H", "Authorization: Bearer acme-key-0123456789", *options.split()],
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
        )
        report, _ = await process.communicate()
        assert process.returncode == 0, report.decode()


async def test_an_unknown_query_parameter_is_refused(served):
    async with served(Agent("clerk", ScriptedModel("Hello."))) as url:
        client = Client(url)
        assert await client.get("/api/runs?session=zz&limit=5") == []
        assert "'session_id' here. It takes: text, limit" in str(await client.get("/api/runs?session_id=zz", 422))
        await client.get("/api/usage?session=zz", 422)
        await client.post("/api/runs?session=zz", {"input": "Hi"}, 422)
        await Client(url, "wrong").get("/api/usage?session=zz", 401)
        assert await client.get("/api/runs") == []


async def test_a_number_that_json_lacks_is_sent_as_text(served):
    graph = Graph(str, float).add_node("read", lambda text: float(text)).add_edge(START, "read").add_edge("read", END)
    async with served(graph.compile()) as url:
        await Client(url).turn("inf", run_id="r1")
        assert (await Client(url).get("/api/runs/r1"))["output"] == "Infinity"


async def test_a_tenant_reads_its_cost_and_its_requests(served):
    agent = Agent("a", ScriptedModel("Hello.", price=Price(input=0, output=1200)), instruction="Be brief.")
    async with served(agent) as url:
        client, path = Client(url), "/api/runs/r/requests?address=" + quote("a/model#1", safe="")
        await client.post("/api/runs", {"input": "hi", "run_id": "r", "session": "s"}, 200, headers=STREAM)
        totals = [(await client.get(each))["usage"] for each in ("/api/runs/r", "/api/sessions/s")]
        assert {each["cost"] for each in (*totals, await client.get("/api/usage"))} == {"0.0012"}
        (request,) = await client.get(path)
        assert [each["content"][0]["text"] for each in request["messages"]] == ["Be brief.", "hi"]
        await Client(url, "bolt-key-0123456789").get(path, 404)
