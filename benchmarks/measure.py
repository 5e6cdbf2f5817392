"""One system in a process of its own: `measure SYSTEM SERVER SECONDS SCALE WORKLOAD...`. It prints figures as JSON.

The other `measure_` modules take the same arguments, with one workload.
"""

import asyncio
import gc
import json
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from benchmarks.processes import CpuMeter, runner_cpu_seconds, until_idle
from benchmarks.server import calls_served
from benchmarks.systems import SYSTEMS, System
from benchmarks.workloads import CHAIN_NODES, PROMPT, Workload, expect, scaled
from greenroom_ray.cluster import ray_cluster

_WARM_UP_RUNS = 3


@dataclass(frozen=True)
class Trial:
    """One workload on one system. Whatever the system stores goes in `folder`."""

    system: System
    name: str
    workload: Workload
    server: str
    seconds: float
    folder: Path

    @property
    def options(self) -> dict[str, str]:
        has_variant = self.system.module == "with_greenroom" and self.workload.variant != "plain"
        return self.system.options | ({"variant": self.workload.variant} if has_variant else {})


async def _measure_chain(trial: Trial) -> dict[str, float]:
    async with trial.system.load().open_chain(
        trial.folder if trial.workload.stored else None, **trial.options
    ) as count:

        async def run() -> None:
            expect("count", await count(), CHAIN_NODES)

        await run()
        durations, elapsed = await _keep_busy(run, 1, trial.seconds)
    return {trial.name: len(durations) * CHAIN_NODES / elapsed}


async def _measure(trial: Trial) -> dict[str, float]:
    if (plan := trial.workload.agent) is None:
        return await _measure_chain(trial)
    runs, served_before, answer = 0, calls_served(trial.server), "".join(plan.answer).strip()
    session = "session" if trial.workload.unit in ("KB", "ms added") else None

    async def run() -> None:
        nonlocal runs
        output, streamed = await ask(PROMPT, session)
        expect("answer", output.strip(), answer)
        expect("words streamed", "".join(streamed).count(" "), plan.streamed_words if trial.system.streams else 0)
        runs += 1

    async with trial.system.load().open_agent(plan, trial.server, trial.folder, **trial.options) as ask:
        await until_idle()
        figures = await (_time_turns(trial, run) if session else _time_runs(trial, run, plan.streamed_words))
    expect("model calls", calls_served(trial.server) - served_before, runs * plan.model_calls)
    if trial.workload.unit == "KB":
        return {trial.name: sum(file.stat().st_size for file in trial.folder.rglob("*") if file.is_file()) / 1000}
    return figures


async def _time_turns(trial: Trial, run: Callable[[], Awaitable[None]]) -> dict[str, float]:
    """How much longer a session's last turns take than those a tenth of the way in."""
    turns = [await _timed(run) for _ in range(trial.workload.size)]
    few = len(turns) // 20 + 1
    return {trial.name: (median(turns[-few:]) - median(turns[len(turns) // 10 :][:few])) * 1000}


async def _time_runs(trial: Trial, run: Callable[[], Awaitable[None]], words: int) -> dict[str, float]:
    unit, at_once = trial.workload.unit, trial.workload.size
    if unit == "s":
        return {trial.name: (await _keep_busy(run, at_once, 0))[1]}
    # A connection for each run is opened beforehand where the measure is the cost of a run.
    await _keep_busy(run, {"words/s": 1, "ms of CPU": at_once}.get(unit, _WARM_UP_RUNS), 0)
    runner_before = runner_cpu_seconds() if trial.name == "react" and trial.system.on_ray else None
    cpu = CpuMeter()
    durations, elapsed = await _keep_busy(run, at_once, trial.seconds)
    runs, cpu_seconds = len(durations), cpu.seconds()
    by_unit = {
        "ms": median(durations) * 1000,
        "runs/s": runs / elapsed,
        "words/s": runs * words / elapsed,
        "ms of CPU": cpu_seconds * 1e3 / runs,
        "µs of CPU": cpu_seconds * 1e6 / (runs * words),
    }
    figures = {trial.name: by_unit[unit]}
    if runner_before is not None:
        figures["react-runner-cpu"] = (runner_cpu_seconds() - runner_before) * 1000 / runs
    return figures


async def _keep_busy(run: Callable[[], Awaitable[None]], at_once: int, seconds: float) -> tuple[list[float], float]:
    """Start runs for `seconds`, so many at a time. Return how long each took, and how long all did."""
    durations: list[float] = []
    start = time.perf_counter()

    async def caller() -> None:
        while True:
            durations.append(await _timed(run))
            if time.perf_counter() - start >= seconds:
                return

    await asyncio.gather(*(caller() for _ in range(at_once)))
    return durations, time.perf_counter() - start


async def _timed(run: Callable[[], Awaitable[None]]) -> float:
    start = time.perf_counter()
    await run()
    return time.perf_counter() - start


def main(measure: Callable[[Trial], Coroutine[Any, Any, dict[str, float]]], *, starts_ray: bool = True) -> None:
    system_name, server, seconds, scale, *names = sys.argv[1:]
    system, figures = SYSTEMS[system_name], {}
    with ray_cluster() if starts_ray and system.on_ray else nullcontext():
        for name in names:
            gc.collect()
            with tempfile.TemporaryDirectory() as folder:
                trial = Trial(system, name, scaled(name, float(scale)), server, float(seconds), Path(folder))
                # Greenroom's actors run on uvloop, so every system gets it.
                figures.update(uvloop.run(measure(trial)))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(_measure)
