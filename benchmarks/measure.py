"""One system on one workload, in a process of its own: `measure SYSTEM WORKLOAD SERVER SECONDS`."""

import asyncio
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.request import urlopen

import uvloop

from benchmarks.systems import SYSTEMS, System
from benchmarks.workloads import CHAIN_NODES, PROMPT, WORKLOADS, Workload

_WARM_UP_RUNS = 3


async def measure(system: System, workload: Workload, server: str, seconds: float, folder: Path) -> float:
    module = importlib.import_module(f"benchmarks.systems.{system.module}")
    if workload.agent is None:
        async with module.open_chain(folder if workload.stored else None, **system.options) as count:

            async def run_chain() -> None:
                _expect("count", await count(), CHAIN_NODES)

            await run_chain()
            durations, elapsed = await _keep_busy(run_chain, 1, seconds)
        return len(durations) * CHAIN_NODES / elapsed
    plan, runs, served_before = workload.agent, 0, _served(server)
    answer = "".join(plan.answer).strip()

    async with module.open_agent(plan, server, folder, **system.options) as ask:

        async def run(session: str | None = None) -> None:
            nonlocal runs
            output, streamed = await ask(PROMPT, session)
            _expect("answer", output.strip(), answer)
            _expect("words streamed", "".join(streamed).count(" "), plan.streamed_words)
            runs += 1

        if workload.unit == "KB":
            for _ in range(workload.session_turns):
                await run("session")
        else:
            await asyncio.gather(*(run() for _ in range(_WARM_UP_RUNS)))
            durations, elapsed = await _keep_busy(run, workload.concurrency, seconds)

    _expect("model calls", _served(server) - served_before, runs * plan.model_calls)
    match workload.unit:
        case "ms":
            return statistics.median(durations) * 1000
        case "runs/s":
            return len(durations) / elapsed
        case "words/s":
            return len(durations) * plan.streamed_words / elapsed
        case _:
            return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1000


async def _keep_busy(run: Callable[[], Awaitable[None]], concurrency: int, seconds: float) -> tuple[list[float], float]:
    """Start runs for `seconds`, so many at a time. Return how long each took, and how long all did."""
    durations: list[float] = []
    start = time.perf_counter()

    async def caller() -> None:
        while True:
            began = time.perf_counter()
            await run()
            durations.append(time.perf_counter() - began)
            if time.perf_counter() - start >= seconds:
                return

    await asyncio.gather(*(caller() for _ in range(concurrency)))
    return durations, time.perf_counter() - start


def _served(server: str) -> int:
    with urlopen(server) as response:
        return int(response.read())


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"Wrong {what}: {found!r:.200}, not {wanted!r:.200}")


if __name__ == "__main__":
    system, workload, server, seconds = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        # Greenroom's actors run on uvloop, so every system gets it.
        print(uvloop.run(measure(SYSTEMS[system], WORKLOADS[workload], server, float(seconds), Path(folder))))
