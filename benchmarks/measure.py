"""One system in a process of its own: `measure SYSTEM SERVER SECONDS RUNS WORKLOAD...`. It prints figures as JSON."""

import asyncio
import gc
import importlib
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.processes import runner_cpu_seconds
from benchmarks.server import calls_served
from benchmarks.systems import SYSTEMS, System
from benchmarks.workloads import CHAIN_NODES, PROMPT, WORKLOADS, Workload, expect

_WARM_UP_RUNS = 3


async def measure(
    system: System, name: str, workload: Workload, server: str, seconds: float, folder: Path
) -> dict[str, float]:
    module = importlib.import_module(f"benchmarks.systems.{system.module}")
    if workload.agent is None:
        async with module.open_chain(folder if workload.stored else None, **system.options) as count:

            async def run_chain() -> None:
                expect("count", await count(), CHAIN_NODES)

            await run_chain()
            durations, elapsed = await _keep_busy(run_chain, 1, seconds)
        return {name: len(durations) * CHAIN_NODES / elapsed}
    plan, runs, served_before = workload.agent, 0, calls_served(server)
    answer = "".join(plan.answer).strip()
    figures = {}

    async with module.open_agent(plan, server, folder, **system.options) as ask:

        async def run(session: str | None = None) -> None:
            nonlocal runs
            output, streamed = await ask(PROMPT, session)
            expect("answer", output.strip(), answer)
            expect("words streamed", "".join(streamed).count(" "), plan.streamed_words)
            runs += 1

        if workload.unit == "KB":
            for _ in range(workload.session_turns):
                await run("session")
        elif workload.unit == "s":
            durations, elapsed = await _keep_busy(run, workload.concurrency, 0)
        else:
            await asyncio.gather(*(run() for _ in range(1 if workload.unit == "words/s" else _WARM_UP_RUNS)))
            cpu_before = runner_cpu_seconds() if name == "react" and _is_on_ray(system) else None
            durations, elapsed = await _keep_busy(run, workload.concurrency, seconds)
            if cpu_before is not None:
                figures["react-runner-cpu"] = (runner_cpu_seconds() - cpu_before) * 1000 / len(durations)

    expect("model calls", calls_served(server) - served_before, runs * plan.model_calls)
    match workload.unit:
        case "ms":
            figures[name] = statistics.median(durations) * 1000
        case "s":
            figures[name] = elapsed
        case "runs/s":
            figures[name] = len(durations) / elapsed
        case "words/s":
            figures[name] = len(durations) * plan.streamed_words / elapsed
        case _:
            figures[name] = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1000
    return figures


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


def _is_on_ray(system: System) -> bool:
    return system.options.get("host") == "ray"


def main(system: System, server: str, seconds: float, slow_runs: int, names: list[str]) -> None:
    figures: dict[str, float] = {}
    with ExitStack() as running:
        if _is_on_ray(system):
            from greenroom_ray.cluster import ray_cluster

            running.enter_context(ray_cluster())
        for name in names:
            workload = replace(WORKLOADS[name], concurrency=slow_runs) if name == "slow-model" else WORKLOADS[name]
            gc.collect()
            with tempfile.TemporaryDirectory() as folder:
                # Greenroom's actors run on uvloop, so every system gets it.
                figures |= uvloop.run(measure(system, name, workload, server, seconds, Path(folder)))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(SYSTEMS[sys.argv[1]], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])
