"""Starts a cluster and changes it under a Runner. Run it in a network namespace, with the scenario's name."""

import asyncio
import os
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.cluster import HEAD, Cluster
from benchmarks.postgres import Postgres
from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call


def here():
    import ray

    return ray.util.get_node_ip_address()


def compute(messages):
    until = time.thread_time() + 0.02
    while time.thread_time() < until:
        pass
    return here()


def living(kind):
    import ray

    actors = ray._private.state.actors().values()
    return [
        each["Address"]["IPAddress"] for each in actors if each["State"] == "ALIVE" and each["ActorClassName"] == kind
    ]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.1)


async def joining(cluster):
    served, stop = Counter(), asyncio.Event()

    async def keep_busy():
        while not stop.is_set():
            served[(await runner.run("Go")).output] += 1

    async with Runner(Agent("lead", ScriptedModel(compute))) as runner:
        clients = asyncio.gather(*(keep_busy() for _ in range(16)))
        await until(lambda: served[HEAD] > 50)
        assert living("AgentActor") == [HEAD]
        node = await asyncio.to_thread(cluster.add_node)
        await until(lambda: served[node.ip])
        stop.set()
        await clients
        assert sorted(living("AgentActor")) == [HEAD, node.ip]
        assert set(served) == {HEAD, node.ip}
        if "shrinking" in sys.argv:
            await until(lambda: living("AgentActor") == [HEAD])
            assert (await runner.run("Go")).output == HEAD


@tool(idempotent=True)
async def wait(folder: str, name: str) -> str:
    Path(folder, f"{name}.entered").touch()
    while not Path(folder, "open").exists():
        await asyncio.sleep(0.05)
    return name


def script(messages):
    if results := messages[-1].tool_results:
        return results[0].text
    folder, name = messages[-1].text.split("|")
    return [call("wait", folder=folder, name=name)]


async def sharding(cluster):
    import asyncpg

    node, names = cluster.add_node(), [f"row-{number}" for number in range(20)]
    with Postgres() as server:
        async with Runner(Agent("lead", ScriptedModel(script), tools=[wait]), store=server.url, shards=2) as runner:
            assert sorted(living("RunnerActor")) == [HEAD, node.ip], living("RunnerActor")
            runs = [runner.run(f"{Path.cwd()}|{name}", run_id=name) for name in names]
            await until(lambda: len(list(Path().glob("*.entered"))) == len(names))
            connection = await asyncpg.connect(server.url)
            assert await connection.fetchval("SELECT count(DISTINCT owner) FROM runs") == 2
            await connection.close()
            node.kill()
            Path("open").touch()
            assert [result.output for result in await asyncio.gather(*runs)] == names
            turns = [
                runner.run(f"{Path.cwd()}|{name}", run_id=f"turn-{name}", session="s", on_busy="queue")
                for name in names[:6]
            ]
            assert [result.output for result in await asyncio.gather(*turns)] == names[:6]


if __name__ == "__main__":
    with Cluster() as cluster:
        os.environ.update(cluster.environment)
        asyncio.run(asyncio.wait_for({"joining": joining, "sharding": sharding}[sys.argv[1]](cluster), 90))
