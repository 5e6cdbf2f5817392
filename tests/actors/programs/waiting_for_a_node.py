"""A cluster has no GPU until a tool has asked for one, as under an autoscaler."""

import asyncio
import logging
import os
import sys

from benchmarks.cluster import Cluster
from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call


@tool(num_gpus=1)
def render() -> str:
    """Render."""
    return "rendered"


def script(messages):
    return messages[-1].tool_results[0].text if messages[-1].tool_results else call("render")


async def main(cluster):
    import ray

    async with Runner(Agent("a", ScriptedModel(script), tools=[render]), store=sys.argv[1]) as runner:
        os.environ["GREENROOM_NODE_WAIT"] = "1"
        failed = await runner.run("go")
        print(failed.error.message)
        del os.environ["GREENROOM_NODE_WAIT"]
        run = runner.resume(failed.run_id)
        # The autoscaler acts on actors that wait.
        while not any(
            each["State"] == "PENDING_CREATION" and ":render:" in each["Name"]
            for each in ray._private.state.actors().values()
        ):
            await asyncio.sleep(0.1)
        await asyncio.to_thread(cluster.add_node, gpus=1)
        print((await run).output)


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    with Cluster() as cluster:
        os.environ.update(cluster.environment)
        asyncio.run(main(cluster))
