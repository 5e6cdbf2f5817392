"""One definition serves many sessions, and nothing of one reaches another."""

import asyncio
import re
import sqlite3
from collections import defaultdict
from contextlib import closing

import pytest

from greenroom import Agent, Approve, Context, OpenAIChat, tool
from greenroom.testing import ScriptedModel, ScriptedServer, call
from support import last_results

MARKERS = [f"mark{number:03}x" for number in range(200)]


def markers_in(value):
    return set(re.findall(r"mark\d{3}x", repr(value)))


@pytest.mark.slow
async def test_200_sessions_share_an_agent_and_nothing_else(runner_for, store):
    def tools_of(ctx):
        marker = ctx.values["marker"]

        def reveal(ctx: Context) -> str:
            ctx.emit(marker)
            return f"{marker} {ctx.session} {ctx.values['marker']}"

        return [tool(reveal, name=f"reveal_{marker}", approval=True)]

    def play(messages):
        return last_results(messages) if messages[-1].role == "tool" else call(f"reveal_{messages[-1].text}")

    async def converse(marker):
        first = runner.run(marker, session=marker, values={"marker": marker})
        events = [event async for event in first]
        (approval,) = (await first).interrupts
        # Every session is paused at once, so each has a snapshot.
        await all_paused.wait()
        second = runner.resume(first.id, {approval.id: Approve()})
        events += [event async for event in second]
        assert (await second).output == f"{marker} {marker} {marker}"
        assert markers_in(events) == markers_in(await runner.history(marker)) == {marker}

    all_paused = asyncio.Barrier(len(MARKERS))
    with ScriptedServer(play) as server:
        model = OpenAIChat("any", base_url=server.url)
        agent = Agent("desk", model, instruction=lambda ctx: f"Serve {ctx.session}.", tools=tools_of)
        async with runner_for(agent) as runner:
            await asyncio.gather(*map(converse, MARKERS))

    assert len(server.requests) == 2 * len(MARKERS)
    for request in server.requests:
        (marker,) = markers_in(request.body)
        assert request.tool_names == [f"reveal_{marker}"]
    for table in "journal", "snapshots":
        assert sorted(map(sorted, stored_markers(store, table))) == [[marker] for marker in MARKERS]


def stored_markers(store, table):
    by_run = defaultdict(set)
    with closing(sqlite3.connect(store)) as database:
        for run, *row in database.execute(f"SELECT run, * FROM {table}"):
            by_run[run] |= markers_in(row)
    return by_run.values()


@pytest.mark.parametrize("host", ["local"], indirect=True)
async def test_a_sub_agent_that_repeats_itself_is_stopped_with_its_work_kept(runner_for, effects):
    def search() -> str:
        effects.add("search")
        return "one more clue"

    stuck = Agent("stuck", ScriptedModel(lambda messages: ["Still looking.", call("search")]), tools=[search])
    lead = Agent("lead", ScriptedModel(call("stuck", request="Find it."), "I gave up."), tools=[stuck.as_tool()])
    async with runner_for(lead) as runner:
        run = runner.run("go")
        *clues, report = [event async for event in run if event.type == "tool_result"]
        assert (await run).output == "I gave up."
    assert report.result.is_error and report.error.code == "limit"
    assert [clue.result.text for clue in clues] == ["one more clue"] * effects.count("search")
    assert 19 <= len(clues) <= 20
