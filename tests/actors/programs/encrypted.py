"""Sends a large result through the mailboxes, then visits the Runner actor with its secret but no certificate."""

import asyncio
import os
import socket
import ssl
from contextlib import suppress

from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel, call
from greenroom_ray.cluster import ray_cluster


def fetch() -> str:
    return "x" * 5_000_000


def script(messages):
    return str(len(results[0].text)) if (results := messages[-1].tool_results) else call("fetch")


def is_turned_away(door):
    context = ssl.create_default_context(cafile=os.environ["RAY_TLS_CA_CERT"])
    plain = socket.create_connection((door.host, door.port), timeout=30)
    with context.wrap_socket(plain, server_hostname=door.host) as visitor, suppress(ssl.SSLError, ConnectionError):
        visitor.sendall(door.secret)
        return visitor.recv(1) == b""
    return True


async def main():
    from greenroom_ray import supervisor

    doors, connect = [], supervisor._connect
    supervisor._connect = lambda worker, door: doors.append(door) or connect(worker, door)
    async with Runner(Agent("lead", ScriptedModel(script), tools=[fetch])) as runner:
        print((await runner.run("Go")).output, is_turned_away(doors[0]))


if __name__ == "__main__":
    with ray_cluster():
        asyncio.run(main())
