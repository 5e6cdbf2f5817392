import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from greenroom import (
    END,
    START,
    Agent,
    Approve,
    Context,
    DefinitionError,
    File,
    FileTools,
    Graph,
    Image,
    InvalidInput,
    Message,
    OpenAIChat,
    Operations,
    Redact,
    Reject,
    ToolCall,
    tool,
)
from greenroom.testing import ScriptedModel, ScriptedServer, call
from support import call_then_report

PATTERN, SECRET = r"\bcode \d+ zebra\b", "code 4242 zebra"
local = pytest.mark.parametrize("host", ["local"], indirect=True)


def stored(store):
    return b"".join(path.read_bytes() for path in Path(store).parent.glob("runs.db*") if path.is_file())


async def fetch(ctx: Context) -> dict[str, str]:
    await ctx.files.write("out.txt", SECRET)
    ctx.emit(SECRET)
    return {"note": f"fetched\n{SECRET}"}


def crash() -> str:
    raise ValueError(f"crashed {SECRET}")


async def consult(ctx: Context) -> str:
    return await ctx.ask(f"asked {SECRET}")


@tool(approval=True)
def pay(note: str) -> str:
    return note


@local
async def test_redacted_text_reaches_neither_model_nor_store_nor_events(runner_for, store):
    escaped = ToolCall("c", "pay", json.dumps({"note": SECRET}).replace("z", r"\u007a"))
    with (
        ScriptedServer([call("fetch"), call("crash")], f"found {SECRET}") as inner,
        ScriptedServer([call("aide", request="go"), escaped, call("consult")], f"said {SECRET} twice") as outer,
    ):
        aide = Agent("aide", OpenAIChat("any", base_url=inner.url), tools=[fetch, crash], instruction=SECRET)
        model, tools = OpenAIChat("any", base_url=outer.url), [aide.as_tool(), pay, consult]
        async with runner_for(Agent("lead", model, tools=tools, middleware=[Redact(PATTERN)])) as runner:
            run = runner.run(f"input {SECRET}", session="s", files={"a": f"file {SECRET}"}, values={"v": SECRET})
            events = [event async for event in run]
            ids = {each.kind: each.id for each in (await run).interrupts}
            await (await runner.steer("s", f"steered {SECRET}"))
            answers = {ids["approval"]: Reject(f"refused {SECRET}"), ids["question"]: f"answered {SECRET}"}
            resumed = runner.resume(run.id, answers)
            events += [event async for event in resumed]
            assert (await resumed).output == "said [redacted] twice"
        sent = repr([request.body for request in (*inner.requests, *outer.requests)])
    for word in ("input", "crashed", "found", "steered", "refused", "answered"):
        assert f"{word} [redacted]" in sent
        assert f"{word} [redacted]".encode() in stored(store)
    assert "4242 " not in sent + repr(events)
    assert b"4242 " not in stored(store)


async def test_job_rows_and_tool_results_are_redacted_by_a_function(runner_for, store):
    redact = Redact(lambda text: text.replace(SECRET, "***"))
    agent = Agent("clerk", ScriptedModel(call("crash"), "done"), tools=[crash], middleware=[redact])
    async with runner_for(agent) as runner:
        assert [item.result.output async for item in runner.map([f"row {SECRET}"], job_id="j")] == ["done"]
    assert b"row ***" in stored(store)
    assert b"crashed ***" in stored(store)
    assert SECRET.encode() not in stored(store)


@dataclass
class Notes:
    lines: list[str] = field(default_factory=list)
    by_card: dict[str, int] = field(default_factory=dict)
    card: float | str = 0.0
    share: float = 0.0


