"""Runs fix_a_test.py on a cluster, and kills its sandbox's node during a command. Run it in a network namespace."""

import asyncio
import os
from contextlib import suppress

import fix_a_test
import psutil

from benchmarks.cluster import Cluster


def is_in_the_slow_command(node):
    with suppress(psutil.NoSuchProcess):
        return any(process.cmdline() == ["sleep", "2"] for process in node.processes())


async def main(cluster):
    example = asyncio.create_task(fix_a_test.main())
    while not (node := next(filter(is_in_the_slow_command, cluster.nodes[1:]), None)):
        assert not example.done(), await example
        await asyncio.sleep(0.02)
    node.kill()
    await example


if __name__ == "__main__":
    fix_a_test.HOST = "ray"
    with Cluster(workers=2) as cluster:
        os.environ.update(cluster.environment)
        asyncio.run(main(cluster))
