import re
import sqlite3
from contextlib import closing

import pytest

from greenroom import Agent, Approve, DefinitionError, FileTools, Message, OffloadResults, Summarize, Usage, tool
from greenroom.testing import ScriptedModel, call
from support import call_then_report

pytestmark = pytest.mark.parametrize("host", ["local"], indirect=True)


async def fetch(n: int, size: int) -> str:
    return f"<{n}>" + "".join(f"line {line:06}\n" for line in range(size // 12)) + f"</{n}>"


@tool(approval=True)
async def confirm(n: int) -> str:
    return f"<{n}>"


def tokens(messages):
    """Counted apart from the middleware's own estimate."""
    blocks = [block for message in messages for block in message.content]
    return sum(len((getattr(block, "arguments", None) or block.text).encode()) for block in blocks) // 4


def wants_summary(messages):
    return "Transcript:" in messages[-1].text


def stored_bytes(store):
    columns = {"journal": "record", "snapshots": "body", "large_values": "body"}
    with closing(sqlite3.connect(store)) as db:
        return sum(db.execute(f"SELECT total(length({c})) FROM {t}").fetchone()[0] for t, c in columns.items())


async def test_500_turns_stay_in_the_window_at_a_flat_cost_across_a_pause(runner_for, store):
    window, requests, summaries, stored = 4000, {}, [], {}

    def script(messages):
        if wants_summary(messages):
            summaries.append(tokens(messages))
            return "Pages were fetched in order."
        assert messages[0].text == "Fetch 500 pages."
        results = messages[-1].tool_results
        turn = int(re.match(r"<(\d+)>", results[0].text)[1]) + 1 if results else 0
        assert turn not in requests
        requests[turn] = tokens(messages)
        if turn % 100 == 0:
            stored[turn] = stored_bytes(store)
        if turn == 500:
            return "done"
        return call("confirm", n=turn) if turn == 250 else call("fetch", n=turn, size=400 if turn % 50 else 20_000)

    middleware = [FileTools(), OffloadResults(result_tokens=500), Summarize(context_tokens=window)]
    agent = Agent("a", ScriptedModel(script), tools=[fetch, confirm], middleware=middleware, max_iterations=501)
    async with runner_for(agent) as runner:
        paused = await runner.run("Fetch 500 pages.")
    async with runner_for(agent) as runner:
        result = await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
    assert result.output == "done" and result.usage.model_calls == 501 + len(summaries)
    sizes = list(requests.values())
    assert max(sizes + summaries) < window and len(summaries) < 50
    # The first hundred start from an empty history, which the margin allows for.
    assert sum(sizes[-100:]) < 1.15 * sum(sizes[:100])
    assert 0 < stored[500] - stored[400] < 1.1 * (stored[100] - stored[0])


async def test_a_history_far_over_the_window_is_read_in_pieces_and_stays_summarised(runner_for):
    pieces = []

    def summarise(messages):
        pieces.append(messages)
        return f"notes {len(pieces)}"

    given = [Message.system("Rule."), *(Message.assistant(f"fact-{n} " + "語" * 300) for n in range(20))]
    summarize = Summarize(context_tokens=1000, model=ScriptedModel(summarise))
    async with runner_for(Agent("a", ScriptedModel(lambda _: "ok"), middleware=[summarize])) as runner:
        await runner.run([*given, Message.user("Next?")], session="s")
        rule, summary, *rest = [message.text for message in await runner.history("s")]
    assert rule == "Rule." and summary.endswith(f"notes {len(pieces)}") and rest == ["Next?", "ok"]
    assert max(map(tokens, pieces)) < 1000 and "notes 1" in pieces[1][-1].text
    assert sum(piece[-1].text.count("語") for piece in pieces) == 6000


@pytest.mark.parametrize(("size", "whole"), [(2400, True), (8000, False)])
async def test_input_in_several_messages_is_read_whole_if_it_fits(host, size, whole):
    contract = Message.user("x" * size)
    given = [Message.user("Hello."), Message.assistant("y" * 1200), contract, Message.user("Is it fair?")]
    summarize = Summarize(context_tokens=1000, model=ScriptedModel(lambda _: "notes"))
    model = ScriptedModel(lambda messages: f"{contract in messages} {tokens(messages) < 700} {messages[-1].text}")
    assert await Agent("a", model, middleware=[summarize]).invoke(given) == f"{whole} True Is it fair?"


async def test_reported_usage_starts_a_summary_and_an_empty_one_loses_nothing(runner_for):
    summaries = iter(["", "notes"])
    counted = Message("assistant", Message.assistant("x" * 800).content, usage=Usage(900, 10, model_calls=1))
    summarize = Summarize(context_tokens=1000, model=ScriptedModel(lambda _: next(summaries)))
    async with runner_for(Agent("a", ScriptedModel(lambda _: "ok"), middleware=[summarize])) as runner:
        result = await runner.run([counted, Message.user("Next?")], session="s")
        assert result.status == "failed" and (await runner.history("s"))[0].text == counted.text
        assert (await runner.resume(result.run_id)).output == "ok"
        assert (await runner.history("s"))[0].text.endswith("notes")


async def test_a_large_result_leaves_its_ends_and_can_be_read_back(runner_for):
    def script(messages):
        if len(messages) == 1:
            return [call("fetch", n=1, size=100_000), call("fetch", n=2, size=12)]
        large, small = (result.text for result in messages[2].tool_results)
        assert large.startswith("<1>") and large.endswith("</1>") and len(large) <= 2000
        assert small == "<2>line 000000\n</2>"
        if len(messages) == 3:
            return call("read_file", path=re.search(r"results/\w+\.txt", large)[0])
        return messages[-1].tool_results[0].text

    agent = Agent("a", ScriptedModel(script), tools=[fetch], middleware=[FileTools(), OffloadResults()])
    async with runner_for(agent) as runner:
        result = await runner.run("go")
        assert "line 000500" in result.output
        assert list((await runner.files(result.run_id)).values()) == [await fetch(1, 100_000)]


async def test_a_result_that_no_file_can_hold_is_cut_and_the_run_goes_on(runner_for):
    model = ScriptedModel(call_then_report(call("fetch", n=1, size=8_100_000)))
    async with runner_for(Agent("a", model, tools=[fetch], middleware=[FileTools(), OffloadResults()])) as runner:
        seen = (await runner.run("go")).output
    assert seen.startswith("<1>") and seen.endswith("</1>") and "could not be saved" in seen and len(seen) <= 40_000


@pytest.mark.parametrize("count", [8, 150])
async def test_the_results_of_one_reply_fit_together(runner_for, count):
    def script(messages):
        if len(messages) == 1:
            return [call("fetch", n=n, size=1500) for n in range(count)]
        return str(tokens(messages[-1:]))

    middleware = [FileTools(), OffloadResults(reply_tokens=1000)]
    async with runner_for(Agent("a", ScriptedModel(script), tools=[fetch], middleware=middleware)) as runner:
        result = await runner.run("go")
        saved = "".join((await runner.files(result.run_id)).values())
    assert int(result.output) <= 1000
    assert all([await fetch(n, 1500) in saved for n in range(count)])


async def test_a_result_that_is_the_output_stays_whole(runner_for):
    model = ScriptedModel(call_then_report(call("fetch", n=1, size=100_000)))
    agent = Agent("a", model, tools=[tool(return_direct=True)(fetch)], middleware=[FileTools(), OffloadResults()])
    async with runner_for(agent) as runner:
        assert (await runner.run("go")).output == await fetch(1, 100_000)


def test_a_list_that_cannot_work_is_refused_when_built(host):
    with pytest.raises(DefinitionError, match="Add FileTools"):
        Agent("a", ScriptedModel(), middleware=[OffloadResults()])
    with pytest.raises(DefinitionError, match="before Summarize"):
        Agent("a", ScriptedModel(), middleware=[FileTools(), Summarize(), OffloadResults()])
    with pytest.raises(DefinitionError, match="context_tokens"):
        Summarize(context_tokens=0)