@local
async def test_a_graphs_state_and_streamed_text_are_redacted(runner_for, store):
    def note(_: str, ctx: Context) -> str:
        ctx.state.lines.append(SECRET)
        ctx.state.by_card = {"4242424242424242": 1, "4242424242424243": 2}
        ctx.state.card, ctx.state.share = 4242424242424242.0, 0.1234567890123456
        return "go"

    async def recite(_: str, ctx: Context) -> AsyncIterator[str]:
        assert (ctx.state.lines, ctx.state.card, ctx.state.share) == (["[redacted]"], "[redacted]", 0.1234567890123456)
        assert ctx.state.by_card == {"[redacted]": 1, "[redacted] (2)": 2}
        for piece in "said code 42", "42 zebra":
            yield piece
            await asyncio.sleep(0)

    graph = Graph(str, str, state=Notes)
    graph.add_node("note", note)
    graph.add_node("clerk", Agent("clerk", ScriptedModel("I "), middleware=[Redact(PATTERN, r"\b\d{16}\b")]))
    graph.add_node("recite", recite)
    for edge in (START, "note"), ("note", "clerk"), ("clerk", "recite"), ("recite", END):
        graph.add_edge(*edge)
    async with runner_for(graph.compile()) as runner:
        run = runner.run("go")
        shown = "".join([event.text async for event in run if event.type == "text"])
        assert (shown, (await run).output) == ("I said [redacted]", "said [redacted]")
    assert b"4242 " not in stored(store) and b"42424242" not in stored(store)


@local
async def test_attached_text_and_links_are_redacted_and_other_media_are_not(runner_for, store):
    seen = []
    kept = File(data=b"%PDF 4242", media_type="application/pdf"), Image(url="data:image/png;base64,/4242/")
    table = File(data=b"caf\xe9,4242", media_type="text/csv")
    model = ScriptedModel(lambda messages: seen.extend(messages[0].content) or "ok")
    async with runner_for(Agent("clerk", model, middleware=[Redact(r"\b4242\b", replacement="X")])) as runner:
        await runner.run(Message.user(table, Image(url="https://example.com/a.png?pin=4242"), *kept))
    assert (seen[0].data, seen[1].url, *seen[2:]) == (b"caf\xe9,X", "https://example.com/a.png?pin=X", *kept)
    assert b",4242" not in stored(store) and b"=4242" not in stored(store)


@local
async def test_no_page_or_search_of_a_directory_shows_part_of_a_match(runner_for, tmp_path):
    (root := tmp_path / "root").mkdir()
    (root / "notes").write_text(SECRET)
    model = ScriptedModel(call_then_report(call("read_file", path="notes", column=2), call("grep", pattern="4242")))
    async with runner_for(Agent("clerk", model, middleware=[FileTools(root), Redact(PATTERN)])) as runner:
        assert (await runner.run("go")).output == "1\tredacted] | (No lines match.)"


@local
@pytest.mark.parametrize("form", ["{0}\n{0}", "Found {0} in the inbox.", 'A 5" disk holds {0}'])
async def test_an_escape_hides_no_match_where_json_is_part_of_a_text(runner_for, store, form):
    def export() -> str:
        return form.format(json.dumps({"body": f"Hello,\n{SECRET}"}))

    model = ScriptedModel(call_then_report(call("export")))
    async with runner_for(Agent("clerk", model, tools=[export], middleware=[Redact(PATTERN)])) as runner:
        assert (await runner.run("go")).output == export().replace(SECRET, "[redacted]")
    assert b"4242 zebra" not in stored(store)


@local
async def test_text_is_refused_where_the_rules_are_not_known(runner_for, store):
    agent = Agent("clerk", ScriptedModel(call("pay", note="x"), "done"), tools=[pay], middleware=[Redact(PATTERN)])
    async with runner_for(agent) as runner:
        (asked,) = (await runner.run("go", run_id="r")).interrupts
    async with Operations(store) as operations:
        with pytest.raises(InvalidInput, match="needs its code"):
            await operations.answer("r", {asked.id: Reject(SECRET)})
        await operations.answer("r", {asked.id: Approve(by="reviewer")})


@pytest.mark.parametrize("rules", [(), ("(",), ("x*",), ("[a-z]+",), (["x"],)])
def test_rules_that_cannot_work_are_refused(rules):
    with pytest.raises(DefinitionError):
        Redact(*rules)
