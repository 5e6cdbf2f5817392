"""Format 1 runs in each state read as they did, and go on with no effect repeated and no answer lost."""

import json
import sqlite3
from contextlib import closing
from random import Random

import pytest
from stored_formats import load
from stored_states import FIXTURE, PROGRAMS, READINGS, effects, readings

from greenroom import Agent, Approve, Completed, Redact, Retry, Runner, StoreError, tool
from greenroom.core.codec import pack, unpack
from greenroom.stores import open_store
from greenroom.stores.rows import add_checksum, read_checked
from greenroom.testing import ScriptedModel

YES = "yes"
EDITED = 'paid 9\n\nA person changed the arguments to {"amount": 9}.'
REJECTED = "Error: A person rejected this call, so it was not run. A [redacted]."
GIVEN_UP = "Error: Its outcome is unknown, and it was not tried again. No."
# By run: an answer to each interrupt that is left, in order; then the output, and the effects on the way to it.
ENDINGS = {
    "approvals": ([Approve()], f"paid 0|{EDITED}|{REJECTED}|paid 3", ["pay 3"]),
    "lost": ([Completed("too")], f"seen|{GIVEN_UP}|late|too", []),
    "review": ([YES], "seen", ["hook's last log"]),
    "held": ([YES], "tool's log", ["hook's last log"]),
    "closing": ([YES], "Error: There is no tool 'absent'. The tools are: none. stamp yes", []),
    "asking": ([4], "idea ['pay 0', 'pay 1'] 4 True ||", []),
    "out_of_turn": ([YES, Completed("second")], "second first yes", []),
    "renamed": ([Completed("old")], "old yes", []),
    "caller": ([Approve(), Retry()], "paid 1", ["caller", "pay 1"]),
    "failing": ([Retry()], "mended", ["failing"]),
    "dag": ([YES], "0 yes ['a', 'b'] yes ['read', 'inside']", []),
    "team": ([Approve()], "paid 1", ["pay 1"]),
    "hosted": ([Completed("wiped")], "wiped", []),
    "fork": ([Approve()], "pay /  / ", ["pay 1"]),
    "on_hold": ([Approve()], "hold / hold / Unread.", []),
}


@pytest.fixture
async def store(location):
    effects.clear()
    await load(FIXTURE, location)
    return location


def runner_for(run_id, store):
    return Runner(PROGRAMS.get(run_id, PROGRAMS["talker"]), store=store, host="local")


async def test_each_run_reads_as_it_did(store):
    expected = json.loads(READINGS.read_text())
    async with runner_for("talker", store) as runner:
        found = await readings(runner)
        results = (await runner.messages("approvals"))[-1].tool_results
        (hosted,) = (await runner.messages("hosted"))[2].tool_results
    assert (results[1].approval, results[2].approval, hosted.approval) == ("edited", None, "approved")
    for run_id, position in ("cancelled", 1), ("on_hold", 1), ("hosted", 3):
        expected[run_id]["messages"][position] += "\n\n[This reply was cut off.]"
    assert len(found["review"].pop("interrupts")) == len(expected["review"].pop("interrupts"))
    assert found == expected


@pytest.mark.parametrize("run_id", ENDINGS)
async def test_each_run_goes_on(store, run_id):
    answers, output, expected = ENDINGS[run_id]
    async with runner_for(run_id, store) as runner:
        result = await runner.resume(run_id)
        for answer in answers:
            result = await runner.resume(run_id, {result.interrupts[0].id: answer})
        assert (result.output, effects) == (output, expected)
        if run_id in ("review", "held"):
            assert await runner.files(run_id) == {"log": "xx"}
            events = [each async for each in runner.attach(run_id) if each.type == "custom"]
            assert len(events) == (run_id == "held")


async def test_sessions_go_on(store):
    async with runner_for("talker", store) as runner:
        assert (await runner.run("Next.", session="cancelled")).output.endswith("cut off.] / Unread. / Next.")
        assert (await runner.run("Next.", session="steered")).output.count("Be brief.") == 2


@pytest.mark.parametrize("seed", range(40))
async def test_an_odd_record_is_either_read_or_its_run_is_named(tmp_path, seed):
    random, path = Random(seed), str(tmp_path / "runs.db")
    await load(FIXTURE, path)
    with closing(sqlite3.connect(path)) as database, database:
        rows = database.execute("SELECT j.rowid, run_id, record FROM journal j JOIN runs r ON r.id = run").fetchall()
        row, run_id, record = random.choice(rows)
        *fields, body = read_checked(record)
        body, odd = unpack(body), random.choice([None, 7, "odd", [1], {"odd": 1}])
        body = body | {random.choice(sorted(body)): odd} if body and seed % 4 else odd
        database.execute(
            "UPDATE journal SET record = ? WHERE rowid = ?", (add_checksum(pack([*fields, pack(body)])), row)
        )
    try:
        store = await open_store(path)
    except StoreError as error:
        assert f"not upgraded, because of run {run_id!r}" in str(error)
        return
    try:
        assert await store.records((await store.find("default", run_id)).key)
    finally:
        await store.close()


async def test_steering_stays_unread_though_redaction_rewrote_the_history_around_it(location):
    """In the fixture, Redact came after a first turn. The second has read one message, and not yet the next."""

    @tool(approval=True)
    def book() -> str:
        return "Booked."

    model = ScriptedModel(lambda messages: " / ".join(each.text for each in messages if each.role == "user"))
    await load(FIXTURE.with_name("steered_1.sql"), location)
    agent = Agent("a", model, tools=[book], middleware=[Redact(r"\d{16}")])
    async with Runner(agent, store=location, host="local") as runner:
        result = await runner.resume("r", {each.id: Approve() for each in await runner.interrupts("r")})
    assert result.output == "Card [redacted] / Book two / Window seats / NOT on Friday"
