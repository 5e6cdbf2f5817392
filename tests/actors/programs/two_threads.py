"""One thread starts the private Ray and ends, while another still needs it."""

import asyncio
import sys
import threading

from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel
from greenroom_ray.cluster import ray_cluster
from support import until

may_end = threading.Event()


def start_ray():
    with ray_cluster():
        may_end.wait()


async def main():
    (first := threading.Thread(target=start_ray, daemon=True)).start()
    await until(lambda: "ray" in sys.modules)
    with ray_cluster():
        may_end.set()
        first.join()
        async with Runner(Agent("lead", ScriptedModel("Done."))) as runner:
            assert (await runner.run("Go")).output == "Done."


if __name__ == "__main__":
    asyncio.run(main())
