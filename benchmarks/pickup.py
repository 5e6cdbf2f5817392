"""How soon a worker in another process starts a submitted run: when it is idle, and beside another tenant's queue."""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

from benchmarks.postgres import Postgres
from greenroom import Chain, Operations

QUEUED, SAMPLES = 10_000, 30
IDLE_TARGET, BUSY_TARGET = 0.1, 1.0


async def begin(seconds: float) -> float:
    began = time.time()
    await asyncio.sleep(seconds)
    return began


clock = Chain(float, float, name="clock").then(begin, idempotent=True).compile()


async def _waits(operations: Operations) -> list[float]:
    """From the call of `submit` until the run's own code is entered."""
    waits, random = [], Random(1)
    for _ in range(SAMPLES):
        await asyncio.sleep(random.uniform(0.05, 0.15))
        sent = time.time()
        waits.append((await operations.submit("clock", 0.0, tenant="small")).output - sent)
    return waits


async def measure(store: str, host: str) -> tuple[list[float], list[float]]:
    async with Operations(store) as operations:
        command = "-m", "greenroom", "worker", "benchmarks.pickup:clock", "--store", store, "--host", host
        worker = await asyncio.create_subprocess_exec(sys.executable, *command, "--drain", "0")
        try:
            while not await operations.workers():
                if worker.returncode is not None:
                    raise RuntimeError("The worker did not start.")
                await asyncio.sleep(0.1)
            await operations.submit("clock", 0.0)
            idle = await _waits(operations)
            await _flood(store)
            busy = await _waits(operations)
            queued = await operations.runs(tenant="large", status="queued", limit=2 * QUEUED)
            assert len(queued) >= QUEUED, "The queue ran too short to be a test."
            return idle, busy
        finally:
            worker.terminate()
            await worker.wait()


async def _flood(store: str) -> None:
    """Its runs are long, so the worker stays as full of them as it will get."""
    async with Operations(store) as operations:
        for _ in range(QUEUED // 500 + 1):
            runs: list[Any] = [operations.submit("clock", 600.0, tenant="large") for _ in range(500)]
            await asyncio.gather(*(run.recorded() for run in runs))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pickup", description=__doc__)
    parser.add_argument("--host", choices=["ray", "local"], default="ray")
    host, missed = parser.parse_args().host, False
    with Postgres() as server, tempfile.TemporaryDirectory() as folder:
        for name, store in ("PostgreSQL", server.url), ("SQLite", str(Path(folder, "runs.db"))):
            idle, busy = asyncio.run(measure(store, host))
            for label, waits in ("idle", idle), (f"beside {QUEUED:,} queued", busy):
                print(f"{name}, {label}: median {median(waits) * 1000:.0f} ms, worst {max(waits) * 1000:.0f} ms")
            missed |= median(idle) > IDLE_TARGET or max(busy) > BUSY_TARGET
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
