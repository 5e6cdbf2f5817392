"""A worker's copy of a session's history is never stale, and spares the next turn the reading."""

import random
import sqlite3
from contextlib import closing
from datetime import timedelta
from unittest.mock import patch

import pytest
from scenes import approve_all, local_only

from greenroom import Agent, Middleware, ModelError, tool
from greenroom.schema.events import Replied
from greenroom.stores.queries import SqlQueries
from greenroom.testing import ScriptedModel, call

pytestmark = local_only


class Forgetful(Middleware):
    async def before_model(self, messages, ctx):
        return messages[-1:] if messages[-1].text.startswith("forget") else None


def clerk(seen):
    @tool(approval=True)
    async def refund() -> str:
        return "Refunded."

    def reply(messages):
        seen.append([(each.role, each.content) for each in messages])
        wish = messages[-1].text.partition(" ")[0]
        return {"refund": call("refund"), "fail": ModelError("Down.")}.get(wish, "Noted.")

    return Agent("clerk", ScriptedModel(reply), tools=[refund], middleware=[Forgetful()])


@pytest.mark.parametrize("seed", range(3))
async def test_a_turn_sees_the_stored_history_whatever_other_runners_did(runner_for, location, seed):
    chance, seen, turns = random.Random(seed), [], 0
    async with runner_for(clerk(seen), store=location) as one, runner_for(clerk(seen), store=location) as other:
        for number in range(30):
            runner, wish = chance.choice([one, one, other]), chance.choice(["say"] * 4 + ["refund", "fail", "forget"])
            if chance.random() < 0.15:
                # The session's name and its runs' ids are then used again.
                await other.prune(timedelta(0))
                runner, turns = other, 0
            before = [(each.role, each.content) for each in await other.history("s")] if turns else []
            seen.clear()
            text = f"{wish} {number} " + "x" * chance.choice([0, 1000, 20_000])
            result = await runner.run(text, session="s", run_id=f"turn{(turns := turns + 1)}")
            if result.interrupts:
                await chance.choice([one, other]).resume(result.run_id, approve_all(result))

            assert seen[0][:-1] == ([] if wish == "forget" else before)
            requests = await other.requests(result.run_id)
            assert [[(each.role, each.content) for each in request.messages] for request in requests] == seen


async def test_a_session_is_stored_once_and_a_fork_has_its_requests(runner_for, store):
    chance, seen = random.Random(0), []
    async with runner_for(clerk(seen)) as runner:
        for text in (said := [chance.randbytes(2000).hex() for _ in range(10)]):
            result = await runner.run(text, session="s")
        with closing(sqlite3.connect(store)) as database:
            assert database.execute("SELECT SUM(LENGTH(body)) FROM blobs").fetchone()[0] < len(text)
        replied = [event.cursor async for event in runner.attach(result.run_id) if isinstance(event, Replied)]
        fork = await runner.fork(result.run_id, at=replied[0])
        (request,) = await runner.requests(fork.run_id)
    assert [each.text for each in request.messages if each.role == "user"] == said


@pytest.mark.parametrize(("room", "turns_read"), [(1 << 20, [0, 1, 1, 1]), (1000, [0, 1, 2, 3])])
async def test_a_turn_reads_only_the_last_one_if_the_history_fits_in_memory(runner_for, room, turns_read):
    read, past = [], SqlQueries.past

    async def counted(*arguments):
        read.append(len((found := await past(*arguments)).turns))
        return found

    with patch.object(SqlQueries, "past", counted), patch("greenroom.agents.sessions.MAX_KEPT_BYTES", room):
        async with runner_for(clerk([])) as runner:
            for _ in turns_read:
                await runner.run("x" * 1000, session="s")

    assert read == turns_read
