"""The routes behind the console's inbox, chat and jobs."""

import asyncio
import random
from collections import Counter, defaultdict
from urllib.parse import quote

import pytest
from test_api import Client
from test_listing import pages

from greenroom import END, START, Agent, Approve, Context, Graph, Image, Message, ModelError, Runner, tool
from greenroom.server.markdown import Element, markdown_tree
from greenroom.testing import ScriptedModel, call
from support import last_results


@tool(approval=True)
def pay(to: str, amount: int) -> str:
    return f"paid {to}"


def script(messages):
    if messages[-1].role == "tool":
        return f"**Done:** {last_results(messages)}"
    verb, *names = messages[-1].text.split()
    return ["On it.", *(call("pay", to=name, amount=700 + len(name)) for name in names)] if verb == "pay" else "ok"


def payer(store):
    return Runner(Agent("a", ScriptedModel(script), tools=[pay]), host="local", store=store)


def addressed(interrupt, **answer):
    return {"run_id": interrupt["run_id"], "interrupt_id": interrupt["id"], "answer": answer}


async def test_each_of_many_answers_is_taken_or_refused_by_itself(served, store):
    async with served(runner := payer(store)) as url:
        api, other = Client(url), Client(url, "bolt-key-0123456789")
        for run_id, text in {"r": "pay Ann Bo Cy", "s": "pay Di"}.items():
            await runner.run(text, run_id=run_id, tenant="acme")
        ann, bo, cy, di = sorted(await api.get("/api/inbox"), key=lambda each: each["info"]["arguments"]["to"])
        (stranger,) = await other.post("/api/inbox/answers", {"answers": [addressed(ann, kind="approve")]}, 200)
        assert (stranger["error"]["code"], stranger["decision"]) == ("not_found", None)

        answers = [
            addressed(ann, kind="approve", by="me"),
            addressed(bo, kind="approve", arguments={"to": "Bo", "amount": "lots"}),
            addressed(cy, kind="reject", reason="No", by="first"),
            addressed(cy, kind="approve", by="second"),
            addressed(di | {"run_id": "\0"}, kind="approve"),
            addressed(di, kind="approve"),
        ]
        outcomes = await api.post("/api/inbox/answers", {"answers": answers}, 200)
        assert [(bool(each["error"]), each["decision"] and each["decision"]["by"]) for each in outcomes] == [
            *[(False, "me"), (True, None), (False, "first"), (True, "first"), (True, None), (False, None)]
        ]
        assert await api.get("/api/inbox") == [bo]
        assert (await runner.attach("s", tenant="acme")).output == "**Done:** paid Di"
        assert await other.get("/api/decisions") == []


def one_node(function, **options):
    graph = Graph(str, str, name="g").add_node("node", function, **options)
    return graph.add_edge(START, "node").add_edge("node", END).compile()


async def test_repeating_an_answer_does_not_try_a_failed_run_again(served, store, effects):
    async def node(text: str, ctx: Context) -> str:
        effects.add(await ctx.ask("Which?", str))
        raise ValueError("Down")

    async with served(runner := Runner(one_node(node, idempotent=True), host="local", store=store)) as url:
        api = Client(url)
        await runner.run("", run_id="r", tenant="acme")
        (asked,) = await api.get("/api/inbox")
        for by in "ana", "bo":
            body = {"answers": [addressed(asked, kind="value", value="this", by=by)]}
            (outcome,) = await api.post("/api/inbox/answers", body, 200)
            assert (outcome["error"], outcome["decision"]["by"]) == (None, "ana")
            assert (await runner.attach("r", tenant="acme")).status == "failed"
            if by == "ana":
                failed = await runner.summary("r", tenant="acme")
        assert await runner.summary("r", tenant="acme") == failed
    assert effects.all() == ["this"]


@pytest.mark.parametrize("answer", [{"kind": "retry"}, {"kind": "completed", "result": "x"}, {"kind": "reject"}])
async def test_every_answer_to_an_unknown_outcome_records_who_gave_it(served, store, answer):
    async def node(text: str) -> str:
        await asyncio.Event().wait()

    async with served(runner := Runner(one_node(node, timeout=0.01), host="local", store=store)) as url:
        api = Client(url)
        await runner.run("", tenant="acme")
        (asked,) = await api.get("/api/inbox")
        answers = [addressed(asked, **answer, by=by) for by in ("ana", "bo")]
        outcomes = await api.post("/api/inbox/answers", {"answers": answers}, 200)
        assert [(each["error"], each["decision"]["by"]) for each in outcomes] == [(None, "ana")] * 2


