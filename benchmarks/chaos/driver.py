"""The program under test, and the operator who answers its runs. It keeps nothing: any copy can replace another."""

import asyncio
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chaos import scenario
from benchmarks.chaos.ledger import Ledger, Reader
from greenroom import Approve, Completed, Interrupt, Reject, Retry, Runner
from greenroom.schema.errors import Conflict

# How long a process that has just been thawed, or given up on, gets to do what it was about to.
SETTLE_SECONDS = 2.0


async def drive(store: str, ledger: Ledger, as_worker: bool) -> None:
    reader, seen = Reader(ledger), set[str]()
    async with Runner(scenario.lead(ledger), store=store) as runner, asyncio.TaskGroup() as runs:
        if as_worker:
            runs.create_task(runner.work())
        while True:
            for run_id in sorted(reader.unfinished() - seen):
                seen.add(run_id)
                runs.create_task(_finish(runner, run_id, reader, as_worker))
            await asyncio.sleep(0.05)


async def _finish(runner: Runner[Any, str], run_id: str, reader: Reader, as_worker: bool) -> None:
    run = runner.submit(runner.root.name, run_id, run_id=run_id) if as_worker else runner.run(run_id, run_id=run_id)
    while True:
        try:
            result = await run
            if result.status != "paused":
                reader.ledger.write("completed", run_id, detail=result.output)
                return
            answers = {each.id: await _answer(each, reader) for each in result.interrupts}
            # Another driver's answer, or the late outcome itself, may have come first.
            with suppress(Conflict):
                await runner.answer(run_id, answers)
        except Exception as error:
            reader.ledger.write("error", run_id, detail=f"{type(error).__name__}: {error}")
            await asyncio.sleep(1)
        run = runner.resume(run_id)


async def _answer(interrupt: Interrupt, reader: Reader) -> Approve | Reject | Completed | Retry:
    subject = interrupt.info["arguments"]["subject"]
    if interrupt.kind == "approval":
        if not scenario.is_approved(subject):
            return Reject("over budget")
        reader.ledger.write("approved", subject)
        return Approve()
    step = interrupt.info["name"]
    reader.ledger.write("unknown", subject, step, interrupt.id)
    asked = quiet_since = time.time()
    while True:
        if _may_still_act(reader, step, subject, asked):
            quiet_since = time.time()
        if reader.about("effect", subject, step):
            return Completed(scenario.receipt(step, subject))
        if time.time() - quiet_since > SETTLE_SECONDS:
            return Retry()
        await asyncio.sleep(0.2)


def _may_still_act(reader: Reader, step: str, subject: str, asked: float) -> bool:
    """A live process that entered the tool may act, and so may a frozen one that was about to."""
    thawed = {each.subject for each in reader.entries("thawed")}
    frozen = [each for each in reader.entries("frozen") if each.at < asked and each.subject not in thawed]
    pids = [int(pid) for each in frozen for pid in each.detail.split()]
    return any(map(_is_alive, [*pids, *(each.pid for each in reader.about("began", subject, step))]))


def _is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(drive(sys.argv[1], Ledger(Path(sys.argv[2])), sys.argv[3] == "worker"))
