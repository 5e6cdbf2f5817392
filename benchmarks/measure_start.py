"""A cold start, imports included: of Ray alone, until one agent's first event, or until a team's first answer."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import memory_in_use
from benchmarks.workloads import PROMPT, WORKLOADS, AgentPlan, expect


async def _first_run(name: str, plan: AgentPlan, server: str, start: float, folder: Path) -> dict[str, float]:
    from benchmarks.systems.with_greenroom import build
    from greenroom import Runner

    async with Runner(build(plan, server), store=folder / "runs.db") as runner:
        run = runner.run(PROMPT)
        arrivals = [time.perf_counter() - start async for _ in run]
        expect("answer", (await run).output.strip(), "".join(plan.answer).strip())
        if plan.specialists:
            return {name: arrivals[-1], f"{name}-memory": memory_in_use() / 1e6}
        return {name: arrivals[0]}


def _until_ray_is_up(start: float) -> float:
    from greenroom_ray.cluster import ray_cluster

    with ray_cluster():
        return time.perf_counter() - start


def main(server: str, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        start, plan = time.perf_counter(), WORKLOADS[name].agent
        if plan is None:
            print(json.dumps({name: _until_ray_is_up(start)}))
        else:
            print(json.dumps(asyncio.run(_first_run(name, plan, server, start, Path(folder)))))


if __name__ == "__main__":
    main(sys.argv[2], sys.argv[-1])
