"""What 10,000 paused runs cost: the actors' memory, and the time to read the inbox."""

import asyncio
import tempfile
import time
from pathlib import Path

import psutil

from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call

PAUSED_RUNS = 10_000


@tool(approval=True)
async def refund(order_id: str) -> str:
    """Pay money back."""
    return f"Refunded {order_id}."


def actor_megabytes() -> float:
    actors = [each for each in psutil.Process().children(recursive=True) if "Actor" in " ".join(each.cmdline()[:1])]
    return float(sum(each.memory_info().rss for each in actors) / 1e6)


async def main(store: Path) -> None:
    model = ScriptedModel(lambda messages: "Hello." if messages[0].text == "Hi" else call("refund", order_id="A-1"))
    async with Runner(Agent("clerk", model, tools=[refund]), store=store) as runner:
        print(f"Actors, just started: {actor_megabytes():.0f} MB")
        async for _ in runner.map(["Hi"] * PAUSED_RUNS, job_id="warm-up"):
            pass
        print(f"Actors, idle after {PAUSED_RUNS:,} finished runs: {actor_megabytes():.0f} MB")
        job = runner.map(["Refund it"] * PAUSED_RUNS, job_id="refunds")
        paused = sum([item.result.status == "paused" async for item in job])
        print(f"Actors, with {paused:,} runs paused: {actor_megabytes():.0f} MB")
        began = time.perf_counter()
        inbox = await runner.interrupts()
        print(f"The first {len(inbox)} of the inbox: {(time.perf_counter() - began) * 1000:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "runs.db")))
