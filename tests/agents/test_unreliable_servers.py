"""What a model server's faults and dialects mean for a whole run."""

import json
import threading

import pytest
from scenes import answer_each, events_of, local_only, refund_tool, shown

from greenroom import Agent, Approve, OpenAIChat, Reasoning, ToolCall
from greenroom.testing import Attempts, Drop, HttpError, KeepAlive, Raw, ScriptedServer, Truncate, Wait, call
from support import last_results


def agent_on(server, tools=(), **settings):
    return Agent("clerk", OpenAIChat("m", base_url=server.url, **settings), tools=tools)


@local_only
async def test_text_arrives_before_a_gap_and_the_call_after_it_runs(runner_for, effects):
    heard, events = threading.Event(), []
    with ScriptedServer([Reasoning("Hmm."), "One moment.", Wait(heard), call("refund", order="A")], "Done.") as server:
        async with runner_for(agent_on(server, [refund_tool(effects, False)])) as runner:
            async for event in runner.run("go"):
                events.append(event)
                if "One moment." in shown(events).values():
                    heard.set()
    assert [event.text for event in events if event.type == "reasoning"] == ["Hmm."]
    assert len(effects.all()) == 1


async def test_a_dropped_attempt_is_retracted_and_counted_but_not_kept(runner_for):
    heard, events = threading.Event(), []
    with ScriptedServer(Attempts(["a b c d e", Wait(heard), Drop()], "Second try.")) as server:
        async with runner_for(agent_on(server)) as runner:
            run = runner.run("go", session="s")
            async for event in run:
                events.append(event)
                if "a b c d e" in shown(events).values():
                    heard.set()
            assert [message.text for message in await runner.history("s")] == ["go", "Second try."]
            assert (await run).usage.model_calls == 2
    assert shown(events) == {"clerk/model#1": "Second try."}


@local_only
async def test_a_reply_with_no_ending_fails_the_run_unless_that_is_allowed(runner_for, effects):
    tools = [refund_tool(effects, False)]
    with ScriptedServer([call("refund", order="A"), Truncate()], "Done.") as server:
        async with runner_for(agent_on(server, tools, max_retries=0)) as runner:
            failed = await runner.run("go")
        assert "truncated" in failed.error.message
        assert effects.all() == []
        async with runner_for(agent_on(server, tools, accept_unterminated=True)) as runner:
            assert (await runner.resume(failed.run_id)).output == "Done."


@local_only
async def test_keep_alives_time_out_and_are_retried(runner_for):
    with ScriptedServer(Attempts(KeepAlive(), "Awake.")) as server:
        async with runner_for(agent_on(server, idle_timeout=0.3)) as runner:
            assert (await runner.run("go")).output == "Awake."


@local_only
@pytest.mark.parametrize(
    "marks",
    [
        [{"id": "a"}, {"id": "b"}],
        [{"index": 0, "id": "a"}, {"index": 0, "id": "b"}],
        [{"index": 0}, {"index": 1}],
        [{"index": 0, "id": "a"}, {"index": 1, "id": "a"}],
    ],
    ids=["no index", "index always 0", "no ids", "one id"],
)
async def test_two_calls_in_any_dialect_both_run(runner_for, effects, marks):
    def fragment(order, mark):
        function = {"name": "refund", "arguments": json.dumps({"order": order})}
        event = {"choices": [{"delta": {"tool_calls": [mark | {"function": function}]}}]}
        return Raw(f"data: {json.dumps(event)}\n\n".encode())

    calls = [*map(fragment, "AB", marks), Raw(b"data: [DONE]\n\n")]
    with ScriptedServer(lambda said: last_results(said) or calls) as server:
        async with runner_for(agent_on(server, [refund_tool(effects, False)])) as runner:
            assert (await runner.run("go")).output == "refunded A | refunded B"
    assert len({each.id for each in server.requests[1].messages[1].tool_calls}) == 2


@local_only
async def test_provider_fields_go_back_unchanged_after_a_pause_and_in_the_next_turn(runner_for, effects):
    signature = {"extra_content": {"google": {"thought_signature": "c2ln", "unset": None}}}
    reply = [Reasoning("Refund it."), ToolCall("c1", "refund", '{"order": "A"}', signature)]
    with ScriptedServer(reply, "Done.", "Welcome.") as server:
        async with runner_for(agent_on(server, [refund_tool(effects)])) as runner:
            await answer_each(runner, runner.run("go", session="s"), Approve())
            await runner.run("thanks", session="s")
    _, resumed, next_turn = server.requests
    assert resumed.messages[1].content == next_turn.messages[1].content == tuple(reply)


async def test_the_key_reaches_no_store_event_or_log(runner_for, effects, tmp_path, caplog, capfd):
    key = "sk-test-0123456789abcdef"
    with ScriptedServer(call("refund", order="A"), HttpError(401, f"Bad key {key}"), api_key=key) as server:
        async with runner_for(agent_on(server, [refund_tool(effects)], api_key=key)) as runner:
            _, result = await answer_each(runner, runner.run("go"), Approve())
            events = await events_of(runner.attach(result.run_id))
            stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*"))
    assert result.status == "failed"
    assert b"refunded A" in stored and key.encode() not in stored
    assert key not in repr([events, result, caplog.text, capfd.readouterr()])
