import random
import time
from urllib.parse import urlencode

from test_api import Client

from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call


@tool(approval=True)
def pay(note: str) -> str:
    return "paid"


def script(messages):
    text = messages[-1].text
    return [call("pay", note=text), call("pay", note="fee")] if "pay" in text else "ok"


async def pages(api, path, **query):
    """Every page, by following the links, and the totals that they gave."""
    link, found, totals = f"?{urlencode(query)}", [], set()
    while link:
        async with api.open("GET", path + link) as response:
            assert response.status == 200, await response.text()
            body = await response.json()
            found += body["messages"] if isinstance(body, dict) else body
            totals.add(response.headers.get("X-Total-Count"))
            link = response.headers.get("Link", "").partition(">")[0][1:]
    assert totals <= {str(len(found)), *([None] if "text" in query else [])}
    return found


async def test_pages_of_any_size_hold_exactly_what_the_filters_choose(served, store):
    rng, inputs = random.Random(7), {}
    words = ["pay 5%", "blue_é", "blue" + "." * 600 + "deep", "text"]
    runner = Runner(Agent("a", ScriptedModel(script), tools=[pay]), host="local", store=store)
    async with served(runner) as url:
        for tenant in "acme", "bolt":
            for number in range(10):
                text = inputs[tenant, f"r:{number}"] = rng.choice(words)
                session = f"s&{number % 4 if 'pay' not in text else number + 10}"
                await runner.run(text, run_id=f"r:{number}", session=session, tenant=tenant)
            for job in "j1", "j2", "j3":
                async for _ in runner.map(["row", "row"], job_id=job, tenant=tenant):
                    pass
        api, runs = Client(url), await runner.runs(tenant="acme")
        middle = (runs[9].created_at + runs[10].created_at) / 2
        jobs = {job: [each.run_id for each in await runner.runs(job=job, tenant="acme")] for job in ("j1", "j2", "j3")}
        choices = [
            ({}, lambda run: True),
            ({"root": "a", "status": "paused"}, lambda run: run.status == "paused"),
            ({"root": "b"}, lambda run: False),
            ({"since": middle}, lambda run: run.created_at > middle),
            ({"until": middle}, lambda run: run.created_at < middle),
            ({"session": "s&1"}, lambda run: run.session == "s&1"),
            ({"job": "j2", "until": time.time()}, lambda run: run.run_id in jobs["j2"]),
        ]
        for query, fits in choices:
            ids = [run.run_id for run in runs if fits(run)]
            sessions = [run.session for run in runs if run.session in {each.session for each in runs if fits(each)}]
            waiting = [each.id for id in ids[::-1] for each in await runner.interrupts(id, tenant="acme")]
            for limit in 1, 3:
                found = {
                    name: await pages(api, f"/api/{name}", limit=limit, **query)
                    for name in ("runs", "inbox", "sessions", "jobs")
                }
                assert [each["run_id"] for each in found["runs"]] == ids
                assert [each["id"] for each in found["inbox"]] == waiting
                assert [each["session"] for each in found["sessions"]] == list(dict.fromkeys(filter(None, sessions)))
                assert [each["job_id"] for each in found["jobs"]] == [j for j in jobs if {*jobs[j]} & {*ids}][::-1]
        for text in "blue", "deep", "%", "_é", "text", "role":
            expected = [run.run_id for run in runs if text in inputs.get(("acme", run.run_id), "")]
            assert [each["run_id"] for each in await pages(api, "/api/runs", limit=1, text=text)] == expected
        paused = [run for run in runs if run.status == "paused"]
        assert len(await pages(api, "/api/inbox", limit=1, text="fee", tool="pay")) == len(paused) > 1
        assert [each["job_id"] for each in await pages(api, "/api/jobs", text="2")] == ["j2"]
        history = await pages(api, "/api/sessions/s&1")
        assert await pages(api, "/api/sessions/s&1", limit=1, role="user") == history[::2] != []
        for bad in "runs?since=soon", "runs?text=%00", "sessions?before=x", "inbox?after=x", "runs?root=a&root=b":
            await api.get(f"/api/{bad}", 422)


async def test_two_jobs_are_compared_for_their_own_tenant(served, store):
    runner = Runner(Agent("a", ScriptedModel("ok")), host="local", store=store)
    async with served(runner) as url:
        for job, rows in ("old/1", ["x", "x"]), ("new", ["x", "xxx"]):
            async for _ in runner.map(rows, job_id=job, tenant="acme", score=lambda row, result: len(row)):
                pass
        found = await Client(url).get(path := "/api/jobs/old%2F1/compare/new")
        await Client(url, "bolt-key-0123456789").get(path, 404)
    assert (found["a"], found["rows"][1]) == ("old/1", {"key": "2", "a": {"score": 1}, "b": {"score": 3}})
    assert [round(each, 3) for each in found["scores"]["score"]["interval"]] == [-11.706, 13.706]
