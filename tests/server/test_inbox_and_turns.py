"""The routes behind the console's inbox, chat and jobs."""

import random
from collections import Counter
from urllib.parse import quote

from test_api import Client
from test_listing import pages

from greenroom import Agent, Image, Message, ModelError, Runner, tool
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
