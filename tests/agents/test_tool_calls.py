"""What a model is told about tools, and what comes of its calls."""

import asyncio
import sys
import threading
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from scenes import caller, events_of, local_only

from greenroom import Agent, Context, DefinitionError, Image, Tool, ToolCall, ToolError, ToolsNode, tool
from greenroom.testing import Finish, ScriptedModel, call


class Point(BaseModel):
    x: int


def test_a_schema_comes_from_annotations_and_the_docstring():
    @tool
    def search(query: str, ctx: Context, limit: Annotated[int, Field(gt=0)] = 5, json: Literal["a", "b"] = "a"):
        """Search the catalogue.

        Args:
            query: What to look for.
        """
        return query

    assert (search.spec.name, search.spec.description) == ("search", "Search the catalogue.")
    assert search.spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["query"],
        "properties": {
            "query": {"type": "string", "description": "What to look for."},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "default": 5},
            "json": {"type": "string", "enum": ["a", "b"], "default": "a"},
        },
    }
    assert search("pens", None) == "pens"


def takes_a_lock(lock: threading.Event): ...


@pytest.mark.parametrize(
    ("build", "mend"),
    [
        (lambda: caller([tool(lambda: 1, name="kb.search"), tool(lambda: 2, name="kb_search")]), "another name"),
        (lambda: caller([tool(lambda: 1, name="final_answer")], output_type=Point), "another name"),
        (lambda: caller([caller([])]), "as_tool"),
        (lambda: caller(tool(lambda: 1)), "list of tools"),
        (lambda: caller([], instruction=None), "instruction"),
        (lambda: Agent("clerk", "gpt"), "OpenAIChat"),
        (lambda: tool(takes_a_lock), "ctx.deps"),
        (lambda: tool(lambda *args: 1), "named parameters"),
        (lambda: tool(lambda ctx: 1), "ctx: Context"),
        (lambda: tool(lambda amount: 1, approval=lambda total: True), "total"),
        (lambda: tool(lambda: 1, aproval=True), "aproval"),
        (lambda: tool("search"), "name="),
        (lambda: ToolsNode([], max_parallel=0), "1 or more"),
    ],
)
def test_a_bad_definition_is_refused_when_built(build, mend):
    with pytest.raises(DefinitionError, match=mend):
        build()


async def test_every_kind_of_function_is_a_tool(runner_for):
    def blocking(point: Point) -> Point:
        return Point(x=point.x + 1)

    @tool(name="kb.search")
    async def search(ctx: Context) -> str:
        return ctx.address

    async def spell():
        yield "a"
        yield "b"

    def scale(factor: int, number: int) -> int:
        return factor * number

    def draw():
        return ["a chart", Image(data=b"\x89PNG", media_type="image/png")]

    calls = call("blocking", point={"x": "1"}), call("kb_search"), call("spell"), call("scale", number=2), call("draw")
    async with runner_for(caller([blocking, search, spell, partial(scale, 3), draw], *calls)) as runner:
        run = runner.run("go", session="s")
        assert (await run).output == '{"x":2} | clerk/tools#1/kb_search#2 | ab | 6 | a chart'
        assert [event.data for event in await events_of(run) if event.type == "custom"] == ["a", "b"]
        assert (await runner.history("s"))[2].tool_results[-1].content[1].data == b"\x89PNG"


async def test_a_failure_is_a_result_and_its_siblings_go_on(runner_for):
    def fail(how: str):
        if how == "politely":
            raise ToolError("No such order.")
        return {"key": lambda: {}["sku"], "exit": sys.exit, "next": lambda: next(iter([])), "not": lambda: "fine"}[
            how
        ]()

    async def cancel_itself():
        raise asyncio.CancelledError

    calls = [call("fail", how=how) for how in ("politely", "key", "not", "exit", "next")]
    async with runner_for(caller([fail, cancel_itself], *calls, call("cancel_itself"))) as runner, asyncio.timeout(10):
        run = runner.run("go")
        results = (await run).output.split(" | ")
        errors = [event.error for event in await events_of(run) if event.type == "tool_result" and event.error]
    assert results[:3] == ["Error: No such order.", "Error: KeyError: 'sku'", "fine"]
    for result, cause in zip(results[3:], ("SystemExit", "StopIteration", "CancelledError"), strict=True):
        assert cause in result
    assert any("in fail" in error.traceback for error in errors)


@local_only
@pytest.mark.parametrize("style", ["function", "gated", "class"])
async def test_bad_calls_run_nothing_and_get_short_errors(runner_for, effects, style):
    def wipe(days: int = 0):
        effects.add("wiped")

    class Wipe(Tool):
        name = "wipe"
        parameters = tool(wipe).parameters

        async def run(self, arguments, ctx):
            wipe()

    bad = [ToolCall("", "wipe", text) for text in ('{"days": 3', "[3]", '{"days": "all"}', '{"weeks": 1}', "null")]
    tools = [{"function": wipe, "gated": tool(wipe, approval=True), "class": Wipe()}[style]]
    agent = Agent("clerk", ScriptedModel(lambda _: [*bad, call("erase")]), tools=tools, max_iterations=3)
    async with runner_for(agent) as runner:
        result = await runner.run("go", session="s")
        results = [each for message in await runner.history("s") for each in message.tool_results]
    assert effects.all() == []
    assert (result.status, result.error.code, result.usage.model_calls) == ("failed", "limit", 3)
    assert len(results) == 18
    assert all(each.is_error and len(each.text) < 200 for each in results)
    assert "wipe" in results[-1].text


async def test_a_call_cut_off_by_the_token_limit_does_not_run(effects):
    agent = caller([tool(lambda: effects.add("ran"), name="wipe")], ToolCall("", "wipe", ""), Finish("length"))
    assert "token limit" in await agent.invoke("go")
    assert effects.all() == []


@local_only
@pytest.mark.parametrize("cap", [1, 3])
async def test_calls_run_up_to_the_cap_and_results_keep_their_order(runner_for, cap):
    entered, running, peaks = [], set(), []
    full = asyncio.Barrier(cap)

    async def work(number: int) -> int:
        entered.append(number)
        running.add(number)
        peaks.append(len(running))
        await full.wait()
        await asyncio.sleep(0.002 * (6 - number))
        running.remove(number)
        return number

    node = ToolsNode([work], max_parallel=cap)
    async with runner_for(caller(node, *(call("work", number=n) for n in range(6)))) as runner:
        assert (await runner.run("go")).output == "0 | 1 | 2 | 3 | 4 | 5"
    assert (max(peaks), entered) == (cap, list(range(6)))


@local_only
async def test_a_gated_call_holds_no_slot(runner_for, effects):
    tools = [tool(lambda: 1, name="gated", approval=True), tool(lambda: effects.add("ran"), name="free")]
    async with runner_for(caller(ToolsNode(tools, max_parallel=1), call("gated"), call("free"))) as runner:
        assert ((await runner.run("go")).status, effects.all()) == ("paused", ["ran"])
