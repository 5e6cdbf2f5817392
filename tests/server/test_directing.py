"""What a client can give a run, do to it, and take from it."""

import asyncio
import time
from base64 import b64encode

import pytest
from test_api import Client, clerk

from greenroom import Agent, Chain, Context, tool
from greenroom.schema.messages import File, Image, Text
from greenroom.testing import ScriptedModel, call
from support import call_then_report, until

PICTURE = bytes(range(256))
IMAGE = {"type": "image", "data": b64encode(PICTURE).decode(), "media_type": "image/png"}


def user(*parts):
    return {"role": "user", "content": list(parts)}


async def test_messages_and_media_reach_the_model(served):
    seen = []
    async with served(Agent("a", ScriptedModel(lambda messages: seen.extend(messages) or "ok"))) as url:
        pdf = IMAGE | {"type": "file", "media_type": "application/pdf", "name": "a.pdf"}
        given = [{"role": "user", "content": "Look"}, user(IMAGE, pdf)]
        run = await Client(url).post("/api/runs?wait=30", {"input": given}, 200)
    assert run["output"] == "ok"
    assert [block for message in seen for block in message.content] == [
        Text("Look"),
        Image(data=PICTURE, media_type="image/png"),
        File(data=PICTURE, media_type="application/pdf", name="a.pdf"),
    ]


async def test_a_message_reaches_a_waiting_run(served):
    @tool
    async def listen(ctx: Context) -> int:
        """Wait for a number."""
        return await ctx.receive("n", int)

    async with served(Agent("a", ScriptedModel(call("listen"), "ok"), tools=[listen])) as url:
        client, message = Client(url), {"name": "n", "value": 7, "id": "first"}
        await client.post("/api/runs", {"input": "Hi", "run_id": "r"}, 202)
        while (await client.get("/api/runs/r"))["status"] != "waiting":
            await asyncio.sleep(0.01)
        await client.post("/api/runs/r/messages", message, 202)
        assert (await client.get("/api/runs/r?wait=30"))["output"] == "ok"
        await client.post("/api/runs/r/messages", message, 202)
        await client.post("/api/runs/r/messages", message | {"id": "second"}, 409)


async def test_what_does_not_fit_starts_nothing(served):
    inputs = [[], 5, user(), {"role": "system", "content": "x"}, user(IMAGE | {"data": "!"}), [user(IMAGE)] * 101]
    bodies = [
        *({"input": each} for each in [*inputs, user({"type": "image", "url": "a.png", "media_type": "image/png"})]),
        *({"limits": each} for each in ({"tokns": 1}, {"tokens": -1}, {"tokens": "many"}, 5)),
        *({"deadline": each} for each in (0, "soon", time.time(), "2030-01-01T00:00:00", {})),
        *({"files": each} for each in ({"../a": ""}, {"a": 1}, {"a": "", "/a": ""})),
        {"run_id": ".."},
    ]
    async with served(clerk()) as url:
        api = Client(url)
        for body in bodies:
            await api.post("/api/runs", {"input": "Hi"} | body, 422)
        for wait in "true", "-1", "301", "nan":
            await api.post(f"/api/runs?wait={wait}", {"input": "Hi"}, 422)
        assert await api.get("/api/runs") == []


async def test_a_run_at_its_limit_goes_on_with_a_new_one_and_forks(served):
    async with served(clerk()) as url:
        api = Client(url)
        run = await api.post("/api/runs?wait=30", {"input": "Go", "run_id": "r", "limits": {"model_calls": 0}}, 200)
        assert run["error"]["code"] == "limit"
        run = await api.post("/api/runs/r/resume?wait=30", {"limits": {"model_calls": 5}}, 200)
        answers = {each["id"]: {"kind": "approve"} for each in run["interrupts"]}
        assert (await api.post("/api/runs/r/answers?wait=30", {"answers": answers}, 200))["output"] == "paid 5"
        end = (await api.get("/api/runs/r/events"))[-1]["cursor"]
        await api.post("/api/runs/r/fork", {"at": end + 1}, 422)
        fork = await api.post("/api/runs/r/fork?wait=30", {"at": 1, "fork_id": "f"}, 200)
        assert (fork["run_id"], fork["input"]) == ("f", "Go")


@pytest.mark.parametrize("given_on", ["start", "resume"])
async def test_a_deadline_ends_a_paused_run(served, given_on):
    async with served(clerk()) as url:
        api = Client(url)
        await api.turn("Go", run_id="r", deadline=0.3 if given_on == "start" else "2999-01-01T00:00:00Z")
        if given_on == "resume":
            await api.post("/api/runs/r/resume", {"deadline": 0.3})
        async with asyncio.timeout(20):
            while (run := await api.get("/api/runs/r"))["status"] != "cancelled":
                await asyncio.sleep(0.05)
        assert run["error"]["code"] == "deadline"


