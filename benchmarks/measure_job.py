"""A job of one-call rows. It is timed from its first model call, so that no system is charged for starting up."""

import time
from contextlib import nullcontext

from benchmarks.measure import Trial, main
from benchmarks.processes import PeakMemory, runner_cpu_seconds
from benchmarks.server import calls_served, first_call_at
from benchmarks.workloads import expect, row_answer


async def _measure(trial: Trial) -> dict[str, float]:
    rows, finished, served_before = trial.workload.size, 0, calls_served(trial.server)
    runner_cpu = runner_cpu_seconds if trial.system.module == "with_greenroom" else lambda: 0.0
    first_call_at(trial.server)
    async with trial.system.load().open_job(trial.server, trial.folder, **trial.options) as run:
        with PeakMemory() if trial.workload.unit == "MB" else nullcontext() as peak:
            cpu_before = runner_cpu()
            async for number, answer in run(rows):
                expect("answer", answer, row_answer(number))
                finished += 1
            elapsed, cpu = time.time() - first_call_at(trial.server), runner_cpu() - cpu_before
    expect("rows", finished, rows)
    expect("model calls", calls_served(trial.server) - served_before, rows)
    if peak:
        return {trial.name: peak.bytes / 1e6}
    return {trial.name: rows / elapsed} | ({"job-runner-cpu": cpu * 1000 / rows} if cpu else {})


if __name__ == "__main__":
    main(_measure)
