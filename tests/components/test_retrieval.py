import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom import Agent, Chain, Context, Document, InvalidInput, OpenAIEmbedder, Runner, StoreError
from greenroom.components.retrieval import (
    FolderLoader,
    MultiQueryRetriever,
    ParentIndexer,
    ParentRetriever,
    RouterRetriever,
    SQLiteIndex,
    TextSplitter,
)
from greenroom.testing import ScriptedModel, ScriptedServer

FRUIT = [
    Document("apple", "red apple", {"shelf": 1, "tags": ["crisp", "local"]}),
    Document("cherry", "small red cherry", {"shelf": 2}),
    Document("lime", "green lime", {"shelf": 3, "it's": '"odd"'}),
]


@pytest.fixture(scope="module")
def url():
    with ScriptedServer("unused") as server:
        yield server.url


@pytest.fixture
def open_index(tmp_path, url):
    def opened(model="words", **options):
        return SQLiteIndex(tmp_path / "index.db", OpenAIEmbedder(model, base_url=url), **options)

    return opened


@pytest.fixture
async def index(open_index):
    await open_index().indexer().invoke(FRUIT)
    return open_index()


async def ids(retriever, query="red apple"):
    return [each.id for each in await retriever.invoke(query)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["apple", "cherry", "lime"]),
        ({"top_k": 1}, ["apple"]),
        ({"threshold": 0.3}, ["apple", "cherry"]),
        ({"top_k": 1, "where": {"shelf": [2, 3]}}, ["cherry"]),
        ({"where": {"tags": "local", "shelf": 1}}, ["apple"]),
        ({"where": {"it's": '"odd"'}}, ["lime"]),
        ({"where": {"shelf": []}}, []),
    ],
)
async def test_search_options(index, options, expected):
    assert await ids(pickle.loads(pickle.dumps(index.retriever(**options)))) == expected


async def test_a_new_version_replaces_every_old_chunk_even_in_batches(open_index):
    index = open_index()
    for text, expected in [("aaa bbb ccc", ["aaa", "bbb", "ccc"]), ("ddd eee", ["ddd", "eee"]), ("", [])]:
        chunks = await TextSplitter(4).invoke([Document("page", text)])
        await asyncio.gather(*(index.indexer().invoke([chunk]) for chunk in chunks))
        assert sorted(each.text for each in await index.retriever().invoke("any")) == expected


async def test_replacing_deleting_and_pruning_touch_only_their_own_collection(index, open_index):
    others = [open_index(collection="other"), index.for_tenant("other")]
    for other in others:
        assert await ids(other.retriever()) == []
        await other.indexer().invoke(FRUIT)
    await index.indexer().invoke([Document("lime", "red apple pie")])
    await index.delete(["apple"])
    assert await ids(index.retriever()) == ["lime", "cherry"]
    await index.indexer(prune=True).invoke(FRUIT[:1])
    assert await ids(index.retriever()) == ["apple"]
    for other in others:
        assert await ids(other.retriever()) == ["apple", "cherry", "lime"]


async def test_a_run_sees_only_its_tenant(index, store):
    await index.for_tenant("acme").indexer().invoke([Document("plan", "secret plan")])
    flow = Chain(str, list[Document]).then(RouterRetriever({"all": index.retriever()})).compile()
    async with Runner(flow, store=store, host="local") as runner:
        assert [each.id for each in (await runner.run("plan", tenant="acme")).output] == ["plan"]
        assert (await runner.run("plan", tenant="rival")).output == []


async def test_a_thread_that_has_lost_its_run_must_name_the_tenant(index, store):
    def search(query: str, ctx: Context) -> list[str]:
        with ThreadPoolExecutor() as pool:
            with pytest.raises(InvalidInput, match="for_tenant"):
                pool.submit(asyncio.run, ids(index.retriever(), query)).result()
            return pool.submit(asyncio.run, ids(index.for_tenant(ctx.tenant).retriever(), query)).result()

    async with Runner(Chain(str, list[str]).then(search).compile(), store=store, host="local") as runner:
        assert (await runner.run("apple", tenant="acme")).output == []


async def test_a_model_that_searches_sees_only_its_runs_tenant(index, store):
    async def answer(_):
        return " ".join(await ids(index.retriever()))

    await index.for_tenant("acme").indexer().invoke([Document("plan", "secret plan")])
    async with Runner(Agent("a", ScriptedModel(answer)), store=store, host="local") as runner:
        assert (await runner.run("go", tenant="acme")).output == "plan"


