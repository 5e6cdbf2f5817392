"""What the API tells of a run's steps and changes, of workers and schedules, and of a root's outline."""

import random

import pytest
from test_api import Client

from greenroom import END, START, Agent, Context, Graph, LoopAgent, Message, Runner, Schedule
from greenroom.server import inspection
from greenroom.testing import ScriptedModel

KEY = "acme-key-0123456789"


def looping(rng, given):
    """Nodes in a loop and a subgraph, with a join after them. Each notes its input and gives a list of its own."""
    passes = rng.randint(1, 3)

    def node(name):
        async def work(items: list[str], ctx: Context) -> list[str]:
            given[ctx.address] = items
            if name == "tail":
                return [name] * int(ctx.address.rpartition("#")[2])
            return [ctx.address]

        return work

    inner = Graph(list[str], list[str], name="inner").add_node("deep", node("deep"))
    inner.add_edge(START, "deep").add_edge("deep", END)
    graph = Graph(list[str], list[str], name="outer").add_node("inner", inner.compile())
    for name in "head", "tail", "side", "join":
        graph.add_node(name, node(name))
    for edge in (START, "head"), ("head", "inner"), ("inner", "tail"), (START, "side"), ("side", "join"), ("join", END):
        graph.add_edge(*edge)
    if rng.random() < 0.5:
        graph.add_edge("head", "join")
    return graph.add_branch("tail", lambda seen: "head" if len(seen) < passes else "join", ["head", "join"]).compile()


@pytest.mark.parametrize("seed", range(6))
async def test_a_nodes_inputs_are_what_it_was_given(served, store, seed, monkeypatch):
    monkeypatch.setattr(inspection, "RECORDS_PER_READ", 3)
    given = {}
    runner = Runner(looping(random.Random(seed), given), host="local", store=store)
    async with served(runner) as url:
        api, run = Client(url), runner.run(["first"], run_id="r", tenant="acme")
        ends = [each async for each in run if each.type == "finished" and each.address in given]
        assert len(ends) == len(given) >= 5
        for event in ends:
            step = await api.get(f"/api/runs/r/steps/{event.cursor}")
            assert sorted(item for each in step["inputs"] for item in each["value"]) == sorted(given[event.address])
            assert step["output"][0] in (event.address, "tail")
        await api.get("/api/runs/r/steps/9999", 404)
        await Client(url, "bolt-key-0123456789").get("/api/runs/r/steps/1", 404)


async def test_changes_are_against_the_files_that_the_run_found(served, store):
    async def edit(word: str, ctx: Context) -> str:
        await ctx.files.write("a/log", word)
        await ctx.files.write("same", "same")
        await (ctx.files.write("new", "x\n") if word == "one" else ctx.files.delete("new"))
        return word

    graph = Graph(str, str).add_node("edit", edit).add_edge(START, "edit").add_edge("edit", END).compile()
    runner = Runner(graph, host="local", store=store)
    async with served(runner) as url:
        api = Client(url)
        await runner.run("one", run_id="1", session="s", files={"same": "same"}, tenant="acme")
        await runner.run("two", run_id="2", session="s", tenant="acme")
        listed = [[(*each.values(),) for each in await api.get(f"/api/runs/{id}/changes")] for id in "12"]
        assert listed == [[("a/log", "added"), ("new", "added")], [("a/log", "changed"), ("new", "deleted")]]
        async with api.open("GET", "/api/runs/2/changes/a/log") as response:
            assert await response.text() == "@@ -1 +1 @@\n-one\n\\ No newline\n+two\n\\ No newline\n"
        await api.get("/api/runs/2/changes/same", 404)


async def test_a_search_finds_exactly_the_inputs_that_hold_the_text(location):
    rng, words = random.Random(3), ["user", "text", "role", "salt", "äsalt", "kind", "echo", "." * 600]
    inputs = {}
    async with Runner(Agent("echo", ScriptedModel("user " * 200)), host="local", store=location) as runner:
        for number in range(16):
            texts = inputs[str(number)] = [" ".join(rng.sample(words, 2)) for _ in range(rng.choice([1, 1, 2]))]
            await runner.run([Message.user(text) for text in texts], run_id=str(number))
        for word in words[:-1]:
            found = {run.run_id for run in await runner.runs(text=word)}
            assert found == {id for id, texts in inputs.items() if word in " ".join(texts)}


async def test_workers_are_for_a_server_of_one_tenant_and_schedules_for_their_own(served, store):
    def runner():
        loop = LoopAgent("loop", [Agent(name, ScriptedModel(name)) for name in "ab"], max_rounds=2)
        return Runner(loop, host="local", store=store, schedules=[Schedule("0 9 29 2 *", "Go", tenant="acme")])

    async with served(runner(), keys={KEY: "acme"}) as url:
        assert [each["roots"] for each in await Client(url).get("/api/workers")] == [["loop"]]
    async with served(runner()) as url:
        await Client(url).get("/api/workers", 403)
        assert [(each["name"], each["latest"]) for each in await Client(url).get("/api/schedules")] == [("loop", None)]
        assert await Client(url, "bolt-key-0123456789").get("/api/schedules") == []
        outline = (await Client(url).get("/api/root"))["outline"]
        names = {box["id"]: box["label"] for box in outline["boxes"]}
        arrows = [(names[each["source"]], names[each["target"]]) for each in outline["arrows"]]
        assert arrows == [(START, "a"), ("a", "b"), ("b", END), ("b", "a")]