async def test_a_turn_has_the_interrupts_of_its_children(served, store):
    clerk = Agent("clerk", ScriptedModel(script), tools=[pay])

    async def node(text: str, ctx: Context) -> str:
        return await (await ctx.spawn(clerk, text)).result()

    graph = Graph(str, str, name="g").add_node("node", node, idempotent=True)
    root = graph.add_edge(START, "node").add_edge("node", END).compile()
    async with served(runner := Runner(root, host="local", store=store)) as url:
        await runner.run("pay Ann", run_id="r", tenant="acme")
        api = Client(url)
        (asked,) = (await api.get("/api/runs/r/turn"))["interrupts"]
        (outcome,) = await api.post("/api/inbox/answers", {"answers": [addressed(asked, kind="approve", by="me")]}, 200)
        assert (outcome["decision"]["by"], outcome["decision"]["interrupt"]) == ("me", asked)
        for path in "/api/runs/r", "/api/runs/r/turn":
            assert (await api.get(path))["decisions"] == [outcome["decision"]]
        assert (await runner.attach("r", tenant="acme")).output == "**Done:** paid Ann"


async def test_steering_with_one_id_is_heard_once(served, store):
    async with served(runner := payer(store)) as url:
        paused = await runner.run("pay Ann", session="s", tenant="acme")
        for id in "one", "one", "two":
            await Client(url).post("/api/sessions/s/steer", {"input": id, "id": id}, 202)
        await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()}, tenant="acme")
        assert [each.text for each in await runner.history("s", role="user", tenant="acme")] == [
            "pay Ann",
            "one",
            "two",
        ]


async def test_a_models_request_is_the_same_when_only_its_own_records_are_read(served, store):
    outages = [ModelError("Down")]

    @tool
    def look(at: int) -> str:
        return "x" * 5000 * at

    def work(messages):
        calls = sum(each.role == "tool" for each in messages)
        return (
            outages.pop()
            if calls == 4 and outages
            else "Done."
            if calls in (2, 6) and messages[-1].role == "tool"
            else call("look", at=calls)
        )

    agent = Agent("a", ScriptedModel(work), tools=[look], instruction="Look.")
    async with served(runner := Runner(agent, host="local", store=store)) as url:
        await runner.run("First", session="s", tenant="acme")
        assert (await runner.run("Again", session="s", run_id="r", tenant="acme")).status == "failed"
        await runner.resume("r", tenant="acme")
        api, cursors = Client(url), defaultdict(list)
        async for event in runner.attach("r", tenant="acme"):
            cursors[event.address].append(event.cursor)
        requests = await runner.requests("r", tenant="acme")
        assert any(each.error for each in requests)
        for address, count in Counter(each.address for each in requests).items():
            path = f"/api/runs/r/requests?address={quote(address, safe='')}"
            near = await api.get(f"{path}&first={min(cursors[address])}&last={max(cursors[address])}")
            assert near == await api.get(path) and len(near) == count


async def test_a_search_of_interrupts_or_decisions_has_pages_and_a_true_total(served, location):
    rng = random.Random(3)
    async with served(runner := payer(location)) as url:
        api = Client(url)
        for number in range(6):
            await runner.run(
                f"pay {' '.join(rng.choices(['Ann', 'Bo', 'ANNA'], k=3))}", run_id=f"r{number}", tenant="acme"
            )
        raised = await api.get("/api/inbox")
        answered = [each for each in raised if rng.random() < 0.5]
        await api.post(
            "/api/inbox/answers", {"answers": [addressed(each, kind="reject", by="Zed") for each in answered]}, 200
        )
        searches = {
            "ann": lambda each: each["info"]["arguments"]["to"] != "Bo",
            "702": lambda each: each["info"]["arguments"]["to"] == "Bo",
            "r2": lambda each: each["run_id"] == "r2",
            "amount": lambda each: False,
        }
        for text, fits in searches.items():
            for limit in 1, 4:
                waiting = [each for each in raised if fits(each) and each not in answered]
                assert await pages(api, "/api/inbox", text=text, limit=limit) == waiting
                decisions = await pages(api, "/api/decisions", text=text, limit=limit)
                assert [each["interrupt"] for each in decisions] == [each for each in answered if fits(each)][::-1]
        for path, expected in ("inbox?tool=pay", len(raised) - len(answered)), ("decisions?text=zed", len(answered)):
            async with api.open("GET", f"/api/{path}&limit=1") as response:
                assert int(response.headers["X-Total-Count"]) == expected > 1


