"""`greenroom run` from start to exit: on a `ray start` cluster that is already up, or with `--host local`.

That cluster needs a network namespace of its own, so this module is run in one, and starts its own model server.
"""

import subprocess
import sys
import time
from contextlib import nullcontext

from benchmarks.cluster import Cluster
from benchmarks.measure import Trial, main
from benchmarks.server import running_server
from benchmarks.workloads import PROMPT

_PROGRAM = """
from greenroom import Agent, OpenAIChat

async def fetch(key: int) -> str:
    return "result:1"

agent = Agent("clerk", OpenAIChat("m", base_url={url!r}, api_key="unused"), tools=[fetch])
"""


async def _measure(trial: Trial) -> dict[str, float]:
    assert trial.workload.agent
    command = [sys.executable, "-m", "greenroom", "run", "clerk.py:agent", PROMPT, "--host", trial.options["host"]]
    with running_server() as server, Cluster() if trial.system.on_ray else nullcontext() as cluster:
        (trial.folder / "clerk.py").write_text(_PROGRAM.format(url=trial.workload.agent.base_url(server)))
        start, environment = time.perf_counter(), cluster.environment if cluster else None
        subprocess.run(command, cwd=trial.folder, env=environment, stdout=subprocess.DEVNULL, check=True)
        return {trial.name: time.perf_counter() - start}


if __name__ == "__main__":
    main(_measure, starts_ray=False)
