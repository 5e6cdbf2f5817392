"""The Runner closes while actors are still starting, and the loop goes on."""

import asyncio
import sys

from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel


async def main():
    helpers = [Agent(name, ScriptedModel("Hi"), description="Helps.").as_tool() for name in "bc"]
    async with Runner(Agent("a", ScriptedModel("Hi"), tools=helpers), store=sys.argv[1]):
        import ray

        while len(ray.util.list_named_actors()) < 4:
            await asyncio.sleep(0.01)
    # Any call to Ray from here on would start a new one.
    ray.init = lambda *_, **__: print("Ray was started again")
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others)
    print("closed")


asyncio.run(main())