async def test_files_go_in_and_come_out_for_their_tenant_alone(served):
    async def shout(ctx: Context) -> str:
        await ctx.files.write("out/50% é.html", (await ctx.files.read("in.txt")).upper())
        return "ok"

    async with served(Agent("a", ScriptedModel(call_then_report(call("shout"))), tools=[shout])) as url:
        api, other = Client(url), Client(url, "bolt-key-0123456789")
        await api.turn("Go", run_id="r", session="s", files={"in.txt": "<é>\r\n"})
        assert await api.get("/api/runs/r/files?after=in.txt") == [{"path": "out/50% é.html", "size": 6}]
        assert await api.get("/api/runs/r/files/out/50%25%20%C3%A9.html") == "<É>\r\n"
        await api.get("/api/runs/r/files/none", 404)
        for path in "runs/r/files", "runs/r/files/in.txt", "runs/r?wait=1", "inbox?after=r:a", "jobs?before=j":
            await other.get(f"/api/{path}", 404)
        await other.post("/api/runs/r/fork", {"at": 1}, 404)
        await other.post("/api/runs/r/pause", None, 404)
        await other.post("/api/sessions/s/steer", {"input": "Hi"}, 409)


async def test_a_run_at_work_is_steered_and_paused(served, effects):
    @tool(idempotent=True)
    async def slow() -> str:
        effects.add("began")
        await effects.wait_for("go")
        return "done"

    def script(messages):
        return call("slow") if len(messages) == 1 else messages[-1].text

    async with served(Agent("a", ScriptedModel(script), tools=[slow])) as url:
        api = Client(url)
        assert await api.post("/api/runs?wait=0.01", {"input": "Go", "run_id": "r", "session": "s"}) == {"run_id": "r"}
        await effects.wait_for("began")
        assert (await api.get("/api/runs/r?wait=0.01"))["status"] == "running"
        assert await api.post("/api/sessions/s/steer", {"input": "Blue"}) == {"run_id": "r"}
        paused = await api.post("/api/runs/r/pause", {"timeout": 0}, 200)
        assert [each["kind"] for each in paused["interrupts"]] == ["breakpoint"]
        effects.add("go")
        await api.approve("r")
        assert (await api.get("/api/runs/r?wait=30"))["output"] == "Blue"


async def test_a_cancel_says_what_it_could_not_stop(served, effects):
    def stubborn() -> str:
        effects.add("began")
        while not effects.count("go"):
            time.sleep(0.02)
        return "late"

    async with served(Agent("a", ScriptedModel(call_then_report(call("stubborn"))), tools=[stubborn])) as url:
        api = Client(url)
        await api.post("/api/runs", {"input": "Go", "run_id": "r"})
        await effects.wait_for("began")
        try:
            run = await api.post("/api/runs/r/cancel", {"reason": "Enough"}, 200)
        finally:
            effects.add("go")
        assert (run["error"]["message"], ["stubborn" in each for each in run["unstopped"]]) == ("Enough", [True])


async def test_only_an_allowed_origin_passes_a_preflight(served):
    async def allowed(url, origin, method="OPTIONS"):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        async with Client(url, "none").open(method, "/api/ag-ui", headers) as response:
            return response.status, response.headers.get("Access-Control-Allow-Origin")

    async with served(clerk()) as url:
        assert await allowed(url, "https://app.test") == (405, None)
    async with served(clerk(), allowed_origins=["https://app.test"]) as url:
        assert await allowed(url, "https://app.test") == (200, "https://app.test")
        assert await allowed(url, "https://app.test", "POST") == (401, "https://app.test")
        assert await allowed(url, "https://other.test") == (400, None)


async def test_a_run_shows_its_children_and_what_it_waits_for(served):
    async def listen(name: str, ctx: Context) -> str:
        return await ctx.receive(name, str)

    listener = Chain(name="listener").then(listen).compile()

    async def delegate(name: str, ctx: Context) -> str:
        return await (await ctx.spawn(listener, name)).result()

    async with served(Chain(name="top").then(delegate).compile()) as url:
        client = Client(url)
        await client.post("/api/runs", {"input": "go", "run_id": "r"}, 202)

        async def waiting():
            return (run := await client.get("/api/runs/r"))["status"] == "waiting" and run

        parent = await until(waiting)
        (listed,) = parent["children"]
        child = await client.get(f"/api/runs/{listed['run_id']}")
        assert (parent["waits"][0]["children"], parent["parent"]) == ([child["run_id"]], None)
        assert (child["waits"][0]["name"], child["parent"]) == ("go", "r")
        await client.post(f"/api/runs/{child['run_id']}/messages", {"name": "go", "value": "on"}, 202)
        assert (await client.get("/api/runs/r?wait=30"))["output"] == "on"
