"""What a SQLite store asks of the process that has it open."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

from stored_shop import shop

from greenroom import Approve, Operations, Runner
from greenroom.stores import open_store

NEVER_CLOSED = """
import asyncio, sys
from greenroom import Chain, Runner

runner = Runner(Chain(str, str).then(lambda text: text).compile(), store=sys.argv[1], host="local")

async def main():
    await runner.__aenter__()
    print((await runner.run("done")).output)

asyncio.run(main())
"""


def test_a_runner_that_is_never_closed_lets_the_process_exit(store):
    ended = subprocess.run([sys.executable, "-c", NEVER_CLOSED, store], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "done\n")


EXITS_WHILE_WRITING = """
import asyncio, ctypes, sys
from greenroom import Chain, Runner

runner = Runner(Chain(str, str).then(lambda text: text).compile(), store=sys.argv[1], host="local")

async def main():
    await runner.__aenter__()
    await runner.run("first")
    print("open", flush=True)
    input()
    await asyncio.wait([asyncio.ensure_future(runner.run("blocked"))], timeout=0.1)

asyncio.run(main())
# C runs these once the interpreter has gone, the last first: close the output, then linger.
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(300_000), None)
libc.__cxa_atexit(libc.close, ctypes.c_void_p(1), None)
"""


def test_a_write_that_is_under_way_does_not_crash_the_exit(store):
    command = [sys.executable, "-c", EXITS_WHILE_WRITING, store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
        assert program.stdout.readline() == "open\n"
        with closing(sqlite3.connect(store, timeout=20, isolation_level=None)) as rival:
            rival.execute("BEGIN IMMEDIATE")
            print(file=program.stdin, flush=True)
            program.stdout.read()
    assert program.returncode == 0


async def test_a_blocked_loop_never_holds_the_write_lock(store):
    async with Runner(shop(), store=store, host="local") as runner:
        await runner.run("hello")
        paused = await runner.run("refund")

    async def write(operations):
        answers = {each.id: Approve() if each.kind == "approval" else "visa" for each in paused.interrupts}
        await operations.answer(paused.run_id, answers)
        await operations.cancel(paused.run_id)
        return await operations.prune(timedelta())

    async with Operations(store) as operations:
        writing = asyncio.create_task(write(operations))
        with closing(sqlite3.connect(store, timeout=20, isolation_level=None)) as rival:
            while not writing.done():
                # This blocks the loop until it has the lock, at every turn of the writer.
                rival.executescript("BEGIN IMMEDIATE; ROLLBACK")
                await asyncio.sleep(0)
        assert writing.result() == 2


async def test_commits_and_checkpoints_reach_the_drive(store):
    opened = await open_store(store)
    for connection in opened._database._connections:
        settings = [
            await connection.rows(f"PRAGMA {name}") for name in ("synchronous", "fullfsync", "checkpoint_fullfsync")
        ]
        assert settings == [[(2,)], [(1,)], [(1,)]]
    await opened.close()