async def test_sessions_have_their_first_words_and_their_turns(served, location):
    async with served(runner := payer(location)) as url:
        api, name = Client(url), "a/b"
        picture = Image(data=b"12345", media_type="image/png")
        await runner.run(Message.user("Look\n  here " + "x" * 600, picture), session=name, run_id="1", tenant="acme")
        await runner.run("pay Ann", session=name, run_id="2", tenant="acme")
        await runner.run("Other", session="c", tenant="acme")
        found = await pages(api, "/api/sessions", limit=1)
        assert [(each["root"], each["title"]) for each in found] == [("a", "Other"), ("a", f"Look here {'x' * 69}…")]
        for text, expected in {"here": [name], "/b": [name], "Ann": [], "role": []}.items():
            assert [each["session"] for each in await pages(api, "/api/sessions", limit=1, text=text)] == expected

        assert [each["kind"] for each in (await api.get("/api/runs/2/turn"))["interrupts"]] == ["approval"]
        await api.approve("2")
        second, first = await pages(api, f"/api/sessions/{quote(name, safe='')}/turns", limit=1)
        assert first["attachments"] == [{"name": None, "media_type": "image/png", "size": 5}]
        assert [line.get("text") or (line["name"], line["status"], line["result"]) for line in second["lines"]] == [
            *["On it.", ("pay", "completed", "paid Ann"), "**Done:** paid Ann"]
        ]
        assert (second["input"], second["interrupts"], second["decisions"][0]["kind"]) == ("pay Ann", [], "approve")
        await Client(url, "bolt-key-0123456789").get("/api/runs/2/turn", 404)


async def test_a_jobs_rows_and_causes_agree_with_its_items(served, location):
    rng = random.Random(11)
    causes = [
        "No order '{}x'",
        "Timed out after {}.5 s",
        "The model answered 401: req_{}",
        "The model answered 404: req_{}",
    ]
    rows = [rng.choice([*causes, "fine {}", "unscorable {}", "refused {}"]).format(number) for number in range(30)]

    def reply(messages):
        return "ok" if messages[-1].text.islower() else ModelError(messages[-1].text)

    options = {
        "to_input": lambda row: {}["input"] if "refused" in row else row,
        "score": lambda row, result: 1 / ("fine" in row),
    }
    runner = Runner(Agent("a", ScriptedModel(reply)), host="local", store=location)
    async with served(runner) as url:
        api, path = Client(url), "/api/jobs/a%2Fb"
        items = [item async for item in runner.map(rows, job_id="a/b", samples=2, tenant="acme", **options)]
        expected = sorted((item.number, item.sample, item.result.status, item.scores) for item in items)
        samples = [sample for row in await pages(api, f"{path}/rows", limit=7) for sample in row["samples"]]
        assert [(each["number"], each["sample"], each["status"], each["scores"]) for each in samples] == expected
        detail, failures = await api.get(path), await api.get(f"{path}/failures")
        assert detail["summary"]["counts"] == Counter(item.result.status for item in items)
        assert (detail["intervals"], detail["seconds_left"]) == ({"score": [1, 1]}, None)
        assert len(failures) == len(causes) + 2
        assert sum(each["samples"] for each in failures if not each["in_scorer"]) == detail["report"]["failed"]
        for failure in failures:
            chosen = [rows[int(row["key"]) - 1] for row in await pages(api, f"{path}/rows", cause=failure["cause"])]
            assert (2 * len(chosen), len({row[:2] for row in chosen})) == (failure["samples"], 1)
        failed = await pages(api, f"{path}/rows", status="failed", text="1", limit=2)
        keys = {item.key for item in items if item.result.status == "failed" and "1" in item.key}
        assert [row["key"] for row in failed] == sorted(keys, key=int)
        for part in "", "/rows", "/failures":
            await Client(url, "bolt-key-0123456789").get(path + part, 404)


def nodes(tree):
    for node in tree:
        yield node
        yield from nodes(node.children) if isinstance(node, Element) else ()


def test_no_markdown_gives_markup_or_an_address_to_load_and_no_word_is_lost():
    rng = random.Random(5)
    pieces = ["<img src=x>", "<!-- kept -->", "![kept](http://127.0.0.1/a)", "[kept](javascript:x)", "[kept](//host)"]
    pieces += ["[kept](HTTPS://127.0.0.1)", "kept", "**", "_", "`", "\n", "\n\n", "\n> ", "\n- ", "\n3. ", "\n# ", " "]
    pieces += ["\n---\n", "~~", "\n    ", "\n" + "> " * 8, "\n\n|a|b|\n|:-|-:|\n|c|d|\n\n"]
    tags = "p br hr blockquote pre code em strong s span a ul ol li table thead tbody tr th td h1 h2"
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=15))
        found = list(nodes([text] if (tree := markdown_tree(text)) is None else tree))
        elements = [each for each in found if isinstance(each, Element)]
        assert {each.tag for each in elements} <= set(tags.split())
        assert all(each.href.lower().startswith("http") for each in elements if each.href)
        assert "".join(each for each in found if isinstance(each, str)).count("kept") == text.count("kept"), text
    assert markdown_tree("> " * 500 + "deep") is markdown_tree("*" * 5000 + "deep" + "*" * 5000) is None
