import json
from pathlib import Path

import pytest

from greenroom import (
    Agent,
    Approve,
    Context,
    DefinitionError,
    InvalidInput,
    OpenAIChat,
    Operations,
    Redact,
    Reject,
    ToolCall,
    tool,
)
from greenroom.testing import ScriptedModel, ScriptedServer, call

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
