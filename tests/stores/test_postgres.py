"""What only a database server can do, or can do wrong."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import asyncpg
import pytest
from stored_shop import shop

from greenroom import Agent, Approve, Operations, Runner, StoreError
from greenroom.stores import open_store, postgres
from greenroom.stores.entities import LEASE_SECONDS, WORKING, Claimant
from greenroom.testing import ScriptedModel, call
from support import call_then_report


def answers_for(result):
    return {each.id: Approve() if each.kind == "approval" else "visa" for each in result.interrupts}


async def execute(url, statement):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(statement)
    finally:
        await connection.close()


async def test_two_runners_share_runs_and_pay_once(runner_for, postgres_url, effects):
    root, runs = shop(effects.add), 8
    async with runner_for(root, store=postgres_url) as one, Runner(root, store=postgres_url, host="local") as two:
        paused = await asyncio.gather(*(one.run("refund", session=f"s{number}") for number in range(runs)))
        assert len(await two.interrupts()) == 2 * runs
        resumed = [runner.resume(each.run_id, answers_for(each)) for each in paused for runner in (one, two)]
        assert {each.output for each in await asyncio.gather(*resumed)} == {"refunded, 7 visa"}
        turns = [runner.run("hello", session="s0", on_busy="queue") for runner in (one, two)]
        assert {each.output for each in await asyncio.gather(*turns)} == {"message 5", "message 7"}
        assert (await two.fork(paused[0].run_id, at=resumed[0].task.result().cursor)).output == "refunded, 7 visa"
    assert [effects.count(each) for each in ("lookup", "price", "refund")] == [runs] * 3


async def test_a_run_rides_out_a_crash_of_the_server(own_postgres, effects):
    def pay() -> str:
        effects.add("paid")
        own_postgres.stop()
        effects.add("down")
        return "paid"

    agent = Agent("clerk", ScriptedModel(call_then_report(call("pay"))), tools=[pay])
    async with Runner(agent, store=own_postgres.url, host="local") as runner:
        impatient = await open_store(own_postgres.url, patience=0.1)
        run = runner.run("go")
        await effects.wait_for("down")
        try:
            with pytest.raises(StoreError, match="cannot be reached"):
                await impatient.find("default", run.id)
        finally:
            await asyncio.to_thread(own_postgres.start)
            await impatient.close()
        assert (await run).output == "paid"
    assert effects.count("paid") == 1


@asynccontextmanager
async def losing_commit_replies(url, lost):
    """A relay to the test's server that hangs up in place of every other reply to a COMMIT."""
    server, commits, relays = urlsplit(url), [], []

    async def pump(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                if data.startswith(b"C\0\0\0\x0bCOMMIT"):
                    commits.append(data)
                    if len(commits) % 2:
                        lost.append(data)
                        break
                writer.write(data)
        writer.close()

    async def relay(reader, writer):
        relays.append(asyncio.current_task())
        upstream = await asyncio.open_connection(server.hostname, server.port)
        await asyncio.gather(pump(reader, upstream[1]), pump(upstream[0], writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener:
        place = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield url.replace(server.netloc.rpartition("@")[2], place) + ("&" if server.query else "?") + "sslmode=disable"
        await asyncio.gather(*relays)


async def test_commits_whose_replies_are_lost_repeat_nothing(postgres_url, effects):
    lost = []
    async with (
        losing_commit_replies(postgres_url, lost) as url,
        Runner(shop(effects.add), store=url, host="local") as runner,
    ):
        paused = await runner.run("refund", session="s", on_busy="queue")
        assert (await runner.resume(paused.run_id, answers_for(paused))).output == "refunded, 7 visa"
        assert len(await runner.history("s")) == 4
    assert sorted(effects.all()) == ["lookup", "price", "refund"]
    assert len(lost) > 5


FREEZE = """
import asyncio, os, signal, sys
from greenroom.stores import open_store, postgres

async def work(connection):
    await connection.rows("SELECT id FROM runs {lock}")
    if sys.argv[2] == "within a statement":
        await connection.connection.prepare("SELECT 1")
    print(flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)

async def main():
    postgres.FROZEN_SECONDS = 0.3
    await (await open_store(sys.argv[1]))._database.read(lambda connection: connection.transact(work))

asyncio.run(main())
"""


@pytest.mark.parametrize("moment", ["between statements", "within a statement"])
async def test_a_frozen_client_loses_its_locks(postgres_url, monkeypatch, moment):
    assert postgres.FROZEN_SECONDS + 2 * postgres.LOCK_WAIT_SECONDS < LEASE_SECONDS
    if moment == "within a statement":
        monkeypatch.setattr(postgres, "FROZEN_SECONDS", 0.5)
        monkeypatch.setattr(postgres, "LOCK_WAIT_SECONDS", 0.1)
    async with Runner(shop(), store=postgres_url, host="local") as runner:
        row = await runner.store.find("default", (await runner.run("refund")).run_id)
        with subprocess.Popen([sys.executable, "-c", FREEZE, postgres_url, moment], stdout=subprocess.PIPE) as frozen:
            try:
                assert await asyncio.to_thread(frozen.stdout.readline)
                assert await asyncio.wait_for(runner.store.claim(row.key, "heir", [*WORKING, "paused"]), LEASE_SECONDS)
            finally:
                frozen.send_signal(signal.SIGKILL)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("UPDATE greenroom.greenroom SET format = 99", "format 99.*Upgrade"),
        ("DROP TABLE greenroom.greenroom", "another program's"),
        ("DROP TABLE greenroom.runs CASCADE", "corrupt.*backup"),
    ],
)
async def test_a_store_that_cannot_be_used_says_why(postgres_url, change, message):
    await (await open_store(postgres_url)).close()
    await execute(postgres_url, change)
    with pytest.raises(StoreError, match=message):
        async with Operations(postgres_url) as operations:
            await operations.runs()


async def test_a_password_is_never_shown(own_postgres):
    place = urlsplit(own_postgres.url).netloc.rpartition("@")[2]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, message in [
            (f"postgresql://greenroom:hunter2@{place}/postgres", "refused the login"),
            (f"postgresql://greenroom@{place}/postgres?password=hunter2", "refused the login"),
            (f"postgresql://greenroom:hunter2@127.0.0.1:{deaf.getsockname()[1]}/postgres", "cannot be reached"),
            (f"postgresql://greenroom:hunter2@{place}/postgres?sslmode=sometimes", "option sslmode"),
            ("postgresql://greenroom:hunter2@127.0.0.1:port/postgres", "bad host, port or option"),
            *((f"postgresql://greenroom:hunter2{mark}hunter2@{place}/x", "percent-encoded") for mark in "@/?#"),
            (f"mysql://greenroom:hunter2@{place}/x", "file path"),
        ]:
            with pytest.raises(StoreError, match=message) as caught:
                await open_store(url, patience=0)
            assert "hunter2" not in str(caught.value)


def test_the_cli_takes_a_url_and_prints_commands_without_its_password(postgres_url, tmp_path):
    (tmp_path / "app.py").write_text("from greenroom import Agent\nlead = Agent('lead', lambda ctx: None)")
    paused = Runner(shop(), store=postgres_url, host="local").run_sync("refund")
    command = [sys.executable, "-m", "greenroom", "inbox", "app.py:lead", "--store", postgres_url]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    text = "".join((shown.stdout + shown.stderr).split())
    assert paused.run_id in text and "--storepostgres" in text.replace("'", "")
    assert f":{urlsplit(postgres_url).password}@" not in text


async def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(StoreError, match=r"Install the postgres extra: .*pip install"):
        await open_store("postgresql:///runs")


async def test_a_claim_passes_over_a_run_that_a_rival_has_locked(postgres_url):
    async with Runner(Agent("a", ScriptedModel("ok")), store=postgres_url).elsewhere(worker=False) as web:
        for run_id in "locked", "free":
            await web.run("hi", run_id=run_id).recorded()
        claimant, rival = Claimant("me", roots=["a"], state="working"), await asyncpg.connect(postgres_url)
        async with rival.transaction():
            await rival.execute("SELECT 1 FROM greenroom.runs WHERE run_id = 'locked' FOR UPDATE")
            taken = await web.store.take(claimant, await web.store.ready(claimant, 10))
        await rival.close()
        assert [row.run_id for row in taken] == ["free"]
