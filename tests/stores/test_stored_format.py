"""Stores that earlier versions wrote open whole."""

import pytest
from stored_formats import FIXTURES, load
from stored_shop import FIXTURE, books, butler, coder, diary, shop

from greenroom import Approve, Runner


@pytest.fixture(params=FIXTURES, ids=lambda path: path.stem)
async def store(request, location):
    await load(request.param, location)
    return location


async def test_nested_agents_resume(store, effects):
    async with Runner(shop(effects.add), store=store, host="local") as runner:
        assert (await runner.attach("completed")).output == "message 1"
        answers = {each.id: Approve() if each.kind == "approval" else "visa" for each in await runner.interrupts()}
        assert (await runner.resume("paused", answers)).output == "refunded, 7 visa"
        assert (await runner.run("hello", session="chat")).output == "message 7"
    assert effects.all() == ["refund"]


async def test_graphs_keep_their_state_files_answers_and_endings(store, effects):
    async with Runner(books(effects.add), store=store, host="local") as runner:
        (halt,) = await runner.interrupts(tenant="books")
        assert (await runner.resume("waiting", {halt.id: Approve()}, tenant="books")).output == "4 0.25 in 4 MMXX"
        assert (await runner.resume("answered", tenant="books")).output == "4 9 in 4 MMXX"
        assert str((await runner.attach("cancelled", tenant="books")).error) == "Not wanted."
        assert str((await runner.attach("failed", tenant="books")).error) == "Nothing to enter."
        events = [each async for each in runner.attach("waiting", tenant="books")]
        assert [each.data for each in events if each.type == "custom"] == ["entered"]
    assert effects.all() == []


async def test_a_recapped_session_and_a_job_go_on(store):
    async with Runner(diary(), store=store, host="local") as runner:
        assert await runner.files("fri", tenant="diary") == {"seen.txt": "fri"}
        assert (await runner.run("sat", session="week", tenant="diary")).output == "fri sat"
        job = runner.map(["row"], job_id="job", tenant="diary")
        assert [item.result.output async for item in job] == ["row"] and job.progress.reused == 1


async def test_a_sandbox_is_rebuilt(location):
    await load(FIXTURE, location)
    async with Runner(coder(), store=location, host="local") as runner:
        result = await runner.run("echo $A $PWD $(wc -c < /workspace/l)", session="work", tenant="coder")
        assert result.output == "1 /usr 1\n"
        assert await runner.files(result.run_id, tenant="coder") == {"b": b"\0", "n": ""}


async def test_notes_and_standing_approvals_go_on(location):
    await load(FIXTURE, location)
    async with Runner(butler(), store=location, host="local") as runner:
        assert (await runner.run("ring", session="hall", tenant="house")).output == "done"
        assert await runner.memory("butler", tenant="house") == {"bell": "rung\nrung\nrung"}
