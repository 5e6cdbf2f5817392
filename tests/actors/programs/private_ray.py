"""Starts a private Ray, says when a tool is running, and waits to be interrupted."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call


@tool(idempotent=True)
async def linger(marker: str) -> str:
    Path(marker).touch()
    await asyncio.Event().wait()


async def main():
    agent = Agent("lead", ScriptedModel(call("linger", marker=sys.argv[1])), tools=[linger])
    async with Runner(agent, drain=1) as runner:
        await runner.run("Go", run_id="interrupted")


if __name__ == "__main__":
    # This is how Ray tells that it is in a notebook.
    shell = type("ZMQInteractiveShell", (), {"events": Mock()})()
    sys.modules["IPython"] = SimpleNamespace(get_ipython=lambda: shell)
    try:
        asyncio.run(main())
    except KeyboardInterrupt:
        sys.exit(130)
