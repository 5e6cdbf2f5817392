import sqlite3
from contextlib import closing

from stored_shop import FIXTURE, shop

from greenroom import Approve, Runner


async def test_a_store_written_earlier_opens_and_resumes(store, effects):
    with closing(sqlite3.connect(store)) as database:
        database.executescript(FIXTURE.read_text())
    async with Runner(shop(effects.add), store=store, host="local") as runner:
        assert (await runner.attach("completed")).output == "message 1"
        answers = {each.id: Approve() if each.kind == "approval" else "visa" for each in await runner.interrupts()}
        assert (await runner.resume("paused", answers)).output == "refunded, 7 visa"
        assert (await runner.run("hello", session="chat")).output == "message 7"
    assert effects.all() == ["refund"]
