"""A cold start, imports included: `measure_start SERVER cold-start|ray-init`. It prints the seconds as JSON."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path


async def until_first_event(server: str, start: float, folder: Path) -> float:
    from benchmarks.systems.with_greenroom import build
    from benchmarks.workloads import PROMPT, WORKLOADS, expect
    from greenroom import Runner

    plan = WORKLOADS["react"].agent
    assert plan
    async with Runner(build(plan, server), store=folder / "runs.db") as runner:
        run = runner.run(PROMPT)
        arrivals = [time.perf_counter() async for _ in run]
        expect("answer", (await run).output.strip(), "".join(plan.answer).strip())
    return arrivals[0] - start


def until_ray_is_up(start: float) -> float:
    from greenroom_ray.cluster import ray_cluster

    with ray_cluster():
        return time.perf_counter() - start


if __name__ == "__main__":
    server, name = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        if name == "ray-init":
            seconds = until_ray_is_up(start)
        else:
            seconds = asyncio.run(until_first_event(server, start, Path(folder)))
    print(json.dumps({name: seconds}))
