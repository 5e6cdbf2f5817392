"""A job of one-call rows, in a process of its own: `measure_job SERVER ROWS`. It prints figures as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.processes import PeakMemory, runner_cpu_seconds
from benchmarks.server import calls_served
from benchmarks.systems.with_greenroom import build
from benchmarks.workloads import ROW, expect, row_answer, row_prompt
from greenroom import Runner


async def measure(server: str, rows: int, folder: Path) -> dict[str, float]:
    served_before, finished = calls_served(server), 0
    async with Runner(build(ROW, server), store=folder / "runs.db") as runner:
        with PeakMemory() as peak:
            cpu_before, start = runner_cpu_seconds(), time.perf_counter()
            async for item in runner.map(map(row_prompt, range(1, rows + 1)), job_id="rows"):
                expect("answer", item.result.output, row_answer(item.number))
                finished += 1
            elapsed, cpu = time.perf_counter() - start, runner_cpu_seconds() - cpu_before
    expect("rows", finished, rows)
    expect("model calls", calls_served(server) - served_before, rows)
    return {"job-memory": peak.bytes / 1e6, "job-speed": rows / elapsed, "job-runner-cpu": cpu * 1000 / rows}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(uvloop.run(measure(sys.argv[1], int(sys.argv[2]), Path(folder)))))