async def test_refusals_change_nothing(index, open_index, tmp_path, url):
    with pytest.raises(InvalidInput, match="vectors from 'words'"):
        await open_index("newer").indexer().invoke(FRUIT[:1])
    with pytest.raises(InvalidInput, match="vectors from 'words'"):
        await open_index("newer").retriever().invoke("apple")
    with pytest.raises(InvalidInput, match="Two documents"):
        await index.indexer().invoke(FRUIT * 2)
    with pytest.raises(StoreError, match="no index at"):
        await SQLiteIndex(tmp_path / "typo.db", OpenAIEmbedder("words", base_url=url)).retriever().invoke("apple")
    assert await ids(index.retriever()) == ["apple", "cherry", "lime"]


async def test_a_router_fuses_ranks_and_fails_with_any_search(index):
    retrievers = {"all": index.retriever(top_k=2), "top shelf": index.retriever(where={"shelf": 2})}
    found = await RouterRetriever(retrievers).invoke("red apple")
    assert [(each.id, each.score) for each in found] == [("cherry", 1 / 61 + 1 / 60), ("apple", 1 / 60)]
    assert await ids(RouterRetriever(retrievers, route=lambda _: ["top shelf"])) == ["cherry"]
    with pytest.raises(InvalidInput, match="blank"):
        await RouterRetriever(retrievers).invoke(" ")


async def test_multi_query_keeps_the_original_and_caps_the_rewrites(index):
    model = ScriptedModel("1. green lime\n\n- green lime\n3. small cherry")
    assert await ids(MultiQueryRetriever(index.retriever(top_k=1), model, max_rewrites=1)) == ["apple", "lime"]


async def test_rewrites_are_counted_and_not_repeated_after_a_pause(index, store):
    asked = []
    model = ScriptedModel(lambda messages: asked.append(messages) or "green lime")
    multi = MultiQueryRetriever(index.retriever(top_k=1), model)
    router = RouterRetriever({"one": multi, "two": multi})

    async def search(query: str, ctx: Context) -> list[str]:
        found = await ids(router, query)
        await ctx.ask("Go on?")
        return found

    async with Runner(Chain(str, list[str]).then(search).compile(), store=store, host="local") as runner:
        paused = await runner.run("red apple")
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: "yes"})
    assert (result.output, result.usage.model_calls, len(asked)) == (["apple", "lime"], 2, 2)


async def test_parents_come_back_whole_and_once(open_index):
    index = open_index()
    pages = [Document("a", "green lime\n\nsour lime"), Document("b", "red apple\n\nlime pie tin")]
    assert len(await ParentIndexer(TextSplitter(12), index.indexer(), index).invoke(pages)) == 4
    found = await ParentRetriever(index.retriever(), index).invoke("sour lime")
    assert [each.text for each in found] == [each.text for each in pages]
    assert found[0].score == pytest.approx(1)
    assert await index.for_tenant("other").get(["a"]) == []


@pytest.mark.parametrize("with_parents", [False, True])
async def test_a_file_does_not_replace_its_namesake_from_another_folder(open_index, tmp_path, with_parents):
    index = open_index()

    async def ingest(root, part="."):
        documents = await FolderLoader(root).invoke(part)
        if with_parents:
            return await ParentIndexer(TextSplitter(), index.indexer(), index).invoke(documents)
        return await index.indexer().invoke(await TextSplitter().invoke(documents))

    async def texts():
        retriever = ParentRetriever(index.retriever(), index) if with_parents else index.retriever()
        return sorted(each.text for each in await retriever.invoke("readme"))

    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text(f"readme of {name}")
    await ingest(tmp_path / "a")
    with pytest.raises(InvalidInput, match=r"README\.md.*would replace"):
        await ingest(tmp_path / "b")
    assert await texts() == ["readme of a"]
    (tmp_path / "a/README.md").write_text("new readme")
    await ingest(tmp_path / "a")
    await ingest(tmp_path, "b")
    assert await texts() == ["new readme", "readme of b"]
    await index.delete(["README.md"])
    await ingest(tmp_path / "b")
    assert await texts() == ["readme of b"] * 2
