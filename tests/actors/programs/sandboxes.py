"""Runs a job whose rows each work in a sandbox, on three nodes. Run it in a network namespace."""

import asyncio
import os
import shutil
from collections import Counter
from pathlib import Path

from benchmarks.cluster import Cluster
from greenroom import Agent, Runner, Sandbox
from greenroom.testing import ScriptedModel, call

ROWS = 200


def script(messages):
    import ray

    results = [result.text for message in messages for result in message.tool_results]
    steps = [f"echo {messages[0].text} | tee -a own /tmp/own; touch {messages[0].text}", "cat given own /tmp/own; ls"]
    if len(results) < len(steps):
        return call("shell", command=steps[len(results)])
    return f"{ray.util.get_node_ip_address()} {results[-1]}"


async def main():
    (folder := Path("project")).mkdir()
    (folder / "given").write_text("shipped\n")
    nodes = Counter()
    async with Runner(Agent("coder", ScriptedModel(script), tools=Sandbox(folder).tools, replicas=3)) as runner:
        # No node can read the folder itself.
        shutil.rmtree(folder)
        async for item in runner.map([f"row{index}" for index in range(ROWS)], job_id="rows", concurrency=12):
            node, *seen = item.result.output.split()
            row = f"row{item.number - 1}"
            assert seen == ["shipped", row, row, "given", "own", row], seen
            nodes[node] += 1
    print(dict(nodes))
    assert (nodes.total(), len(nodes)) == (ROWS, 3)


if __name__ == "__main__":
    with Cluster(workers=2) as cluster:
        os.environ.update(cluster.environment)
        asyncio.run(main())
