"""Hosted MCP approvals, and the request in which the provider makes the approved call."""

import socket

import pytest
from responses_streams import event, reply, said

from greenroom import Agent, Approve, Completed, InvalidAnswer, ModelUnavailable, OpenAIResponses, Reject, Retry
from greenroom.testing import Attempts, Drop, HttpError, KeepAlive, ScriptedServer
from support import until

TOKEN = "hosted-secret-token"
SHOP = {"type": "mcp", "server_label": "shop", "authorization": TOKEN}
REFUND = {"server_label": "shop", "name": "refund", "arguments": '{"amount":5}'}
REQUEST = {"type": "mcp_approval_request", "id": "mcpr_1", **REFUND}
MADE = {"type": "mcp_call", "id": "mcp_1", "approval_request_id": "mcpr_1", "output": f"Paid by {TOKEN}", **REFUND}
ASKS, PAYS = reply(REQUEST, tools=[SHOP]), reply(MADE, said("Paid."))
BEGINS = event("response.output_text.delta", output_index=0, delta="Pa")
local = pytest.mark.parametrize("host", ["local"], indirect=True)


def clerk(server):
    return Agent("clerk", OpenAIResponses("m", base_url=server.url, hosted_tools=[SHOP]))


def decisions(server):
    """For each request, the approvals that the provider would act on."""
    inputs = [request.body["input"] for request in server.requests]
    made = [any(item.get("type") == "mcp_call" for item in items) for items in inputs]
    return [sum(item.get("approve", 0) for item in items) - done for items, done in zip(inputs, made, strict=True)]


async def answer(runner, paused, given):
    return await runner.resume(paused.run_id, {paused.interrupts[0].id: given})


async def test_an_approval_is_answered_through_another_runner(runner_for, tmp_path):
    with ScriptedServer(ASKS, PAYS, reply(said("Bye."))) as server:
        async with runner_for(clerk(server), host="local") as runner:
            paused = await runner.run("Refund me", session="s")
        (interrupt,) = paused.interrupts
        assert (interrupt.kind, interrupt.info) == ("approval", {"tool": "shop.refund", "arguments": {"amount": 5}})
        async with runner_for(clerk(server)) as runner:
            with pytest.raises(InvalidAnswer):
                await answer(runner, paused, Approve({"amount": 500}))
            assert (await answer(runner, paused, Approve())).output == "Paid."
            assert (await runner.run("Thanks", session="s")).output == "Bye."
    response = {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True}
    assert server.requests[1].body["input"][1:] == [REQUEST, response]
    assert server.requests[1].body["tools"] == [SHOP]
    assert decisions(server) == [0, 1, 0]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*"))
    assert b"Paid by" in stored
    assert TOKEN.encode() not in stored


@local
@pytest.mark.parametrize("cancel", [False, True])
async def test_a_rejected_or_abandoned_request_is_declined(runner_for, cancel):
    with ScriptedServer(ASKS, reply(said("Not paid."))) as server:
        async with runner_for(clerk(server)) as runner:
            paused = await runner.run("Refund me", session="s")
            if cancel:
                await runner.cancel(paused.run_id)
            result = await (runner.run("Well?", session="s") if cancel else answer(runner, paused, Reject("Too much")))
    assert result.output == "Not paid."
    declined = server.requests[1].body["input"][2]
    assert declined["approve"] is False
    assert ("run ended" if cancel else "Too much") in declined["reason"]


@local
@pytest.mark.parametrize(
    ("loss", "ruling", "output", "sent"),
    [
        ([BEGINS, Drop()], Retry(), "Paid.", [0, 1, 1]),
        (HttpError(502), Completed("It was paid."), "It was paid.", [0, 1]),
        (reply(MADE, status="incomplete"), Retry(), "Paid.", [0, 1, 1]),
    ],
)
async def test_a_lost_reply_is_an_unknown_outcome(runner_for, loss, ruling, output, sent):
    with ScriptedServer(ASKS, Attempts(loss, PAYS)) as server:
        async with runner_for(clerk(server)) as runner:
            lost = await answer(runner, await runner.run("Refund me"), Approve())
            assert [(each.kind, each.info["calls"][0]["tool"]) for each in lost.interrupts] == [
                ("unknown_outcome", "shop.refund")
            ]
            assert decisions(server) == [0, 1]
            assert (await answer(runner, lost, ruling)).output == output
    assert decisions(server) == sent


@local
async def test_a_request_that_was_turned_away_is_retried(runner_for):
    with ScriptedServer(ASKS, Attempts(HttpError(429, retry_after=0), PAYS)) as server:
        async with runner_for(clerk(server)) as runner:
            assert (await answer(runner, await runner.run("Refund me"), Approve())).output == "Paid."


@local
async def test_a_refused_connection_is_a_plain_failure(runner_for):
    with ScriptedServer(ASKS) as server:
        async with runner_for(clerk(server)) as runner:
            paused = await runner.run("Refund me")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        model = OpenAIResponses("m", base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", max_retries=0)
        async with runner_for(Agent("clerk", model)) as runner:
            assert (await answer(runner, paused, Approve())).error.code == ModelUnavailable.code


@local
async def test_an_approval_that_was_in_flight_is_never_sent_again_unasked(runner_for):
    def script(messages):
        return {"Refund me": ASKS, "Well?": reply(said("Unsure."))}.get(messages[-1].text, [BEGINS, KeepAlive()])

    with ScriptedServer(script) as server:
        async with runner_for(clerk(server)) as runner:
            paused = await runner.run("Refund me", session="s")
            runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})
            await until(lambda: len(server.requests) == 2)
            held = await runner.pause(paused.run_id, timeout=0.01)
        async with runner_for(clerk(server)) as runner:
            lost = await answer(runner, held, Approve())
            assert lost.interrupts[0].kind == "unknown_outcome"
            assert (await answer(runner, lost, Reject("Leave it"))).status == "failed"
            assert (await runner.resume(paused.run_id)).status == "failed"
            assert (await runner.run("Well?", session="s")).output == "Unsure."
    assert decisions(server) == [0, 1, 0]
    assert "may or may not" in server.requests[2].body["input"][2]["output"]
